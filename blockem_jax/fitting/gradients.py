"""Gradients through a fit, by implicit differentiation at EM's fixed point.

With M the EM step, the fit satisfies model = M(model, data), so its change solves the linear
system (I - dM/dmodel) change = dM/ddata. No round is stored.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.preparation.checking import cast
from blockem_jax.data.rows import Rows
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.task import Task
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import held_constant, replace
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.solvers.base import Flag
from blockem_jax.solvers.status import Status, has_failed

Vector = Float[Array, " parameters"]

# A fit with more than this still to gain, in nats a row, is not at a fixed point.
_MOST_REMAINING = 1e-4
_KRYLOV_SIZE = 40
_MOST_RESTARTS = 10
_PROBES = 8


def with_gradients(result: Result, task: Task, start: LatentModel) -> Result:
    """`result`, with its model and scores tied to the data and the start's priors."""
    history = result.history
    remaining = history.remaining[result.rounds - 1] if len(history.remaining) else jnp.inf
    converged = (result.status == Status.CONVERGED) & (jnp.asarray(task.tol) <= _MOST_REMAINING)
    settled = ~has_failed(result.status) & (result.status != Status.STOPPED_EARLY)
    settled &= converged | (remaining <= _MOST_REMAINING)
    settled &= task.rules.reaches_fixed_point
    found = (result.model, result.objective, result.validation)
    model, objective, validation = _tied(found, settled, task, cast(start, task.rows.dtype))
    return replace(result, model=model, objective=objective, validation=validation)


@jax.custom_jvp
def _tied(found: PyTree, settled: Flag, task: Task, start: LatentModel) -> Any:
    return found


@_tied.defjvp
def _tied_change(primals: PyTree, tangents: PyTree) -> tuple[Any, Any]:
    (found, settled, task, start), (no_change, _, task_change, start_change) = primals, tangents
    change, score_changes = _changes(found[0], settled, task, start, task_change, start_change)
    return _tied(*primals), (eqx.combine(change, no_change[0]), *score_changes)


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

    def step(parameters: Vector, rows: Rows) -> Vector:
        now = rebuilt(parameters)
        return _flatten(now.engine.smooth_step(now.engine.expect(rows).statistics, rows))[0]

    def scores(parameters: Vector, task: Task) -> Any:
        now, rows = rebuilt(parameters), task.rows
        return now.engine.expect(rows).objective(now, rows), task.held_out and task.held_out.score(
            now
        )

    _, respond = jax.linearize(lambda parameters: step(parameters, task.rows), flat)
    unit = _units(lambda change: model.whiten(rebuilt(change), task.rows), flat)
    # Whatever the step hands on untouched is held: priors, floors, frozen and empty components.
    probe = unit * jax.random.normal(jax.random.key(0), flat.shape, flat.dtype)
    held = respond(probe) == probe
    inherited = jnp.where(held & (flat == _flatten(start)[0]), _flatten(start_change)[0], 0)
    _, push = jax.jvp(step, (flat, task.rows), (inherited, task_change.rows))

    def system(change: Vector) -> Vector:
        return change - jnp.where(held, 0, respond(jnp.where(held, 0, change * unit)) / unit)

    def solve(operator: Callable[[Vector], Vector], target: Vector) -> Vector:
        return _solve(operator, target, settled)

    free = jax.lax.custom_linear_solve(system, jnp.where(held, 0, push / unit), solve, solve)
    change = inherited + jnp.where(held, 0, free * unit)
    _, score_changes = jax.jvp(scores, (flat, task), (change, task_change))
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
