"""Families made of other families."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.data.preparation.schema import Faults
from blockem_jax.families import constraints, protocols
from blockem_jax.families.base import Evidence, Family, Gain, Traits
from blockem_jax.families.kernel import PerComponent
from blockem_jax.families.protocols import (
    Checked,
    ExactGain,
    Floored,
    FromFewRows,
    HasParts,
    Rounded,
    Tiled,
)
from blockem_jax.numerics.control import take

T = TypeVar("T")


class Composite(HasParts, Tiled, ExactGain, Floored, Rounded, Checked, FromFewRows):
    """Q is the sum of the parts' own. Statistics and surveys are tuples, with one for each part."""

    @abc.abstractmethod
    def _evidence(self, evidence: Evidence) -> Iterable[Evidence]:
        """What each part gets."""

    def _total(self, results: Sequence[PyTree]) -> PyTree:
        """One total for each of this family's components, from each part's values."""

        def of_part(values: Array) -> Array:
            return jnp.sum(values.reshape(self.n_components, -1), axis=1, dtype=values.dtype)

        return jax.tree.map(lambda *leaves: sum(map(of_part, leaves)), *results)

    def _each(self, function: Callable[..., T], *others: Iterable[object]) -> list[T]:
        return [function(*entry) for entry in zip(self.stacks, *others, strict=True)]

    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        return take(self, None).scores(take(row, None))[0, 0]

    def m_step(self, evidence: Evidence) -> Self:
        return self.from_stacks(self._each(constraints.updated, self._evidence(evidence)))

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        return self._total(self._each(constraints.q, candidate.stacks, self._evidence(evidence)))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        return self._total(self._each(constraints.gain, candidate.stacks, self._evidence(evidence)))

    def log_prior(self) -> PerComponent:
        return self._total([stack.log_prior() for stack in self.stacks if stack.traits.has_prior])

    def for_unseen_rows(self, fallback: Self, share: PerComponent) -> Self:
        shares = [constraints.for_each_inner(share, stack) for stack in self.stacks]
        return self.from_stacks(self._each(protocols.for_unseen_rows, fallback.stacks, shares))

    def score_rounding(self, survey: PyTree) -> PerComponent:
        def own(stack: Family, survey: PyTree) -> PerComponent:
            return jnp.broadcast_to(protocols.score_rounding(stack, survey), stack.n_components)

        return self._total(self._each(own, survey))

    def project(self, survey: PyTree) -> Self:
        return self.from_stacks(self._each(protocols.project, survey))

    def moved(self, change: Self, survey: PyTree) -> Self:
        return self.from_stacks(self._each(lambda a, b, c: a.moved(b, c), change.stacks, survey))

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        return self._each(lambda a, b, c: a.whiten(b, c), change.stacks, survey)

    def with_pseudo_row(self, statistics: PyTree, row_weight: Float[Array, ""]) -> PyTree:
        return tuple(
            self._each(protocols.with_pseudo_row, statistics, [row_weight] * len(self.parts))
        )

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        own, whole = zip(
            *self._each(protocols.floored_directions, self._evidence(evidence)), strict=True
        )
        return self._total(own), sum(whole, jnp.int32(0))

    def faults(self) -> Faults:
        return {
            f"In {name!r}: ".replace("{", "{{").replace("}", "}}") + message: where
            for name, stack in zip(self.part_names, self.stacks, strict=True)
            for message, where in constraints.faults(stack).items()
        }

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {
            f"{prefix}.{name}": size
            for prefix, part in zip(self.part_names, self.parts, strict=True)
            for name, size in part.parameter_counts.items()
        }

    @property
    def traits(self) -> Traits:
        parts = [stack.traits for stack in self.stacks]
        work = sum(own.cost * s.n_components for own, s in zip(parts, self.stacks, strict=True))
        return Traits(
            has_statistics=all(part.has_statistics for part in parts),
            has_prior=any(part.has_prior for part in parts),
            cost=work // self.n_components,
            least_rows=max(part.least_rows for part in parts),
            ascends=all(part.ascends for part in parts),
            careful_is_slow=any(part.careful_is_slow for part in parts),
            q_reads_rows=any(part.q_reads_rows for part in parts),
            is_coupled=any(part.is_coupled for part in parts),
            heavy_tailed=any(part.heavy_tailed for part in parts),
            looks_at_values=any(part.looks_at_values for part in parts),
        )

    @property
    def extrapolates(self) -> bool:
        return all(part.extrapolates for part in self.parts)

    @property
    def ties(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.ties)
