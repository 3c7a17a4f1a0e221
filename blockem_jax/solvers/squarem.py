"""SQUAREM (Varadhan and Roland, 2008), at one pass a round."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.programs.calls import program, staged
from blockem_jax.programs.staging import M_STEPS
from blockem_jax.solvers import extrapolation
from blockem_jax.solvers.base import Flag, Report, Rules, Solver, State, exact_state, suits_pieces
from blockem_jax.solvers.em import plain_step
from blockem_jax.solvers.extrapolation import difference

_GROWTH = 4.0
# Below this, EM converges so fast that a leap would add nothing.
_SHORTEST_LEAP = 1.2


class Memory(NamedTuple):
    step: Any  # the EM step from the previous model
    primed: Flag  # whether that step was the one taken
    longest: Scalar  # the step length allowed
    length: Scalar  # the one last tried
    horizon: Scalar


@saveable
class SquaremReceipt(NamedTuple):
    step_length: Scalar  # 1 for a plain EM round


class Squarem(Solver):
    """EM with squared extrapolation: plain rounds alternate with leaps along the last two steps.

    A leap is kept only if the exact objective does not fall, so the fit stays monotone.
    """

    def configure(self, model: LatentModel, rows: Rows) -> tuple[Solver, Rules]:
        return self, Rules(rejections=1, piecewise=suits_pieces(model, rows))

    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        return replace(exact_state(model, rows), memory=_first_memory(model, rows))

    def recover(self, state: State, refused: State) -> Memory:
        longest = jnp.maximum(_GROWTH, refused.memory.length / 2)
        return refused.memory._replace(longest=longest)

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        candidate, memory, report = _step(state, rows)
        return replace(exact_state(candidate, rows), memory=memory), report


@program
def _first_memory(model: LatentModel, rows: Rows) -> Memory:
    one = jnp.ones((), rows.dtype)
    return Memory(difference(model, model), jnp.array(False), _GROWTH * one, one, one)


@staged(M_STEPS)
def _step(state: State, rows: Rows) -> tuple[LatentModel, Memory, Report]:
    model, memory = state.model, state.memory
    target, report = plain_step(state, rows)
    step = difference(target, model)
    first_and_bend = extrapolation.stack(memory.step, difference(step, memory.step))
    squares = jnp.diagonal(extrapolation.gram(model, first_and_bend, rows))
    wanted = jnp.where(memory.primed, jnp.sqrt(safe_divide(squares[0], squares[1])), 1)
    length = jnp.clip(wanted, 1, memory.longest)
    extra = extrapolation.combine(jnp.stack([2 * (length - 1), length**2 - 1]), first_and_bend)
    worthwhile = (length > _SHORTEST_LEAP) & extrapolation.is_ascent(report)
    candidate, leapt = extrapolation.leap(target, extra, worthwhile, rows)

    horizon = extrapolation.remember_horizon(memory.horizon, wanted, leapt)
    longest = jnp.where(leapt & (wanted > length), _GROWTH * memory.longest, memory.longest)
    report = report._replace(
        completes_cycle=~leapt,
        least_horizon=horizon,
        receipt=SquaremReceipt(jnp.where(leapt, length, 1)),
    )
    memory = Memory(step, ~leapt, longest, length, horizon)
    return candidate, memory, report.for_leap(leapt, target)
