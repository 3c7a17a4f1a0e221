"""The first epoch over a stream, which checks and counts its rows and keeps a sample of them."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from blockem_jax.data import arrays
from blockem_jax.data.feeds import Feed, Server, raise_source_error
from blockem_jax.data.labels import read_labels
from blockem_jax.data.pieces import Batch, joined, read_ahead, recut
from blockem_jax.data.rows import Rows, Summary, count_rows
from blockem_jax.data.streams import Chunk, Stream
from blockem_jax.models import checking
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced, is_tracing, replace, take

if TYPE_CHECKING:
    from blockem_jax.models.base import LatentModel

_SAMPLE_ROWS = 32_768
_SAMPLE_BYTES = 2**26
_RUNS = 16
# In standard errors. Runs of a shuffled stream all but never differ by this much.
_SORTED = 6


class Reader:
    """A stream's chunks as a model reads them, in the type of the fit."""

    def __init__(self, model: "LatentModel", stream: Stream) -> None:
        if is_traced(model) or is_tracing():
            raise TypeError(
                "A stream needs the host loop. Under a JAX transform pass an array in memory, or "
                "give OnlineEM one chunk at a time."
            )
        self.model, self.stream = model, stream
        self.dtype: Any = None
        self.layout: Any = None
        # Chunks are read in other threads, which do not share this one's settings.
        self.x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    def batches(self, shuffled: bool = False, checked: bool = False) -> Iterator[Batch]:
        seen = 0
        for chunk in self.stream.chunks(shuffled):
            try:
                with jax.enable_x64(self.x64):
                    batch = self._read(chunk, checked and seen == 0)
            except (TypeError, ValueError) as error:
                raise type(error)(f"In the chunk that starts at row {seen:,}: {error}") from error
            if batch is not None:
                seen += count_rows(batch)
                yield batch

    def _read(self, chunk: Chunk, is_first: bool) -> Batch | None:
        model = self.model
        given = jax.tree.map(np.asarray, model.read(chunk.data, "data"))
        if not (n_rows := checking.shared_length(given, "data")):
            return None
        layout = jax.tree.map(lambda leaf: leaf.shape[1:], given), [a is None for a in chunk[1:]]
        if self.layout is None:
            model.check_shapes(given)
            self.layout, self.dtype = layout, checking.working_type(model, given)
        if layout != self.layout:
            raise ValueError(
                f"Its rows have the shape {layout[0]}, and the first chunk's {self.layout[0]}. All "
                "chunks need the same columns, and all or none need weights and labels."
            )
        if is_first:
            checking.refuse_rounded(model, given, self.dtype)
        weights = arrays.read_weights(chunk.sample_weight, n_rows)
        return Batch(
            jax.tree.map(lambda a: checking.converted(a, self.dtype, "data", model), given),
            None if weights is None else np.asarray(weights, self.dtype),
            None if chunk.labels is None else read_labels(chunk.labels, n_rows, model.n_labels)[0],
        )

    def pieces(self) -> Iterator[tuple[Batch, int, int]]:
        """Batches of one shape, each with its number of real rows and the place of its first."""
        batches = self.batches(checked=True)
        if (first := next(batches, None)) is None:
            raise ValueError("The stream gave no rows. Each call must start a new, full iterator.")
        size = self.piece_rows = hardware.piece_rows(_row_bytes(first))
        sizes: Any = itertools.repeat(size)
        if self.stream.endless:
            whole, rest = divmod(self.stream.epoch_rows, size)
            sizes = [size] * whole + [rest] * (rest > 0)
        for number, parts in enumerate(recut(itertools.chain([first], batches), sizes)):
            count = sum(map(count_rows, parts))
            yield joined(parts, size if number else None), count, number * size


def _row_bytes(batch: Batch) -> int:
    return sum(leaf[0].nbytes for leaf in jax.tree.leaves(batch))


class _Sample:
    """Priority sampling: the rows with the largest weight / uniform stand for all of them."""

    def __init__(self) -> None:
        self.rng, self.threshold = np.random.default_rng(0), 0.0
        self.kept: list[tuple[Batch, np.ndarray]] = []

    def add(self, batch: Batch, count: int) -> None:
        most = int(np.clip(_SAMPLE_BYTES // _row_bytes(batch), 256, _SAMPLE_ROWS))
        weights = 1 if batch.weights is None else batch.weights[:count]
        priority = weights / (1 - self.rng.random(count))
        (index,) = np.nonzero(priority > self.threshold)
        self.kept.append((take(batch, index), priority[index]))
        if sum(len(own) for _, own in self.kept) > 2 * most:
            self._trim(most)
        self.most = most

    def _trim(self, most: int) -> None:
        batch, priority = jax.tree.map(lambda *parts: np.concatenate(parts), *self.kept)
        if len(priority) > most:
            self.threshold = np.partition(priority, -most - 1)[-most - 1]
        self.kept = [take((batch, priority), priority > self.threshold)]

    def batch(self) -> Batch:
        self._trim(self.most)
        batch = self.kept[0][0]
        if batch.weights is None:
            return batch
        return batch._replace(weights=np.maximum(batch.weights, float(self.threshold)))


def _looks_mixed(sample: Batch) -> bool:
    """Whether early and late rows are alike in each column's level and spread."""
    length = count_rows(sample) // _RUNS
    for leaf in jax.tree.leaves(sample.values) if length else []:
        table = np.nan_to_num(leaf[: length * _RUNS].reshape(_RUNS, length, -1).astype(float))
        table -= table.mean(axis=(0, 1))
        for measure in (table, np.abs(table) - np.abs(table).mean(axis=(0, 1))):
            if np.any(np.abs(measure.mean(1)) > _SORTED * measure.std(axis=(0, 1)) / length**0.5):
                return False
    return True


def prepare_stream(model: "LatentModel", stream: Stream) -> Rows:
    reader, sample = Reader(model, stream), _Sample()
    n_rows, n_positive, total, lightest = 0, 0, 0.0, np.inf
    for batch, count, first in read_ahead(reader.pieces()):
        checking.refuse_piece(model, batch.values, batch.weights, reader.dtype, first)
        weights = np.ones(1) if batch.weights is None else batch.weights[:count]
        repeats, positive = count // len(weights), weights[weights > 0]
        n_rows, n_positive = n_rows + count, n_positive + repeats * len(positive)
        total += repeats * positive.sum(dtype=float)
        lightest = min(lightest, positive.min(initial=np.inf))
        sample.add(batch, count)
    checking.refuse_total(total, reader.dtype)
    kept = sample.batch()
    feed = Feed(
        handle=Feed.handle_for(Server(reader.batches, stream.endless)),
        n_rows=n_rows,
        piece_rows=reader.piece_rows,
        weighted=kept.weights is not None,
        endless=stream.endless,
        can_shuffle=stream.can_shuffle,
        mixed=stream.can_shuffle or _looks_mixed(kept),
    )
    totals = (np.asarray(a, reader.dtype) for a in (total, lightest, total / n_positive))
    summary = Summary(*jax.device_put((*totals, take(kept.values, 0), np.True_)), None, n_rows)  # type: ignore[call-arg]
    values, weights, labels = jax.device_put(kept)
    rows = Rows(values, weights, summary, labels, feed)
    survey = raise_source_error(_survey(checking.cast(model, reader.dtype), rows), rows)
    return replace(rows, summary=replace(summary, survey=survey))


@jax.jit
def _survey(model: "LatentModel", rows: Rows) -> Any:
    return model.survey(rows)
