"""The statistics of a linear fit."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import ArrayLike

from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, replace
from blockem_jax.numerics.merging import Statistics


class Residuals(Statistics):
    """Moments of the predictors and the residual from a line.

    Those of the response itself would cancel wherever the line explains most of it.
    """

    moments: Moments
    coefficients: ByColumn
    intercept: PerComponent

    def from_line(self, coefficients: ByColumn, intercept: PerComponent) -> Self:
        dim = coefficients.shape[-1]
        last = jnp.concatenate(
            [self.coefficients - coefficients, jnp.ones_like(intercept)[..., None]], -1
        )
        shear = linalg.diagonal_matrix(jnp.ones_like(last)).at[..., dim, :].set(last)
        mean = linalg.matvec(shear, self.moments.mean).at[..., dim].add(self.intercept - intercept)
        moments = Moments(self.moments.count, mean, linalg.sandwich(shear, self.moments.scatter))
        return type(self)(moments, coefficients, intercept)

    def merge(self, other: Self) -> Self:
        heavy, light = choose(
            self.moments.count >= other.moments.count, (self, other), (other, self)
        )
        light = light.from_line(heavy.coefficients, heavy.intercept)
        return replace(heavy, moments=heavy.moments.merge(light.moments))

    def scale(self, factor: ArrayLike) -> Self:
        return replace(self, moments=self.moments.scale(factor))
