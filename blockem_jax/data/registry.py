"""The classes that a saved file may name. Their names and fields are part of the format."""

import dataclasses
import enum
from typing import TypeVar

C = TypeVar("C", bound=type)

CLASSES: dict[str, type] = {}


def saved_name(kind: type) -> str:
    """Users' classes are marked, so that no later class of the library's can take their names."""
    return kind.__name__ if kind.__module__.startswith("blockem_jax.") else f"own {kind.__name__}"


def saveable(kind: C) -> C:
    """A class decorator that lets `save` and `load` handle instances of `kind`, which it returns.

        @bem.saveable
        class Receipt(NamedTuple):
            step_length: jax.Array

    `kind` is a named tuple, an enum or a dataclass, such as an equinox module. A file holds its
    name and fields, and no code, so the process that loads one must have defined the class too.
    """
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    if not isinstance(kind, type) or not (is_record or issubclass(kind, enum.Enum)):
        raise TypeError(f"saveable takes a named tuple, enum or dataclass type, not {kind!r}.")
    CLASSES[saved_name(kind)] = kind
    return kind
