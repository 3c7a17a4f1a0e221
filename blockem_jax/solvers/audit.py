"""Rounds that skip some work certify their gains, and exact passes audit them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import ArrayLike

from blockem_jax.data.rows import Rows
from blockem_jax.models.base import Scalar
from blockem_jax.numerics.control import choose, when
from blockem_jax.programs.calls import program
from blockem_jax.solvers.base import Count, Ending, Flag, State, exact_state
from blockem_jax.solvers.status import Status, first_true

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

    def fails(self, state: State, tolerance: ArrayLike) -> Flag:
        """Whether an exact `state` lies below the certified bound."""
        slack = self.rounding + state.rounding + tolerance
        bound = self.objective + _CERTIFIED_SHARE * self.certified - slack
        return (state.objective < bound) & state.model.engine.ascends

    def after(
        self, proposed: State, certified: Scalar, tolerance: ArrayLike
    ) -> tuple["Audit", Flag]:
        """The trail should the gate accept a round, and whether that round fails its audit."""
        trail = self._replace(certified=self.certified + certified)
        failed = proposed.exact & trail.fails(proposed, tolerance)
        return choose(proposed.exact, Audit.of(proposed), trail), failed

    def ending(self, ending: Ending, tolerance: ArrayLike, rows: Rows) -> Ending:
        """An exact `ending`, or else the last audited model if this or an earlier audit failed."""
        status, failed = _final_status(self, ending, tolerance)
        state = when(failed, lambda: exact_state(self.model, rows), ending.state)
        return ending._replace(state=state, status=status)


@program
def _final_status(audit: Audit, ending: Ending, tolerance: ArrayLike) -> tuple[Count, Flag]:
    status = ending.status
    is_latest = (status != Status.STOPPED_EARLY) & (status != Status.INVALID_INPUT)
    failed = is_latest & audit.fails(ending.state, tolerance) | (status == Status.AUDIT_FAILED)
    return first_true([(failed, Status.AUDIT_FAILED)], status), failed
