"""Resuming the checkpoints of format version 1."""

from typing import Any

import jax

from blockem_jax.data.rows import Rows
from blockem_jax.fitting.rounds import Run
from blockem_jax.fitting.task import Task
from blockem_jax.io.identities import Identity, all_rows, numbers, structure
from blockem_jax.io.layout import Arrays
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import replace

# Parts of the paths of a fit's state: as they are now, and as they were.
_RENAMED = {
    ".state.memory.audit": ".audit",
    "trend.this_cycle": "trend.this_sweep",
    "trend.last_cycle": "trend.last_sweep",
    "trend.quiet_cycle": "trend.quiet_sweep",
    "path.cycles": "path.sweeps",
    "ledger.retired": "ledger.frozen",
}


def migrated(saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """A saved state's leaves by their present paths. What it lacks comes from a `fresh` one."""

    def old_path(path: str) -> str:
        for now, then in _RENAMED.items():
            path = path.replace(now, then)
        return path

    return {path: saved.get(old_path(path), leaf) for path, leaf in fresh.items()}


def caught_up(run: Run, task: Task) -> Run:
    """For a `BlockEM` fit that was saved while its rows' likelihoods were out of date."""
    kept = run.state.memory
    state = jax.jit(type(task.solver).start)(task.solver, run.state.model, task.rows.bare(), None)
    memory = state.memory._replace(ledger=kept.ledger, controller=kept.controller)
    return run._replace(state=replace(state, memory=memory))


def is_behind(saved: dict[str, Any], arrays: Arrays) -> bool:
    return bool((flag := saved.get("[0].state.memory.stale")) and arrays[flag["array"]])


def comparable(
    saved: Identity, own: Identity, model: LatentModel, task: Task
) -> tuple[Identity, Identity]:
    """Both identities, in so far as a version 1 file with this latest `model` can tell.

    It knew data by 256 rows and the totals, so its fit is never taken to have converged.
    """
    data = []
    for rows in all_rows(task):
        few = jax.jit(Rows.thinned, static_argnums=1)(rows, 256)
        facts = rows.total_weight, rows.lightest, rows.mean_weight, rows.stand_in, rows.valid
        data += [str(len(rows)), *numbers((few.values, few.labels, facts, rows.survey))]
    unknown = {"kind of solver": own["kind of solver"], "kind of model": [structure(model)]}
    return saved | unknown, own | {"data": data}
