"""Components that start out the same. EM gives them the same update, so it never parts them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from blockem_jax.data.fingerprints import row_hashes
from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import fold
from blockem_jax.families import constraints
from blockem_jax.families.base import Family, Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.families.stacks import split
from blockem_jax.families.submixture import Submixture
from blockem_jax.models.base import LatentModel
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics.control import take
from blockem_jax.solvers.base import Flag
from blockem_jax.solvers.extrapolation import difference

# A squared distance in the family's own metric: for means, 3% of a standard deviation. Nearer
# than this, the gains on the way out of the saddle are lost in rounding.
_NEAR = 1e-3
_BUCKETS_PER_COMPONENT = 64

# For each stack of peers, the number of each component's twin, or -1.
Twins = list[Int[Array, " components"]]


class _Peers(NamedTuple):
    """A stack of like components. Those with the same owner belong to one mixture."""

    stack: Family
    weights: PerComponent
    owners: np.ndarray
    survey: PyTree

    def same_as(self, others: Int[Array, " components"]) -> Mask:
        stack = self.stack
        change = difference(take(stack, others), stack)
        # Frozen components may lie on a fine grid on purpose.
        has_metric = stack.extrapolates and not constraints.has_frozen(stack)
        apart = _numbers(stack.whiten(change, self.survey) if has_metric else change)
        gap = sum(jnp.sum(leaf**2 if has_metric else jnp.abs(leaf), axis=1) for leaf in apart)
        same = (gap <= (_NEAR if has_metric else 0)) & (self.weights > 0)
        same &= (others >= 0) & (self.weights[others] > 0)
        return same & (constraints.count_free(stack, same) > 0)

    def nearest(self) -> Int[Array, " components"]:
        """Each component's nearest earlier one along an arbitrary line, or -1."""
        line = sum(
            jnp.sum(leaf * jnp.cos(jnp.arange(leaf.shape[1], dtype=leaf.dtype))[None], axis=1)
            for leaf in _numbers(self.stack)
        )
        place, owners = jnp.arange(len(self.owners)), jnp.asarray(self.owners)
        allowed = (place[None] < place[:, None]) & (owners[None] == owners[:, None])
        allowed &= (self.weights > 0)[None]
        distance = jnp.where(allowed, jnp.abs(jnp.subtract.outer(line, line)), jnp.inf)
        return jnp.where(jnp.any(allowed, 1), jnp.argmin(distance, 1), -1).astype(jnp.int32)


def _numbers(tree: PyTree) -> list[Array]:
    return [a.reshape(len(a), -1) for a in jax.tree.leaves(tree) if eqx.is_inexact_array(a)]


def _all_peers(model: LatentModel, rows: Rows) -> Iterator[_Peers]:
    if not isinstance(model, Mixture):
        return
    kinds = defaultdict(list)
    for group, own, survey in zip(
        model.groups, split(model.weights, model.groups), rows.survey, strict=True
    ):
        shapes = tuple((leaf.shape[1:], leaf.dtype) for leaf in jax.tree.leaves(group))
        kinds[jax.tree.structure(group), shapes].append(((group, own), survey))
    for members in kinds.values():
        stack, weights = jax.tree.map(lambda *a: jnp.concatenate(a), *(m[0] for m in members))
        peers = _Peers(stack, weights, np.zeros(len(weights), np.int32), members[0][1])
        yield peers
        if isinstance(stack, Submixture):
            yield from _inner_peers(stack, peers)


def _inner_peers(stack: Submixture, outer: _Peers) -> Iterator[_Peers]:
    for inner, own, survey in zip(
        stack.stacks[1:], stack._inner_weights(), outer.survey[1:], strict=True
    ):
        owners = np.arange(len(own), dtype=np.int32) // (len(own) // stack.n_components)
        yield _Peers(inner, own * outer.weights[owners], owners, survey)


def find(model: LatentModel, rows: Rows) -> tuple[Twins, Flag]:
    """The twins in a start, and whether there are any."""
    twins = []
    for peers in _all_peers(model, rows):
        nearest = peers.nearest()
        twins.append(jnp.where(peers.same_as(nearest), nearest, -1))
    return twins, jnp.any(jnp.array([jnp.any(own >= 0) for own in twins], bool))


def remain(twins: Twins, model: Mixture, rows: Rows) -> Flag:
    """Whether some `twins` are still the same, though the data has rows enough to part them."""
    pairs = zip(_all_peers(model, rows), twins, strict=True)
    repeats = sum(jnp.sum(peers.same_as(own), dtype=jnp.int32) for peers, own in pairs)
    different = jnp.maximum(jnp.sum(model.weights > 0, dtype=jnp.int32) - repeats, 1)
    buckets = _BUCKETS_PER_COMPONENT * model.n_components

    def occupancy(values: PyTree, weights: Array) -> Int[Array, " buckets"]:
        present = (weights > 0).astype(jnp.int32)
        return jnp.zeros(buckets, jnp.int32).at[row_hashes(values) % buckets].max(present)

    distinct_rows = jnp.sum(fold(occupancy, rows, 4 * rows.width) > 0, dtype=jnp.int32)
    return (repeats > 0) & (distinct_rows > different)
