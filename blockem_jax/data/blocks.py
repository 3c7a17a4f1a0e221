"""Cutting rows into blocks, without sorting or copying them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from blockem_jax.data.rows import Rows


class DealtBlocks(eqx.Module):
    """Blocks dealt like cards: each run of B rows gives one to every block, from a random first.

    Every block then spans the whole file, whether that is sorted or periodic, and the shuffle
    needs only one number for each run.
    """

    firsts: Int[Array, " runs"]
    n_blocks: int = eqx.field(static=True)

    @classmethod
    def of(cls, n_rows: int, n_blocks: int, key: PRNGKeyArray) -> "DealtBlocks":
        runs = -(-n_rows // n_blocks)
        return cls(jax.random.randint(key, (runs,), 0, n_blocks, jnp.int32), n_blocks)

    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        within = self.firsts + number
        within = jnp.where(within < self.n_blocks, within, within - self.n_blocks)
        index = self.n_blocks * jnp.arange(len(self.firsts), dtype=jnp.int32) + within
        return rows.subset(index, index < len(rows))


class ConsecutiveBlocks(eqx.Module):
    """Blocks of consecutive rows."""

    edges: Int[Array, " blocks+1"]
    longest: int = eqx.field(static=True)

    @classmethod
    def of(cls, n_rows: int, n_blocks: int) -> "ConsecutiveBlocks":
        edges = np.arange(n_blocks + 1) * n_rows // n_blocks
        return cls(jnp.asarray(edges, jnp.int32), -(-n_rows // n_blocks))

    def block(self, rows: Rows, number: Int[Array, ""]) -> Rows:
        index = self.edges[number] + jnp.arange(self.longest, dtype=jnp.int32)
        return rows.subset(index, index < self.edges[number + 1])
