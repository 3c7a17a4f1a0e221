"""The fused pass of a mixture: scores, normaliser, responsibilities and statistics, by tile."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families import protocols
from blockem_jax.families.base import Family
from blockem_jax.families.doubled import doubled_kernels
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.families.stacks import all_features, fast_kernels, normalise, split
from blockem_jax.models.base import Expectation, count_parameters
from blockem_jax.models.mixture.parameters import MixtureParameters
from blockem_jax.numerics import buckets, hardware
from blockem_jax.numerics.control import lane_max, take
from blockem_jax.numerics.elementary import epsilon, safe_log, weighted
from blockem_jax.programs.staging import (
    Branch,
    is_left_out,
    is_staging,
)

T = TypeVar("T")

# So few rows are quick on any kernel, and compiling only one saves more than the other could.
_MOST_CAREFUL_ROWS = buckets.edge(1024)
_MOST_ROUGH_ERROR = 2.0  # in nats
_LEAST_DOUBLED_WORK = 2**24


class MixtureStatistics(NamedTuple):
    counts: PerComponent  # each component's total responsibility
    groups: tuple[PyTree, ...]  # one entry for each stack of components


def careful_kernels(model: MixtureParameters) -> list[Kernel]:
    logs = split(safe_log(model.weights), model.groups)
    return list(map(protocols.kernel, model.groups, logs))


class Effort(enum.Enum):
    """What a pass asks of its kernels."""

    USUAL = enum.auto()
    BRIEF = enum.auto()  # it gains less from a second kernel than that takes to compile
    ROUGH = enum.auto()  # it needs only to tell which components matter to a row


def with_kernels(
    model: MixtureParameters,
    rows: Rows,
    run: Callable[[list[Kernel]], T],
    effort: Effort = Effort.USUAL,
) -> T:
    """`run` on the fastest kernels that are accurate for the components of positive weight."""
    groups, weights, fast = model.groups, split(model.weights, model.groups), []
    logs = list(map(safe_log, weights))
    is_brief = effort == Effort.BRIEF or rows.total_rows <= _MOST_CAREFUL_ROWS
    if not is_brief or any(group.traits.careful_is_slow for group in groups):
        fast = fast_kernels(logs, groups, rows.survey)

    def carefully() -> T:
        return run(careful_kernels(model))

    def doubt(kernels: list[Kernel]) -> Array:
        doubts = [
            jnp.any(k.doubtful() & (own > 0) & (effort != Effort.ROUGH or _is_far_off(k)))
            for k, own in zip(kernels, weights, strict=True)
        ]
        return lane_max(jnp.any(jnp.stack(doubts)))

    def in_float64() -> T:
        with jax.enable_x64(True):
            wide = doubled_kernels(logs, groups, rows.survey)
            return _unless(doubt(wide), Branch.CENTRED, carefully, partial(run, wide))

    if not fast:
        return carefully()
    if _suits_float64(model, rows):
        return _unless(doubt(fast), Branch.DOUBLED, in_float64, partial(run, fast))
    return _unless(doubt(fast), Branch.CENTRED, carefully, partial(run, fast))


def _unless(doubted: Array, branch: Branch, slowly: Callable[[], T], quickly: Callable[[], T]) -> T:
    return quickly() if is_left_out(branch, doubted) else jax.lax.cond(doubted, slowly, quickly)


def _is_far_off(kernel: Kernel) -> Array:
    return jnp.logical_not(kernel.rounding() < _MOST_ROUGH_ERROR)


def _suits_float64(model: MixtureParameters, rows: Rows) -> bool:
    """A staged program is never transformed, which would narrow its types again."""
    return (
        is_staging()
        and hardware.on_cpu()
        and rows.dtype == jnp.float32
        and rows.total_rows * count_parameters(model) > _LEAST_DOUBLED_WORK
        and all(group.traits.doubles for group in model.groups)
    )


def pass_width(kernels: Sequence[Kernel], sizes: Sequence[int]) -> int:
    """Numbers held for each row by a pass over that many components of each kernel."""
    return sum(
        kernel.width[0] + size * kernel.width[1]
        for kernel, size in zip(kernels, sizes, strict=True)
    )


def scores_from(
    kernels: Sequence[Kernel], features: Sequence[PyTree], labels: Array | None = None
) -> Scores:
    scores = jnp.concatenate([k.scores(own) for k, own in zip(kernels, features, strict=True)])
    return given_labels(scores, jnp.arange(len(scores), dtype=jnp.int32), labels)


def given_labels(scores: Scores, numbers: Array, labels: Array | None) -> Scores:
    """The scores of the components `numbers`, less those that a row's known label rules out."""
    if labels is None:
        return scores
    return jnp.where((labels < 0)[None] | (labels[None] == numbers[:, None]), scores, -jnp.inf)


def all_scores(kernels: Sequence[Kernel], values: PyTree, labels: Array | None = None) -> Scores:
    return scores_from(kernels, all_features(kernels, values), labels)


def collect(kernels: Sequence[Kernel], sums: Sequence[PyTree]) -> MixtureStatistics:
    counts, groups = zip(
        *(kernel.statistics(own) for kernel, own in zip(kernels, sums, strict=True)), strict=True
    )
    return MixtureStatistics(jnp.concatenate(counts), groups)


def pass_rounding(
    model: MixtureParameters, kernels: Sequence[Kernel], rows: Rows
) -> Float[Array, ""]:
    total = jnp.asarray(epsilon(model.weights), model.weights.dtype)
    parts = zip(split(model.weights, model.groups), model.groups, kernels, rows.survey, strict=True)
    for own, group, kernel, survey in parts:
        error = jnp.asarray(kernel.rounding() + protocols.score_rounding(group, survey), own.dtype)
        total += jnp.sum(weighted(own, error))
    return jax.lax.stop_gradient(total)


def tile_sums(
    kernels: Sequence[Kernel], groups: Sequence[Family], features: Sequence[PyTree], shares: Scores
) -> list[PyTree]:
    parts = zip(kernels, features, split(shares, groups), strict=True)
    return [kernel.sums(own_features, own_shares) for kernel, own_features, own_shares in parts]


def sum_shapes(kernels: Sequence[Kernel], groups: Sequence[Family], rows: Rows) -> list[PyTree]:
    def of_one_row() -> list[PyTree]:
        shares = jnp.ones((sum(group.n_components for group in groups), 1), rows.dtype)
        return tile_sums(kernels, groups, all_features(kernels, take(rows.stand_in, None)), shares)

    return jax.eval_shape(of_one_row)


def map_scores(
    model: MixtureParameters, rows: Rows, reduce: Callable[[Scores], Array], relative: bool = False
) -> Array:
    """`reduce` of each row's scores. If `relative`, only their differences need be right."""

    def run(kernels: list[Kernel]) -> Array:
        def body(tile: Tile) -> TileOutput:
            values = tile.values
            if relative and len(model.groups) == 1:
                values = protocols.informative(model.groups[0], values)
            return TileOutput(per_row=reduce(all_scores(kernels, values, tile.labels)))

        width = pass_width(kernels, [group.n_components for group in model.groups])
        return scan_tiles(body, rows, width).per_row

    return with_kernels(model, rows, run)


def full_pass(
    model: MixtureParameters,
    rows: Rows,
    keep_normaliser: bool = False,
    given: Float[Array, "rows components"] | None = None,
    effort: Effort = Effort.USUAL,
) -> tuple[Expectation, Float[Array, " rows"] | None]:
    """One pass over the rows, and each row's log normaliser if asked for.

    Responsibilities that are `given` replace the model's own.
    """
    groups = model.groups

    def run(kernels: list[Kernel]) -> tuple[Expectation, Array | None]:
        def body(tile: Tile) -> TileOutput:
            features = all_features(kernels, tile.values)
            shares, normaliser = normalise(
                scores_from(kernels, features, tile.labels), tile.weights
            )
            if given is not None:
                shares = tile.beside.T * tile.weights[None]
            sums = tile_sums(kernels, groups, features, shares)
            total = jnp.sum(weighted(tile.weights, normaliser))
            return TileOutput((sums, total), normaliser if keep_normaliser else None)

        width = pass_width(kernels, [group.n_components for group in groups])
        (sums, total), normaliser = scan_tiles(body, rows, width, given)
        rounding = pass_rounding(model, kernels, rows)
        return Expectation(collect(kernels, sums), total, rounding), normaliser

    return with_kernels(model, rows, run, effort)
