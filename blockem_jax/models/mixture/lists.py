"""Short lists: for each tile of like rows, the few components that matter there.

This is Neal and Hinton's sparse EM. A pair of a row and a component that is not listed keeps its
responsibility, and so its statistics. The listed pairs share out the rest of the row. Rounds then
climb a lower bound on the objective, which touches it where the lists were made.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlog1py
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.ordered import Order, highest_in_batch, ordered_by, resorted, scan_ordered
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import Kernel, PerComponent
from blockem_jax.families.stacks import all_features, first_largest, normalise, split
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.models.mixture import passes
from blockem_jax.models.mixture.parameters import MixtureParameters
from blockem_jax.models.mixture.passes import MixtureStatistics
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import zeros_from
from blockem_jax.numerics.elementary import epsilon, safe_divide, weighted
from blockem_jax.numerics.merging import merge

# Lists grow by groups of this many components, up to this many groups.
_GROUP, _MOST_GROUPS = 8, 16
# A group is listed if it has this share of a tile's weight.
_LEAST_SHARE = 1e-3
# A frozen pair holds its component back far more than its weight suggests, since it lies in the
# tail. A short list is cheap to lengthen, so its first groups need only this part of that share.
_EASED = np.minimum(1, 2.5 ** np.arange(-6, _MOST_GROUPS - 6, dtype=np.float32))
# A component matters there if it has this share of that.
_SLIGHT = 1e-3
_COMPONENTS_FOR_A_HUB = 16
# In nats. A pair whose score is less sure than this is listed the sooner, and so scored anew.
_SURE = 1e-3
_MOST_FROZEN = 0.25  # of the weight, in lists that pay
_MOST_ROUNDING = 400  # in epsilons

Tiles = Bool[Array, "runs tiles"]


class Listed(NamedTuple):
    """One stack's list for each tile, the heaviest group first."""

    members: Int[Array, "*tiles groups width"]
    length: Int[Array, "*tiles"]  # the groups in use
    matters: Bool[Array, "*tiles groups width"]  # False for those that only fill up a group


class Lists(NamedTuple):
    order: Order
    weights: Float[Array, "runs tiles rows"]  # the part of each row's that its list shares out
    stacks: tuple[Listed, ...]
    frozen: MixtureStatistics  # of the pairs that are not listed
    rest: Scalar  # what they add to the bound on the log-likelihood
    rounding: Scalar  # of that, for each row

    @property
    def are_rough(self) -> Bool[Array, ""]:
        """Whether so much was frozen at rough scores that the bound is not exact where made."""
        return self.rounding > _MOST_ROUNDING * epsilon(self.rounding)

    @property
    def work(self) -> Scalar:
        """The share of all pairs that is listed."""
        return jnp.mean(_pairs(self.stacks), dtype=self.rest.dtype) / len(self.frozen.counts)

    def pay(self, rows: Rows, most_work: float) -> Bool[Array, ""]:
        frozen = jnp.sum(self.frozen.counts) / rows.total_weight
        return (self.work <= most_work) & (frozen <= _MOST_FROZEN) & ~self.are_rough

    def tiles_for(self, active: Sequence[Mask]) -> Tiles:
        """Those where a component matters that is `active` in its stack, with their batches."""
        pairs = zip(self.stacks, active, strict=True)
        found = jnp.stack(
            [jnp.any(mask[s.members] & s.matters, axis=(-2, -1)) for s, mask in pairs]
        )
        return highest_in_batch(jnp.any(found, axis=0))

    def pairs_scored(self, tiles: Tiles) -> Scalar:
        """By a pass over those `tiles`, padding included."""
        each = _pairs(tuple(s._replace(length=highest_in_batch(s.length)) for s in self.stacks))
        return jnp.sum(jnp.where(tiles, each, 0), dtype=self.rest.dtype) * self.order.shape[-1]


def can_list(model: LatentModel, rows: Rows) -> bool:
    return (
        isinstance(model, MixtureParameters)
        and model.engine.has_statistics
        and not any(group.traits.q_reads_rows for group in model.groups)
        and rows.source.is_resident
        and hardware.on_cpu()
        and jax.process_count() == 1  # no one process could write the lists to a checkpoint
    )


def blank_lists(model: MixtureParameters, rows: Rows) -> Lists:
    def made(model: MixtureParameters, rows: Rows) -> Lists:
        order = ordered_by(jnp.zeros(len(rows), jnp.int32), rows)
        return make_lists(model, rows, order, passes.Effort.BRIEF)

    return zeros_from(jax.eval_shape(made, model, rows))


def _pairs(stacks: tuple[Listed, ...]) -> Int[Array, "*tiles"]:
    """How many components each tile lists."""
    return jnp.sum(jnp.stack([own.length * own.members.shape[-1] for own in stacks]), axis=0)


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


def make_lists(
    model: MixtureParameters, rows: Rows, order: Order, effort: passes.Effort = passes.Effort.ROUGH
) -> Lists:
    """One pass over every pair. Its scores may be rough, since the pairs that count get listed."""
    groups = model.groups

    def run(kernels: list[Kernel]) -> Lists:
        urgencies = [jnp.maximum(1, kernel.rounding() / _SURE) for kernel in kernels]

        def body(total: PyTree, tile: Tile) -> tuple[PyTree, PyTree]:
            features = all_features(kernels, tile.values)
            shares, normaliser = normalise(
                passes.scores_from(kernels, features, tile.labels), tile.weights
            )
            masses = split(jnp.sum(shares, axis=1), groups)
            stacks, listed = zip(
                *(
                    _chosen(mass * urgency, _LEAST_SHARE * jnp.sum(tile.weights))
                    for mass, urgency in zip(masses, urgencies, strict=True)
                ),
                strict=True,
            )
            shares = jnp.where(jnp.concatenate(listed)[:, None], 0, shares)
            left = jnp.minimum(safe_divide(jnp.sum(shares, axis=0), tile.weights), 1)
            sums = passes.tile_sums(kernels, groups, features, shares)
            rest = weighted(left, normaliser) - xlog1py(1 - left, -left)
            found = sums, jnp.sum(weighted(tile.weights, rest))
            return merge(total, found), (tile.weights * (1 - left), stacks)

        shapes = passes.sum_shapes(kernels, groups, rows), rows.total_weight
        (sums, rest), (weights, stacks) = scan_ordered(body, shapes, rows, order, None)
        # A batch of tiles takes as long as its longest list.
        tiles = resorted((order, weights, stacks), -_pairs(stacks), rows)
        frozen = passes.collect(kernels, sums)
        errors = zip(split(frozen.counts, groups), kernels, strict=True)
        rounding = sum(
            jnp.sum(weighted(own, jnp.asarray(k.rounding(), own.dtype))) for own, k in errors
        )
        return Lists(*tiles, frozen, rest, rounding / rows.total_weight)

    return passes.with_kernels(model, rows, run, effort)


def _chosen(worth: PerComponent, least: Scalar) -> tuple[Listed, Bool[Array, " components"]]:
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
