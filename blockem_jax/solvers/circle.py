"""windowEM's step: one block's statistics go onto a circle, and the last few are averaged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import choose, zeros_from
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.merging import scale
from blockem_jax.solvers.averaging import MeanModel

Terms = tuple[Scalar, PyTree] | MeanModel


def as_average(average: object) -> str | None:
    if average not in (None, "statistics", "parameters"):
        raise ValueError(f"average must be 'statistics' or 'parameters', not {average!r}.")
    return average


def averages_statistics(model: LatentModel, average: str | None) -> bool:
    if average == "statistics" and not model.engine.has_statistics:
        raise ValueError(
            "This model has no finite statistics to average. Use average='parameters'."
        )
    return average != "parameters" and model.engine.has_statistics


class Circle(NamedTuple):
    """The latest visit to each block."""

    weight: Float[Array, " blocks"]  # 0 until the block is visited
    statistics: PyTree
    estimates: Any  # each block's own maximiser; None when statistics are averaged

    @classmethod
    def empty(cls, model: LatentModel, rows: Rows, n_blocks: int, of_statistics: bool) -> "Circle":
        row = jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape), a.dtype), rows.stand_in)
        shapes, _ = jax.eval_shape(model.e_step, row, jax.ShapeDtypeStruct((1,), rows.dtype))
        copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_blocks, *leaf.shape)), model)
        weight = jnp.zeros(n_blocks, rows.dtype)
        return cls(weight, zeros_from(shapes, n_blocks), None if of_statistics else copies)

    def entry(
        self,
        model: LatentModel,
        statistics: PyTree,
        weight: Scalar,
        block: Rows,
        fallback: LatentModel,
    ) -> "Circle":
        """What a visit leaves on this circle. Only a model without statistics reads `block`."""
        if self.estimates is None:
            return Circle(weight, statistics, None)
        return Circle(weight, statistics, step_on(model, statistics, weight, block, fallback))

    @property
    def terms(self) -> Terms:
        """What a window adds up, from one entry or from each."""
        if self.estimates is None:
            return self.weight, self.statistics
        return MeanModel(self.weight, self.estimates)


def rolling_average(
    model: LatentModel, total: Terms, window: int, block: Rows, fallback: LatentModel
) -> Any:
    """The model that follows from the merged terms of `window` entries."""
    if isinstance(total, MeanModel):
        return total.or_else(model)
    weight, statistics = scale(total, 1 / window)
    return step_on(model, statistics, weight, block, fallback, window)


def step_on(
    model: LatentModel,
    statistics: PyTree,
    weight: Scalar,
    rows: Rows,
    fallback: LatentModel,
    n_blocks: int = 1,
) -> LatentModel:
    """The M-step on the mean statistics of `n_blocks` blocks, whose mean weight is `weight`."""
    total = rows.total_weight
    if model.engine.has_statistics:  # scaled to the whole data, so that a prior keeps its strength
        statistics, share = scale(statistics, safe_divide(total, weight)), n_blocks * weight / total
    else:
        share = jnp.ones_like(total)
    return choose(weight > 0, model.engine.window_step(statistics, rows, share, fallback), model)
