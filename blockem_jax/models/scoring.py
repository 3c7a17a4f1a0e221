"""Scoring the user's rows, one by one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.pieces import one_behind
from blockem_jax.data.preparation import checking
from blockem_jax.data.preparation.checking import cast, refuse_model, refuse_rows
from blockem_jax.data.preparation.preparing import given_data, placed, suits, unrounded_rows
from blockem_jax.data.preparation.schema import Model
from blockem_jax.data.preparation.streaming import Reader
from blockem_jax.data.rows import Rows, measured
from blockem_jax.data.sources.base import Source
from blockem_jax.data.sources.sharded import Sharded
from blockem_jax.data.streams import Chunk, Stream, as_stream
from blockem_jax.numerics.control import is_traced, pad_axes, replace, take, when
from blockem_jax.numerics.programs import program_with_static

M = TypeVar("M", bound=Model)
Score = Callable[[M, Rows], PyTree]


@under_any_mesh
def score_rows(score: Score[M], model: M, x: object) -> PyTree:
    """`score` for each row of `x`. Under a transform, a bad row gives NaN, or -1 for a label."""
    model.schema.check_shapes(None)
    refuse_model(model)
    if isinstance(x, Rows) and not x.source.is_resident:
        x = given_data(x)
    if (stream := as_stream(x)) is not None:
        return _score_stream(score, model, stream)
    if isinstance(x, Rows) and suits(model, x):
        source, unrounded = x.source, x.origin and x.origin.unrounded
        scores, _ = _score(score, cast(model, source.dtype), source)
    else:
        source, reading = placed(model, Chunk(x), "x")
        converted, unrounded = cast(model, source.dtype), unrounded_rows(model, x, reading)
        scores, valid = _score(score, converted, source)
        # A prepared row of weight 0 may hold anything.
        if not is_traced(valid) and not valid and not checking.is_valid(converted, source):
            refuse_rows(model, source, reading.origin.unrounded, "x")
    checking.refuse_rounded_clusters(model, unrounded, source.dtype)
    padding = source.padding if isinstance(source, Sharded) and jax.process_count() == 1 else 0
    return take(scores, slice(-padding)) if padding else scores


def _score_stream(score: Score[M], model: M, stream: Stream) -> np.ndarray:
    if stream.endless:
        raise ValueError("An endless stream cannot be scored. Score its chunks.")
    reader, parts = Reader(model, stream, "x"), []
    begun = ((p, _score(score, reader.model, reader.placed(p))) for p in reader.first_epoch())
    for piece, (scores, valid) in one_behind(begun):
        if not valid:
            reader.check(piece)
        parts.append(take(jax.device_get(scores), slice(piece.count)))
    checking.refuse_rounded_clusters(model, reader.origin.unrounded, reader.dtype)
    return jax.tree.map(lambda *own: np.concatenate(own), *parts)


@program_with_static("score")
def _score(score: Score[M], model: M, source: Source) -> tuple[Array, Bool[Array, ""]]:
    """The scores, and whether every row is valid. Weights and labels play no part."""
    source = replace(source, held=source.held._replace(weights=None, labels=None))
    data = checking.checked(model, source)
    # The survey comes from the model alone, so that a row's score does not depend on the others.
    scores = score(model, measured(data, model.schema.survey(None), None))

    def marked() -> Array:
        cells = jax.tree.leaves(model.schema.supports(data.values))
        good = jnp.all(jnp.stack([ok.reshape(len(ok), -1).all(axis=1) for ok in cells]), axis=0)

        def of_leaf(own: Array) -> Array:
            return jnp.where(pad_axes(good, own), own, jnp.nan if own.dtype == data.dtype else -1)

        return jax.tree.map(of_leaf, scores)

    return when(~data.valid, marked, scores), data.valid
