"""Steps laid out in strips, a slab of bounded size at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.sequences import OBSERVED, STEP
from blockem_jax.data.sources.base import Batch
from blockem_jax.models.markov.messages import Marks
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import choose, take, zeros_from
from blockem_jax.numerics.merging import merge

T = TypeVar("T")

# A pass holds four arrays of a slab's steps by the states. On a CPU they should stay in cache.
_MOST_SLAB_NUMBERS, _FEWEST_SLAB_STEPS = 2**20, 2**16
_ACCELERATOR_FACTOR = 64


class Slab(NamedTuple):
    """Every array has the leading axes (length, strips)."""

    values: PyTree
    weights: Float[Array, "length strips"]
    labels: Any
    firsts: Marks  # of their sequences. A step of weight 0 is a sequence of its own.
    lasts: Marks


class Strips(NamedTuple):
    n_slabs: int
    n_strips: int
    n_tiles: int
    tile_length: int

    @classmethod
    def of(cls, n_steps: int, n_states: int, step_bytes: int) -> "Strips":
        """For emissions whose kernel holds `step_bytes` for each step."""
        most = max(_FEWEST_SLAB_STEPS, _MOST_SLAB_NUMBERS // n_states)
        n_slabs = -(-n_steps // (most * (1 if hardware.on_cpu() else _ACCELERATOR_FACTOR)))
        n_steps = -(-n_steps // n_slabs)
        n_strips = hardware.chain_strips(n_steps, n_states)
        length = -(-n_steps // n_strips)
        n_tiles = -(-length // max(1, hardware.tile_rows(step_bytes) // n_strips))
        return cls(n_slabs, n_strips, n_tiles, -(-length // n_tiles))

    @property
    def length(self) -> int:
        return self.n_tiles * self.tile_length

    def slab(self, batch: Batch, count: Any, number: Array, stand_in: PyTree, dtype: Any) -> Slab:
        """Of the first `count` steps of `batch`."""
        shape = (self.length, self.n_strips)
        along, strip = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(2))
        index = (number * self.n_strips + strip) * self.length + along

        def at(tree: T, index: Array) -> T:
            return jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0, mode="clip"), tree)

        values, given, labels = at(batch, index)
        weights = ((index < count) & (values[STEP] >= 0)).astype(dtype)
        observed = values[OBSERVED]
        if given is not None:
            weights *= given
            observed = choose(given > 0, observed, take(take(stand_in[OBSERVED], None), None))
        lasts = (at(batch.values[STEP], index + 1) <= 0) | (index + 1 >= count)
        return Slab(
            observed, weights, labels, (values[STEP] == 0) | (weights == 0), lasts | (weights == 0)
        )

    def _tiled(self, tree: T) -> T:
        return jax.tree.map(lambda a: a.reshape(self.n_tiles, self.tile_length, *a.shape[1:]), tree)

    def scan(self, body: Callable[[Any], tuple[T, PyTree]], by_step: PyTree) -> tuple[T, PyTree]:
        """`body` of each tile gives a part of a total, and arrays with the same leading axis."""
        tiles, body = self._tiled(by_step), jax.checkpoint(body, prevent_cse=False)

        def next_tile(total: T, tile: PyTree) -> tuple[T, PyTree]:
            part, own = body(tile)
            return merge(total, part), own

        blank = zeros_from(jax.eval_shape(lambda own: body(take(own, 0))[0], tiles))
        total, own = jax.lax.scan(next_tile, blank, tiles)
        return total, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), own)

    def in_order(self, by_slab: PyTree, n_steps: int) -> PyTree:
        """From the axes (slabs, length, ..., strips), one row for each step."""
        return jax.tree.map(
            lambda a: jnp.moveaxis(a, -1, 1).reshape(-1, *a.shape[2:-1])[:n_steps], by_slab
        )
