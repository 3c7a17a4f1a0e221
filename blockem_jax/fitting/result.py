"""What a fit returns."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.registry import saveable
from blockem_jax.numerics.control import is_traced
from blockem_jax.solvers.status import Status, is_accepted


@saveable
class History(eqx.Module):
    """One entry for each round.

    Under a JAX transform there are `max_rounds` entries: those past `Result.rounds` have the
    verdict `NOT_RUN`, and NaN or 0 elsewhere.
    """

    objective: Float[Array, " rounds"]  # after the gate, so a rejected round repeats the last
    gain: Float[Array, " rounds"]  # by how much the round changed it
    objective_exact: Bool[Array, " rounds"]
    q_gain: Float[Array, " rounds"]
    remaining: Float[Array, " rounds"]  # the stop rule's estimate of the gain still to come
    verdict: Int[Array, " rounds"]  # a `Verdict`
    validation: Float[Array, " rounds"] | None
    receipt: PyTree  # the solver's own account of the round

    @property
    def accepted(self) -> Bool[Array, " rounds"]:
        return is_accepted(self.verdict)


@saveable
class Result(eqx.Module):
    """A fit's outcome. The model is always the last good one, whatever the status."""

    model: Any
    status: Any  # a `Status`, or an array of them under a JAX transform
    objective: Float[Array, ""]  # log-likelihood plus log prior of `model`, per unit of weight
    rounds: Int[Array, ""]
    collapsed: Bool[Array, " components"]  # which components a floor holds up
    spiked: Bool[Array, ""]  # whether one of those rests on a handful of distinct rows
    validation: Float[Array, ""] | None  # log-likelihood of the held-out rows, if any
    history: History
    details: PyTree  # from the solver, such as windowEM's `Population`

    @property
    def converged(self) -> Bool[Array, ""]:
        return jnp.asarray(self.status == Status.CONVERGED)

    def __repr__(self) -> str:
        if is_traced((self.status, self.objective)) or not eqx.is_array(self.objective):
            return "Result(<traced>)"
        if np.ndim(self.status):
            codes, counts = np.unique(np.asarray(self.status), return_counts=True)
            tally = ", ".join(f"{n} {Status(code)}" for code, n in zip(codes, counts, strict=True))
            return f"Result(batch of {np.size(self.status)}: {tally})"
        collapsed = np.flatnonzero(np.asarray(self.collapsed)).tolist()
        return (
            f"Result({Status(int(self.status))} after {int(self.rounds)} rounds, "
            f"objective {float(self.objective):.7g} a row"
            + (f", collapsed components {collapsed})" if collapsed else ")")
        )
