"""What Gaussians measure in the data before the first round."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import fold
from blockem_jax.numerics import linalg
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.hardware import product
from blockem_jax.numerics.merging import Statistics

Column = Float[Array, " dim"]

# The frame only steers rounding, so a few rows describe it well enough.
_FRAME_ROWS = 4096


class _Reach(Statistics):
    """How far each column strays from a row of the data."""

    distance: Column

    def merge(self, other: Self) -> Self:
        return type(self)(jnp.maximum(self.distance, other.distance))

    def scale(self, factor: ArrayLike) -> Self:
        return self


class Survey(eqx.Module):
    """The data's extent, which sets the floors, and the frame in which the fast pass works.

    The frame comes from the data, not the model, so restarts under `vmap` share their features.
    """

    centre: Column
    reach: Column  # 0 for a constant column
    root: Float[Array, "dim dim"] | None  # maps the frame back to the data's own axes
    whitener: Float[Array, "dim dim"] | None

    @classmethod
    def of_rows(cls, rows: Rows, full: bool) -> "Survey":
        rows = jax.lax.stop_gradient(rows)
        anchor = rows.summary.stand_in
        reach = fold(
            lambda values, _: _Reach(jnp.max(jnp.abs(values - anchor[None]), axis=0)),
            rows,
            len(anchor),
        )
        centre, spread = overall_moments(rows.thinned(_FRAME_ROWS), full)
        return cls.of_moments(centre, reach.distance, spread if full else None)

    @classmethod
    def of_moments(cls, centre: Column, reach: Column, covariance: Array | None) -> "Survey":
        if covariance is None:
            return cls(centre, reach, None, None)
        variance = linalg.diagonal(covariance)
        unit = jnp.where(reach > 0, reach, _typical_deviation(centre, reach))
        ridge = max(1e-4, 8 * len(centre) * epsilon(centre)) * variance
        ridge = jnp.where(ridge > _least_variance(centre), ridge, unit**2)
        return cls(centre, reach, *linalg.factor(covariance + jnp.diag(ridge)))

    @property
    def constant(self) -> Bool[Array, " dim"]:
        return self.reach == 0

    def variance_floor(
        self, mean: Float[Array, "components dim"]
    ) -> Float[Array, "components dim"]:
        """The least variance that the number format can resolve around `mean`."""
        near_zero = _typical_deviation(self.centre, self.reach)[None]
        deviation = jnp.maximum(2 * epsilon(mean) * jnp.abs(mean), near_zero)
        return jax.lax.stop_gradient(deviation**2)


def _least_variance(like: Array) -> float:
    return 1e4 * float(jnp.finfo(like.dtype).tiny)


def _typical_deviation(centre: Column, reach: Column) -> Column:
    """A floor for components near 0, far enough below the range that one wild value is harmless."""
    eps = epsilon(centre)
    constant = jnp.where(centre == 0, 1, jnp.abs(centre))
    deviation = 2 * eps * jnp.where(reach > 0, eps**0.5 * reach, constant)
    return jnp.maximum(deviation, _least_variance(centre) ** 0.5)


def overall_moments(rows: Rows, full: bool) -> tuple[Column, Array]:
    """The mean, and the covariance or its diagonal, of rows few enough to take at once."""
    anchor, weights = rows.summary.stand_in, rows.dense_weights()
    shares = safe_divide(weights, jnp.sum(weights))[:, None]
    # Measuring from a row of the data makes a constant column come out exactly.
    offsets = jnp.where(shares > 0, rows.values - anchor[None], 0)
    shift = jnp.sum(shares * offsets, axis=0)
    centred = offsets - shift[None]
    if full:
        return anchor + shift, product("ti,tj->ij", shares * centred, centred)
    return anchor + shift, jnp.sum(shares * centred**2, axis=0)
