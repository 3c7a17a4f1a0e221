"""Weighted k-means on a bounded sample, for starting points."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.families.base import Mask
from blockem_jax.families.stacks import first_largest
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import product

Points = Float[Array, "dim rows"]
Centres = Float[Array, "centres dim"]
PerRow = Float[Array, " rows"]

_LLOYD_STEPS = 5
_SEEDINGS = 3
# Up to this many columns, subtracting first is as quick as a matrix product, and cannot cancel.
_MOST_DIRECT_COLUMNS = 8
_CENTRES_IN_A_COLUMN = 6
_ROWS_FOR_A_COLUMN = 512


def draw(weights: PerRow, positions: Float[Array, " draws"]) -> Int[Array, " draws"]:
    """The rows at `positions` in [0, 1) along the cumulative weight. None has weight 0."""
    ends = jnp.cumsum(weights)
    method = "compare_all" if positions.size <= 16 else "scan"
    index = jnp.searchsorted(ends, positions * ends[-1], side="right", method=method)
    index = jnp.minimum(index, len(weights) - 1).astype(jnp.int32)
    # A parallel cumulative sum can rise by rounding at a row of weight 0.
    return jnp.where(weights[index] > 0, index, jnp.argmax(weights).astype(jnp.int32))


def squared_distances(centres: Centres, points: Points) -> Float[Array, "centres rows"]:
    if len(points) <= _MOST_DIRECT_COLUMNS:
        return sum((centres[:, [j]] - points[j][None]) ** 2 for j in range(len(points)))  # type: ignore[return-value]
    cross = product("kd,dt->kt", centres, points)
    norms = jnp.sum(centres**2, axis=1)[:, None] + jnp.sum(points**2, axis=0)[None]
    return jnp.maximum(norms - 2 * cross, 0)


def nearest(centres: Centres, points: Points, live: Mask | None = None) -> Int[Array, " rows"]:
    distances = squared_distances(centres, points)
    return first_largest(
        -(distances if live is None else jnp.where(live[:, None], distances, jnp.inf))
    )


def seed(
    key: PRNGKeyArray, points: Points, weights: PerRow, live: Mask, anchors: Centres | None
) -> tuple[Centres, Array]:
    """Greedy k-means++ centres, and their total squared distance."""
    # Each centre has the same options, whatever spare centres follow: extra ones repeat the last.
    counts = np.array([2 + int(math.log(max(size, 1))) for size in range(len(live) + 1)], np.int32)
    n_options, most = jnp.asarray(counts)[jnp.sum(live)], int(counts[-1])
    turns, options = (jnp.arange(length, dtype=jnp.int32) for length in (len(live), most))
    places = n_options * turns[:, None] + jnp.minimum(options, n_options - 1)[None]
    positions = jax.random.uniform(key, (places.size,), points.dtype)[places]
    distance = jnp.full_like(weights, jnp.inf)
    if anchors is not None:
        to_anchors = jnp.nan_to_num(squared_distances(anchors, points), nan=jnp.inf, posinf=jnp.inf)
        distance = jnp.min(to_anchors, axis=0)

    def add_centre(
        distance: PerRow, turn: tuple[Array, Array, Array | None]
    ) -> tuple[PerRow, Array]:
        positions, counts, anchor = turn
        is_first = jnp.isinf(distance[0])
        pull = weights * jnp.where(is_first, 0, distance)
        positions = jnp.where(is_first, positions[0], positions)
        options = points[:, draw(jnp.where(jnp.any(pull > 0), pull, weights), positions)].T
        options = anchored(options, None if anchor is None else anchor[None])
        outcomes = jnp.minimum(distance[None], squared_distances(options, points))
        best = jnp.argmin(product("kt,t->k", outcomes, weights))
        return jnp.where(counts, outcomes[best], distance), options[best]

    distance, centres = jax.lax.scan(add_centre, distance, (positions, live, anchors))
    return centres, jnp.sum(weights * distance)


def anchored(centres: Centres, anchors: Centres | None) -> Centres:
    return centres if anchors is None else jnp.where(jnp.isnan(anchors), centres, anchors)


def lloyd(
    centres: Centres,
    points: Points,
    weights: PerRow,
    anchors: Centres | None = None,
    live: Mask | None = None,
) -> Centres:
    padded = jnp.concatenate([jnp.ones_like(points[:1]), points]) * weights[None]

    def step(centres: Centres, _: None) -> tuple[Centres, None]:
        members = jax.nn.one_hot(
            nearest(centres, points, live), len(centres), dtype=points.dtype, axis=0
        )
        sums = product("kt,dt->kd", members, padded)
        means = jnp.where(sums[:, :1] > 0, safe_divide(sums[:, 1:], sums[:, :1]), centres)
        return anchored(means, anchors), None

    return jax.lax.scan(step, centres, length=_LLOYD_STEPS)[0]


def kmeans(
    key: PRNGKeyArray, points: Points, weights: PerRow, live: Mask, anchors: Centres | None
) -> Centres:
    """`anchors` holds the centres that are known, and NaN for the others."""
    seedings, costs = jax.lax.map(
        partial(seed, points=points, weights=weights, live=live, anchors=anchors),
        jax.random.split(key, _SEEDINGS),
    )
    return lloyd(seedings[jnp.argmin(costs)], points, weights, anchors, live)


def residual_deviation(points: Points, weights: PerRow, live: Mask) -> Float[Array, " dim"]:
    """How far each column's values lie from the centres of a k-means on that column alone."""
    spaced = (jnp.arange(_ROWS_FOR_A_COLUMN, dtype=points.dtype) + 0.5) / _ROWS_FOR_A_COLUMN
    points = points[:, draw(weights, spaced)]
    even, live = jnp.ones_like(spaced), live[:_CENTRES_IN_A_COLUMN]

    def of_column(column: Points) -> Array:
        def farthest(distance: PerRow, _: None) -> tuple[PerRow, Array]:
            centre = column[:, jnp.argmax(distance)]
            return jnp.minimum(distance, (column[0] - centre[0]) ** 2), centre

        _, centres = jax.lax.scan(farthest, jnp.full_like(even, jnp.inf), length=len(live))
        distances = squared_distances(lloyd(centres, column, even, live=live), column)
        return jnp.sqrt(jnp.mean(jnp.min(jnp.where(live[:, None], distances, jnp.inf), axis=0)))

    return jax.vmap(of_column)(points[:, None])
