"""Laplace components, whose M-step is a weighted median."""

import math
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rounding import refuse_clusters
from blockem_jax.data.rows import Data, Rows
from blockem_jax.families import constraints
from blockem_jax.families.base import Columns, Evidence, Gain, Points, Traits, ones_for
from blockem_jax.families.builtin import (
    TableFamily,
    can_be_squared,
    not_positive,
    read_alike,
    worth_telling,
)
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.families.survey import Survey, overall_moments
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import epsilon, grown, log_gap, safe_divide
from blockem_jax.numerics.products import inner_products, linear_scores, sum_over_tile


class _LaplaceKernel(Kernel):
    """Its features are the columns, and whether each cell is there."""

    location: ByColumn
    scale: ByColumn
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        dim = self.location.shape[-1]
        return 2 * dim, 2 + dim

    def features(self, values: Array) -> tuple[Array, Array]:
        seen = ~jnp.isnan(values.T)
        return jax.lax.optimization_barrier(
            (jnp.where(seen, values.T, 0), seen.astype(values.dtype))
        )

    def _distances(self, columns: Array, seen: Array) -> Float[Array, "components dim tile"]:
        return seen[None] * jnp.abs(columns[None] - self.location[..., None])

    def scores(self, features: tuple[Array, Array]) -> Scores:
        terms = self._distances(*features) * (1 / self.scale)[..., None]
        peak = self.log_weights[:, None] - linear_scores(jnp.log(2 * self.scale), features[1])
        return peak - jnp.sum(terms, axis=1)

    def sums(self, features: tuple[Array, Array], responsibilities: Scores) -> PyTree:
        distance = sum_over_tile(
            lambda shares, *own: shares[:, None] * self._distances(*own),
            responsibilities,
            *features,
        )
        count = inner_products(responsibilities, features[1])
        return jnp.sum(responsibilities, axis=1), (count, distance)

    def statistics(self, sums: PyTree) -> tuple[PerComponent, PyTree]:
        return sums


@saveable
class Laplace(TableFamily, Tiled, Floored, Rounded):
    """Independent columns with a `location` and a `scale`, each of shape (components, columns).

    `missing` and `columns` are as in `Family`.
    """

    location: ByColumn
    scale: ByColumn
    main: ClassVar[str] = "location"
    support: ClassVar[str] = "numbers small enough to square"

    def __init__(
        self, location: Numbers, scale: Numbers, *, missing: bool = False, columns: Columns = None
    ) -> None:
        self.location, self.scale = read_alike(location=location, scale=scale)
        self._configure(None, missing, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones, ones, columns=columns, **options)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"location": self.dim, "scale": self.dim}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(
            has_statistics=False, cost=10 * self.dim, by_column=True, heavy_tailed=True
        )

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return _LaplaceKernel(self.location, self.scale, log_weights)

    def log_prob(self, row: Array) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def _median(self, evidence: Evidence) -> ByColumn:
        """On a fine grid: each pass weighs a few stretches of it, and keeps the middle one."""
        count, distance = evidence.statistics
        # At most half the mass lies beyond twice the mean distance.
        reach = 2.01 * jnp.maximum(safe_divide(distance, count), self._floor(evidence.survey))
        # Half the type's bits, so that arithmetic on places is exact.
        grid_bits, pass_bits = 4 * reach.dtype.itemsize, 8 if hardware.on_cpu() else 4
        n_bins, per_unit = 2**pass_bits, (2.0 ** (grid_bits - 1) / reach)[..., None]

        def offsets(columns: Array) -> Float[Array, "components dim tile"]:
            return columns[None] - self.location[..., None]

        def narrow(_: int, stretch: tuple[Array, Array]) -> tuple[Array, Array]:
            low, step = stretch[0], stretch[1] / n_bins

            def weigh(values: Array, shares: Scores) -> Array:
                bins = jnp.floor((jnp.floor(offsets(values.T) * per_unit) - low) / step)
                return _mass_up_to(jnp.clip(bins, 0, n_bins - 1), shares, n_bins)

            below = evidence.fold(weigh)
            passed = jnp.sum(below < below[..., -1:] / 2, axis=-1, keepdims=True, dtype=low.dtype)
            return low + step * passed, step

        half = jnp.full_like(per_unit, 2.0 ** (grid_bits - 1))
        place, _ = jax.lax.fori_loop(0, grid_bits // pass_bits, narrow, (-half, 2 * half))

        def moment(power: int, shares: Scores, columns: Array) -> Array:
            own = offsets(columns)
            return jnp.where(jnp.floor(own * per_unit) == place, shares[:, None] * own**power, 0)

        # The mean of the rows at that place lands on a value that many of them share.
        mass, total = evidence.fold(
            lambda values, shares: [
                sum_over_tile(partial(moment, power), shares, values.T) for power in (0, 1)
            ]
        )
        return self.location + safe_divide(total, mass)

    def _closer_by(self, location: ByColumn, evidence: Evidence) -> ByColumn:
        """How much the total distance falls on moving to `location`."""
        low, high = (f(self.location, location)[..., None] for f in (jnp.minimum, jnp.maximum))

        def fall(shares: Scores, columns: Array) -> Array:
            # Only the position between the two matters, so nothing large is subtracted.
            between = jnp.clip(columns[None], low, high)
            nearer = (between - low) - (high - between)
            return jnp.where(jnp.isnan(columns)[None], 0, shares[:, None] * nearer)

        total = evidence.fold(lambda values, shares: sum_over_tile(fall, shares, values.T))
        return jnp.sign(location - self.location) * total

    def _floor(self, survey: Survey) -> ByColumn:
        return jnp.maximum(jnp.sqrt(survey.variance_floor(self.location)), survey.grid.distance)

    def m_step(self, evidence: Evidence) -> Self:
        if evidence.smooth:
            raise TypeError(
                "A fit with Laplace components has no derivative: a median moves in jumps. "
                "Use StudentT."
            )
        count, distance = evidence.statistics
        location = constraints.unless_frozen(self, "location", self._median(evidence))
        fall = self._closer_by(location, evidence)
        moved = replace(self, location=jnp.where(fall > 0, location, self.location))
        # The fall may cancel the whole distance, and leave only its rounding.
        left = jnp.maximum(distance - jnp.maximum(fall, 0), 32 * epsilon(fall) * distance)
        scale = jnp.maximum(safe_divide(left, count), moved._floor(evidence.survey))
        return replace(moved, scale=jnp.where(count > 0, scale, self.scale))

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        count, distance = evidence.statistics
        if candidate is not self:
            distance = distance - self._closer_by(candidate.location, evidence)
        return -jnp.sum(count * jnp.log(2 * candidate.scale) + distance / candidate.scale, axis=1)

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        count, distance = evidence.statistics
        old, new = self.scale, candidate.scale
        fall = self._closer_by(candidate.location, evidence)
        progress = count * log_gap(new, old)
        shortfall = (distance - fall - count * new) / new * ((new - old) / old)
        travel = count * jnp.abs(candidate.location - self.location) / old
        return (
            jnp.sum(progress + shortfall + fall / old, axis=1),
            jnp.sum(progress + jnp.abs(shortfall) + travel, axis=1),
        )

    def survey(self, rows: Data | None) -> Survey | None:
        return None if rows is None else Survey.of_rows(rows, full=False)

    def score_rounding(self, survey: PyTree) -> PerComponent:
        return epsilon(self.scale) * jnp.sum(2 + jnp.abs(jnp.log(self.scale)), axis=1)

    def project(self, survey: Survey) -> Self:
        return replace(self, scale=jnp.maximum(self.scale, self._floor(survey)))

    def floored_directions(self, evidence: Evidence) -> tuple[Array, Array]:
        survey = evidence.survey
        on_grid = self.scale <= survey.grid.distance
        low = on_grid | (self.scale**2 <= 4 * survey.variance_floor(self.location))
        floored, on_grid = (jnp.sum(own, 1, dtype=jnp.int32) for own in (low, on_grid))
        shared = jnp.sum(survey.constant, dtype=jnp.int32)
        return worth_telling(floored, on_grid, self, evidence), shared

    def whiten(self, change: Self, survey: PyTree) -> tuple[ByColumn, ByColumn]:
        return change.location / self.scale, change.scale / self.scale

    def moved(self, change: Self, survey: Survey) -> Self:
        free = self.scale**2 > 4 * survey.variance_floor(self.location)
        free &= self.scale > survey.grid.distance
        location, scale = (jnp.where(free, step, 0) for step in (change.location, change.scale))
        moved = replace(self, location=self.location + location, scale=grown(self.scale, scale))
        return moved.project(survey)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        noise = jax.random.laplace(key, (len(labels), self.dim), self.scale.dtype)
        return self.location[labels] + self.scale[labels] * noise

    def faults(self) -> Faults:
        return not_positive("scale", self.scale)

    def supports(self, values: Array) -> Array:
        return can_be_squared(values)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        refuse_clusters(
            given, dtype, self.location, math.sqrt(2) * np.asarray(self.scale), self.label
        )

    def around(self, centres: Points, rows: Rows) -> Self:
        _, variance = overall_moments(rows.values, rows.dense_weights(), full=False)
        scale = jnp.broadcast_to(jnp.sqrt(variance / 2), centres.shape)
        return replace(self, location=centres, scale=scale).project(Survey.of_rows(rows, False))

    def with_pseudo_row(self, statistics: PyTree, row_weight: Float[Array, ""]) -> Any:
        count, distance = statistics
        pooled = safe_divide(jnp.sum(distance, axis=0), jnp.sum(count, axis=0))
        return count, distance + row_weight * pooled[None]


def _mass_up_to(
    bins: Float[Array, "components dim tile"], shares: Scores, n_bins: int
) -> Float[Array, "components dim bins"]:
    """The total share of the rows in each bin or an earlier one. NaN is in none."""
    if not hardware.on_cpu():  # a scatter's atomic additions would queue for the same few cells
        edges = np.arange(n_bins, dtype=bins.dtype).reshape(1, 1, -1, 1)
        return jnp.sum(jnp.where(bins[:, :, None] <= edges, shares[:, None, None], 0), axis=-1)
    firsts = n_bins * np.arange(bins[..., 0].size, dtype=np.int32).reshape(*bins.shape[:2], 1)
    cells = jnp.where(jnp.isnan(bins), 0, bins).astype(jnp.int32) + firsts
    mass = jnp.where(jnp.isnan(bins), 0, shares[:, None])
    mass, cells = jax.lax.optimization_barrier((mass, cells))  # or flattening would not vectorise
    table = jax.ops.segment_sum(mass.ravel(), cells.ravel(), n_bins * firsts.size)
    return jnp.cumsum(table.reshape(*bins.shape[:2], n_bins), axis=-1)
