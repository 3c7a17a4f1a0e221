"""Dropping the components that the rows would miss least."""

from functools import partial

import jax
import jax.numpy as jnp

from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import Kernel, PerComponent
from blockem_jax.families.stacks import first_largest, normalise
from blockem_jax.fitting.moves.slots import Slots
from blockem_jax.models.mixture.health import are_scarce
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.passes import Effort, all_scores, pass_width, with_kernels
from blockem_jax.numerics.control import lane_max, replace
from blockem_jax.numerics.elementary import weighted


def _costs(model: Mixture, rows: Rows) -> PerComponent:
    """The log-likelihood that each component's rows would lose without it."""

    def losses(kernels: list[Kernel], tile: Tile) -> TileOutput:
        scores = all_scores(kernels, tile.values, tile.labels)
        is_owner = jax.nn.one_hot(first_largest(scores), len(scores), dtype=bool, axis=0)
        shares, whole = normalise(scores)
        # An owner's share may round to 1, so the others are added up instead.
        rest = normalise(jnp.where(is_owner, -jnp.inf, scores))[1]
        loss = jnp.where(is_owner, (whole - rest)[None], -jnp.log1p(-shares))
        return TileOutput(jnp.sum(weighted(tile.weights[None], loss), axis=1))

    def run(kernels: list[Kernel]) -> PerComponent:
        width = 2 * pass_width(kernels, [group.n_components for group in model.groups])
        return scan_tiles(partial(losses, kernels), rows, width).total

    return with_kernels(model, rows, run, Effort.BRIEF)


def with_drops(wide: Mixture, slots: Slots, rows: Rows, wanted: Mask) -> Mixture:
    """`wide` with no more live components in any stack than are `wanted` there."""
    peers = jnp.asarray(slots.stack[:, None] == slots.stack[None], jnp.int32)
    is_scarce = are_scarce(wide, rows)

    def in_excess(weights: PerComponent) -> Mask:
        surplus = (weights > 0).astype(jnp.int32) - wanted.astype(jnp.int32)
        return (weights > 0) & (jnp.sum(peers * surplus[None], axis=1) > 0)

    def dropped(weights: PerComponent) -> PerComponent:
        """One at a time, since each of two like components is cheap only while the other stays."""
        costs = _costs(replace(wide, weights=weights), rows)
        costs += rows.total_weight * jnp.log1p(-weights)
        costs = jnp.where(is_scarce & jnp.isfinite(costs), -jnp.inf, jnp.nan_to_num(costs, nan=0))
        is_open = in_excess(weights)
        cheapest = jnp.argmin(jnp.where(is_open, costs, jnp.inf))
        left = weights.at[cheapest].set(0)
        return jnp.where(jnp.any(is_open), left / jnp.sum(left), weights)

    weights = jax.lax.while_loop(
        lambda own: lane_max(jnp.any(in_excess(own))), dropped, wide.weights
    )
    return replace(wide, weights=weights)
