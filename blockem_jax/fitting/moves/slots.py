"""A mixture with spare components of weight 0, so that it can grow and shrink in one shape."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from blockem_jax.families import constraints
from blockem_jax.families.base import Mask
from blockem_jax.families.stacks import split
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import rebuilt
from blockem_jax.models.mixture.weights import normalised
from blockem_jax.numerics.control import replace, take

Index = Int[Array | np.ndarray, " slots"]


class Slots(NamedTuple):
    """Each stack's own components, and then its spare ones."""

    sizes: tuple[int, ...]  # of the stacks, without spares
    n_spare: int  # in each

    @property
    def stack(self) -> np.ndarray:
        """That of each slot."""
        return np.repeat(
            np.arange(len(self.sizes), dtype=np.int32), np.add(self.sizes, self.n_spare)
        )

    @property
    def own(self) -> np.ndarray:
        """The slot of each of the mixture's own components."""
        stacks = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return (np.arange(len(stacks)) + self.n_spare * stacks).astype(np.int32)

    def spare(self, parents: Index) -> Index:
        """A different spare slot for each of the `parents`, in its stack."""
        firsts = np.cumsum(np.add(self.sizes, self.n_spare), dtype=np.int32) - self.n_spare
        return jnp.asarray(firsts[self.stack])[parents] + np.arange(len(parents), dtype=np.int32)

    def widened(self, model: Mixture) -> Mixture:
        places = np.arange(len(self.stack))
        source = np.searchsorted(self.own, places, side="right") - 1
        wide = _gathered(model, source, [size + self.n_spare for size in self.sizes])
        return replace(wide, weights=jnp.where(np.isin(places, self.own), wide.weights, 0))

    def narrowed(self, wide: Mixture) -> Mixture:
        return _gathered(wide, self.own, list(self.sizes))


def _gathered(model: Mixture, source: Index, sizes: list[int]) -> Mixture:
    """The components at `source`, which must each stay in their stack, with all their settings."""
    firsts = np.cumsum([0, *(group.n_components for group in model.groups)]).tolist()
    edges = np.cumsum([0, *sizes]).tolist()
    groups = [
        take(group, source[edges[n] : edges[n + 1]] - firsts[n])
        for n, group in enumerate(model.groups)
    ]
    rest = take(replace(model, components=None), source)
    return rebuilt(replace(rest, components=model.components), rest.weights, groups)


def copied(wide: Mixture, source: Index) -> Mixture:
    return _gathered(wide, source, [group.n_components for group in wide.groups])


def settled(wide: Mixture, like: Mixture, wanted: Mask) -> Mixture:
    """`wide` with its live components moved to the `wanted` slots, under the constraints of `like`.

    Each stack must have as many of the one as of the other.
    """
    live, size = wide.weights > 0, wide.n_components
    holes, movers = (
        jnp.nonzero(m, size=size, fill_value=size)[0] for m in (wanted & ~live, live & ~wanted)
    )
    source = jnp.arange(size, dtype=holes.dtype).at[holes].set(movers, mode="drop")
    moved = copied(wide, jnp.minimum(source, size - 1))
    parts = zip(like.groups, moved.groups, split(wanted, like.groups), strict=True)
    groups = [constraints.constrained(*own) for own in parts]
    return rebuilt(like, normalised(like, jnp.where(wanted, moved.weights, 0)), groups)
