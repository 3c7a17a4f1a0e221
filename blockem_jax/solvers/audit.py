"""Block EM's proof: gains in Q certify partial rounds, and exact passes audit them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import ArrayLike

from blockem_jax.models.base import Scalar
from blockem_jax.numerics.control import choose
from blockem_jax.solvers.base import Flag, State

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
