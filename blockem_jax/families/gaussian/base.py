"""What the three covariance types share."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.data import arrays, rounding
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.rows import Data, Rows
from blockem_jax.families.base import Evidence, Gain, Traits, ones_for
from blockem_jax.families.builtin import TableFamily, can_be_squared, not_positive, worth_telling
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.grids import Grid
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.families.survey import Survey, overall_moments
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, pad_axes, replace, take
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.merging import merge_stacked
from blockem_jax.numerics.products import product


class Target(NamedTuple):
    """The Gaussians that Q rewards: the evidence, with priors and constraints worked in."""

    moments: Moments
    pull: PerComponent  # the rows that weigh on the mean, over those that weigh on the covariance

    @classmethod
    def of(cls, moments: Moments, count: PerComponent) -> "Target":
        return cls(replace(moments, count=count), safe_divide(moments.count, count))


class AbstractGaussian(TableFamily, Tiled, Floored, Rounded):
    mean: eqx.AbstractVar[ByColumn]
    min_variance: eqx.AbstractVar[ByColumn | None]
    ridge: eqx.AbstractVar[PerComponent | None]
    tied: eqx.AbstractVar[bool]
    is_full: ClassVar[bool] = False
    main: ClassVar[str] = "mean"
    spread_name: ClassVar[str] = "variance"
    support: ClassVar[str] = "numbers small enough to square: correct it or rescale the column"

    @property
    @abc.abstractmethod
    def column_variance(self) -> ByColumn:
        """The variance of each column under each component."""

    @classmethod
    @abc.abstractmethod
    def _spread_from(cls, variance: Any) -> Any:
        """The `variance` or `covariance` nearest to these variances by column."""

    @abc.abstractmethod
    def _count_floored(self, moments: Moments, survey: Survey) -> Int[Array, " components"]:
        """In how many directions the M-step would hold each component up."""

    @abc.abstractmethod
    def _prior_rows(self) -> tuple[PerComponent, Array]:
        """The count and the scatter that the prior on the spread amounts to."""

    @abc.abstractmethod
    def _maximise(self, target: Target, evidence: Evidence) -> Self: ...

    @abc.abstractmethod
    def _q(self, target: Target) -> PerComponent: ...

    @abc.abstractmethod
    def _q_gain(self, candidate: Self, target: Target) -> Gain: ...

    def _prior_evidence(self) -> tuple[Moments, PerComponent]:
        count, scatter = self._prior_rows()
        if self.tied:  # one spread has one prior, which the components share out
            count, scatter = count / self.n_components, scatter / self.n_components
        return Moments(self.prior.strength, self.prior.mean, scatter), count + 1

    def _target(self, evidence: Evidence) -> Target:
        moments, count = evidence.statistics, evidence.counts
        if self.prior is not None:
            imagined, extra = self._prior_evidence()
            moments, count = moments.merge(imagined), count + extra
        if self.frozen or self.tied or self.prior is not None:
            moves = evidence.suffices if self.prior is None else moments.count > 0
            moves &= (self.frozen or {}).get("mean", 0) == 0
            moments = choose(moves, moments, moments.about(self.mean))
        if self.tied:
            pooled = jnp.sum(moments.scatter, axis=0, keepdims=True) / jnp.sum(count)
            moments = replace(moments, scatter=pad_axes(count, pooled) * pooled)
        if self.ridge is not None:
            moments = moments.widened(
                jnp.broadcast_to((self.ridge * count)[:, None], self.mean.shape)
            )
        return Target.of(moments, count)

    def m_step(self, evidence: Evidence) -> Self:
        return self._maximise(self._target(evidence), evidence)

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        return candidate._q(self._target(evidence))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        return self._q_gain(candidate, self._target(evidence))

    def log_prior(self) -> PerComponent:
        return self._q(Target.of(*self._prior_evidence()))

    @property
    def traits(self) -> Traits:
        return super().traits._replace(
            ascends=self.ridge is None, options=("min_variance", "ridge"), doubles=not self.missing
        )

    @property
    def ties(self) -> tuple[str, ...]:
        return (self.spread_name,) if self.tied else ()

    def _resolution(self, mean: ByColumn, survey: Survey) -> ByColumn:
        if not self.tied:
            return survey.variance_floor(mean)
        # A component that has no rows, wherever it lies, must not hold the others up.
        farthest = jnp.minimum(jnp.max(jnp.abs(mean), 0), jnp.abs(survey.centre) + survey.reach)
        return jnp.broadcast_to(survey.variance_floor(farthest[None]), mean.shape)

    def _floor(self, mean: ByColumn, survey: Survey) -> ByColumn:
        return self._at_least_minimum(self._resolution(mean, survey), survey)

    def _grid(self, survey: Survey) -> Grid:
        """A floor or a ridge of the user's takes the place of the grid's."""
        return survey.grid if self.min_variance is None and self.ridge is None else Grid(None)

    def _minimum(self, survey: Survey) -> ByColumn | None:
        variance = self._grid(survey).variance
        return (
            self.min_variance if variance is None else jnp.broadcast_to(variance, self.mean.shape)
        )

    def _at_least_minimum(self, floor: ByColumn, survey: Survey) -> ByColumn:
        minimum = self._minimum(survey)
        return floor if minimum is None else jnp.maximum(floor, minimum[: len(floor)])

    def _is_separable(self) -> Bool[Array, " dim"]:
        """Which columns are independent of the others in every component."""
        return jnp.ones(self.dim, bool)

    def survey(self, rows: Data | None) -> Survey:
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
            covariance = between + jnp.mean(fixed.covariance_matrix, axis=0)
        return Survey.of_moments(fixed.mean[0] + shift, reach, covariance)

    @property
    def covariance_matrix(self) -> Float[Array, "components dim dim"]:
        return linalg.diagonal_matrix(self.column_variance)

    def informative(self, values: Float[Array, "tile dim"]) -> Float[Array, "tile dim"]:
        # A column that was constant in the fit says nothing about the label, but a new value
        # there lies so many widths out that its score would swamp all the others.
        mean, variance = self.mean, self.column_variance
        resolution = (4 * epsilon(mean)) ** 2 * jnp.maximum(mean**2, 1)
        alike = (mean == mean[:1]) & (variance == variance[:1]) & (variance <= resolution)
        idle = jnp.all(alike, axis=0) & self._is_separable()
        return jnp.where(idle[None], mean[:1], values)

    def faults(self) -> Faults:
        faults = not_positive("variance", self.column_variance)
        if self.min_variance is not None:
            message = "min_variance is negative for component {index}. Make it 0 or more."
            faults[message] = self.min_variance < 0
        if self.ridge is not None:
            faults["ridge is negative for component {index}. Make it 0 or more."] = self.ridge < 0
        return faults

    def supports(self, values: Float[Array, "tile dim"]) -> Bool[Array, "tile dim"]:
        return can_be_squared(values)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        deviation = np.sqrt(self._variance_on_host())
        rounding.refuse_clusters(given, dtype, self.mean, deviation, self.label)

    def _variance_on_host(self) -> Any:
        """`column_variance`, without the programs that slicing on the device would compile."""
        spread = np.asarray(getattr(self, self.spread_name))
        if self.is_full:
            return np.diagonal(spread, axis1=1, axis2=2)
        return np.broadcast_to(spread.reshape(len(spread), -1), self.mean.shape)

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        survey, moments = evidence.survey, self._target(evidence).moments
        whole, grid = take(merge_stacked(evidence.statistics), None), self._grid(survey)
        unconstrained = replace(self, min_variance=None)
        own = self._count_floored(moments, survey)
        shared = unconstrained._count_floored(whole, replace(survey, grid=grid))
        if grid.variance is not None:
            own = worth_telling(own, self._on_grid(moments, survey), self, evidence)
            shared -= self._on_grid(whole, survey)
        if self.spread_name in (self.frozen or {}):
            own = jnp.where((self.frozen or {})[self.spread_name] > 0, 0, own)
        return own, shared[0]

    def _on_grid(self, moments: Moments, survey: Any) -> Int[Array, " components"]:
        """How many columns are narrower than their grid. Among such, constant ones count too."""
        grid = survey.grid
        low = moments.column_scatter < grid.variance * moments.count[:, None]
        low |= (survey.constant & jnp.any(grid.variance > 0))[None]
        return jnp.sum(low, axis=1, dtype=jnp.int32)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        make: Any = cls
        return make(ones, cls._spread_from(ones), columns=columns, **options)

    def around(self, centres: ByColumn, rows: Rows) -> Self:
        _, variance = overall_moments(rows.values, rows.dense_weights(), full=False)
        variance = jnp.maximum(
            variance[None], self._resolution(centres, Survey.of_rows(rows, False))
        )
        return replace(self, mean=centres, **{self.spread_name: self._spread_from(variance)})

    def with_pseudo_row(self, statistics: Moments, row_weight: Float[Array, ""]) -> Moments:
        extra = row_weight * statistics.pooled_variance
        return statistics.widened(jnp.broadcast_to(extra, statistics.mean.shape))


def read_ridge(ridge: Numbers | None, mean: ByColumn) -> PerComponent | None:
    if ridge is None:
        return None
    return arrays.broadcast_parameter(ridge, "ridge", mean.shape[:-1], mean.dtype)


def read_parameters(
    family: str,
    mean: Numbers,
    spread: Numbers,
    spread_name: str,
    spread_axes: int,
    min_variance: Numbers | None,
    tied: bool,
) -> tuple[Array, Array, Array | None]:
    """Constructor arguments as arrays of one type, with `spread_axes` column axes on the spread."""
    mean, spread = arrays.as_parameter(mean, "mean"), arrays.as_parameter(spread, spread_name)
    dtype, own = arrays.float_type(mean, spread), mean.shape[-1:] * spread_axes
    expected = mean.shape[:-1] + own
    if mean.ndim == 0 or spread.shape not in (expected, own if tied else expected):
        raise ValueError(
            f"{family} has a mean of shape {mean.shape}, which is read as (components, columns), "
            f"so its {spread_name} must have shape {expected}, not {spread.shape}."
        )
    if min_variance is not None:
        min_variance = arrays.broadcast_parameter(min_variance, "min_variance", mean.shape, dtype)
    spread = arrays.broadcast_parameter(spread, spread_name, expected, dtype)
    return arrays.to_device(mean, dtype), spread, min_variance
