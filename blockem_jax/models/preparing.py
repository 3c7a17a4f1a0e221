"""From the user's data to checked rows, wherever they are kept."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blockem_jax.data import arrays
from blockem_jax.data.labels import read_labels
from blockem_jax.data.pieces import read_ahead
from blockem_jax.data.rows import Rows
from blockem_jax.data.shards import Split
from blockem_jax.data.streams import Stream, as_stream
from blockem_jax.models import checking
from blockem_jax.models.checking import cast, checked_summary, refuse_model, refuse_rows
from blockem_jax.models.streaming import Reader, prepare_stream
from blockem_jax.numerics.control import pad_axes, replace, take, when
from blockem_jax.numerics.programs import program_with_static

if TYPE_CHECKING:
    from blockem_jax.models.base import LatentModel

Model = TypeVar("Model", bound="LatentModel")
Score = Callable[[Model, Rows], Array]

_MOST_ROWS = 2**31 - 2**24


def prepare(
    model: "LatentModel",
    data: Any,
    sample_weight: Any = None,
    labels: Any = None,
    *,
    mesh: Any = None,
) -> Rows:
    """Check `data` once, and put it on the device with its weights and known labels.

    Every function that takes data also takes the result, and then skips these steps:

        rows = bem.prepare(model, x, sample_weight=weights)
        statistics, objective = bem.e_step(model, rows)

    With a `mesh`, the rows are divided among its devices; each process gives its own rows. A
    stream is read twice, and stays where it is.
    """
    if isinstance(data, Rows):
        model.check_shapes(data.values)
        if sample_weight is not None or labels is not None or mesh is not None:
            raise ValueError(
                "The data is already prepared. Give sample_weight and labels to `prepare`."
            )
        return data
    if (stream := as_stream(data, sample_weight, labels)) is not None and mesh is None:
        return prepare_stream(model, stream)
    if isinstance(data, Stream):
        raise ValueError("A Stream is fed to one device. Give a mesh arrays instead.")
    given = model.read(data, "data")
    rows, dtype, labels_hold = _placed(model, given, "data", sample_weight, labels, mesh)
    rows = replace(rows, summary=_summarise(cast(model, dtype), rows, labels_hold, dtype))
    refuse_rows(model, rows, given, "data")
    checking.refuse_rounded(model, given, dtype)
    return rows


def _placed(
    model: "LatentModel",
    given: Any,
    name: str,
    weights: Any = None,
    labels: Any = None,
    mesh: Any = None,
) -> tuple[Rows, np.dtype, Any]:
    """Unchecked rows, their type, and whether their labels hold."""
    model.check_shapes(given)
    dtype, n_rows = checking.working_type(model, given), checking.shared_length(given, name)
    if not 0 < n_rows <= _MOST_ROWS:
        shape = jax.tree.leaves(given)[0].shape
        raise ValueError(
            f"{name} has {n_rows} rows (shape {shape}). Give from 1 to {_MOST_ROWS:,}, or a Stream."
        )
    values = jax.tree.map(lambda leaf: checking.converted(leaf, dtype, name, model), given)
    weights, labels_hold = arrays.read_weights(weights, n_rows), True
    weights = None if weights is None else arrays.as_type(weights, dtype)
    if labels is not None:
        labels, labels_hold = read_labels(labels, n_rows, model.n_labels)
    split, aligned = Split.found_in(values), (values, weights, labels)
    if mesh is not None and split is None:
        split = Split.over(mesh)
        if weights is None and (n_rows % split.n_shards or jax.process_count() > 1):
            aligned = (values, np.ones(n_rows, dtype), labels)
        aligned, split = split.distribute(aligned, n_rows)
    elif split is not None:
        aligned = jax.device_put(aligned, split.by_row)
    return Rows.unchecked(*aligned, split), dtype, labels_hold


@program_with_static("dtype")
def _summarise(model: "LatentModel", rows: Rows, labels_hold: Any, dtype: np.dtype) -> Any:
    summary = checked_summary(model, rows, dtype)
    survey = model.survey(replace(rows, summary=summary))
    return rows.everywhere(replace(summary, survey=survey, valid=summary.valid & labels_hold))


def score_rows(score: Score, model: Model, x: Any) -> Any:
    """`score` for each row of `x`. Under a transform, a bad row gives NaN, or -1 for a label."""
    model.check_shapes(None)
    refuse_model(model)
    if (stream := as_stream(x)) is not None:
        return _score_stream(score, model, stream)
    if isinstance(x, Rows) and x.feed is not None:
        raise TypeError("Score the stream itself, not what `prepare` made of it.")
    given = x.values if isinstance(x, Rows) else model.read(x, "x")
    rows, dtype, _ = _placed(model, given, "x")
    padding = x.split.padding if isinstance(x, Rows) and x.split else 0
    if isinstance(x, Rows):
        rows = replace(rows, split=x.split)
    scores, summary = _score(score, cast(model, dtype), rows, dtype)
    if not isinstance(x, Rows):  # those were checked, and rows of weight 0 may hold anything
        refuse_rows(model, replace(rows, summary=summary), given, "x")
    return take(scores, slice(-padding)) if padding and jax.process_count() == 1 else scores


def _score_stream(score: Score, model: Model, stream: Stream) -> np.ndarray:
    if stream.endless:
        raise ValueError("An endless stream cannot be scored. Score its chunks.")
    reader, parts = Reader(model, stream), []
    for batch, count, first in read_ahead(reader.pieces()):
        rows = Rows.unchecked(batch.values)
        scores, summary = _score(score, cast(model, reader.dtype), rows, reader.dtype)
        refuse_rows(model, replace(rows, summary=summary), batch.values, "x", first)
        parts.append(take(jax.device_get(scores), slice(count)))
    return jax.tree.map(lambda *own: np.concatenate(own), *parts)


@program_with_static("score", "dtype")
def _score(score: Score, model: Model, rows: Rows, dtype: np.dtype) -> tuple[Array, Any]:
    # The survey comes from the model alone, so that a row's score does not depend on the others.
    summary = checked_summary(model, rows, dtype)
    scores = score(model, replace(rows, summary=replace(summary, survey=model.survey(None))))

    def marked() -> Array:
        cells = jax.tree.leaves(model.supports(rows.values))
        good = jnp.all(jnp.stack([ok.reshape(len(ok), -1).all(axis=1) for ok in cells]), axis=0)
        return jax.tree.map(
            lambda own: jnp.where(pad_axes(good, own), own, jnp.nan if own.dtype == dtype else -1),
            scores,
        )

    return when(~summary.valid, marked, scores), summary
