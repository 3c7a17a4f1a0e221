"""Averages over a window of blocks, and the population that they leave behind."""

from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from blockem_jax.data.registry import saveable
from blockem_jax.numerics.control import choose
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.merging import Statistics, merge_stacked, scale
from blockem_jax.programs.calls import program

T = TypeVar("T")


@program
def window_average(statistics: T) -> T:
    """The mean of `statistics` stacked on a leading axis, one entry for each block.

    It is worked out afresh each time: a running sum would drift, and could turn negative.
    """
    return scale(merge_stacked(statistics), 1 / len(jax.tree.leaves(statistics)[0]))


class MeanModel(Statistics):
    """The weighted mean of some models."""

    weight: Float[Array, ""]
    model: Any

    def merge(self, other: Self) -> Self:
        light, heavy = choose(self.weight > other.weight, (other, self), (self, other))
        weight = self.weight + other.weight
        share = safe_divide(light.weight, weight)

        def mean(near: Array, far: Array) -> Array:
            # Averaging differences keeps a parameter on which all blocks agree bit for bit.
            return near + share * (far - near) if eqx.is_inexact_array(near) else near

        return type(self)(weight, jax.tree.map(mean, heavy.model, light.model))

    def scale(self, factor: ArrayLike) -> Self:
        return type(self)(self.weight * factor, self.model)

    def or_else(self, model: T) -> T:
        """The mean, or `model` if there is no weight."""
        return choose(self.weight > 0, self.model, model)


@saveable
class Population(eqx.Module):
    """The models of windowEM's last epoch, each stacked with one entry for each block.

    - `estimates`: the maximiser on each block alone.
    - `windows`: the rolling average just after each block.
    """

    estimates: Any
    windows: Any

    @property
    def spread(self) -> Any:
        """A model-shaped pytree: the standard deviation of each parameter over `estimates`."""
        return jax.tree.map(lambda leaf: jnp.std(leaf, axis=0), self.estimates)

    @property
    def window_spread(self) -> Any:
        """The same over `windows`."""
        return jax.tree.map(lambda leaf: jnp.std(leaf, axis=0), self.windows)
