"""The fast kernel for full covariances over many columns.

There the pairwise products of a tile no longer fit in cache, and nearly every row belongs to one
component. So one product whitens the rows for all components, and each scatter reads only its rows.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from blockem_jax.families.gaussian.centred import CentredFull
from blockem_jax.families.gaussian.terms import Sums, Values, cancellation_limit, log_peak, pairs
from blockem_jax.families.kernel import ByColumn, PerComponent, Scores
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import lane_max, replace, take
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.products import inner_products, product

# A step reads this many times a component's even share of a tile.
_HEADROOM, _FEWEST_ROWS = 1.5, 16


class WideFull(CentredFull):
    centre: Float[Array, " dim"]  # the only field without a component axis

    def part(self, index: Array) -> Self:
        return replace(take(replace(self, centre=None), index), centre=self.centre)

    @property
    def width(self) -> tuple[int, int]:
        dim = self.mean.shape[-1]
        return dim, 2 + dim // 2

    def features(self, values: Values) -> Values:
        return values

    def scores(self, features: Values) -> Scores:
        size, dim = self.mean.shape
        rows = inner_products(self.whitener.reshape(-1, dim), features - self.centre[None])
        means = linalg.matvec(self.whitener, self.mean - self.centre[None])
        peak = self.log_weights + log_peak(linalg.diagonal(self.whitener))
        return peak[:, None] - jnp.sum((rows.reshape(size, dim, -1) - means[..., None]) ** 2, 1) / 2

    def sums(self, features: Values, responsibilities: Scores) -> Sums:
        (size, dim), n_rows = self.mean.shape, len(features)
        length = max(_FEWEST_ROWS, int(_HEADROOM * n_rows / size))
        shares = jnp.pad(responsibilities, ((0, 0), (0, -n_rows % length)))
        # All that lie under this add up to less than the rounding of the others.
        least = epsilon(shares) / n_rows * jnp.sum(shares, axis=1, keepdims=True)
        padded = jnp.pad(features, ((0, 0), (1, 0)), constant_values=1)
        origin = jnp.pad(self.mean, ((0, 0), (1, 0)))[:, None]

        def squares(shares: Array, index: Array) -> Array:
            offsets = jnp.take(padded, index, axis=0, mode="clip") - origin
            return product("kti,ktj->kij", offsets * shares[..., None], offsets)

        def next_step(total: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            is_done = jnp.all(step[0] <= least)
            return jax.lax.cond(
                lane_max(~is_done), lambda: total + squares(*step), lambda: total
            ), None

        shares, index = (
            own.reshape(size, -1, length).swapaxes(0, 1)
            for own in jax.lax.top_k(shares, shares.shape[1])
        )
        total, _ = jax.lax.scan(next_step, squares(shares[0], index[0]), (shares[1:], index[1:]))
        return total[:, *pairs(dim, full=True)]

    @property
    def _cancellation(self) -> ByColumn:
        """How many of its own widths each mean lies from the centre. It counts only once."""
        return linalg.matvec(jnp.abs(self.whitener), jnp.abs(self.mean - self.centre[None]))

    def rounding(self) -> PerComponent:
        extra = epsilon(self.mean) * jnp.sum(jax.lax.stop_gradient(self._cancellation), axis=1)
        return super().rounding() + extra

    def doubtful(self) -> Bool[Array, " components"]:
        return ~jnp.all(self._cancellation <= cancellation_limit(self.mean), axis=1)
