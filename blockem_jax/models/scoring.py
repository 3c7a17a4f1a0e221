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
from blockem_jax.data.preparation.preparing import (
    as_read,
    given_data,
    placed,
    suits,
    unrounded_rows,
)
from blockem_jax.data.preparation.schema import Form, Leeway, Model
from blockem_jax.data.preparation.streaming import Reader
from blockem_jax.data.rows import Rows, measured
from blockem_jax.data.sources.base import Source
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.data.sources.padded import Padded
from blockem_jax.data.sources.sharded import Sharded
from blockem_jax.data.streams import Chunk, Stream, as_stream
from blockem_jax.data.tables import collected
from blockem_jax.numerics.control import is_traced, pad_axes, replace, take, when
from blockem_jax.programs.calls import program_with_static

M = TypeVar("M", bound=Model)
Score = Callable[[M, Rows], PyTree]


@under_any_mesh
def score_rows(score: Score[M], model: M, x: object, leeway: Leeway = Leeway.ALL) -> PyTree:
    """`score` for each row of `x`. Under a transform, a bad row gives NaN, or -1 for a label.

    If the `leeway` lets components be added, they are what any second axis of a score runs over.
    """
    model.schema.check_shapes(None)
    x = collected(x)
    if isinstance(x, Rows) and not x.source.is_resident:
        x = given_data(x)
    if (stream := as_stream(x)) is not None:
        refuse_model(model)
        return _score_stream(score, model, stream)
    if isinstance(x, Rows) and suits(model, x):
        source, reading, form = x.source, None, Form.of(model)
        unrounded = x.origin and x.origin.unrounded
    else:
        source, reading, form = placed(model, Chunk(x), "x", leeway)
        unrounded = unrounded_rows(model, x, reading)
    converted = cast(model, source.dtype)
    scores, valid = _score(score, form.working(converted), source)
    if is_traced(valid) or not valid:
        refuse_model(model)
    if not is_traced(valid) and not valid and (lenient := _more_lenient(model)) is not None:
        return score_rows(score, lenient, x, leeway)
    # A prepared row of weight 0 may hold anything.
    is_doubted = not is_traced(valid) and not valid
    if reading and is_doubted and not checking.is_valid(converted, as_read(source, reading)):
        refuse_rows(model, as_read(source, reading), reading.origin.unrounded, "x")
    checking.refuse_rounded_clusters(model, unrounded, source.dtype)
    if isinstance(source, Padded):
        given = jax.tree.map(lambda leaf: np.asarray(leaf)[: source.count], scores)
        return jax.device_put(form.trimmed(given, 1) if getattr(given, "ndim", 0) > 1 else given)
    padding = source.padding if isinstance(source, Sharded) and jax.process_count() == 1 else 0
    return take(scores, slice(-padding)) if padding else scores


def _more_lenient(model: M) -> M | None:
    """Kernels for missing cells are slower, so they wait until some row needs them."""
    lenient = model.schema.with_holes()
    return lenient if len(set(map(jax.tree.structure, (model, lenient)))) > 1 else None


def _score_stream(score: Score[M], model: M, stream: Stream) -> np.ndarray:
    if stream.endless:
        raise ValueError("An endless stream cannot be scored. Score its chunks.")
    reader, parts = Reader(model, stream, "x"), []
    begun = ((p, _score(score, reader.model, reader.placed(p))) for p in reader.first_epoch())
    for piece, (scores, valid) in one_behind(begun):
        if not valid and (lenient := _more_lenient(model)) is not None:
            return _score_stream(score, lenient, stream)
        if not valid:
            reader.check(piece)
        parts.append(take(jax.device_get(scores), slice(piece.count)))
    checking.refuse_rounded_clusters(model, reader.origin.unrounded, reader.dtype)
    return jax.tree.map(lambda *own: np.concatenate(own), *parts)


@program_with_static("score")
def _score(score: Score[M], model: M, source: Source) -> tuple[Array, Bool[Array, ""]]:
    """The scores, and whether the model and all rows are valid. Weights and labels play no part."""
    source = InMemory(source.held, source.dtype) if isinstance(source, Padded) else source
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

    return when(~data.valid, marked, scores), data.valid & checking.is_sound(model)
