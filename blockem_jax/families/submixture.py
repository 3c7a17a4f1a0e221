"""Components that are themselves mixtures."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data
from blockem_jax.data.sources.unrolled import merged_axes
from blockem_jax.families import constraints, protocols
from blockem_jax.families import stacks as stacking
from blockem_jax.families.base import Evidence, Family
from blockem_jax.families.composite import Composite
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.families.survey import Trials
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import safe_log


@saveable
class Submixture(Composite):
    """K mixtures of J components each. `Mixture` makes one of any mixture given as a component.

    The first part is the inner weights, as a `Multinomial` whose counts are the responsibilities.
    The fields of the others have the leading axes (K, J).
    """

    def __init__(self, weights: Family, groups: Sequence[Family]) -> None:
        if not all(map(constraints.are_separate, groups)):
            raise ValueError("A mixture that serves as a component cannot have tied parameters.")
        self.parts = (weights, *groups)
        self._configure()

    @property
    def weights(self) -> Float[Array, "components inner"]:
        return self.parts[0].probabilities  # type: ignore[attr-defined]

    @property
    def components(self) -> Any:
        return self.parts[1] if len(self.parts) == 2 else self.parts[1:]

    @property
    def part_names(self) -> list[str]:
        return ["weights", *(f"components[{n}]" for n in range(len(self.parts) - 1))]

    @property
    def _sizes(self) -> list[int]:
        return [jax.tree.leaves(part)[0].shape[1] for part in self.parts[1:]]

    @property
    def stacks(self) -> list[Family]:
        return [self.parts[0], *map(merged_axes, self.parts[1:])]

    def from_stacks(self, stacks: Sequence[Family]) -> Self:
        nested = (_nested(stack, self.n_components) for stack in stacks[1:])
        return replace(self, parts=(stacks[0], *nested))

    def _inner_weights(self) -> list[PerComponent]:
        return [own.ravel() for own in jnp.split(self.weights, np.cumsum(self._sizes)[:-1], axis=1)]

    def _evidence(self, evidence: Evidence) -> Iterator[Evidence]:
        def fold(number: int, body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
            kernel = self.kernel(jnp.zeros_like(evidence.counts))
            return evidence.fold(
                lambda values, shares: body(
                    values, kernel.inner_shares(kernel.features(values), shares)[number]
                )
            )

        (inner, *statistics), (single, *surveys) = evidence.statistics, evidence.survey
        yield evidence._replace(statistics=inner, survey=single)
        for n, counts in enumerate(jnp.split(inner[..., 0], np.cumsum(self._sizes)[:-1], axis=1)):
            yield evidence._replace(
                counts=counts.ravel(),
                statistics=merged_axes(statistics[n]),
                survey=surveys[n],
                fold=partial(fold, n),
            )

    def _kernel(self, log_weights: PerComponent, kernels: Sequence[Kernel]) -> "SubmixtureKernel":
        members = tuple(
            jnp.arange(len(log_weights) * size, dtype=jnp.int32).reshape(-1, size)
            for size in self._sizes
        )
        return SubmixtureKernel(tuple(kernels), members, log_weights)

    def kernel(self, log_weights: PerComponent) -> "SubmixtureKernel":
        pairs = zip(self.stacks[1:], self._inner_weights(), strict=True)
        return self._kernel(log_weights, [protocols.kernel(s, safe_log(own)) for s, own in pairs])

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel | None:
        kernels = stacking.fast_kernels(
            list(map(safe_log, self._inner_weights())), self.stacks[1:], survey[1:]
        )
        return self._kernel(log_weights, kernels) if kernels else None

    def survey(self, rows: Data | None) -> PyTree:
        single = Trials(*jnp.ones((2, 1), self.weights.dtype))
        return single, *(protocols.survey(stack, rows) for stack in self.stacks[1:])

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        first, *others = super().whiten(change, survey)
        scaled = list(map(stacking.scaled_by_root, others, self._inner_weights()))
        return first, _nested(scaled, self.n_components)

    def with_pseudo_row(self, statistics: PyTree, row_weight: Float[Array, ""]) -> PyTree:
        softened = super().with_pseudo_row(
            (statistics[0], *merged_axes(statistics[1:])), row_weight
        )
        return softened[0], *_nested(softened[1:], self.n_components)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
        own_key, key = jax.random.split(key)
        inner = jax.random.categorical(own_key, safe_log(self.weights)[labels]).astype(labels.dtype)
        places = jnp.arange(self.weights.size, dtype=labels.dtype)
        firsts = np.cumsum([0, *self._sizes])[1:-1] * self.n_components
        table = jnp.concatenate(_nested(jnp.split(places, firsts), self.n_components), axis=1)
        return stacking.sample(self.stacks[1:], key, table[labels, inner])

    def read(self, data: object, name: str) -> PyTree:
        return protocols.read(stacking.reader(self.parts[1:]), data, name)

    def accepts(self, values: PyTree) -> PyTree:
        return stacking.accepts(self.parts[1:], values)

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        return protocols.explain(self.parts[1], path, column)

    def points(self, values: PyTree) -> Array:
        return protocols.points(self.stacks[1], values)

    def check_shapes(self, values: PyTree) -> None:
        # Shapes alone, so that checking compiles nothing.
        for stack in jax.eval_shape(merged_axes, self.parts[1:]):
            protocols.check_shapes(stack, values)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        for stack in self.stacks[1:]:
            protocols.refuse_rounding(stack, given, dtype)


def _nested(tree: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), tree)


class SubmixtureKernel(Kernel):
    kernels: tuple[Kernel, ...]  # over all the inner components, whichever part this is
    members: tuple[Int[Array, "components inner"], ...]
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        pairs = zip(self.kernels, self.members, strict=True)
        each = sum(kernel.width[1] * own.shape[-1] for kernel, own in pairs)
        return sum(kernel.width[0] for kernel in self.kernels), 2 + each

    def part(self, index: Array) -> Self:
        members = tuple(own[index] for own in self.members)
        return replace(self, members=members, log_weights=self.log_weights[index])

    def _own_kernels(self) -> list[Kernel]:
        return [k.part(own.ravel()) for k, own in zip(self.kernels, self.members, strict=True)]

    def features(self, values: PyTree) -> list[PyTree]:
        return stacking.all_features(self.kernels, values)

    def _normalised(self, features: list[PyTree]) -> tuple[Array, Scores]:
        scores = [k.scores(own) for k, own in zip(self._own_kernels(), features, strict=True)]
        inner = jnp.concatenate(_nested(scores, len(self.log_weights)), axis=1)
        return jax.vmap(stacking.normalise)(inner)

    def scores(self, features: list[PyTree]) -> Scores:
        return self.log_weights[:, None] + self._normalised(features)[1]

    def inner_shares(self, features: list[PyTree], responsibilities: Scores) -> list[Scores]:
        shares = self._normalised(features)[0] * responsibilities[:, None]
        edges = np.cumsum([own.shape[1] for own in self.members])[:-1]
        return merged_axes(jnp.split(shares, edges, axis=1))

    def sums(self, features: list[PyTree], responsibilities: Scores) -> PyTree:
        shares = self.inner_shares(features, responsibilities)
        parts = zip(self._own_kernels(), features, shares, strict=True)
        return _nested([k.sums(*own) for k, *own in parts], len(responsibilities))

    def statistics(self, sums: PyTree) -> tuple[PerComponent, PyTree]:
        found = [k.statistics(own) for k, own in zip(self.kernels, merged_axes(sums), strict=True)]
        counts, statistics = zip(*_nested(found, len(self.log_weights)), strict=True)
        inner = jnp.concatenate(counts, axis=1)
        return jnp.sum(inner, axis=1), (inner[..., None], *statistics)

    def _worst(self, measure: Callable[[Kernel], Any]) -> Array:
        pairs = zip(self.kernels, self.members, strict=True)
        found = [jnp.broadcast_to(measure(k), own.size).reshape(own.shape) for k, own in pairs]
        return jnp.max(jnp.concatenate(found, axis=1), axis=1)

    def rounding(self) -> PerComponent:
        return self._worst(lambda kernel: kernel.rounding())

    def doubtful(self) -> Array:
        return self._worst(lambda kernel: kernel.doubtful())
