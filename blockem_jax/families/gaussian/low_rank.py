"""Factor analysers: Gaussians whose covariance is a few directions plus noise in each column.

The M-step is that of parameter-expanded EM (Liu, Rubin and Wu, 1998). It fits the factors' own mean
and covariance too, and folds them into the mean and the loadings. Plain EM would take about as many
rounds to scale a loading as that factor's variance is times the noise.
"""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers, as_parameter, to_device
from blockem_jax.data.options import as_count
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data, Rows
from blockem_jax.families import constraints
from blockem_jax.families.base import Columns, Evidence, Gain, Points, Traits
from blockem_jax.families.builtin import TableFamily, can_be_squared
from blockem_jax.families.gaussian.diagonal import DiagonalGaussian
from blockem_jax.families.gaussian.factors import CentredFactors, FastFactors, Joint, Loadings
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import hardware, linalg
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.elementary import epsilon, log_gap, safe_divide
from blockem_jax.numerics.products import product

_make_noise: Any = DiagonalGaussian  # mypy takes its fields for its arguments


@saveable
class LowRankGaussian(TableFamily, Tiled, Floored, Rounded):
    """Factor analysers: Gaussians with the covariance `loadings @ loadings.T + diag(variance)`.

        bem.init(bem.LowRankGaussian.using(rank=8), x, 100)

    A row costs columns times rank for each component, so this suits data with many columns.

    - `mean` and the noise's `variance` have shape (components, columns).
    - `loadings` has shape (components, columns, rank). Any rotation of them is the same model.
    - `tied`: all components share one `variance`, which may be given once.
    - `min_variance` bounds the noise. It and `columns` are as in `Gaussian`.
    - `prior` must be None, and `missing` False.
    """

    mean: ByColumn
    loadings: Loadings
    variance: ByColumn
    min_variance: ByColumn | None
    tied: bool = eqx.field(static=True)
    main: ClassVar[str] = "mean"
    takes_holes: ClassVar[bool] = False
    support: ClassVar[str] = DiagonalGaussian.support

    def __init__(
        self,
        mean: Numbers,
        loadings: Numbers,
        variance: Numbers,
        min_variance: Numbers | None = None,
        *,
        tied: bool = False,
        prior: None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        if missing or prior is not None:
            raise ValueError(
                f"LowRankGaussian takes no {'missing values' if missing else 'prior'}. "
                "Use DiagonalGaussian or Gaussian."
            )
        noise = _make_noise(mean, variance, min_variance, tied=tied)
        self.mean, self.variance, self.min_variance = noise.mean, noise.variance, noise.min_variance
        loadings, shape = as_parameter(loadings, "loadings"), noise.mean.shape
        if loadings.shape[:-1] != shape:
            raise ValueError(
                f"loadings must have shape (components, columns, rank), which for this mean is "
                f"({', '.join(map(str, shape))}, rank), not {loadings.shape}."
            )
        _check_rank(loadings.shape[-1], shape[-1])
        self.loadings, self.tied = to_device(loadings, noise.mean.dtype), noise.tied
        self._configure(columns=columns)

    @classmethod
    def template(cls, data: object, size: int, rank: int | None = None, **options: Any) -> Self:
        if rank is None:
            raise TypeError("Say how many factors to fit, as in LowRankGaussian.using(rank=4).")
        noise = DiagonalGaussian.template(data, size)
        _check_rank(rank := as_count(rank, "rank"), noise.dim)
        loadings = np.zeros((size, noise.dim, rank), noise.mean.dtype)
        return cls(noise.mean, loadings, noise.variance, columns=noise.columns, **options)

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self.loadings.shape[-1]

    @property
    def covariance(self) -> Float[Array, "components dim dim"]:
        """The whole matrices, which a fit never forms."""
        return linalg.matmul(self.loadings, self.loadings.mT) + linalg.diagonal_matrix(
            self.variance
        )

    @property
    def parameter_counts(self) -> dict[str, int]:
        rotations = self.rank * (self.rank - 1) // 2
        return {
            "mean": self.dim,
            "loadings": self.dim * self.rank - rotations,
            "variance": self.dim,
        }

    @property
    def traits(self) -> Traits:
        return super().traits._replace(
            least_rows=self.rank + 2, options=("min_variance",), doubles=True
        )

    @property
    def ties(self) -> tuple[str, ...]:
        return self._noise.ties

    @property
    def _noise(self) -> DiagonalGaussian:
        noise = _make_noise(self.mean, self.variance, tied=self.tied, columns=self.columns)
        return replace(noise, min_variance=self.min_variance)

    @property
    def _column_variance(self) -> ByColumn:
        return self.variance + jnp.sum(self.loadings**2, axis=-1)

    def _posterior(self) -> tuple[Array, Array]:
        """The `projection` and the `whitener` of the kernels."""
        scaled = self.loadings / self.variance[..., None]
        identity = jnp.eye(self.rank, dtype=scaled.dtype)[None]
        _, whitener = linalg.factor(linalg.matmul(scaled.mT, self.loadings) + identity)
        return linalg.matmul(whitener, scaled.mT), whitener

    def _kernel_parts(self, log_weights: PerComponent) -> tuple[Array, tuple[Array, Array, Array]]:
        projection, whitener = self._posterior()
        log_weights += jnp.sum(jnp.log(linalg.diagonal(whitener)), axis=1)
        error = epsilon(self.mean) * jnp.sum(self._column_variance / self.variance, axis=1)
        return log_weights, (projection, whitener, jax.lax.stop_gradient(error))

    def kernel(self, log_weights: PerComponent) -> Kernel:
        log_weights, parts = self._kernel_parts(log_weights)
        return CentredFactors(self._noise.kernel(log_weights), *parts, self.mean)

    def fast_kernel(self, log_weights: PerComponent, survey: Survey) -> Kernel:
        log_weights, parts = self._kernel_parts(log_weights)
        noise: Any = self._noise.fast_kernel(log_weights, survey)
        return FastFactors(noise, *parts, self.mean - survey.centre[None])

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def _joint(self, evidence: Evidence) -> Joint:
        joint, frozen = evidence.statistics, (self.frozen or {}).get("mean")
        return joint if frozen is None else choose(frozen > 0, joint.about(self.mean), joint)

    def _fall(self, joint: Joint, mean: ByColumn, loadings: Loadings) -> tuple[ByColumn, ByColumn]:
        """Each column's sum of squared residuals now, and how much less it is for another line."""
        (columns, factors), count = (joint.columns, joint.factors), joint.columns.count[:, None]
        residual = columns.mean - self.mean - linalg.matvec(self.loadings, factors.mean)
        pull = joint.cross - linalg.matmul(self.loadings, factors.scatter)
        squares = columns.scatter - jnp.sum(self.loadings * (joint.cross + pull), axis=2)
        step = loadings - self.loadings
        shift = mean - self.mean + linalg.matvec(step, factors.mean)
        fall = jnp.sum(step * (2 * pull - linalg.matmul(step, factors.scatter)), axis=2)
        return squares + count * residual**2, fall + count * shift * (2 * residual - shift)

    def _regression(self, evidence: Evidence) -> tuple[Loadings, Evidence]:
        """The best loadings, and the evidence on the noise: the best mean, and what is left."""
        joint = self._joint(evidence)
        _, whitener = _spread(joint.factors)
        count = joint.columns.count[:, None, None]
        loadings = linalg.matmul(safe_divide(joint.cross, count), whitener.mT)
        slopes = constraints.unless_frozen(self, "loadings", linalg.matmul(loadings, whitener))
        intercept = joint.columns.mean - linalg.matvec(slopes, joint.factors.mean)
        squares, fall = self._fall(joint, intercept, slopes)
        is_fixed = jnp.asarray((self.frozen or {}).get("loadings", 0)) > 0
        mean = choose(is_fixed, intercept, joint.columns.mean)
        left = Moments(evidence.counts, mean, jnp.maximum(squares - fall, 0))
        return loadings, evidence._replace(statistics=left)

    def _least_noise(self, whole: ByColumn, counts: PerComponent) -> ByColumn:
        """Below this share of a column's `whole` variance, rounding would hide the noise."""
        if self.tied:
            whole = product("k,kd->d", counts / jnp.sum(counts), whole)[None]
        return epsilon(whole) ** 0.5 * whole

    def _with_noise(self, variance: ByColumn, least: ByColumn, **others: Array) -> Self:
        # Noise that is under the least already may stay, so that no step lowers Q.
        least = jnp.where(self.variance < least, self.variance, least)
        return replace(self, variance=jnp.maximum(variance, least), **others)

    def m_step(self, evidence: Evidence) -> Self:
        loadings, left = self._regression(evidence)
        least = self._least_noise(evidence.statistics.columns.covariance, evidence.counts)
        variance = self._noise.m_step(left).variance
        return self._with_noise(variance, least, mean=left.statistics.mean, loadings=loadings)

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        """A model stands for many in the expanded family, and Q is the better of two of them."""
        joint, count = self._joint(evidence), evidence.counts
        root, whitener = _spread(joint.factors)
        narrowing = jnp.sum(jnp.tril(root, -1) ** 2, axis=(1, 2)) + jnp.sum(
            joint.factors.mean**2 + log_gap(linalg.diagonal(root) ** 2, jnp.ones_like(root[:, 0])),
            axis=1,
        )

        def gain(model: Self, mean: ByColumn, loadings: Loadings) -> Gain:
            squares, fall = self._fall(joint, mean, loadings)
            old, new, rows = self.variance, model.variance, count[:, None]
            progress = rows * log_gap(new, old) + fall / old
            shortfall = (squares - fall - rows * new) / new * ((new - old) / old)
            size = jnp.abs(progress) + jnp.abs(shortfall)
            return jnp.sum(progress + shortfall, axis=1) / 2, jnp.sum(size, axis=1) / 2

        def expanded(model: Self) -> Gain:
            slopes = linalg.matmul(model.loadings, whitener)
            own, size = gain(model, model.mean - linalg.matvec(slopes, joint.factors.mean), slopes)
            return own + count * narrowing / 2, size + count * narrowing / 2

        plain, wider = gain(candidate, candidate.mean, candidate.loadings), expanded(candidate)
        best, size = choose(wider[0] > plain[0], wider, plain)
        return best - jnp.maximum(expanded(self)[0], 0), size

    def whiten(self, change: Self, survey: Survey) -> PyTree:
        projection, whitener = self._posterior()
        steps = jnp.concatenate([change.mean[..., None], change.loadings], axis=2)
        factors = linalg.matmul(linalg.matmul(whitener.mT, projection), steps)
        rest = (steps - linalg.matmul(self.loadings, factors)) / jnp.sqrt(self.variance)[..., None]
        return factors, rest, change.variance / self.variance / 2**0.5

    def moved(self, change: Self, survey: Survey) -> Self:
        noise = self._noise.moved(change._noise, survey)
        least = self._least_noise(self._column_variance, jnp.ones_like(self.mean[:, 0]))
        loadings = self.loadings + change.loadings
        return self._with_noise(noise.variance, least, mean=noise.mean, loadings=loadings)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        factor_key, noise_key = jax.random.split(key)
        factors = jax.random.normal(factor_key, (len(labels), self.rank), self.mean.dtype)
        return self._noise.sample(noise_key, labels) + jax.lax.map(
            lambda row: linalg.matvec(self.loadings[row[0]], row[1]),
            (labels, factors),
            batch_size=hardware.tile_rows(self.dim * self.rank * factors.dtype.itemsize),
        )

    def survey(self, rows: Data | None) -> Survey:
        return self._noise.survey(rows)

    def project(self, survey: Survey) -> Self:
        noise = self._noise.project(survey)
        loadings = jnp.where(survey.constant[None, :, None], 0, self.loadings)
        return replace(self, mean=noise.mean, loadings=loadings, variance=noise.variance)

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        _, left = self._regression(evidence)
        own, shared = self._noise.floored_directions(left)
        least = self._least_noise(evidence.statistics.columns.covariance, evidence.counts)
        is_held = self._noise.m_step(left).variance < least
        return own + jnp.sum(is_held, axis=1, dtype=jnp.int32), shared

    def faults(self) -> Faults:
        return self._noise.faults()

    def supports(self, values: Array) -> Array:
        return can_be_squared(values)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        whole = np.asarray(self.variance) + np.sum(np.square(np.asarray(self.loadings)), axis=-1)
        replace(self._noise, variance=whole).refuse_rounding(given, dtype)

    def informative(self, values: Array) -> Array:
        is_noise = jnp.all(self.loadings == 0, axis=(0, 2))
        return jnp.where(is_noise[None], self._noise.informative(values), values)

    def around(self, centres: Points, rows: Rows) -> Self:
        """Loadings of 0 would stay 0. From any others, rounds turn to the widest directions."""
        variance = self._noise.around(centres, rows).variance
        pattern = np.random.default_rng(0).normal(0, self.rank**-0.5, self.loadings.shape[1:])
        loadings = jnp.sqrt(variance)[..., None] * pattern[None].astype(variance.dtype)
        return replace(self, mean=centres, loadings=loadings, variance=variance)

    def with_pseudo_row(self, statistics: Joint, row_weight: Float[Array, ""]) -> Joint:
        columns = self._noise.with_pseudo_row(statistics.columns, row_weight)
        return replace(statistics, columns=columns)


def _spread(factors: Moments) -> tuple[Array, Array]:
    """The root of the factors' covariance, and its inverse. Without rows, that of their prior."""
    prior = linalg.diagonal_matrix(jnp.ones_like(factors.mean))
    is_seen = factors.count > jnp.finfo(prior.dtype).tiny ** 0.5
    return linalg.factor(choose(is_seen, factors.covariance, prior))


def _check_rank(rank: int, dim: int) -> None:
    if not 0 < rank < dim:
        raise ValueError(
            f"The rank is {rank}, but must be at least 1 and less than the number of columns, "
            f"{dim}. For no factors use DiagonalGaussian, and for all, Gaussian."
        )
