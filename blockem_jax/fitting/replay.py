"""Gradients of a fit that stops after a given number of rounds, by running those rounds again."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from blockem_jax.fitting.task import Task
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import when
from blockem_jax.solvers.base import Count
from blockem_jax.solvers.em import EM


def can_replay(task: Task, start: LatentModel) -> bool:
    """Other solvers choose their steps by the data, and a gradient M-step is itself a search."""
    is_plain = type(task.solver) is EM and task.solver.selector is None
    return is_plain and start.engine.has_statistics


def smooth_round(model: LatentModel, task: Task) -> LatentModel:
    return model.engine.smooth_step(model.engine.expect(task.rows).statistics, task.rows)


def scores(model: LatentModel, task: Task) -> tuple[Array, Array | None]:
    """The objective, and any score on held-out rows."""
    objective = model.engine.expect(task.rows).objective(model, task.rows)
    return objective, task.held_out and task.held_out.score(model)


@partial(jax.jit, static_argnames="max_rounds")
def replayed_changes(
    inputs: tuple[Task, LatentModel], changes: PyTree, n_rounds: Count, max_rounds: int
) -> tuple[Any, Any]:
    """How the model's real parameters and its scores follow the `changes` in the `inputs`."""

    def fitted(task: Task, start: LatentModel) -> tuple[Any, Any]:
        @jax.checkpoint  # so that a round keeps only its model
        def next_round(model: LatentModel, number: Count) -> tuple[LatentModel, None]:
            return when(number < n_rounds, partial(smooth_round, model, task), model), None

        numbers = jnp.arange(max_rounds, dtype=jnp.int32)
        model, _ = jax.lax.scan(next_round, start.engine.project(task.rows), numbers)
        return eqx.filter(model, eqx.is_inexact_array), scores(model, task)

    return jax.jvp(fitted, inputs, changes)[1]
