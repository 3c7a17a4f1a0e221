"""Several stacks of components side by side, as in any mixture."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.families import protocols
from blockem_jax.families.base import Family
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.numerics.control import choose, held_constant, pad_axes

PerRow = Float[Array, " tile"]


def split(values: Array, groups: Sequence[Family]) -> list[Array]:
    """Cut an array with one leading entry for each component into one part for each stack."""
    return jnp.split(values, np.cumsum([group.n_components for group in groups])[:-1])


def fast_kernels(
    logs: Sequence[PerComponent], groups: Sequence[Family], surveys: Sequence[PyTree]
) -> list[Kernel]:
    """Each stack's fastest kernel with these log weights, or nothing if none has a fast one."""
    surveys = held_constant(surveys)  # a kernel's frame changes only its rounding
    fast = [protocols.fast_kernel(*own) for own in zip(groups, logs, surveys, strict=True)]
    if not any(fast):
        return []
    return [
        k or protocols.kernel(group, own) for k, group, own in zip(fast, groups, logs, strict=True)
    ]


def all_features(kernels: Sequence[Kernel], values: PyTree) -> list[PyTree]:
    return [kernel.features(values) for kernel in kernels]


def is_possible(score: Array) -> Array:
    """Matrix products stand in a huge negative number for the logarithm of 0."""
    return score > jnp.finfo(score.dtype).min / 4


def normalise(scores: Scores, weights: PerRow | float = 1.0) -> tuple[Scores, PerRow]:
    """Responsibilities times `weights`, and the log normaliser: -inf for an impossible row."""
    peak = jax.lax.stop_gradient(jnp.max(scores, axis=0))
    possible = is_possible(peak)
    masses = jnp.exp(scores - jnp.where(possible, peak, 0)[None])
    total = jnp.where(possible, jnp.sum(masses, axis=0), 1)
    return masses * (weights / total)[None], jnp.where(possible, peak + jnp.log(total), -jnp.inf)


def first_largest(scores: Scores) -> Int[Array, " tile"]:
    """`argmax` over components, as two plain reductions, which vectorise far better."""
    index = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    is_peak = ~(scores < jnp.max(scores, axis=0)[None])
    return jnp.min(jnp.where(is_peak, index, len(scores)), axis=0)


def scaled_by_root(steps: PyTree, weights: PerComponent) -> PyTree:
    """Whitened steps of components that have these shares of the rows, as steps of the whole."""
    root = jnp.sqrt(weights)
    return jax.tree.map(lambda leaf: pad_axes(root, leaf) * leaf.astype(root.dtype), steps)


def reader(groups: Sequence[Family]) -> Family:
    """The stack that reads the data for all, which must agree on what its columns are."""
    for setting in ("columns", "categories"):
        if len(given := {getattr(group, setting, None) for group in groups} - {None}) > 1:
            raise ValueError(
                f"All components score the same cells, so they need the same {setting} in the same "
                f"order, not {' and '.join(map(str, given))}."
            )
    return max(groups, key=lambda g: (bool(getattr(g, "categories", None)), bool(g.columns)))


def accepts(groups: Sequence[Family], values: PyTree) -> PyTree:
    """A cell needs one family that can score it. NaN needs them all, or it would spread."""

    def together(cells: Array, *verdicts: Array) -> Array:
        votes = jnp.stack(verdicts)
        return jnp.where(jnp.isnan(cells), votes.all(axis=0), votes.any(axis=0))

    verdicts = [protocols.accepts(group, values) for group in groups]
    return verdicts[0] if len(groups) == 1 else jax.tree.map(together, values, *verdicts)


def sample(groups: Sequence[Family], key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
    drawn, first = None, 0
    for group, own_key in zip(groups, jax.random.split(key, len(groups)), strict=True):
        own = group.sample(own_key, jnp.clip(labels - first, 0, group.n_components - 1))
        drawn = own if drawn is None else choose(labels >= first, own, drawn)
        first += group.n_components
    return drawn
