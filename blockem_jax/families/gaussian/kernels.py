"""Gaussian scores and sums for a tile: a fast form and a centred one for each covariance shape.

The fast form expands the square about one shared centre, which turns the pass into two matrix
products but cancels when a component lies many of its own widths from that centre. The centred
form subtracts each mean first.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.survey import Survey
from blockem_jax.families.kernel import Kernel, LinearKernel, PerComponent, Scores, with_log_weights
from blockem_jax.numerics import linalg
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.hardware import product

ByColumn = Float[Array, "components dim"]
Matrices = Float[Array, "components dim dim"]
Values = Float[Array, "tile dim"]


def log_peak(inverse_widths: Float[Array, "... dim"]) -> Float[Array, "..."]:
    """The log density at the mean, from the diagonal of the whitening matrix."""
    return jnp.sum(jnp.log(inverse_widths) - math.log(2 * math.pi) / 2, axis=-1)


def _cancellation_limit(like: Array) -> float:
    """Up to this factor, cancellation leaves variances 4 digits in float32 and 9 in float64."""
    return 2.0**10 if like.dtype.itemsize == 4 else 2.0**20


def _score_error(mean: ByColumn, precision: ByColumn, cancellation: ByColumn) -> PerComponent:
    eps = epsilon(mean)
    # Rounding the mean itself costs this much, except at the floor, where it is exact.
    coarseness = (eps * mean) ** 2 * precision
    terms = eps * (cancellation + jnp.abs(jnp.log(precision)))
    error = jnp.sum(terms + jnp.where(coarseness < 0.2, coarseness / 16, 0), axis=1)
    return jax.lax.stop_gradient(error)


class FastDiagonal(LinearKernel):
    @classmethod
    def of(
        cls, mean: ByColumn, variance: ByColumn, log_weights: PerComponent, survey: Survey
    ) -> "FastDiagonal":
        offset, precision = mean - survey.centre[None], 1 / variance
        cancellation = offset**2 * precision
        constant = log_peak(jnp.sqrt(precision)) - jnp.sum(cancellation, axis=1) / 2
        natural = jnp.concatenate([constant[:, None], offset * precision, -precision / 2], axis=1)
        return cls(
            natural=with_log_weights(natural, log_weights),
            accurate=jnp.all(cancellation <= _cancellation_limit(mean), axis=1),
            error=_score_error(mean, precision, 1 + cancellation),
            survey=survey,
        )

    def features(self, values: Values) -> Float[Array, "features tile"]:
        centred = (values - self.survey.centre[None]).T
        return jnp.concatenate([jnp.ones_like(centred[:1]), centred, centred**2])

    def statistics(self, sums: Float[Array, "components features"]) -> tuple[PerComponent, Moments]:
        moments = Moments.from_sums(sums[:, 0], *jnp.split(sums[:, 1:], 2, axis=1))
        return moments.count, moments.shifted(self.survey.centre[None])


class FastFull(LinearKernel):
    """Works in the survey's whitened frame, where correlated columns cancel far less."""

    mean: ByColumn
    offset: ByColumn

    @classmethod
    def of(
        cls, mean: ByColumn, covariance: Matrices, log_weights: PerComponent, survey: Survey
    ) -> "FastFull":
        assert survey.root is not None and survey.whitener is not None
        root, whitener = linalg.factor(covariance)
        plain_offset = mean - survey.centre[None]
        offset = linalg.matvec(survey.whitener[None], plain_offset)
        framed = linalg.matmul(whitener, survey.root[None])
        affine = jnp.concatenate([-linalg.matvec(framed, offset)[..., None], framed], axis=-1)
        quadratic = linalg.matmul(affine.mT, affine)
        first, second = np.triu_indices(mean.shape[1] + 1)
        halves = jnp.asarray(np.where(first == second, 0.5, 1.0), mean.dtype)
        natural = -quadratic[:, first, second] * halves[None]
        natural = natural.at[:, 0].add(log_peak(linalg.diagonal(whitener)))

        variance = jnp.sum(linalg.matmul(survey.whitener[None], root) ** 2, axis=-1)
        cancellation = (offset**2 + variance) * linalg.diagonal(quadratic)[:, 1:]
        precision = jnp.sum(whitener**2, axis=-2)
        # Entering the frame rounds the rows as well, but only to first order.
        entering = jnp.abs(plain_offset) * jnp.sqrt(precision)
        conditioning = linalg.diagonal(covariance) * precision
        return cls(
            natural=with_log_weights(natural, log_weights),
            accurate=jnp.all(cancellation + entering <= _cancellation_limit(mean), axis=1),
            error=_score_error(mean, precision, cancellation + conditioning),
            mean=mean,
            offset=offset,
            survey=survey,
        )

    def features(self, values: Values) -> Float[Array, "features tile"]:
        assert self.survey.whitener is not None
        framed = linalg.matmul(self.survey.whitener, (values - self.survey.centre[None]).T)
        padded = jnp.concatenate([jnp.ones_like(framed[:1]), framed])
        first, second = np.triu_indices(len(padded))
        return padded[first] * padded[second]

    def statistics(self, sums: Float[Array, "components features"]) -> tuple[PerComponent, Moments]:
        assert self.survey.root is not None
        framed = _unpack(sums, self.mean.shape[1])
        root = self.survey.root[None]
        mean = self.mean + linalg.matvec(root, framed.mean - self.offset)
        scatter = linalg.symmetrise(linalg.sandwich(root, framed.scatter))
        return framed.count, Moments(framed.count, mean, scatter)


def _unpack(sums: Float[Array, "components features"], dim: int) -> Moments:
    """Moments from the sums of the distinct products of (1, x)."""
    first, second = np.triu_indices(dim + 1)
    place = np.zeros((dim + 1, dim + 1), np.int32)
    place[first, second] = place[second, first] = np.arange(len(first))
    return Moments.from_sums(sums[:, 0], sums[:, 1 : dim + 1], sums[:, place[1:, 1:]])


class _Centred(Kernel):
    mean: ByColumn
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        dim = self.mean.shape[-1]
        return dim, 2 + 2 * dim

    def features(self, values: Values) -> Float[Array, "dim tile"]:
        return values.T

    def _offsets(self, features: Float[Array, "dim tile"]) -> Float[Array, "components dim tile"]:
        return features[None] - self.mean[:, :, None]

    def statistics(self, sums: tuple[Array, Array, Array]) -> tuple[PerComponent, Moments]:
        return sums[0], Moments.from_sums(*sums).shifted(self.mean)


class CentredDiagonal(_Centred):
    inverse_width: ByColumn

    def scores(self, features: Float[Array, "dim tile"]) -> Scores:
        whitened = self._offsets(features) * self.inverse_width[:, :, None]
        peak = self.log_weights + log_peak(self.inverse_width)
        return peak[:, None] - jnp.sum(whitened**2, axis=1) / 2

    def sums(self, features: Array, responsibilities: Scores) -> tuple[Array, Array, Array]:
        offsets = self._offsets(features)
        first = product("kdt,kt->kd", offsets, responsibilities)
        second = product("kdt,kt->kd", offsets**2, responsibilities)
        return jnp.sum(responsibilities, axis=1), first, second

    def rounding(self) -> PerComponent:
        return _score_error(self.mean, self.inverse_width**2, jnp.ones_like(self.mean))


class CentredFull(_Centred):
    whitener: Matrices
    variance: ByColumn

    def scores(self, features: Float[Array, "dim tile"]) -> Scores:
        whitened = linalg.matmul(self.whitener, self._offsets(features))
        peak = self.log_weights + log_peak(linalg.diagonal(self.whitener))
        return peak[:, None] - jnp.sum(whitened**2, axis=1) / 2

    def sums(self, features: Array, responsibilities: Scores) -> tuple[Array, Array, Array]:
        offsets = self._offsets(features)
        shares = offsets * responsibilities[:, None]
        second = linalg.symmetrise(product("kit,kjt->kij", shares, offsets))
        return jnp.sum(responsibilities, axis=1), jnp.sum(shares, axis=2), second

    def rounding(self) -> PerComponent:
        precision = jnp.sum(self.whitener**2, axis=-2)
        return _score_error(self.mean, precision, self.variance * precision)
