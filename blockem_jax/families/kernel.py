"""The form in which a stack of components scores tiles and gathers statistics."""

import abc
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from blockem_jax.numerics.control import lane_max, replace, take
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.products import inner_products, linear_scores, product
from blockem_jax.numerics.records import Record

Scores = Float[Array, "components tile"]
PerComponent = Float[Array, " components"]
ByColumn = Float[Array, "components dim"]

# In nats. Scores that a narrower type would leave worse than this keep the wide one.
MOST_NARROW_ERROR = 0.05


class Kernel(Record):
    """Whatever can be worked out from the parameters once, ahead of a pass over the rows."""

    @property
    @abc.abstractmethod
    def width(self) -> tuple[int, int]:
        """Numbers held for each row: once, and again for each component."""

    def features(self, values: PyTree) -> PyTree:
        """The part of a tile's work that all components share."""
        return values

    @abc.abstractmethod
    def scores(self, features: PyTree) -> Scores:
        """Log weight plus log density."""

    @abc.abstractmethod
    def sums(self, features: PyTree, responsibilities: Scores) -> PyTree:
        """Totals that can be merged across the tiles of this pass."""

    @abc.abstractmethod
    def statistics(self, sums: PyTree) -> tuple[PerComponent, PyTree]:
        """Each component's total responsibility, and its statistics."""

    def narrow_scores(self, features: PyTree, dtype: jnp.dtype) -> Scores:
        """`scores` worked out in a narrower type, where that leaves them some digits."""
        return self.scores(features)

    def part(self, index: Array) -> Self:
        """The kernel of the components at `index`."""
        return take(self, index)

    def rounding(self) -> PerComponent | float:
        """The rounding error of a typical score, beyond that of its own magnitude."""
        return 0.0

    def doubtful(self) -> Bool[Array, " components"] | bool:
        """The components for which a fast kernel would cancel too much."""
        return False


class LinearKernel(Kernel):
    """An exponential family, whose pass is two matrix products a tile."""

    natural: Float[Array, "components features"]
    accurate: Bool[Array, " components"]  # False where the products would cancel too much
    error: PerComponent
    survey: PyTree  # the only field without a component axis

    def part(self, index: Array) -> Self:
        return replace(take(replace(self, survey=None), index), survey=self.survey)

    @property
    def width(self) -> tuple[int, int]:
        return self.natural.shape[-1], 2

    def scores(self, features: Float[Array, "features tile"]) -> Scores:
        return linear_scores(self.natural, features)

    def narrow_scores(self, features: Float[Array, "features tile"], dtype: jnp.dtype) -> Scores:
        def narrowly() -> Scores:
            natural = jnp.maximum(self.natural, float(jnp.finfo(dtype).min) / 2).astype(dtype)
            return product("kf,ft->kt", natural, features.astype(dtype)).astype(features.dtype)

        error = jnp.max(self.error) * float(jnp.finfo(dtype).eps) / epsilon(features)
        return jax.lax.cond(
            lane_max(error > MOST_NARROW_ERROR), lambda: self.scores(features), narrowly
        )

    def sums(
        self, features: Float[Array, "features tile"], responsibilities: Scores
    ) -> Float[Array, "components features"]:
        return inner_products(responsibilities, features, of_shares=True)

    def rounding(self) -> PerComponent:
        return self.error

    def doubtful(self) -> Bool[Array, " components"]:
        return ~self.accurate


def with_log_weights(
    natural: Float[Array, "components features"], log_weights: PerComponent
) -> Float[Array, "components features"]:
    """Add the log weights to the constant feature, keeping infinities out of the product."""
    absent = jnp.isneginf(log_weights)
    natural = jnp.where(absent[:, None], 0, natural)
    return natural.at[:, 0].add(jnp.where(absent, jnp.finfo(natural.dtype).min / 2, log_weights))


class RowKernel(Kernel):
    """Any family, from its functions of one component and one row."""

    components: PyTree
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        return 0, 2 + sum(self.components.parameter_counts.values())

    def _each(self, function: Callable[[PyTree, PyTree], PyTree], values: PyTree) -> PyTree:
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(self.components, values)

    def scores(self, features: PyTree) -> Scores:
        return self.log_weights[:, None] + self._each(type(self.components).log_prob, features)

    def narrow_scores(self, features: PyTree, dtype: jnp.dtype) -> Scores:
        components, values = jax.tree.map(
            lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf,
            (self.components, features),
        )
        densities = replace(self, components=components)._each(type(components).log_prob, values)
        return self.log_weights[:, None] + densities.astype(self.log_weights.dtype)

    def sums(self, features: PyTree, responsibilities: Scores) -> PyTree:
        sufficient = type(self.components).sufficient
        totals = jax.tree.map(
            lambda leaf: product(
                "kt,kt...->k...", responsibilities, leaf.astype(responsibilities.dtype)
            ),
            sufficient and self._each(sufficient, features),
        )
        return jnp.sum(responsibilities, axis=1), totals

    def statistics(self, sums: PyTree) -> tuple[PerComponent, PyTree]:
        return sums
