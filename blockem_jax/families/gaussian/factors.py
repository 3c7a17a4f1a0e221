"""The pass over factor analysers: a diagonal Gaussian's, and one more product each way."""

import abc
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from blockem_jax.families.gaussian.fast import FastDiagonal
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.wide_diagonal import WideDiagonal
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.merging import Statistics
from blockem_jax.numerics.products import inner_products, linear_scores, product

Loadings = Float[Array, "components dim rank"]
ByFactor = Float[Array, "components rank tile"]


class Joint(Statistics):
    """The expected moments of the columns and the factors."""

    columns: Moments  # with only the diagonal of their scatter
    factors: Moments
    cross: Loadings  # the scatter between the two

    def _cross_about(self, mean: ByColumn, factor_mean: Array) -> Loadings:
        gap = self.columns.count[..., None] * (self.columns.mean - mean)
        return self.cross + gap[..., None] * (self.factors.mean - factor_mean)[..., None, :]

    def about(self, mean: ByColumn) -> "Joint":
        """As if the rows had this mean, and their factors 0."""
        zero = jnp.zeros_like(self.factors.mean)
        return Joint(
            self.columns.about(mean), self.factors.about(zero), self._cross_about(mean, zero)
        )

    def merge(self, other: Self) -> Self:
        columns, factors = self.columns.merge(other.columns), self.factors.merge(other.factors)
        own, others = (part._cross_about(columns.mean, factors.mean) for part in (self, other))
        return type(self)(columns, factors, own + others)

    def scale(self, factor: ArrayLike) -> Self:
        return type(self)(
            self.columns.scale(factor), self.factors.scale(factor), self.cross * factor
        )


class _FactorKernel(Kernel):
    """By Woodbury's identity, a score is that of the noise plus what the factors explain."""

    noise: Kernel
    # From a row's offset to its expected factors, in units of their posterior deviation.
    projection: Float[Array, "components rank dim"]
    whitener: Float[Array, "components rank rank"]  # of the factors' posterior precision
    error: PerComponent

    @abc.abstractmethod
    def _projected(self, features: Array) -> ByFactor: ...

    @abc.abstractmethod
    def _cross(self, features: Array, pulls: ByFactor) -> Float[Array, "components rank dim"]:
        """Sums of `pulls` times the columns, about the origin that `noise` uses."""

    def part(self, index: Array) -> Self:
        return replace(take(replace(self, noise=None), index), noise=self.noise.part(index))

    def features(self, values: PyTree) -> Array:
        return self.noise.features(values)

    def scores(self, features: Array) -> Scores:
        return self.noise.scores(features) + jnp.sum(self._projected(features) ** 2, axis=1) / 2

    def sums(self, features: Array, responsibilities: Scores) -> PyTree:
        projected = self._projected(features)
        pulls = projected * responsibilities[:, None]
        return (
            self.noise.sums(features, responsibilities),
            jnp.sum(pulls, axis=2),
            product("kit,kjt->kij", pulls, projected),
            self._cross(features, pulls),
        )

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Joint]:
        own, first, second, cross = sums
        counts, columns = self.noise.statistics(own)
        shift = safe_divide(own[:, 1 : cross.shape[2] + 1], counts[:, None])
        cross = cross.mT - shift[:, :, None] * first[:, None]
        raw = Moments.from_sums(counts, first, second)
        raw = raw.widened(jnp.broadcast_to(counts[:, None], first.shape))  # the posterior's own
        back = self.whitener.mT
        scatter = linalg.symmetrise(linalg.sandwich(back, raw.scatter))
        factors = Moments(counts, linalg.matvec(back, raw.mean), scatter)
        return counts, Joint(columns, factors, linalg.matmul(cross, self.whitener))

    def rounding(self) -> PerComponent:
        return self.error + self.noise.rounding()

    def doubtful(self) -> Array | bool:
        return self.noise.doubtful()


class FastFactors(_FactorKernel):
    """On the features of the noise's fast kernel, so that all components share each product."""

    noise: FastDiagonal | WideDiagonal
    offset: ByColumn  # of the mean from their centre

    @property
    def width(self) -> tuple[int, int]:
        return self.noise.width[0], 2 + 2 * self.whitener.shape[-1]

    def _projected(self, features: PyTree) -> ByFactor:
        size, rank, dim = self.projection.shape
        flat = linear_scores(self.projection.reshape(-1, dim), self.noise.offsets(features))
        return flat.reshape(size, rank, -1) - linalg.matvec(self.projection, self.offset)[..., None]

    def _cross(self, features: PyTree, pulls: ByFactor) -> Array:
        flat = inner_products(pulls.reshape(-1, pulls.shape[2]), self.noise.offsets(features))
        return flat.reshape(self.projection.shape)


class CentredFactors(_FactorKernel):
    mean: ByColumn

    @property
    def width(self) -> tuple[int, int]:
        return self.noise.width[0], 2 + sum(self.projection.shape[-2:])

    def _offsets(self, features: Array) -> Float[Array, "components dim tile"]:
        return features[None, 1:] - self.mean[:, :, None]

    def _projected(self, features: Array) -> ByFactor:
        return product("kqd,kdt->kqt", self.projection, self._offsets(features))

    def _cross(self, features: Array, pulls: ByFactor) -> Array:
        return product("kqt,kdt->kqd", pulls, self._offsets(features))
