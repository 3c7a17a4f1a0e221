"""A pytree as JSON and named arrays. Reading builds only classes that are `saveable`."""

import dataclasses
import enum
import importlib
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.registry import CLASSES, saved_name
from blockem_jax.io import settings
from blockem_jax.models.base import LatentModel

_SEQUENCES = {"tuple": tuple, "list": list}

Arrays = dict[str, np.ndarray]


class _ForeignError(TypeError):
    pass


def _store(leaf: PyTree, arrays: Arrays) -> dict[str, Any]:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    name = str(len(arrays))
    arrays[name] = array = np.asarray(jax.random.key_data(leaf) if is_key else leaf, order="C")
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"A file holds NumPy's real numbers, not an array of {array.dtype}.")
    return {"array": name, "key": str(jax.random.key_impl(leaf))} if is_key else {"array": name}


def leaves_of(tree: PyTree, arrays: Arrays) -> dict[str, Any]:
    """The leaves by their paths, for a tree whose structure the reader will supply."""
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): _store(leaf, arrays) for path, leaf in paths}


def encode(node: PyTree, arrays: Arrays) -> Any:
    kind = type(node)
    if node is None or kind in (bool, int, float, str):
        return node
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _store(node, arrays)
    if kind in (tuple, list):
        return {kind.__name__: [encode(entry, arrays) for entry in node]}
    if kind is dict:
        return {"dict": [[settings.encode(key), encode(own, arrays)] for key, own in node.items()]}
    before = len(arrays)
    try:
        if CLASSES.get(saved_name(kind)) is not kind:
            raise _ForeignError(
                f"Only models, results, sweeps and bootstraps can be saved, not a {kind.__name__}. "
                "Mark a class of your own with @bem.saveable."
            )
        if isinstance(node, enum.Enum):
            return {"class": saved_name(kind), "name": node.name}
        fields = {
            name: settings.encode(own) if name in _settings_of(kind) else encode(own, arrays)
            for name, own in ((name, getattr(node, name)) for name in _field_names(kind))
        }
        return {"class": saved_name(kind), "fields": fields}
    except _ForeignError:
        if not isinstance(node, LatentModel):
            raise
    while len(arrays) > before:
        arrays.popitem()
    leaves = leaves_of(node, arrays)
    return {"custom": kind.__name__, "leaves": leaves, "settings": settings.described(node)}


def _settings_of(kind: type) -> set[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name for field in fields if settings.is_static(field)}


def _field_names(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def _fetch(entry: dict[str, Any], arrays: Arrays) -> Any:
    array = arrays[entry["array"]]
    if "key" in entry:
        return jax.random.wrap_key_data(jax.numpy.asarray(array), impl=entry["key"])
    # Without x64 the device would round 64-bit numbers, so those stay NumPy arrays.
    return (
        jax.device_put(array)
        if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        else array
    )


def filled(like: PyTree, leaves: dict[str, Any], arrays: Arrays) -> Any:
    paths, structure = jax.tree.flatten_with_path(like)
    wanted = [jax.tree_util.keystr(path) for path, _ in paths]
    if odd := sorted(set(wanted) ^ set(leaves)):
        raise ValueError(f"The file and the template differ in structure, at {odd[0]}.")
    return jax.tree.unflatten(structure, [_fetch(leaves[path], arrays) for path in wanted])


def _import_everything() -> None:
    """A class registers when its module loads, which is otherwise only at its first use."""
    for package in map(importlib.import_module, ("blockem_jax", "blockem_jax.sfs")):
        for name in package.__all__:
            getattr(package, name)


def _class_for(entry: dict[str, Any]) -> Any:
    name, saved = entry["class"], set(entry.get("fields", ()))
    if name not in CLASSES:
        _import_everything()
    if not name.startswith("own "):
        return CLASSES[name]
    kind = CLASSES.get(name)
    if kind is None or saved != set(_field_names(kind)):
        raise ValueError(
            f"The file holds your {name}, with the fields {sorted(saved)}. Define that class as it "
            "was, with @bem.saveable, before loading."
        )
    return kind


def decode(entry: Any, arrays: Arrays, like: PyTree) -> Any:
    if not isinstance(entry, dict):
        return entry
    if "array" in entry:
        return _fetch(entry, arrays)
    if "custom" in entry:
        if type(like).__name__ != entry["custom"]:
            raise ValueError(
                f"The file holds a {entry['custom']} with parts of your own, whose code it does "
                "not carry. Pass a model built the same way as like=."
            )
        model, own = filled(like, entry["leaves"], arrays), settings.described(like)
        for path, saved in entry.get("settings", {}).items():
            if own.get(path, saved) != saved:
                raise ValueError(f"The file has {saved} at {path}, but like= has {own[path]}.")
        return model
    if "class" not in entry:
        ((name, entries),) = entry.items()
        if name == "dict":
            return {settings.decode(key, arrays): decode(own, arrays, like) for key, own in entries}
        return _SEQUENCES[name](decode(own, arrays, like) for own in entries)
    kind = _class_for(entry)
    if issubclass(kind, enum.Enum):
        return kind[entry["name"]]
    fields = {
        name: settings.decode(own, arrays)
        if name in _settings_of(kind)
        else decode(own, arrays, like)
        for name, own in entry["fields"].items()
    }
    if issubclass(kind, tuple):
        return kind(**fields)
    node = kind.__new__(kind)  # as pickle does: a constructor's arguments need not be the fields
    # A field that is newer than the file has its default.
    vars(node).update(
        {name: fields.get(name, getattr(kind, name, None)) for name in _field_names(kind)}
    )
    return node
