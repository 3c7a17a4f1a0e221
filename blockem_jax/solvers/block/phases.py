"""The phases of a block round that touch the model or the rows. Each can be timed on its own."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from blockem_jax.data.rows import Rows
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.families.stacks import split
from blockem_jax.models.base import Expectation, Scalar
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.passes import MixtureStatistics, full_pass
from blockem_jax.models.mixture.update import Update
from blockem_jax.numerics.control import choose, replace, when
from blockem_jax.solvers.base import Flag, Report, State, report_from
from blockem_jax.solvers.block import partial
from blockem_jax.solvers.block.partial import Normaliser, Outcome
from blockem_jax.solvers.block.restriction import Restriction
from blockem_jax.solvers.block.schedule import Plan

# In nats for each of its rows. A component that gains more has narrowed or jumped so far that its
# statistics have few digits, so the exact objective must decide.
_MOST_CERTIFIED_GAIN = 1.5


class Candidate(NamedTuple):
    model: Mixture
    block_gains: PerComponent
    report: Report
    certified: Flag


def exact_pass(model: Mixture, rows: Rows) -> tuple[Expectation, Normaliser]:
    expectation, log_likelihood = full_pass(model, rows, keep_normaliser=True)
    assert log_likelihood is not None
    return expectation, Normaliser.exact(log_likelihood)


def gains_on_offer(state: State, rows: Rows) -> PerComponent:
    """What each block would gain from its M-step, for a state whose statistics are all fresh."""
    update = Update(state.model, state.statistics, rows)
    gains = update.gains(update.maximise())[0] / rows.total_weight
    return jnp.where(gains > 0, gains, 0)


def _keeping_inactive(
    outcome: Outcome, old: MixtureStatistics, active: Mask, model: Mixture
) -> Outcome:
    new = outcome.expectation.statistics
    groups = zip(split(active, model.groups), new.groups, old.groups, strict=True)
    statistics = MixtureStatistics(
        jnp.where(active, new.counts, old.counts), tuple(choose(*entry) for entry in groups)
    )
    return outcome._replace(expectation=outcome.expectation._replace(statistics=statistics))


Passed = tuple[Outcome, Restriction | None]


def _on_lists(
    flag: Flag, work: Callable[[], tuple[Restriction, Expectation, Scalar]], otherwise: Passed
) -> Passed:
    def passed() -> Passed:
        restriction, expectation, columns = work()
        return otherwise[0]._replace(expectation=expectation, columns=columns), restriction

    return when(flag, passed, otherwise)


def e_step(state: State, plan: Plan, restrict: Flag, rows: Rows, narrow: Array | None) -> Passed:
    """The active statistics and the split normaliser. An unchanged selection has them already."""
    model, memory, zero = state.model, state.memory, jnp.zeros_like(state.objective)
    outcome = Outcome(
        Expectation(state.statistics, zero, state.rounding), memory.normaliser, zero, jnp.int32(0)
    )
    needed = jnp.any(plan.active != memory.split_for)
    restriction, is_listed, listing = memory.restriction, jnp.array(False), zero
    if restriction is not None:
        wanted = restrict & state.exact
        restriction, listing = restriction.renewed(model, wanted, memory.ledger.rounds, rows)
        is_listed, work = (
            restriction.holds,
            functools.partial(restriction.selected, state, plan.active, rows),
        )
        outcome, restriction = _on_lists(needed & is_listed, work, (outcome, restriction))
    outcome = when(
        needed & ~is_listed & ~(plan.everything & state.exact),
        lambda: partial.scan(model, plan.active, memory.normaliser, rows, narrow, updated=False),
        outcome,
    )
    outcome = outcome._replace(columns=outcome.columns + listing)
    return _keeping_inactive(outcome, state.statistics, plan.active, model), restriction


def m_step(
    state: State, plan: Plan, before: Outcome, boundary_step: ArrayLike | None, rows: Rows
) -> Candidate:
    statistics = before.expectation.statistics
    update = Update(state.model, statistics, rows, plan.active, before.normaliser.log_likelihood)
    model = update.maximise(boundary_step)
    block_gains, gain, size = update.gains(model)
    state = replace(state, statistics=statistics)
    report = report_from(state, gain, size, rows)
    certified = jnp.isfinite(gain) & (report.q_gain >= -report.progress_rounding)
    q_gain = jnp.where(certified, jnp.maximum(report.q_gain, 0), report.q_gain)
    counts = jnp.maximum(statistics.counts, rows.lightest)
    leapt = jnp.any(plan.active & (block_gains > _MOST_CERTIFIED_GAIN * counts))
    report = report._replace(q_gain=jnp.where(leapt, jnp.nan, q_gain))
    certified &= ~leapt
    return Candidate(model, block_gains / rows.total_weight, report, certified)


def score(
    model: Mixture,
    candidate: Mixture,
    plan: Plan,
    passed: Passed,
    exact_next: Flag,
    rows: Rows,
    narrow: Array | None,
) -> Passed:
    """The candidate's E-step from its active components, or from their lists."""
    before, restriction = passed
    outcome, is_listed = before._replace(columns=jnp.zeros_like(before.columns)), jnp.array(False)
    if restriction is not None:
        is_listed = restriction.holds
        work = functools.partial(restriction.updated, model, candidate, plan.active, rows)
        outcome, restriction = _on_lists(is_listed & ~exact_next, work, (outcome, restriction))
    outcome = when(
        ~plan.everything & ~is_listed,
        lambda: partial.update(candidate, plan.active, before.normaliser, rows, narrow),
        outcome,
    )
    statistics = before.expectation.statistics
    return _keeping_inactive(outcome, statistics, plan.active, candidate), restriction


def audit(
    candidate: Mixture, outcome: Outcome, wanted: Flag, is_split: Flag, rows: Rows
) -> tuple[Outcome, Flag, Scalar]:
    """An exact E-step if one is wanted or needed; whether it was; and the normaliser's error."""
    overflowed = outcome.drifted_rows > partial.redo_capacity(rows)
    no_error = jnp.zeros((), rows.dtype)

    def exactly() -> tuple[Outcome, Scalar]:
        expectation, normaliser = exact_pass(candidate, rows)
        error = jnp.abs(outcome.normaliser.log_likelihood - normaliser.anchor)
        error = jnp.max(jnp.where(rows.dense_weights() > 0, error, 0))
        audited = outcome._replace(expectation=expectation, normaliser=normaliser)
        return audited, jnp.where(is_split & ~overflowed, error, no_error)

    exact = wanted | overflowed
    outcome, error = when(exact, exactly, (outcome, no_error))
    return outcome, exact, error
