"""Cutting a stream's ragged chunks into pieces of one shape, ahead of their use."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.rows import count_rows
from blockem_jax.numerics.control import take

T = TypeVar("T")


class Batch(NamedTuple):
    """Rows on the host."""

    values: PyTree
    weights: Any
    labels: Any


def joined(batches: list[Batch], capacity: int | None = None) -> Batch:
    """One batch, padded to `capacity` with copies of its first row."""
    spare = 0 if capacity is None else capacity - sum(map(count_rows, batches))

    def join(*parts: np.ndarray) -> np.ndarray:
        if len(parts) == 1 and not spare:
            return parts[0]
        return np.concatenate([*parts, np.broadcast_to(parts[0][:1], (spare, *parts[0].shape[1:]))])

    return jax.tree.map(join, *batches)


def recut(batches: Iterable[Batch], sizes: Iterable[int]) -> Iterator[list[Batch]]:
    """Lists of batches with `sizes` rows in all. If the rows run out, the last has fewer."""
    source, rest = iter(batches), None
    for size in sizes:
        parts = []
        while size and (rest := rest or next(source, None)):
            parts.append(take(rest, slice(size)))
            taken = count_rows(parts[-1])
            size, rest = size - taken, take(rest, slice(taken, None))
            rest = rest if count_rows(rest) else None
        if parts:
            yield parts
        if size:
            return


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in another thread while the one before it is in use."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    finally:
        pool.shutdown(wait=False)  # the garbage collector may end this from within the pool
