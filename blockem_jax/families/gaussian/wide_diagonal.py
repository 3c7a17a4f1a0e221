"""The fast kernel for diagonal covariances over many columns, on a CPU.

Turning a wide tile on its side costs more than both products, so these read the rows as they lie.
"""

from functools import partial
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from blockem_jax.families.gaussian.fast import FastDiagonal
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Sums, Values
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.numerics.products import product

Powers = tuple[Values, Values]  # offsets from the centre, and their squares


class WideDiagonal(Kernel):
    fast: FastDiagonal

    def part(self, index: Array) -> Self:
        return type(self)(self.fast.part(index))

    @property
    def width(self) -> tuple[int, int]:
        return self.fast.width

    def features(self, values: Values) -> Powers:
        offsets = values - self.fast.survey.centre[None]
        return offsets, offsets**2

    def offsets(self, features: Powers) -> Float[Array, "dim tile"]:
        return features[0].T

    def scores(self, features: Powers) -> Scores:
        constant, *slopes = jnp.split(self.fast.natural, [1, 1 + features[0].shape[1]], axis=1)
        return sum(map(partial(product, "kd,td->kt"), slopes, features), constant)

    def sums(self, features: Powers, responsibilities: Scores) -> Sums:
        moments = (product("kt,td->kd", responsibilities, power) for power in features)
        return jnp.concatenate([jnp.sum(responsibilities, axis=1, keepdims=True), *moments], axis=1)

    def statistics(self, sums: Sums) -> tuple[PerComponent, Moments]:
        return self.fast.statistics(sums)

    def rounding(self) -> PerComponent:
        return self.fast.rounding()

    def doubtful(self) -> Bool[Array, " components"]:
        return self.fast.doubtful()
