"""Choosing components to split, and dividing their rows. It needs nothing of the family."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.data.rows import Rows
from blockem_jax.families.stacks import first_largest
from blockem_jax.fitting.moves.slots import Slots, copied
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.passes import map_scores
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import add_by_key
from blockem_jax.solvers.base import Count, Flag

Labels = Int[Array, " rows"]
PerRow = Float[Array, " rows"]

_POWER_STEPS = 4
# Hyvärinen's (1998) weights for how far a standardised variable is from normal, in nats.
_ODD, _EVEN = 36 / (8 * math.sqrt(3) - 9), 1 / (2 - 6 / math.pi)


def planned_splits(
    wide: Mixture,
    slots: Slots,
    rows: Rows,
    points: Float[Array, "rows coordinates"],
    count: Count,
    is_aimed: Flag,
    key: PRNGKeyArray,
) -> tuple[Mixture, Labels]:
    """`wide` with twins of `count` components, and labels that share each one's rows with its twin.

    If `is_aimed`, they are those that look most like two, cut across their longest axis. Otherwise
    they are drawn by size, and cut at random.
    """
    size, weights = wide.n_components, rows.dense_weights()
    axis_key, choice_key = jax.random.split(key)
    owner = map_scores(wide, rows, first_largest)

    def means(values: Array) -> Array:
        padded = jnp.column_stack([jnp.ones_like(weights), values]) * weights[:, None]
        totals = add_by_key(padded, owner, size)
        return safe_divide(totals[:, 1:], totals[:, :1])

    offsets = points - means(points)[owner]

    def along(axes: Array) -> PerRow:
        return jnp.sum(offsets * axes[owner], axis=1)

    def turned(_: int, axes: Array) -> Array:
        axes = means(offsets * along(axes)[:, None])
        return safe_divide(axes, jnp.max(jnp.abs(axes), axis=1, keepdims=True))

    axes = jax.random.normal(axis_key, (size, points.shape[1]), points.dtype)
    place = along(jax.lax.fori_loop(0, jnp.where(is_aimed, _POWER_STEPS, 0), turned, axes))
    spread = jnp.sqrt(means(place**2)[:, 0])
    z = safe_divide(place, spread[owner])
    odd, even = means(jnp.column_stack([z * jnp.exp(-(z**2) / 2), jnp.abs(z)])).T
    oddity = _ODD * odd**2 + _EVEN * (even - math.sqrt(2 / math.pi)) ** 2
    appeal = jnp.log(wide.weights * jnp.where(is_aimed, oddity + 1e-6, 1))
    appeal += jax.random.gumbel(choice_key, (size,), points.dtype) * jnp.where(is_aimed, 0.5, 1)
    appeal, parents = jax.lax.top_k(jnp.where(spread > 0, appeal, -jnp.inf), slots.n_spare)
    is_split = (np.arange(slots.n_spare, dtype=np.int32) < count) & (appeal > -jnp.inf)
    children = jnp.where(is_split, slots.spare(parents), size)
    return _divided(wide, owner, z > 0, jnp.where(is_split, parents, size), children)


def _divided(
    wide: Mixture,
    owner: Int[Array, " rows"],
    is_beyond: Array,
    parents: Int[Array, " spare"],
    children: Int[Array, " spare"],
) -> tuple[Mixture, Labels]:
    """Indices past the end are idle."""
    places = jnp.arange(wide.n_components, dtype=jnp.int32)
    twins = copied(wide, places.at[children].set(parents, mode="drop"))
    child = jnp.full_like(places, -1).at[parents].set(children, mode="drop")[owner]
    twins = replace(twins, weights=twins.weights / jnp.sum(twins.weights))
    labels = jnp.where(child < 0, -1, jnp.where(is_beyond, child, owner))
    # Frozen weights come back when the spare components are gone.
    free = None if wide.frozen is None else jnp.zeros_like(wide.frozen)
    return replace(twins, frozen=free), labels
