"""Gaussian kernels that subtract each component's mean first, and so never cancel."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import (
    Matrices,
    Padded,
    Sums,
    Values,
    log_peak,
    pairs,
    score_error,
    unpack,
    with_ones,
)
from blockem_jax.families.kernel import ByColumn, Kernel, PerComponent, Scores
from blockem_jax.numerics import linalg
from blockem_jax.numerics.products import product, sum_over_tile

# With more columns, one matrix product for each component beats summing every pair.
_MOST_PAIRED_COLUMNS = 10


class _Centred(Kernel):
    mean: ByColumn
    log_weights: PerComponent
    full: ClassVar[bool]

    def features(self, values: Values) -> Padded:
        return with_ones(values.T)

    def _offsets(self, features: Padded) -> Float[Array, "components dim tile"]:
        return features[None, 1:] - self.mean[:, :, None]

    def statistics(self, sums: Sums) -> tuple[PerComponent, Moments]:
        moments = unpack(sums, self.mean.shape[1], self.full)
        return moments.count, moments.guarded(moments.mean**2).shifted(self.mean)


class CentredDiagonal(_Centred):
    inverse_width: ByColumn
    full: ClassVar[bool] = False

    @property
    def width(self) -> tuple[int, int]:
        dim = self.mean.shape[-1]
        return dim, 2 + dim // 4  # the offsets are summed as they are made

    def sums(self, features: Padded, responsibilities: Scores) -> Sums:
        def total(power: int) -> ByColumn:
            return sum_over_tile(
                lambda shares, some: shares[:, None] * self._offsets(some) ** power,
                responsibilities,
                features,
            )

        return jnp.column_stack([jnp.sum(responsibilities, axis=1), total(1), total(2)])

    def scores(self, features: Padded) -> Scores:
        whitened = self._offsets(features) * self.inverse_width[:, :, None]
        peak = self.log_weights + log_peak(self.inverse_width)
        return peak[:, None] - jnp.sum(whitened**2, axis=1) / 2

    def rounding(self) -> PerComponent:
        return score_error(self.mean, self.inverse_width**2, jnp.ones_like(self.mean))


class CentredFull(_Centred):
    whitener: Matrices
    variance: ByColumn
    full: ClassVar[bool] = True

    @property
    def width(self) -> tuple[int, int]:
        dim = self.mean.shape[-1]
        return dim, 2 + dim

    def sums(self, features: Padded, responsibilities: Scores) -> Sums:
        dim = self.mean.shape[-1]
        first, second = pairs(dim, full=True)
        origin = jnp.pad(self.mean, ((0, 0), (1, 0)))[:, :, None]
        if dim > _MOST_PAIRED_COLUMNS:
            offsets = features[None] - origin
            squares = product("kit,kjt->kij", offsets * responsibilities[:, None], offsets)
            return squares[:, first, second]
        left_origin, right_origin = origin[:, first], origin[:, second]
        return sum_over_tile(
            lambda shares, left, right: (
                shares[:, None] * (left[None] - left_origin) * (right[None] - right_origin)
            ),
            responsibilities,
            features[first],
            features[second],
        )

    def scores(self, features: Padded) -> Scores:
        whitened = product("kij,kjt->kit", self.whitener, self._offsets(features))
        peak = self.log_weights + log_peak(linalg.diagonal(self.whitener))
        return peak[:, None] - jnp.sum(whitened**2, axis=1) / 2

    def rounding(self) -> PerComponent:
        precision = jnp.sum(self.whitener**2, axis=-2)
        return score_error(self.mean, precision, self.variance * precision)
