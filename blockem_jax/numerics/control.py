"""Branching and selection that stay cheap under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import take_current_trace
from jaxtyping import Array, Bool, PyTree, Shaped

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def lane_max(value: Shaped[Array, ""]) -> Shaped[Array, ""]:
    """The largest `value` over all `vmap` lanes; for a boolean, whether any lane has it.

    A `cond` on a batched predicate runs both branches. On this one it runs only one.
    """
    return value


@lane_max.def_vmap
def _lane_max_rule(_size: int, _batched: object, value: Array) -> tuple[Array, bool]:
    return lane_max(jnp.max(value, axis=0)), False


def pad_axes(values: Array, like: Array) -> Array:
    """`values` with trailing axes of length 1, to broadcast along the leading axes of `like`."""
    return jnp.reshape(values, jnp.shape(values) + (1,) * (jnp.ndim(like) - jnp.ndim(values)))


def choose(flag: Bool[Array, "..."], new: T, old: T) -> T:
    """`new` where `flag` holds and `old` elsewhere, along the leading axes of every leaf."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(pad_axes(flag, a), a, b), new, old)


def when(flag: Bool[Array, "..."], branch: Callable[[], T], otherwise: T) -> T:
    """`choose(flag, branch(), otherwise)`, running `branch` only if some entry needs it."""

    def chosen() -> T:
        return choose(flag, branch(), otherwise)

    if is_traced(flag):
        return jax.lax.cond(lane_max(jnp.any(flag)), chosen, lambda: otherwise)
    # On the host, NumPy decides without compiling anything.
    known = np.asarray(flag)
    return otherwise if not known.any() else branch() if known.all() else chosen()


def is_traced(tree: PyTree) -> bool:
    """Whether a JAX transform hides the values of any leaf."""
    kinds = set(map(type, jax.tree.leaves(tree)))
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def is_tracing() -> bool:
    """Whether this runs under `jit`, which arguments that are closed over would not show."""
    with take_current_trace() as trace:
        is_plain = type(trace).__name__ == "EvalTrace"
    return not is_plain and is_traced(jax.device_put(0))


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf)]
    return jnp.all(jnp.array([jnp.all(jnp.isfinite(leaf)) for leaf in leaves], bool))


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put(tree: T, index: Any, values: T) -> T:
    """Write along the leading axis of every leaf. Indices past the end are dropped."""
    return jax.tree.map(lambda leaf, new: leaf.at[index].set(new, mode="drop"), tree, values)


def zeros_from(shapes: PyTree, *leading: int) -> PyTree:
    """Zeros shaped like each leaf of `shapes`, behind the given leading axes."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


def added(tree: T, change: T) -> T:
    """`tree` plus `change`, in its real leaves."""
    return jax.tree.map(lambda a, b: a + b if eqx.is_inexact_array(a) else a, tree, change)


def replace(module: T, **fields: object) -> T:
    """A copy of a module or record with some fields changed, without running `__init__`."""
    changed = type(module).__new__(type(module))  # as `copy.copy` does, ten times as slowly
    vars(changed).update(vars(module), **fields)
    return changed


def held_constant(tree: T) -> T:
    """`stop_gradient`, for the leaves that are traced."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
