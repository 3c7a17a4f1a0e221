"""What sample weights stand for, which a fit need not know, but its uncertainty depends on."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import fold
from blockem_jax.models.base import Scalar
from blockem_jax.numerics.control import is_traced
from blockem_jax.programs.calls import program
from blockem_jax.solvers.base import Flag

WeightKind = Literal["counts", "sampling"]


class Weighting(NamedTuple):
    are_counts: bool
    n_rows: Scalar  # how many independent rows the data is worth
    is_known: Flag | bool  # False where a transform kept the question from being raised

    @classmethod
    def of(cls, rows: Rows, weight_kind: WeightKind | None) -> "Weighting":
        if weight_kind not in (None, "counts", "sampling"):
            raise ValueError(f"weight_kind must be 'counts' or 'sampling', not {weight_kind!r}.")
        if rows.source.held.weights is None:
            return cls(True, rows.total_weight, True)
        are_whole, effective = _measure(rows.bare())
        if weight_kind == "sampling":
            return cls(False, effective, True)
        is_known = (are_whole | (weight_kind == "counts")) & (rows.total_weight > 1.001)
        if not is_traced(is_known) and not is_known:
            raise ValueError(
                f"sample_weight adds up to {float(rows.total_weight):.6g}, and cannot be taken as "
                "whole counts of rows. If a weight says how often its row was seen, give "
                "weight_kind='counts', and multiply any shares by the number of observations. If "
                "each row was seen once, as in a survey, give weight_kind='sampling'."
            )
        return cls(True, rows.total_weight, is_known)


@program
def _measure(rows: Rows) -> tuple[Flag, Scalar]:
    """Whether all weights are whole, and Kish's effective number of rows."""

    def of_tile(_: PyTree, weights: Array) -> tuple[Array, Array]:
        fractional = jnp.sum(weights != jnp.round(weights), dtype=jnp.int32)
        return fractional, jnp.sum((weights / rows.total_weight) ** 2)

    fractional, squares = fold(of_tile, rows, 1)
    return fractional == 0, 1 / squares
