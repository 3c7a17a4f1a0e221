"""A light base for pytrees that are built, read and flattened many times in every call."""

import abc
import dataclasses
from typing import dataclass_transform

import equinox as eqx
import jax


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, eqx.field))
class Record(abc.ABC):  # noqa: B024
    """A frozen dataclass and a pytree. An equinox module takes 50 times as long to build."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
