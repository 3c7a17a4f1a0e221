"""The user's data as one model reads it. Arrays, tables and a stream's chunks all pass here."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from blockem_jax.data import arrays
from blockem_jax.data.labels import read_labels
from blockem_jax.data.origins import Origin
from blockem_jax.data.preparation.checking import working_type
from blockem_jax.data.preparation.schema import Model
from blockem_jax.data.sources.base import Batch
from blockem_jax.data.streams import Chunk
from blockem_jax.data.tables import Headed, collected, column_names


class Reading(NamedTuple):
    batch: Batch  # in the type of the fit, and perhaps still in the caller's memory
    origin: Origin  # with all the rows as they were given
    dtype: np.dtype
    labels_hold: Any  # whether traced labels are valid


def read(model: Model, chunk: Chunk, name: str, dtype: np.dtype | None = None) -> Reading:
    """Shapes and types are checked here, and values by `checking`."""
    chunk = model.schema.arranged(chunk)
    data = collected(chunk.data)
    parts, structure = jax.tree.flatten(model.schema.read(data, name))
    given = jax.tree.unflatten(structure, [p.values if isinstance(p, Headed) else p for p in parts])
    headers = tuple(part.header if isinstance(part, Headed) else None for part in parts)
    model.schema.check_shapes(given)
    n_rows = _shared_length(given, name)
    dtype = working_type(model, given) if dtype is None else dtype

    def converted(path: KeyPath, leaf: arrays.AnyArray) -> arrays.AnyArray:
        if model.schema.keeps_integers(path) and not jnp.issubdtype(leaf.dtype, jnp.floating):
            return arrays.as_integers(leaf, name)
        return arrays.as_type(leaf, dtype)

    weights, labels, labels_hold = arrays.read_weights(chunk.sample_weight, n_rows), None, True
    if chunk.labels is not None:
        labels, labels_hold = read_labels(chunk.labels, n_rows, model.schema.n_labels)
    weights = None if weights is None else arrays.as_type(weights, dtype)
    batch = Batch(jax.tree.map_with_path(converted, given), weights, labels)
    return Reading(batch, Origin(given, headers, column_names(data)), dtype, labels_hold)


def _shared_length(given: PyTree, name: str) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(given)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            f"Every array in {name} needs the same number of rows on its first axis, but the "
            f"shapes are {shapes}."
        )
    return shapes[0][0]
