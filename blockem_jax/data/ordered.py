"""Short tiles of rows that are taken in a chosen order, within each device."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree, Shaped

from blockem_jax.data.rows import Data
from blockem_jax.data.sources.base import Batch, TileOutput, count_rows
from blockem_jax.data.tiles import Tile
from blockem_jax.numerics.control import choose, take, when, zeros_from
from blockem_jax.numerics.merging import SHORTEST_RUN, merge

T = TypeVar("T")
# Each tile's rows, numbered within their device. A number past the last marks an empty place.
Order = Int[Array, "runs tiles rows"]

TILE_ROWS = 256
# One tile is too little work to share among cores.
_TILES_IN_A_BATCH = 8


def ordered_by(keys: Int[Array, " rows"], rows: Data) -> Order:
    """The rows of positive weight, by rising key."""

    def sort(batch: Batch, keys: Array, count: Array | None = None) -> TileOutput:
        n_rows = len(keys)
        numbers = jnp.arange(n_rows, dtype=jnp.int32)
        present = numbers < (n_rows if count is None else count)
        present &= True if batch.weights is None else batch.weights > 0
        keys = jnp.where(present, keys, jnp.iinfo(keys.dtype).max)
        _, order = jax.lax.sort_key_val(keys, jnp.where(present, numbers, n_rows))
        runs = -(-n_rows // (SHORTEST_RUN * TILE_ROWS))
        spare = -n_rows % (runs * _TILES_IN_A_BATCH * TILE_ROWS)
        order = jnp.pad(order, (0, spare), constant_values=n_rows)
        return TileOutput(per_row=order.reshape(runs, -1, TILE_ROWS))

    return rows.source.fold(sort, keys).per_row


def resorted(per_tile: T, keys: Int[Array, "runs tiles"], rows: Data) -> T:
    """Arrays with an entry for each tile, with each device's tiles by rising key."""

    def sort(_batch: Batch, own: tuple[T, Array], _count: object = None) -> TileOutput:
        places = jnp.argsort(own[1].ravel()).reshape(own[1].shape)
        return TileOutput(per_row=take(own[0], jnp.divmod(places, places.shape[1])))

    return rows.source.fold(sort, (per_tile, keys)).per_row


def side_by_side(per_tile: T) -> T:
    """For `scan_ordered`, whose tiles then have a leading axis."""
    return jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf), -1, _TILES_IN_A_BATCH, *leaf.shape[2:]), per_tile
    )


def highest_in_batch(per_tile: Shaped[Array, "runs tiles"]) -> Shaped[Array, "runs tiles"]:
    return jnp.repeat(jnp.max(side_by_side(per_tile), axis=2), _TILES_IN_A_BATCH, axis=1)


def scan_ordered(
    body: Callable[[T, Tile], tuple[T, PyTree]],
    shapes: T,
    rows: Data,
    order: Order,
    beside: PyTree,
    wanted: Array | None = None,
) -> tuple[T, PyTree]:
    """`body(total, tile)` adds to a total of these `shapes`, and gives something for each tile.

    That, and the arrays `beside`, have the first two axes of `order`. If the body gives nothing,
    flags of that shape can say which tiles are `wanted`.
    """

    def visit(batch: Batch, aligned: PyTree, _count: object = None) -> TileOutput:
        def gather(index: Array, beside: PyTree) -> Tile:
            values, weights, labels = jax.tree.map(
                lambda leaf: jnp.take(leaf, index, axis=0, mode="clip"), batch
            )
            present = index < count_rows(batch)
            weights = present.astype(rows.dtype) * (1 if weights is None else weights)
            return Tile(choose(present, values, take(rows.stand_in, None)), weights, labels, beside)

        def next_tile(total: T, own: tuple[Array, PyTree, Array | None]) -> tuple[T, PyTree]:
            index, beside, is_wanted = own

            def added() -> tuple[T, PyTree]:
                return body(total, (gather if index.ndim == 1 else jax.vmap(gather))(index, beside))

            if is_wanted is None:
                return added()
            return when(jnp.any(is_wanted), added, (total, None))

        def next_run(total: T, own: PyTree) -> tuple[T, PyTree]:
            part, per_tile = jax.lax.scan(next_tile, zeros_from(shapes), own)
            return merge(total, part), per_tile

        return TileOutput(*jax.lax.scan(next_run, zeros_from(shapes), aligned))

    return rows.source.fold(visit, (order, beside, wanted))
