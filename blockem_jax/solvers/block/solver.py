"""One round of block EM: plan, E-step, M-step, and scoring the candidate."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from blockem_jax.data.options import as_real
from blockem_jax.data.rows import Rows
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.base import Expectation, LatentModel, Scalar
from blockem_jax.models.mixture import Mixture
from blockem_jax.models.mixture_pass import MixtureStatistics, split, sweep
from blockem_jax.models.mixture_update import Update
from blockem_jax.numerics.control import choose, replace, when
from blockem_jax.solvers.base import Flag, Limits, Proof, Report, Solver, State, measure_q_gain
from blockem_jax.solvers.block import partial, schedule
from blockem_jax.solvers.block.options import Freeze, Safeguards, Schedule
from blockem_jax.solvers.block.partial import Normaliser, Outcome
from blockem_jax.solvers.block.receipts import BlockReceipt, Work
from blockem_jax.solvers.block.schedule import Ledger, Mask, Plan


class Memory(NamedTuple):
    ledger: Ledger
    normaliser: Normaliser
    split_for: Mask  # the selection that the normaliser is split for; all False if none


class BlockEM(Solver):
    """Block-coordinate EM: each round updates the components that promise most gain per cost.

    A round spends at most `budget_fraction` of the cost of updating every eligible component,
    scores only those it updates, and leaves the others' parameters unchanged bit for bit. It
    wins where a few of many components are hard, and loses where they all move together.
    """

    budget_fraction: ArrayLike
    schedule: Schedule
    safeguards: Safeguards
    freeze: Freeze | None

    def __init__(
        self,
        budget_fraction: Any = 0.125,
        *,
        full_tree_every_round: bool = False,
        schedule: Schedule | None = None,
        safeguards: Safeguards | None = None,
        freeze: Freeze | None = None,
    ) -> None:
        fraction = as_real(budget_fraction, "budget_fraction", high=1, open_low=True)
        self.budget_fraction = 1.0 if full_tree_every_round else fraction
        self.schedule = _of_kind(schedule or Schedule(), Schedule, "schedule")
        self.safeguards = _of_kind(safeguards or Safeguards(), Safeguards, "safeguards")
        self.freeze = freeze and _of_kind(freeze, Freeze, "freeze")

    @staticmethod
    def supports(model: LatentModel) -> bool:
        """Whether the model's components can be updated one at a time."""
        return isinstance(model, Mixture)

    @property
    def limits(self) -> Limits:
        guards = self.safeguards
        patience = jnp.where(jnp.asarray(self.budget_fraction) >= 1, 1, guards.stall_patience)
        return Limits(guards.escape_after_rejections, patience, guards.accept_tolerance)

    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        if not isinstance(model, Mixture) or not self.supports(model):
            raise TypeError(
                f"BlockEM updates a Mixture one component at a time, and {type(model).__name__} "
                "has no such blocks. Use EM() or WindowEM()."
            )
        expectation, normaliser = _full_pass(model, rows)
        memory = Memory(
            Ledger.empty(model.weights), normaliser, jnp.zeros(model.n_components, bool)
        )
        return State.of(model, expectation, rows, memory)

    def recover(self, state: State, refused: State) -> State:
        ledger = state.memory.ledger.refused(refused.memory.ledger)
        return replace(state, memory=state.memory._replace(ledger=ledger))

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        model, ledger, guards = state.model, state.memory.ledger, self.safeguards
        costs, total = _structural_costs(model), rows.summary.total_weight
        fraction = self.budget_fraction
        escape = ledger.rejections >= guards.escape_after_rejections
        plan = schedule.plan_round(ledger, model.weights, costs, fraction, self.schedule, escape)

        before, selecting = _e_step(state, plan, rows)
        statistics = before.expectation.statistics
        update = Update(model, statistics, rows, plan.active, before.normaliser.log_likelihood)
        candidate = update.maximise(guards.boundary_weight_step)
        block_gains, gain, size = update.gains(candidate)
        report = measure_q_gain(
            replace(state, statistics=statistics), gain, size, rows, Proof.Q_OR_OBJECTIVE
        )
        certified = jnp.isfinite(gain) & (report.q_gain >= -report.progress_rounding)
        q_gain = jnp.where(certified, jnp.maximum(report.q_gain, 0), report.q_gain)

        # An audit just before a refresh also gives that refresh its statistics.
        audit_due = (ledger.since_audit + 1 >= guards.objective_audit_interval) | (
            ~plan.refresh & (ledger.since_refresh + 2 >= self.schedule.full_refresh_interval)
        )
        planned_exact = plan.everything | audit_due
        after, exact, drift = _score(candidate, plan, before, planned_exact | ~certified, rows)

        ledger_after, swept = schedule.record(
            ledger, plan, block_gains / total, exact, self.schedule
        )
        if self.freeze is not None:
            ledger_after = schedule.freeze_vanished(
                ledger_after, model.weights, candidate.weights, self.freeze
            )
        memory = Memory(ledger_after, after.normaliser, plan.active & ~exact)
        proposed = State.of(candidate, after.expectation, rows, memory)
        rounding = jnp.where(
            exact, proposed.rounding, jnp.maximum(proposed.rounding, state.rounding)
        )
        work = _count_work(plan, before, after, selecting, planned_exact, exact, drift, rows)
        return replace(proposed, exact=exact, rounding=rounding), report._replace(
            q_gain=q_gain,
            progress=jnp.where(certified, q_gain, jnp.abs(proposed.objective - state.objective)),
            completes_sweep=swept,
            receipt=BlockReceipt.of(
                plan, ledger, model.weights, costs, fraction, block_gains / total, q_gain, work
            ),
        )


def _of_kind(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}.")
    return value


def _structural_costs(model: Mixture) -> PerComponent:
    sizes = [group.n_components for group in model.groups]
    return jnp.asarray(
        np.repeat([group.n_parameters for group in model.groups], sizes), model.weights.dtype
    )


def _full_pass(model: Mixture, rows: Rows) -> tuple[Expectation, Normaliser]:
    expectation, log_likelihood = sweep(model.weights, model.groups, rows, keep_normaliser=True)
    assert log_likelihood is not None
    return expectation, Normaliser.exact(log_likelihood)


def _keeping_inactive(
    outcome: Outcome, old: MixtureStatistics, active: Mask, model: Mixture
) -> Outcome:
    new = outcome.expectation.statistics
    groups = zip(split(active, model.groups), new.groups, old.groups, strict=True)
    statistics = MixtureStatistics(
        jnp.where(active, new.counts, old.counts), tuple(choose(*entry) for entry in groups)
    )
    return outcome._replace(expectation=outcome.expectation._replace(statistics=statistics))


def _e_step(state: State, plan: Plan, rows: Rows) -> tuple[Outcome, Flag]:
    """The active statistics and the split normaliser, and whether they took a pass."""
    model, memory, zero = state.model, state.memory, jnp.int32(0)
    expectation = Expectation(state.statistics, jnp.zeros_like(state.objective), state.rounding)
    needed = ~(plan.everything & state.exact) & jnp.any(plan.active != memory.split_for)

    def selected() -> Outcome:
        outcome = partial.select(model, plan.active, memory.normaliser, rows)
        return _keeping_inactive(outcome, state.statistics, plan.active, model)

    return when(needed, selected, Outcome(expectation, memory.normaliser, zero, zero)), needed


def _score(
    candidate: Mixture, plan: Plan, before: Outcome, wants_exact: Flag, rows: Rows
) -> tuple[Outcome, Flag, Scalar]:
    """The candidate's E-step, whether it is exact, and the normaliser's error if audited."""

    def incrementally() -> Outcome:
        outcome = partial.update(candidate, plan.active, before.normaliser, rows)
        return _keeping_inactive(outcome, before.expectation.statistics, plan.active, candidate)

    outcome = when(~plan.everything, incrementally, before._replace(columns=jnp.int32(0)))
    overflowed = outcome.drifted_rows > partial.redo_capacity(rows)
    no_error = jnp.zeros((), rows.dtype)

    def exactly() -> tuple[Outcome, Scalar]:
        expectation, normaliser = _full_pass(candidate, rows)
        error = jnp.abs(outcome.normaliser.log_likelihood - normaliser.anchor)
        error = jnp.max(jnp.where(rows.dense_weights() > 0, error, 0))
        audited = outcome._replace(expectation=expectation, normaliser=normaliser)
        return audited, jnp.where(plan.everything | overflowed, no_error, error)

    exact = wants_exact | overflowed
    outcome, error = when(exact, exactly, (outcome, no_error))
    return outcome, exact, error


def _count_work(
    plan: Plan,
    before: Outcome,
    after: Outcome,
    selecting: Flag,
    planned_exact: Flag,
    exact: Flag,
    drift: Scalar,
    rows: Rows,
) -> Work:
    def real(value: Any) -> Scalar:
        return jnp.asarray(value).astype(rows.dtype)

    size, n_active, capacity = (
        len(plan.active),
        real(jnp.sum(plan.active)),
        partial.redo_capacity(rows),
    )
    redone = (after.drifted_rows > 0) & (after.drifted_rows <= capacity)
    passes = real(selecting) + real(~plan.everything)
    gathered = real(before.columns + after.columns)
    columns = gathered + size * (real(exact) + real(redone) * capacity / len(rows))
    return Work(
        density_columns=columns,
        responsibility_columns=columns,
        expected_columns=passes * n_active + size * real(planned_exact),
        reused_columns=jnp.maximum(passes * size - gathered, 0),
        expected_reused_columns=passes * (size - n_active),
        logspace_rows=after.drifted_rows,
        incremental_normalizer=~plan.everything & (after.drifted_rows <= capacity),
        normalizer_audit_max_abs_error=drift,
    )
