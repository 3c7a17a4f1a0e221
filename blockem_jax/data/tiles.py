"""The one fold over rows, a tile at a time, so that working memory follows the tile."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import choose, take, zeros_from
from blockem_jax.numerics.merging import merge, merge_stacked

T = TypeVar("T")

# Tiles are totalled in runs, then the runs are totalled: one long float32 sum would stall.
_SHORTEST_RUN = 64
_ROW_MULTIPLE = 16


class Tile(NamedTuple):
    """Consecutive rows. Any of weight 0 hold valid values, so they can be scored harmlessly."""

    values: PyTree
    weights: Float[Array, " tile"]
    labels: Int[Array, " tile"] | None
    beside: PyTree


class TileOutput(NamedTuple):
    total: PyTree = None  # merged over tiles
    per_row: PyTree = None  # joined along the leading axis


class Layout(NamedTuple):
    runs: int
    tiles_per_run: int
    tile_rows: int

    @classmethod
    def of(cls, rows: Rows, width: int) -> "Layout":
        """Even tiles for a pass that holds `width` numbers for each row."""
        tiles = -(-len(rows) // hardware.tile_rows(width * rows.dtype.itemsize))
        runs = -(-tiles // max(_SHORTEST_RUN, math.isqrt(tiles)))
        per_run = -(-tiles // runs)
        size = _ROW_MULTIPLE * -(-len(rows) // (runs * per_run * _ROW_MULTIPLE))
        return cls(runs, per_run, min(size, len(rows)))


def scan_tiles(
    body: Callable[[Tile], TileOutput],
    rows: Rows,
    width: int,
    beside: PyTree = None,
) -> TileOutput:
    """Run `body` on every tile of `rows`, and of the row-aligned arrays `beside`."""
    if rows.feed is not None:
        cut = rows.feed.cut()

        def of_piece(number: Array) -> PyTree:
            return scan_tiles(body, rows.feed.piece(rows, cut, number), width, beside).total

        return TileOutput(merge_range(of_piece, jnp.int32(0), cut.n_pieces))
    if rows.split is not None:

        def of_shard(own: Rows, aligned: PyTree) -> TileOutput:
            output = scan_tiles(body, own, width, aligned)
            return output._replace(total=take(output.total, None))

        totals, per_row = rows.on_each_shard(of_shard, beside)
        return TileOutput(
            None if totals is None else merge_stacked(rows.everywhere(totals)), per_row
        )
    runs, per_run, size = Layout.of(rows, width)

    def visit(first: Array) -> TileOutput:
        # The last tile slides back over rows already seen, so that no padded copy is needed.
        start = jnp.minimum(first, len(rows) - size)
        values, weights, labels, aligned = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size),
            (rows.values, rows.weights, rows.labels, beside),
        )
        unseen = (jnp.arange(size, dtype=jnp.int32) >= first - start).astype(rows.dtype)
        if weights is None:
            return body(Tile(values, unseen, labels, aligned))
        stand_in = jax.tree.map(lambda leaf: leaf[None], rows.summary.stand_in)
        values = choose(weights > 0, values, stand_in)
        return body(Tile(values, weights * unseen, labels, aligned))

    if size == len(rows):
        return visit(jnp.int32(0))
    # Without the checkpoint, `grad` would store every tile's temporaries.
    visit = jax.checkpoint(visit, prevent_cse=False)
    shapes = jax.eval_shape(visit, jnp.int32(0))

    def next_tile(sofar: TileOutput, first: Array) -> tuple[TileOutput, None]:
        output = visit(first)
        start = jnp.minimum(first, len(rows) - size)
        per_row = jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            sofar.per_row,
            output.per_row,
        )
        return TileOutput(merge(sofar.total, output.total), per_row), None

    def next_run(sofar: TileOutput, firsts: Array) -> tuple[TileOutput, None]:
        run, _ = jax.lax.scan(next_tile, sofar._replace(total=zeros_from(shapes.total)), firsts)
        return run._replace(total=merge(sofar.total, run.total)), None

    blank = jax.tree.map(
        lambda leaf: jnp.zeros((len(rows), *leaf.shape[1:]), leaf.dtype), shapes.per_row
    )
    firsts = size * jnp.arange(runs * per_run, dtype=jnp.int32).reshape(runs, per_run)
    return jax.lax.scan(next_run, TileOutput(zeros_from(shapes.total), blank), firsts)[0]


def merge_range(part: Callable[[Array], T], first: Array, count: Any) -> T:
    """Merge `part(n)` for `count` numbers from `first`, in order."""
    part = jax.jit(part)  # one trace then serves both the shapes and the loop
    blank, end = zeros_from(jax.eval_shape(part, first)), first + count

    def next_run(run: Array, total: T) -> T:
        start = first + run * _SHORTEST_RUN
        stop = jnp.minimum(start + _SHORTEST_RUN, end)
        return merge(total, jax.lax.fori_loop(start, stop, lambda n, t: merge(t, part(n)), blank))

    return jax.lax.fori_loop(jnp.int32(0), -((first - end) // _SHORTEST_RUN), next_run, blank)


def fold(body: Callable[[PyTree, Float[Array, " tile"]], T], rows: Rows, width: int = 64) -> T:
    """Merge `body(values, weights)` over all tiles. `width` is its numbers held for each row."""
    return scan_tiles(lambda tile: TileOutput(body(tile.values, tile.weights)), rows, width).total


def map_rows(body: Callable[[PyTree], T], rows: Rows, width: int = 64) -> T:
    """Join `body(values)` over all tiles."""
    return scan_tiles(lambda tile: TileOutput(per_row=body(tile.values)), rows, width).per_row
