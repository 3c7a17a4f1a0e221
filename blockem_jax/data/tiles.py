"""The one fold over rows, a tile at a time, so that working memory follows the tile."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.rows import Data
from blockem_jax.data.sources.base import Batch, TileOutput, count_rows
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import choose, zeros_from
from blockem_jax.numerics.merging import SHORTEST_RUN, merge

T = TypeVar("T")

# Products pad a lone tile to their chunks, and that copy soon costs more than a second tile.
_MOST_UNEVEN_ROWS = 2**18


class Tile(NamedTuple):
    """Consecutive rows. Any of weight 0 hold valid values, so they can be scored harmlessly."""

    values: PyTree
    weights: Float[Array, " tile"]
    labels: Int[Array, " tile"] | None
    beside: PyTree


class Layout(NamedTuple):
    runs: int
    tiles_per_run: int
    tile_rows: int

    @classmethod
    def of(cls, n_rows: int, row_bytes: int) -> "Layout":
        """Even tiles for a pass that holds `row_bytes` for each row."""
        tiles = -(-n_rows // hardware.tile_rows(row_bytes))
        multiple = hardware.row_multiple()
        if n_rows > _MOST_UNEVEN_ROWS and n_rows % multiple:
            tiles = max(tiles, 2)
        runs = -(-tiles // max(SHORTEST_RUN, math.isqrt(tiles)))
        per_run = -(-tiles // runs)
        size = multiple * -(-n_rows // (runs * per_run * multiple))
        return cls(runs, per_run, min(size, n_rows))


def scan_tiles(
    body: Callable[[Tile], TileOutput], rows: Data, width: int, beside: PyTree = None
) -> TileOutput:
    """Run `body` on every tile of `rows`, and of the row-aligned arrays `beside`."""
    return rows.source.fold(partial(_scan_batch, body, rows, width), beside)


def _scan_batch(
    body: Callable[[Tile], TileOutput],
    rows: Data,
    width: int,
    batch: Batch,
    beside: PyTree,
    count: Int[Array, ""] | None = None,
) -> TileOutput:
    n_rows = count_rows(batch)
    runs, per_run, size = Layout.of(n_rows, width * rows.dtype.itemsize)

    def visit(first: Array) -> TileOutput:
        # The last tile slides back over rows already seen, so that no padded copy is needed.
        start = jnp.minimum(first, n_rows - size)
        values, weights, labels, aligned = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size),
            (*batch, beside),
        )
        places = start + jnp.arange(size, dtype=jnp.int32)
        unseen = (places >= first) & (True if count is None else places < count)
        unseen = unseen.astype(rows.dtype)
        if weights is None:
            return body(Tile(values, unseen, labels, aligned))
        stand_in = jax.tree.map(lambda leaf: leaf[None], rows.stand_in)
        values = choose(weights > 0, values, stand_in)
        return body(Tile(values, weights * unseen, labels, aligned))

    if size == n_rows:
        return visit(jnp.int32(0))
    # Without the checkpoint, `grad` would store every tile's temporaries.
    visit = jax.checkpoint(visit, prevent_cse=False)
    shapes = jax.eval_shape(visit, jnp.int32(0))

    def next_tile(sofar: TileOutput, first: Array) -> tuple[TileOutput, None]:
        output = visit(first)
        start = jnp.minimum(first, n_rows - size)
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
        lambda leaf: jnp.zeros((n_rows, *leaf.shape[1:]), leaf.dtype), shapes.per_row
    )
    firsts = size * jnp.arange(runs * per_run, dtype=jnp.int32).reshape(runs, per_run)
    return jax.lax.scan(next_run, TileOutput(zeros_from(shapes.total), blank), firsts)[0]


@under_any_mesh
def fold(body: Callable[[PyTree, Float[Array, " tile"]], T], rows: Data, width: int = 64) -> T:
    """The total of `body(values, weights)` over the `rows`, which it is given a tile at a time.

    `width` is about how many numbers `body` holds for each row, which sets the size of a tile.
    """
    return scan_tiles(lambda tile: TileOutput(body(tile.values, tile.weights)), rows, width).total


def map_rows(body: Callable[[PyTree], T], rows: Data, width: int = 64) -> T:
    """Join `body(values)` over all tiles."""
    return scan_tiles(lambda tile: TileOutput(per_row=body(tile.values)), rows, width).per_row
