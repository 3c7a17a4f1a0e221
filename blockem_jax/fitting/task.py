"""Checking the arguments that every way of fitting shares."""

import math
import typing
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import ArrayLike

from blockem_jax.data.options import as_interval, as_real
from blockem_jax.data.preparation.checking import cast
from blockem_jax.data.preparation.preparing import read_shaped
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.data.preparation.shaping import can_reshape_data
from blockem_jax.data.preparation.streaming import STREAM_ON_HOST
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk, DataLike, Stream
from blockem_jax.fitting.certificates import bound_to_reach
from blockem_jax.fitting.stopping import Change
from blockem_jax.fitting.validation import HeldOut, read_validation
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import is_traced
from blockem_jax.programs.describing import is_direct
from blockem_jax.programs.hosting import services_in
from blockem_jax.solvers.auto import Auto
from blockem_jax.solvers.base import Rules, Solver
from blockem_jax.solvers.em import EM
from blockem_jax.solvers.squarem import Squarem

MAX_ROUNDS = 2000
PATIENCE = 10


class _Default(float):
    """A number that the user did not give, so that the model may choose another."""


TOL = _Default(1e-5)


class Task(NamedTuple):
    """Everything about a fit that stays the same from round to round."""

    solver: Solver
    rules: Rules
    rows: Rows
    tol: ArrayLike  # -inf for none, and NaN for a traced one that is not valid
    held_out: HeldOut | None
    by_change: ArrayLike  # see `Change`
    form: Any  # the `Form` that the model takes for these rows
    bound: ArrayLike | None = None  # see `certificates`

    def bare(self) -> "Task":
        """For compiled code: see `Rows.bare`."""
        held_out = self.held_out and self.held_out._replace(rows=self.held_out.rows.bare())
        return self._replace(rows=self.rows.bare(), held_out=held_out, form=None)


def require_model(model: object) -> LatentModel:
    if not isinstance(model, LatentModel):
        raise TypeError(
            f"model must be a Mixture or another LatentModel, not {type(model).__name__}. "
            "Make one with init(family, x, n_components, key=key)."
        )
    return model


def leeway_for(solver: object, validation: object = None, *others: object) -> Leeway:
    """Other solvers plan by the numbers of rows and components, so padding would change them."""
    if not (is_direct(solver, *others) and can_reshape_data(validation)):
        return Leeway.NONE
    return Leeway.ALL if solver is None or type(solver) in (EM, Auto, Squarem) else Leeway.COLUMNS


def read_task(
    model: LatentModel,
    chunk: Chunk,
    solver: object,
    tol: Any,
    validation: DataLike | None = None,
    patience: object = None,
    keep: bool = False,
    leeway: Leeway = Leeway.NONE,
    form: Form | None = None,
) -> Task:
    """See `read_shaped` for `keep`. With a `form`, the data is rows that were read for it."""
    require_model(model)
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be an instance such as EM() or BlockEM(), not {solver!r}.")
    is_default = tol is TOL
    by_change, tol = (True, tol.bound) if isinstance(tol, Change) else (False, tol)
    if is_traced(tol):
        tol = jnp.where(tol < 0, jnp.nan, tol)
    else:
        tol = -math.inf if tol is None else as_real(tol, "tol")
    data, keep = chunk.data, keep or is_traced((solver, tol, patience))
    solver = Auto() if solver is None else solver
    if solver.endless and isinstance(data, Stream) and not data.can_shuffle:
        data = Stream(data.make_iterator, endless=True, epoch_rows=data.epoch_rows)
    if form is None:
        rows, form = read_shaped(model, chunk._replace(data=data), leeway, keep=keep)
    else:
        rows = typing.cast(Rows, data)
    if (n_rows := rows.source.n_given) < (least := model.schema.n_labels):
        raise ValueError(
            f"The data has {n_rows} rows, but this model needs at least {least}. "
            "Use more rows or fewer components."
        )
    model, held_out = cast(model, rows.dtype), None
    if validation is not None:
        held_rows = read_validation(model, validation, rows, form, keep)
        held_out = HeldOut(held_rows, as_interval(patience, "patience"))
    solver, rules = solver.configure(model, rows.bare())
    if rules.needs_passes and rows.source.is_endless:
        raise ValueError(
            f"{type(solver).__name__} needs whole passes, which an endless stream cannot give. "
            "Use WindowEM()."
        )
    bound = bound_to_reach(model, rows, rules, None if is_default else tol, by_change)
    if is_default and bound is not None:
        tol = min(tol, bound)
    return Task(solver, rules, rows, tol, held_out, by_change, form, bound)


def refuse_host_options(task: Task, *options: Any) -> None:
    if services_in(task):
        raise TypeError(STREAM_ON_HOST)
    if any(options):
        raise TypeError(
            "callback, checkpoint and progress need the host loop. Call fit outside jit, vmap "
            "and scan, or read result.history afterwards."
        )
