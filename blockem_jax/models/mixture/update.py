"""The M-step of a mixture, for all of its components or only the active ones."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families import constraints, protocols
from blockem_jax.families.base import Evidence, Family, Gain, Mask
from blockem_jax.families.kernel import PerComponent, Scores
from blockem_jax.families.stacks import normalise, split
from blockem_jax.models.mixture.parameters import M, rebuilt
from blockem_jax.models.mixture.passes import (
    MixtureStatistics,
    all_scores,
    careful_kernels,
    given_labels,
    pass_width,
)
from blockem_jax.models.mixture.weights import Shares
from blockem_jax.numerics.control import choose, lane_max, put, take
from blockem_jax.numerics.elementary import safe_log, weighted

T = TypeVar("T")
Index = slice | Int[Array, " some"]

# Partial work comes in this many equal batches of components, so that shapes stay fixed.
_BATCHES = 8


def batch_width(n_components: int) -> int:
    return -(-n_components // _BATCHES)


def active_batches(active: Mask) -> tuple[Int[Array, "batches width"], Int[Array, ""]]:
    """The active indices in batches, padded with K, and how many batches hold any."""
    size, width = len(active), batch_width(len(active))
    (index,) = jnp.nonzero(active, size=width * -(-size // width), fill_value=size)
    count = jnp.sum(active, dtype=jnp.int32)
    return index.reshape(-1, width), lane_max((count + width - 1) // width)


class Update(NamedTuple, Generic[M]):
    """An E-step's outcome, and which components are to use it."""

    model: M
    statistics: MixtureStatistics
    rows: Rows
    active: Mask | None = None
    # Each row's log-likelihood, if known: it spares scoring the inactive components.
    normaliser: Float[Array, " rows"] | None = None
    given: Float[Array, "rows components"] | None = None  # in place of the responsibilities
    smooth: bool = False  # see `Evidence`

    def evidence(self, number: int, index: Index = slice(None)) -> Evidence:
        """For the components `index` of stack `number`."""
        model, rows = self.model, self.rows
        groups = model.groups

        def fold(body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
            if self.normaliser is None:
                kernels = careful_kernels(model)
                sizes = [group.n_components for group in groups]
            else:
                own = split(model.weights, groups)[number][index]
                kernels, sizes = (
                    [protocols.kernel(take(groups[number], index), safe_log(own))],
                    [len(own)],
                )

            def shares_in(tile: Tile) -> Scores:
                normaliser, given = tile.beside
                if normaliser is not None:
                    numbers = split(jnp.arange(model.n_components, dtype=jnp.int32), groups)[number]
                    scores = given_labels(
                        all_scores(kernels, tile.values), numbers[index], tile.labels
                    )
                    return weighted(tile.weights[None], jnp.exp(scores - normaliser[None]))
                if given is None:
                    given = normalise(all_scores(kernels, tile.values, tile.labels))[0].T
                return split(given.T, groups)[number][index] * tile.weights[None]

            return scan_tiles(
                lambda tile: TileOutput(body(tile.values, shares_in(tile))),
                rows,
                2 * pass_width(kernels, sizes),
                (self.normaliser, self.given),
            ).total

        return Evidence(
            counts=split(self.statistics.counts, groups)[number][index],
            statistics=take(self.statistics.groups[number], index),
            survey=rows.survey[number],
            fold=fold,
            row_weight=rows.lightest,
            smooth=self.smooth,
        )

    def _for_active(self, number: int, work: Callable[[Index], T], otherwise: T) -> T:
        """`work(index)` for the active components of a stack, and `otherwise` for the rest."""
        groups = self.model.groups
        if self.active is None:
            return work(slice(None))
        active = split(self.active, groups)[number]
        if groups[number].traits.has_statistics:  # it reads no rows, so gathering would not pay
            return choose(active, work(slice(None)), otherwise)
        batches, n_batches = active_batches(active)

        def next_batch(batch: Array, sofar: T) -> T:
            return put(sofar, batches[batch], work(jnp.minimum(batches[batch], len(active) - 1)))

        return jax.lax.fori_loop(0, n_batches, next_batch, otherwise)

    @property
    def _shares(self) -> Shares:
        total = self.rows.total_weight
        return Shares.of(self.model, self.statistics.counts, total, self.active)

    def _live(self, number: int, index: Index) -> Mask:
        return split(self.model.weights, self.model.groups)[number][index] > 0

    def maximise(self, boundary_step: ArrayLike | None = None) -> M:
        def fitted(number: int, group: Family) -> Family:
            def work(index: Index) -> Family:
                old = take(group, index)
                new = constraints.updated(old, self.evidence(number, index))
                if not old.traits.has_prior:
                    return new
                # A prior alone would move padding.
                return constraints.constrained(old, new, self._live(number, index))

            return self._for_active(number, work, group)

        groups = [fitted(*entry) for entry in enumerate(self.model.groups)]
        return rebuilt(self.model, self._shares.update(boundary_step), groups)

    def gains(self, candidate: M) -> tuple[PerComponent, Float[Array, ""], Array]:
        """The gain in Q for each block and in total, and the size of the terms that cancel."""

        def group_gains(number: int, old: Family, new: Family) -> Gain:
            def work(index: Index) -> Gain:
                parts = constraints.gain(
                    take(old, index), take(new, index), self.evidence(number, index)
                )
                return choose(self._live(number, index), parts, (jnp.zeros_like(parts[0]),) * 2)

            return self._for_active(
                number, work, (jnp.zeros(old.n_components, self.rows.dtype),) * 2
            )

        pairs = enumerate(zip(self.model.groups, candidate.groups, strict=True))
        gain, size = map(
            jnp.concatenate, zip(*(group_gains(n, *pair) for n, pair in pairs), strict=True)
        )
        weight_gain, weight_size = self._shares.gains(candidate.weights)
        blocks = gain + weight_gain[:-1]
        return blocks, jnp.sum(blocks) + weight_gain[-1], jnp.sum(size) + jnp.sum(weight_size)
