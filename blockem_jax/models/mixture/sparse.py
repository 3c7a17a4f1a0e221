"""The pass over the pairs of rows and components that `Lists` hold."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.data.ordered import scan_ordered, side_by_side
from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import Tile
from blockem_jax.families.kernel import Kernel, Scores
from blockem_jax.families.stacks import all_features, is_possible
from blockem_jax.models.base import Expectation
from blockem_jax.models.mixture import passes
from blockem_jax.models.mixture.lists import Listed, Lists, Tiles, gatherable
from blockem_jax.models.mixture.parameters import M, MixtureParameters
from blockem_jax.models.mixture.update import Update
from blockem_jax.numerics.control import lane_max, replace
from blockem_jax.numerics.elementary import epsilon, weighted
from blockem_jax.numerics.merging import merge, merge_at

T = TypeVar("T")
ByRow = Float[Array, "batch tile"]


class _Masses(NamedTuple):
    """Likelihoods under one stack, each group's over the row's highest until then."""

    relative: Float[Array, "groups batch width tile"]
    peaks: Float[Array, "groups batch tile"]


class _Stack(NamedTuple):
    """One stack's part in a batch of tiles."""

    kernel: Kernel
    features: PyTree
    listed: Listed
    first: int  # the number of its first component in the mixture

    def _over_groups(self, body: Callable[[Array, Array, T], T], first: T) -> T:
        members, length, _ = self.listed
        return jax.lax.fori_loop(
            0, lane_max(jnp.max(length)), lambda n, sofar: body(n, members[:, n], sofar), first
        )

    def scored(
        self, labels: Int[Array, "batch tile"] | None, peak: ByRow, total: ByRow
    ) -> tuple[_Masses, ByRow, ByRow]:
        """Its masses, and each row's `peak` score and `total` over that once they are counted."""

        @jax.vmap
        def score(members: Array, features: PyTree, labels: Array | None, used: Array) -> Scores:
            scores = self.kernel.part(members).scores(features)
            return jnp.where(
                used, passes.given_labels(scores, self.first + members, labels), -jnp.inf
            )

        def next_group(number: Array, members: Array, sofar: PyTree) -> PyTree:
            masses, peak, total = sofar
            scores = score(members, self.features, labels, number < self.listed.length)
            higher = jnp.maximum(peak, jnp.max(scores, axis=1))
            relative = jnp.exp(scores - higher[:, None])
            masses = jax.tree.map(
                lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, number, 0),
                masses,
                _Masses(relative, higher),
            )
            return masses, higher, total * jnp.exp(peak - higher) + jnp.sum(relative, axis=1)

        n_tiles, n_groups, width = self.listed.members.shape
        room = _Masses(
            jax.lax.empty((n_groups, n_tiles, width, peak.shape[1]), peak.dtype),
            jax.lax.empty((n_groups, *peak.shape), peak.dtype),
        )
        return self._over_groups(next_group, (room, peak, total))

    def added(self, sums: PyTree, masses: _Masses, peak: ByRow, scale: ByRow) -> PyTree:
        @jax.vmap
        def total(members: Array, features: PyTree, shares: Scores) -> PyTree:
            return self.kernel.part(members).sums(features, shares)

        def next_group(number: Array, members: Array, sums: PyTree) -> PyTree:
            factor = scale * jnp.exp(masses.peaks[number] - peak)
            own = total(members, self.features, masses.relative[number] * factor[:, None])
            return merge_at(sums, members, own)

        return self._over_groups(next_group, sums)


def sparse_pass(
    model: MixtureParameters, rows: Rows, lists: Lists, tiles: Tiles | None = None
) -> Expectation:
    """The statistics of all pairs, listed or frozen, and the bound on the log-likelihood.

    If `tiles` are given, the listed pairs of the others are left out of both.
    """
    groups = model.groups
    firsts = np.cumsum([0] + [group.n_components for group in groups[:-1]]).tolist()

    def run(kernels: list[Kernel]) -> Expectation:
        def body(sofar: PyTree, tile: Tile) -> tuple[PyTree, None]:
            weights, listed = tile.beside
            features = jax.vmap(partial(all_features, kernels))(tile.values)
            stacks = list(map(_Stack, gatherable(kernels), features, listed, firsts))
            peak = jnp.full_like(weights, jnp.finfo(weights.dtype).min)
            total, masses = jnp.zeros_like(weights), []
            for stack in stacks:
                own, peak, total = stack.scored(tile.labels, peak, total)
                masses.append(own)
            possible = is_possible(peak)
            scale = jnp.where(possible, weights / total, 0)
            parts = zip(stacks, sofar[0], masses, strict=True)
            sums = [stack.added(sums, own, peak, scale) for stack, sums, own in parts]
            normaliser = jnp.where(possible, peak + jnp.log(total), -jnp.inf)
            return (sums, sofar[1] + jnp.sum(weighted(weights, normaliser))), None

        shapes = passes.sum_shapes(kernels, groups, rows), lists.rest
        order, wanted, *beside = side_by_side((lists.order, tiles, lists.weights, lists.stacks))
        (sums, total), _ = scan_ordered(body, shapes, rows, order, beside, wanted)
        return Expectation(
            merge(passes.collect(kernels, sums), lists.frozen),
            total + lists.rest,
            passes.pass_rounding(model, kernels, rows) + lists.rounding,
        )

    return passes.with_kernels(model, rows, run)


def following(lists: Lists, old: M, new: M, rows: Rows) -> Lists:
    """The `lists` of the `old` model, with what their frozen pairs add under the `new` one."""
    # However little of a component is frozen, it counts.
    rows = replace(rows, lightest=jnp.zeros_like(rows.lightest))
    _, gain, size = Update(old, lists.frozen, rows).gains(new)
    return lists._replace(
        rest=lists.rest + (gain - (new.log_prior() - old.log_prior())),
        rounding=lists.rounding + epsilon(size) * size / rows.total_weight,
    )
