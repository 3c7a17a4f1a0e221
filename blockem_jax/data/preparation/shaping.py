"""Giving a direct call one of a few shapes, so that it can use a program that already exists."""

import jax
import numpy as np

from blockem_jax.data import arrays
from blockem_jax.data.preparation.schema import Form, Leeway, Model
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import Batch, Source, count_rows
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.data.sources.padded import Padded
from blockem_jax.data.streams import as_stream
from blockem_jax.numerics import buckets, hardware
from blockem_jax.numerics.control import replace
from blockem_jax.programs.describing import is_free

# Padding copies the data, so more than this keeps its own shape.
_MOST_PADDED_BYTES = 2**24
# Less than this reaches a program sooner from NumPy than by a transfer of its own.
_FEWEST_PLACED_BYTES = 2**17


def can_reshape_data(data: object) -> bool:
    """Whether the user's `data` will be read into memory that is ours to arrange."""
    is_placed = isinstance(data, Rows) or as_stream(data) is not None
    return not is_placed and all(map(is_free, jax.tree.leaves(data)))


def shaped(
    model: Model, batch: Batch, dtype: np.dtype, leeway: Leeway, n_fits: int
) -> tuple[Source, Form]:
    """The rows as programs get them, and the form to give the model."""
    n_rows, leaves = count_rows(batch), jax.tree.leaves(batch)
    form, n_bytes = model.schema.form(n_rows, leeway, n_fits), sum(a.nbytes for a in leaves)
    batch = batch._replace(values=form.values(batch.values))
    is_far = not hardware.on_cpu() and any(isinstance(leaf, jax.Array) for leaf in leaves)
    is_costly = n_bytes > _MOST_PADDED_BYTES or (is_far and buckets.is_large(n_rows, form.numbers))
    source = InMemory(batch, dtype)
    if Leeway.ROWS in leeway and not is_costly:
        source = Padded.of(batch, dtype, buckets.for_rows(n_rows, form.numbers * n_fits))
        if n_bytes < _FEWEST_PLACED_BYTES and hardware.on_cpu():
            return source, form
    return replace(source, held=arrays.all_on_device(source.held)), form
