"""The M-step of a mixture, for all of its components or only the active ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import Tile, TileOutput, scan_tiles
from blockem_jax.families.base import Evidence, Family
from blockem_jax.families.kernel import PerComponent, Scores
from blockem_jax.models import mixture_weights
from blockem_jax.models.mixture_pass import (
    MixtureStatistics,
    all_scores,
    careful_kernels,
    normalise,
    pass_width,
    split,
)
from blockem_jax.numerics.control import choose, lane_max, put, take
from blockem_jax.numerics.elementary import safe_log, weighted

if TYPE_CHECKING:
    from blockem_jax.models.mixture import Mixture

T = TypeVar("T")
Mask = Bool[Array, " components"]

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


class Update(NamedTuple):
    """An E-step's outcome, and which components are to use it."""

    model: "Mixture"
    statistics: MixtureStatistics
    rows: Rows
    active: Mask | None = None
    # Each row's log-likelihood, if known: it spares scoring the inactive components.
    normaliser: Float[Array, " rows"] | None = None

    def evidence(self, number: int, index: Any = slice(None)) -> Evidence:
        """For the components `index` of stack `number`."""
        model, rows = self.model, self.rows
        groups = model.groups

        def fold(body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
            if self.normaliser is None:
                kernels = careful_kernels(model.weights, groups)
                sizes = [group.n_components for group in groups]
            else:
                own = split(model.weights, groups)[number][index]
                kernels, sizes = [take(groups[number], index).kernel(safe_log(own))], [len(own)]

            def tile_total(tile: Tile) -> TileOutput:
                scores = all_scores(kernels, tile.values)
                if self.normaliser is None:
                    shares = split(normalise(scores, tile.weights)[0], groups)[number][index]
                else:
                    shares = weighted(tile.weights[None], jnp.exp(scores - tile.beside[None]))
                return TileOutput(body(tile.values, shares))

            return scan_tiles(
                tile_total, rows, 2 * pass_width(kernels, sizes), self.normaliser
            ).total

        return Evidence(
            counts=split(self.statistics.counts, groups)[number][index],
            statistics=take(self.statistics.groups[number], index),
            survey=rows.summary.survey[number],
            fold=fold,
        )

    def _for_active(self, number: int, work: Callable[[Any], T], otherwise: T) -> T:
        """`work(index)` for the active components of a stack, and `otherwise` for the rest."""
        groups = self.model.groups
        if self.active is None:
            return work(slice(None))
        active = split(self.active, groups)[number]
        if groups[number].has_statistics:  # it never reads the rows, so gathering would not pay
            return choose(active, work(slice(None)), otherwise)
        batches, n_batches = active_batches(active)

        def next_batch(batch: Array, sofar: T) -> T:
            return put(sofar, batches[batch], work(jnp.minimum(batches[batch], len(active) - 1)))

        return jax.lax.fori_loop(0, n_batches, next_batch, otherwise)

    def maximise(self, boundary_step: ArrayLike | None = None) -> "Mixture":
        model, counts, summary = self.model, self.statistics.counts, self.rows.summary

        def fitted(number: int, group: Family) -> Family:
            def work(index: Any) -> Family:
                old, evidence = take(group, index), self.evidence(number, index)
                # Under half a row, the statistics are those of a few far-off tails.
                return choose(evidence.counts >= summary.lightest / 2, old.m_step(evidence), old)

            return self._for_active(number, work, group)

        if self.active is None:
            weights = mixture_weights.full_update(counts)
        else:
            weights = mixture_weights.partial_update(
                model.weights, counts, summary.total_weight, self.active, boundary_step
            )
        return model.rebuilt(weights, [fitted(*entry) for entry in enumerate(model.groups)])

    def gains(self, candidate: "Mixture") -> tuple[PerComponent, Float[Array, ""], Array]:
        """The gain in Q for each block and in total, and the size of the terms that cancel."""
        model, counts = self.model, self.statistics.counts
        total = self.rows.summary.total_weight

        def group_gains(number: int, old: Family, new: Family) -> tuple[Array, Array]:
            def work(index: Any) -> tuple[Array, Array]:
                evidence = self.evidence(number, index)
                parts = take(old, index).q_gain(take(new, index), evidence)
                return choose(evidence.counts > 0, parts, (jnp.zeros_like(parts[0]),) * 2)

            return self._for_active(number, work, (jnp.zeros(old.n_components, counts.dtype),) * 2)

        pairs = enumerate(zip(model.groups, candidate.groups, strict=True))
        gain, size = map(
            jnp.concatenate, zip(*(group_gains(n, *pair) for n, pair in pairs), strict=True)
        )
        active = jnp.ones(len(counts), bool) if self.active is None else self.active

        # The inactive weights move as one, so they count as one more block.
        def lumped(values: Array, rest: Array) -> Array:
            return jnp.append(jnp.where(active, values, 0), rest)

        old_rest, new_rest = (jnp.sum(jnp.where(active, 0, m.weights)) for m in (model, candidate))
        rest = jnp.maximum(total - jnp.sum(jnp.where(active, counts, 0)), 0)
        weight_gain, weight_size = mixture_weights.q_gain(
            lumped(model.weights, old_rest),
            lumped(candidate.weights, new_rest),
            lumped(counts, jnp.where(old_rest > 0, rest, 0)),
            total,
        )
        blocks = gain + weight_gain[:-1]
        return blocks, jnp.sum(blocks) + weight_gain[-1], jnp.sum(size) + jnp.sum(weight_size)
