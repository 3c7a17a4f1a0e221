"""The default solver's step: plain EM for as long as that is fast, then whatever speeds it up."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.sequences import has_steps
from blockem_jax.models.base import LatentModel, Scalar, count_parameters
from blockem_jax.numerics import buckets, hardware
from blockem_jax.numerics.control import all_finite, choose, lane_max, replace, when
from blockem_jax.programs.calls import program, staged
from blockem_jax.programs.staging import M_STEPS
from blockem_jax.solvers import extrapolation, secants
from blockem_jax.solvers.base import (
    SHORTEST_HORIZON,
    Count,
    Flag,
    Report,
    State,
)
from blockem_jax.solvers.em import plain_step
from blockem_jax.solvers.extrapolation import difference
from blockem_jax.solvers.secants import Secants
from blockem_jax.solvers.window import WindowEM

# EM counts as slow once a round gains this share of what the one before it did.
_SLOW = 0.15
_FIRST_RADIUS = 0.1
LEAPS_REFUSED_IN_A_ROW = 2
# Leaps hold many copies of the model, so the largest models go without.
_MOST_LEAP_PARAMETERS = 2**22
# With fewer rows for each parameter, the noise of a window leads to worse optima than EM's.
_WINDOW_ROWS_PER_PARAMETER = 200
# On less data, window epochs cost far more to compile than they can save.
_FEWEST_WINDOW_ROWS = 3 * 2**14
# An epoch launches thousands of kernels, in whose time an accelerator could pass over as many.
_FEWEST_ACCELERATOR_WINDOW_ROWS = 2**22
_WINDOW_EM = WindowEM(n_blocks=32, window=3)
_MOST_EPOCHS = 12
_LEAST_EPOCH_GAIN = 3e-4


class Method(enum.IntEnum):
    """What a round of the default solver ran."""

    EM = 1
    WINDOW = 2
    QUASI_NEWTON = 3


@saveable
class AutoReceipt(NamedTuple):
    method: Count  # a `Method`
    epochs: Count  # window epochs within the round


class Memory(NamedTuple):
    secants: Secants
    move: Any  # from the previous model to this one; 0 if no secant should be drawn through it
    em_step: Any  # from the previous model
    gain: Scalar  # of that step
    slow: Flag
    windows_tried: Flag
    radius: Scalar
    length: Scalar  # of the last leap
    refusals: Count
    horizon: Scalar
    key: Any


class Step(NamedTuple):
    """A round, but for its pass."""

    model: Any
    report: Report
    memory: Any
    by_windows: Flag  # whether window epochs are due


def first_memory(model: LatentModel, rows: Rows, key: PRNGKeyArray) -> Memory | None:
    return _first_memory(model, rows, key) if suits_leaps(model) else None


def next_step(state: State, rows: Rows, may_leap: ArrayLike = np.True_) -> Step:
    plain = step = _em_step(state, rows)
    if state.memory is None:
        return step
    step = when(plain.memory.slow, lambda: _with_leap(plain, state, rows, may_leap), step)
    if _suits_windows(state.model, rows):
        step = when(plain.by_windows, lambda: _with_windows(step, state, rows), step)
    return step


def recover(model: LatentModel, memory: Memory | None, tried: Memory | None) -> Memory | None:
    """The memory with which to go on from `model`, once the step that left `tried` is refused."""
    if memory is None or tried is None:
        return None
    return tried._replace(
        move=difference(model, model),
        radius=jnp.where(was_leap(tried), tried.length / 3, tried.radius),
        refusals=memory.refusals + 1,
    )


def was_leap(memory: Memory | None) -> Flag:
    return jnp.array(False) if memory is None else memory.length > 0


def without_secant(memory: Memory | None, wanted: Flag) -> Memory | None:
    """For a step across which the function being climbed has changed."""
    return memory and memory._replace(
        move=choose(wanted, difference(memory.move, memory.move), memory.move)
    )


@program
def _first_memory(model: LatentModel, rows: Rows, key: PRNGKeyArray) -> Memory:
    still, no, one = difference(model, model), jnp.array(False), jnp.ones((), rows.dtype)
    return Memory(
        secants=Secants.empty(model),
        move=still,
        em_step=still,
        gain=jnp.inf * one,
        slow=no,
        windows_tried=no,
        radius=_FIRST_RADIUS * one,
        length=0 * one,
        refusals=jnp.int32(0),
        horizon=one,
        key=key,
    )


@staged(M_STEPS)
def _em_step(state: State, rows: Rows) -> Step:
    model, memory, no = state.model, state.memory, jnp.array(False)
    target, report = plain_step(state, rows)
    report = report._replace(receipt=_receipt(Method.EM))
    if memory is None:
        return Step(target, report, None, no)
    em_step, by_windows = difference(target, model), no
    slow = memory.slow | (report.q_gain > _SLOW * memory.gain)
    if _suits_windows(model, rows):
        worthwhile = SHORTEST_HORIZON * report.q_gain > _LEAST_EPOCH_GAIN
        by_windows = slow & extrapolation.is_ascent(report) & worthwhile & ~memory.windows_tried
    known = memory.secants.plus(memory.move, difference(memory.em_step, em_step))
    memory = memory._replace(
        secants=choose(memory.refusals > 0, memory.secants, known),
        move=em_step,
        em_step=em_step,
        gain=report.q_gain,
        slow=slow,
        length=jnp.zeros_like(memory.length),
        refusals=jnp.int32(0),
    )
    report = report.for_leap(no, target)._replace(least_horizon=memory.horizon)
    return Step(target, report, memory, by_windows)


@program
def _with_leap(step: Step, state: State, rows: Rows, allowed: ArrayLike) -> Step:
    target, report, memory, by_windows = step
    found = secants.direction(state.model, memory.secants, memory.em_step, memory.radius, rows)
    wanted = extrapolation.is_ascent(report) & ~by_windows & allowed
    wanted &= state.memory.refusals < LEAPS_REFUSED_IN_A_ROW
    candidate, leapt = extrapolation.leap(target, found.extra, wanted, rows)
    length = jnp.where(leapt, found.length, 0)
    memory = memory._replace(
        move=difference(candidate, state.model),
        radius=jnp.maximum(memory.radius, 2 * length),
        length=length,
        horizon=extrapolation.remember_horizon(memory.horizon, found.horizon, memory.slow),
    )
    report = report.for_leap(leapt, target)._replace(
        least_horizon=memory.horizon,
        receipt=choose(leapt, _receipt(Method.QUASI_NEWTON), report.receipt),
    )
    return Step(candidate, report, memory, by_windows)


@staged()
def _with_windows(step: Step, state: State, rows: Rows) -> Step:
    target, report, memory, wanted = step
    candidate, epochs = _window_epochs(target, state.objective, wanted, rows, memory.key)
    # Window epochs go too far for the old curvature to hold.
    memory = memory._replace(
        secants=Secants.empty(target), move=difference(target, target), windows_tried=wanted
    )
    report = report.for_leap(wanted, target)._replace(receipt=_receipt(Method.WINDOW, epochs))
    return Step(candidate, report, memory, wanted)


def _receipt(method: Method, epochs: Count | int = 0) -> AutoReceipt:
    return AutoReceipt(jnp.int32(method), jnp.int32(epochs))


def suits_leaps(model: LatentModel) -> bool:
    return model.extrapolates and count_parameters(model) <= _MOST_LEAP_PARAMETERS


def _suits_windows(model: LatentModel, rows: Rows) -> bool:
    fewest = _FEWEST_WINDOW_ROWS if hardware.on_cpu() else _FEWEST_ACCELERATOR_WINDOW_ROWS
    needed = max(fewest, _WINDOW_ROWS_PER_PARAMETER * count_parameters(model))
    return (
        model.engine.has_statistics
        and rows.source.is_mixed
        and not has_steps(rows.stand_in)
        and rows.total_rows > buckets.edge(needed)
    )


def _window_epochs(
    model: LatentModel,
    objective: Scalar,
    wanted: Flag,
    rows: Rows,
    key: PRNGKeyArray,
) -> tuple[LatentModel, Count]:
    """Epochs for as long as they pay, and how many that was."""

    def epoch(carried: tuple[State, Count, Flag]) -> tuple[State, Count, Flag]:
        state, done, going = carried
        after, _ = _WINDOW_EM.propose(state, rows)
        # The first running objective is noisier than the exact one, so it is no test of progress.
        paid = (done == 0) | (after.objective - state.objective > _LEAST_EPOCH_GAIN)
        taken = going & all_finite(after.model)
        done = done + going.astype(jnp.int32)
        return choose(taken, after, state), done, taken & paid & (done < _MOST_EPOCHS)

    first = replace(_WINDOW_EM.start(model, rows, key), objective=objective)
    last, done, _ = jax.lax.while_loop(
        lambda c: lane_max(c[2]), epoch, (first, jnp.int32(0), wanted)
    )
    return last.model, done
