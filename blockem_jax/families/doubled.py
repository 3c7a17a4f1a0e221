"""Fast kernels in float64, for components so narrow that float32 would cancel.

On a CPU those products take two to four times as long, and a centred kernel up to forty times.
They must be built and used within `jax.enable_x64`, and no transform may be applied to them.
"""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from blockem_jax.families import protocols
from blockem_jax.families.base import Family
from blockem_jax.families.kernel import Kernel, PerComponent, Scores

_MOST_ERROR = 1e-4  # in nats, which is what a fast kernel in float32 may lose for each column


def _as(dtype: str, tree: PyTree) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if eqx.is_inexact_array(a) else a, tree)


class Doubled(Kernel):
    """Takes and gives float32, but for its features and sums."""

    wide: Kernel
    error: PerComponent  # what float32 costs the parameters themselves

    @property
    def width(self) -> tuple[int, int]:
        shared, each = self.wide.width
        return 2 * shared, 2 * each

    def part(self, index: Array) -> Self:
        return type(self)(self.wide.part(index), self.error[index])

    def features(self, values: PyTree) -> PyTree:
        return self.wide.features(_as("float64", values))

    def scores(self, features: PyTree) -> Scores:
        # Whatever stands for the logarithm of 0 must stay finite.
        least = float(jnp.finfo("float32").min) / 2
        return _as("float32", jnp.maximum(self.wide.scores(features), least))

    def sums(self, features: PyTree, responsibilities: Scores) -> PyTree:
        return self.wide.sums(features, _as("float64", responsibilities))

    def statistics(self, sums: PyTree) -> tuple[PerComponent, PyTree]:
        return _as("float32", self.wide.statistics(sums))

    def rounding(self) -> PerComponent:
        return self.error + _as("float32", self.wide.rounding())

    def doubtful(self) -> Bool[Array, " components"]:
        return jnp.logical_not(self.wide.rounding() <= _MOST_ERROR)


def doubled_kernels(
    logs: Sequence[PerComponent], groups: Sequence[Family], surveys: Sequence[PyTree]
) -> list[Kernel]:
    """For stacks whose traits say that they have a kernel that `doubles`."""

    def of_stack(family: Family, log_weights: PerComponent, survey: PyTree) -> Kernel:
        wide = protocols.fast_kernel(*_as("float64", (family, log_weights, survey)))
        assert wide is not None
        return Doubled(wide, jnp.asarray(protocols.kernel(family, log_weights).rounding()))

    return list(map(of_stack, groups, logs, surveys))
