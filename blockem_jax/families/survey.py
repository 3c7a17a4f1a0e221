"""What families measure in the data before the first round."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from blockem_jax.data.rows import Data
from blockem_jax.data.tiles import fold
from blockem_jax.families.grids import Grid
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.merging import Statistics
from blockem_jax.numerics.products import product
from blockem_jax.numerics.records import Record

Column = Float[Array, " dim"]

# The frame only steers rounding, so a few rows describe it well enough.
_FRAME_ROWS = 4096


class _Reach(Statistics):
    """The largest value in each column, of values that are 0 or more."""

    distance: Column

    def merge(self, other: Self) -> Self:
        return type(self)(jnp.maximum(self.distance, other.distance))

    def scale(self, factor: ArrayLike) -> Self:
        return self


def _largest(measure: Callable[[PyTree], Array], rows: Data) -> Column:
    def of_tile(values: PyTree, _: Array) -> _Reach:
        sizes = measure(values)
        return _Reach(jnp.max(jnp.where(sizes > 0, sizes, 0), axis=0))

    return fold(of_tile, rows, rows.width).distance


class Trials(NamedTuple):
    """How many outcomes the cells of each column count."""

    mean: Column
    most: Column

    @classmethod
    def of(cls, rows: Data, trials: Callable[[PyTree], Array]) -> "Trials":
        rows = jax.lax.stop_gradient(rows)
        some = rows.thinned(_FRAME_ROWS)
        mean, _ = overall_moments(trials(some.values), some.dense_weights(), full=False)
        return cls(jnp.maximum(mean, 1), _largest(trials, rows))


class Survey(Record):
    """The data's extent, which sets the floors, and the frame in which the fast pass works.

    The frame comes from the data, not the model, so restarts under `vmap` share their features.
    """

    centre: Column
    reach: Column  # 0 for a constant column
    root: Float[Array, "dim dim"] | None  # maps the frame back to the data's own axes
    whitener: Float[Array, "dim dim"] | None
    grid: Grid

    @classmethod
    def of_rows(cls, rows: Data, full: bool) -> "Survey":
        some = rows.thinned(_FRAME_ROWS)
        # The stand-in makes sure of one row of positive weight, and of next to no influence.
        values = jnp.concatenate([some.values, rows.stand_in[None]])
        weights = jnp.append(some.dense_weights(), epsilon(values) * rows.lightest)
        centre, spread = overall_moments(values, weights, full)
        reach = _largest(lambda tile: jnp.abs(tile - centre[None]), rows)
        frame = cls.of_moments(centre, reach, spread if full else None)
        return replace(frame, grid=Grid.of(rows))

    @classmethod
    def of_moments(cls, centre: Column, reach: Column, covariance: Array | None) -> "Survey":
        if covariance is None:
            return cls(centre, reach, None, None, Grid(None))
        variance = linalg.diagonal(covariance)
        unit = jnp.where(reach > 0, reach, _typical_deviation(centre, reach))
        ridge = max(1e-4, 8 * len(centre) * epsilon(centre)) * variance
        ridge = jnp.where(ridge > _least_variance(centre), ridge, unit**2)
        frame = linalg.factor(jax.lax.stop_gradient(covariance + jnp.diag(ridge)))
        return cls(centre, reach, *frame, Grid(None))

    @property
    def constant(self) -> Bool[Array, " dim"]:
        return self.reach == 0

    def variance_floor(
        self, mean: Float[Array, "components dim"]
    ) -> Float[Array, "components dim"]:
        """The least variance that the number format can resolve around `mean`."""
        near_zero = _typical_deviation(self.centre, self.reach)[None]
        deviation = jnp.maximum(2 * epsilon(mean) * jnp.abs(mean), near_zero)
        return deviation**2


def _least_variance(like: Array) -> float:
    return 1e4 * float(jnp.finfo(like.dtype).tiny)


def _typical_deviation(centre: Column, reach: Column) -> Column:
    """A floor for components near 0, far enough below the range that one wild value is harmless."""
    eps = epsilon(centre)
    constant = jnp.where(centre == 0, 1, jnp.abs(centre))
    deviation = 2 * eps * jnp.where(reach > 0, eps**0.5 * reach, constant)
    return jnp.maximum(deviation, _least_variance(centre) ** 0.5)


def overall_moments(
    values: Float[Array, "rows dim"], weights: Float[Array, " rows"], full: bool
) -> tuple[Column, Array]:
    """The mean, and the covariance or its diagonal, of a few rows. NaN cells are left out."""
    seen = ~jnp.isnan(values) & (weights > 0)[:, None]
    shares = jnp.where(seen, weights[:, None], 0)
    shares = safe_divide(shares, jnp.sum(shares, axis=0, keepdims=True))
    # Measuring from a value in the data makes a constant column come out exactly.
    anchor = jnp.take_along_axis(jnp.where(seen, values, 0), jnp.argmax(seen, axis=0)[None], 0)
    offsets = jnp.where(seen, values - anchor, 0)
    shift = jnp.sum(shares * offsets, axis=0)
    scaled = jnp.sqrt(shares) * (offsets - shift[None])
    spread = product("ti,tj->ij", scaled, scaled) if full else jnp.sum(scaled**2, axis=0)
    return anchor[0] + shift, spread
