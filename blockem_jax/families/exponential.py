"""Exponential families over independent columns, on the fused pass."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.families import protocols
from blockem_jax.families.base import Evidence, Points, Traits
from blockem_jax.families.builtin import TableFamily
from blockem_jax.families.kernel import (
    ByColumn,
    Kernel,
    LinearKernel,
    PerComponent,
    RowKernel,
    Scores,
    with_log_weights,
)
from blockem_jax.families.protocols import Tiled
from blockem_jax.families.survey import overall_moments
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.products import join

# Joined, they have the shape (terms, dim, tile).
Terms = list[Float[Array, "... tile"]]
Totals = Float[Array, "components terms dim"]


class ExponentialFamily(TableFamily, Tiled):
    """A cell's log density is the sum of `natural` times `terms`, plus a term of its own."""

    can_cancel: ClassVar[bool] = False  # whether it has a `magnitude`

    @abc.abstractmethod
    def terms(self, cells: PyTree) -> tuple[Terms, Float[Array, "dim tile"] | float]:
        """The sufficient statistics and the base measure of supported cells, rows last."""

    @abc.abstractmethod
    def natural(self) -> Totals: ...

    def magnitude(self, survey: PyTree) -> ByColumn | None:
        """The size of the products that cancel in a score; None if it is not known."""
        return None

    @property
    def traits(self) -> Traits:
        return super().traits._replace(careful_is_slow=self.can_cancel)

    def _by_cell(
        self, values: PyTree, function: Callable[[PyTree], PyTree]
    ) -> tuple[Any, Array, Array]:
        """`function` of harmless cells, which are real, and which rule their row out."""
        leaves = jax.tree.leaves(self.supports(values))
        real = jnp.all(jnp.stack(leaves), axis=0)
        absent = jnp.isnan(jax.tree.leaves(values)[0])
        # Other families of the same mixture may take cells that this one does not.
        cells = jax.tree.map(lambda leaf: jnp.where(real, leaf, self.harmless), values)
        return function(cells), real, ~real & ~absent

    @property
    def harmless(self) -> float:
        """A supported value, to compute with in place of one that is not."""
        return 0.0

    def real_terms(self, values: PyTree) -> tuple[Terms, Float[Array, " tile"]]:
        """`terms` with 0 for missing cells, and each row's base measure."""
        (terms, base), real, outside = self._by_cell(
            values, lambda cells: self.terms(jax.tree.map(jnp.transpose, cells))
        )
        dtype, (dim, tile) = terms[0].dtype, real.T.shape
        terms = [jnp.where(real.T[None], part.reshape(-1, dim, tile), 0) for part in terms]
        base = jnp.where(outside.T, -jnp.inf, jnp.where(real.T, jnp.asarray(base, dtype), 0))
        base = jnp.maximum(jnp.sum(base, axis=0), jnp.finfo(dtype).min / 2)
        return [part.reshape(-1, tile) for part in terms], base

    @abc.abstractmethod
    def cell_log_probs(self, cells: PyTree) -> Float[Array, " dim"]:
        """For supported cells, in a form that does not cancel."""

    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        densities, real, outside = self._by_cell(row, self.cell_log_probs)
        return jnp.where(jnp.any(outside), -jnp.inf, jnp.sum(jnp.where(real, densities, 0)))

    def from_totals(self, totals: Totals) -> PyTree:
        """The statistics, from weighted sums of the terms."""
        return totals

    def _linear(self, log_weights: PerComponent, magnitude: ByColumn | None) -> "TermKernel":
        natural = self.natural().reshape(len(log_weights), -1)
        natural = jnp.maximum(natural, jnp.finfo(natural.dtype).min / 2)
        natural = jnp.pad(natural, ((0, 0), (1, 1))).at[:, -1].set(1)
        if magnitude is None:
            magnitude = jnp.ones((len(natural), self.dim), natural.dtype)
        magnitude = jax.lax.stop_gradient(magnitude)
        return TermKernel(
            natural=with_log_weights(natural, log_weights),
            accurate=jnp.all(magnitude <= epsilon(natural) ** -0.5, axis=1),
            error=epsilon(natural) * jnp.sum(1 + magnitude, axis=1),
            survey=None,
            family=self,
        )

    def kernel(self, log_weights: PerComponent) -> Kernel:
        linear = self._linear(log_weights, None)
        return (
            CarefulTermKernel(RowKernel(self, log_weights), linear) if self.can_cancel else linear
        )

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel | None:
        magnitude = self.magnitude(survey)
        return None if magnitude is None else self._linear(log_weights, magnitude)

    def points(self, values: PyTree) -> Points:
        terms, _ = self.real_terms(values)
        _, real, _ = self._by_cell(values, lambda cells: None)
        cells = jnp.concatenate(terms).reshape(-1, *real.T.shape)
        return jnp.where(real.T[None], cells, jnp.nan).reshape(-1, len(real)).T

    def around(self, centres: Points, rows: Rows) -> Self:
        overall, _ = overall_moments(self.points(rows.values), rows.dense_weights(), full=False)
        totals = ((centres + overall[None]) / 2).reshape(len(centres), -1, self.dim)
        ones = jnp.ones(len(centres), rows.dtype)
        unused: Any = None
        return self.m_step(
            Evidence(ones, self.from_totals(totals), protocols.survey(self, rows), unused, ones[0])
        )

    def with_pseudo_row(self, statistics: PyTree, row_weight: Float[Array, ""]) -> Any:
        overall = jnp.sum(statistics, axis=0)
        return statistics + row_weight * safe_divide(overall, self.exposure(overall))[None]

    def exposure(self, totals: Float[Array, "terms dim"]) -> Float[Array, "1 dim"]:
        """How many observations these totals stand for."""
        return totals[:1]


class TermKernel(LinearKernel):
    family: ExponentialFamily

    def features(self, values: PyTree) -> Float[Array, "features tile"]:
        terms, base = self.family.real_terms(values)
        return join(jnp.ones_like(base)[None], *terms, base[None])

    def statistics(self, sums: Float[Array, "components features"]) -> tuple[PerComponent, PyTree]:
        totals = sums[:, 1:-1].reshape(len(sums), -1, self.family.dim)
        return sums[:, 0], self.family.from_totals(totals)


class CarefulTermKernel(Kernel):
    """Scores cell by cell. Sums of positive terms do not cancel, so they stay one product."""

    by_row: RowKernel
    linear: TermKernel

    @property
    def width(self) -> tuple[int, int]:
        return self.linear.width[0], self.by_row.width[1]

    def features(self, values: PyTree) -> tuple[PyTree, Array]:
        return values, self.linear.features(values)

    def scores(self, features: tuple[PyTree, Array]) -> Scores:
        return self.by_row.scores(features[0])

    def sums(self, features: tuple[PyTree, Array], responsibilities: Scores) -> Array:
        return self.linear.sums(features[1], responsibilities)

    def statistics(self, sums: Array) -> tuple[PerComponent, PyTree]:
        return self.linear.statistics(sums)

    def rounding(self) -> PerComponent:
        return 8 * self.linear.rounding()
