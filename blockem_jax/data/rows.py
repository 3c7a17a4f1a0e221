"""Weighted rows on the device."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.arrays import on_device
from blockem_jax.data.shards import Split
from blockem_jax.numerics.control import replace, take

T = TypeVar("T")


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
            return cls(
                one * float(n_rows), one, one, row_at(values, jnp.int32(0)), valid, None, n_rows
            )
        positive, total = weights > 0, jnp.sum(weights)
        return cls(
            total_weight=total,
            lightest=jnp.min(jnp.where(positive, weights, jnp.inf)),
            mean_weight=total / jnp.sum(positive).astype(dtype),
            stand_in=row_at(values, jnp.argmax(positive)),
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
    # A `Feed`, if the rows are streamed. The fields above then hold only a sample of them.
    feed: Any = None
    split: Split | None = eqx.field(default=None, static=True)

    @classmethod
    def unchecked(
        cls, values: PyTree, weights: Any = None, labels: Any = None, split: Split | None = None
    ) -> "Rows":
        """Rows on the device that have no summary yet."""
        values, weights, labels = jax.tree.map(on_device, (values, weights, labels))
        return cls(values, weights, None, labels, split=split)  # type: ignore[arg-type]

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

    def gathered(self, index: Int[Array, " subset"]) -> "Rows":
        """A few of the rows that are in memory, on every device."""
        values, weights, labels = self.everywhere(
            take((self.values, self.weights, self.labels), index)
        )
        return Rows(values, weights, self.summary, labels)

    def thinned(self, most: int) -> "Rows":
        """At most `most` evenly spaced rows."""
        return self.gathered(jnp.arange(0, len(self), -(-len(self) // most), jnp.int32))

    def everywhere(self, tree: T) -> T:
        """`tree` on every device that holds some of the rows."""
        return tree if self.split is None else self.split.everywhere(tree)

    def on_each_shard(self, function: Callable[["Rows", PyTree], T], beside: PyTree = None) -> T:
        """`function` of each device's own rows and part of `beside`, joined on the first axis."""
        if self.split is None:
            return function(self, beside)
        return self.split.on_each(
            lambda values, weights, labels, own: function(
                Rows(values, weights, self.summary, labels), own
            ),
            self.values,
            self.weights,
            self.labels,
            beside,
        )


def row_at(values: PyTree, index: Int[Array, ""]) -> PyTree:
    """As a gather: a slice would bring all the rows of a sharded array to every device."""
    return jax.tree.map(
        lambda leaf: jnp.take(leaf, jnp.stack([index] * 2), 0, mode="clip")[0], values
    )


def count_rows(values: PyTree) -> int:
    return jax.tree.leaves(values)[0].shape[0]
