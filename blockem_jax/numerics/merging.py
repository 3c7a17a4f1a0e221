"""The two operations that tiles, windows and shards need from statistics."""

import abc
from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from blockem_jax.numerics.control import put, take, zeros_from

T = TypeVar("T")

# Parts are totalled in runs, then the runs are totalled: one long float32 sum would stall.
SHORTEST_RUN = 64


class Statistics(eqx.Module):
    """Base class for statistics that do not simply add, such as a mean.

    Plain sums need no class: any pytree of arrays is merged by addition. An instance whose
    leaves are all 0 must stand for no rows.
    """

    @abc.abstractmethod
    def merge(self, other: Self) -> Self:
        """The statistics of these rows and the `other` ones together."""

    @abc.abstractmethod
    def scale(self, factor: ArrayLike) -> Self:
        """The statistics of the same rows with every weight multiplied by `factor`."""


def _has_own_rules(node: object) -> bool:
    return isinstance(node, Statistics)


def merge(first: T, second: T) -> T:
    return jax.tree.map(
        lambda a, b: a.merge(b) if _has_own_rules(a) else a + b,
        first,
        second,
        is_leaf=_has_own_rules,
    )


def merge_at(total: T, index: Int[Array, "sets some"], parts: T) -> T:
    """Merge `parts` into `total` at `index`, in which no one set names a place twice."""

    def of_node(whole: Any, own: Any) -> Any:
        if not _has_own_rules(whole):
            return whole.at[index].add(own)
        for number, places in enumerate(index):
            whole = put(whole, places, take(whole, places).merge(take(own, number)))
        return whole

    return jax.tree.map(of_node, total, parts, is_leaf=_has_own_rules)


def scale(statistics: T, factor: ArrayLike) -> T:
    return jax.tree.map(
        lambda node: node.scale(factor) if _has_own_rules(node) else node * factor,
        statistics,
        is_leaf=_has_own_rules,
    )


def merge_stacked(stack: T) -> T:
    """Merge along the leading axis, pairwise so that rounding does not build up."""
    size = jax.tree.leaves(stack)[0].shape[0]
    width = 1 << (size - 1).bit_length()
    stack = jax.tree.map(
        lambda leaf: jnp.pad(leaf, [(0, width - size)] + [(0, 0)] * (leaf.ndim - 1)), stack
    )
    while width > 1:
        width //= 2
        stack = jax.vmap(merge)(take(stack, slice(width)), take(stack, slice(width, None)))
    return take(stack, 0)


def merge_range(part: Callable[[Array], T], first: Array, count: Any) -> T:
    """Merge `part(n)` for `count` numbers from `first`, in order."""
    part = jax.jit(part)  # one trace then serves both the shapes and the loop
    blank, end = zeros_from(jax.eval_shape(part, first)), first + count

    def next_run(run: Array, total: T) -> T:
        start = first + run * SHORTEST_RUN
        stop = jnp.minimum(start + SHORTEST_RUN, end)
        return merge(total, jax.lax.fori_loop(start, stop, lambda n, t: merge(t, part(n)), blank))

    return jax.lax.fori_loop(jnp.int32(0), -((first - end) // SHORTEST_RUN), next_run, blank)
