"""The pass over categorical columns that have too many categories for a feature each."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.numerics.elementary import epsilon, safe_log
from blockem_jax.numerics.products import add_by_key

# A place in the flattened (columns, categories) table, and then one for a missing cell and one for
# a cell that is no category.
Slots = Int[Array, "tile dim"]


class LookupKernel(Kernel):
    family: Any  # a `Categorical`
    log_weights: PerComponent

    @property
    def width(self) -> tuple[int, int]:
        return self.family.dim, 2 + self.family.dim

    def features(self, values: Float[Array, "tile dim"]) -> Slots:
        return self.family.slots(values)

    def scores(self, features: Slots) -> Scores:
        chances = self.family.probabilities.reshape(len(self.log_weights), -1).T
        chances = jnp.pad(chances, ((0, 2), (0, 0))).at[-2].set(1)
        return self.log_weights[:, None] + jnp.sum(safe_log(chances)[features], axis=1).T

    def sums(self, features: Slots, responsibilities: Scores) -> tuple[PerComponent, Array]:
        shape = self.family.probabilities.shape[-2:]
        return jnp.sum(responsibilities, axis=1), tally(features, responsibilities, shape)

    def statistics(self, sums: tuple[PerComponent, Array]) -> tuple[PerComponent, Array]:
        return sums[0], sums[1].mT

    def rounding(self) -> float:
        return 8 * epsilon(self.log_weights) * self.family.dim


def tally(slots: Slots, shares: Scores, shape: tuple[int, ...]) -> Float[Array, "k dim categories"]:
    """Each component's total share of the rows in each category."""
    each = jnp.broadcast_to(shares.T[:, None], (*slots.shape, len(shares)))
    totals = add_by_key(each.reshape(slots.size, -1), slots.ravel(), shape[0] * shape[1])
    return totals.T.reshape(len(shares), *shape)
