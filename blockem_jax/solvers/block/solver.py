"""Block EM's options, and the order of a round."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, PRNGKeyArray

from blockem_jax.data.options import NEVER, as_real
from blockem_jax.data.preparation.checking import cast
from blockem_jax.data.rows import Rows
from blockem_jax.families.base import Mask
from blockem_jax.families.constraints import are_separate
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.base import LatentModel
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import has_prior
from blockem_jax.numerics.control import choose, is_traced, is_tracing, replace, when
from blockem_jax.solvers.audit import Audit
from blockem_jax.solvers.base import (
    Ending,
    Flag,
    Proof,
    Report,
    Rules,
    Solver,
    State,
    state_from,
)
from blockem_jax.solvers.block import phases, restriction, schedule
from blockem_jax.solvers.block.costs import Stopwatch, measured_costs, structural_costs
from blockem_jax.solvers.block.options import Freeze, Safeguards, Schedule
from blockem_jax.solvers.block.partial import Normaliser
from blockem_jax.solvers.block.policies import Arm, Context, Controller
from blockem_jax.solvers.block.receipts import BlockReceipt, Passes, Timing, Work
from blockem_jax.solvers.block.restriction import Restriction
from blockem_jax.solvers.block.schedule import Ledger, Plan
from blockem_jax.solvers.status import Verdict

_DEFAULT_BUDGET = 0.125
# If the default budget buys less of the gain than this, the components are moving together.
_LEAST_SHARE = 0.6
_FIRST_GAP, _LONGEST_GAP = 6, 12


class Memory(NamedTuple):
    ledger: Ledger
    normaliser: Normaliser
    split_for: Mask  # the selection that the normaliser is split for; all False if none
    restriction: Restriction | None
    costs: PerComponent
    controller: Controller | None
    audit: Audit


class Choice(NamedTuple):
    ledger: Ledger
    plan: Plan
    fraction: ArrayLike
    context: Context
    arm: Arm | None
    planned_exact: Flag  # whether an exact pass is due, be there lists or not


class BlockEM(Solver):
    """Block-coordinate EM: each round updates the components that promise most gain per cost.

    A round spends at most `budget_fraction` of the cost of updating every eligible component,
    scores only those it updates, and leaves the others' parameters unchanged bit for bit. It
    wins where a few of many components are hard. With no budget given it spends 1/8, or runs
    full rounds while the gain is spread over more components than that buys.

    - `full_tree_every_round`: update every component in every round, as a budget of 1 does.
    - `schedule`, `safeguards`, `freeze`: a `Schedule`, `Safeguards` and a `Freeze`.
    - `policy`: a `Bandit` or `DesignModel` that chooses the budget instead.
    - `cost_model`: free parameters ("structural"), or time ("measured"; host loop only).
    - `compute_dtype`: a narrower type for the scores of partial rounds. Sums stay wide.
    - `timed`: put phase times in the history. It slows the fit, and needs the host loop.
    """

    budget_fraction: ArrayLike
    least_share: ArrayLike
    schedule: Schedule
    safeguards: Safeguards
    policy: Controller | None
    freeze: Freeze | None
    measured: PerComponent | None
    narrow: Any  # an empty array of the compute type, since a dtype is no pytree leaf
    cost_model: str = eqx.field(static=True)
    timed: bool = eqx.field(static=True)

    def __init__(
        self,
        budget_fraction: ArrayLike | None = None,
        *,
        full_tree_every_round: bool = False,
        schedule: Schedule | None = None,
        safeguards: Safeguards | None = None,
        policy: Controller | None = None,
        freeze: Freeze | None = None,
        cost_model: Literal["structural", "measured"] = "structural",
        compute_dtype: DTypeLike | None = None,
        timed: bool = False,
    ) -> None:
        fraction = _DEFAULT_BUDGET if budget_fraction is None else budget_fraction
        fraction = as_real(fraction, "budget_fraction", high=1, open_low=True)
        self.least_share = _LEAST_SHARE if budget_fraction is None and policy is None else 0.0
        if cost_model not in ("structural", "measured"):
            raise ValueError(f"cost_model must be 'structural' or 'measured', not {cost_model!r}.")
        if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
            raise TypeError(f"compute_dtype must be a floating-point type, not {compute_dtype!r}.")
        if full_tree_every_round and policy is not None:
            raise ValueError("full_tree_every_round leaves a policy nothing to choose. Drop one.")
        self.budget_fraction = 1.0 if full_tree_every_round else fraction
        self.schedule = _of_kind(schedule, Schedule, "schedule") or Schedule()
        self.safeguards = _of_kind(safeguards, Safeguards, "safeguards") or Safeguards()
        self.policy = _of_kind(policy, Controller, "policy")
        self.freeze = _of_kind(freeze, Freeze, "freeze")
        self.narrow = None if compute_dtype is None else jnp.zeros(0, compute_dtype)
        self.cost_model, self.timed, self.measured = cost_model, bool(timed), None

    @staticmethod
    def supports(model: LatentModel) -> bool:
        """Whether the components of `model` can be updated one at a time."""
        return isinstance(model, Mixture) and all(map(are_separate, model.groups))

    def configure(self, model: LatentModel, rows: Rows) -> tuple[Solver, Rules]:
        if isinstance(model, Mixture) and not self.supports(model):
            raise ValueError(
                "BlockEM updates components one at a time, and those that are tied or "
                "structured, or have covariates, share parameters. Use the default solver, EM() or "
                "WindowEM()."
            )
        if not isinstance(model, Mixture):
            raise TypeError(
                f"BlockEM updates a Mixture one component at a time, and {type(model).__name__} "
                "has no such blocks. Use EM() or WindowEM()."
            )
        if not rows.source.is_resident:
            raise ValueError(
                "BlockEM keeps numbers for every row and returns to chosen rows, which a stream "
                "does not allow. Use the default solver, or load the data."
            )
        guards = self.safeguards
        # A budget of 1 is full EM, in which one quiet round says as much as several.
        is_full: Any = self.budget_fraction == 1
        patience = when(is_full, lambda: 1, guards.stall_patience)
        rules = Rules(
            guards.escape_after_rejections,
            patience,
            guards.accept_tolerance,
            always_exact=False,
            eager=self.timed,
        )
        if self.cost_model == "structural" or self.measured is not None:
            return self, rules
        if is_traced((model, rows)) or is_tracing():
            raise TypeError(
                "cost_model='measured' needs the host loop. Use 'structural' under a transform."
            )
        return replace(self, measured=measured_costs(model, rows)), rules

    def start(self, model: Any, rows: Rows, key: PRNGKeyArray) -> State:
        expectation, normaliser = phases.exact_pass(model, rows)
        state = state_from(model, expectation, rows)
        may_restrict = self.narrow is None and restriction.suits(model, rows)
        memory = Memory(
            ledger=Ledger.empty(model.weights),
            normaliser=normaliser,
            split_for=jnp.zeros(model.n_components, bool),
            restriction=Restriction.none(model, rows) if may_restrict else None,
            costs=structural_costs(model) if self.measured is None else self.measured,
            controller=cast(self.policy, rows.dtype),
            audit=Audit.of(state),
        )
        return replace(state, memory=memory)

    def recover(self, state: State, refused: State) -> Memory:
        ledger = state.memory.ledger.refused(refused.memory.ledger)
        return state.memory._replace(ledger=ledger, controller=refused.memory.controller)

    def finish(self, ending: Ending, last: State, rows: Rows) -> Ending:
        ending = last.memory.audit.ending(ending, self.safeguards.accept_tolerance, rows)
        return ending._replace(details=last.memory.controller)

    def _step(self, state: State, rows: Rows) -> tuple[State, Report]:
        return self.propose(state, rows) if self.timed else super()._step(state, rows)

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        if self.timed and is_traced(state):
            raise TypeError("timed=True needs the host loop. Call fit outside jit, vmap and scan.")
        watch, boundary = Stopwatch(self.timed), self.safeguards.boundary_weight_step
        choice = watch.run("scheduling", BlockEM._choose, self, state, rows)
        plan = choice.plan
        # Lists are renewed only after a refresh or an audit.
        is_renewed: Any = self.schedule.full_refresh_interval != NEVER
        is_renewed |= self.safeguards.objective_audit_interval != NEVER
        restrict = ~choice.planned_exact & is_renewed & self.schedule.restrict_rows
        passed = watch.run("e_step", phases.e_step, state, plan, restrict, rows, self.narrow)
        before, is_listed = passed[0], jnp.array(False) if passed[1] is None else passed[1].holds
        choice = choice._replace(planned_exact=choice.planned_exact | plan.everything & ~is_listed)
        candidate = watch.run("m_step", phases.m_step, state, plan, before, boundary, rows)
        wanted = choice.planned_exact | ~candidate.certified
        models = state.model, candidate.model
        after, listed = watch.run(
            "candidate", phases.score, *models, plan, passed, wanted, rows, self.narrow
        )
        is_split = ~plan.everything & ~is_listed
        after, exact, drift = watch.run(
            "audit", phases.audit, candidate.model, after, wanted, is_split, rows
        )
        passes = Passes(before, after, is_listed, exact, drift)
        listed = listed and listed._replace(holds=is_listed & ~exact)
        state = replace(state, memory=state.memory._replace(restriction=listed))
        proposed, report = watch.run(
            "accounting", BlockEM._account, self, state, choice, candidate, passes, rows
        )
        if self.timed:
            report = report._replace(
                receipt=replace(report.receipt, timing=Timing(**watch.readings()))
            )
        return proposed, report

    def _choose(self, state: State, rows: Rows) -> Choice:
        model, memory, options = state.model, state.memory, self.schedule
        ledger = memory.ledger
        if model.engine.has_statistics:  # their M-steps cost next to nothing beside a pass
            fresh = state.exact & options.lookahead & (ledger.rounds > 0) & (ledger.rejections == 0)
            ledger = ledger._replace(
                gains=when(fresh, lambda: phases.gains_on_offer(state, rows), ledger.gains)
            )
        context = Context.of(
            ledger.gains, memory.costs, schedule.eligibility(ledger, model.weights, options)[1]
        )
        arm, fraction = None, self.budget_fraction
        if memory.controller is not None:
            arm = memory.controller.choose(context)
            fraction = memory.controller.budgets[arm]
        escape = ledger.rejections >= self.safeguards.escape_after_rejections
        plan = schedule.plan_round(
            ledger, model.weights, memory.costs, fraction, self.least_share, options, escape
        )
        # An audit just before a refresh also gives that refresh its statistics.
        refresh_next = ~plan.refresh & (ledger.since_refresh + 2 >= options.full_refresh_interval)
        audit_due = ledger.since_audit + 1 >= self.safeguards.objective_audit_interval
        # While all components move, lists age quickly, and most so early in a fit.
        audit_due |= plan.everything & (
            ledger.since_audit >= jnp.clip(ledger.rounds // 2, _FIRST_GAP, _LONGEST_GAP)
        )
        is_full = plan.refresh | plan.escape | (jnp.asarray(fraction) >= 1)
        return Choice(ledger, plan, fraction, context, arm, is_full | refresh_next | audit_due)

    def _account(
        self,
        state: State,
        choice: Choice,
        candidate: phases.Candidate,
        passes: Passes,
        rows: Rows,
    ) -> tuple[State, Report]:
        before, after, restricted, exact, _ = passes
        plan, memory, weights = choice.plan, state.memory, state.model.weights
        # Old lists may hide what full EM has left to gain.
        may_end = state.exact | ~restricted
        ledger, cycled = schedule.record(
            choice.ledger, plan, candidate.block_gains, exact, may_end, self.schedule
        )
        if self.freeze is not None:
            ledger = schedule.retire_vanished(ledger, weights, candidate.model.weights, self.freeze)
        proposed = state_from(candidate.model, after.expectation, rows)
        q_gain = candidate.report.q_gain
        gain = jnp.where(candidate.certified, q_gain, proposed.objective - state.objective)
        if has_prior(state.model):  # with no certificate, the log posterior gates every round
            q_gain = jnp.full_like(q_gain, jnp.nan)
        work = Work.of(plan, passes, choice.planned_exact, rows)

        controller = memory.controller
        if controller is not None:
            columns = before.columns + after.columns
            reward = choice.context.reward(
                gain, jnp.where(plan.everything & ~restricted, len(weights), columns)
            )
            chose = plan.chosen & ~plan.reused
            controller = choose(
                chose, controller.learn(choice.context, choice.arm, reward), controller
            )
        receipt = BlockReceipt.of(
            plan,
            choice.ledger,
            weights,
            memory.costs,
            choice.fraction,
            candidate.block_gains,
            q_gain,
            work,
        )
        rounding = jnp.maximum(proposed.rounding, jnp.where(exact, 0, state.rounding))
        proposed = replace(proposed, exact=exact, rounding=rounding)
        audit, failed = memory.audit.after(
            proposed, receipt.certified_q_gain, self.safeguards.accept_tolerance
        )
        memory = memory._replace(
            ledger=ledger,
            normaliser=after.normaliser,
            split_for=plan.active & ~exact,
            controller=controller,
            audit=audit,
        )
        report = candidate.report._replace(
            proof=int(Proof.Q_OR_OBJECTIVE),
            q_gain=q_gain,
            progress=jnp.abs(gain),
            veto=jnp.where(failed, int(Verdict.AUDIT_FAILED), 0),
            completes_cycle=cycled,
            receipt=receipt,
        )
        return replace(proposed, memory=memory), report


def _of_kind(value: object, kind: type, name: str) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}.")
    return value
