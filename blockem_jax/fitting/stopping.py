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

from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import choose
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.solvers.base import SHORTEST_HORIZON, Flag, Proof, Report, Rules, State, typical

# Gains that do not shrink at all are taken to go on for this many rounds.
_LONGEST_HORIZON = 1e4
_MOST_RECESSION = 0.9
_CYCLES_TO_SEE_JITTER, _LEAPS_TO_SEE_JITTER = 12, 48
# A weight or probability that starts this far under the largest gains nothing visible for many
# rounds, however wrong it is.
_DORMANT = 1e-6
# The growth in a round that counts as waking, for numbers that cannot be probabilities.
_WAKING = 0.01


class Change(NamedTuple):
    """A `tol` with scikit-learn's rule: stop a round after the objective moves by under `bound`.

    A spectrum also goes on while some cell grows by over 4% in a round of EM.
    """

    bound: Any


class Path(NamedTuple):
    """Where the parameters were some cycles ago, and the sum of their squared steps since."""

    origin: list[Array]
    travelled: list[Array]
    cycles: Int[Array, ""]

    @classmethod
    def starting_at(cls, model: LatentModel) -> "Path":
        origin = _parameters(model)
        return cls(origin, [jnp.zeros_like(leaf) for leaf in origin], jnp.int32(0))


class Leaps(NamedTuple):
    """The exact objective some leaps ago, and their number."""

    objective: Scalar
    taken: Int[Array, ""]


class Trend(NamedTuple):
    """Recent gains. A cycle is a run of rounds that gives every block a turn."""

    gain_per_move: Scalar  # from the last round whose gain stood clear of rounding
    this_cycle: Scalar
    largest: Scalar  # of this cycle's rounds
    last_cycle: Scalar
    last_ratio: Scalar
    quiet_rounds: Int[Array, ""]
    quiet_cycle: Flag  # whether every round of this cycle gained under tol
    remaining: Scalar
    change: Scalar  # in the objective, over the last accepted round
    path: Path
    leaps: Leaps
    dormant: list[Array]  # for each parameter, whether it is among those watched for waking

    @classmethod
    def empty(cls, state: State) -> "Trend":
        zero, path = jnp.zeros_like(state.objective), Path.starting_at(state.model)
        return cls(
            gain_per_move=zero,
            this_cycle=zero,
            largest=zero,
            last_cycle=zero,
            last_ratio=zero + 1,
            quiet_rounds=jnp.int32(0),
            quiet_cycle=jnp.array(True),
            remaining=zero + jnp.inf,
            change=zero + jnp.inf,
            path=path,
            leaps=Leaps(state.objective, jnp.int32(0)),
            dormant=list(map(_next_to_zero, path.origin)),
        )


def _parameters(model: LatentModel) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(model) if eqx.is_inexact_array(leaf)]


def _next_to_zero(leaf: Array) -> Array:
    return jnp.abs(leaf) < _DORMANT * jnp.max(leaf, initial=0)


def _still_dormant(dormant: Array, leaf: Array) -> Array:
    """While a weight that started next to 0 catches up, its rivals can sink as low.

    One that stays exactly 0, as padding does, has no rivals.
    """
    return dormant | (jnp.any(dormant & (leaf != 0)) & _next_to_zero(leaf))


def _walk(
    path: Path, steps: list[Array], model: LatentModel, ends_cycle: Flag
) -> tuple[Path, Flag]:
    """The path after a round, and whether no parameter has got anywhere along it."""
    travelled = [total + step for total, step in zip(path.travelled, steps, strict=True)]
    path = Path(path.origin, travelled, path.cycles + ends_cycle.astype(jnp.int32))
    parts = zip(_parameters(model), path.origin, travelled, strict=True)
    aimless = jnp.array([jnp.all((now - then) ** 2 <= total) for now, then, total in parts])
    long_enough = path.cycles >= _CYCLES_TO_SEE_JITTER
    return choose(long_enough, Path.starting_at(model), path), long_enough & jnp.all(aimless)


def _count(leaps: Leaps, state: State, report: Report, tol: Scalar) -> tuple[Leaps, Flag]:
    """The leaps after a round, and whether many have gained nothing that the objective can show.

    Leaps follow the rounding of the statistics as a random walk, which can pass for progress.
    """
    taken = leaps.taken + (jnp.asarray(report.proof) == Proof.OBJECTIVE).astype(jnp.int32)
    is_due = state.exact & (taken >= _LEAPS_TO_SEE_JITTER)
    digits = 2 * epsilon(tol) * jnp.abs(state.objective)
    is_flat = state.objective - leaps.objective <= digits + jnp.minimum(
        tol, typical(state.rounding)
    )
    renewed = Leaps(state.objective, jnp.int32(0))
    return choose(is_due, renewed, leaps._replace(taken=taken)), is_due & is_flat


def _is_waking(dormant: list[Array], old: LatentModel, new: LatentModel, tol: Scalar) -> Flag:
    """A weight that EM multiplies by 1 + g may have up to g to gain, however small it is."""

    def grows(was: Array, before: Array, after: Array) -> Flag:
        least = jnp.where(jnp.all(after <= 1), jnp.maximum(tol, 64 * epsilon(after)), _WAKING)
        return jnp.any(was & (after - before > least * before)) & jnp.all(after >= 0)

    return jnp.any(jnp.array(list(map(grows, dormant, _parameters(old), _parameters(new)))))


def _horizon(last_ratio: Scalar, ratio: Scalar) -> Scalar:
    """How many gains like the latest are still to come."""
    before, now = (1 / jnp.maximum(1 - r, 1 / _LONGEST_HORIZON) for r in (last_ratio, ratio))
    # A horizon that recedes by d a cycle means gains that follow a power law, whose sum is
    # 1 / (1 - d) times longer. Taking the longer of two keeps one lucky drop from ending the fit.
    return jnp.maximum(before, now) / (1 - jnp.clip(now - before, 0, _MOST_RECESSION))


def follow(
    trend: Trend, old: State, new: State, report: Report, tol: Scalar, rules: Rules
) -> tuple[Trend, Flag]:
    """The trend after an accepted round, and whether the fit has converged."""
    ends = jnp.asarray(report.completes_cycle)
    pairs = zip(_parameters(old.model), _parameters(new.model), strict=True)
    steps = [(after - before) ** 2 for before, after in pairs]
    move = sum((jnp.sum(step) for step in steps), jnp.zeros_like(tol))
    path, aimless = _walk(trend.path, steps, new.model, ends)
    # Where rounding hides the gain, it still scales with the square of the step.
    visible = report.progress > 16 * report.progress_rounding
    guessed = jnp.minimum(trend.gain_per_move * move, 16 * report.progress_rounding)
    gain = jnp.where(visible, report.progress, jnp.where(move > 0, guessed, 0))
    gain_per_move = jnp.where(
        visible & jnp.isfinite(gain), safe_divide(gain, move), trend.gain_per_move
    )
    ascends = jnp.asarray(report.proof) != Proof.NOTHING
    seeks_maximum = rules.reaches_fixed_point
    # A leap is blind to what is dormant, and may shrink a weight that EM would grow.
    stepped = new.model if report.em_target is None else report.em_target
    waking = seeks_maximum & _is_waking(trend.dormant, old.model, stepped, tol)
    quiet = (gain < tol) & ~waking
    leaps, in_vain = _count(trend.leaps, new, report, tol)
    ongoing = trend._replace(
        path=path,
        leaps=leaps,
        dormant=list(map(_still_dormant, trend.dormant, _parameters(new.model))),
        change=new.objective - old.objective,
        gain_per_move=gain_per_move,
        this_cycle=trend.this_cycle + gain,
        largest=jnp.maximum(trend.largest, gain),
        quiet_rounds=jnp.where(quiet, trend.quiet_rounds + 1, 0),
        quiet_cycle=trend.quiet_cycle & quiet,
    )

    gained = ongoing.this_cycle
    comparable = (trend.last_cycle > 0) & jnp.isfinite(trend.last_cycle)
    ratio = jnp.where(comparable, jnp.minimum(safe_divide(gained, trend.last_cycle), 1), 1)
    # Near a fixed point the objective gains 1 + sqrt(ratio) times what Q does.
    in_objective = jnp.where(ascends, 1 + jnp.sqrt(ratio), 1)
    horizon = jnp.maximum(_horizon(trend.last_ratio, ratio), report.least_horizon)
    hidden = jnp.where(ascends, ongoing.largest * SHORTEST_HORIZON, 0)
    remaining = in_objective * jnp.maximum(gained * horizon, hidden)
    closed = ongoing._replace(
        this_cycle=jnp.zeros_like(gained),
        largest=jnp.zeros_like(gained),
        last_cycle=gained,
        last_ratio=ratio,
        quiet_cycle=jnp.array(True),
        remaining=remaining,
    )
    patient = ongoing.quiet_cycle & (ongoing.quiet_rounds >= rules.stall_patience)
    # Gains that grow, however small, are those of a fit that is leaving a saddle.
    patient &= ~(seeks_maximum & visible & (gained > trend.last_cycle))
    # Parameters that only jitter are as near a fixed point as the dtype allows.
    aimless |= in_vain
    at_fixed_point = ((gained == 0) | (aimless & (gain <= new.rounding))) & ~waking & (tol >= 0)
    return choose(ends, closed, ongoing), ends & (at_fixed_point | (patient & (remaining < tol)))
