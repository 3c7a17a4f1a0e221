"""Restricting partial rounds to the rows where the active components have mass.

Giving those components no responsibility elsewhere is still coordinate ascent on the EM bound, so
the Q certificate holds. The objective of such a round is that bound, and audits check it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from blockem_jax.data.rows import Rows
from blockem_jax.families.base import Mask
from blockem_jax.models.base import Scalar
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import has_prior
from blockem_jax.numerics.control import take
from blockem_jax.numerics.elementary import epsilon, safe_log, weighted
from blockem_jax.solvers.base import Flag
from blockem_jax.solvers.block import partial
from blockem_jax.solvers.block.partial import Normaliser, Outcome

_CAPACITY = 1 / 4
# With fewer rows a partial pass is too quick for a shorter one to matter.
_FEWEST_ROWS = 8192


def is_worthwhile(model: Mixture, rows: Rows) -> bool:
    # An M-step that reads the rows again needs the normaliser of all of them.
    # With a prior the gate needs the objective itself, and not a bound.
    suits = model.engine.has_statistics and not has_prior(model)
    return suits and len(rows) >= _FEWEST_ROWS and rows.source.is_local


class Focus(NamedTuple):
    members: Int[Array, " capacity"]  # padded with the number of rows
    fits: Flag
    outside_weight: Scalar
    outside_log_likelihood: Scalar  # if the inactive weights summed to 1

    @classmethod
    def none(cls, rows: Rows) -> "Focus":
        zero = jnp.zeros((), rows.dtype)
        return cls(jnp.zeros(int(_CAPACITY * len(rows)), jnp.int32), jnp.array(False), zero, zero)

    @classmethod
    def of(cls, model: Mixture, active: Mask, normaliser: Normaliser, rows: Rows) -> "Focus":
        """The rows on which a fresh split leaves the active components more than rounding."""
        weights, capacity = rows.dense_weights(), int(_CAPACITY * len(rows))
        inactive_share = partial.idle_weight(model, active) * normaliser.rest / normaliser.total
        inside = ~(inactive_share >= 1 - max(8 * epsilon(weights), 1e-10)) & (weights > 0)
        place = jnp.cumsum(inside, dtype=jnp.int32)
        index = jnp.full(capacity, len(rows), jnp.int32)
        numbers = jnp.arange(len(rows), dtype=jnp.int32)
        index = index.at[jnp.where(inside, place - 1, capacity)].set(numbers, mode="drop")
        outside = jnp.where(inside, 0, weights)
        log_likelihood = jnp.sum(weighted(outside, normaliser.anchor + safe_log(normaliser.rest)))
        return cls(index, place[-1] <= capacity, jnp.sum(outside), log_likelihood)

    def update(
        self, model: Mixture, active: Mask, normaliser: Normaliser, rows: Rows, narrow: Array | None
    ) -> Outcome:
        """`partial.update` on these rows alone. It leaves the normaliser's totals out of date."""
        index = jnp.minimum(self.members, len(rows) - 1)
        subset = rows.subset(index, self.members < len(rows))
        outcome = partial.scan(model, active, take(normaliser, index), subset, narrow, updated=True)
        inside = outcome.expectation
        scale = weighted(self.outside_weight, safe_log(partial.idle_weight(model, active)))
        bound = inside.log_likelihood + self.outside_log_likelihood + scale
        return outcome._replace(
            expectation=inside._replace(log_likelihood=bound),
            normaliser=normaliser,
            columns=outcome.columns * _CAPACITY,
        )
