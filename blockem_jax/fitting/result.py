"""What a fit returns."""

import html
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.registry import saveable
from blockem_jax.models.markov.model import HiddenMarkov
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.summary import Summary
from blockem_jax.numerics.control import is_traced, replace, take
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
    - `total_weight`: that of the data, which without sample weights is its number of rows.

    A batch of results, as `vmap` gives, can be indexed.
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
    total_weight: Float[Array, ""] | None = None

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the status is `CONVERGED`."""
        return jnp.asarray(self.status == Status.CONVERGED)

    def __getitem__(self, index: Any) -> "Result":
        if not (batch := np.shape(self.objective)):
            raise TypeError("This is a single result, and not a batch.")
        if not is_traced(index):
            np.empty(batch[0])[index]  # JAX would clamp an index that is out of range
        own = take(self, np.asarray(index) if isinstance(index, list) else index)
        return own if np.ndim(own.objective) or is_traced(own) else as_on_host(own)

    def summary(self) -> Summary:
        """The `summary` of the model, with its fit criteria."""
        if not isinstance(self.model, Mixture | HiddenMarkov) or np.ndim(self.objective):
            raise TypeError(
                "summary needs a single fit of a Mixture or HiddenMarkov. Index a batch first."
            )
        n_rows = log_likelihood = None
        if self.total_weight is not None:
            n_rows = float(self.total_weight)
            log_likelihood = n_rows * float(self.objective) - float(self.model.log_prior())
        own = self.model._summary(n_rows, log_likelihood)
        own.tables["fit"] |= {
            "status": [str(Status(int(self.status)))],
            "rounds": [int(self.rounds)],
        }
        return own

    def _has_model_to_show(self) -> bool:
        return isinstance(self.model, Mixture | HiddenMarkov) and self.model._can_show()

    def __str__(self) -> str:
        return f"{self!r}\n\n{self.model}" if self._has_model_to_show() else repr(self)

    def _repr_html_(self) -> str | None:
        if not self._has_model_to_show():
            return None
        return f"<p>{html.escape(repr(self))}</p>{self.model._repr_html_()}"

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


def as_on_host(result: Result) -> Result:
    """A compiled loop's result in the form that the host loop gives."""
    rounds = int(result.rounds)
    history = jax.device_put(take(jax.tree.map(np.asarray, result.history), slice(rounds)))
    return replace(result, status=Status(int(result.status)), history=history)
