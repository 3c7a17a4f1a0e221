"""Gaussian kernels that marginalise NaN cells.

Scores are exact densities of the observed cells. The statistics are the expected ones of whole
rows, so the M-step is the ordinary one.
"""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.families.gaussian.centred import CentredDiagonal
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Matrices, Padded, Sums, Values, score_error
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.numerics import linalg
from blockem_jax.numerics.elementary import HALF_LOG_TAU
from blockem_jax.numerics.products import inner_products, product

Columns = Float[Array, "dim tile"]


class MissingDiagonal(CentredDiagonal):
    def _offsets(self, features: Padded) -> Float[Array, "components dim tile"]:
        return jnp.where(jnp.isnan(features[None, 1:]), 0, super()._offsets(features))

    def scores(self, features: Padded) -> Scores:
        peaks = jnp.log(self.inverse_width) - HALF_LOG_TAU
        return super().scores(features) - product("kd,dt->kt", peaks, _absent(features))

    def sums(self, features: Padded, responsibilities: Scores) -> Sums:
        unseen = inner_products(responsibilities, _absent(features)) / self.inverse_width**2
        return super().sums(features, responsibilities).at[:, -unseen.shape[1] :].add(unseen)


def _absent(features: Padded) -> Columns:
    return jnp.isnan(features[1:]).astype(features.dtype)


class Conditioned(NamedTuple):
    """Each component, given the observed cells of each row."""

    log_density: Scores
    offset: Float[Array, "dim components tile"]  # of the expected row from the component's mean
    covariance: Float[Array, "dim dim components tile"]


def condition(mean: ByColumn, covariance: Matrices, cells: Columns) -> Conditioned:
    """Condition on one column after another: a Cholesky factorisation that skips the NaNs."""

    def observe(sofar: Conditioned, column: Array) -> tuple[Conditioned, None]:
        seen, cross = ~jnp.isnan(cells[column])[None], sofar.covariance[column]
        variance = cross[column]
        value = jnp.nan_to_num(cells[column])[None] - mean[:, column, None]
        surprise = value - sofar.offset[column]
        density = -HALF_LOG_TAU - (jnp.log(variance) + surprise**2 / variance) / 2
        slope = jnp.where(seen[None], cross / variance[None], 0)
        return Conditioned(
            sofar.log_density + jnp.where(seen, density, 0),
            sofar.offset + slope * surprise[None],
            sofar.covariance - slope[:, None] * cross[None],
        ), None

    (size, dim), tile = mean.shape, cells.shape[1]
    start = Conditioned(
        jnp.zeros((size, tile), mean.dtype),
        jnp.zeros((dim, size, tile), mean.dtype),
        jnp.broadcast_to(jnp.moveaxis(covariance, 0, -1)[..., None], (dim, dim, size, tile)),
    )
    return jax.lax.scan(observe, start, jnp.arange(dim, dtype=jnp.int32))[0]


class OfExpectedRows(Kernel):
    """Its sums are those of 1, of the expected offsets from the mean, and of their squares."""

    mean: ByColumn
    log_weights: PerComponent

    @abc.abstractmethod
    def expected_rows(self, features: PyTree, shares: Scores) -> Values:
        """The mean of each row, given its observed cells and its `shares` of the components."""

    def statistics(self, sums: tuple[Array, Array, Array]) -> tuple[PerComponent, Moments]:
        moments = Moments.from_sums(*sums)
        return moments.count, moments.guarded(moments.mean**2).shifted(self.mean)


class MissingFull(OfExpectedRows):
    covariance: Matrices

    @property
    def width(self) -> tuple[int, int]:
        dim = self.mean.shape[-1]
        return dim, 2 * dim * (dim + 1)

    def features(self, values: Values) -> Columns:
        return values.T

    def scores(self, features: Columns) -> Scores:
        return self.log_weights[:, None] + condition(self.mean, self.covariance, features)[0]

    def sums(self, features: Columns, responsibilities: Scores) -> tuple[Array, Array, Array]:
        _, offset, covariance = condition(self.mean, self.covariance, features)
        absent = jnp.isnan(features)[:, None]
        # Observed cells are known exactly, whatever rounding the conditioning has left.
        offset = jnp.where(
            absent, offset, jnp.nan_to_num(features)[:, None] - self.mean.T[..., None]
        )
        second = offset[:, None] * offset[None] + jnp.where(
            absent[:, None] & absent[None], covariance, 0
        )
        return (
            jnp.sum(responsibilities, axis=1),
            product("kt,ikt->ki", responsibilities, offset),
            linalg.symmetrise(product("kt,ijkt->kij", responsibilities, second)),
        )

    def expected_rows(self, features: Columns, shares: Scores) -> Values:
        offset = condition(self.mean, self.covariance, features).offset
        return jnp.sum(shares[None] * (self.mean.T[..., None] + offset), axis=1).T

    def rounding(self) -> PerComponent:
        precision = jnp.sum(linalg.factor(self.covariance)[1] ** 2, axis=-2)
        return score_error(self.mean, precision, linalg.diagonal(self.covariance) * precision)
