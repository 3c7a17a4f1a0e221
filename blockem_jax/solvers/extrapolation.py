"""What the accelerated solvers share: steps as vectors, and leaps that fall back to plain EM."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from blockem_jax.data.preparation.checking import is_sound
from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import choose, when
from blockem_jax.numerics.products import inner_products, product
from blockem_jax.solvers.base import Flag, Report

T = TypeVar("T")

# The slowest mode seen is remembered for about fifty rounds.
_HORIZON_DECAY = 0.98
_LONGEST_HORIZON = 1e4


def difference(new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: a - b if eqx.is_inexact_array(a) else a, new, old)


def stack(*steps: T) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *steps)


def combine(coefficients: Float[Array, " steps"], steps: T) -> T:
    return jax.tree.map(
        lambda leaf: (
            product("s,s...->...", coefficients, leaf) if eqx.is_inexact_array(leaf) else leaf[0]
        ),
        steps,
    )


def gram(model: LatentModel, steps: LatentModel, rows: Rows) -> Float[Array, "steps steps"]:
    """Inner products of stacked steps in the model's own metric, which is free of units."""
    leaves = jax.tree.leaves(jax.vmap(lambda step: model.whiten(step, rows))(steps))
    flat = jnp.concatenate(
        [a.reshape(len(a), -1) for a in leaves if eqx.is_inexact_array(a)], axis=1
    )
    return inner_products(flat, flat)


def is_ascent(report: Report) -> Flag:
    """Whether the plain EM step is in order. If not, the gate must see it as it is."""
    return jnp.isfinite(report.q_gain) & (report.q_gain > 0)


def leap(
    target: LatentModel, extra: LatentModel, wanted: Flag, rows: Rows
) -> tuple[LatentModel, Flag]:
    """`target` moved on by the model-shaped step `extra`, and whether it was.

    It stays as it is unless the leap is `wanted`, and ends at a valid model of the `rows`.
    """

    def moved() -> tuple[LatentModel, Flag]:
        candidate = target.moved(extra, rows)
        sound = is_sound(candidate)
        return choose(sound, candidate, target), sound

    return when(wanted, moved, (target, jnp.array(False)))


def remember_horizon(horizon: Scalar, seen: Scalar, slow: Flag) -> Scalar:
    """The longest time constant of EM lately, which bounds the gain that one EM step hides."""
    seen = jnp.where(slow, jnp.fmax(seen, 1), 1)
    return jnp.clip(jnp.maximum(_HORIZON_DECAY * horizon, seen), 1, _LONGEST_HORIZON)
