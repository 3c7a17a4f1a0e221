"""Gamma components."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rounding import refuse_clusters
from blockem_jax.data.rows import Data
from blockem_jax.families import constraints
from blockem_jax.families.base import Columns, Evidence, Gain, Traits, ones_for
from blockem_jax.families.builtin import can_be_squared, not_positive, read_alike
from blockem_jax.families.exponential import ExponentialFamily, Terms, Totals
from blockem_jax.families.grids import Grid
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, RowKernel
from blockem_jax.families.protocols import Floored, Rounded
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.elementary import SUM_ERROR, epsilon, grown, log_gap, safe_divide
from blockem_jax.numerics.merging import Statistics, merge_stacked
from blockem_jax.numerics.special import gamma_shape, inverse_digamma, shape_gain, stirling


def _gap(count: Array, mean: Array, about: Array) -> Array:
    real = count > 0
    return count * log_gap(jnp.where(real, mean, 1), jnp.where(real, about, 1))


class Dispersion(Statistics):
    """Count, mean, and the sum of log(mean / x), which raw sums of logarithms would lose."""

    count: ByColumn
    mean: ByColumn
    gap: ByColumn

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        heavy, light = choose(self.count >= other.count, (self, other), (other, self))
        mean = heavy.mean + safe_divide(light.count, count) * (light.mean - heavy.mean)
        between = _gap(self.count, self.mean, mean) + _gap(other.count, other.mean, mean)
        return type(self)(count, mean, self.gap + other.gap + between)

    def scale(self, factor: ArrayLike) -> Self:
        return type(self)(self.count * factor, self.mean, self.gap * factor)

    @property
    def least_gap(self) -> float:
        """That of a component a few rounding steps wide."""
        return 32 * epsilon(self.gap) ** 2

    @property
    def mean_gap(self) -> ByColumn:
        return jnp.maximum(safe_divide(self.gap, self.count), self.least_gap)


class _AboutTheMean(RowKernel):
    """Turns sums about each component's own mean into statistics that can be merged."""

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Dispersion]:
        count, total, offset, raw = (sums[1][:, n] for n in range(4))
        shift, old = safe_divide(offset, count), self.components.mean
        mean = jnp.where(shift > -old / 2, old + shift, safe_divide(total, count))
        count = jnp.where(mean > 0, count, 0)
        gap = raw - _gap(count, mean, old)
        return sums[0], Dispersion(count, mean, jnp.maximum(gap, SUM_ERROR * epsilon(gap) * raw))


@saveable
class Gamma(ExponentialFamily, Floored, Rounded):
    """Independent positive columns, with `shape` and `rate` of shape (components, columns).

    `missing` and `columns` are as in `Family`.
    """

    shape: ByColumn
    rate: ByColumn
    main: ClassVar[str] = "shape"
    support: ClassVar[str] = "numbers above 0"
    can_cancel: ClassVar[bool] = True

    def __init__(
        self, shape: Numbers, rate: Numbers, *, missing: bool = False, columns: Columns = None
    ) -> None:
        self.shape, self.rate = read_alike(shape=shape, rate=rate)
        self._configure(None, missing, columns)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(by_column=True)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones, ones, columns=columns, **options)

    @property
    def mean(self) -> ByColumn:
        """The mean of each column under each component."""
        return self.shape / self.rate

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"shape": self.dim, "rate": self.dim}

    @property
    def harmless(self) -> float:
        return 1.0

    def supports(self, values: Array) -> Array:
        return (values > 0) & can_be_squared(values)

    def terms(self, cells: Array) -> tuple[Terms, float]:
        return [jnp.ones_like(cells), cells, jnp.log(cells)], 0.0

    def natural(self) -> Totals:
        constant = self.shape * jnp.log(self.rate) - gammaln(self.shape)
        return jnp.stack([constant, -self.rate, self.shape - 1], axis=1)

    def magnitude(self, survey: PyTree) -> ByColumn:
        return 2 * self.shape * (1 + jnp.abs(jnp.log(self.mean)) + jnp.log1p(self.shape))

    def from_totals(self, totals: Totals) -> Dispersion:
        count, total, logs = totals[:, 0], totals[:, 1], totals[:, 2]
        mean = safe_divide(total, count)
        gap = count * jnp.log(jnp.where(mean > 0, mean, 1)) - logs
        doubt = SUM_ERROR * epsilon(gap) * (count + jnp.abs(logs))
        return Dispersion(jnp.where(mean > 0, count, 0), mean, jnp.maximum(gap, doubt))

    def cell_log_probs(self, cells: Array) -> Array:
        return stirling(self.shape) - self.shape * log_gap(cells, self.mean) - jnp.log(cells)

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return _AboutTheMean(self, log_weights)

    def sufficient(self, row: Array) -> Array:
        def about_mean(cells: Array) -> Array:
            offsets = [jnp.ones_like(cells), cells, cells - self.mean, log_gap(cells, self.mean)]
            return jnp.stack(offsets)

        terms, real, _ = self._by_cell(row, about_mean)
        return jnp.where(real[None], terms, 0)

    def score_rounding(self, survey: PyTree) -> PerComponent:
        eps = epsilon(self.shape)
        return eps * jnp.sum(4 * eps * self.shape + 8 + jnp.abs(jnp.log(self.mean)), axis=1)

    def survey(self, rows: Data | None) -> Grid:
        return Grid(None) if rows is None else Grid.of(rows)

    def _most_shape(self, mean: ByColumn, grid: Grid) -> ByColumn | float:
        """Never under the present shape, so that a step to it cannot lower Q."""
        if grid.variance is None:
            return jnp.inf
        most = jnp.where(grid.variance > 0, safe_divide(mean**2, grid.variance), jnp.inf)
        return jnp.where(most < self.shape, self.shape, most)

    def m_step(self, evidence: Evidence) -> Self:
        seen = evidence.statistics
        mean = jnp.where(seen.count > 0, seen.mean, 1)
        shape = gamma_shape(seen.mean_gap)
        if "rate" in (self.frozen or {}):
            at_rate = inverse_digamma(jnp.log(self.rate * mean) - seen.mean_gap)
            shape = choose((self.frozen or {})["rate"] > 0, at_rate, shape)
        shape = jnp.minimum(shape, self._most_shape(mean, evidence.survey))
        shape = constraints.unless_frozen(self, "shape", shape)
        shape, rate = choose(seen.count > 0, (shape, shape / mean), (self.shape, self.rate))
        return replace(self, shape=shape, rate=rate)

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        seen = evidence.statistics
        rise, size = shape_gain(self.shape, candidate.shape, seen.mean_gap)
        before, after = (
            side.shape * _gap(seen.count, seen.mean, side.mean) for side in (self, candidate)
        )
        return (
            jnp.sum(seen.count * rise + before - after, axis=1),
            jnp.sum(seen.count * size + before + after, axis=1),
        )

    def floored_directions(self, evidence: Evidence) -> tuple[Array, Array]:
        def count(seen: Dispersion) -> Array:
            low = (seen.mean_gap <= seen.least_gap) & (seen.count > 0)
            return jnp.sum(low, axis=-1, dtype=jnp.int32)

        return count(evidence.statistics), count(merge_stacked(evidence.statistics))

    def with_pseudo_row(self, statistics: Dispersion, row_weight: Float[Array, ""]) -> Dispersion:
        pooled = safe_divide(jnp.sum(statistics.gap, axis=0), jnp.sum(statistics.count, axis=0))
        return replace(statistics, gap=statistics.gap + row_weight * take(pooled, None))

    def whiten(self, change: Self, survey: PyTree) -> tuple[ByColumn, ByColumn]:
        in_shape = change.shape / self.shape
        in_mean = in_shape - change.rate / self.rate
        return in_mean * jnp.sqrt(self.shape), in_shape * jnp.sqrt(0.5 + 0.5 / (1 + 3 * self.shape))

    def moved(self, change: Self, survey: Grid) -> Self:
        shape, rate = grown(self.shape, change.shape), grown(self.rate, change.rate)
        held = (self.shape * epsilon(shape) > 1) | (shape > self._most_shape(shape / rate, survey))
        shape, rate = choose(held, (self.shape, self.rate), (shape, rate))
        return replace(self, shape=shape, rate=rate)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        draws = jax.random.gamma(key, self.shape[labels], dtype=self.shape.dtype)
        return jnp.maximum(draws / self.rate[labels], jnp.finfo(draws.dtype).tiny)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        shape, rate = np.asarray(self.shape), np.asarray(self.rate)
        refuse_clusters(given, dtype, shape / rate, np.sqrt(shape) / rate, self.label)

    def faults(self) -> Faults:
        return not_positive("shape", self.shape) | not_positive("rate", self.rate)
