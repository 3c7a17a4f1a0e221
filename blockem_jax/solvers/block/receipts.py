"""Block EM's account of a round. In a history, each field is stacked over rounds."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.base import Scalar
from blockem_jax.solvers.base import Count, Flag
from blockem_jax.solvers.block.partial import Outcome, redo_capacity
from blockem_jax.solvers.block.schedule import Ledger, Plan


class Passes(NamedTuple):
    """What a round's passes over the rows gave."""

    before: Outcome  # under the current model
    after: Outcome  # under the candidate
    restricted: Flag
    exact: Flag
    normaliser_error: Scalar


@saveable
class Work(eqx.Module):
    """Columns (one component over all rows) actually computed, padding included."""

    density_columns: Scalar
    # What the round would have cost with no padding, no redone rows and no unplanned full pass.
    expected_columns: Scalar
    # Scores that the row normaliser stood in for.
    reused_columns: Scalar
    expected_reused_columns: Scalar
    restricted_rows: Flag
    logspace_rows: Count
    incremental_normalizer: Flag
    normalizer_audit_max_abs_error: Scalar  # 0 in rounds without an audit

    @property
    def responsibility_columns(self) -> Scalar:
        """One pass gives both densities and responsibilities."""
        return self.density_columns

    @classmethod
    def of(
        cls,
        plan: Plan,
        passes: Passes,
        planned_exact: Flag,
        rows: Rows,
    ) -> "Work":
        before, after, restricted, exact, error = passes

        def real(value: Array) -> Scalar:
            return value.astype(rows.dtype)

        size, n_active, capacity = len(plan.active), real(jnp.sum(plan.active)), redo_capacity(rows)
        redone = (after.drifted_rows > 0) & (after.drifted_rows <= capacity)
        n_passes = real(before.columns > 0) + real(~plan.everything)
        gathered = before.columns + after.columns
        columns = gathered + size * (real(exact) + real(redone) * capacity / len(rows))
        return cls(
            density_columns=columns,
            expected_columns=n_passes * n_active + size * real(planned_exact),
            reused_columns=jnp.maximum(n_passes * size - gathered, 0),
            expected_reused_columns=n_passes * (size - n_active),
            restricted_rows=restricted,
            logspace_rows=after.drifted_rows,
            incremental_normalizer=~plan.everything
            & ~restricted
            & (after.drifted_rows <= capacity),
            normalizer_audit_max_abs_error=error,
        )


@saveable
class Timing(eqx.Module):
    """Wall time by phase. The first rounds may include compilation."""

    scheduling_seconds: Scalar
    e_step_seconds: Scalar
    m_step_seconds: Scalar
    candidate_seconds: Scalar
    audit_seconds: Scalar
    accounting_seconds: Scalar
    total_seconds: Scalar


@saveable
class BlockReceipt(eqx.Module):
    active: Mask
    n_frozen: Count
    n_zero_weight: Count
    n_dormant: Count
    n_scheduled_inactive: Count
    block_gains: PerComponent  # measured this round; 0 for inactive blocks
    certified_q_gain: Scalar  # with the inactive weights' term; 0 if it certified nothing
    budget_fraction: Scalar
    eligible_cost: Scalar
    selected_cost: Scalar
    forced_cost: Scalar
    full_refresh: Flag
    degenerate_round: Flag
    schedule_reused: Flag
    escape_attempted: Flag
    work: Work
    timing: Timing | None = None

    @classmethod
    def of(
        cls,
        plan: Plan,
        ledger: Ledger,
        weights: PerComponent,
        costs: PerComponent,
        fraction: ArrayLike,
        block_gains: PerComponent,
        q_gain: Scalar,
        work: Work,
    ) -> "BlockReceipt":
        def count(mask: Mask) -> Count:
            return jnp.sum(mask, dtype=jnp.int32)

        def cost(mask: Mask) -> Scalar:
            return jnp.sum(jnp.where(mask, costs, 0))

        return cls(
            active=plan.active,
            n_frozen=count(ledger.retired & (weights > 0)),
            n_zero_weight=count(weights == 0),
            n_dormant=count(plan.dormant),
            n_scheduled_inactive=count(plan.eligible & ~plan.active),
            block_gains=block_gains,
            certified_q_gain=jnp.where(jnp.isfinite(q_gain) & (q_gain > 0), q_gain, 0),
            budget_fraction=jnp.asarray(fraction, costs.dtype),
            eligible_cost=cost(plan.eligible),
            selected_cost=cost(plan.active),
            forced_cost=cost(plan.forced),
            full_refresh=plan.refresh,
            degenerate_round=plan.degenerate,
            schedule_reused=plan.reused,
            escape_attempted=plan.escape,
            work=work,
        )

    @property
    def n_active(self) -> Array:
        return jnp.sum(self.active, axis=-1, dtype=jnp.int32)

    @property
    def measured_q_gain(self) -> Array:
        return jnp.sum(self.block_gains, axis=-1)

    @property
    def active_fraction(self) -> Array:
        return jnp.mean(self.active, axis=-1, dtype=self.selected_cost.dtype)

    @property
    def failures(self) -> dict[str, Array]:
        """For each assumption that links the budget to saved work, the rounds that broke it."""
        allowed = jnp.maximum(self.budget_fraction * self.eligible_cost, self.forced_cost)
        budgeted = ~(self.full_refresh | self.degenerate_round | self.escape_attempted)
        # One block always runs, and a wave keeps the budget of its first round.
        budgeted &= (self.n_active > 1) & ~self.schedule_reused
        return {
            "over_budget": budgeted & (self.selected_cost > allowed * (1 + 1e-5)),
            "extra_density_columns": self.work.density_columns > self.work.expected_columns,
            "fewer_reused_scores": self.work.reused_columns < self.work.expected_reused_columns,
        }
