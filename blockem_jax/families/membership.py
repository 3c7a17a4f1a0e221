"""Mixing weights that are a softmax of covariates.

Q has no closed maximum here. But log(Z) is at most log(Z0) + Z / Z0 - 1, which leaves one Poisson
regression for each component, and a Newton step on those can be shortened so that it surely gains.
Both need only moments of the covariates, so a round is still one pass.
"""

from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from blockem_jax.data import covariates
from blockem_jax.data.arrays import Numbers, as_parameter, broadcast_parameter, float_type
from blockem_jax.data.covariates import Levels
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data
from blockem_jax.families.base import Columns, Evidence, Gain, Traits
from blockem_jax.families.builtin import TableFamily, can_be_squared
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Values, pair_products, unpack, with_ones
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.families.residuals import Residuals
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.products import inner_products, product


class Pulls(NamedTuple):
    """Moments of the covariates, with the rows weighed in two ways."""

    found: Moments  # by their responsibilities
    expected: Residuals  # by their weights, whose log odds are the line


class _Slope(NamedTuple):
    """The bound's derivatives, by each component's log odds at the `centre` and then its slopes."""

    centre: ByColumn
    mass: PerComponent
    scatter: Float[Array, "components dim dim"]
    level: PerComponent
    tilt: ByColumn
    survey: Survey

    def measured(self, level: PerComponent, tilt: ByColumn) -> tuple[PerComponent, ...]:
        """For a step: its first two derivatives, and the most that it adds to a row's log odds."""
        first = self.level * level + jnp.sum(self.tilt * tilt, axis=1)
        second = self.mass * level**2 + jnp.sum(tilt * linalg.matvec(self.scatter, tilt), axis=1)
        reach = (
            tilt * (self.survey.centre[None] - self.centre)
            + jnp.abs(tilt) * self.survey.reach[None]
        )
        return first, second, jnp.maximum(level + jnp.sum(reach, axis=1), 1e-3)

    def step(self) -> tuple[PerComponent, ByColumn]:
        dim, is_idle = self.tilt.shape[1], self.survey.constant[None]
        # Damping only shortens the step, and keeps it finite along collinear covariates.
        damping = 16 * dim * epsilon(self.tilt) * linalg.diagonal(self.scatter)
        damping += 16 * self.survey.variance_floor(self.centre) * self.mass[:, None]
        damping = jnp.where(is_idle | (damping < jnp.finfo(damping.dtype).tiny), 1, damping)
        _, whitener = linalg.factor(
            self.scatter + linalg.diagonal_matrix(jax.lax.stop_gradient(damping))
        )
        tilt = linalg.matvec(whitener.mT, linalg.matvec(whitener, self.tilt))
        tilt = jnp.where(is_idle | ~jnp.isfinite(tilt), 0, tilt)
        level = safe_divide(self.level, jnp.maximum(self.mass, epsilon(tilt) * self.level))
        most = jax.lax.stop_gradient(self.measured(level, tilt)[2])
        length = jnp.log1p(most) / most
        return length * level, length[:, None] * tilt


@saveable
class Membership(TableFamily, Tiled, Floored, Rounded):
    """Gives each row the mixing weights `softmax(intercept + coefficients @ covariates)`.

    - `coefficients` has shape (components, covariates), and `intercept` (components,). After a fit
      both are 0 for the first component, so the others hold log odds against that one.
    - `columns`: the names by which to find the covariates in a table.
    - `levels`: for each of those, its labels, or None if it holds numbers. Every label but the
      first has a coefficient.
    """

    coefficients: ByColumn
    intercept: PerComponent
    levels: Levels | None = eqx.field(static=True)
    main: ClassVar[str] = "coefficients"
    axes: ClassVar[tuple[str, ...]] = ("covariates",)
    support: ClassVar[str] = "numbers small enough to square"
    takes_holes: ClassVar[bool] = False

    def __init__(
        self,
        coefficients: Numbers,
        intercept: Numbers = 0.0,
        *,
        columns: Columns = None,
        levels: Levels | None = None,
    ) -> None:
        self.coefficients = own = as_parameter(coefficients, "coefficients")
        self.intercept = broadcast_parameter(intercept, "intercept", own.shape[:-1], own.dtype)
        self.levels = levels and tuple(labels and tuple(labels) for labels in levels)
        self._configure(columns=columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        names, levels = covariates.found_in(data)
        table = covariates.coded(data, names, levels)
        zeros = np.zeros((size, table.shape[1]), float_type(table))
        return cls(zeros, columns=names, levels=levels)

    @property
    def terms(self) -> tuple[Hashable, ...] | None:
        """What each coefficient stands for, if the covariates have names."""
        return covariates.terms(self.columns, self.levels)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"intercept": 1, "coefficients": self.dim}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(least_rows=1, is_coupled=True, q_reads_rows=True)

    def read(self, data: object, name: str) -> PyTree:
        return covariates.coded(data, self.columns, self.levels)

    def check_shapes(self, values: PyTree) -> None:
        TableFamily.check_shapes(replace(self, columns=self.terms), values)

    def label(self, column: int) -> Hashable:
        return column if self.terms is None else self.terms[column]

    def supports(self, values: Array) -> Array:
        return can_be_squared(values)

    def log_prob(self, row: Array) -> Float[Array, ""]:
        raise TypeError(
            "A Membership is no family of components. Give it to a Mixture as membership=."
        )

    def kernel(self, log_weights: PerComponent) -> Kernel:
        """The weights say only which components there are."""
        return _Kernel(self.coefficients, self.intercept, jnp.isneginf(log_weights))

    def survey(self, rows: Data | None) -> Survey | None:
        return None if rows is None else Survey.of_rows(rows, full=False)

    def score_rounding(self, survey: Survey | None) -> PerComponent:
        return epsilon(self.intercept) * (2 + 2 * jnp.abs(self.intercept))

    def _slope(self, evidence: Evidence) -> _Slope:
        """Statistics from earlier gates, as in a window, are brought up to this one."""
        found, dim = evidence.statistics.found, self.dim
        own = evidence.statistics.expected.from_line(self.coefficients, self.intercept).moments
        centre = own.mean[:, :dim]
        return _Slope(
            centre,
            own.count,
            own.scatter[:, :dim, :dim],
            found.count - own.count + own.count * own.mean[:, dim],
            found.count[:, None] * (found.mean - centre) + own.scatter[:, dim, :dim],
            evidence.survey,
        )

    def _step(self, slope: _Slope) -> tuple[PerComponent, ByColumn]:
        level, tilt = slope.step()
        return level - jnp.sum(tilt * slope.centre, axis=1), tilt

    def m_step(self, evidence: Evidence) -> Self:
        rise, tilt = self._step(self._slope(evidence))
        new = replace(self, intercept=self.intercept + rise, coefficients=self.coefficients + tilt)
        return new.against_first()

    def against_first(self) -> Self:
        """The same membership, with log odds of 0 for the first component."""
        return jax.tree.map(lambda leaf: leaf - leaf[:1], self)

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        """A lower bound. Any common shift leaves Q alone, so it takes the one of the M-step."""
        slope = self._slope(evidence)
        changes = candidate.intercept - self.intercept, candidate.coefficients - self.coefficients
        pairs = zip(changes, self._step(slope), strict=True)
        rise, tilt = (change + (own - change)[:1] for change, own in pairs)
        first, second, most = slope.measured(rise + jnp.sum(tilt * slope.centre, axis=1), tilt)
        bend = jnp.where(
            most < 0.1, 1 / 2 + most / 6 + most**2 / 23, (jnp.expm1(most) - most) / most**2
        )
        cost = jnp.where(second > 0, bend * second, 0)
        return first - cost, jnp.abs(first) + cost

    def whiten(self, change: Self, survey: Survey) -> tuple[PerComponent, ByColumn]:
        level = change.intercept + jnp.sum(change.coefficients * survey.centre[None], axis=1)
        tilt = change.coefficients * survey.reach[None] / 2
        return level - jnp.mean(level), tilt - jnp.mean(tilt, axis=0, keepdims=True)


class _Kernel(Kernel):
    """It needs all the components at once."""

    coefficients: ByColumn
    intercept: PerComponent
    is_absent: Array

    @property
    def width(self) -> tuple[int, int]:
        dim = self.coefficients.shape[1]
        return (dim + 1) * (dim + 2) // 2, 3

    def features(self, values: Values) -> tuple[Array, Array, Scores]:
        """About the tile's own centre, so that no moment cancels."""
        origin = jax.lax.stop_gradient(values[0] + jnp.mean(values - values[:1], axis=0))
        odds = product("kp,tp->kt", self.coefficients, values) + self.intercept[:, None]
        odds = jnp.where(self.is_absent[:, None], -jnp.inf, odds)
        return origin, with_ones((values - origin[None]).T), jax.nn.log_softmax(odds, axis=0)

    def scores(self, features: tuple[Array, Array, Scores]) -> Scores:
        return features[2]

    def sums(self, features: tuple[Array, Array, Scores], responsibilities: Scores) -> PyTree:
        (origin, padded, log_shares), dim = features, self.coefficients.shape[1]
        shares = jnp.exp(log_shares) * jnp.sum(responsibilities, axis=0, keepdims=True)
        expected = unpack(inner_products(shares, pair_products(padded, True)), dim, full=True)
        first = inner_products(responsibilities, padded)
        mean = safe_divide(first[:, 1:], first[:, :1])
        found = Moments(first[:, 0], mean, jnp.zeros_like(mean))
        return found.shifted(origin[None]), expected.shifted(origin[None])

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Pulls]:
        found, own = sums
        padded = Moments(
            own.count,
            jnp.pad(own.mean, ((0, 0), (0, 1))),
            jnp.pad(own.scatter, ((0, 0), (0, 1), (0, 1))),
        )
        return found.count, Pulls(found, Residuals(padded, self.coefficients, self.intercept))
