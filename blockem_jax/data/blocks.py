"""Cutting rows into blocks."""

import abc
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from blockem_jax.data.feeds import Cut
from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import merge_range
from blockem_jax.numerics.control import is_traced, replace

T = TypeVar("T")


class Blocks(eqx.Module):
    @abc.abstractmethod
    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        """One block, padded with rows of weight 0 to the length of the longest."""

    def fold(self, body: Callable[[Rows], T], rows: Rows, number: Int[Array, ""]) -> T:
        """`body` merged over pieces that make up one block."""
        return body(self.block(rows, number))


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

    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        within = self.firsts + number
        within = jnp.where(within < self.n_blocks, within, within - self.n_blocks)
        index = self.n_blocks * jnp.arange(len(self.firsts), dtype=jnp.int32) + within
        return rows.subset(index, index < len(rows))


class ListedBlocks(Blocks):
    """Blocks that are runs of `order`, or of the rows themselves if there is none."""

    order: Int[Array, " rows"] | None
    edges: Int[Array, " blocks+1"]
    longest: int = eqx.field(static=True)

    @classmethod
    def consecutive(cls, n_rows: int, n_blocks: int) -> "ListedBlocks":
        edges = np.arange(n_blocks + 1) * n_rows // n_blocks
        return cls(None, jnp.asarray(edges, jnp.int32), -(-n_rows // n_blocks))

    @classmethod
    def labelled(cls, labels: Any) -> "ListedBlocks":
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

    def _run(self, rows: Rows, first: Array, length: int, end: Array) -> Rows:
        place = first + jnp.arange(length, dtype=jnp.int32)
        index = place if self.order is None else jnp.take(self.order, place, mode="clip")
        return rows.subset(index, place < end)

    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        return self._run(rows, self.edges[number], self.longest, self.edges[number + 1])

    def fold(self, body: Callable[[Rows], T], rows: Rows, number: Int[Array, ""]) -> T:
        usual = -(-len(rows) // (len(self.edges) - 1))
        if self.longest <= 2 * usual:
            return super().fold(body, rows, number)
        # Padding every block to the longest would multiply the work, so go piece by piece.
        first, end = self.edges[number], self.edges[number + 1]

        def piece(count: Array) -> T:
            return body(self._run(rows, first + count * usual, usual, end))

        return merge_range(piece, jnp.int32(0), (end - first + usual - 1) // usual)


class ShardedBlocks(Blocks):
    """Each device cuts its own rows, so that every block has a part on all of them."""

    local: Blocks

    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        def cut(own: Rows, _: None) -> tuple[Any, Any, Any]:
            block = self.local.block(own, number)
            return block.values, block.weights, block.labels

        values, weights, labels = rows.on_each_shard(cut)
        return replace(rows, values=values, weights=weights, labels=labels)


class FedBlocks(Blocks):
    """Runs of a stream's pieces. They must be visited in order."""

    cut: Cut = eqx.field(static=True)
    n_blocks: int = eqx.field(static=True)

    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        assert self.cut.n_pieces == self.n_blocks
        return rows.feed.piece(rows, self.cut, number)

    def fold(self, body: Callable[[Rows], T], rows: Rows, number: Int[Array, ""]) -> T:
        each = self.cut.n_pieces // self.n_blocks
        return merge_range(lambda n: body(rows.feed.piece(rows, self.cut, n)), number * each, each)
