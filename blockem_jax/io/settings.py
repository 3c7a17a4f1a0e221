"""What a pytree holds besides its arrays: options, column names and the labels of categories."""

import dataclasses
import datetime
import functools
import importlib
import inspect
import uuid
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.columns import plain

# Closures can refer to themselves.
_DEEPEST_CLOSURE = 6


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _timestamp(text: str, zone: str | None) -> Any:
    moment = _pandas().Timestamp(text)
    return moment if zone is None else moment.tz_convert(zone)


# For each type of label: how to take one apart, and how to put it together. Part of the format.
_LABELS: dict[str, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "bytes": (lambda own: (own.hex(),), bytes.fromhex),
    "Decimal": (lambda own: (str(own),), Decimal),
    "UUID": (lambda own: (str(own),), uuid.UUID),
    "date": (lambda own: (own.isoformat(),), datetime.date.fromisoformat),
    "time": (lambda own: (own.isoformat(),), datetime.time.fromisoformat),
    "datetime": (lambda own: (own.isoformat(),), datetime.datetime.fromisoformat),
    "timedelta": (lambda own: (own.days, own.seconds, own.microseconds), datetime.timedelta),
    "Timestamp": (lambda own: (own.isoformat(), getattr(own.tz, "key", None)), _timestamp),
    "Timedelta": (lambda own: (own.isoformat(),), lambda text: _pandas().Timedelta(text)),
    "Period": (lambda own: (str(own), own.freqstr), lambda *parts: _pandas().Period(*parts)),
    "Interval": (
        lambda own: (own.left, own.right, own.closed),
        lambda *parts: _pandas().Interval(*parts),
    ),
}


def encode(setting: object) -> Any:
    """As JSON. Raises unless `decode` gives it back."""
    setting = plain(setting) if isinstance(setting, np.generic) else setting
    kind = type(setting).__name__
    if setting is None or type(setting) in (bool, int, float, str):
        return setting
    if isinstance(setting, tuple):
        return {"tuple": list(map(encode, setting))}
    if kind in _LABELS:
        entry = {"label": kind, "parts": list(map(encode, _LABELS[kind][0](setting)))}
        if decode(entry, {}) == setting:
            return entry
    raise TypeError(
        f"The name or category {setting!r} is a {kind}, which a file cannot hold. Use text, "
        "numbers, dates or intervals."
    )


def decode(entry: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(entry, dict):
        return entry
    if "array" in entry:  # version 1 kept NumPy's numbers so
        return arrays[entry["array"]].item()
    if "tuple" in entry:
        return tuple(decode(own, arrays) for own in entry["tuple"])
    return _LABELS[entry["label"]][1](*(decode(own, arrays) for own in entry["parts"]))


def is_static(field: dataclasses.Field) -> bool:
    return field.metadata.get("static", False)


def described(tree: PyTree, with_code: bool = False) -> dict[str, str]:
    """Each class and setting in `tree` as text, by its path. Arrays and numbers are left out.

    `with_code` adds the names of functions, and the settings that they close over.
    """
    return dict(_entries(tree, "", False, _DEEPEST_CLOSURE * with_code))


def _entries(node: object, path: str, static: bool, depth: int) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        yield path, type(node).__name__
        for field in dataclasses.fields(node):
            own = getattr(node, field.name, None)
            yield from _entries(own, f"{path}.{field.name}", static or is_static(field), depth)
    elif static and (text := _as_text(node)) is not None:
        yield path, text
    elif isinstance(node, dict | list | tuple):
        for key, own in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _entries(own, f"{path}[{key!r}]", static, depth)
    elif depth and isinstance(node, functools.partial):
        function = getattr(node.func, "fun", node.func)  # JAX's Partial may wrap it
        yield from _entries((function, node.args, node.keywords), path, True, depth)
    elif depth and inspect.isfunction(node):
        yield path, node.__qualname__
        known = inspect.getclosurevars(node).nonlocals, node.__defaults__
        yield from _entries(known, f"{path}()", True, depth - 1)
    elif depth and static and isinstance(node, jax.Array | np.ndarray) and not node.ndim:
        yield path, str(node)


def _as_text(setting: object) -> str | None:
    try:
        return str(encode(setting))
    except TypeError:
        return None
