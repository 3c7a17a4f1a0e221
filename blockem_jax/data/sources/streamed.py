"""Rows that stay in a stream.

The fold over them is a compiled loop whose body asks the host for the next piece. So every solver
and M-step reads a stream through the same code as rows in memory.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from blockem_jax.data.feeds import Cut
from blockem_jax.data.sources.base import Batch, Blocks, Source, TileOutput, Visit
from blockem_jax.data.sources.memory import InMemory, only
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.merging import merge_range
from blockem_jax.programs.hosting import Line

T = TypeVar("T")


class Streamed(Source):
    line: Line  # to a `Feed`
    epoch_rows: int = eqx.field(static=True)
    piece_rows: int = eqx.field(static=True)
    unit: int = eqx.field(static=True)  # the rows that must stay together
    endless: bool = eqx.field(static=True)
    seekable: bool = eqx.field(static=True)
    trendless: bool = eqx.field(static=True)  # as far as the sample shows
    keys: tuple[str, ...] = eqx.field(static=True, default=())  # of this part of the values

    is_resident: ClassVar[bool] = False

    @property
    def batch(self) -> Batch:
        raise TypeError("A stream's rows are never all in memory. Read them with bem.fold.")

    @property
    def n_rows(self) -> int:
        return self.epoch_rows

    @property
    def most_blocks(self) -> int:
        return self.n_rows // self.unit

    @property
    def is_endless(self) -> bool:
        return self.endless

    @property
    def can_shuffle(self) -> bool:
        return self.seekable

    @property
    def is_mixed(self) -> bool:
        return self.seekable or self.trendless

    def part(self, name: str) -> Self:
        return replace(super().part(name), keys=(*self.keys, name))

    def fold(self, visit: Visit, beside: PyTree) -> TileOutput:
        everything = self._cut(1, shuffle=False, whole=False)
        return TileOutput(
            everything.fold(lambda piece: visit(piece.held, beside).total, self, jnp.int32(0))
        )

    def blocks(self, n_blocks: int, shuffle: bool, whole: bool, key: PRNGKeyArray) -> Blocks:
        return self._cut(n_blocks, shuffle, whole)

    def _cut(self, n_blocks: int, shuffle: bool, whole: bool) -> "FedBlocks":
        each = 1 if whole else -(-self.n_rows // (n_blocks * self.piece_rows))
        each = max(1, min(each, self.most_blocks // n_blocks))
        cut = Cut(self.n_rows, n_blocks * each, shuffle and self.seekable, self.unit)
        return FedBlocks(cut, n_blocks)

    def piece(self, cut: Cut, number: Int[Array, ""]) -> InMemory:
        """Piece `number` of an epoch. Pieces must be asked for in order, but may be repeated."""
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((cut.capacity, *leaf.shape[1:]), leaf.dtype),
            self.held,
        )
        batch, size = self.line.ask(
            (cut, self.keys), number, (shapes, jax.ShapeDtypeStruct((), jnp.int32))
        )
        real = jnp.arange(cut.capacity, dtype=jnp.int32) < size
        return InMemory(only(real, batch, self.dtype), self.dtype)


class FedBlocks(Blocks):
    """Runs of a stream's pieces. They must be visited in order."""

    cut: Cut = eqx.field(static=True)
    n_blocks: int = eqx.field(static=True)

    def block(self, source: Any, number: Int[Array, ""]) -> Source:
        assert self.cut.n_pieces == self.n_blocks
        return source.piece(self.cut, number)

    def fold(self, body: Callable[[Source], T], source: Any, number: Int[Array, ""]) -> T:
        each = self.cut.n_pieces // self.n_blocks
        return merge_range(lambda n: body(source.piece(self.cut, n)), number * each, each)
