"""The default solver on large mixtures: waves of sparse rounds, between exact ones.

An exact round audits the wave before it, and makes the lists for the next. Only the step that
follows it shows what full EM has left to gain, so only that step counts for the stop rule.

Among thousands of components exact rounds are dear, so the lists are also renewed between them,
from each tile's neighbourhood.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from blockem_jax.data.ordered import Order
from blockem_jax.data.rows import Rows
from blockem_jax.models.base import Scalar, count_parameters
from blockem_jax.models.mixture import sparse
from blockem_jax.models.mixture.listing import (
    NEIGHBOURS,
    by_likeness,
    make_lists,
    make_neighbourhoods,
    narrowed,
)
from blockem_jax.models.mixture.lists import Lists, can_list
from blockem_jax.numerics import buckets
from blockem_jax.numerics.control import choose, replace, when
from blockem_jax.programs.calls import program, staged
from blockem_jax.programs.staging import KERNELS
from blockem_jax.solvers import hurrying
from blockem_jax.solvers.audit import Audit
from blockem_jax.solvers.base import (
    Count,
    Ending,
    Flag,
    Proof,
    Report,
    State,
    exact_state,
    state_from,
)
from blockem_jax.solvers.hurrying import Step
from blockem_jax.solvers.status import Verdict, first_true

_FEWEST_ROWS, _LEAST_WORK = 2**14, 2**26
# A listed pair costs about four dense ones, and a sparse round gains less.
_MOST_WORK = 0.14
_FIRST_GAP, _LONGEST_GAP = 6, 64
# Lists go stale as components move, and a long wave then only polishes the wrong optimum. So a wave
# scores no more than this share of a full pass's pairs.
_WAVE_WORK = 0.6
_FIRST_WAIT = 16
# Neighbourhoods pay once the mixture is this many times as large, and renew the lists this often.
_NEIGHBOURHOODS_IN_A_MIXTURE, _RENEWAL_GAP = 8, 6
_LISTINGS_FOR_AN_ORDER = 4
# A wave has run its course once a step gains this share of its first.
_SPENT = 1e-3


class Pace(NamedTuple):
    """When the next lists are due."""

    pays: Flag  # if not, rounds are dense until then
    left: Count  # rounds until then
    gap: Count
    listings: Count
    first_gain: Scalar  # of the step from the last exact state


class Wave(NamedTuple):
    steps: Any  # the memory of `hurrying`
    lists: Lists
    neighbourhoods: Lists | None  # as they were for the audit's model
    pace: Pace
    audit: Audit
    objective: Scalar  # of the state that the lists are for


def suits(model: Any, rows: Rows) -> bool:
    fewest_rows = buckets.edge(max(_FEWEST_ROWS, _LEAST_WORK // count_parameters(model)))
    return can_list(model, rows) and rows.total_rows > fewest_rows


_by_likeness = staged(KERNELS)(by_likeness)
_make_lists = staged(KERNELS)(make_lists)
_make_neighbourhoods = staged(KERNELS)(make_neighbourhoods)
_narrowed = staged(KERNELS)(narrowed)
_following = program(sparse.following)


@staged(KERNELS)
def _sparse_state(model: Any, rows: Rows, lists: Lists, exact: Any) -> State:
    return replace(state_from(model, sparse.sparse_pass(model, rows, lists), rows), exact=exact)


class Listing(NamedTuple):
    state: State
    lists: Lists
    neighbourhoods: Lists | None


def _listed(model: Any, rows: Rows, order: Order) -> Listing:
    if model.n_components < _NEIGHBOURHOODS_IN_A_MIXTURE * NEIGHBOURS:
        neighbourhoods, lists = None, _make_lists(model, rows, order)
    else:
        neighbourhoods = _make_neighbourhoods(model, rows, order)
        lists = _narrowed(model, rows, neighbourhoods)
    state = _sparse_state(model, rows, lists, np.True_)
    state = when(_are_rough(lists), lambda: exact_state(model, rows), state)
    return Listing(state, lists, neighbourhoods)


@program
def _are_rough(lists: Lists) -> Flag:
    return lists.are_rough


def start(model: Any, rows: Rows, steps: Any) -> State:
    listing = _listed(model, rows, _by_likeness(model, rows))
    return replace(listing.state, memory=_first_wave(listing, rows, steps))


@program
def _first_wave(listing: Listing, rows: Rows, steps: Any) -> Wave:
    state, lists, neighbourhoods = listing
    pays = lists.pay(rows, _MOST_WORK)
    gap = jnp.where(pays, jnp.int32(_FIRST_GAP), jnp.int32(_FIRST_WAIT))
    pace = Pace(pays, gap, gap, jnp.int32(1), jnp.zeros_like(state.objective))
    return Wave(steps, lists, neighbourhoods, pace, Audit.of(state), state.objective)


class Plan(NamedTuple):
    reorders: Flag
    relists: Flag
    is_sparse: Flag
    renews: Flag  # whether a sparse round first takes new lists from the neighbourhoods
    is_dense: Flag


def propose(state: State, rows: Rows) -> tuple[State, Report]:
    wave = state.memory
    can_renew = np.bool_(wave.neighbourhoods is not None)
    may_leap = _may_leap(wave.pace, can_renew)
    step = hurrying.next_step(replace(state, memory=wave.steps), rows, may_leap)
    plan = _plan(wave.pace, can_renew, wave.objective, state.objective, step.by_windows)
    model, after = step.model, Listing(replace(state, memory=None), wave.lists, wave.neighbourhoods)
    order = when(plan.reorders, lambda: _by_likeness(model, rows), wave.lists.order)

    def renewed() -> Lists:
        moved = _following(wave.neighbourhoods, wave.audit.model, model, rows)
        return _narrowed(model, rows, moved)

    def sparsely() -> Listing:
        lists = _following(wave.lists, state.model, model, rows)
        if wave.neighbourhoods is not None:
            lists = when(plan.renews, renewed, lists)
        return Listing(_sparse_state(model, rows, lists, np.False_), lists, wave.neighbourhoods)

    after = when(plan.relists, lambda: _listed(model, rows, order), after)
    after = when(plan.is_sparse, sparsely, after)
    proposed = when(plan.is_dense, lambda: exact_state(model, rows), after.state)
    return _account(state, step, plan, after._replace(state=proposed), rows)


def _is_stale(pace: Pace) -> Flag:
    return pace.pays & (pace.left % _RENEWAL_GAP == 0) & (pace.left < pace.gap)


@program
def _may_leap(pace: Pace, can_renew: Flag) -> Flag:
    """A leap that is refused would waste the pass that makes the lists."""
    return (pace.left > 0) & ~(can_renew & _is_stale(pace))


@program
def _plan(
    pace: Pace, can_renew: Flag, listed_for: Scalar, objective: Scalar, by_windows: Flag
) -> Plan:
    # A checkpoint that holds no lists resumes with those of its start.
    relists = (pace.left <= 0) | (pace.pays & (by_windows | (listed_for != objective)))
    is_due = pace.listings % _LISTINGS_FOR_AN_ORDER == 0
    return Plan(
        reorders=relists & (is_due | ~pace.pays),
        relists=relists,
        is_sparse=~relists & pace.pays,
        renews=~relists & can_renew & _is_stale(pace),
        is_dense=~relists & ~pace.pays,
    )


@program
def _account(
    state: State, step: Step, plan: Plan, after: Listing, rows: Rows
) -> tuple[State, Report]:
    wave, report, (proposed, lists, neighbourhoods) = state.memory, step.report, after
    gain = proposed.objective - state.objective
    # Falls count too, or the bound's rounding would add up to a gain.
    audit, failed = wave.audit.after(proposed, jnp.where(proposed.exact, 0, gain), state.rounding)
    pace = wave.pace._replace(
        left=wave.pace.left - 1,
        first_gain=jnp.where(state.exact, report.progress, wave.pace.first_gain),
    )
    is_spent = report.progress <= jnp.maximum(
        _SPENT * pace.first_gain, 16 * report.progress_rounding
    )
    pace = pace._replace(left=jnp.where(pace.pays & is_spent, 0, pace.left))
    pace = choose(plan.relists, _next_pace(pace, lists, rows), pace)

    # Q certifies a step only if the lists are sound, and a bound that falls says that they are not.
    fell = (
        plan.is_sparse & (gain < -state.rounding - proposed.rounding) & state.model.engine.ascends
    )
    is_bound = ~(state.exact & proposed.exact) & (report.proof == Proof.Q_AND_OBJECTIVE)
    report = report._replace(
        proof=jnp.where(is_bound, jnp.int32(Proof.Q_OR_OBJECTIVE), report.proof),
        progress=jnp.where(state.exact, report.progress, 0),
        progress_rounding=jnp.where(state.exact, report.progress_rounding, 0),
        completes_cycle=state.exact,
        veto=first_true([(failed, Verdict.AUDIT_FAILED), (fell, Verdict.OBJECTIVE_FELL)], 0),
    )
    steps = hurrying.without_secant(step.memory, proposed.exact & ~state.exact | plan.renews)
    wave = Wave(steps, lists, neighbourhoods, pace, audit, proposed.objective)
    return replace(proposed, memory=wave), report


def _next_pace(pace: Pace, lists: Lists, rows: Rows) -> Pace:
    pays = lists.pay(rows, _MOST_WORK)
    longest = jnp.clip(_WAVE_WORK / lists.work, _FIRST_GAP, _LONGEST_GAP).astype(jnp.int32)
    gap = jnp.select(
        [~pays, ~pace.pays],
        [jnp.maximum(2 * pace.gap, _FIRST_WAIT), jnp.int32(_FIRST_GAP)],
        jnp.minimum(2 * pace.gap, longest),
    )
    return pace._replace(pays=pays, left=gap, gap=gap, listings=pace.listings + 1)


def recover(state: State, refused: State) -> Wave:
    wave = state.memory
    steps = hurrying.recover(state.model, wave.steps, refused.memory.steps)
    # If a plain step was refused, the lists may be at fault.
    retries = hurrying.was_leap(refused.memory.steps) | ~wave.pace.pays
    return wave._replace(
        steps=steps, pace=wave.pace._replace(left=jnp.where(retries, wave.pace.left, 0))
    )


def finish(ending: Ending, last: State, rows: Rows) -> Ending:
    state, wave = ending.state, last.memory
    state = when(~state.exact, lambda: _listed(state.model, rows, wave.lists.order).state, state)
    return wave.audit.ending(ending._replace(state=state), last.rounding, rows)
