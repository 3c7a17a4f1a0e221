"""A stream as one model reads it, and the first epoch, which counts its rows and samples them."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from blockem_jax.data import arrays, rounding, sequences
from blockem_jax.data.feeds import Feed
from blockem_jax.data.origins import Origin
from blockem_jax.data.pieces import Piece, recut
from blockem_jax.data.preparation import checking
from blockem_jax.data.preparation.reading import read
from blockem_jax.data.preparation.schema import Model
from blockem_jax.data.rows import Data
from blockem_jax.data.sampling import Sample, is_trendless, row_bytes
from blockem_jax.data.sources.base import Batch, count_rows
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.data.sources.streamed import Streamed
from blockem_jax.data.streams import Chunk, Stream
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced, is_tracing, replace, take
from blockem_jax.programs.hosting import Line

STREAM_ON_HOST = (
    "A stream needs the host loop. Under a JAX transform pass an array in memory, or give "
    "OnlineEM one chunk at a time."
)
_BINS = 32


def require_host(model: Model) -> None:
    if is_traced(model) or is_tracing():
        raise TypeError(STREAM_ON_HOST)


class Reader:
    def __init__(self, model: Model, stream: Stream, name: str, dtype: Any = None) -> None:
        require_host(model)
        self.model, self.stream, self.name, self.dtype = model, stream, name, dtype
        self.layout: Any = None
        self.unit = 1  # pieces must hold a multiple of this many rows
        # Rows before they were rounded: of the first epoch, or of all if there is no last.
        self.unrounded, self.is_sampling = Sample(), True

    def batches(self, shuffled: bool = False) -> Iterator[Batch]:
        own = self._as_given(shuffled)
        if (first := next(own, None)) is None:
            return
        own = itertools.chain([first], own)
        if not sequences.has_steps(first.values):
            yield from own
            return
        if self.stream.can_shuffle:
            raise ValueError(
                "Slices would cut sequences. Load the data, or give a Stream of whole sequences."
            )
        if self.unit == 1:
            self.unit, own = self._bin_size(first, own), self._as_given(shuffled)
        yield from sequences.in_bins(own, self.dtype, self.unit)

    def _bin_size(self, first: Batch, epoch: Iterator[Batch]) -> int:
        """Small enough to make blocks of, and large enough that padding wastes little."""
        most = hardware.piece_rows(row_bytes(first))
        if self.stream.endless:
            return max(2, self.stream.epoch_rows // _BINS)
        counts, lengths = zip(*((count_rows(b), sequences.longest(b)) for b in epoch), strict=True)
        return max(2 * max(lengths), min(most, sum(counts) // _BINS))

    def _as_given(self, shuffled: bool) -> Iterator[Batch]:
        seen = 0
        for chunk in self.stream.chunks(shuffled):
            try:
                batch = self._read(chunk)
            except (TypeError, ValueError) as error:
                raise type(error)(f"In the chunk that starts at row {seen:,}: {error}") from error
            if count_rows(batch):
                seen += count_rows(batch)
                # An endless iterator is left part-way, while others may refill its buffer.
                yield jax.tree.map(arrays.owned, batch) if self.stream.endless else batch
        self.is_sampling = False

    def _read(self, chunk: Chunk) -> Batch:
        batch, origin, dtype, _ = read(self.model, chunk, self.name, self.dtype)
        if not count_rows(batch):
            return batch
        names = [header.names for header in origin.headers if header and header.names]
        layout = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", batch), names
        if self.layout is None:
            self.layout, self.dtype, self._origin = layout, dtype, replace(origin, unrounded=None)
            self.model = checking.cast(self.model, dtype)
        if layout != self.layout:
            raise ValueError(
                f"Its rows are {layout}, and the first chunk's {self.layout}. All chunks need the "
                "same columns, and all or none need weights and labels."
            )
        if self.is_sampling and rounding.any_can_round(origin.unrounded, dtype):
            self.unrounded.add(Batch(jax.device_get(origin.unrounded)))
        return jax.tree.map(np.asarray, batch)

    @property
    def origin(self) -> Origin:
        unrounded = self.unrounded.batch().values if self.unrounded.kept else None
        return replace(self._origin, unrounded=unrounded)

    def placed(self, piece: Piece) -> InMemory:
        return InMemory(jax.tree.map(arrays.on_device, piece.batch), self.dtype)

    def check(self, piece: Piece) -> None:
        batch = piece.batch
        if batch.weights is None or np.any(batch.weights != 0):  # only the whole needs weight
            source = self.placed(piece)
            if not checking.is_valid(self.model, source):
                checking.refuse_rows(self.model, source, batch.values, self.name, piece.first)

    def first_epoch(self) -> Iterator[Piece]:
        batches = self.batches()
        if (first := next(batches, None)) is None:
            raise ValueError("The stream gave no rows. Each call must start a new, full iterator.")
        size = self.piece_rows = self.unit * max(
            1, hardware.piece_rows(row_bytes(first)) // self.unit
        )
        sizes: Any = itertools.repeat(size)
        if self.stream.endless:
            whole, rest = divmod(self.stream.epoch_rows // self.unit * self.unit, size)
            sizes = [size] * whole + [rest] * (rest > 0)
        for piece in recut(itertools.chain([first], batches), sizes, size):
            # A lone piece needs no padding to share its shape.
            yield piece._replace(
                batch=take(piece.batch, slice(None if piece.first else piece.count))
            )


def count_stream(reader: Reader) -> Data:
    """Check every row, and keep the totals and a sample."""
    sample, stream = Sample(), reader.stream
    n_rows, n_positive, total, lightest = 0, 0, 0.0, np.inf
    for piece in reader.first_epoch():
        reader.check(piece)
        batch = take(piece.batch, slice(piece.count))
        weights = np.ones(1) if batch.weights is None else batch.weights
        repeats, positive = piece.count // len(weights), weights[weights > 0]
        n_rows, n_positive = n_rows + piece.count, n_positive + repeats * len(positive)
        total += repeats * positive.sum(dtype=float)
        lightest = min(lightest, positive.min(initial=np.inf))
        sample.add(batch)
    checking.refuse_total(total, reader.dtype)
    kept = sample.batch()
    source = Streamed(
        jax.device_put(kept),
        reader.dtype,
        line=Line.to(Feed(reader)),
        epoch_rows=n_rows,
        piece_rows=reader.piece_rows,
        unit=reader.unit,
        endless=stream.endless,
        seekable=stream.can_shuffle,
        trendless=stream.can_shuffle or is_trendless(kept),
    )
    totals = np.array([total, lightest, total / n_positive], reader.dtype)
    facts: Any = jax.device_put((*totals, take(kept.values, 0), np.True_))
    return Data(source, *facts, total_rows=n_rows)


def reader_of(rows: Data) -> Reader | None:
    return rows.source.line.service.reader if isinstance(rows.source, Streamed) else None
