"""Von Mises-Fisher components, for rows of which only the direction matters."""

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
from blockem_jax.families.builtin import TableFamily, can_be_squared
from blockem_jax.families.gaussian.centred import CentredDiagonal
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Padded, Values
from blockem_jax.families.kernel import (
    ByColumn,
    Kernel,
    PerComponent,
    Scores,
)
from blockem_jax.families.protocols import Floored, Rounded, Tiled
from blockem_jax.numerics import sphere
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.elementary import SUM_ERROR, epsilon, grown, safe_divide
from blockem_jax.numerics.merging import merge_stacked
from blockem_jax.numerics.products import inner_products, product

# Allows directions typed to four digits.
_LENGTH_TOLERANCE = 1e-3


def _length(vectors: Float[Array, "... dim"]) -> Float[Array, "..."]:
    squares = jnp.sum(vectors**2, axis=-1)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _unit(vectors: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    return safe_divide(vectors, _length(vectors)[..., None])


@saveable
class VonMisesFisher(TableFamily, Tiled, Floored, Rounded):
    """Directions, such as those of embeddings. Each row is first scaled to length 1.

    - `direction` has shape (components, columns), and rows of length 1.
    - `concentration`: one number for each component, or one for all. 0 is uniform.
    - `columns` is as in `Family`. `missing` must be False.
    """

    direction: ByColumn
    concentration: PerComponent
    main: ClassVar[str] = "direction"
    support: ClassVar[str] = "rows whose length is neither 0 nor too large to square"
    takes_holes: ClassVar[bool] = False

    def __init__(
        self,
        direction: Numbers,
        concentration: Numbers,
        *,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        if missing:
            raise ValueError("VonMisesFisher takes no missing values: a direction needs all cells.")
        self.direction = own = as_parameter(direction, "direction")
        if own.ndim == 0 or own.shape[-1] < 2:
            raise ValueError(
                "VonMisesFisher needs two columns or more. Give angles as their cosine and sine."
            )
        stack = own.shape[:-1]
        self.concentration = broadcast_parameter(concentration, "concentration", stack, own.dtype)
        self._configure(columns=columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones / ones.shape[1] ** 0.5, 1.0, columns=columns, **options)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"direction": self.dim - 1, "concentration": 1}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(shares_units=True, careful_is_slow=self.dim > 16)

    def supports(self, values: Array) -> Array:
        is_null = jnp.sum(jnp.square(values), -1, keepdims=True) < jnp.finfo(values.dtype).tiny
        return can_be_squared(values) & ~is_null

    def faults(self) -> Faults:
        return {
            "The direction of component {index} must have length 1. Divide it by its length.": (
                jnp.abs(_length(self.direction) - 1) > _LENGTH_TOLERANCE
            ),
            "The concentration of component {index} is negative. Make it 0 or more.": (
                self.concentration < 0
            ),
        }

    def log_prob(self, row: Float[Array, " dim"]) -> Float[Array, ""]:
        return take(self, None).scores(row[None])[0, 0]

    def _log_peaks(self, log_weights: PerComponent) -> PerComponent:
        return log_weights + sphere.spread(self.concentration, self.dim).log_peak

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return _ByDistance(_unit(self.direction), self._log_peaks(log_weights), self.concentration)

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel:
        kappa, eps = self.concentration, epsilon(self.concentration)
        return _ByCosine(
            kappa[:, None] * _unit(self.direction),
            self._log_peaks(log_weights) - kappa,
            jax.lax.stop_gradient(2 * eps * kappa),
            # The spread is a difference from 1, and a score one from the concentration.
            kappa > min(self.dim / 16, 4) * eps**-0.5,
        )

    def score_rounding(self, survey: PyTree) -> PerComponent:
        kappa, eps = self.concentration, epsilon(self.concentration)
        return eps * (self.dim * (2 + jnp.log1p(kappa)) + jnp.sqrt(kappa) + eps * kappa)

    @property
    def _least_gap(self) -> float:
        """That of a component some fifty rounding steps wide."""
        return self.dim * epsilon(self.direction) ** 1.5

    @staticmethod
    def _gap(seen: Moments, direction: ByColumn | None = None) -> PerComponent:
        """The rows' mean of 1 - cos(angle) from `direction`, or else from their own."""
        length = _length(seen.mean)
        own = jnp.minimum(jnp.sum(seen.covariance, axis=1) / (1 + length), 1)
        if direction is None:
            return own
        return own + length * jnp.sum((_unit(direction) - _unit(seen.mean)) ** 2, axis=1) / 2

    def m_step(self, evidence: Evidence) -> Self:
        seen = evidence.statistics
        direction = choose(_length(seen.mean) > 0, _unit(seen.mean), self.direction)
        direction = constraints.unless_frozen(self, "direction", direction)
        gap = self._gap(seen, direction if self.frozen else None)
        best = sphere.best_concentration(jnp.clip(gap, self._least_gap, 1), self.dim)
        return replace(self, direction=direction, concentration=best)

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        seen, old, new = evidence.statistics, self.concentration, candidate.concentration
        rise, size = sphere.concentration_gain(old, new, self._gap(seen), self.dim)
        centred = replace(seen, scatter=jnp.zeros_like(seen.scatter))
        before, after = (
            k * self._gap(centred, own.direction) for k, own in ((old, self), (new, candidate))
        )
        return evidence.counts * (rise + before - after), evidence.counts * (size + before + after)

    @property
    def _most_concentration(self) -> float:
        return (self.dim - 1) / 2 / self._least_gap

    def project(self, survey: PyTree) -> Self:
        return replace(
            self, concentration=jnp.minimum(self.concentration, self._most_concentration)
        )

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        stacks = evidence.statistics, take(merge_stacked(evidence.statistics), None)
        own, whole = ((self._gap(seen) <= self._least_gap).astype(jnp.int32) for seen in stacks)
        return own, whole[0]

    def whiten(self, change: Self, survey: PyTree) -> tuple[ByColumn, PerComponent]:
        own = sphere.spread(self.concentration, self.dim)
        stiffness = jnp.sqrt(self.concentration * jnp.abs(1 - own.mean))
        return stiffness[:, None] * change.direction, change.concentration * jnp.sqrt(own.variance)

    def moved(self, change: Self, survey: PyTree) -> Self:
        kappa = grown(self.concentration, change.concentration)
        new = replace(self, direction=_unit(self.direction + change.direction), concentration=kappa)
        return choose(kappa < self._most_concentration / 4, new, self)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        gap_key, turn_key = jax.random.split(key)
        axis = _unit(self.direction)[labels]
        gap = sphere.draw_gaps(gap_key, self.concentration[labels], self.dim)[:, None]
        noise = jax.random.normal(turn_key, axis.shape, axis.dtype)
        across = _unit(noise - axis * jnp.sum(axis * noise, axis=1, keepdims=True))
        return (1 - gap) * axis + jnp.sqrt(gap * (2 - gap)) * across

    def points(self, values: Values) -> Points:
        return _unit(values)

    def around(self, centres: Points, rows: Rows) -> Self:
        return replace(self, direction=choose(_length(centres) > 0, _unit(centres), self.direction))

    def with_pseudo_row(self, statistics: Moments, row_weight: Float[Array, ""]) -> Moments:
        extra = row_weight * statistics.pooled_variance
        return statistics.widened(jnp.broadcast_to(extra, statistics.mean.shape))


class _ByDistance(CentredDiagonal):
    """Half the squared distance between two directions is 1 - cos(angle), and does not cancel.

    `log_weights` include the peaks, and `inverse_width` holds the concentrations.
    """

    def features(self, values: Values) -> Padded:
        return super().features(_unit(values))

    def scores(self, features: Padded) -> Scores:
        gaps = jnp.sum(self._offsets(features) ** 2, axis=1) / 2
        return self.log_weights[:, None] - self.inverse_width[:, None] * gaps

    def rounding(self) -> PerComponent:
        return jnp.zeros_like(self.log_weights)


class _ByCosine(Kernel):
    """Two products on the rows as they lie, whose lengths are divided out of the smaller side."""

    natural: ByColumn
    constant: PerComponent
    error: PerComponent
    is_doubtful: Array

    @property
    def width(self) -> tuple[int, int]:
        return self.natural.shape[-1], 2

    def features(self, values: Values) -> tuple[Values, Float[Array, " tile"]]:
        lengths = _length(values)
        return values, safe_divide(jnp.ones_like(lengths), lengths)

    def scores(self, features: tuple[Values, Array]) -> Scores:
        values, scale = features
        return inner_products(self.natural, values) * scale[None] + self.constant[:, None]

    def sums(self, features: tuple[Values, Array], responsibilities: Scores) -> PyTree:
        values, scale = features
        first = product("kt,td->kd", responsibilities * scale[None], values)
        return jnp.sum(responsibilities, axis=1), first

    def rounding(self) -> PerComponent:
        return self.error

    def doubtful(self) -> Array:
        return self.is_doubtful

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Moments]:
        count, mean = sums[0], safe_divide(sums[1], sums[0][:, None])
        # A spread lost in rounding errs on the wide side. The other kernel then mends it.
        spread = jnp.maximum(1 - jnp.sum(mean**2, axis=1), 8 * SUM_ERROR * epsilon(count))
        even = jnp.broadcast_to((count * spread / mean.shape[1])[:, None], mean.shape)
        return count, Moments(count, mean, even)
