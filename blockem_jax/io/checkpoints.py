"""Saving a fit as it runs, and taking it up again."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from blockem_jax.data.disk import FilePath
from blockem_jax.data.options import as_real
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.families.grids import without_grids
from blockem_jax.fitting.host import Journal, Progress
from blockem_jax.fitting.task import Task
from blockem_jax.io import files, identities, layout, version_1
from blockem_jax.solvers.status import Status


class Checkpoint(Journal):
    """Where `fit` keeps its whole state: at `path`, every `seconds` and when it stops.

        bem.fit(start, x, checkpoint=bem.Checkpoint("fit.checkpoint"))

    If the file exists, the same call carries on from it, and ends as an unbroken fit would. One
    from another start, solver or data is refused. `load` gives the latest model in it.
    """

    def __init__(self, path: FilePath, seconds: float = 60.0) -> None:
        self.path, self.seconds = Path(path), as_real(seconds, "seconds")

    def leeway(self) -> Leeway:
        saved = files.read(self.path)[0] if self.path.exists() else None
        self._has_grids = saved is None or saved.get("grids", False)
        return Leeway.ALL if saved is None else Leeway(saved.get("leeway", 0))

    def adapted(self, task: Task) -> Task:
        """A fit that began without the floors of grids may be under them by now."""
        return task if self._has_grids else without_grids(task)

    def resume(self, task: Task, fresh: Progress) -> Progress:
        if not all(
            a.is_fully_replicated or a.is_fully_addressable for a in jax.tree.leaves(fresh[0])
        ):
            raise ValueError(
                f"{type(task.solver).__name__} keeps state for each row, which no one process "
                "holds. Checkpoint EM, Squarem or the default solver instead."
            )
        self._identity = identities.of_fit(task, fresh[0])
        patience = task.held_out and task.held_out.patience
        self._rules = {"tol": task.tol, "by_change": task.by_change, "patience": patience}
        self._form = task.form
        if not self.path.exists():
            self.record(fresh, force=True)  # so that a bad path fails before any work is done
            return fresh
        contents, arrays, version = files.read(self.path)
        self._refuse_other_fits(contents, arrays, version, task, fresh)
        blank, leaves = (fresh[0], fresh[1][0]), contents["state"]
        if version == 1:
            leaves = version_1.migrated(leaves, layout.leaves_of(blank, arrays))
        try:
            run, history = layout.filled(blank, leaves, arrays)
        except ValueError as error:
            raise ValueError(
                f"{self.path} cannot be resumed by this release. Fit again from bem.load of it."
            ) from error
        if version_1.is_behind(contents["state"], arrays):
            run = version_1.caught_up(run, task)
        run = jax.tree.map(
            lambda a, b: jax.device_put(a, b.sharding) if b.committed else a, run, fresh[0]
        )
        if not self._still_stops(int(run.status), contents):
            run = run._replace(status=fresh[0].status)
        self._written = time.monotonic()
        return run, [jax.device_get(history)]

    def _still_stops(self, status: int, saved: dict[str, Any]) -> bool:
        """Whether what stopped the saved fit would stop this one. Version 1 does not say."""
        own = self._rules
        if status == Status.CONVERGED:
            return saved.get("by_change") == own["by_change"] and own["tol"] >= saved["tol"]
        if status in (Status.STOPPED_EARLY, Status.INVALID_MARGINAL) and own["patience"]:
            return saved.get("patience", own["patience"]) >= own["patience"]
        return status != Status.MAX_ROUNDS  # as version 1 marked a running fit

    def _refuse_other_fits(
        self, contents: Any, arrays: layout.Arrays, version: int, task: Task, fresh: Progress
    ) -> None:
        if "identity" not in contents:
            raise ValueError(f"{self.path} is not a checkpoint. Choose another path.")
        saved = {name: layout.decode(a, arrays, None) for name, a in contents["identity"].items()}
        own = self._identity
        if version == 1:
            model = layout.decode(contents["value"], arrays, fresh[0].state.model)
            saved, own = version_1.comparable(saved, own, model, task)
        if other := identities.first_difference(saved, own):
            raise ValueError(
                f"{self.path} is the checkpoint of a fit with another {other}. Repeat that call, "
                "choose another path, or delete the file to start afresh."
            )

    def record(self, progress: Progress, force: bool = False) -> None:
        if jax.process_index() or not (force or time.monotonic() - self._written >= self.seconds):
            return
        run, pieces = progress
        history = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        arrays: layout.Arrays = {}
        contents = {
            "value": layout.encode(self._form.restored(run.state.model), arrays),
            "grids": self._has_grids,
            "leeway": self._form.leeway.value,
            "state": layout.leaves_of((run, history), arrays),
            "identity": {name: layout.encode(own, arrays) for name, own in self._identity.items()},
        }
        files.write(self.path, contents | self._rules, arrays)
        self._written = time.monotonic()
