"""Rows that are sequences, seen as one row for each step."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from blockem_jax.data.sources.base import Batch, Blocks, Source, TileOutput, Visit


def merged_axes(values: PyTree) -> PyTree:
    """Arrays with their first two axes as one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), values)


def _unrolled(batch: Batch) -> Batch:
    n_steps = jax.tree.leaves(batch.values)[0].shape[1]
    weights = None if batch.weights is None else jnp.repeat(batch.weights, n_steps)
    return Batch(merged_axes(batch.values), weights)


class Unrolled(Source):
    """For a family to measure its data. Solvers go by whole sequences."""

    sequences: Source

    @classmethod
    def of(cls, sequences: Source) -> "Unrolled":
        return cls(_unrolled(sequences.held), sequences.dtype, sequences)

    def fold(self, visit: Visit, beside: PyTree) -> TileOutput:
        def by_step(batch: Batch, own: PyTree, count: Any = None, /) -> TileOutput:
            n_steps = jax.tree.leaves(batch.values)[0].shape[1]
            return visit(_unrolled(batch), own, None if count is None else count * n_steps)

        return self.sequences.fold(by_step, beside)

    def blocks(self, n_blocks: int, shuffle: bool, whole: bool, key: PRNGKeyArray) -> Blocks:
        raise TypeError("Blocks are cut from whole sequences.")

    def everywhere(self, tree: PyTree) -> PyTree:
        return self.sequences.everywhere(tree)

    def part(self, name: str) -> Self:
        return type(self).of(self.sequences.part(name))  # type: ignore[return-value]
