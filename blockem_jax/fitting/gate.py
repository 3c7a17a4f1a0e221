"""The gate, which decides whether a proposal replaces the current model."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from blockem_jax.fitting.status import Status, Verdict, is_accepted
from blockem_jax.models.base import Scalar
from blockem_jax.numerics.control import all_finite, choose
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.solvers.base import Flag, Limits, Proof, Report, State

# Q is itself rounded, so an audit asks for only this share of what it certified.
_CERTIFIED_SHARE = 0.9


class Audit(NamedTuple):
    """The last model whose objective was exact, and the gain certified since."""

    model: Any
    objective: Scalar
    rounding: Scalar
    certified: Scalar

    @classmethod
    def of(cls, state: State) -> "Audit":
        return cls(state.model, state.objective, state.rounding, jnp.zeros_like(state.objective))

    def fails(self, state: State, limits: Limits) -> Flag:
        """Whether an exact `state` lies below the certified bound. An unknown bound holds."""
        slack = self.rounding + state.rounding + limits.accept_tolerance
        bound = self.objective + _CERTIFIED_SHARE * self.certified - slack
        return (state.objective < bound) & state.model.ascends


def first_true(cases: list[tuple[ArrayLike, int]], otherwise: ArrayLike) -> Int[Array, ""]:
    code = jnp.asarray(otherwise, jnp.int32)
    for condition, value in reversed(cases):
        code = jnp.where(condition, int(value), code)
    return code


def judge(
    state: State, proposed: State, report: Report, audit: Audit, limits: Limits
) -> tuple[Int[Array, ""], Audit]:
    """The verdict on a proposal, and the audit trail that follows from it."""
    proof = jnp.asarray(report.proof)
    needs_q, ungated = proof == Proof.Q_AND_OBJECTIVE, proof == Proof.NOTHING
    slack = state.rounding + proposed.rounding + limits.accept_tolerance
    # `rounding` is a safe bound. Refusing a mere leap costs little, so it gets a typical value.
    slack = jnp.where(
        proof == Proof.OBJECTIVE, slack / 64 + epsilon(slack) * jnp.abs(state.objective), slack
    )
    q_finite = jnp.isfinite(report.q_gain)
    q_holds = report.q_gain >= -(
        report.progress_rounding + state.rounding + limits.accept_tolerance
    )
    certified = (proof == Proof.Q_OR_OBJECTIVE) & q_finite & (report.q_gain >= 0)
    fell = proposed.objective < state.objective - slack
    fell &= state.model.ascends | (proof == Proof.OBJECTIVE)
    trail = audit._replace(certified=audit.certified + jnp.where(certified, report.q_gain, 0))
    verdict = first_true(
        [
            (~jnp.asarray(report.own_q_finite), Verdict.OWN_Q_NOT_FINITE),
            (~jnp.asarray(report.available), Verdict.UNAVAILABLE),
            (~all_finite(proposed.model), Verdict.CANDIDATE_NOT_FINITE),
            (~jnp.isfinite(proposed.objective) | (needs_q & ~q_finite), Verdict.INADMISSIBLE),
            (ungated, Verdict.FINITE),
            (needs_q & ~q_holds, Verdict.Q_FELL),
            (~certified & fell, Verdict.OBJECTIVE_FELL),
            (~needs_q & proposed.exact & trail.fails(proposed, limits), Verdict.AUDIT_FAILED),
            (needs_q | certified, Verdict.Q_CERTIFIED),
        ],
        Verdict.OBJECTIVE_HELD,
    )
    return verdict, choose(
        is_accepted(verdict), choose(proposed.exact, Audit.of(proposed), trail), audit
    )


def failure(
    verdict: Int[Array, ""], report: Report, rejections: Int[Array, ""], limits: Limits
) -> Int[Array, ""]:
    """The status that a verdict forces, after that many rejections in a row; else MAX_ROUNDS."""
    proof = jnp.asarray(report.proof)
    refused = ~is_accepted(verdict)
    has_no_alternative = (proof == Proof.Q_AND_OBJECTIVE) | (proof == Proof.NOTHING)
    return first_true(
        [
            (verdict == Verdict.OWN_Q_NOT_FINITE, Status.Q_NOT_FINITE),
            (verdict == Verdict.AUDIT_FAILED, Status.AUDIT_FAILED),
            (refused & has_no_alternative, Status.NO_UPDATE),
            (rejections > limits.rejections, Status.REJECTION_LIVELOCK),
        ],
        Status.MAX_ROUNDS,
    )
