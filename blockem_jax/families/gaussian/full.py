"""Gaussians with a full covariance matrix."""

from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.families.base import Columns, Evidence, Gain, Traits
from blockem_jax.families.gaussian import floors
from blockem_jax.families.gaussian.base import AbstractGaussian, Target, read_parameters, read_ridge
from blockem_jax.families.gaussian.centred import CentredFull
from blockem_jax.families.gaussian.fast import FastFull
from blockem_jax.families.gaussian.holes import FastMissing
from blockem_jax.families.gaussian.missing import MissingFull
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Matrices, log_peak
from blockem_jax.families.gaussian.wide import WideFull
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent
from blockem_jax.families.priors import NormalInverseWishart, require_prior
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import hardware, linalg
from blockem_jax.numerics.control import choose, replace, take, when
from blockem_jax.numerics.elementary import epsilon, log_gap
from blockem_jax.numerics.products import product
from blockem_jax.programs.staging import (
    Branch,
    rarely,
)

# With more, a CPU does better on the wide kernel, and an accelerator on the centred one.
_MOST_PAIRED_CPU_COLUMNS, _MOST_PAIRED_COLUMNS = 72, 128
_COPIES_IN_A_ROUND = 60
_FEW_COMPONENTS = 8


@saveable
class Gaussian(AbstractGaussian):
    """Gaussians with a full covariance matrix.

        Gaussian(mean=[[0.0, 0.0], [5.0, 5.0]], covariance=[jnp.eye(2), 2 * jnp.eye(2)])

    - `mean` has shape (components, columns), and `covariance` (components, columns, columns).
    - `min_variance` (one number, or one for each column) keeps fits from going narrower in any
      direction.
    - `ridge` is added to every variance in each M-step, as scikit-learn's `reg_covar` is. Rounds
      are then not ascent steps.
    - `tied`: all components share one covariance, which may be given once.
    - `prior`: a `NormalInverseWishart`.
    - `missing`: NaN cells are marginalised out.
    - `columns`: the names by which to find the columns in a table.
    """

    mean: ByColumn
    covariance: Matrices
    min_variance: ByColumn | None
    ridge: PerComponent | None
    tied: bool = eqx.field(static=True)
    is_full: ClassVar[bool] = True
    spread_name: ClassVar[str] = "covariance"

    def __init__(
        self,
        mean: Numbers,
        covariance: Numbers,
        min_variance: Numbers | None = None,
        *,
        ridge: Numbers | None = None,
        tied: bool = False,
        prior: NormalInverseWishart | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        name, self.tied = type(self).__name__, bool(tied)
        self.mean, self.covariance, self.min_variance = read_parameters(
            name, mean, covariance, "covariance", 2, min_variance, tied
        )
        self.ridge = read_ridge(ridge, self.mean)
        if prior is not None:
            stack = self.mean.shape[:-1]
            prior = require_prior(prior, NormalInverseWishart, name).spread(
                self.mean.dtype,
                mean=self.mean.shape,
                strength=stack,
                df=stack,
                scale=self.covariance.shape,
            )
        self._configure(prior, missing, columns)

    @classmethod
    def _spread_from(cls, variance: Any) -> Any:
        require_memory(variance)
        return variance[:, None] * np.eye(variance.shape[1], dtype=variance.dtype)[None]

    def _prior_rows(self) -> tuple[PerComponent, Matrices]:
        return self.prior.df + self.dim + 1, self.prior.scale

    @property
    def column_variance(self) -> ByColumn:
        return linalg.diagonal(self.covariance)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"mean": self.dim, "covariance": self.dim * (self.dim + 1) // 2}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(least_rows=self.dim + 1)

    @property
    def covariance_matrix(self) -> Matrices:
        return self.covariance

    def _is_separable(self) -> Bool[Array, " dim"]:
        return ~jnp.any(floors.is_coupled(self.covariance), axis=0)

    def check_shapes(self, values: PyTree) -> None:
        super().check_shapes(values)
        require_memory(self.mean)

    def faults(self) -> Faults:
        units = linalg.outer(jnp.sqrt(self.column_variance))
        skewed = jnp.abs(self.covariance - self.covariance.mT) > 1e-3 * units
        return super().faults() | {
            "The covariance of component {index} is not symmetric. Use (c + c.T) / 2.": jnp.any(
                skewed, axis=(1, 2)
            ),
            "The covariance of component {index} is not positive definite. Add to its diagonal.": (
                ~linalg.is_positive_definite(self.covariance)
            ),
        }

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        root, _ = linalg.factor(self.covariance)
        noise = jax.random.normal(key, (len(labels), self.dim), self.mean.dtype)
        # With few components, one matrix product for all beats fetching a root for each row.
        is_few = self.n_components <= _FEW_COMPONENTS + self.dim // 2

        def offset(row: tuple[Array, Array]) -> Array:
            label, own = row
            return (
                product("kij,j->ki", root, own)[label]
                if is_few
                else linalg.matvec(root[label], own)
            )

        width = self.mean.size if is_few else root[0].size
        size = hardware.tile_rows(width * root.dtype.itemsize)
        return self.mean[labels] + jax.lax.map(offset, (labels, noise), batch_size=size)

    def kernel(self, log_weights: PerComponent) -> Kernel:
        if self.missing:
            return MissingFull(self.mean, log_weights, self.covariance)
        _, whitener = linalg.factor(self.covariance)
        return CentredFull(self.mean, log_weights, whitener, self.column_variance)

    def fast_kernel(self, log_weights: PerComponent, survey: Survey) -> Kernel | None:
        if self.missing:
            return FastMissing.of(self.mean, self.covariance, log_weights)
        if hardware.on_cpu() and self.dim > _MOST_PAIRED_CPU_COLUMNS:
            return WideFull(**vars(self.kernel(log_weights)), centre=survey.centre)
        if self.dim > _MOST_PAIRED_COLUMNS:
            return None
        return FastFull.of(self.mean, self.covariance, log_weights, survey)

    def _column_floor(self, mean: ByColumn, survey: Survey) -> ByColumn:
        """A column that a minimum holds up needs no other floor, and keeps its covariances."""
        floor, minimum = self._resolution(mean, survey), self._minimum(survey)
        return floor if minimum is None else jnp.where(minimum > floor, -jnp.inf, floor)

    def _is_below_minimum(self, covariance: Matrices, survey: Survey) -> Array | bool:
        if (minimum := self._minimum(survey)) is None:
            return False
        # Columns that have no minimum may be flat: that is mended later, and in another way.
        slack = 2 * floors.least_eigenvalue(covariance) * linalg.diagonal(covariance)
        least = linalg.diagonal_matrix(jnp.where(minimum > 0, minimum, -slack))
        return ~linalg.is_positive_definite(covariance - least) & jnp.any(minimum > 0, axis=1)

    def _respecting_minimum(self, covariance: Matrices, survey: Survey) -> Matrices:
        if (minimum := self._minimum(survey)) is None:
            return covariance
        below = jnp.asarray(self._is_below_minimum(covariance, survey))
        # An accelerator waits for the host at each branch, so there it is left out until wanted.
        branch = when if hardware.on_cpu() else partial(rarely, Branch.FLAT)
        return branch(below, lambda: floors.raise_to(covariance, minimum), covariance)

    def project(self, survey: Survey) -> Self:
        mean = jnp.where(survey.constant[None], survey.centre[None], self.mean)
        varying = linalg.outer((~survey.constant).astype(mean.dtype))[None]
        covariance = linalg.symmetrise(self.covariance) * varying
        covariance = floors.floor_columns(covariance, self._resolution(mean, survey))
        return replace(self, mean=mean, covariance=self._respecting_minimum(covariance, survey))

    def _maximise(self, target: Target, evidence: Evidence) -> Self:
        moments, old = target.moments, self.covariance
        floor = self._column_floor(moments.mean, evidence.survey)
        fitted = floors.floor_columns(moments.covariance, floor, old)

        def filled(covariance: Matrices, grain: ByColumn) -> Matrices:
            full = floors.fill_flat(covariance, old, moments.pooled_variance, evidence.smooth)
            full = floors.raise_to(full, grain)
            if evidence.smooth:  # at a fixed point, rounding alone would decide the test below
                return full
            moved = replace(self, mean=moments.mean)
            gain, size = moved._q_gain(replace(moved, covariance=full), target)
            # Filling is not an exact maximiser, so the old covariance stays if it is better.
            return choose(gain >= -epsilon(gain) * size, full, old)

        def mended() -> Matrices:
            own = self._respecting_minimum(fitted, evidence.survey)
            grain = floors.grain(own, floor)
            return rarely(Branch.FLAT, floors.is_flat(own, grain), partial(filled, own, grain), own)

        if hardware.on_cpu():
            return replace(self, mean=moments.mean, covariance=mended())
        # One branch around both, so that an accelerator waits for the host only once.
        is_thin = floors.is_flat(fitted, floors.grain(fitted, floor))
        is_thin |= self._is_below_minimum(fitted, evidence.survey)
        covariance = rarely(Branch.FLAT, is_thin, mended, fitted)
        return replace(self, mean=moments.mean, covariance=covariance)

    def whiten(self, change: Self, survey: Survey) -> tuple[ByColumn, Matrices]:
        _, whitener = linalg.factor(self.covariance)
        return linalg.matvec(whitener, change.mean), linalg.sandwich(
            whitener, change.covariance
        ) / 2**0.5

    def moved(self, change: Self, survey: Survey) -> Self:
        # A column that a floor holds would only be thrown off the rows that it sits on.
        free = (self.column_variance > 4 * self._resolution(self.mean, survey)).astype(
            self.mean.dtype
        )
        step = change.covariance * linalg.outer(free)
        bend = linalg.matmul(linalg.factor(self.covariance)[1], step)
        # The second-order term of the geodesic, with which the sum is always positive definite.
        covariance = linalg.symmetrise(self.covariance + step + linalg.matmul(bend.mT, bend) / 2)
        mean = self.mean + change.mean * free
        floor = self._resolution(mean, survey)
        covariance = self._respecting_minimum(floors.floor_columns(covariance, floor), survey)
        flat = floors.is_flat(covariance, floors.grain(covariance, floor))
        return choose(flat, self, replace(self, mean=mean, covariance=covariance))

    def _count_floored(self, moments: Moments, survey: Survey) -> Int[Array, " components"]:
        floor = self._resolution(moments.mean, survey)
        low = linalg.diagonal(moments.covariance) <= floor
        covariance = floors.floor_columns(moments.covariance, floor)
        least = self._at_least_minimum(floors.grain(covariance, floor), survey)
        flat = floors.count_flat(covariance, jnp.where(low, 0, least))
        return jnp.sum(low, axis=1, dtype=jnp.int32) + flat

    def _q(self, target: Target) -> PerComponent:
        moments, pull = target
        _, whitener = linalg.factor(self.covariance)
        about_mean = moments.covariance + pull[:, None, None] * linalg.outer(
            moments.mean - self.mean
        )
        misfit = jnp.sum(linalg.matmul(whitener, about_mean) * whitener, axis=(1, 2))
        return moments.count * (log_peak(linalg.diagonal(whitener)) - misfit / 2)

    def _q_gain(self, candidate: Self, target: Target) -> Gain:
        moments, pull = target
        old_root, old_whitener = linalg.factor(self.covariance)
        new_root, new_whitener = linalg.factor(candidate.covariance)
        shear = jnp.tril(linalg.matmul(old_whitener, new_root - old_root), -1)
        stretch = log_gap(linalg.diagonal(new_root) ** 2, linalg.diagonal(old_root) ** 2)
        shift = linalg.matvec(old_whitener, moments.mean - self.mean)
        progress = jnp.sum(shear**2, axis=(1, 2)) + jnp.sum(
            stretch + pull[:, None] * shift**2, axis=1
        )

        # Both of these are 0 for the unconstrained maximiser.
        miss = pull * jnp.sum(
            linalg.matvec(new_whitener, moments.mean - candidate.mean) ** 2, axis=1
        )
        unfitted = moments.covariance - candidate.covariance
        before, after = (
            jnp.sum(linalg.matmul(whitener, unfitted) * whitener, axis=2)
            for whitener in (old_whitener, new_whitener)
        )
        least = -jnp.sum(linalg.matmul(old_whitener, new_root) ** 2, axis=2)
        # Rounding can leave the scatter negative in a flat direction, which is not a gain.
        shortfall = jnp.sum(jnp.maximum(before, least) - jnp.maximum(after, -1), axis=1)
        # In a filled direction this is the rounding of the filling, which is not progress.
        conditioning = candidate.column_variance * jnp.sum(new_whitener**2, axis=1)
        noise = 2 * epsilon(miss) * jnp.sum(conditioning, axis=1) * jnp.max(jnp.abs(after), axis=1)
        shortfall = jnp.where(jnp.abs(shortfall) <= noise, 0, shortfall)
        half = moments.count / 2
        return half * (progress + shortfall - miss), half * (progress + jnp.abs(shortfall) + miss)


def require_memory(mean: ByColumn) -> None:
    n_components, dim = mean.shape
    hardware.require_memory(
        _COPIES_IN_A_ROUND * n_components * dim**2 * mean.dtype.itemsize,
        f"Fitting {n_components} full covariances over {dim:,} columns",
        "Use DiagonalGaussian, or reduce the columns first.",
    )
