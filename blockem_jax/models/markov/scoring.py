"""Scores for each step and each sequence, in the shape in which the sequences came."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blockem_jax.data import sequences
from blockem_jax.data.rows import Rows
from blockem_jax.data.sequences import SEQUENCE, STEP, Sequences
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.streams import as_stream
from blockem_jax.models.markov.decoding import likeliest_path
from blockem_jax.models.markov.engine import each_batch
from blockem_jax.models.markov.smoothing import Smoothed
from blockem_jax.models.scoring import Score, score_rows
from blockem_jax.numerics.control import is_traced
from blockem_jax.numerics.products import add_by_key


class _Scored(NamedTuple):
    values: Array
    sequence: Int[Array, " steps"]
    step: Int[Array, " steps"]
    log_probs: Float[Array, " steps"]  # finite unless the step is impossible


def _scored(rows: Rows, values: Array, log_probs: Array) -> _Scored:
    return _Scored(values, rows.values[SEQUENCE], rows.values[STEP], log_probs)


def _log_probs(model: Any, rows: Rows) -> _Scored:
    own = model.engine.row_log_probs(rows)
    return _scored(rows, own, own)


def _posteriors(model: Any, rows: Rows) -> _Scored:
    def of_slab(own: Smoothed) -> TileOutput:
        return TileOutput(per_row=(own.states, own.log_probs))

    return _scored(rows, *each_batch(model, rows, lambda walk: walk.fold(of_slab)).per_row)


def _path(model: Any, rows: Rows) -> _Scored:
    path = each_batch(model, rows, lambda walk: TileOutput(per_row=likeliest_path(walk))).per_row
    return _scored(rows, path, jnp.where(path < 0, -jnp.inf, jnp.zeros((), rows.dtype)))


def _scores(score: Score, model: Any, data: Any) -> tuple[_Scored, Any, Sequences | None]:
    """Those of each step; the total of each sequence's `log_probs`; the sequences, if in memory."""
    is_plain = not isinstance(data, Rows) and as_stream(data) is None
    given = sequences.as_sequences(data) if is_plain else None
    own = score_rows(score, model, data if given is None else given)
    if not is_traced(own):
        own = jax.tree.map(np.asarray, own)
        terms = np.where(own.step >= 0, own.log_probs, 0)
        return own, np.bincount(own.sequence, terms).astype(terms.dtype), given
    if given is None:
        raise TypeError("Under a transform, give the sequences themselves, and not prepared rows.")
    terms = jnp.where(own.step >= 0, own.log_probs, 0)[:, None]
    return own, add_by_key(terms, own.sequence, len(given.lengths))[:, 0], given


def log_probs(model: Any, data: object) -> Float[Array, " sequences"]:
    return jax.device_put(_scores(_log_probs, model, data)[1])


def _by_step(score: Score, nothing: float, model: Any, data: object) -> Array:
    own, totals, given = _scores(score, model, data)
    xp: Any = jnp if is_traced(own) else np
    is_known = xp.isfinite(totals)[own.sequence] & (own.step >= 0)
    values = xp.where(is_known.reshape(-1, *[1] * (own.values.ndim - 1)), own.values, nothing)
    if given is None:
        values = values[own.step >= 0]
    elif given.padded:
        values = values.reshape(len(totals), -1, *values.shape[1:])
    return jax.device_put(values)


def posteriors(model: Any, data: object) -> Float[Array, "*steps states"]:
    return _by_step(_posteriors, np.nan, model, data)


def path(model: Any, data: object) -> Int[Array, "*steps"]:
    return _by_step(_path, -1, model, data)
