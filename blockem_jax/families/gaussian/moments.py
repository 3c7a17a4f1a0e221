"""Gaussian statistics, in a form that can be merged wherever their centres lie."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import pad_axes
from blockem_jax.numerics.elementary import SUM_ERROR, epsilon, safe_divide
from blockem_jax.numerics.merging import Statistics


class Moments(Statistics):
    """Count, mean and centred scatter. The scatter is a matrix, or just its diagonal."""

    count: Float[Array, "*components"]
    mean: Float[Array, "*components dim"]
    scatter: Float[Array, "*components dim"] | Float[Array, "*components dim dim"]

    @classmethod
    def from_sums(cls, count: Array, first: Array, second: Array) -> "Moments":
        """From weighted sums of 1, x and x squared, about an origin that the mean then shares."""
        mean = safe_divide(first, count[..., None])
        raw = cls(count, mean, second)
        return cls(count, mean, second - pad_axes(count, second) * raw._square(mean))

    def guarded(self, squares: Float[Array, "*components dim"]) -> "Moments":
        """Widened in any column whose variance is lost in the rounding of these mean `squares`.

        That happens when a component narrows or jumps tenfold or more in one round. Erring on the
        wide side keeps its rows with it, and the next pass is centred well.
        """
        doubt = SUM_ERROR * epsilon(squares) * self.count[..., None] * squares
        scatter = self.column_scatter
        extra = jnp.where(scatter < 64 * doubt, 8 * doubt + jnp.maximum(-scatter, 0), 0)
        return self.widened(jax.lax.stop_gradient(extra))

    @property
    def is_full(self) -> bool:
        return self.scatter.ndim > self.mean.ndim

    @property
    def column_scatter(self) -> Float[Array, "*components dim"]:
        return linalg.diagonal(self.scatter) if self.is_full else self.scatter

    @property
    def covariance(self) -> Array:
        return safe_divide(self.scatter, pad_axes(self.count, self.scatter))

    @property
    def pooled_variance(self) -> Float[Array, " dim"]:
        """The variance within components, averaged over them."""
        return safe_divide(jnp.sum(self.column_scatter, axis=0), jnp.sum(self.count))

    def _square(self, vector: Array) -> Array:
        return linalg.outer(vector) if self.is_full else vector**2

    def widened(self, extra: Float[Array, "*components dim"]) -> "Moments":
        extra = linalg.diagonal_matrix(extra) if self.is_full else extra
        return Moments(self.count, self.mean, self.scatter + extra)

    def shifted(self, origin: Float[Array, "*components dim"]) -> "Moments":
        return Moments(self.count, origin + self.mean, self.scatter)

    def about(self, mean: Float[Array, "*components dim"]) -> "Moments":
        """As if the rows had this mean, with their scatter taken about it."""
        extra = pad_axes(self.count, self.scatter) * self._square(self.mean - mean)
        return Moments(self.count, mean, self.scatter + extra)

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        gap = other.mean - self.mean
        own_share, other_share = safe_divide(self.count, count), safe_divide(other.count, count)
        # Stepping from the heavier side keeps its digits when the other is nearly empty.
        mean = jnp.where(
            (own_share >= other_share)[..., None],
            self.mean + other_share[..., None] * gap,
            other.mean - own_share[..., None] * gap,
        )
        between = pad_axes(self.count * other_share, self.scatter) * self._square(gap)
        return type(self)(count, mean, self.scatter + other.scatter + between)

    def scale(self, factor: ArrayLike) -> Self:
        return type(self)(self.count * factor, self.mean, self.scatter * factor)
