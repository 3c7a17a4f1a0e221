"""Sequences as one run of steps, each of which knows its sequence and its place in it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data import tables
from blockem_jax.data.arrays import as_numbers, read_weights
from blockem_jax.data.columns import Column
from blockem_jax.data.sources.base import Batch, count_rows
from blockem_jax.data.streams import Chunk
from blockem_jax.numerics.control import is_traced, take

# The entries of the values. A step of -1 is padding.
OBSERVED, SEQUENCE, STEP = "x", "sequence", "step"


class Sequences(eqx.Module):
    """Sequences of these `lengths`, one after another in the rows of `x`.

    If `padded`, `x` has the axes (sequences, steps, ...), and whatever follows a length is ignored.
    """

    x: Any
    lengths: Any
    padded: bool = eqx.field(default=False, static=True, kw_only=True)


def has_steps(values: object) -> bool:
    return isinstance(values, Mapping) and set(values) == {OBSERVED, SEQUENCE, STEP}


def as_sequences(data: Any) -> Sequences:
    """A list holds sequences, and so does an array with three axes. Anything else is one."""
    if isinstance(data, Sequences):
        return data
    if isinstance(data, list) and not (data and np.isscalar(data[0])):
        parts = list(map(tables.collected, data))
        lengths = np.array(list(map(_length, parts)), int)
        refuse_empty(lengths)
        return Sequences(_end_to_end(parts), lengths)
    if getattr(data, "ndim", 0) == 3:
        return Sequences(data, np.full(len(data), data.shape[1]), padded=True)
    data = tables.collected(data)
    return Sequences(data, np.array([_length(data)]))


def _length(sequence: Any) -> int:
    if isinstance(sequence, Mapping | tuple) and sequence:
        return _length(next(iter(sequence.values() if isinstance(sequence, Mapping) else sequence)))
    return sequence.shape[0] if isinstance(sequence, tables.Table) else len(sequence)


def refuse_empty(lengths: np.ndarray) -> None:
    if not len(lengths):
        raise ValueError("There are no sequences. Give at least one.")
    if (is_bad := ~(lengths >= 1) | (lengths != np.round(lengths))).any():
        raise ValueError(
            f"Sequence {is_bad.argmax()} has {lengths[is_bad][0]} steps. Leave out empty sequences."
        )


def _end_to_end(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _end_to_end([own[key] for own in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(_end_to_end(list(own)) for own in zip(*parts, strict=True))
    if (table := tables.as_table(first)) is not None:
        cut = [
            tables.as_cells(p, "x").select(table.names, f"Sequence {n}")
            for n, p in enumerate(parts)
        ]
        columns = list(map(_one_column, zip(*(own.columns for own in cut), strict=True)))
        return tables.Table.of_columns(columns, named=table.names is not None)
    if is_traced(parts):
        return jnp.concatenate(parts)
    arrays = [np.asanyarray(part) for part in parts]
    for number, own in enumerate(arrays):
        if own.shape[1:] != arrays[0].shape[1:] or np.ma.is_masked(own):
            raise ValueError(
                f"Sequence {number} has shape {own.shape}, and the first {arrays[0].shape}. All "
                "need the same columns, and no masked cells."
            )
    return np.concatenate(arrays)


def _one_column(parts: tuple[Column, ...]) -> Column:
    if all(part.labels is None for part in parts):
        return parts[0]._replace(values=np.concatenate([part.values for part in parts]))
    parts = tuple(part.labelled() for part in parts)
    labels = tuple(dict.fromkeys(label for part in parts for label in part.labels or ()))
    places = {label: place for place, label in enumerate(labels)}
    cells = [part.translated([places[label] for label in part.labels or ()]) for part in parts]
    return parts[0]._replace(values=np.concatenate(cells), labels=labels)


def flattened(chunk: Chunk) -> Chunk:
    """With a row for each step. Weights come for each sequence, and labels for each step."""
    if has_steps(chunk.data):
        return chunk
    own = as_sequences(chunk.data)
    lengths = as_numbers(own.lengths, "lengths")
    if lengths.ndim != 1:
        raise ValueError(f"lengths must hold one number for each sequence, not {lengths.shape}.")
    if not is_traced(lengths):
        refuse_empty(lengths := np.asarray(lengths))
    x, sequence, step, holds = (_from_padded if own.padded else _from_joined)(own.x, lengths)
    if (weights := read_weights(chunk.sample_weight, len(lengths), "sequence")) is not None:
        weights = (jnp.asarray(weights) if is_traced(sequence) else weights)[sequence]
    if own.padded or is_traced(holds):  # bad lengths then make the rows invalid
        xp = jnp if is_traced((holds, weights)) else np
        present = xp.where(holds, (step >= 0).astype(np.float32), np.nan)
        weights = present if weights is None else weights * present.astype(weights.dtype)
    labels = chunk.labels
    if isinstance(labels, list) and labels and not np.isscalar(labels[0]):
        labels = np.concatenate(labels)
    elif own.padded and labels is not None:
        labels = labels.reshape(-1)
    return Chunk({OBSERVED: x, SEQUENCE: sequence, STEP: step}, weights, labels)


def _from_joined(x: Any, lengths: Any) -> tuple[Any, Any, Any, Any]:
    x, xp = tables.collected(x), lengths.__array_namespace__()
    n_steps, lengths = _length(x), lengths.astype(np.int32)
    ends = xp.cumsum(lengths, dtype=np.int32)
    holds = (ends[-1] == n_steps) & xp.all(lengths > 0)
    if not is_traced(holds) and not holds:
        raise ValueError(f"lengths adds up to {ends[-1]}, but the data has {n_steps} steps.")
    fixed = {"total_repeat_length": n_steps} if is_traced(lengths) else {}
    sequence = xp.repeat(xp.arange(len(lengths), dtype=np.int32), lengths, **fixed)
    return x, sequence, xp.arange(n_steps, dtype=np.int32) - (ends - lengths)[sequence], holds


def _from_padded(x: Any, lengths: Any) -> tuple[Any, Any, Any, Any]:
    x = jax.tree.map(lambda a: as_numbers(a, "x"), x, is_leaf=lambda node: isinstance(node, list))
    shapes = {leaf.shape[:2] for leaf in jax.tree.leaves(x)}
    if len(shapes) > 1 or len(shape := shapes.pop()) < 2 or shape[0] != len(lengths):
        raise ValueError(
            f"Padded sequences need the axes ({len(lengths)}, steps, ...) in every array."
        )
    holds = ((lengths > 0) & (lengths <= shape[1])).all()
    if not is_traced(holds) and not holds:
        raise ValueError(
            f"Sequence {lengths.argmax()} has length {lengths.max()}, but only {shape[1]} steps."
        )
    xp: Any = jnp if is_traced((x, lengths)) else np
    sequence, step = np.indices(shape, np.int32)
    is_real = step < lengths.astype(np.int32)[:, None]

    def filled(leaf: Any) -> Any:
        real = is_real.reshape(shape + (1,) * (leaf.ndim - 2))
        return xp.where(real, leaf, leaf[:, :1]).reshape(-1, *leaf.shape[2:])

    return jax.tree.map(filled, x), sequence.ravel(), xp.where(is_real, step, -1).ravel(), holds


def longest(batch: Batch) -> int:
    return int(np.max(batch.values[STEP], initial=0)) + 1


def in_bins(batches: Iterable[Batch], dtype: np.dtype, size: int) -> Iterator[Batch]:
    """Whole sequences, numbered on from batch to batch, and padded so that none spans two bins."""
    used, seen, last = 0, 0, None
    for batch in batches:
        values, is_real = batch.values, batch.values[STEP] >= 0
        weights = np.ones(len(is_real), dtype) if batch.weights is None else batch.weights
        batch = Batch(values | {SEQUENCE: values[SEQUENCE] + np.int32(seen)}, weights, batch.labels)
        batch = batch if is_real.all() else take(batch, is_real)
        edges = np.append(np.flatnonzero(batch.values[STEP] == 0), count_rows(batch))
        if (lengths := np.diff(edges)).max() > size:
            raise ValueError(
                f"Sequence {seen + lengths.argmax()} has {lengths.max():,} steps, but this stream "
                f"is read {size:,} at a time. Raise epoch_rows, or cut the sequence."
            )
        first, seen, last = 0, seen + len(lengths), jax.tree.map(np.copy, take(batch, slice(1)))
        while first < edges[-1]:
            end = edges[np.searchsorted(edges, first + size - used, side="right") - 1]
            if end > first:
                yield take(batch, slice(first, end))
            used, first = (used + end - first) % size, end
            if used and end < edges[-1]:
                yield padding(last, size - used)
                used = 0
    if last is not None and used:
        yield padding(last, size - used)


def padding(like: Batch, n_steps: int) -> Batch:
    blank: PyTree = take(like, np.zeros(n_steps, int))
    values = blank.values | {STEP: np.full(n_steps, -1, np.int32)}
    return Batch(values, np.zeros_like(blank.weights), blank.labels)


def dealt_to_devices(batch: Batch, dtype: np.dtype, n_devices: int) -> Batch:
    """Rows that divide evenly among the devices, without cutting any sequence."""
    if jax.process_count() > 1:
        raise ValueError("Sequences can be spread over the devices of one process, but not more.")
    batch = jax.tree.map(np.asarray, batch)
    size = -(-count_rows(batch) // n_devices) + longest(batch) - 1
    parts = list(in_bins([batch], dtype, size))
    parts.append(padding(take(parts[0], slice(1)), n_devices * size - sum(map(count_rows, parts))))
    return jax.tree.map(lambda *own: np.concatenate(own), *parts)
