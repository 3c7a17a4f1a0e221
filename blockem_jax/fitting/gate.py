"""The gate, which decides whether a proposal replaces the current model."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from blockem_jax.numerics.control import all_finite
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.solvers.base import Proof, Report, Rules, State, typical
from blockem_jax.solvers.status import RUNNING, Status, Verdict, first_true, is_accepted


def judge(state: State, proposed: State, report: Report, rules: Rules) -> Int[Array, ""]:
    """The verdict on a proposal."""
    proof = jnp.asarray(report.proof)
    needs_q, ungated = proof == Proof.Q_AND_OBJECTIVE, proof == Proof.NOTHING
    slack = state.rounding + proposed.rounding + rules.accept_tolerance
    # Refusing a mere leap costs little, so it gets less slack.
    slack = jnp.where(
        proof == Proof.OBJECTIVE, typical(slack) + epsilon(slack) * jnp.abs(state.objective), slack
    )
    q_finite = jnp.isfinite(report.q_gain)
    q_holds = report.q_gain >= -(report.progress_rounding + state.rounding + rules.accept_tolerance)
    certified = (proof == Proof.Q_OR_OBJECTIVE) & q_finite & (report.q_gain >= 0)
    fell = proposed.objective < state.objective - slack
    fell &= state.model.engine.ascends | (proof == Proof.OBJECTIVE)
    verdict = first_true(
        [
            (~jnp.asarray(report.own_q_finite), Verdict.OWN_Q_NOT_FINITE),
            (~jnp.asarray(report.available), Verdict.UNAVAILABLE),
            (~all_finite(proposed.model), Verdict.CANDIDATE_NOT_FINITE),
            (~jnp.isfinite(proposed.objective) | (needs_q & ~q_finite), Verdict.INADMISSIBLE),
            (ungated, Verdict.FINITE),
            (needs_q & ~q_holds, Verdict.Q_FELL),
            (~certified & fell, Verdict.OBJECTIVE_FELL),
            (needs_q | certified, Verdict.Q_CERTIFIED),
        ],
        Verdict.OBJECTIVE_HELD,
    )
    veto = jnp.asarray(report.veto, jnp.int32)
    return jnp.where(is_accepted(verdict) & (veto != 0), veto, verdict)


def failure(
    verdict: Int[Array, ""], report: Report, rejections: Int[Array, ""], rules: Rules
) -> Int[Array, ""]:
    """The status that a verdict forces, after that many rejections in a row; else RUNNING."""
    proof = jnp.asarray(report.proof)
    refused = ~is_accepted(verdict)
    has_no_alternative = (proof == Proof.Q_AND_OBJECTIVE) | (proof == Proof.NOTHING)
    return first_true(
        [
            (verdict == Verdict.OWN_Q_NOT_FINITE, Status.Q_NOT_FINITE),
            (verdict == Verdict.AUDIT_FAILED, Status.AUDIT_FAILED),
            (refused & has_no_alternative, Status.NO_UPDATE),
            (rejections > rules.rejections, Status.REJECTION_LIVELOCK),
        ],
        RUNNING,
    )
