"""Text that stands for the fixed part of a call, and means the same in every process."""

import datetime
import decimal
import functools
import inspect
import sys
import typing
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from blockem_jax.numerics.control import is_tracing

_CONTAINERS = (tuple, list, dict, type(None))
# Those whose `repr` says all there is to them.
_PLAIN = (type(None), bool, int, float, str, bytes, range, datetime.date, decimal.Decimal)
# Equinox puts this among the static fields of every module.
_MARKER = typing.cast(Any, jax.tree.structure(eqx.nn.Identity())).node_data()[1][0]


class ForeignError(Exception):
    """Something whose behaviour does not follow from its name and this package's source."""


def is_direct(*trees: PyTree) -> bool:
    """Whether a call on these has no code of the user's, no transform and no chosen device."""
    leaves, structure = jax.tree.flatten(trees)
    return not is_tracing() and _has_own_nodes(structure) and all(map(is_free, leaves))


def is_own(tree: PyTree) -> bool:
    return _has_own_nodes(jax.tree.structure(tree))


def is_free(leaf: Any) -> bool:
    return not isinstance(leaf, jax.core.Tracer) and not getattr(leaf, "committed", False)


@functools.lru_cache(256)
def _has_own_nodes(structure: PyTreeDef) -> bool:
    if (node := structure.node_data()) is None:
        return True
    return _is_own_name(node[0]) and all(map(_has_own_nodes, structure.children()))


def _is_own_name(named: Any) -> bool:
    """Whether this class or function is the very one that its name finds in the library."""
    if named in _CONTAINERS:
        return True
    path = named.__qualname__.split(".")
    found = functools.reduce(
        lambda a, b: getattr(a, b, None), path, sys.modules.get(named.__module__)
    )
    is_same = named is found or named is getattr(found, "__wrapped__", None)
    return is_same and named.__module__.startswith("blockem_jax.")


def parts(thing: Any) -> Iterator[Any]:
    """`thing` and all that it holds, in an order that follows from its description."""
    yield thing
    for inner in _inside(thing) or ():
        yield from parts(inner)


def _inside(thing: Any) -> tuple[Any, ...] | None:
    if isinstance(thing, PyTreeDef):
        return thing.node_data(), *thing.children()
    return (type(thing), *thing) if isinstance(thing, tuple | list) else None


def described(thing: Any) -> str:
    """Equal only for things that are alike. Raises `ForeignError` if no text could promise that."""
    if (inside := _inside(thing)) is not None:
        return f"({', '.join(map(described, inside))})"
    if type(thing) in _PLAIN or isinstance(thing, np.dtype) or thing is _MARKER:
        return repr(thing)
    if isinstance(thing, np.generic):
        return f"<{thing.dtype} {thing.tobytes()!r}>"
    if (isinstance(thing, type) or inspect.isfunction(thing)) and _is_own_name(thing):
        return f"<{thing.__module__}.{thing.__qualname__}>"
    raise ForeignError
