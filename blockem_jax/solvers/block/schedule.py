"""Choosing each round's blocks by gain per cost, as masked arithmetic of fixed shape."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from blockem_jax.data.options import NEVER
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.base import Scalar
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.solvers.base import Count, Flag
from blockem_jax.solvers.block.options import Freeze, Schedule


class Ledger(NamedTuple):
    """What the scheduler remembers."""

    gains: PerComponent  # each block's last measured gain in Q
    skipped: Int[Array, " components"]  # rounds since its last turn
    had_turn: Mask  # in this cycle
    still: Int[Array, " components"]  # rounds for which it has met the test of `Freeze`
    retired: Mask
    selection: Mask
    wave_left: Count
    rounds: Count
    since_refresh: Count
    since_audit: Count
    rejections: Count

    @classmethod
    def empty(cls, weights: PerComponent) -> "Ledger":
        none, never, zero = (
            jnp.zeros(len(weights), bool),
            jnp.zeros(len(weights), jnp.int32),
            jnp.int32(0),
        )
        return cls(jnp.zeros_like(weights), never, none, never, none, none, *(zero,) * 5)

    def refused(self, attempted: "Ledger") -> "Ledger":
        """The ledger once the round that led to `attempted` is undone."""
        tried = attempted.selection
        return attempted._replace(
            gains=jnp.where(tried, 0, self.gains),
            had_turn=self.had_turn,
            still=self.still,
            retired=self.retired,
            wave_left=jnp.int32(0),
            since_audit=self.since_audit,
            rejections=self.rejections + 1,
        )


class Plan(NamedTuple):
    """One round's choice."""

    active: Mask
    eligible: Mask
    forced: Mask  # starved blocks
    dormant: Mask
    everything: Flag  # whether no live block sits out
    chosen: Flag  # whether the budget decided it
    refresh: Flag
    degenerate: Flag
    reused: Flag
    escape: Flag


def greedy(
    scores: PerComponent, costs: PerComponent, eligible: Mask, forced: Mask, budget: Scalar
) -> Mask:
    """The forced blocks, then the others by falling score, passing over any that do not fit."""
    order = jnp.argsort(jnp.where(eligible, -scores, jnp.inf), stable=True)
    costs, eligible = costs[order], eligible[order]
    budget = budget * (1 + 4 * epsilon(budget))

    def left(chosen: Mask) -> Scalar:
        return budget - jnp.sum(jnp.where(chosen, costs, 0))

    def fitting(chosen: Mask) -> Mask:
        return eligible & ~chosen & (costs <= left(chosen))

    # Each step takes a whole run of blocks, so there is at most one for each distinct cost.
    def take_run(chosen: Mask) -> Mask:
        fits = fitting(chosen)
        return chosen | (fits & (jnp.cumsum(jnp.where(fits, costs, 0)) <= left(chosen)))

    chosen = jax.lax.while_loop(lambda chosen: jnp.any(fitting(chosen)), take_run, forced[order])
    chosen = chosen.at[0].set(chosen[0] | (eligible[0] & ~jnp.any(chosen)))
    return jnp.zeros_like(chosen).at[order].set(chosen)


def eligibility(ledger: Ledger, weights: PerComponent, options: Schedule) -> tuple[Mask, Mask]:
    """Which blocks are live, and which of those are heavy enough to compete for the budget."""
    live = (weights > 0) & ~ledger.retired
    return live, live & (weights >= options.weight_tol)


def plan_round(
    ledger: Ledger,
    weights: PerComponent,
    costs: PerComponent,
    fraction: ArrayLike,
    least_share: ArrayLike,
    options: Schedule,
    escape: Flag,
) -> Plan:
    """The blocks to run. All do if the budget buys under `least_share` of the gain."""
    live, eligible = eligibility(ledger, weights, options)
    scores = ledger.gains / costs
    highest = jnp.max(jnp.where(eligible, scores, 0))
    spread = highest - jnp.min(jnp.where(eligible, scores, highest))
    forced = eligible & (ledger.skipped >= options.max_skip_rounds)

    refresh = (ledger.rounds == 0) | (ledger.since_refresh + 1 >= options.full_refresh_interval)
    whole = refresh | escape | (jnp.asarray(fraction) >= 1) | ~jnp.any(eligible)
    tied = spread <= options.tie_tol + 16 * epsilon(scores) * highest
    wave = ledger.selection & eligible
    reused = ~whole & ~tied & (ledger.wave_left > 0) & jnp.any(wave) & ~jnp.any(forced & ~wave)
    budget = jnp.sum(jnp.where(eligible, costs, 0)) * fraction
    bought = greedy(scores, costs, eligible, forced, budget)
    bought_gain, all_gain = (jnp.sum(jnp.where(m, ledger.gains, 0)) for m in (bought, eligible))
    diffuse = ~reused & (bought_gain < least_share * all_gain)
    degenerate = ~whole & (tied | diffuse)
    active = jnp.select([whole | diffuse, degenerate, reused], [live, eligible, wave], bought)
    whole = whole | diffuse
    return Plan(
        active=active,
        eligible=jnp.where(whole, live, eligible),
        forced=forced & ~whole,
        dormant=live & ~eligible & ~whole,
        everything=jnp.all(active == (weights > 0)),
        chosen=~refresh & ~escape & ~degenerate,
        refresh=refresh,
        degenerate=degenerate,
        reused=reused,
        escape=escape,
    )


def record(
    ledger: Ledger, plan: Plan, gains: PerComponent, audited: Flag, may_end: Flag, options: Schedule
) -> tuple[Ledger, Flag]:
    """The ledger after an accepted round, and whether that round completed a cycle."""
    had_turn = ledger.had_turn | plan.active
    # A dormant block may be about to grow, so the cycle waits for the refresh that shows it.
    owed = plan.eligible | (plan.dormant & (options.full_refresh_interval != NEVER))
    cycled = jnp.all(had_turn | ~owed) & may_end
    new_wave = jnp.where(
        plan.chosen & ~plan.everything, options.schedule_wave_rounds - 1, 0
    ).astype(jnp.int32)
    return ledger._replace(
        gains=jnp.where(plan.active, jnp.where(gains > 0, gains, 0), ledger.gains),
        skipped=jnp.where(plan.active, 0, ledger.skipped + 1),
        had_turn=had_turn & ~cycled,
        selection=plan.active,
        wave_left=jnp.where(plan.reused, ledger.wave_left - 1, new_wave),
        rounds=ledger.rounds + 1,
        since_refresh=jnp.where(plan.refresh, 0, ledger.since_refresh + 1),
        since_audit=jnp.where(audited, 0, ledger.since_audit + 1),
        rejections=jnp.int32(0),
    ), cycled


def retire_vanished(
    ledger: Ledger, old: PerComponent, new: PerComponent, options: Freeze
) -> Ledger:
    vanished = (new < options.weight_tol) & (jnp.abs(new - old) < options.weight_delta_tol)
    # A block that sat out has not shown that it is still.
    still = jnp.where(ledger.selection, jnp.where(vanished, ledger.still + 1, 0), ledger.still)
    return ledger._replace(still=still, retired=ledger.retired | (still >= options.freeze_patience))
