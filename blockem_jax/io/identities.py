"""Telling one fit from another, so that a checkpoint resumes only its own."""

import json
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.fingerprints import fingerprint
from blockem_jax.data.rows import Rows
from blockem_jax.fitting.rounds import Run
from blockem_jax.fitting.task import Task
from blockem_jax.io import settings
from blockem_jax.models.markov.model import HiddenMarkov
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics.control import replace

# Text that must match, and numbers that must be alike, by what they describe.
Identity = dict[str, list[Any]]

# The same start may come out a little differently on other hardware.
_LIKENESS = 1e-4


def of_fit(task: Task, run: Run) -> Identity:
    solver, model = task.solver, task.form.restored(run.state.model)
    # Measured costs differ from run to run, and the saved state has its own.
    solver = replace(solver, measured=None) if hasattr(solver, "measured") else solver
    options = sorted((k, v) for k, v in vars(solver).items() if isinstance(v, str | int))
    return {
        "solver": [f"{type(solver).__name__} {options}", *numbers(solver)],
        "kind of solver": [structure(solver)],
        "kind of model": [structure(model)],
        "data": [
            f"{rows.source.n_given} {rows.dtype} {fingerprint(rows.bare())}"
            for rows in all_rows(task)
        ],
        "start": numbers((model, run.state.objective)),
    }


def first_difference(saved: Identity, own: Identity) -> str | None:
    for name, entries in own.items():
        if len(saved[name]) != len(entries) or not all(map(_alike, saved[name], entries)):
            return name
    return None


def all_rows(task: Task) -> list[Rows]:
    return [task.rows] if task.held_out is None else [task.rows, task.held_out.rows]


def structure(tree: PyTree) -> str:
    tree = (
        replace(tree, frame=None) if isinstance(tree, Mixture | HiddenMarkov) else tree
    )  # it only labels
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    return json.dumps([paths, settings.described(tree, with_code=True)], sort_keys=True)


def numbers(tree: PyTree) -> list[np.ndarray]:
    return [np.asarray(leaf, float) for leaf in jax.tree.leaves(tree)]


def _alike(saved: Any, own: Any) -> bool:
    if isinstance(own, str) or isinstance(saved, str):
        return type(saved) is type(own) and saved == own
    if saved.shape != own.shape:
        return False
    size = np.nan_to_num(np.abs(own)).max(initial=0)
    return bool(np.allclose(saved, own, _LIKENESS, _LIKENESS**2 * size, equal_nan=True))
