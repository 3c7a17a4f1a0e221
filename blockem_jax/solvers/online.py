"""windowEM on chunks that never come round again, as a pure function."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_count
from blockem_jax.data.preparation.checking import cast, refuse_model
from blockem_jax.data.preparation.preparing import read_shaped, refuse_rounded_model
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.families.grids import finest
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import all_finite, choose, put, replace, take
from blockem_jax.numerics.merging import merge, merge_stacked
from blockem_jax.programs.calls import program
from blockem_jax.programs.describing import is_direct
from blockem_jax.solvers.circle import Circle, as_average, averages_statistics, rolling_average


class OnlineState(eqx.Module):
    model: Any
    objective: Scalar  # the latest chunk's log-likelihood a row, before the model had seen it
    updates: Int[Array, ""]
    skipped: Int[Array, ""]  # chunks that were not valid, or led to a model that was not finite
    total_weight: Scalar
    total_statistics: Any
    circle: Circle
    survey: Any  # of the latest chunk, with the finest grids of any


class OnlineEM(eqx.Module):
    """windowEM with one chunk for a block, for your own `lax.scan` or training loop.

        online = bem.OnlineEM(window=10)
        state, _ = jax.lax.scan(
            lambda state, chunk: (online.update(state, chunk), None),
            online.init(start, chunks[0]),
            chunks,
        )

    The model rests on the last `window` chunks, so it follows data that drifts. `average` is as in
    `WindowEM`.
    """

    window: int = eqx.field(static=True)
    average: str | None = eqx.field(static=True)

    def __init__(self, window: int = 10, *, average: str | None = None) -> None:
        self.window, self.average = as_count(window, "window"), as_average(average)

    @under_any_mesh
    def init(self, model: LatentModel, example: DataLike) -> OnlineState:
        """The state of `model` before any update. The `example` chunk sets types and shapes."""
        rows = read_shaped(model, Chunk(example), Leeway.ROWS)[0].bare()
        model = cast(model, rows.dtype)
        refuse_model(model)
        return jax.block_until_ready(_first_state(self, model, rows))

    @under_any_mesh
    def update(
        self,
        state: OnlineState,
        chunk: DataLike,
        sample_weight: Numbers | None = None,
        labels: Numbers | None = None,
    ) -> OnlineState:
        """The `state` after one `chunk` of data, with `sample_weight` and `labels` as in `fit`.

        Under a transform, pad ragged chunks with rows of weight 0 to compile once.
        """
        given, dtype = Chunk(chunk, sample_weight, labels), state.objective.dtype
        leeway = Leeway.ROWS if is_direct(state) else Leeway.NONE
        rows, _ = read_shaped(state.model, given, leeway, dtype=dtype, keep=True)
        if not rows.source.is_resident:
            raise TypeError("update takes one chunk in memory. Give a whole stream to `fit`.")
        after = _update(state, rows.bare())
        refuse_rounded_model(after.model, rows)
        return after


@program
def _first_state(online: OnlineEM, model: LatentModel, rows: Rows) -> OnlineState:
    circle = Circle.empty(model, rows, online.window, averages_statistics(model, online.average))
    zero, none = jnp.zeros((), rows.dtype), jnp.int32(0)
    return OnlineState(
        model, zero + jnp.nan, none, none, zero, take(circle.statistics, 0), circle, rows.survey
    )


@program
def _update(state: OnlineState, rows: Rows) -> OnlineState:
    rows = replace(rows, survey=finest(rows.survey, state.survey))
    model, weight, window = state.model, rows.total_weight, len(state.circle.weight)
    seen, total = model.engine.expect(rows), state.total_weight + weight
    # A prior weighs against all the rows so far.
    whole = replace(rows, total_weight=total)
    statistics, fallback = state.total_statistics, model
    if (
        model.engine.has_statistics
    ):  # what the window sees too little of rests on all the rows so far
        statistics = merge(statistics, seen.statistics)
        fallback = model.m_step(statistics, whole)
    entry = state.circle.entry(model, seen.statistics, weight, whole, fallback)
    circle = put(state.circle, state.updates % window, entry)
    after = rolling_average(model, merge_stacked(circle.terms), window, whole, fallback)
    advanced = OnlineState(
        after,
        seen.log_likelihood / weight,
        state.updates + 1,
        state.skipped,
        total,
        statistics,
        circle,
        rows.survey,
    )
    good = rows.valid & all_finite((after, seen.statistics))
    return choose(good, advanced, replace(state, skipped=state.skipped + 1))
