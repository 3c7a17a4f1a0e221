"""Saving a fit as it runs, and taking it up again."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from blockem_jax.data.disk import FilePath
from blockem_jax.data.options import as_real
from blockem_jax.data.rows import Rows
from blockem_jax.fitting.host import Journal, Progress
from blockem_jax.fitting.rounds import Run
from blockem_jax.fitting.status import Status
from blockem_jax.fitting.task import Task
from blockem_jax.io import files, layout
from blockem_jax.numerics.control import replace

# The same start may come out a little differently on other hardware.
_LIKENESS = 1e-4
_WITNESS_ROWS = 256


class Checkpoint(Journal):
    """Where `fit` keeps its whole state, every `seconds` and when it stops.

        bem.fit(start, x, checkpoint=bem.Checkpoint("fit.checkpoint"))

    If the file exists, the same call carries on from it, and ends as an unbroken fit would. One
    from another start, solver or data is refused. `load` gives the latest model in it.
    """

    def __init__(self, path: FilePath, seconds: float = 60.0) -> None:
        self.path, self.seconds = Path(path), as_real(seconds, "seconds")

    def resume(self, task: Task, fresh: Progress) -> Progress:
        if not all(
            a.is_fully_replicated or a.is_fully_addressable for a in jax.tree.leaves(fresh[0])
        ):
            raise ValueError(
                f"{type(task.solver).__name__} keeps state for each row, which no one process "
                "holds. Checkpoint EM, Squarem or the default solver instead."
            )
        self._identity, self._tol = _identity(task, fresh[0]), float(task.tol)  # type: ignore[arg-type]
        if not self.path.exists():
            self.record(fresh, force=True)  # so that a bad path fails before any work is done
            return fresh
        contents, arrays = files.read(self.path)
        self._refuse_other_fits(contents, arrays)
        try:
            run, history = layout.filled((fresh[0], fresh[1][0]), contents["state"], arrays)
        except ValueError as error:
            raise ValueError(
                f"{self.path} cannot be resumed by this release. Fit again from bem.load of it."
            ) from error
        run = jax.tree.map(
            lambda a, b: jax.device_put(a, b.sharding) if b.committed else a, run, fresh[0]
        )
        if int(run.status) == Status.CONVERGED and self._tol < contents["tol"]:
            run = run._replace(status=fresh[0].status)
        self._written = time.monotonic()
        return run, [jax.device_get(history)]

    def _refuse_other_fits(self, contents: Any, arrays: layout.Arrays) -> None:
        if "identity" not in contents:
            raise ValueError(f"{self.path} is not a checkpoint. Choose another path.")
        for name, own in self._identity.items():
            saved = jax.device_get(layout.decode(contents["identity"][name], arrays, None))
            if len(saved) != len(own) or not all(map(_alike, saved, own)):
                raise ValueError(
                    f"{self.path} is the checkpoint of a fit with another {name}. Repeat that "
                    "call, choose another path, or delete the file to start afresh."
                )

    def record(self, progress: Progress, force: bool = False) -> None:
        if jax.process_index() or not (force or time.monotonic() - self._written >= self.seconds):
            return
        run, pieces = progress
        history = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        arrays: layout.Arrays = {}
        contents = {
            "value": layout.encode(run.state.model, arrays),
            "state": layout.leaves_of((run, history), arrays),
            "identity": {name: layout.encode(own, arrays) for name, own in self._identity.items()},
            "tol": self._tol,
        }
        files.write(self.path, contents, arrays)
        self._written = time.monotonic()


def _alike(saved: Any, own: Any) -> bool:
    if isinstance(own, str):
        return saved == own
    if (saved.shape, saved.dtype) != (own.shape, own.dtype):
        return False
    size = np.nan_to_num(np.abs(own.astype(float))).max(initial=0)
    return bool(np.allclose(saved, own, _LIKENESS, _LIKENESS**2 * size, equal_nan=True))


def _identity(task: Task, run: Run) -> dict[str, list[Any]]:
    """Enough of a fit's inputs to tell it from another."""

    def described(tree: Any) -> list[Any]:
        return [np.asarray(leaf, float) for leaf in jax.tree.leaves(tree)]

    def witness(rows: Rows) -> list[Any]:
        few = jax.jit(Rows.thinned, static_argnums=1)(rows, _WITNESS_ROWS)
        return [
            str(rows.total_rows),
            *described(
                (
                    few.values,
                    few.labels,
                    rows.total_weight,
                    rows.lightest,
                    rows.mean_weight,
                    rows.stand_in,
                    rows.valid,
                    rows.survey,
                )
            ),
        ]

    # Measured costs differ from run to run, and the saved state has its own.
    solver = (
        replace(task.solver, measured=None) if hasattr(task.solver, "measured") else task.solver
    )
    options = sorted((k, v) for k, v in vars(solver).items() if isinstance(v, str | int))
    return {
        "solver": [f"{type(solver).__name__} {options}", *described(solver)],
        "data": witness(task.rows) + (witness(task.held_out.rows) if task.held_out else []),
        "start": described((run.state.model, run.state.objective)),
    }
