"""Linear regression components."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from blockem_jax.data import arrays, rounding
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data, Rows
from blockem_jax.data.streams import DataLike
from blockem_jax.data.tables import Headed, Header, Names, read_numbers, stacked
from blockem_jax.families import constraints
from blockem_jax.families.base import Columns, Evidence, Gain, Points, Traits
from blockem_jax.families.builtin import TableFamily, can_be_squared, not_positive
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import log_peak, pair_products, pairs, unpack, with_ones
from blockem_jax.families.grids import Grid
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.families.priors import NormalInverseGamma, require_prior
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.families.residuals import Residuals
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.elementary import epsilon, grown, log_gap, safe_divide
from blockem_jax.numerics.products import inner_products, product, sum_over_tile


@saveable
class LinearRegression(TableFamily, Tiled, Floored, Rounded):
    """y ~ Normal(intercept + coefficients @ x, variance), with the predictors x taken as given.

    The data is a tuple `(x, y)`, or one table whose last column is y.

    - `coefficients` has shape (components, predictors).
    - `intercept`, `variance`: one number for each component, or one for all.
    - `prior`: a `NormalInverseGamma`, which leaves the intercept free.
    - `columns`: the names of the predictors, and then of y.
    - `missing` must be False.
    """

    coefficients: ByColumn
    intercept: PerComponent
    variance: PerComponent
    main: ClassVar[str] = "coefficients"
    takes_holes: ClassVar[bool] = False
    axes: ClassVar[tuple[str, ...]] = ("predictors",)
    support: ClassVar[str] = "numbers small enough to square"

    def __init__(
        self,
        coefficients: Numbers,
        intercept: Numbers,
        variance: Numbers,
        *,
        prior: NormalInverseGamma | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        if missing:
            raise ValueError(
                "LinearRegression has no model of its predictors, so it cannot marginalise missing "
                "ones. Fit a Gaussian with missing=True to all the columns, and `impute` y."
            )
        self.coefficients = arrays.as_parameter(coefficients, "coefficients")
        shape, dtype = self.coefficients.shape, self.coefficients.dtype
        self.intercept = arrays.broadcast_parameter(intercept, "intercept", shape[:-1], dtype)
        self.variance = arrays.broadcast_parameter(variance, "variance", shape[:-1], dtype)
        if prior is not None:
            prior = require_prior(prior, NormalInverseGamma, "LinearRegression").spread(
                dtype, mean=shape, strength=shape[:-1], shape=shape[:-1], scale=shape[:-1]
            )
        self._configure(prior, False, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        joined = _joined(data, None, "x")
        table, names = joined.values, joined.header and joined.header.names
        if table.shape[1] < 2:
            raise ValueError("LinearRegression needs (x, y), or a table with y as its last column.")
        zeros = np.zeros((size, table.shape[1] - 1), arrays.float_type(table))
        return cls(zeros, 0.0, 1.0, columns=names, **options)

    def read(self, data: object, name: str) -> PyTree:
        return _joined(data, self.columns, name)

    def mean(self, x: DataLike) -> Float[Array, "rows components"]:
        """Each component's line at the predictors `x`."""
        table = read_numbers(x, self.columns and self.columns[:-1], "x").values
        table = arrays.to_device(table, self.coefficients.dtype)
        return product("tp,kp->tk", table, self.coefficients) + self.intercept[None]

    @property
    def n_columns(self) -> int:
        return self.dim + 1

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"coefficients": self.dim, "intercept": 1, "variance": 1}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(
            cost=(self.dim + 2) * (self.dim + 3) // 4, least_rows=self.dim + 2
        )

    def log_prob(self, row: Array) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return RegressionKernel(self.coefficients, self.intercept, self.variance, log_weights)

    def _posterior(self, evidence: Evidence) -> tuple[Moments, PerComponent]:
        """Moments about the current line, and the rows that weigh on the variance."""
        moments = evidence.statistics.from_line(self.coefficients, self.intercept).moments
        if self.prior is None:
            return moments, moments.count
        scatter, count = self._prior_rows()
        return replace(moments, scatter=moments.scatter + scatter), moments.count + count

    def _prior_rows(self) -> tuple[Array, PerComponent]:
        prior, dim = self.prior, self.dim
        # As if each predictor had been seen alone, with its prior coefficient as the response.
        units = linalg.diagonal_matrix(jnp.ones_like(prior.mean))
        rows = jnp.concatenate([units, (prior.mean - self.coefficients)[..., None]], axis=-1)
        scatter = prior.strength[:, None, None] * linalg.matmul(rows.mT, rows)
        return scatter.at[:, dim, dim].add(2 * prior.scale), 2 * prior.shape + 2 + dim

    def log_prior(self) -> PerComponent:
        scatter, count = self._prior_rows()
        return -(count * jnp.log(self.variance) + scatter[:, -1, -1] / self.variance) / 2

    def _fall(self, new: Self, moments: Moments) -> tuple[PerComponent, PerComponent]:
        """The sum of squared residuals now, and how much less it is for the line `new`."""
        step, dim = new.coefficients - self.coefficients, self.dim
        shift = new.intercept - self.intercept + jnp.sum(step * moments.mean[:, :dim], axis=1)
        pull = 2 * moments.scatter[:, dim, :dim] - linalg.matvec(
            moments.scatter[:, :dim, :dim], step
        )
        residual = moments.mean[:, dim]
        return (
            moments.scatter[:, dim, dim] + moments.count * residual**2,
            jnp.sum(step * pull, axis=1) + moments.count * shift * (2 * residual - shift),
        )

    def m_step(self, evidence: Evidence) -> Self:
        (moments, count), dim, survey = self._posterior(evidence), self.dim, evidence.survey
        frozen = self.frozen or {}
        # With the intercept frozen, the line turns about the origin rather than the mean.
        pinned = moments.about(jnp.zeros_like(moments.mean))
        scatter = choose(jnp.asarray(frozen.get("intercept", 0)) > 0, pinned, moments).scatter
        gram = scatter[:, :dim, :dim]
        # Damping only shortens the step, and keeps it finite along collinear predictors.
        noise = survey.variance_floor(moments.mean)[:, :dim] * count[:, None]
        damping = 16 * dim * epsilon(gram) * linalg.diagonal(gram) + 16 * noise
        damping = jnp.where(
            survey.constant[None, :dim] & (damping <= 32 * noise), 1e6 * noise, damping
        )
        _, whitener = linalg.factor(gram + linalg.diagonal_matrix(jax.lax.stop_gradient(damping)))
        step = linalg.matvec(whitener.mT, linalg.matvec(whitener, scatter[:, dim, :dim]))
        coefficients = constraints.unless_frozen(
            self, "coefficients", self.coefficients + jnp.nan_to_num(step)
        )
        turn = jnp.sum((coefficients - self.coefficients) * moments.mean[:, :dim], axis=1)
        intercept = constraints.unless_frozen(
            self, "intercept", self.intercept + (moments.mean[:, dim] - turn)
        )
        line = replace(self, coefficients=coefficients, intercept=intercept)
        squares, fall = self._fall(line, moments)
        line = choose((fall >= 0) | evidence.smooth, line, self)
        # The fall may cancel all the squares, and leave only their rounding.
        left = jnp.maximum(squares - jnp.maximum(fall, 0), 256 * epsilon(fall) * squares)
        return replace(line, variance=jnp.maximum(safe_divide(left, count), line._floor(survey)))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        moments, count = self._posterior(evidence)
        old, new = self.variance, candidate.variance
        squares, fall = self._fall(candidate, moments)
        progress = count * log_gap(new, old) + fall / old
        shortfall = (squares - fall - count * new) / new * ((new - old) / old)
        return (progress + shortfall) / 2, (jnp.abs(progress) + jnp.abs(shortfall)) / 2

    def _resolution(self, survey: Survey) -> PerComponent:
        """How far rounding can move a residual."""
        size = jnp.abs(survey.centre) + survey.reach
        size = size[-1] + jnp.sum(jnp.abs(self.coefficients) * size[None, :-1], axis=1)
        return epsilon(size) * jnp.where(size > 0, size, 1)

    def _floor(self, survey: Survey) -> PerComponent:
        floor, rounding = (
            jnp.maximum(2 * self._resolution(survey), 1e-15) ** 2,
            survey.grid.variance,
        )
        return floor if rounding is None else jnp.maximum(floor, rounding[0, -1])

    def _is_held(self, survey: Survey) -> Array:
        fine = self._floor(replace(survey, grid=Grid(None)))
        return self.variance <= jnp.maximum(4 * fine, self._floor(survey))

    def project(self, survey: Survey) -> Self:
        rounding = survey.grid.variance
        least = 0 if rounding is None else rounding[0, -1]
        return replace(self, variance=jnp.maximum(self.variance, least))

    def score_rounding(self, survey: Survey) -> PerComponent:
        blur = self._resolution(survey) / jnp.sqrt(self.variance)
        return blur / 16 + blur**2

    def survey(self, rows: Data | None) -> Survey | None:
        return None if rows is None else Survey.of_rows(rows, full=True)

    def floored_directions(self, evidence: Evidence) -> tuple[Array, Array]:
        return self._is_held(evidence.survey).astype(jnp.int32), jnp.int32(0)

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        centre, root = survey.centre[None, :-1], survey.root[None, :-1, :-1]
        level = change.intercept + jnp.sum(change.coefficients * centre, axis=1)
        tilt, width = linalg.matvec(root.mT, change.coefficients), jnp.sqrt(self.variance)
        return level / width, tilt / width[:, None], change.variance / self.variance / 2**0.5

    def moved(self, change: Self, survey: Survey) -> Self:
        moved = replace(
            super().moved(change, survey), variance=grown(self.variance, change.variance)
        )
        return choose(self._is_held(survey), self, moved.project(survey))

    def faults(self) -> Faults:
        return not_positive("variance", self.variance)

    def supports(self, values: Array) -> Array:
        return can_be_squared(values)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        if rounding.can_round(given, dtype):
            lines: Any = jax.device_get(self)
            rounding.refuse_lines(
                np.asarray(given),
                dtype,
                lines.coefficients,
                lines.intercept,
                lines.variance,
                self.label,
            )

    def around(self, centres: Points, rows: Rows) -> Self:
        survey = Survey.of_rows(rows, full=False)
        variance = jnp.maximum(survey.reach[-1] ** 2 / 4, self._floor(survey))
        return replace(self, intercept=centres[:, -1], variance=variance)

    def with_pseudo_row(self, statistics: Residuals, row_weight: Float[Array, ""]) -> Residuals:
        moments = statistics.moments
        extra = jnp.broadcast_to(row_weight * moments.pooled_variance, moments.mean.shape)
        return replace(statistics, moments=moments.widened(extra))


def _joined(data: object, columns: Names | None, name: str) -> Headed:
    if not (isinstance(data, tuple) and len(data) == 2):
        return read_numbers(data, columns, name)
    x = read_numbers(data[0], columns and columns[:-1], "x")
    y, n_rows = read_numbers(data[1], None, "y").values, len(x.values)
    if y.shape != (n_rows, 1):
        raise ValueError(f"y has shape {y.shape}, but needs one value for each of {n_rows} rows.")
    header = x.header and Header(columns or (*(x.header.names or ()), "y"))
    return Headed(stacked([x.values, y]), header)


class RegressionKernel(Kernel):
    coefficients: ByColumn
    intercept: PerComponent
    variance: PerComponent
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        dim = self.coefficients.shape[-1]
        return (dim + 2) * (dim + 3) // 2, 4

    def features(self, values: Array) -> tuple[Array, Array]:
        """The tile's centre, and the rows about it, behind a row of ones."""
        padded = with_ones(values.T)
        first = padded[:, 0]
        centre = first + sum_over_tile(lambda some: some - first[:, None], padded) / len(values)
        centre = jax.lax.stop_gradient(centre.at[0].set(0))
        return centre[1:], padded - centre[:, None]

    def _residuals(self, features: tuple[Array, Array]) -> Scores:
        centre, padded = features
        level = centre[-1] - self.intercept - jnp.sum(self.coefficients * centre[None, :-1], axis=1)
        line = jnp.column_stack([level, -self.coefficients, jnp.ones_like(level)])
        return product("kp,pt->kt", line, padded)

    def scores(self, features: tuple[Array, Array]) -> Scores:
        peak = self.log_weights + log_peak(self.variance[:, None] ** -0.5)
        return peak[:, None] - self._residuals(features) ** 2 / (2 * self.variance[:, None])

    def sums(self, features: tuple[Array, Array], responsibilities: Scores) -> Moments:
        dim, residuals = self.coefficients.shape[1], self._residuals(features)
        padded, pulls = features[1], responsibilities * residuals
        # In the order of `pairs`, the products with the residual end each run.
        is_residual = pairs(dim + 1, full=True)[1] == dim + 1
        sums = jnp.concatenate(
            [
                inner_products(responsibilities, pair_products(padded[:-1], full=True)),
                inner_products(pulls, padded)[:, :-1],
                jnp.sum(pulls * residuals, axis=1, keepdims=True),
            ],
            axis=1,
        )[:, np.argsort(np.argsort(is_residual, kind="stable"))]
        return unpack(sums, dim + 1, full=True).shifted(features[0].at[-1].set(0)[None])

    def statistics(self, sums: Moments) -> tuple[PerComponent, Residuals]:
        return sums.count, Residuals(sums, self.coefficients, self.intercept)
