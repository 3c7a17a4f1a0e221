"""Making short lists: an order of the rows, and then the components for each tile."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlog1py
from jaxtyping import Array, Bool, PyTree

from blockem_jax.data.ordered import Order, ordered_by, resorted, scan_ordered
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families.kernel import Kernel, PerComponent
from blockem_jax.families.stacks import all_features, first_largest, normalise, split
from blockem_jax.models.base import Scalar
from blockem_jax.models.mixture import passes
from blockem_jax.models.mixture.lists import Listed, Lists, gatherable, list_lengths
from blockem_jax.models.mixture.parameters import MixtureParameters
from blockem_jax.numerics.control import take, zeros_from
from blockem_jax.numerics.elementary import safe_divide, weighted
from blockem_jax.numerics.merging import merge, merge_at

# Lists grow by groups of this many components, up to this many groups.
_GROUP, _MOST_GROUPS = 8, 16
# A group is listed if it has this share of a tile's weight.
_LEAST_SHARE = 1e-3
# A frozen pair holds its component back far more than its weight suggests, since it lies in the
# tail. A short list is cheap to lengthen, so its first groups need only this part of that share.
_EASED = np.minimum(1, 2.5 ** np.arange(-6, _MOST_GROUPS - 6, dtype=np.float32))
# A component matters there if it has this share of that.
_SLIGHT = 1e-3
NEIGHBOURS = 256
_COMPONENTS_FOR_A_HUB = 16
# In nats. A pair whose score is less sure than this is listed the sooner, and so scored anew.
_SURE = 1e-3

Choice = tuple[Listed, Bool[Array, " components"]]  # a list, and which components are on it


def blank_lists(model: MixtureParameters, rows: Rows) -> Lists:
    def made(model: MixtureParameters, rows: Rows) -> Lists:
        order = ordered_by(jnp.zeros(len(rows), jnp.int32), rows)
        return _listing(model, rows, order, None, _chosen, passes.Effort.BRIEF)

    return zeros_from(jax.eval_shape(made, model, rows))


def by_likeness(model: MixtureParameters, rows: Rows) -> Order:
    """Rows by their likeliest component.

    A few components serve as hubs, and come first in the key. Where a tile spans several
    components, those are then neighbours.
    """

    def run(kernels: list[Kernel]) -> Array:
        def keys(tile: Tile) -> TileOutput:
            scores = passes.all_scores(kernels, tile.values, tile.labels)
            hub = first_largest(scores[::_COMPONENTS_FOR_A_HUB])
            return TileOutput(per_row=hub * len(scores) + first_largest(scores))

        width = passes.pass_width(kernels, [group.n_components for group in model.groups])
        return scan_tiles(keys, rows, width).per_row

    return ordered_by(passes.with_kernels(model, rows, run, passes.Effort.ROUGH), rows)


def make_lists(model: MixtureParameters, rows: Rows, order: Order) -> Lists:
    """One pass over every pair. Its scores may be rough, since the pairs that count get listed."""
    return _listing(model, rows, order, None, _chosen)


def make_neighbourhoods(model: MixtureParameters, rows: Rows, order: Order) -> Lists:
    """As `make_lists`, but so long that they serve while the components move."""
    return _listing(model, rows, order, None, _neighbours)


def narrowed(model: MixtureParameters, rows: Rows, neighbourhoods: Lists) -> Lists:
    """Lists from a pass over those `neighbourhoods` alone. Pairs outside them stay frozen."""
    own = _listing(model, rows, neighbourhoods.order, neighbourhoods, _chosen)
    return own._replace(
        frozen=merge(own.frozen, neighbourhoods.frozen),
        rest=own.rest + neighbourhoods.rest,
        rounding=own.rounding + neighbourhoods.rounding,
    )


def _listing(
    model: MixtureParameters,
    rows: Rows,
    order: Order,
    within: Lists | None,
    choose: Callable[[PerComponent, Scalar], Choice],
    effort: passes.Effort = passes.Effort.ROUGH,
) -> Lists:
    groups = model.groups

    def run(kernels: list[Kernel]) -> Lists:
        def body(total: PyTree, tile: Tile) -> tuple[PyTree, PyTree]:
            weights, places, parts = tile.weights, None, gatherable(kernels)
            scored = split(jnp.arange(len(model.weights), dtype=jnp.int32), groups)
            if within is not None:
                weights, places = tile.beside[0], [own.members.ravel() for own in tile.beside[1]]
                parts = [k.part(at) for k, at in zip(parts, places, strict=True)]
                scored = [own[0] + at for own, at in zip(scored, places, strict=True)]
            ends = np.cumsum([len(own) for own in scored[:-1]], dtype=int)
            features = all_features(parts, tile.values)
            scores = passes.scores_from(parts, features)
            shares, normaliser = normalise(
                passes.given_labels(scores, jnp.concatenate(scored), tile.labels), weights
            )
            worths = [
                mass * jnp.maximum(1, kernel.rounding() / _SURE)
                for mass, kernel in zip(jnp.split(jnp.sum(shares, 1), ends), parts, strict=True)
            ]
            least = _LEAST_SHARE * jnp.sum(weights)
            stacks, listed = zip(*(choose(worth, least) for worth in worths), strict=True)
            shares = jnp.where(jnp.concatenate(listed)[:, None], 0, shares)
            left = jnp.minimum(safe_divide(jnp.sum(shares, axis=0), weights), 1)
            stacked = zip(parts, features, jnp.split(shares, ends), strict=True)
            sums = [kernel.sums(*own) for kernel, *own in stacked]
            if places is None:
                sums = merge(total[0], sums)
            else:
                entries = zip(total[0], places, take(sums, None), strict=True)
                sums = [merge_at(whole, at[None], own) for whole, at, own in entries]
                named = zip(stacks, places, strict=True)
                stacks = tuple(own._replace(members=at[own.members]) for own, at in named)
            rest = weighted(left, normaliser) - xlog1py(1 - left, -left)
            return (sums, total[1] + jnp.sum(weighted(weights, rest))), (
                weights * (1 - left),
                stacks,
            )

        shapes = passes.sum_shapes(kernels, groups, rows), rows.total_weight
        beside = within and (within.weights, within.stacks)
        (sums, rest), (weights, stacks) = scan_ordered(body, shapes, rows, order, beside)
        # A batch of tiles takes as long as its longest list.
        tiles = resorted((order, weights, stacks), -list_lengths(stacks), rows)
        frozen = passes.collect(kernels, sums)
        errors = zip(split(frozen.counts, groups), kernels, strict=True)
        rounding = sum(
            jnp.sum(weighted(own, jnp.asarray(k.rounding(), own.dtype))) for own, k in errors
        )
        return Lists(*tiles, frozen, rest, rounding / rows.total_weight)

    return passes.with_kernels(model, rows, run, effort)


def _neighbours(worth: PerComponent, least: Scalar) -> Choice:
    _, members = jax.lax.top_k(worth.astype(jnp.float32), min(NEIGHBOURS, len(worth)))
    own = Listed(members[None], jnp.int32(least > 0), jnp.ones((1, len(members)), bool))
    return own, jnp.zeros(len(worth), bool).at[members].set(True)


def _chosen(worth: PerComponent, least: Scalar) -> Choice:
    """Groups by falling worth. All cost the same, so each is taken if it is worth enough."""
    width = min(_GROUP, len(worth))
    n_groups = min(_MOST_GROUPS, len(worth) // width)
    best, members = jax.lax.top_k(worth.astype(jnp.float32), n_groups * width)
    needed = least.astype(jnp.float32) * _EASED[:n_groups]
    taken = jnp.sum(best.reshape(n_groups, width), axis=1) > needed
    taken = taken.at[0].set(least > 0)
    listed = jnp.zeros(len(worth), bool).at[members].set(jnp.repeat(taken, width))
    matters = taken[:, None] & (best > _SLIGHT * least.astype(jnp.float32)).reshape(n_groups, width)
    length = jnp.sum(taken, dtype=jnp.int32)
    return Listed(members.reshape(n_groups, width), length, matters), listed
