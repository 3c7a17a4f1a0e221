"""Gaussian kernels that expand the square about one shared centre.

That turns the pass into two matrix products a tile, but cancels when a component lies many of its
own widths from the centre. Each kernel says for which components it is accurate.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import (
    Matrices,
    Padded,
    Sums,
    Values,
    cancellation_limit,
    log_peak,
    pair_products,
    pairs,
    score_error,
    unpack,
    with_ones,
)
from blockem_jax.families.kernel import ByColumn, LinearKernel, PerComponent, with_log_weights
from blockem_jax.families.survey import Survey
from blockem_jax.numerics import linalg
from blockem_jax.numerics.products import transposed


def _centred(values: Values, survey: Survey) -> Padded:
    return with_ones(transposed(values - survey.centre[None]))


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
            accurate=jnp.all(cancellation <= cancellation_limit(mean), axis=1),
            error=score_error(mean, precision, 1 + cancellation),
            survey=survey,
        )

    def features(self, values: Values) -> Float[Array, "features tile"]:
        return pair_products(_centred(values, self.survey), full=False)

    def offsets(self, features: Float[Array, "features tile"]) -> Float[Array, "dim tile"]:
        return features[1 : len(self.survey.centre) + 1]

    def statistics(self, sums: Sums) -> tuple[PerComponent, Moments]:
        moments = unpack(sums, len(self.survey.centre), full=False)
        return moments.count, moments.guarded(moments.mean**2).shifted(self.survey.centre[None])


class FastFull(LinearKernel):
    """Works in the survey's whitened frame, where correlated columns cancel far less."""

    mean: ByColumn
    offset: ByColumn

    @classmethod
    def of(
        cls, mean: ByColumn, covariance: Matrices, log_weights: PerComponent, survey: Survey
    ) -> "FastFull":
        assert survey.root is not None
        assert survey.whitener is not None
        root, whitener = linalg.factor(covariance)
        plain_offset = mean - survey.centre[None]
        offset = linalg.matvec(survey.whitener[None], plain_offset)
        framed = linalg.matmul(whitener, survey.root[None])
        affine = jnp.concatenate([-linalg.matvec(framed, offset)[..., None], framed], axis=-1)
        quadratic = linalg.matmul(affine.mT, affine)
        first, second = pairs(mean.shape[1], full=True)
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
            accurate=jnp.all(cancellation + entering <= cancellation_limit(mean), axis=1),
            error=score_error(mean, precision, cancellation + conditioning),
            mean=mean,
            offset=offset,
            survey=survey,
        )

    def features(self, values: Values) -> Float[Array, "features tile"]:
        assert self.survey.whitener is not None
        frame = jnp.pad(self.survey.whitener, ((1, 0), (1, 0))).at[0, 0].set(1)
        return pair_products(linalg.matmul(frame, _centred(values, self.survey)), full=True)

    def statistics(self, sums: Sums) -> tuple[PerComponent, Moments]:
        assert self.survey.root is not None
        framed = unpack(sums, self.mean.shape[1], full=True)
        root = self.survey.root[None]
        mean = self.mean + linalg.matvec(root, framed.mean - self.offset)
        scatter = linalg.symmetrise(linalg.sandwich(root, framed.scatter))
        squares = framed.mean**2 + linalg.diagonal(framed.covariance)
        largest_term = jnp.max(root**2 * squares[:, None], axis=-1)
        return framed.count, Moments(framed.count, mean, scatter).guarded(largest_term)
