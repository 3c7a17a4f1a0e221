"""Families made of other families."""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.families.base import Evidence, Family, Faults, Gain, Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.numerics.control import replace, take


class Composite(Family):
    """Q is the sum of the parts' own. Statistics and surveys are tuples, with one for each part."""

    parts: tuple[Family, ...]

    @property
    @abc.abstractmethod
    def part_names(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def _evidence(self, number: int, evidence: Evidence) -> Evidence:
        """What part `number` gets."""

    @property
    def stacks(self) -> Sequence[Family]:
        """The parts, each with a single leading axis."""
        return self.parts

    def _from_stacks(self, stacks: Sequence[Family]) -> Self:
        return replace(self, parts=tuple(stacks))

    def _per_component(self, values: Array) -> Array:
        """One total for each of this family's components, from a part's values."""
        return jnp.sum(values.reshape(self.n_components, -1), axis=1, dtype=values.dtype)

    def _total(self, results: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: sum(map(self._per_component, leaves)), *results)

    def _each(self, function: Callable[..., Any], *others: Sequence[Any]) -> list[Any]:
        return [function(*entry) for entry in zip(self.stacks, *others, strict=True)]

    def _shared_out(self, evidence: Evidence) -> list[Evidence]:
        return [self._evidence(number, evidence) for number in range(len(self.parts))]

    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        return take(self, None).scores(take(row, None))[0, 0]

    def m_step(self, evidence: Evidence) -> Self:
        return self._from_stacks(self._each(lambda a, b: a.updated(b), self._shared_out(evidence)))

    def updated(self, evidence: Evidence) -> Self:
        return self.m_step(evidence)

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        def own(old: Family, new: Family, seen: Evidence) -> PerComponent:
            return jnp.where(seen.counts > 0, old.q(new, seen), 0)

        return self._total(self._each(own, candidate.stacks, self._shared_out(evidence)))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        return self._total(
            self._each(lambda a, b, c: a.gain(b, c), candidate.stacks, self._shared_out(evidence))
        )

    def log_prior(self) -> PerComponent:
        return self._total([stack.log_prior() for stack in self.stacks if stack.has_prior])

    def overlaid(self, new: Self, taken: Mask | bool = True) -> Self:
        pairs = zip(self.parts, new.parts, strict=True)
        return replace(self, parts=tuple(old.overlaid(part, taken) for old, part in pairs))

    def hedged(self, fallback: Self, share: PerComponent) -> Self:
        def own(stack: Family, other: Family) -> Family:
            return stack.hedged(other, jnp.repeat(share, stack.n_components // len(share)))

        return self._from_stacks(self._each(own, fallback.stacks))

    def freezing(self, names: Collection[str], mask: PerComponent) -> Self:
        def own(part: Family, prefix: str) -> Family:
            return part.freezing([n[len(prefix) :] for n in names if n.startswith(prefix)], mask)

        pairs = zip(self.parts, self.part_names, strict=True)
        return replace(self, parts=tuple(own(part, f"{name}.") for part, name in pairs))

    def coarseness(self, survey: PyTree) -> PerComponent:
        def own(stack: Family, survey: PyTree) -> PerComponent:
            return jnp.broadcast_to(stack.coarseness(survey), stack.n_components)

        return self._total(self._each(own, survey))

    def project(self, survey: PyTree) -> Self:
        return self._from_stacks(self._each(lambda a, b: a.overlaid(a.project(b)), survey))

    def moved(self, change: Self, survey: PyTree) -> Self:
        return self._from_stacks(self._each(lambda a, b, c: a.moved(b, c), change.stacks, survey))

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        return self._each(lambda a, b, c: a.whiten(b, c), change.stacks, survey)

    def soften(self, statistics: PyTree, row_weight: Float[Array, ""]) -> PyTree:
        return tuple(self._each(lambda a, b: a.soften(b, row_weight), statistics))

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        found = self._each(lambda a, b: a.floored_directions(b), self._shared_out(evidence))
        return self._total([own for own, _ in found]), sum(
            (whole for _, whole in found), jnp.int32(0)
        )

    def faults(self) -> Faults:
        return {
            f"In {name!r}: ".replace("{", "{{").replace("}", "}}") + message: where
            for name, stack in zip(self.part_names, self.stacks, strict=True)
            for message, where in stack.faults().items()
        }

    def count_free(self, live: Mask) -> Int[Array, ""]:
        counts = (s.count_free(jnp.repeat(live, s.n_components // len(live))) for s in self.stacks)
        return sum(counts, jnp.int32(0))

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {
            f"{prefix}.{name}": size
            for prefix, part in zip(self.part_names, self.parts, strict=True)
            for name, size in part.parameter_counts.items()
        }

    @property
    def cost(self) -> int:
        return sum(stack.cost * stack.n_components for stack in self.stacks) // self.n_components

    @property
    def least_rows(self) -> int:
        return max(part.least_rows for part in self.parts)

    @property
    def extrapolates(self) -> bool:
        return all(part.extrapolates for part in self.parts)

    @property
    def has_statistics(self) -> bool:
        return all(part.has_statistics for part in self.parts)

    @property
    def has_prior(self) -> bool:
        return any(part.has_prior for part in self.parts)

    @property
    def ascends(self) -> bool:
        return all(part.ascends for part in self.parts)

    @property
    def ties(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.ties)
