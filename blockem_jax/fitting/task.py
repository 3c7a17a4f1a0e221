"""Checking the arguments that every way of fitting shares."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from blockem_jax.data.options import as_interval, as_real
from blockem_jax.data.rows import Rows
from blockem_jax.fitting.validation import HeldOut
from blockem_jax.models.base import LatentModel
from blockem_jax.models.preparing import cast, prepare
from blockem_jax.numerics.control import is_traced
from blockem_jax.solvers.auto import Auto
from blockem_jax.solvers.base import Solver

MAX_ROUNDS = 2000
TOL = 1e-5
PATIENCE = 10


class Task(NamedTuple):
    """Everything about a fit that stays the same from round to round."""

    solver: Solver
    rows: Rows
    tol: ArrayLike  # -inf for none, and NaN for a traced one that is not valid
    held_out: HeldOut | None


def require_model(model: Any) -> LatentModel:
    if not isinstance(model, LatentModel):
        raise TypeError(
            f"model must be a Mixture or another LatentModel, not {type(model).__name__}. "
            "Make one with init(family, x, n_components, key=key)."
        )
    return model


def read_task(
    model: Any,
    data: Any,
    solver: Any,
    sample_weight: Any,
    tol: Any,
    validation: Any = None,
    patience: Any = None,
    labels: Any = None,
) -> Task:
    require_model(model)
    solver = Auto() if solver is None else solver
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as EM() or BlockEM(), not {solver!r}.")
    if is_traced(tol):
        tol = jnp.where(tol < 0, jnp.nan, tol)
    else:
        tol = -math.inf if tol is None else as_real(tol, "tol")
    rows = prepare(model, data, sample_weight, labels)
    if len(rows) < model.least_data:
        raise ValueError(
            f"The data has {len(rows)} rows, but this model needs at least {model.least_data}. "
            "Use more rows or fewer components."
        )
    model, held_out = cast(model, rows.dtype), None
    if validation is not None:
        try:
            held_rows = cast(prepare(model, validation), rows.dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In validation: {error}") from None
        held_out = HeldOut(held_rows, as_interval(patience, "patience"))
    return Task(solver.calibrated(model, rows), rows, tol, held_out)


def refuse_host_options(callback: Any, progress: bool | None) -> None:
    if callback is not None or progress:
        raise TypeError(
            "callback and progress need the host loop. Call fit outside jit, vmap and scan, or "
            "read result.history afterwards."
        )


def refuse_rounded_fit(model: LatentModel, data: Any, rows: Rows) -> None:
    """A column can be wide overall, yet too coarsely rounded for the clusters found in it."""
    if not isinstance(data, Rows | jax.Array) and not model.keeps_integers:
        model.refuse_rounding(model.read(data, "data"), rows.dtype)
