"""Public calls made under `jax.set_mesh`.

The library says for itself where rows lie. A mesh that is in force would put a sharding into the
type of every array, so each call steps out of it, and hands back arrays that suit it. Arrays that
were made under a mesh are freed from it in the same way.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from blockem_jax.data.rows import Data
from blockem_jax.data.sources.sharded import automatic
from blockem_jax.numerics.control import is_tracing

P = ParamSpec("P")
T = TypeVar("T")


def under_any_mesh(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        def call(given: object, change: Callable[[jax.Array], Any]) -> T:
            arguments, options = _each(change, given)
            return function(*arguments, **options)

        given, ambient = (arguments, options), jax.sharding.get_abstract_mesh()
        if ambient.manual_axes:  # within shard_map, each device is on its own
            return function(*arguments, **options)
        if ambient.empty:
            leaves = jax.tree.leaves(given, is_leaf=lambda node: isinstance(node, Data | list))
            is_tied = any(map(_is_on_mesh, leaves)) and not is_tracing()
            return call(given, _moved) if is_tied else function(*arguments, **options)
        try:
            mesh, no_mesh = jax.sharding.get_mesh(), jax.set_mesh(Mesh(np.empty((), object), ()))
        except ValueError:  # under a transform, only the types of its axes can change
            given, types = _each(_replicated, given), (AxisType.Auto,) * len(ambient.axis_names)
            with jax.sharding.use_abstract_mesh(ambient.update(axis_types=types)):
                outcome = call(given, _replicated)
            return _each(_replicated, outcome)
        with no_mesh:
            return _each(lambda array: _moved(array, mesh), call(given, _moved))

    return run


def _each(change: Callable[[jax.Array], Any], tree: PyTree) -> Any:
    """Prepared rows are already as the library wants them."""

    def of_node(node: Any) -> Any:
        if type(node) is dict:  # JAX would sort its keys, and so reorder a Product's parts
            return {key: _each(change, own) for key, own in node.items()}
        return change(node) if isinstance(node, jax.Array) else node

    return jax.tree.map(
        of_node, tree, is_leaf=lambda node: isinstance(node, Data) or type(node) is dict
    )


def _is_on_mesh(leaf: PyTree) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and isinstance(leaf.sharding, NamedSharding)


def _moved(array: jax.Array, ambient: Mesh | None = None) -> jax.Array:
    """If sharded, with automatic axes or those of `ambient`; if whole, tied to no mesh."""
    if not _is_on_mesh(array):
        return array
    if not array.is_fully_replicated:
        sharding: Any = array.sharding
        mesh = automatic(sharding.mesh)
        mesh = ambient if ambient is not None and automatic(ambient) == mesh else mesh
        return jax.device_put(array, NamedSharding(mesh, sharding.spec))
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = np.asarray(jax.random.key_data(array))
        return jax.random.wrap_key_data(jax.device_put(words), impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))


def _replicated(array: jax.Array) -> jax.Array:
    """Whole on every device of the mesh in force."""
    array = jax.sharding.reshard(array, PartitionSpec())
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return array
    return jax.lax.with_sharding_constraint(array, PartitionSpec())
