"""Poisson counts and exponential waiting times, whose rates are events over exposure."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data
from blockem_jax.families.base import Columns, Evidence, Gain, Traits, ones_for
from blockem_jax.families.builtin import can_be_squared, is_count, not_positive, read_alike
from blockem_jax.families.exponential import ExponentialFamily, Terms, Totals
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.families.priors import GammaPrior, require_prior
from blockem_jax.families.protocols import Floored
from blockem_jax.families.survey import Survey
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import grown, safe_divide, safe_log, weighted
from blockem_jax.numerics.special import best_rate, log_factorial, poisson_log_prob, rate_gain


class _Rates(ExponentialFamily):
    rate: ByColumn
    main: ClassVar[str] = "rate"

    def __init__(
        self,
        rate: Numbers,
        *,
        prior: GammaPrior | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        (self.rate,) = read_alike(rate=rate)
        if prior is not None:
            prior = require_prior(prior, GammaPrior, type(self).__name__)
            prior = prior.spread_evenly(self.rate.dtype, self.rate.shape)
        self._configure(prior, missing, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones, columns=columns, **options)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"rate": self.dim}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(least_rows=1, by_column=True)

    @abc.abstractmethod
    def _observed(self, evidence: Evidence) -> tuple[ByColumn, ByColumn]:
        """The events, and the exposure in which they came."""

    def _posterior(self, evidence: Evidence) -> tuple[ByColumn, ByColumn]:
        events, exposure = self._observed(evidence)
        if self.prior is None:
            return events, exposure
        return events + (self.prior.shape - 1), exposure + self.prior.rate

    def m_step(self, evidence: Evidence) -> Self:
        events, exposure = self._posterior(evidence)
        return replace(self, rate=best_rate(events, exposure, self.rate))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        gain, size = rate_gain(self.rate, candidate.rate, *self._posterior(evidence))
        return jnp.sum(gain, axis=1), jnp.sum(size, axis=1)

    def log_prior(self) -> PerComponent:
        prior = self.prior
        return jnp.sum(weighted(prior.shape - 1, safe_log(self.rate)) - prior.rate * self.rate, 1)

    def moved(self, change: Self, survey: PyTree) -> Self:
        return replace(self, rate=jnp.where(self.rate > 0, grown(self.rate, change.rate), 0))


@saveable
class Poisson(_Rates):
    """Independent counts, with a `rate` of shape (components, columns).

    `prior` is a `GammaPrior`. `missing` and `columns` are as in `Family`.
    """

    support: ClassVar[str] = "whole numbers from 0 up"
    can_cancel: ClassVar[bool] = True

    def supports(self, values: Array) -> Array:
        return is_count(values) & can_be_squared(values)

    def terms(self, cells: Array) -> tuple[Terms, Array]:
        return [jnp.ones_like(cells), cells], -log_factorial(cells)

    def natural(self) -> Totals:
        return jnp.stack([-self.rate, safe_log(self.rate)], axis=1)

    def magnitude(self, survey: PyTree) -> ByColumn:
        return self.rate * jnp.log1p(self.rate)

    def cell_log_probs(self, cells: Array) -> Array:
        return poisson_log_prob(cells, self.rate)

    def _observed(self, evidence: Evidence) -> tuple[ByColumn, ByColumn]:
        return evidence.statistics[:, 1], evidence.statistics[:, 0]

    def for_unseen_rows(self, fallback: Self, share: PerComponent) -> Self:
        return replace(self, rate=self.rate + share[..., None] * (fallback.rate - self.rate))

    def whiten(self, change: Self, survey: PyTree) -> ByColumn:
        return change.rate / jnp.sqrt(jnp.maximum(self.rate, 1e-6))

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        return jax.random.poisson(key, self.rate[labels]).astype(self.rate.dtype)

    def faults(self) -> Faults:
        message = "The rate of component {index} is negative. Make every rate 0 or more."
        return {message: self.rate < 0}


@saveable
class Exponential(_Rates, Floored):
    """Independent waiting times, with a `rate` of shape (components, columns).

    `prior` is a `GammaPrior`. `missing` and `columns` are as in `Family`.
    """

    support: ClassVar[str] = "numbers from 0 up"

    def supports(self, values: Array) -> Array:
        return (values >= 0) & can_be_squared(values)

    def terms(self, cells: Array) -> tuple[Terms, float]:
        return [jnp.ones_like(cells), cells], 0.0

    def natural(self) -> Totals:
        return jnp.stack([jnp.log(self.rate), -self.rate], axis=1)

    def cell_log_probs(self, cells: Array) -> Array:
        return jnp.log(self.rate) - self.rate * cells

    def survey(self, rows: Data | None) -> Survey | None:
        return None if rows is None else Survey.of_rows(rows, full=False)

    def _least_total(self, evidence: Evidence) -> ByColumn:
        """A component on exact zeros would otherwise have an infinite rate."""
        floor = evidence.survey.variance_floor(jnp.zeros_like(self.rate))
        return evidence.statistics[:, 0] * jnp.maximum(
            jnp.sqrt(floor), evidence.survey.grid.distance
        )

    def project(self, survey: Survey) -> Self:
        if survey.grid.step is None:
            return self
        least = jnp.asarray(survey.grid.distance)
        return replace(
            self,
            rate=jnp.where(
                self.rate * least > 1, safe_divide(jnp.ones_like(least), least), self.rate
            ),
        )

    def moved(self, change: Self, survey: Survey) -> Self:
        return super().moved(change, survey).project(survey)

    def _observed(self, evidence: Evidence) -> tuple[ByColumn, ByColumn]:
        totals = evidence.statistics
        return totals[:, 0], jnp.maximum(totals[:, 1], self._least_total(evidence))

    def m_step(self, evidence: Evidence) -> Self:
        rate = super().m_step(evidence).rate
        return replace(self, rate=jnp.where(rate > 0, rate, self.rate))

    def floored_directions(self, evidence: Evidence) -> tuple[Array, Array]:
        low = (evidence.statistics[:, 1] < self._least_total(evidence)) & (self.prior is None)
        return jnp.sum(low, axis=1, dtype=jnp.int32), jnp.sum(low.all(axis=0), dtype=jnp.int32)

    def whiten(self, change: Self, survey: PyTree) -> ByColumn:
        return safe_divide(change.rate, self.rate)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        rate = self.rate[labels]
        return jax.random.exponential(key, rate.shape, rate.dtype) / rate

    def faults(self) -> Faults:
        return not_positive("rate", self.rate)
