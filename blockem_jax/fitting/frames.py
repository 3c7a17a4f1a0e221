"""The units in which a search measures distances between rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from blockem_jax.families.base import Family, Points
from blockem_jax.families.survey import overall_moments
from blockem_jax.fitting import kmeans
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose
from blockem_jax.numerics.products import product

# A column that a few centres explain this well is discrete, and has no residual to scale by.
_DISCRETE = 1e-6
_ROWS_FOR_A_BULK, _TAIL = 512, 0.02
_PILOT_ROWS_PER_CENTRE = 4
_MOST_SPHERED_COORDINATES = 64
# Keeps sphering from blowing up directions in which the data is flat.
_RIDGE = 1e-4


class Frame(NamedTuple):
    """A unit for each coordinate, and perhaps then a turn that takes out their correlations."""

    unit: Float[Array, " coordinates"]
    root: Array | None = None
    whitener: Array | None = None

    def into(self, offsets: Points) -> Points:
        scaled = offsets / self.unit[None]
        return scaled if self.whitener is None else product("tj,ij->ti", scaled, self.whitener)

    def out_of(self, points: Points) -> Points:
        turned = points if self.root is None else product("tj,ij->ti", points, self.root)
        return turned * self.unit[None]

    def sphered(
        self, family: Family, offsets: Points, weights: Array, wanted: ArrayLike
    ) -> "Frame":
        """Clusters that lie side by side along a shared long axis show only once it is shrunk.

        Only a family that can fit slanted components has any use for that.
        """
        if family.traits.least_rows <= 2 or len(self.unit) > _MOST_SPHERED_COORDINATES:
            return self
        identity = jnp.eye(len(self.unit), dtype=self.unit.dtype)
        _, covariance = overall_moments(self.into(offsets), weights, full=True)
        covariance = choose(jnp.asarray(wanted), covariance + _RIDGE * identity, identity)
        return Frame(self.unit, *linalg.factor(covariance))


def column_scalings(
    centred: Array, variance: Array, weights: Array, live: Array, alike: bool
) -> Array:
    deviation = jnp.where(variance > 0, jnp.sqrt(variance), 1)
    raw = jnp.full_like(deviation, jnp.sqrt(jnp.mean(deviation**2)))
    if alike or len(variance) == 1:
        return raw[None]
    # The overall deviation shrinks exactly those columns in which clusters lie far apart.
    residual = kmeans.residual_deviation(centred / deviation[:, None], weights, live)
    return jnp.stack([deviation, deviation * jnp.where(residual > _DISCRETE, residual, 1), raw])


def tightest(
    scalings: Array, centred: Array, weights: Array, live: Array, key: PRNGKeyArray
) -> Array:
    """The scaling in which centres seeded on a few rows leave those the least room about them."""
    points = centred[:, kmeans.evenly(weights, _PILOT_ROWS_PER_CENTRE * len(live))]
    even = jnp.ones_like(points[0])

    def log_volume(unit: Array) -> Array:
        scaled = points / unit[:, None]
        centres, _ = kmeans.seed(key, scaled, even, live, None)
        misses = points - (centres[kmeans.nearest(centres, scaled, live)] * unit[None]).T
        return jnp.sum(jnp.log(jnp.mean(misses**2, axis=1) / scalings[0] ** 2 + _DISCRETE))

    return scalings[jnp.argmin(jax.lax.map(log_volume, scalings))]


def without_tails(points: Points, weights: Array) -> Points:
    """Each coordinate, held within a few times the width of its bulk."""
    ends = jnp.array([_TAIL, 1 - _TAIL], points.dtype)
    low, high = jnp.nanquantile(points[kmeans.evenly(weights, _ROWS_FOR_A_BULK)], ends, axis=0)
    room = jnp.where(high > low, (high - low) / 2, jnp.inf)
    return jnp.clip(
        points,
        jnp.nan_to_num(low - room, nan=-jnp.inf)[None],
        jnp.nan_to_num(high + room, nan=jnp.inf)[None],
    )
