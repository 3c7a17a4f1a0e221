"""Weighted k-means on a bounded sample, for starting points."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.families.base import Mask
from blockem_jax.families.stacks import first_largest
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import add_by_key, product

Points = Float[Array, "dim rows"]
Centres = Float[Array, "centres dim"]
PerRow = Float[Array, " rows"]

_FEWEST_LLOYD_STEPS, _LLOYD_STEPS = 2, 5
_SEEDINGS = 3
# The search takes time in the square of the centres. With more than these, one seeding is about
# as good as another, and a few rows for each centre are enough to place it.
MANY_CENTRES = 128
_SEEDING_ROWS_PER_CENTRE, _MOST_SEEDING_STEPS = 16, 512
_MOST_DISTANCES = 2**19  # held at once, if the centres are many
# Up to this many columns, subtracting first is as quick as a matrix product, and cannot cancel.
_MOST_DIRECT_COLUMNS = 8
_CENTRES_IN_A_COLUMN = 6
_ROWS_FOR_A_COLUMN = 512


def draw(weights: PerRow, positions: Float[Array, " draws"]) -> Int[Array, " draws"]:
    """The rows at `positions` in [0, 1) along the cumulative weight. None has weight 0."""
    ends = jnp.cumsum(weights)
    method = "compare_all" if positions.size <= 16 and len(weights) <= 2**14 else "scan"
    index = jnp.searchsorted(ends, positions * ends[-1], side="right", method=method)
    index = jnp.minimum(index, len(weights) - 1).astype(jnp.int32)
    # A parallel cumulative sum can rise by rounding at a row of weight 0.
    return jnp.where(weights[index] > 0, index, jnp.argmax(weights).astype(jnp.int32))


def evenly(weights: PerRow, count: int) -> Int[Array, " count"]:
    """Rows at even steps along the cumulative weight."""
    return draw(weights, (jnp.arange(count, dtype=weights.dtype) + 0.5) / count)


def squared_distances(centres: Centres, points: Points) -> Float[Array, "centres rows"]:
    if len(points) <= _MOST_DIRECT_COLUMNS:
        return sum((centres[:, [j]] - points[j][None]) ** 2 for j in range(len(points)))  # type: ignore[return-value]
    cross = product("kd,dt->kt", centres, points)
    norms = jnp.sum(centres**2, axis=1)[:, None] + jnp.sum(points**2, axis=0)[None]
    return jnp.maximum(norms - 2 * cross, 0)


def nearest(centres: Centres, points: Points, live: Mask | None = None) -> Int[Array, " rows"]:
    def distances(points: Points) -> Array:
        found = squared_distances(centres, points)
        return found if live is None else jnp.where(live[:, None], found, jnp.inf)

    if len(centres) <= MANY_CENTRES:
        return first_largest(-distances(points))
    size, n_rows = max(1, _MOST_DISTANCES // len(centres)), points.shape[1]
    pieces = jnp.pad(points, ((0, 0), (0, -n_rows % size))).reshape(len(points), -1, size)
    found = jax.lax.map(lambda own: _about_least(distances(own)), pieces.swapaxes(0, 1))
    return found.ravel()[:n_rows]


def _about_least(distances: Float[Array, "centres rows"]) -> Int[Array, " rows"]:
    """`argmin` in one reduction, with each centre's number in the last bits of its distance."""
    limits, mask = np.finfo(np.float32), (1 << (len(distances) - 1).bit_length()) - 1
    bits = jnp.clip(distances.astype(jnp.float32), limits.tiny, limits.max).view(jnp.int32)
    tagged = bits & ~mask | jax.lax.broadcasted_iota(jnp.int32, distances.shape, 0)
    return jnp.minimum(jnp.min(tagged.view(jnp.float32), 0).view(jnp.int32) & mask, len(bits) - 1)


def seed(
    key: PRNGKeyArray, points: Points, weights: PerRow, live: Mask, anchors: Centres | None
) -> tuple[Centres, Array]:
    """Greedy k-means++ centres, and their total squared distance."""
    # Each centre has the same options, whatever spare centres follow: extra ones repeat the last.
    counts = 2 + np.log(np.clip(np.arange(len(live) + 1), 1, MANY_CENTRES)).astype(np.int32)
    n_options, most = jnp.asarray(counts)[jnp.sum(live)], int(counts[-1])
    turns, options = (jnp.arange(length, dtype=jnp.int32) for length in (len(live), most))
    places = n_options * turns[:, None] + jnp.minimum(options, n_options - 1)[None]
    positions = jax.random.uniform(key, (places.size,), points.dtype)[places]
    distance = jnp.full_like(weights, jnp.inf)
    if anchors is not None:
        to_anchors = jnp.nan_to_num(squared_distances(anchors, points), nan=jnp.inf, posinf=jnp.inf)
        distance = jnp.min(to_anchors, axis=0)

    def best_of(distance: PerRow, positions: Array, anchor: Array | None) -> tuple[PerRow, Array]:
        is_first = jnp.isinf(distance[0])
        pull = weights * jnp.where(is_first, 0, distance)
        positions = jnp.where(is_first, positions[0], positions)
        options = points[:, draw(jnp.where(jnp.any(pull > 0), pull, weights), positions)].T
        options = anchored(options, None if anchor is None else anchor[None])
        outcomes = jnp.minimum(distance[None], squared_distances(options, points))
        best = jnp.argmin(jnp.sum(outcomes * weights[None], axis=1))
        return outcomes[best], options[best]

    def add_centres(distance: PerRow, step: PyTree) -> tuple[PerRow, Centres]:
        positions, counts, anchors = step
        outcomes, centres = jax.vmap(partial(best_of, distance))(positions, anchors)
        return jnp.min(jnp.where(counts[:, None], outcomes, distance[None]), axis=0), centres

    def in_steps(leaf: Array) -> Array:
        at_once = -(-len(live) // _MOST_SEEDING_STEPS)
        spare = [(0, -len(live) % at_once)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, spare).reshape(-1, at_once, *leaf.shape[1:])

    steps = jax.tree.map(in_steps, (positions, live, anchors))
    distance, centres = jax.lax.scan(add_centres, distance, steps)
    return centres.reshape(-1, len(points))[: len(live)], jnp.sum(weights * distance)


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
        labels = nearest(centres, points, live)
        if len(centres) > MANY_CENTRES:
            sums = add_by_key(padded.T, labels, len(centres))
        else:
            members = jax.nn.one_hot(labels, len(centres), dtype=points.dtype, axis=0)
            sums = product("kt,dt->kd", members, padded)
        means = jnp.where(sums[:, :1] > 0, safe_divide(sums[:, 1:], sums[:, :1]), centres)
        return anchored(means, anchors), None

    n_steps = _LLOYD_STEPS if len(centres) <= 4 * MANY_CENTRES else _FEWEST_LLOYD_STEPS
    return jax.lax.scan(step, centres, length=n_steps)[0]


def kmeans(
    key: PRNGKeyArray, points: Points, weights: PerRow, live: Mask, anchors: Centres | None
) -> Centres:
    """`anchors` holds the centres that are known, and NaN for the others."""
    if len(live) > MANY_CENTRES:
        few = points[:, evenly(weights, _SEEDING_ROWS_PER_CENTRE * len(live))]
        centres, _ = seed(key, few, jnp.ones_like(few[0]), live, anchors)
        return lloyd(centres, points, weights, anchors, live)
    seedings, costs = jax.lax.map(
        partial(seed, points=points, weights=weights, live=live, anchors=anchors),
        jax.random.split(key, _SEEDINGS),
    )
    return lloyd(seedings[jnp.argmin(costs)], points, weights, anchors, live)


def residual_deviation(points: Points, weights: PerRow, live: Mask) -> Float[Array, " dim"]:
    """How far each column's values lie from the centres of a k-means on that column alone."""
    points = points[:, evenly(weights, _ROWS_FOR_A_COLUMN)]
    even, live = jnp.ones_like(points[0]), live[:_CENTRES_IN_A_COLUMN]

    def of_column(column: Points) -> Array:
        def farthest(distance: PerRow, _: None) -> tuple[PerRow, Array]:
            centre = column[:, jnp.argmax(distance)]
            return jnp.minimum(distance, (column[0] - centre[0]) ** 2), centre

        _, centres = jax.lax.scan(farthest, jnp.full_like(even, jnp.inf), length=len(live))
        distances = squared_distances(lloyd(centres, column, even, live=live), column)
        return jnp.sqrt(jnp.mean(jnp.min(jnp.where(live[:, None], distances, jnp.inf), axis=0)))

    return jax.vmap(of_column)(points[:, None])
