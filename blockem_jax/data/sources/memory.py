"""Rows on one device, and the ways to cut them into blocks."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.sources.base import Batch, Blocks, Source, TileOutput, Visit
from blockem_jax.numerics.control import is_traced
from blockem_jax.numerics.merging import merge_range

T = TypeVar("T")


class InMemory(Source):
    is_local: ClassVar[bool] = True

    def fold(self, visit: Visit, beside: PyTree) -> TileOutput:
        return visit(self.held, beside)

    def blocks(self, n_blocks: int, shuffle: bool, whole: bool, key: PRNGKeyArray) -> Blocks:
        if shuffle:
            return DealtBlocks.of(self.n_rows, n_blocks, key)
        return ListedBlocks.consecutive(self.n_rows, n_blocks)


def subset(source: Source, index: Int[Array, " few"], present: Bool[Array, " few"]) -> InMemory:
    """The rows at `index`, with weight 0 where `present` is false."""
    picked = jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0, mode="clip"), source.batch)
    return InMemory(only(present, picked, source.dtype), source.dtype)


def only(present: Bool[Array, " rows"], batch: Batch, dtype: np.dtype) -> Batch:
    weights = present.astype(dtype)
    return batch._replace(weights=weights if batch.weights is None else weights * batch.weights)


class DealtBlocks(Blocks):
    """Blocks dealt like cards: each run of B rows gives one to every block, from a random first.

    Every block then spans the whole file, whether that is sorted or periodic, and the shuffle
    needs only one number for each run.
    """

    firsts: Int[Array, " runs"]
    n_blocks: int = eqx.field(static=True)

    @classmethod
    def of(cls, n_rows: int, n_blocks: int, key: PRNGKeyArray) -> "DealtBlocks":
        runs = -(-n_rows // n_blocks)
        return cls(jax.random.randint(key, (runs,), 0, n_blocks, jnp.int32), n_blocks)

    def block(self, source: Source, number: Int[Array, ""]) -> Source:
        within = self.firsts + number
        within = jnp.where(within < self.n_blocks, within, within - self.n_blocks)
        index = self.n_blocks * jnp.arange(len(self.firsts), dtype=jnp.int32) + within
        return subset(source, index, index < source.n_rows)


class ListedBlocks(Blocks):
    """Blocks that are runs of `order`, or of the rows themselves if there is none."""

    order: Int[Array, " rows"] | None
    edges: Int[Array, " blocks+1"]
    longest: int = eqx.field(static=True)
    are_whole: bool = eqx.field(static=True, default=False)  # if so, none may be cut in pieces

    @classmethod
    def consecutive(cls, n_rows: int, n_blocks: int) -> "ListedBlocks":
        edges = np.arange(n_blocks + 1) * n_rows // n_blocks
        return cls(None, jnp.asarray(edges, jnp.int32), -(-n_rows // n_blocks))

    @classmethod
    def labelled(cls, labels: Numbers) -> "ListedBlocks":
        if is_traced(labels):
            raise TypeError("blocks fixes shapes, so it cannot be traced. Make the solver outside.")
        labels = np.asarray(labels)
        if labels.ndim != 1 or len(labels) == 0:
            raise ValueError(
                f"blocks must hold one label for each row, but has shape {labels.shape}."
            )
        _, sizes = np.unique(labels, return_counts=True)
        order, edges = np.argsort(labels, kind="stable"), np.r_[0, np.cumsum(sizes)]
        return cls(jnp.asarray(order, jnp.int32), jnp.asarray(edges, jnp.int32), int(sizes.max()))

    def checked(self, n_rows: int) -> "ListedBlocks":
        if self.order is not None and len(self.order) != n_rows:
            raise ValueError(
                f"blocks has {len(self.order)} labels, but the data has {n_rows} rows. "
                "Give one label for each row."
            )
        return self

    def _run(self, source: Source, first: Array, length: int, end: Array) -> Source:
        place = first + jnp.arange(length, dtype=jnp.int32)
        index = place if self.order is None else jnp.take(self.order, place, mode="clip")
        return subset(source, index, place < end)

    def block(self, source: Source, number: Int[Array, ""]) -> Source:
        return self._run(source, self.edges[number], self.longest, self.edges[number + 1])

    def fold(self, body: Callable[[Source], T], source: Source, number: Int[Array, ""]) -> T:
        usual = -(-source.n_rows // (len(self.edges) - 1))
        if self.are_whole or self.longest <= 2 * usual:
            return super().fold(body, source, number)
        # Padding every block to the longest would multiply the work, so go piece by piece.
        first, end = self.edges[number], self.edges[number + 1]

        def piece(count: Array) -> T:
            return body(self._run(source, first + count * usual, usual, end))

        return merge_range(piece, jnp.int32(0), (end - first + usual - 1) // usual)
