"""Weighted rows on the device."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.numerics.control import replace, take


class Summary(eqx.Module):
    """Facts about a whole data set, which every subset of its rows keeps."""

    total_weight: Float[Array, ""]
    lightest: Float[Array, ""]  # the least positive weight
    mean_weight: Float[Array, ""]  # over rows of positive weight
    stand_in: PyTree  # a valid row, which replaces those of weight 0
    valid: Bool[Array, ""]  # False if a check failed where no error could be raised
    survey: PyTree  # whatever the model measured: see `LatentModel.survey`
    n_rows: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, values: PyTree, weights: Float[Array, " rows"] | None, dtype: jnp.dtype
    ) -> "Summary":
        n_rows = count_rows(values)
        one, valid = jnp.ones((), dtype), jnp.array(True)
        if weights is None:
            return cls(one * float(n_rows), one, one, take(values, 0), valid, None, n_rows)
        positive, total = weights > 0, jnp.sum(weights)
        return cls(
            total_weight=total,
            lightest=jnp.min(jnp.where(positive, weights, jnp.inf)),
            mean_weight=total / jnp.sum(positive).astype(dtype),
            stand_in=take(values, jnp.argmax(positive)),
            valid=jnp.all(weights >= 0) & (total > 0) & jnp.isfinite(total),
            survey=None,
            n_rows=n_rows,
        )


class Rows(eqx.Module):
    """Checked data, as `prepare` returns it: a pytree with one leading row axis, and weights."""

    values: PyTree
    weights: Float[Array, " rows"] | None
    summary: Summary
    labels: Int[Array, " rows"] | None = None  # each row's known component, or -1

    def __len__(self) -> int:
        return count_rows(self.values)

    @property
    def dtype(self) -> jnp.dtype:
        """The floating-point type of the fit."""
        return self.summary.total_weight.dtype

    @property
    def width(self) -> int:
        """The numbers in one row."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.values))

    def dense_weights(self) -> Float[Array, " rows"]:
        return jnp.ones(len(self), self.dtype) if self.weights is None else self.weights

    def subset(self, index: Int[Array, " subset"], present: Bool[Array, " subset"]) -> "Rows":
        """The rows at `index`, with weight 0 where `present` is false."""

        def gather(leaf: Array) -> Array:
            return jnp.take(leaf, index, axis=0, mode="clip")

        weights = present.astype(self.dtype)
        if self.weights is not None:
            weights = weights * gather(self.weights)
        values, labels = jax.tree.map(gather, (self.values, self.labels))
        return replace(self, values=values, weights=weights, labels=labels)

    def thinned(self, most: int) -> "Rows":
        """At most `most` evenly spaced rows."""
        every = slice(None, None, -(-len(self) // most))
        return Rows(
            *take((self.values, self.weights), every), self.summary, take(self.labels, every)
        )


def count_rows(values: PyTree) -> int:
    return jax.tree.leaves(values)[0].shape[0]
