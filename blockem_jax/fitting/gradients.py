"""Gradients through a fit, by implicit differentiation at EM's fixed point.

With M the EM step, the fit satisfies model = M(model, data), so its change solves the linear
system (I - dM/dmodel) change = dM/ddata. No round is stored. A short fit is replayed instead.
"""

import enum
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.preparation.checking import cast
from blockem_jax.fitting.replay import can_replay, replayed_changes, scores, smooth_round
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.task import Task
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import choose, held_constant, is_traced, replace
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.solvers.base import Count, Flag
from blockem_jax.solvers.status import Status, has_failed

Vector = Float[Array, " parameters"]

# A fit with more than this still to gain, in nats a row, is not at a fixed point.
_MOST_REMAINING = 1e-4
_FEW_ROUNDS = 20
_KRYLOV_SIZE = 40
_MOST_RESTARTS = 10
_PROBES = 8


class _Way(enum.Enum):
    """How a fit is differentiated."""

    FIXED_POINT = enum.auto()
    ROUNDS = enum.auto()
    EITHER = enum.auto()  # by whether it has converged
    NONE = enum.auto()


def _way(task: Task, start: LatentModel, max_rounds: int | None) -> _Way:
    if max_rounds is None:
        return _Way.FIXED_POINT
    is_short = max_rounds <= _FEW_ROUNDS
    if not can_replay(task, start):
        return _Way.NONE if is_short else _Way.FIXED_POINT
    if not is_traced(task.tol) and task.tol == -math.inf:
        return _Way.ROUNDS
    return _Way.EITHER if is_short else _Way.FIXED_POINT


def with_gradients(
    result: Result, task: Task, start: LatentModel, max_rounds: int | None = None
) -> Result:
    """`result`, with its model and scores tied to the data and the start.

    `max_rounds` is given if the rounds that led to it set out from that very `start`.
    """
    history = result.history
    remaining = history.remaining[result.rounds - 1] if len(history.remaining) else jnp.inf
    converged = (result.status == Status.CONVERGED) & (jnp.asarray(task.tol) <= _MOST_REMAINING)
    is_last = ~has_failed(result.status) & (result.status != Status.STOPPED_EARLY)
    settled = is_last & (converged | (remaining <= _MOST_REMAINING))
    end = _End(settled & task.rules.reaches_fixed_point, is_last, result.rounds)
    found = (result.model, result.objective, result.validation)
    model, objective, validation = _tied(
        _way(task, start, max_rounds), max_rounds, found, end, task, cast(start, task.rows.dtype)
    )
    return replace(result, model=model, objective=objective, validation=validation)


class _End(NamedTuple):
    settled: Flag  # at a fixed point
    is_last: Flag  # whether the model is that of the last round
    rounds: Count


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _tied(way: _Way, max_rounds: int, found: PyTree, end: _End, *inputs: PyTree) -> Any:
    return found


@_tied.defjvp
def _tied_change(way: _Way, max_rounds: int, primals: PyTree, tangents: PyTree) -> tuple[Any, Any]:
    if way == _Way.NONE:
        raise TypeError(
            f"A fit of {max_rounds} rounds may stop short of a fixed point, and then only plain EM "
            "on a family with closed-form statistics has a derivative. Give solver=EM(), or more "
            f"than {_FEW_ROUNDS} rounds in which to converge."
        )
    (found, end, *inputs), (no_change, _, *input_changes) = primals, tangents
    if way != _Way.ROUNDS:
        changes = _changes(found[0], end.settled, *inputs, *input_changes)
    if way != _Way.FIXED_POINT:
        replayed = replayed_changes(tuple(inputs), tuple(input_changes), end.rounds, max_rounds)
        replayed = _unless_failed(replayed, end.is_last)
        changes = replayed if way == _Way.ROUNDS else choose(end.settled, changes, replayed)
    return _tied(way, max_rounds, *primals), (eqx.combine(changes[0], no_change[0]), *changes[1])


def _unless_failed(changes: PyTree, is_sound: Flag) -> PyTree:
    """NaN unless `is_sound`, through a solve so that a lane which nothing depends on stays 0."""

    def marked(_: object, target: PyTree) -> PyTree:
        return jax.tree.map(lambda own: jnp.where(is_sound | (own == 0), own, jnp.nan), target)

    return jax.lax.custom_linear_solve(lambda same: same, changes, marked, marked)


@jax.jit
def _changes(
    model: LatentModel,
    settled: Flag,
    task: Task,
    start: LatentModel,
    task_change: Task,
    start_change: PyTree,
) -> tuple[Any, Any]:
    """How the model's real parameters and its scores follow the changes in the inputs."""
    _, rest = eqx.partition(model, eqx.is_inexact_array)
    flat, unflatten = _flatten(model)

    def rebuilt(parameters: Vector) -> LatentModel:
        return eqx.combine(unflatten(parameters), rest)

    def step(parameters: Vector, task: Task) -> Vector:
        return _flatten(smooth_round(rebuilt(parameters), task))[0]

    _, respond = jax.linearize(lambda parameters: step(parameters, task), flat)
    unit = _units(lambda change: model.whiten(rebuilt(change), task.rows), flat)
    # Whatever the step hands on untouched is held: priors, floors, frozen and empty components.
    probe = unit * jax.random.normal(jax.random.key(0), flat.shape, flat.dtype)
    held = respond(probe) == probe
    inherited = jnp.where(held & (flat == _flatten(start)[0]), _flatten(start_change)[0], 0)
    _, push = jax.jvp(step, (flat, task), (inherited, task_change))

    def system(change: Vector) -> Vector:
        return change - jnp.where(held, 0, respond(jnp.where(held, 0, change * unit)) / unit)

    def solve(operator: Callable[[Vector], Vector], target: Vector) -> Vector:
        return _solve(operator, target, settled)

    free = jax.lax.custom_linear_solve(system, jnp.where(held, 0, push / unit), solve, solve)
    change = inherited + jnp.where(held, 0, free * unit)
    _, score_changes = jax.jvp(
        lambda parameters, task: scores(rebuilt(parameters), task),
        (flat, task),
        (change, task_change),
    )
    return unflatten(change), score_changes


def _flatten(model: LatentModel) -> tuple[Vector, Callable[[Vector], Any]]:
    def is_real(leaf: Array) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.floating)

    return ravel_pytree(eqx.filter(model, is_real))


def _units(whiten: Callable[[Vector], Any], flat: Vector) -> Vector:
    """A typical change of each parameter, so that the solver's norm is free of units."""
    white, back = jax.vjp(lambda change: _flatten(whiten(change))[0], jnp.zeros_like(flat))
    noise = jax.random.normal(jax.random.key(1), (_PROBES, len(white)), flat.dtype)
    stiffness = jnp.sqrt(jnp.mean(jax.vmap(back)(noise)[0] ** 2, axis=0))
    return held_constant(jnp.where((stiffness > 0) & jnp.isfinite(stiffness), 1 / stiffness, 1))


def _solve(operator: Callable[[Vector], Vector], target: Vector, settled: Flag) -> Vector:
    """NaN unless the answer can be trusted. A lane that nothing depends on stays 0."""
    from jax.scipy.sparse.linalg import gmres  # here, so that a plain fit never waits for it

    size, eps = jnp.linalg.norm(target), epsilon(target)
    target = target / jnp.where(size > 0, size, 1)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        answer, _ = gmres(
            operator,
            target,
            tol=eps**0.7,
            restart=min(_KRYLOV_SIZE, len(target)),
            maxiter=_MOST_RESTARTS,
            solve_method="incremental",
        )
    solved = jnp.linalg.norm(operator(answer) - target) <= eps**0.3
    return jnp.where(size == 0, 0, jnp.where(settled & solved, answer * size, jnp.nan))
