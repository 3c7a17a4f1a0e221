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
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import MOST_NARROW_ERROR, Kernel
from blockem_jax.families.stacks import all_features, normalise, split
from blockem_jax.models.base import Expectation, Scalar
from blockem_jax.models.mixture import passes
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.update import active_batches
from blockem_jax.numerics.control import put, replace, when, zeros_from
from blockem_jax.numerics.elementary import epsilon, safe_divide, weighted
from blockem_jax.numerics.merging import merge
from blockem_jax.solvers.base import Count

PerRow = Float[Array, " rows"]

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
    columns: Scalar  # components scored, padding included
    drifted_rows: Count


def redo_capacity(rows: Rows) -> int:
    if not rows.source.is_local:  # gathering the rows would move them between devices
        return 0
    return min(len(rows), max(_FEWEST_REDO_ROWS, int(len(rows) * _REDO_SHARE)))


def idle_weight(model: Mixture, active: Mask) -> Scalar:
    return jnp.sum(jnp.where(active, 0, model.weights))


def update(
    model: Mixture, active: Mask, normaliser: Normaliser, rows: Rows, narrow: Array | None
) -> Outcome:
    """The E-step after the active components have changed. It fails if too many rows drifted."""
    outcome = scan(model, active, normaliser, rows, narrow, updated=True)
    if not redo_capacity(rows):
        return outcome
    fits = (outcome.drifted_rows > 0) & (outcome.drifted_rows <= redo_capacity(rows))
    return when(fits, lambda: _redo_drifted(model, active, outcome, rows), outcome)


def _has_drifted(total: Array, weights: Array) -> Array:
    return ~((total >= 1 / _MOST_DRIFT) & (total <= _MOST_DRIFT)) & (weights > 0)


class _Batches(NamedTuple):
    """One stack's active components, gathered into batches of equal width."""

    kernel: Kernel
    numbers: Int[Array, "batches width"]  # among all the mixture's components
    real: Bool[Array, "batches width"]  # False for padding
    n_used: Count
    narrow: Array | None  # of the type in which to score, if not that of the fit

    def masses(self, features: PyTree, anchor: Array, labels: Array | None) -> tuple[Array, Array]:
        """Each component's likelihood over the anchor, and their sum."""

        def next_batch(number: Array, sofar: tuple[Array, Array]) -> tuple[Array, Array]:
            kernel = self.kernel.part(number)
            scores = (
                kernel.scores(features)
                if self.narrow is None
                else kernel.narrow_scores(features, self.narrow.dtype)
            )
            scores = passes.given_labels(scores, self.numbers[number], labels)
            masses = jnp.where(self.real[number][:, None], jnp.exp(scores - anchor[None]), 0)
            written = jax.lax.dynamic_update_index_in_dim(sofar[0], masses, number, 0)
            return written, sofar[1] + jnp.sum(masses, axis=0)

        room = jax.lax.empty((*self.real.shape, len(anchor)), anchor.dtype)
        return jax.lax.fori_loop(0, self.n_used, next_batch, (room, jnp.zeros_like(anchor)))

    def sums(self, features: PyTree, masses: Array, scale: Array) -> PyTree:
        def of_batch(number: Array) -> PyTree:
            shares = weighted(scale[None], masses[number])
            return self.kernel.part(number).sums(features, shares)

        blank = zeros_from(jax.eval_shape(of_batch, self.n_used), len(self.real))
        return jax.lax.fori_loop(0, self.n_used, lambda n, sums: put(sums, n, of_batch(n)), blank)


def scan(
    model: Mixture,
    active: Mask,
    normaliser: Normaliser,
    rows: Rows,
    narrow: Array | None,
    updated: bool,
) -> Outcome:
    """One pass over the active components: it renews the totals if `updated`, else the split."""
    groups, idle = model.groups, idle_weight(model, active)
    gathers = [active_batches(own) for own in split(active, groups)]
    numbers = split(jnp.arange(len(active), dtype=jnp.int32), groups)
    scored = replace(model, weights=jnp.where(active, model.weights, 0))

    def run(kernels: list[Kernel]) -> Outcome:
        stacks = [
            _Batches(
                kernel.part(jnp.minimum(index, group.n_components - 1)),
                own[jnp.minimum(index, group.n_components - 1)],
                index < group.n_components,
                count,
                narrow,
            )
            for kernel, group, own, (index, count) in zip(
                kernels, groups, numbers, gathers, strict=True
            )
        ]

        def body(tile: Tile) -> TileOutput:
            anchor, total, rest = tile.beside
            features = all_features(kernels, tile.values)
            pairs = list(zip(stacks, features, strict=True))
            masses, parts = zip(
                *(stack.masses(own, anchor, tile.labels) for stack, own in pairs), strict=True
            )
            mass = sum(parts)
            total = idle * rest + mass if updated else jnp.maximum(total, mass)
            changed = total if updated else safe_divide(total - mass, idle)
            drifted = _has_drifted(total, tile.weights) & updated
            counted = jnp.where(drifted, 0, tile.weights)
            scale = jnp.where(counted > 0, counted / total, 0)
            sums = [s.sums(f, m, scale) for (s, f), m in zip(pairs, masses, strict=True)]
            log_likelihood = jnp.sum(weighted(counted, anchor + jnp.log(total)))
            return TileOutput((sums, log_likelihood, jnp.sum(drifted, dtype=jnp.int32)), changed)

        width = passes.pass_width(kernels, [2 * index.shape[1] for index, _ in gathers])
        (sums, log_likelihood, drifted), changed = scan_tiles(body, rows, width, normaliser)
        in_order = [
            jax.tree.map(lambda leaf, at=index, n=group.n_components: _scatter(leaf, at, n), own)
            for own, group, (index, _) in zip(sums, groups, gathers, strict=True)
        ]
        statistics = passes.collect(kernels, in_order)
        rounding = passes.pass_rounding(scored, kernels, rows)
        if narrow is not None:
            rounding = jnp.maximum(
                rounding,
                jnp.minimum(rounding * epsilon(narrow) / epsilon(rounding), MOST_NARROW_ERROR),
            )
        return Outcome(
            Expectation(statistics, log_likelihood, rounding),
            normaliser._replace(total=changed) if updated else normaliser._replace(rest=changed),
            jnp.asarray(sum(count * index.shape[1] for index, count in gathers), rows.dtype),
            drifted,
        )

    return passes.with_kernels(scored, rows, run)


def _scatter(batched: Array, index: Int[Array, "batches width"], size: int) -> Array:
    return put(jnp.zeros((size, *batched.shape[2:]), batched.dtype), index, batched)


def _redo_drifted(model: Mixture, active: Mask, outcome: Outcome, rows: Rows) -> Outcome:
    """Score the drifted rows under every component, and anchor them afresh."""
    drifted = _has_drifted(outcome.normaliser.total, rows.dense_weights())
    (index,) = jnp.nonzero(drifted, size=redo_capacity(rows), fill_value=len(rows))
    groups, idle = model.groups, idle_weight(model, active)
    kernels = passes.careful_kernels(model)

    def body(tile: Tile) -> TileOutput:
        features = all_features(kernels, tile.values)
        shares, anchor = normalise(passes.scores_from(kernels, features, tile.labels))
        rest = safe_divide(jnp.sum(jnp.where(active[:, None], 0, shares), axis=0), idle)
        sums = passes.tile_sums(kernels, groups, features, shares * tile.weights[None])
        log_likelihood: Scalar = jnp.sum(weighted(tile.weights, anchor))
        return TileOutput((sums, log_likelihood), Normaliser(anchor, jnp.ones_like(anchor), rest))

    width = passes.pass_width(kernels, [group.n_components for group in groups])
    (sums, log_likelihood), redone = scan_tiles(body, rows.subset(index, index < len(rows)), width)
    sofar = outcome.expectation
    return outcome._replace(
        expectation=sofar._replace(
            statistics=merge(sofar.statistics, passes.collect(kernels, sums)),
            log_likelihood=sofar.log_likelihood + log_likelihood,
        ),
        normaliser=put(outcome.normaliser, index, redone),
    )
