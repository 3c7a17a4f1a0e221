"""Gaussians whose columns are independent."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.registry import saveable
from blockem_jax.families.base import Columns, Evidence, Gain, Traits
from blockem_jax.families.gaussian.base import AbstractGaussian, Target, read_parameters, read_ridge
from blockem_jax.families.gaussian.centred import CentredDiagonal
from blockem_jax.families.gaussian.fast import FastDiagonal
from blockem_jax.families.gaussian.missing import MissingDiagonal
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import log_peak
from blockem_jax.families.gaussian.wide_diagonal import WideDiagonal
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent
from blockem_jax.families.priors import NormalInverseGamma, require_prior
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import grown, log_gap

_MOST_TURNED_CPU_COLUMNS = 47


class _AxisAligned(AbstractGaussian):
    mean: ByColumn
    variance: Array
    min_variance: ByColumn | None
    ridge: PerComponent | None
    tied: bool = eqx.field(static=True)
    variance_axes: ClassVar[int]

    def __init__(
        self,
        mean: Numbers,
        variance: Numbers,
        min_variance: Numbers | None = None,
        *,
        ridge: Numbers | None = None,
        tied: bool = False,
        prior: NormalInverseGamma | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        name, self.tied = type(self).__name__, bool(tied)
        self.mean, self.variance, self.min_variance = read_parameters(
            name, mean, variance, "variance", self.variance_axes, min_variance, tied
        )
        self.ridge = read_ridge(ridge, self.mean)
        if prior is not None:
            stack = self.mean.shape[:-1]
            prior = require_prior(prior, NormalInverseGamma, name).spread(
                self.mean.dtype,
                mean=self.mean.shape,
                strength=stack,
                shape=stack,
                scale=self.variance.shape,
            )
        self._configure(prior, missing, columns)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"mean": self.dim, "variance": self.dim**self.variance_axes}

    def _prior_rows(self) -> tuple[PerComponent, ByColumn]:
        sharing = self.dim ** (1 - self.variance_axes)
        scale = replace(self, variance=self.prior.scale).column_variance
        return 2 * (self.prior.shape + 1) / sharing, 2 * scale / sharing

    @classmethod
    @abc.abstractmethod
    def _tie(cls, variance: ByColumn, floor: ByColumn) -> tuple[Array, Array]:
        """The family's `variance` field and its floor, from one of each for every column."""

    @classmethod
    def _spread_from(cls, variance: Any) -> Any:
        return cls._tie(variance, variance)[0]

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        noise = jax.random.normal(key, (len(labels), self.dim), self.mean.dtype)
        return self.mean[labels] + jnp.sqrt(self.column_variance)[labels] * noise

    def kernel(self, log_weights: PerComponent) -> Kernel:
        kind = MissingDiagonal if self.missing else CentredDiagonal
        return kind(self.mean, log_weights, self.column_variance**-0.5)

    def fast_kernel(self, log_weights: PerComponent, survey: Survey) -> Kernel | None:
        if self.missing:
            return None
        fast = FastDiagonal.of(self.mean, self.column_variance, log_weights, survey)
        is_wide = hardware.on_cpu() and self.dim > _MOST_TURNED_CPU_COLUMNS
        return WideDiagonal(fast) if is_wide else fast

    def _floored(self, mean: ByColumn, variance: ByColumn, survey: Survey) -> Self:
        variance = jnp.maximum(*self._tie(variance, self._floor(mean, survey)))
        return replace(self, mean=mean, variance=variance)

    def _maximise(self, target: Target, evidence: Evidence) -> Self:
        return self._floored(target.moments.mean, target.moments.covariance, evidence.survey)

    def whiten(self, change: Self, survey: Survey) -> tuple[ByColumn, ByColumn]:
        variance = self.column_variance
        return change.mean / jnp.sqrt(variance), change.column_variance / variance / 2**0.5

    def moved(self, change: Self, survey: Survey) -> Self:
        mean, variance = (
            self.mean + change.mean,
            grown(self.column_variance, change.column_variance),
        )
        # A component that a floor holds would only be thrown off the rows that it sits on.
        held = self.column_variance <= 4 * self._resolution(self.mean, survey)
        mean, variance = (
            jnp.where(held, self.mean, mean),
            jnp.where(held, self.column_variance, variance),
        )
        return self._floored(mean, variance, survey)

    def _count_floored(self, moments: Moments, survey: Survey) -> Int[Array, " components"]:
        variance, floor = self._tie(moments.covariance, self._floor(moments.mean, survey))
        return jnp.sum((variance <= floor).reshape(len(floor), -1), axis=1, dtype=jnp.int32)

    def _q(self, target: Target) -> PerComponent:
        moments, pull, variance = target.moments, target.pull[:, None], self.column_variance
        misfit = (moments.covariance + pull * (moments.mean - self.mean) ** 2) / variance
        return moments.count * (log_peak(variance**-0.5) - jnp.sum(misfit, axis=1) / 2)

    def _q_gain(self, candidate: Self, target: Target) -> Gain:
        moments, pull = target.moments, target.pull[:, None]
        old, new = self.column_variance, candidate.column_variance
        progress = log_gap(new, old) + pull * (moments.mean - self.mean) ** 2 / old
        # Both of these are 0 for the unconstrained maximiser.
        shortfall = (moments.covariance - new) / new * ((new - old) / old)
        miss = pull * (moments.mean - candidate.mean) ** 2 / new
        half = moments.count / 2
        return (
            half * jnp.sum(progress + shortfall - miss, axis=1),
            half * jnp.sum(progress + jnp.abs(shortfall) + miss, axis=1),
        )


@saveable
class DiagonalGaussian(_AxisAligned):
    """Gaussians with one variance for each column.

        DiagonalGaussian(mean=[[0.0, 0.0], [5.0, 5.0]], variance=[[1.0, 2.0], [1.0, 1.0]])

    Both `mean` and `variance` have shape (components, columns).
    `prior` is a `NormalInverseGamma`. `min_variance`, `ridge`, `tied`, `missing` and `columns` are
    as in `Gaussian`.
    """

    variance_axes: ClassVar[int] = 1

    @property
    def column_variance(self) -> ByColumn:
        return self.variance

    @property
    def traits(self) -> Traits:
        return super().traits._replace(by_column=True)

    @classmethod
    def _tie(cls, variance: ByColumn, floor: ByColumn) -> tuple[Array, Array]:
        return variance, floor

    def project(self, survey: Survey) -> Self:
        constant = survey.constant[None]
        mean = jnp.where(constant, survey.centre[None], self.mean)
        return self._floored(mean, jnp.where(constant, 0, self.variance), survey)


@saveable
class SphericalGaussian(_AxisAligned):
    """Gaussians with one variance for all columns.

        SphericalGaussian(mean=[[0.0, 0.0], [5.0, 5.0]], variance=[1.0, 2.0])

    `mean` has shape (components, columns), and `variance` (components,).
    `prior` is a `NormalInverseGamma`. `min_variance`, `ridge`, `tied`, `missing` and `columns` are
    as in `Gaussian`.
    """

    variance_axes: ClassVar[int] = 0

    @property
    def traits(self) -> Traits:
        return super().traits._replace(shares_units=True)

    @property
    def column_variance(self) -> ByColumn:
        return jnp.broadcast_to(self.variance[..., None], self.mean.shape)

    @classmethod
    def _tie(cls, variance: ByColumn, floor: ByColumn) -> tuple[Array, Array]:
        return variance.mean(axis=1), floor.max(axis=1)

    def _floor(self, mean: ByColumn, survey: Survey) -> ByColumn:
        # A constant column is fitted exactly, so its resolution need not hold the others up.
        idle = (survey.constant & ~jnp.all(survey.constant))[None]
        floor = jnp.where(idle, 0, self._resolution(mean, survey))
        return self._at_least_minimum(floor, survey)

    def _on_grid(self, moments: Moments, survey: Any) -> Int[Array, " components"]:
        return jnp.zeros(len(moments.count), jnp.int32)  # one variance is held in all columns

    def project(self, survey: Survey) -> Self:
        _, floor = self._tie(self.column_variance, self._floor(self.mean, survey))
        return replace(self, variance=jnp.maximum(self.variance, floor))
