"""Rows in memory, followed by rows of weight 0 that bring them to a shared length."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.arrays import aligned_empty
from blockem_jax.data.sources.base import Batch, TileOutput, Visit, count_rows
from blockem_jax.data.sources.memory import InMemory, only


class Padded(InMemory):
    count: Any  # a value, so that it compiles nothing

    @classmethod
    def of(cls, batch: Batch, dtype: np.dtype, length: int) -> "Padded":
        """A copy on the host. The padding repeats the first row, so it is as valid as that."""

        def padded(leaf: Any) -> np.ndarray:
            whole = aligned_empty((length, *leaf.shape[1:]), leaf.dtype)
            whole[: len(leaf)] = leaf
            whole[len(leaf) :] = whole[0]
            return whole

        return cls(jax.tree.map(padded, batch), dtype, np.int32(count_rows(batch)))

    @property
    def n_given(self) -> Any:
        return self.count

    @property
    def batch(self) -> Batch:
        return only(jnp.arange(self.n_rows, dtype=jnp.int32) < self.count, self.held, self.dtype)

    def fold(self, visit: Visit, beside: PyTree) -> TileOutput:
        return visit(
            self.held, beside, self.count
        )  # a tile masks its rows for less than weights cost
