"""Gaussians whose columns are independent."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.families.base import Evidence
from blockem_jax.families.gaussian.base import AbstractGaussian, read_parameters
from blockem_jax.families.gaussian.centred import CentredDiagonal
from blockem_jax.families.gaussian.fast import FastDiagonal
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.survey import Survey
from blockem_jax.families.gaussian.terms import ByColumn, log_peak
from blockem_jax.families.kernel import PerComponent
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import grown, log_gap


class _AxisAligned(AbstractGaussian):
    variance: eqx.AbstractVar[Array]

    @classmethod
    @abc.abstractmethod
    def _tie(cls, variance: ByColumn, floor: ByColumn) -> tuple[Array, Array]:
        """The family's `variance` field and its floor, from one of each for every column."""

    @classmethod
    def _from_column_variance(cls, mean: ByColumn, variance: ByColumn, min_variance: Any) -> Self:
        return cls(mean, cls._tie(variance, variance)[0], min_variance)

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        variance = self.column_variance
        return log_peak(variance**-0.5) - jnp.sum((row - self.mean) ** 2 / variance) / 2

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        noise = jax.random.normal(key, (len(labels), self.dim), self.mean.dtype)
        return self.mean[labels] + jnp.sqrt(self.column_variance)[labels] * noise

    def kernel(self, log_weights: PerComponent) -> CentredDiagonal:
        return CentredDiagonal(self.mean, log_weights, self.column_variance**-0.5)

    def fast_kernel(self, log_weights: PerComponent, survey: Survey) -> FastDiagonal:
        return FastDiagonal.of(self.mean, self.column_variance, log_weights, survey)

    def _floored(self, mean: ByColumn, variance: ByColumn, survey: Survey) -> Self:
        variance = jnp.maximum(*self._tie(variance, self._floor(mean, survey)))
        return replace(self, mean=mean, variance=variance)

    def m_step(self, evidence: Evidence) -> Self:
        moments = evidence.statistics
        return self._floored(moments.mean, moments.covariance, evidence.survey)

    def whiten(self, change: Self) -> tuple[ByColumn, ByColumn]:
        variance = self.column_variance
        return change.mean / jnp.sqrt(variance), change.column_variance / variance / 2**0.5

    def moved(self, change: Self, survey: Survey) -> Self:
        mean, variance = (
            self.mean + change.mean,
            grown(self.column_variance, change.column_variance),
        )
        # A component that a floor holds would only be thrown off the rows that it sits on.
        held = self.column_variance <= 4 * survey.variance_floor(self.mean)
        mean, variance = (
            jnp.where(held, self.mean, mean),
            jnp.where(held, self.column_variance, variance),
        )
        return self._floored(mean, variance, survey)

    def _count_floored(self, moments: Moments, survey: Survey) -> Int[Array, " components"]:
        variance, floor = self._tie(moments.covariance, self._floor(moments.mean, survey))
        return jnp.sum((variance <= floor).reshape(len(floor), -1), axis=1, dtype=jnp.int32)

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        moments, variance = evidence.statistics, candidate.column_variance
        misfit = (moments.covariance + (moments.mean - candidate.mean) ** 2) / variance
        return evidence.counts * (log_peak(variance**-0.5) - jnp.sum(misfit, axis=1) / 2)

    def q_gain(self, candidate: Self, evidence: Evidence) -> tuple[PerComponent, PerComponent]:
        moments, old, new = evidence.statistics, self.column_variance, candidate.column_variance
        progress = log_gap(new, old) + (moments.mean - self.mean) ** 2 / old
        # Both of these are 0 for the unconstrained maximiser.
        shortfall = (moments.covariance - new) / new * ((new - old) / old)
        miss = (moments.mean - candidate.mean) ** 2 / new
        half = evidence.counts / 2
        return (
            half * jnp.sum(progress + shortfall - miss, axis=1),
            half * jnp.sum(progress + jnp.abs(shortfall) + miss, axis=1),
        )


class DiagonalGaussian(_AxisAligned):
    """Gaussians with one variance for each column.

        DiagonalGaussian(mean=[[0.0, 0.0], [5.0, 5.0]], variance=[[1.0, 2.0], [1.0, 1.0]])

    `min_variance` (one number, or one for each column) keeps fits from going narrower.
    """

    mean: ByColumn
    variance: ByColumn
    min_variance: ByColumn | None

    def __init__(self, mean: Any, variance: Any, min_variance: Any = None) -> None:
        self.mean, self.variance, self.min_variance = read_parameters(
            type(self).__name__, mean, variance, "variance", 1, min_variance
        )

    @property
    def column_variance(self) -> ByColumn:
        return self.variance

    @property
    def n_parameters(self) -> int:
        return 2 * self.dim

    @classmethod
    def _tie(cls, variance: ByColumn, floor: ByColumn) -> tuple[Array, Array]:
        return variance, floor

    def project(self, survey: Survey) -> Self:
        constant = survey.constant[None]
        mean = jnp.where(constant, survey.centre[None], self.mean)
        return self._floored(mean, jnp.where(constant, 0, self.variance), survey)


class SphericalGaussian(_AxisAligned):
    """Gaussians with one variance for all columns.

        SphericalGaussian(mean=[[0.0, 0.0], [5.0, 5.0]], variance=[1.0, 2.0])

    `min_variance` keeps fits from going narrower.
    """

    mean: ByColumn
    variance: PerComponent
    min_variance: ByColumn | None
    shares_units: ClassVar[bool] = True

    def __init__(self, mean: Any, variance: Any, min_variance: Any = None) -> None:
        self.mean, self.variance, self.min_variance = read_parameters(
            type(self).__name__, mean, variance, "variance", 0, min_variance
        )

    @property
    def column_variance(self) -> ByColumn:
        return jnp.broadcast_to(self.variance[..., None], self.mean.shape)

    @property
    def n_parameters(self) -> int:
        return self.dim + 1

    @classmethod
    def _tie(cls, variance: ByColumn, floor: ByColumn) -> tuple[Array, Array]:
        return jnp.mean(variance, axis=1), jnp.max(floor, axis=1)

    def _floor(self, mean: ByColumn, survey: Survey) -> ByColumn:
        # A constant column is fitted exactly, so its resolution need not hold the others up.
        idle = (survey.constant & ~jnp.all(survey.constant))[None]
        floor = jnp.where(idle, 0, survey.variance_floor(mean))
        return floor if self.min_variance is None else jnp.maximum(floor, self.min_variance)

    def project(self, survey: Survey) -> Self:
        _, floor = self._tie(self.column_variance, self._floor(self.mean, survey))
        return replace(self, variance=jnp.maximum(self.variance, floor))
