"""Hashes of rows, worked out wherever the rows are."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from blockem_jax.data.rows import Data
from blockem_jax.data.sources.base import TileOutput, count_rows
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.programs.calls import program


def row_hashes(values: PyTree, seed: int = 0) -> UInt32[Array, " tile"]:
    """Equal rows get equal hashes."""
    words = jnp.concatenate([_words(leaf) for leaf in jax.tree.leaves(values)], axis=1)
    # RandomState is the generator whose numbers NumPy promises never to change.
    salt = np.random.RandomState(seed).randint(2**32, size=(1, words.shape[1]), dtype=np.uint32)
    return _scrambled(jnp.sum(_scrambled(words + salt), axis=1, dtype=jnp.uint32))


def _words(leaf: Array) -> UInt32[Array, "tile words"]:
    if leaf.dtype.itemsize < 4:
        leaf = leaf.astype(jnp.int32)
    if jnp.issubdtype(leaf.dtype, jnp.floating):  # 0 and NaN each have several patterns of bits
        leaf = jnp.where(jnp.isnan(leaf), jnp.nan, jnp.where(leaf == 0, 0, leaf))
    return jax.lax.bitcast_convert_type(leaf, jnp.uint32).reshape(len(leaf), -1)


def _scrambled(words: Array) -> Array:
    """The constants are those of MurmurHash3's last step."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def fingerprint(rows: Data) -> str:
    """64 bits that depend on every row of positive weight, with its weight and label.

    The order counts too, except in a stream, whose epochs may each have their own. An endless
    stream is known by its sample.
    """
    if rows.source.is_endless:
        rows = rows.thinned(count_rows(rows.source.held))
    return "{:08x}{:08x}".format(*np.asarray(_total_hash(rows)))


@program
def _total_hash(rows: Data) -> UInt32[Array, " 2"]:
    def of_tile(tile: Tile) -> TileOutput:
        hashes = jnp.stack([row_hashes(tile, seed) for seed in range(2)])
        counted = jnp.where((tile.weights > 0)[None], hashes, np.uint32(0))
        return TileOutput(jnp.sum(counted, axis=1, dtype=jnp.uint32))

    places = jnp.arange(len(rows), dtype=jnp.int32) if rows.source.is_resident else None
    return scan_tiles(of_tile, rows, 4 * rows.width, places).total
