"""The data of a fit, and what its model has measured there."""

import math
from collections.abc import Hashable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.origins import Origin
from blockem_jax.data.sources.base import Source, count_rows
from blockem_jax.data.sources.memory import InMemory, subset
from blockem_jax.data.sources.padded import Padded
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.records import Record


class Data(Record):
    """Rows, and facts about the whole data set, which every part of it keeps."""

    source: Source
    total_weight: Float[Array, ""]
    lightest: Float[Array, ""]  # the least positive weight
    mean_weight: Float[Array, ""]  # over rows of positive weight
    stand_in: PyTree  # a valid row, which replaces those of weight 0
    valid: Bool[Array, ""]  # False if a check failed where no error could be raised
    total_rows: int = eqx.field(static=True, kw_only=True)
    origin: Origin | None = eqx.field(default=None, kw_only=True)

    @staticmethod
    def of(source: Source) -> "Data":
        (values, weights, _), n_rows = source.batch, source.n_rows
        one = jnp.ones((), source.dtype)
        if weights is None:
            first = _row_at(values, jnp.int32(0))
            return Data(
                source, one * float(n_rows), one, one, first, jnp.array(True), total_rows=n_rows
            )
        positive, total = weights > 0, jnp.sum(weights)
        return Data(
            source,
            total_weight=total,
            lightest=jnp.min(jnp.where(positive, weights, jnp.inf)),
            mean_weight=total / jnp.sum(positive).astype(source.dtype),
            stand_in=_row_at(values, jnp.argmax(positive)),
            valid=jnp.all(weights >= 0) & (total > 0) & jnp.isfinite(total),
            total_rows=n_rows,
        )

    def __len__(self) -> int:
        return self.source.n_rows

    @property
    def values(self) -> PyTree:
        """Arrays with one leading row axis. A stream has none: use `fold`."""
        return self.source.batch.values

    @property
    def weights(self) -> Float[Array, " rows"] | None:
        return self.source.batch.weights

    @property
    def labels(self) -> Int[Array, " rows"] | None:
        """Each row's known component, or -1."""
        return self.source.batch.labels

    @property
    def dtype(self) -> np.dtype:
        """The floating-point type of the fit."""
        return self.source.dtype

    @property
    def width(self) -> int:
        """The numbers in one row."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.source.held.values))

    def dense_weights(self) -> Float[Array, " rows"]:
        return jnp.ones(len(self), self.dtype) if self.weights is None else self.weights

    def bare(self) -> Self:
        """Without the origin, which only the host needs, and which would compile anew."""
        return replace(self, origin=None)

    def on(self, source: Source) -> Self:
        """Some of the rows, with the facts of all."""
        return replace(self, source=source)

    def edited(self, **fields: object) -> Self:
        """With other `values`, `weights` or `labels`."""
        return self.on(replace(self.source, held=self.source.batch._replace(**fields)))

    def recounted(self) -> Self:
        """These rows as a data set of their own."""
        alone = Data.of(self.source)
        return replace(self, **vars(alone) | {"valid": alone.valid & self.valid})

    def subset(self, index: Int[Array, " few"], present: Bool[Array, " few"]) -> Self:
        """The rows at `index`, with weight 0 where `present` is false."""
        return self.on(subset(self.source, index, present))

    def gathered(self, index: Int[Array, " few"]) -> Self:
        """A few of the rows that are held, on every device."""
        return self.on(InMemory(self.source.everywhere(take(self.source.held, index)), self.dtype))

    def thinned(self, most: int) -> Self:
        """At most `most` evenly spaced rows."""
        n_held = count_rows(self.source.held)
        if n_held <= most and isinstance(self.source, InMemory):
            return self
        if isinstance(self.source, Padded):
            index = jnp.arange(most, dtype=jnp.int32) * -(-self.source.count // most)
            return self.subset(index, index < self.source.count)
        return self.gathered(jnp.arange(0, n_held, -(-n_held // most), jnp.int32))

    def part(self, name: str) -> Self:
        """The same rows, with only one entry of their dictionary of values."""
        return replace(self, source=self.source.part(name), stand_in=self.stand_in[name])


class Rows(Data):
    """Checked data, as `prepare` returns it and an M-step is given it.

    `len(rows)` counts the rows, and `bem.fold` reads them. Unless they are streamed, `values`,
    `weights` and `labels` hold them all.
    """

    survey: PyTree  # what the model measured: see `Schema.survey`
    # The structure of that model. Any other checks and measures the rows for itself.
    checked_for: Hashable = eqx.field(static=True)


def measured(data: Data, survey: PyTree, checked_for: Hashable) -> Rows:
    return Rows(**vars(data), survey=survey, checked_for=checked_for)


def _row_at(values: PyTree, index: Int[Array, ""]) -> PyTree:
    """As a gather: a slice would bring all the rows of a sharded array to every device."""
    return jax.tree.map(
        lambda leaf: jnp.take(leaf, jnp.stack([index] * 2), 0, mode="clip")[0], values
    )
