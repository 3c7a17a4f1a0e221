"""Checking the arguments that every way of fitting shares."""

import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from blockem_jax.data.feeds import raise_source_error
from blockem_jax.data.options import as_interval, as_real
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Stream, as_stream
from blockem_jax.fitting.stopping import Change
from blockem_jax.fitting.validation import HeldOut
from blockem_jax.models.base import LatentModel
from blockem_jax.models.checking import cast
from blockem_jax.models.preparing import prepare
from blockem_jax.numerics.control import is_traced
from blockem_jax.solvers.auto import Auto
from blockem_jax.solvers.base import Solver
from blockem_jax.solvers.window import WindowEM

T = TypeVar("T")

MAX_ROUNDS = 2000
TOL = 1e-5
PATIENCE = 10


class Task(NamedTuple):
    """Everything about a fit that stays the same from round to round."""

    solver: Solver
    rows: Rows
    tol: ArrayLike  # -inf for none, and NaN for a traced one that is not valid
    held_out: HeldOut | None
    by_change: ArrayLike  # see `Change`

    def checked(self, outcome: T, model: Any) -> T:
        """`outcome`, unless a stream failed in making it."""
        return raise_source_error(
            outcome, self.rows, self.held_out and self.held_out.rows, model=model
        )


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
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be an instance such as EM() or BlockEM(), not {solver!r}.")
    by_change, tol = (True, tol.bound) if isinstance(tol, Change) else (False, tol)
    if is_traced(tol):
        tol = jnp.where(tol < 0, jnp.nan, tol)
    else:
        tol = -math.inf if tol is None else as_real(tol, "tol")
    if (
        isinstance(solver, WindowEM)
        and solver.endless
        and isinstance(data, Stream)
        and not data.can_shuffle
    ):
        data = Stream(data.make_iterator, endless=True, epoch_rows=data.epoch_rows)
    rows = prepare(model, data, sample_weight, labels)
    solver = _solver_for(rows, solver)
    if rows.summary.n_rows < model.least_data:
        raise ValueError(
            f"The data has {rows.summary.n_rows} rows, but this model needs at least "
            f"{model.least_data}. Use more rows or fewer components."
        )
    model, held_out = cast(model, rows.dtype), None
    if validation is not None:
        try:
            held_rows = cast(prepare(model, validation), rows.dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In validation: {error}") from None
        held_out = HeldOut(held_rows, as_interval(patience, "patience"))
    return Task(solver.calibrated(model, rows), rows, tol, held_out, by_change)


def _solver_for(rows: Rows, solver: Solver | None) -> Solver:
    if rows.feed is None or not rows.feed.endless:
        if isinstance(solver, WindowEM) and solver.endless:
            raise ValueError("n_blocks=inf needs an endless Stream. Give a number of blocks.")
        return Auto() if solver is None else solver
    if not isinstance(solver, WindowEM | Auto | None):
        raise ValueError(
            f"{type(solver).__name__} needs whole passes, which an endless stream cannot give. "
            "Use WindowEM()."
        )
    return solver if isinstance(solver, WindowEM) else WindowEM()


def refuse_host_options(task: Task, *options: Any) -> None:
    if task.rows.feed is not None or any(options):
        raise TypeError(
            "Streams, callback, checkpoint and progress need the host loop. Call fit outside jit, "
            "vmap and scan, or read result.history afterwards."
        )


def refuse_rounded_fit(model: LatentModel, data: Any, rows: Rows) -> None:
    """A column can be wide overall, yet too coarsely rounded for the clusters found in it."""
    if not isinstance(data, Rows | jax.Array) and not model.keeps_integers:
        stream = as_stream(data)
        model.refuse_rounding(model.read(stream.peek() if stream else data, "data"), rows.dtype)
