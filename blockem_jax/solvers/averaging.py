"""Averages over a window of blocks, and the population that they leave behind."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from blockem_jax.numerics.control import choose, pad_axes
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.merging import merge_stacked, scale

T = TypeVar("T")


@jax.jit
def window_average(statistics: T) -> T:
    """The mean of statistics stacked on a leading axis, one entry for each block.

    It is worked out afresh each time: a running sum would drift, and could turn negative.
    """
    return scale(merge_stacked(statistics), 1 / len(jax.tree.leaves(statistics)[0]))


def mean_model(models: T, weights: Float[Array, " blocks"], near: T) -> T:
    """The weighted mean of stacked models, or `near` if there is no weight."""
    shares = safe_divide(weights, jnp.sum(weights))
    heaviest = jnp.argmax(weights)

    def mean(stack: Array) -> Array:
        if not eqx.is_inexact_array(stack):
            return stack[heaviest]
        # Averaging differences keeps a parameter on which all blocks agree bit for bit.
        offsets = stack - stack[heaviest][None]
        return stack[heaviest] + jnp.sum(pad_axes(shares, stack) * offsets, axis=0)

    return choose(jnp.sum(weights) > 0, jax.tree.map(mean, models), near)


class Population(eqx.Module):
    """The models of windowEM's last epoch, each stacked with one entry for each block."""

    estimates: Any  # the maximiser on each block alone
    windows: Any  # the rolling average just after each block

    @property
    def spread(self) -> Any:
        """A model-shaped pytree: the standard deviation of each parameter over `estimates`."""
        return jax.tree.map(lambda leaf: jnp.std(leaf, axis=0), self.estimates)

    @property
    def window_spread(self) -> Any:
        """The same over `windows`."""
        return jax.tree.map(lambda leaf: jnp.std(leaf, axis=0), self.windows)
