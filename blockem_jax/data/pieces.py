"""Copying a stream's ragged chunks into pieces of one shape."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from blockem_jax.data.arrays import aligned_empty
from blockem_jax.data.sources.base import Batch, count_rows
from blockem_jax.numerics.control import take

T = TypeVar("T")


class Piece(NamedTuple):
    batch: Batch  # padded with copies of its first row
    count: int  # type: ignore[assignment]
    first: int  # the number of that row in the stream


def recut(batches: Iterable[Batch], sizes: Iterable[int], capacity: int) -> Iterator[Piece]:
    """Pieces with `sizes` real rows. If the rows run out, the last has fewer.

    Each batch is copied before the next is asked for, since a source may refill one buffer.
    """
    source, rest, first = iter(batches), None, 0
    for size in sizes:
        room, count = None, 0
        while count < size and (rest := rest or next(source, None)):
            room = room or jax.tree.map(lambda leaf: _room_for(leaf, capacity), rest)
            taken = min(size - count, count_rows(rest))
            _copy(take(rest, slice(taken)), take(room, slice(count, count + taken)))
            rest = take(rest, slice(taken, None)) if taken < count_rows(rest) else None
            count += taken
        if room:
            _copy(take(room, slice(1)), take(room, slice(count, None)))
            yield Piece(room, count, first)
        if count < size:
            return
        first += count


def _room_for(leaf: np.ndarray, capacity: int) -> np.ndarray:
    return aligned_empty((capacity, *leaf.shape[1:]), leaf.dtype)


def _copy(rows: Batch, into: Batch) -> None:
    jax.tree.map(np.copyto, into, rows)


def one_behind(items: Iterable[T]) -> Iterator[T]:
    """The same items, each given once the next is made, so that a device can work meanwhile."""
    waiting: list[T] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting
