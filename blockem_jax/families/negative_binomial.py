"""Negative binomial components: Poisson counts whose cells each have a hidden gamma factor.

The M-step is that of parameter-expanded EM. It fits the factors' own mean too, and folds that into
the component's, which then needs only one round.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers, as_parameter, broadcast_parameter
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.families import constraints
from blockem_jax.families.base import Columns, Evidence, Gain, Points, Traits, ones_for
from blockem_jax.families.builtin import TableFamily, can_be_squared, is_count, not_positive
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.families.protocols import Tiled
from blockem_jax.families.survey import overall_moments
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.elementary import epsilon, grown, log_gap, safe_divide
from blockem_jax.numerics.products import inner_products, sum_over_tile
from blockem_jax.numerics.special import (
    after_counts,
    best_rate,
    gamma_shape,
    rate_gain,
    shape_gain,
    stirling,
    stirling_slope,
)

# For each column: its cells, their counts, and of their factors u, u - 1 and u - 1 - log(u).
Totals = Float[Array, "components 4 dim"]
Cells = Float[Array, "dim tile"]

# Poisson data would send the shape to infinity.
_MOST_SHAPE = 1e9
# Any nearer 0, and the ratio of a mean to a shape could underflow.
_LEAST_MEAN = 1e-20


@saveable
class NegativeBinomial(TableFamily, Tiled):
    """Independent counts that vary more than Poisson ones: by `mean + mean**2 / shape`.

    `mean` has the axes (components, columns). So has `shape`, unless it is one number for all.
    `missing` and `columns` are as in `Family`.
    """

    mean: ByColumn
    shape: ByColumn
    main: ClassVar[str] = "mean"
    support: ClassVar[str] = "whole numbers from 0 up"

    def __init__(
        self, mean: Numbers, shape: Numbers, *, missing: bool = False, columns: Columns = None
    ) -> None:
        self.mean = as_parameter(mean, "mean")
        self.shape = broadcast_parameter(shape, "shape", self.mean.shape, self.mean.dtype)
        self._configure(None, missing, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones, ones, columns=columns, **options)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"mean": self.dim, "shape": self.dim}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(by_column=True)

    def supports(self, values: Array) -> Array:
        return is_count(values) & can_be_squared(values)

    def faults(self) -> Faults:
        message = "The mean of component {index} is negative. Make every mean 0 or more."
        return {message: self.mean < 0} | not_positive("shape", self.shape)

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return _Kernel(self, log_weights)

    def _factors(self, totals: Totals) -> tuple[ByColumn, ByColumn, ByColumn]:
        """The hidden factors' mean, and their mean gap: about that, and about 1."""
        cells, _, excess, gap = totals.swapaxes(0, 1)
        level, least = 1 + safe_divide(excess, cells), stirling_slope(self.shape)
        level = jnp.maximum(level, epsilon(level))
        about_one = jnp.where(gap > 0, safe_divide(gap, cells), least)
        about_level = about_one - log_gap(level, jnp.ones_like(level))
        return level, jnp.maximum(about_level, 8 * epsilon(gap) * about_one), about_one

    def m_step(self, evidence: Evidence) -> Self:
        totals = evidence.statistics
        _, about_level, about_one = self._factors(totals)
        is_fixed = jnp.asarray((self.frozen or {}).get("mean", 0)) > 0
        shape = self._bounded(gamma_shape(choose(is_fixed, about_one, about_level)))
        mean = best_rate(totals[:, 1], totals[:, 0], self.mean)
        mean = jnp.where((mean > 0) & (mean < _LEAST_MEAN), _LEAST_MEAN, mean)
        shape = jnp.where((totals[:, 1] > 0) & (totals[:, 3] > 0), shape, self.shape)
        return replace(self, mean=constraints.unless_frozen(self, "mean", mean), shape=shape)

    def _bounded(self, shape: ByColumn) -> ByColumn:
        return jnp.minimum(shape, jnp.where(self.shape > _MOST_SHAPE, self.shape, _MOST_SHAPE))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        """A model stands for many in the expanded family, and Q is the better of two of them."""
        cells, events = evidence.statistics[:, 0], evidence.statistics[:, 1]
        level, about_level, about_one = self._factors(evidence.statistics)

        def gain(mean: ByColumn, gap: ByColumn, extra: ByColumn | float) -> Gain:
            counted = rate_gain(self.mean, mean, events, cells * level)
            shaped = shape_gain(self.shape, candidate.shape, gap)
            rise, size = (a + cells * (b + extra) for a, b in zip(counted, shaped, strict=True))
            return rise, size

        levelled = self.shape * log_gap(level, jnp.ones_like(level))
        plain = gain(candidate.mean, about_one, 0.0)
        wider = gain(candidate.mean / level, about_level, levelled)
        rise, size = choose(wider[0] > plain[0], wider, plain)
        return jnp.sum(rise, axis=1), jnp.sum(size, axis=1)

    def whiten(self, change: Self, survey: PyTree) -> tuple[ByColumn, ByColumn]:
        variance = jnp.maximum(self.mean + self.mean**2 / self.shape, 1e-6)
        return change.mean / jnp.sqrt(variance), change.shape / self.shape / 2**0.5

    def moved(self, change: Self, survey: PyTree) -> Self:
        mean = jnp.where(self.mean > 0, grown(self.mean, change.mean), 0)
        return replace(self, mean=mean, shape=self._bounded(grown(self.shape, change.shape)))

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        factor_key, count_key = jax.random.split(key)
        shape = self.shape[labels]
        factors = jax.random.gamma(factor_key, shape, dtype=shape.dtype) / shape
        return jax.random.poisson(count_key, self.mean[labels] * factors).astype(shape.dtype)

    def points(self, values: Array) -> Points:
        return jnp.log1p(values)  # on which scale the noise is about even

    def around(self, centres: Points, rows: Rows) -> Self:
        overall, _ = overall_moments(rows.values, rows.dense_weights(), full=False)
        return replace(self, mean=jnp.maximum(jnp.expm1(centres), overall[None] / 100))

    def with_pseudo_row(self, statistics: Totals, row_weight: Float[Array, ""]) -> Totals:
        overall = jnp.sum(statistics, axis=0, keepdims=True)
        return statistics + row_weight * safe_divide(overall, overall[:, :1])

    def for_unseen_rows(self, fallback: Self, share: PerComponent) -> Self:
        return replace(self, mean=self.mean + share[..., None] * (fallback.mean - self.mean))


def _log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """log(top / bottom) at the cost of one logarithm, given top - bottom without its rounding."""
    ratio = top / bottom
    is_near = (ratio > 0.5) & (ratio < 2)
    return jnp.log(ratio) + jnp.where(is_near, (difference / bottom - (ratio - 1)) / ratio, 0)


class _Kernel(Kernel):
    family: NegativeBinomial
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        return 4 * self.family.dim, 2 + self.family.dim

    def features(self, values: Float[Array, "tile dim"]) -> tuple[Cells, Cells, Array]:
        """The counts, 1 for each real one, and what they add to every score."""
        is_real = self.family.supports(values.T)
        counts = jnp.where(is_real, values.T, 0)
        some = jnp.maximum(counts, 1)
        base = jnp.where(counts > 0, stirling(some) - jnp.log(some), 0)
        base = jnp.where(is_real | jnp.isnan(values.T), base, -jnp.inf)
        return counts, is_real.astype(counts.dtype), jnp.sum(base, axis=0)

    def _parts(self, counts: Cells) -> tuple[Array, Array, Array, Array]:
        """For each pair: the mean, the shape, the expected factor less 1, and its logarithm."""
        mean, shape, x = self.family.mean[..., None], self.family.shape[..., None], counts[None]
        return (
            mean,
            shape,
            (x - mean) / (shape + mean),
            _log_ratio(shape + x, shape + mean, x - mean),
        )

    def scores(self, features: tuple[Cells, Cells, Array]) -> Scores:
        counts, is_real, base = features
        (mean, shape, _, log_factor), x = self._parts(counts), counts[None]
        some, rate = jnp.maximum(x, 1), jnp.where(mean > 0, mean, 1)
        # In the form of a binomial's deviance, whose terms are no larger than the noise.
        surprise = _log_ratio((shape + some) * rate, (shape + rate) * some, shape * (rate - some))
        cells = stirling(shape) - after_counts(shape, x, slope=False) + shape * log_factor
        cells += jnp.where(x > 0, jnp.where(mean > 0, x * surprise, -jnp.inf), 0)
        total = jnp.sum(jnp.where(is_real[None] > 0, cells, 0), axis=1)
        return self.log_weights[:, None] + base[None] + total

    def sums(self, features: tuple[Cells, Cells, Array], responsibilities: Scores) -> PyTree:
        counts, is_real, _ = features

        def gaps(shares: Scores, counts: Cells, is_real: Cells) -> Array:
            _, shape, excess, log_factor = self._parts(counts)
            series = excess**2 * (1 / 2 - excess * (1 / 3 - excess * (1 / 4 - excess / 5)))
            gap = jnp.where(jnp.abs(excess) < epsilon(excess) ** 0.2, series, excess - log_factor)
            return shares[:, None] * is_real[None] * (gap + after_counts(shape, counts[None], True))

        cells, events = (inner_products(responsibilities, own) for own in (is_real, counts))
        gap = sum_over_tile(gaps, responsibilities, counts, is_real)
        return jnp.sum(responsibilities, axis=1), cells, events, gap

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Totals]:
        (count, cells, events, gap), mean = sums, self.family.mean
        excess = (events - cells * mean) / (self.family.shape + mean)
        return count, jnp.stack([cells, events, excess, gap], axis=1)

    def rounding(self) -> PerComponent:
        mean, shape = self.family.mean, self.family.shape
        noise = jnp.sqrt(mean * shape / (mean + shape)) + jnp.log1p(shape) + jnp.log1p(mean)
        return jax.lax.stop_gradient(epsilon(mean) * jnp.sum(4 + 2 * noise, axis=1))
