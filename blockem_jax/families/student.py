"""Multivariate Student t components: Gaussians whose rows each have a hidden precision."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers, broadcast_parameter
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data, Rows
from blockem_jax.families.base import Columns, Evidence, Gain, Points, Traits
from blockem_jax.families.builtin import TableFamily, can_be_squared, not_positive
from blockem_jax.families.gaussian.full import Gaussian, require_memory
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Matrices, log_peak
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.families.priors import NormalInverseWishart
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import grown, log_gap, safe_divide, weighted
from blockem_jax.numerics.special import gamma_shape, shape_gain, stirling, stirling_slope

# Gaussian data would send the degrees of freedom to infinity, ever more slowly.
_MOST_DF = 200.0
_LEAST_DF = 0.1
_FIRST_DF = 10.0


class Scaled(NamedTuple):
    moments: Moments  # with each row weighed by its expected precision u
    gap: PerComponent  # the sum of the expected u - 1 - log(u)


@saveable
class StudentT(TableFamily, Tiled, Floored, Rounded):
    """Heavy-tailed components with a `mean`, a `scale` matrix and learned degrees of freedom `df`.

    `min_variance`, `tied` and `prior` concern the mean and the scale, as in `Gaussian`.
    `columns` is as in `Family`. `missing` must be False.
    """

    mean: ByColumn
    scale: Matrices
    df: PerComponent
    min_variance: ByColumn | None
    tied: bool = eqx.field(static=True)
    main: ClassVar[str] = "mean"
    takes_holes: ClassVar[bool] = False
    support: ClassVar[str] = Gaussian.support

    def __init__(
        self,
        mean: Numbers,
        scale: Numbers,
        df: Numbers = _FIRST_DF,
        min_variance: Numbers | None = None,
        *,
        tied: bool = False,
        prior: NormalInverseWishart | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        if missing:
            raise ValueError("StudentT cannot marginalise missing values. Use Gaussian.")
        core = Gaussian(mean, scale, min_variance, tied=tied, prior=prior)
        self.mean, self.scale, self.min_variance = core.mean, core.covariance, core.min_variance
        self.df = broadcast_parameter(df, "df", core.mean.shape[:-1], core.mean.dtype)
        self.tied = core.tied
        self._configure(core.prior, False, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        core = Gaussian.template(data, size)
        return cls(core.mean, core.covariance, columns=core.columns, **options)

    @property
    def _core(self) -> Gaussian:
        frozen = self.frozen and {
            "covariance" if name == "scale" else name: mask for name, mask in self.frozen.items()
        }
        core = Gaussian(self.mean, self.scale, tied=self.tied, columns=self.columns)
        return replace(core, min_variance=self.min_variance, prior=self.prior, frozen=frozen)

    def _with(self, core: Gaussian, df: PerComponent) -> Self:
        return replace(self, mean=core.mean, scale=core.covariance, df=df)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"mean": self.dim, "scale": self.dim * (self.dim + 1) // 2, "df": 1}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(
            least_rows=self.dim + 1, options=("min_variance",), heavy_tailed=True
        )

    @property
    def ties(self) -> tuple[str, ...]:
        return ("scale",) if self.tied else ()

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def _kernel(self, log_weights: PerComponent, make: Any) -> "StudentKernel | None":
        peak = log_peak(linalg.diagonal(linalg.factor(self.scale)[1]))
        half, columns = self.df / 2, self.dim / 2
        constant = (half + columns) * jnp.log1p(columns / half) - columns
        constant += stirling(half) - stirling(half + columns)
        # Without their peaks, a Gaussian's scores are minus half the squared distances.
        inner = make(-peak)
        return inner and StudentKernel(inner, log_weights + peak + constant, self.df, self.dim)

    def kernel(self, log_weights: PerComponent) -> Any:
        return self._kernel(log_weights, self._core.kernel)

    def fast_kernel(self, log_weights: PerComponent, survey: Survey) -> Kernel | None:
        return self._kernel(log_weights, lambda shift: self._core.fast_kernel(shift, survey))

    def _split(self, evidence: Evidence) -> tuple[Evidence, PerComponent]:
        """The Gaussian's evidence, and the mean gap that sets the degrees of freedom."""
        moments, gap = evidence.statistics
        gap = jnp.where(gap > 0, safe_divide(gap, evidence.counts), stirling_slope(self.df / 2))
        return evidence._replace(statistics=moments), gap

    def m_step(self, evidence: Evidence) -> Self:
        own, gap = self._split(evidence)
        return self._with(self._core.m_step(own), self._bounded(2 * gamma_shape(gap)))

    def _bounded(self, df: PerComponent) -> PerComponent:
        """A start beyond the bounds may stay there."""
        # At a bound, `minimum` and `maximum` would pass on half the derivative of the old value.
        low = jnp.where(self.df < _LEAST_DF, self.df, _LEAST_DF)
        return jnp.clip(df, low, jnp.where(self.df > _MOST_DF, self.df, _MOST_DF))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        own, gap = self._split(evidence)
        gain, size = self._core.q_gain(candidate._core, own)
        rise, terms = shape_gain(self.df / 2, candidate.df / 2, gap)
        return gain + evidence.counts * rise, size + evidence.counts * terms

    def log_prior(self) -> PerComponent:
        return self._core.log_prior()

    def whiten(self, change: Self, survey: Survey) -> PyTree:
        return self._core.whiten(change._core, survey), change.df / self.df / 2**0.5

    def moved(self, change: Self, survey: Survey) -> Self:
        df = self._bounded(grown(self.df, change.df))
        return self._with(self._core.moved(change._core, survey), df)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        normal_key, precision_key = jax.random.split(key)
        offsets = replace(self._core, mean=0 * self.mean).sample(normal_key, labels)
        half = self.df[labels] / 2
        precision = jax.random.gamma(precision_key, half, dtype=half.dtype) / half
        return self.mean[labels] + offsets / jnp.sqrt(precision)[:, None]

    def survey(self, rows: Data | None) -> Survey:
        return self._core.survey(rows)

    def project(self, survey: Survey) -> Self:
        return self._with(self._core.project(survey), self.df)

    def check_shapes(self, values: PyTree) -> None:
        super().check_shapes(values)
        require_memory(self.mean)

    def faults(self) -> Faults:
        return self._core.faults() | not_positive("df", self.df)

    def supports(self, values: Array) -> Array:
        return can_be_squared(values)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        self._core.refuse_rounding(given, dtype)

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        return self._core.floored_directions(self._split(evidence)[0])

    def around(self, centres: Points, rows: Rows) -> Self:
        return self._with(self._core.around(centres, rows), self.df)

    def with_pseudo_row(self, statistics: Scaled, row_weight: Float[Array, ""]) -> Scaled:
        # A gap of 0 leaves the degrees of freedom alone until the components are in place.
        return Scaled(
            self._core.with_pseudo_row(statistics.moments, row_weight), 0 * statistics.gap
        )


class StudentKernel(Kernel):
    distances: Kernel
    log_peaks: PerComponent
    df: PerComponent
    dim: int = eqx.field(static=True)

    @property
    def width(self) -> tuple[int, int]:
        shared, each = self.distances.width
        return shared, each + 2

    def part(self, index: Array) -> Self:
        own = take((self.log_peaks, self.df), index)
        return type(self)(self.distances.part(index), *own, self.dim)

    def features(self, values: PyTree) -> PyTree:
        return self.distances.features(values)

    def _relative(self, features: PyTree) -> Scores:
        """Squared distances over the degrees of freedom."""
        return jnp.maximum(-2 * self.distances.scores(features), 0) / self.df[:, None]

    def scores(self, features: PyTree) -> Scores:
        power = (self.df[:, None] + self.dim) / 2
        return self.log_peaks[:, None] - power * jnp.log1p(self._relative(features))

    def sums(self, features: PyTree, responsibilities: Scores) -> PyTree:
        top, bottom = 1 + self.dim / self.df[:, None], 1 + self._relative(features)
        gap = weighted(responsibilities, log_gap(top, bottom))
        return (
            self.distances.sums(features, responsibilities * top / bottom),
            jnp.sum(responsibilities, axis=1),
            jnp.sum(gap, axis=1),
        )

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Scaled]:
        inner, counts, gap = sums
        gap = gap + counts * stirling_slope((self.df + self.dim) / 2)
        return counts, Scaled(self.distances.statistics(inner)[1], gap)

    def rounding(self) -> PerComponent | float:
        return 2 * self.distances.rounding()

    def doubtful(self) -> Any:
        return self.distances.doubtful()
