"""The stop rule: an estimate of the gain still to come.

EM crawls, so a small gain alone proves little. If gains shrink by a ratio r a round, what remains
is gain / (1 - r). The gains followed are those of Q, which can be worked out far below the
rounding of the objective.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from blockem_jax.models.base import Scalar
from blockem_jax.numerics.control import choose
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.solvers.base import Flag, Limits, Proof, Report

# Gains that do not shrink at all are taken to go on for this many rounds.
_LONGEST_HORIZON = 1e4


class Trend(NamedTuple):
    """Recent gains. A sweep is a run of rounds that gives every block a turn."""

    gain_per_move: Scalar  # from the last round whose gain stood clear of rounding
    this_sweep: Scalar
    last_sweep: Scalar
    last_ratio: Scalar
    quiet_rounds: Int[Array, ""]
    quiet_sweep: Flag  # whether every round of this sweep gained under tol
    remaining: Scalar

    @classmethod
    def empty(cls, like: Scalar) -> "Trend":
        zero, endless = jnp.zeros_like(like), jnp.full_like(like, jnp.inf)
        return cls(zero, zero, zero, zero + 1, jnp.int32(0), jnp.array(True), endless)


def squared_move(old: Any, new: Any, like: Scalar) -> Scalar:
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    moves = [jnp.sum((b - a) ** 2) for a, b in pairs if eqx.is_inexact_array(a)]
    return sum(moves, jnp.zeros_like(like))


def follow(
    trend: Trend, report: Report, move: Scalar, tol: Scalar, limits: Limits
) -> tuple[Trend, Flag]:
    """The trend after an accepted round, and whether the fit has converged."""
    # Where rounding hides the gain, it still scales with the square of the step.
    visible = report.progress > 16 * report.progress_rounding
    guessed = jnp.minimum(trend.gain_per_move * move, 16 * report.progress_rounding)
    gain = jnp.where(visible, report.progress, jnp.where(move > 0, guessed, 0))
    gain_per_move = jnp.where(
        visible & jnp.isfinite(gain), safe_divide(gain, move), trend.gain_per_move
    )
    quiet = gain < tol
    ongoing = trend._replace(
        gain_per_move=gain_per_move,
        this_sweep=trend.this_sweep + gain,
        quiet_rounds=jnp.where(quiet, trend.quiet_rounds + 1, 0),
        quiet_sweep=trend.quiet_sweep & quiet,
    )

    swept = ongoing.this_sweep
    comparable = (trend.last_sweep > 0) & jnp.isfinite(trend.last_sweep)
    ratio = jnp.where(comparable, jnp.minimum(safe_divide(swept, trend.last_sweep), 1), 1)
    # The slower of the last two ratios, so that one lucky drop ends nothing.
    slower = jnp.maximum(ratio, trend.last_ratio)
    horizon = jnp.maximum(1 / jnp.maximum(1 - slower, 1 / _LONGEST_HORIZON), report.least_horizon)
    # Near a fixed point the objective gains 1 + sqrt(ratio) times what Q does.
    in_objective = jnp.where(jnp.asarray(report.proof) == Proof.NOTHING, 1, 1 + jnp.sqrt(slower))
    remaining = swept * in_objective * horizon
    closed = ongoing._replace(
        this_sweep=jnp.zeros_like(swept),
        last_sweep=swept,
        last_ratio=ratio,
        quiet_sweep=jnp.array(True),
        remaining=remaining,
    )
    patient = ongoing.quiet_sweep & (ongoing.quiet_rounds >= limits.stall_patience)
    at_fixed_point = (swept == 0) & (tol >= 0)
    ends = jnp.asarray(report.completes_sweep)
    return choose(ends, closed, ongoing), ends & (at_fixed_point | (patient & (remaining < tol)))
