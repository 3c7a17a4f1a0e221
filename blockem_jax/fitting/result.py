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
    """What happened in a fit. Each field has one entry for each round.

    - `objective`: after the gate, so that a refused round repeats the last.
    - `gain`: by how much the round changed it.
    - `objective_exact`: whether it comes from a full pass.
    - `q_gain`: the gain in Q, or NaN for a step that has none.
    - `remaining`: the stop rule's estimate of the gain still to come.
    - `verdict`: what the gate made of the round, as a `Verdict`.
    - `validation`: the held-out score, if there is held-out data.
    - `receipt`: the solver's own account of the round.

    Under a JAX transform there are `max_rounds` entries: those past `Result.rounds` have the
    verdict `NOT_RUN`, and NaN or 0 elsewhere.
    """

    objective: Float[Array, " rounds"]
    gain: Float[Array, " rounds"]
    objective_exact: Bool[Array, " rounds"]
    q_gain: Float[Array, " rounds"]
    remaining: Float[Array, " rounds"]
    verdict: Int[Array, " rounds"]
    validation: Float[Array, " rounds"] | None
    receipt: PyTree

    @property
    def accepted(self) -> Bool[Array, " rounds"]:
        """Whether the gate accepted each round."""
        return is_accepted(self.verdict)


@saveable
class Result(eqx.Module):
    """What `fit` returns.

    - `model`: the last good model, whatever the status.
    - `status`: why the fit stopped, as a `Status`, or an integer array under a JAX transform.
    - `objective`: the log-likelihood plus log prior of `model`, per unit of weight.
    - `rounds`: how many were run.
    - `collapsed`: for each component, whether a floor holds it up.
    - `spiked`: whether one of those rests on a handful of distinct rows.
    - `validation`: the log-likelihood of the held-out rows per unit of weight, or None.
    - `history`: a `History`.
    - `details`: from the solver, such as windowEM's `Population`.
    - `gain_from_moves`: by how much the moves of `fit_restarts` raised the objective, or None.
    """

    model: Any
    status: Any
    objective: Float[Array, ""]
    rounds: Int[Array, ""]
    collapsed: Bool[Array, " components"]
    spiked: Bool[Array, ""]
    validation: Float[Array, ""] | None
    history: History
    details: PyTree
    gain_from_moves: Float[Array, ""] | None = None

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the status is `CONVERGED`."""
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
