"""Passes that score only the active components, and the row normaliser that allows them.

Each row's likelihood is kept as a multiple of its value at the last exact pass, split into the
active components' part and the rest. A new selection finds the rest by subtraction. An update
only adds the active part back, so rounds that keep their selection take one pass, not two.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import Layout, Tile, TileOutput, scan_tiles
from blockem_jax.families.kernel import MOST_NARROW_ERROR, Kernel
from blockem_jax.models import mixture_pass
from blockem_jax.models.base import Expectation, Scalar
from blockem_jax.models.mixture import Mixture
from blockem_jax.models.mixture_update import active_batches
from blockem_jax.numerics.control import put, when, zeros_from
from blockem_jax.numerics.elementary import epsilon, safe_divide, weighted
from blockem_jax.numerics.merging import merge

Mask = Bool[Array, " components"]
PerRow = Float[Array, " rows"]
Count = Int[Array, ""]

# The subtraction's error is relative to the likelihood at that time. Once a row's likelihood has
# moved by more than this factor, too few digits are left, and the row is redone in log space.
_MOST_DRIFT = 64.0
# Room for redone rows, as a share of all. Beyond it a full pass is as cheap.
_REDO_SHARE = 1 / 64
_FEWEST_REDO_ROWS = 256


class Normaliser(NamedTuple):
    anchor: PerRow  # the log-likelihood at the last exact evaluation
    total: PerRow  # the likelihood now, over that at the anchor
    rest: PerRow  # the inactive components' part of `total`, over the sum of their weights

    @classmethod
    def exact(cls, log_likelihood: PerRow) -> "Normaliser":
        return cls(log_likelihood, jnp.ones_like(log_likelihood), jnp.zeros_like(log_likelihood))

    @property
    def log_likelihood(self) -> PerRow:
        return self.anchor + jnp.log(self.total)


class Outcome(NamedTuple):
    expectation: Expectation  # with statistics for the active components only
    normaliser: Normaliser
    columns: Count  # components scored, padding included
    drifted_rows: Count


def redo_capacity(rows: Rows) -> int:
    return min(len(rows), max(_FEWEST_REDO_ROWS, int(len(rows) * _REDO_SHARE)))


def select(
    model: Mixture, active: Mask, normaliser: Normaliser, rows: Rows, narrow: Array | None
) -> Outcome:
    """The active components' statistics, for a model that `normaliser` already describes."""
    return _partial_pass(model, active, normaliser, rows, narrow, updated=False)


def update(
    model: Mixture, active: Mask, normaliser: Normaliser, rows: Rows, narrow: Array | None
) -> Outcome:
    """The same after the active components have changed. It fails if too many rows drifted."""
    outcome = _partial_pass(model, active, normaliser, rows, narrow, updated=True)
    fits = (outcome.drifted_rows > 0) & (outcome.drifted_rows <= redo_capacity(rows))
    return when(fits, lambda: _redo_drifted(model, active, outcome, rows), outcome)


def _has_drifted(total: Array, weights: Array) -> Array:
    return ~((total >= 1 / _MOST_DRIFT) & (total <= _MOST_DRIFT)) & (weights > 0)


class _Batches(NamedTuple):
    """One stack's active components, gathered into batches of equal width."""

    kernel: Kernel
    real: Bool[Array, "batches width"]  # False for padding
    count: Count
    narrow: Array | None  # of the type in which to score, if not that of the fit

    def masses(self, features: PyTree, anchor: Array, scratch: Array) -> tuple[Array, Array]:
        """Each component's likelihood over the anchor, written into `scratch`, and their sum."""

        def next_batch(number: Array, sofar: tuple[Array, Array]) -> tuple[Array, Array]:
            kernel = self.kernel.part(number)
            scores = (
                kernel.scores(features)
                if self.narrow is None
                else kernel.narrow_scores(features, self.narrow.dtype)
            )
            masses = jnp.where(self.real[number][:, None], jnp.exp(scores - anchor[None]), 0)
            written = jax.lax.dynamic_update_index_in_dim(sofar[0], masses, number, 0)
            return written, sofar[1] + jnp.sum(written[number], axis=0)

        return jax.lax.fori_loop(0, self.count, next_batch, (scratch, jnp.zeros_like(anchor)))

    def sums(self, features: PyTree, masses: Array, scale: Array) -> PyTree:
        def of_batch(number: Array) -> PyTree:
            shares = weighted(scale[None], masses[number])
            return self.kernel.part(number).sums(features, shares)

        blank = zeros_from(jax.eval_shape(of_batch, self.count), len(self.real))
        return jax.lax.fori_loop(0, self.count, lambda n, sums: put(sums, n, of_batch(n)), blank)


def _partial_pass(
    model: Mixture,
    active: Mask,
    normaliser: Normaliser,
    rows: Rows,
    narrow: Array | None,
    updated: bool,
) -> Outcome:
    groups, idle_weight = model.groups, jnp.sum(jnp.where(active, 0, model.weights))
    gathers = [active_batches(own) for own in mixture_pass.split(active, groups)]
    weights = jnp.where(active, model.weights, 0)

    def run(kernels: list[Kernel]) -> Outcome:
        stacks = [
            _Batches(
                kernel.part(jnp.minimum(index, group.n_components - 1)),
                index < group.n_components,
                count,
                narrow,
            )
            for kernel, group, (index, count) in zip(kernels, groups, gathers, strict=True)
        ]

        def body(tile: Tile) -> TileOutput:
            anchor, total, rest = tile.beside
            features = mixture_pass.all_features(kernels, tile.values)
            masses, parts = zip(
                *(
                    s.masses(f, anchor, room)
                    for s, f, room in zip(stacks, features, tile.scratch, strict=True)
                ),
                strict=True,
            )
            if updated:
                changed = total = idle_weight * rest + sum(parts)
            else:
                changed = safe_divide(jnp.maximum(total - sum(parts), 0), idle_weight)
                total = jnp.maximum(total, sum(parts))
            drifted = _has_drifted(total, tile.weights) & updated
            counted = jnp.where(drifted, 0, tile.weights)
            scale = jnp.where(counted > 0, counted / total, 0)
            sums = [s.sums(f, m, scale) for s, f, m in zip(stacks, features, masses, strict=True)]
            log_likelihood = jnp.sum(weighted(counted, anchor + jnp.log(total)))
            return TileOutput(
                (sums, log_likelihood, jnp.sum(drifted, dtype=jnp.int32)), changed, masses
            )

        width = mixture_pass.pass_width(kernels, [2 * index.shape[1] for index, _ in gathers])
        size = Layout.of(rows, width).tile_rows
        scratch = tuple(jnp.zeros((*index.shape, size), rows.dtype) for index, _ in gathers)
        (sums, log_likelihood, drifted), changed, _ = scan_tiles(
            body, rows, width, normaliser, scratch
        )
        in_order = [
            jax.tree.map(lambda leaf, at=index, n=group.n_components: _scatter(leaf, at, n), own)
            for own, group, (index, _) in zip(sums, groups, gathers, strict=True)
        ]
        statistics = mixture_pass.collect(kernels, in_order)
        rounding = mixture_pass.pass_rounding(weights, groups, kernels)
        if narrow is not None:
            rounding = jnp.maximum(
                rounding,
                jnp.minimum(rounding * epsilon(narrow) / epsilon(rounding), MOST_NARROW_ERROR),
            )
        return Outcome(
            Expectation(statistics, log_likelihood, rounding),
            normaliser._replace(**{"total" if updated else "rest": changed}),
            sum((count * index.shape[1] for index, count in gathers), jnp.int32(0)),
            drifted,
        )

    return mixture_pass.with_kernels(weights, groups, rows, run)


def _scatter(batched: Array, index: Int[Array, "batches width"], size: int) -> Array:
    return put(jnp.zeros((size, *batched.shape[2:]), batched.dtype), index, batched)


def _redo_drifted(model: Mixture, active: Mask, outcome: Outcome, rows: Rows) -> Outcome:
    """Score the drifted rows under every component, and anchor them afresh."""
    drifted = _has_drifted(outcome.normaliser.total, rows.dense_weights())
    (index,) = jnp.nonzero(drifted, size=redo_capacity(rows), fill_value=len(rows))
    groups, idle_weight = model.groups, jnp.sum(jnp.where(active, 0, model.weights))
    kernels = mixture_pass.careful_kernels(model.weights, groups)

    def body(tile: Tile) -> TileOutput:
        features = mixture_pass.all_features(kernels, tile.values)
        shares, anchor = mixture_pass.normalise(mixture_pass.scores_from(kernels, features))
        rest = safe_divide(jnp.sum(jnp.where(active[:, None], 0, shares), axis=0), idle_weight)
        sums = mixture_pass.tile_sums(kernels, groups, features, shares * tile.weights[None])
        log_likelihood: Scalar = jnp.sum(weighted(tile.weights, anchor))
        return TileOutput((sums, log_likelihood), Normaliser(anchor, jnp.ones_like(anchor), rest))

    width = mixture_pass.pass_width(kernels, [group.n_components for group in groups])
    (sums, log_likelihood), redone, _ = scan_tiles(
        body, rows.subset(index, index < len(rows)), width
    )
    sofar = outcome.expectation
    return outcome._replace(
        expectation=sofar._replace(
            statistics=merge(sofar.statistics, mixture_pass.collect(kernels, sums)),
            log_likelihood=sofar.log_likelihood + log_likelihood,
        ),
        normaliser=put(outcome.normaliser, index, redone),
    )
