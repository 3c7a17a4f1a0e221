"""A stop that is proved, for models whose objective is concave."""

from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.fitting.stopping import Trend
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.solvers.base import Flag, Rules, State

# The truth lies about half a nat for each parameter under the maximum. A fit that is within this
# of it is off by about a seventh of its sampling error.
_NATS_FOR_A_PARAMETER = 0.01
# Gains can pause while a weight that had all but vanished comes back. The bound shows that.
_PAUSE = 0.04
_ROUNDING = 8  # in epsilons


@runtime_checkable
class Concave(Protocol):
    """An engine that can bound the gain still to come for each row, from exact statistics."""

    def most_gain(self, statistics: PyTree) -> Scalar: ...

    def n_weights(self) -> int: ...


def bound_to_reach(
    model: LatentModel, rows: Rows, rules: Rules, tol: float | None, by_change: bool
) -> float | None:
    """What the bound must fall under, if there is one. A `tol` of None asks for the default."""
    if not (isinstance(model.engine, Concave) and rules.always_exact):
        return None
    if tol is not None:
        return _PAUSE if by_change else tol
    return _NATS_FOR_A_PARAMETER * model.engine.n_weights() / rows.total_rows


def certified(trend: Trend, converged: Flag, state: State, limit: ArrayLike) -> tuple[Trend, Flag]:
    """Gains that the bound's rounding would hide are still left to the `trend`."""
    bound = state.model.engine.most_gain(state.statistics)
    is_proved = bound < jnp.maximum(limit, _ROUNDING * epsilon(bound))
    return trend._replace(remaining=jnp.maximum(bound, 0)), converged & is_proved
