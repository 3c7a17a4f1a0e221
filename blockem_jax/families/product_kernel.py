"""The pass over a product of families."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from blockem_jax.families.kernel import Kernel, LinearKernel, PerComponent, Scores
from blockem_jax.numerics.products import inner_products, join, linear_scores

Features = tuple[Array | None, list[PyTree]]


class ProductKernel(Kernel):
    """Scores add up over the parts. All the linear ones share one pair of matrix products."""

    kernels: tuple[Kernel, ...]
    log_weights: PerComponent
    names: tuple[str, ...] = eqx.field(static=True)

    @property
    def _linear(self) -> list[LinearKernel]:
        return [kernel for kernel in self.kernels if isinstance(kernel, LinearKernel)]

    @property
    def _others(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not isinstance(kernel, LinearKernel)]

    @property
    def width(self) -> tuple[int, int]:
        return sum(k.width[0] for k in self.kernels), 2 + sum(k.width[1] for k in self._others)

    def part(self, index: Array) -> Self:
        kernels = tuple(kernel.part(index) for kernel in self.kernels)
        return type(self)(kernels, self.log_weights[index], self.names)

    def features(self, values: PyTree) -> Features:
        linear: list[Array] = []
        others: list[PyTree] = []
        for kernel, name in zip(self.kernels, self.names, strict=True):
            (linear if isinstance(kernel, LinearKernel) else others).append(
                kernel.features(values[name])
            )
        return join(*linear) if linear else None, others

    def scores(self, features: Features) -> Scores:
        joined, others = features
        scores = [kernel.scores(own) for kernel, own in zip(self._others, others, strict=True)]
        if joined is not None:
            natural = jnp.concatenate([kernel.natural for kernel in self._linear], axis=1)
            scores.append(linear_scores(natural, joined))
        return sum(scores, self.log_weights[:, None])

    def sums(self, features: Features, responsibilities: Scores) -> PyTree:
        joined, others = features
        pairs = zip(self._others, others, strict=True)
        return (
            None if joined is None else inner_products(responsibilities, joined),
            [kernel.sums(own, responsibilities) for kernel, own in pairs],
        )

    def statistics(self, sums: PyTree) -> tuple[PerComponent, PyTree]:
        edges = np.cumsum([kernel.natural.shape[1] for kernel in self._linear])[:-1]
        linear = iter([] if sums[0] is None else jnp.split(sums[0], edges, axis=1))
        others = iter(sums[1])
        counts, parts = zip(
            *(
                k.statistics(next(linear if isinstance(k, LinearKernel) else others))
                for k in self.kernels
            ),
            strict=True,
        )
        return counts[0], parts

    def rounding(self) -> PerComponent | float:
        return sum(kernel.rounding() for kernel in self.kernels)

    def doubtful(self) -> Any:
        doubts = jnp.broadcast_arrays(*(kernel.doubtful() for kernel in self.kernels))
        return jnp.any(jnp.stack(doubts), axis=0)
