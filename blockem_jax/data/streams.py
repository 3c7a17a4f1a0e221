"""Data that is read a piece at a time, on the host."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Union

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.options import as_count
from blockem_jax.data.tables import as_frame, collected
from blockem_jax.numerics.records import Record

# Arrays on disk that are smaller than this are simply loaded.
_LEAST_STREAMED_BYTES = 2**25
_READ_BYTES = 2**22
# To mix a sorted file, it is read in at least this many slabs, unless they would be tiny.
_SLABS = 4096
_LEAST_SLAB_ROWS = 16


class Frame(Protocol):
    """A table of any dataframe library, perhaps a lazy one."""

    @property
    def columns(self) -> object: ...


# What users fit and score. The records are prepared `Rows`, and the modules a spectrum's sites.
DataLike = Union[
    Numbers, Frame, "Stream", Record, eqx.Module, Mapping[Any, "DataLike"], Sequence["DataLike"]
]


class Chunk(NamedTuple):
    """Some rows of a `Stream`: their `data`, with `sample_weight` and `labels` as in `fit`."""

    data: Any
    sample_weight: Any = None
    labels: Any = None


class Stream:
    """Data that arrives in chunks of any size. Each call of `make_iterator` starts an epoch.

        bem.Stream(lambda: parquet_file.iter_batches())

    A chunk is anything that the model takes as data, or a `Chunk`. Every epoch must give the same
    rows. An `endless` stream is read on and on instead, and each round takes `epoch_rows` of it.
    """

    can_shuffle = False

    def __init__(
        self,
        make_iterator: Callable[[], Iterable[Any]],
        *,
        endless: bool = False,
        epoch_rows: int = 2**18,
    ) -> None:
        if not callable(make_iterator):
            raise TypeError(
                "Stream needs a function that starts a new iterator for each epoch, not a "
                f"{type(make_iterator).__name__}. Write Stream(lambda: ...)."
            )
        self.make_iterator, self.endless = make_iterator, bool(endless)
        self.epoch_rows = as_count(epoch_rows, "epoch_rows")

    @staticmethod
    def of(
        data: DataLike, sample_weight: Numbers | None = None, labels: Numbers | None = None
    ) -> "Stream":
        """A stream over `data` that can be sliced, wherever it is and whatever its size.

        `sample_weight` and `labels` are as in `fit`, and are sliced along with it.
        """
        return _Sliced(Chunk(collected(data), sample_weight, labels))

    def chunks(self, shuffled: bool = False) -> Iterator[Chunk]:
        """One epoch: `shuffled` if that is asked for, and the stream allows it."""
        for chunk in self.make_iterator():
            chunk = chunk if isinstance(chunk, Chunk) else Chunk(chunk)
            if not isinstance(chunk.data, list) or chunk.data:  # a filter may leave no sequences
                yield chunk

    def filled_data(self) -> Iterator[Any]:
        """The data of each chunk that has rows."""
        for chunk in self.chunks():
            data = collected(chunk.data)
            if all(np.shape(leaf)[:1] != (0,) for leaf in _arrays(data)):
                yield data

    def peek(self) -> Any:
        """Some data, from which to tell the columns."""
        for data in self.filled_data():
            return data
        raise ValueError("The stream gave no rows. Each call must start a new, full iterator.")


class _Sliced(Stream):
    can_shuffle, endless = True, False

    def __init__(self, whole: Chunk) -> None:
        self.whole, arrays = whole, _arrays(whole)
        lengths = {np.shape(array)[0] for array in arrays if np.ndim(array)}
        if len(lengths) != 1:
            raise ValueError(
                "The data, weights and labels need the same number of rows, but the shapes are "
                f"{[np.shape(array) for array in arrays]}."
            )
        (self.n_rows,) = lengths
        row_bytes = sum(8 * math.prod(np.shape(array)[1:]) for array in arrays)
        self.read_rows = max(1, _READ_BYTES // max(row_bytes, 1))
        # Reading part of a compressed chunk costs as much as reading all of it.
        stored = [np.ravel((getattr(array, "chunks", None) or (1,))[0])[0] for array in arrays]
        self.stored_rows = int(max(stored))

    def chunks(self, shuffled: bool = False) -> Iterator[Chunk]:
        size = self.read_rows
        if shuffled:
            size = min(size, max(_LEAST_SLAB_ROWS, self.n_rows // _SLABS))
        size = self.stored_rows * -(-size // self.stored_rows)
        order = spread_order(-(-self.n_rows // size), shuffled)
        while numbers := list(itertools.islice(order, max(1, self.read_rows // size))):
            slabs = [slice(number * size, (number + 1) * size) for number in numbers]
            yield jax.tree.map(lambda a, s=slabs: _read(a, s), self.whole, is_leaf=_is_list)


def spread_order(count: int, shuffled: bool) -> Iterator[int]:
    """The numbers under `count`. If shuffled, any run of them is spread evenly over the range."""
    stride = round(count * (5**0.5 - 1) / 2) if shuffled else 1
    while math.gcd(stride, count) > 1:
        stride += 1
    return (number * stride % count for number in range(count))


def _is_list(node: object) -> bool:
    return isinstance(node, list)


def _arrays(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_list)


def _read(array: Any, slabs: list[slice]) -> Any:
    if np.ndim(array) == 0:
        return array
    if (frame := as_frame(array)) is not None:
        index = np.concatenate([np.arange(*slab.indices(len(frame))) for slab in slabs])
        return frame[index].to_native()
    parts = [np.asarray(array[slab]) for slab in slabs]
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    mapping = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # Pages once read would stay in the process's memory. Copy-on-write ones hold its edits.
    is_shared = isinstance(mapping, mmap.mmap) and getattr(array, "mode", "c") != "c"
    if is_shared and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return rows


def _is_on_disk(array: Any) -> bool:
    is_stored = hasattr(array, "chunks") and hasattr(array, "dtype") and as_frame(array) is None
    return isinstance(array, np.memmap) or is_stored


def as_stream(
    data: Any, sample_weight: Numbers | None = None, labels: Numbers | None = None
) -> Stream | None:
    """`data` as a stream, if it is one or lies on disk."""
    if isinstance(data, Stream):
        if sample_weight is None and labels is None:
            return data
        raise ValueError("A Stream carries its own weights and labels: yield Chunk(data, weights).")
    stored = [array for array in _arrays(data) if _is_on_disk(array)]
    if sum(math.prod(a.shape) * a.dtype.itemsize for a in stored) < _LEAST_STREAMED_BYTES:
        return None
    return Stream.of(data, sample_weight, labels)
