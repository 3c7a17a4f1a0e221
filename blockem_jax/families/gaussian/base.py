"""What the three covariance types share."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data.arrays import as_parameter
from blockem_jax.data.rows import Rows
from blockem_jax.families.base import Evidence, Family, Faults
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.survey import Survey, overall_moments
from blockem_jax.families.gaussian.terms import ByColumn
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.hardware import product
from blockem_jax.numerics.merging import merge_stacked


class AbstractGaussian(Family):
    mean: eqx.AbstractVar[ByColumn]
    min_variance: eqx.AbstractVar[ByColumn | None]
    is_full: ClassVar[bool] = False
    extrapolates: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def column_variance(self) -> ByColumn:
        """The variance of each column under each component."""

    @classmethod
    @abc.abstractmethod
    def _from_column_variance(cls, mean: ByColumn, variance: ByColumn, min_variance: Any) -> Self:
        """The member of the family nearest to an axis-aligned Gaussian."""

    @abc.abstractmethod
    def _count_floored(self, moments: Moments, survey: Survey) -> Int[Array, " components"]:
        """In how many directions the M-step would hold each component up."""

    @property
    def dim(self) -> int:
        return self.mean.shape[-1]

    @property
    def has_statistics(self) -> bool:
        return True

    def _floor(self, mean: ByColumn, survey: Survey) -> ByColumn:
        floor = survey.variance_floor(mean)
        return floor if self.min_variance is None else jnp.maximum(floor, self.min_variance)

    def _is_separable(self) -> Bool[Array, " dim"]:
        """Which columns are independent of the others in every component."""
        return jnp.ones(self.dim, bool)

    def survey(self, rows: Rows | None) -> Survey:
        if rows is not None:
            return Survey.of_rows(rows, self.is_full)
        fixed = jax.lax.stop_gradient(self)
        offsets = fixed.mean - fixed.mean[:1]
        shift = jnp.mean(offsets, axis=0)
        reach = jnp.max(jnp.abs(offsets) + jnp.sqrt(fixed.column_variance), axis=0)
        covariance = None
        if self.is_full:
            centred = offsets - shift[None]
            between = product("ki,kj->ij", centred, centred) / self.n_components
            covariance = between + jnp.mean(fixed._covariance_matrix(), axis=0)
        return Survey.of_moments(fixed.mean[0] + shift, reach, covariance)

    def _covariance_matrix(self) -> Float[Array, "components dim dim"]:
        return linalg.diagonal_matrix(self.column_variance)

    def informative(self, values: Float[Array, "tile dim"]) -> Float[Array, "tile dim"]:
        # A column that was constant in the fit says nothing about the label, but a new value
        # there lies so many widths out that its score would swamp all the others.
        mean, variance = self.mean, self.column_variance
        resolution = (4 * epsilon(mean)) ** 2 * jnp.maximum(mean**2, 1)
        alike = (mean == mean[:1]) & (variance == variance[:1]) & (variance <= resolution)
        idle = jnp.all(alike, axis=0) & self._is_separable()
        return jnp.where(idle[None], mean[:1], values)

    def check_shapes(self, values: PyTree) -> None:
        name = type(self).__name__
        if self.mean.ndim != 2:
            raise ValueError(
                f"{name}.mean must have shape (components, columns), but has {self.mean.shape}. "
                "For one column use (components, 1); for a batch of models use jax.vmap."
            )
        if values is not None and values.shape[1] != self.dim:
            raise ValueError(
                f"The data has {values.shape[1]} columns (shape {values.shape}), but the model has "
                f"{self.dim}. Give it the shape (rows, {self.dim})."
            )

    def faults(self) -> Faults:
        faults = {
            "The variance of component {index} is not positive. Make every variance positive.": (
                jnp.any(self.column_variance <= 0, axis=1)
            )
        }
        if self.min_variance is not None:
            faults["min_variance is negative for component {index}. Make it 0 or more."] = jnp.any(
                self.min_variance < 0, axis=1
            )
        return faults

    @classmethod
    def supports(cls, values: Float[Array, "tile dim"]) -> Bool[Array, "tile dim"]:
        # Leaves room to square the values and add up a hundred million of them.
        return jnp.abs(values) < float(jnp.finfo(values.dtype).max) ** 0.5 / 1e4

    def clusters(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.mean, float), np.sqrt(np.asarray(self.column_variance, float))

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        whole = take(merge_stacked(evidence.statistics), None)
        unconstrained = replace(self, min_variance=None)
        return (
            self._count_floored(evidence.statistics, evidence.survey),
            unconstrained._count_floored(whole, evidence.survey)[0],
        )

    @classmethod
    def around(cls, centres: ByColumn, rows: Rows, min_variance: Any = None) -> Self:  # type: ignore[override]
        _, variance = overall_moments(rows, full=False)
        variance = jnp.maximum(variance[None], Survey.of_rows(rows, False).variance_floor(centres))
        return cls._from_column_variance(centres, variance, min_variance)

    def soften(self, statistics: Moments, row_weight: Float[Array, ""]) -> Moments:
        extra = row_weight * statistics.pooled_variance
        return statistics.widened(jnp.broadcast_to(extra, statistics.mean.shape))


def read_parameters(
    family: str, mean: Any, spread: Any, spread_name: str, spread_axes: int, min_variance: Any
) -> tuple[Array, Array, Array | None]:
    """Constructor arguments as arrays of one type, with `spread_axes` column axes on the spread."""
    mean, spread = as_parameter(mean, "mean"), as_parameter(spread, spread_name)
    expected = mean.shape[:-1] + mean.shape[-1:] * spread_axes
    if mean.ndim == 0 or spread.shape != expected:
        raise ValueError(
            f"{family} has a mean of shape {mean.shape}, which is read as (components, columns), "
            f"so its {spread_name} must have shape {expected}, not {spread.shape}."
        )
    dtype = jnp.dtype(max(mean.dtype, spread.dtype, key=lambda kind: kind.itemsize))
    if min_variance is not None:
        min_variance = as_parameter(min_variance, "min_variance").astype(dtype)
        if min_variance.shape not in ((), mean.shape[-1:], mean.shape):
            raise ValueError(
                f"min_variance has shape {min_variance.shape}. Give one number, one for each of "
                f"the {mean.shape[-1]} columns, or an array of shape {mean.shape}."
            )
        min_variance = jnp.broadcast_to(min_variance, mean.shape)
    return mean.astype(dtype), spread.astype(dtype), min_variance
