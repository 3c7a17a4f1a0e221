"""What the built-in families over a table of numbers share."""

import abc
from collections.abc import Hashable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jaxtyping import Array, Int, PyTree

from blockem_jax.data.arrays import Numbers, as_parameter, float_type, to_device
from blockem_jax.families.base import SPARE_ROWS, Evidence, Traits, column_label
from blockem_jax.families.protocols import Checked, ExactGain, FromFewRows


class TableFamily(ExactGain, Checked, FromFewRows):
    __getattribute__ = object.__getattribute__  # equinox's adds a tenth to a small call

    # The parameter whose shape gives the columns, and the names of its axes after the first.
    main: ClassVar[str]
    axes: ClassVar[tuple[str, ...]] = ("columns",)
    takes_holes: ClassVar[bool] = True  # whether it can marginalise missing cells
    support: ClassVar[str]  # what its cells may hold, in words

    @property
    @abc.abstractmethod
    def parameter_counts(self) -> dict[str, int]: ...

    @property
    def dim(self) -> int:
        return getattr(self, self.main).shape[-len(self.axes)]

    @property
    def n_columns(self) -> int:
        return self.dim

    @property
    def extrapolates(self) -> bool:
        return True

    @property
    def traits(self) -> Traits:
        return super().traits._replace(has_statistics=True)

    def label(self, column: int) -> Hashable:
        return column_label(self, column)

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        return self.label(column), f"{type(self).__name__} takes {self.support}"

    def check_shapes(self, values: PyTree) -> None:
        shape = getattr(self, self.main).shape
        if len(shape) != 1 + len(self.axes):
            raise ValueError(
                f"{type(self).__name__}.{self.main} must have shape (components, "
                f"{', '.join(self.axes)}), but has {shape}. For one column use "
                "(components, 1); for a batch of models use jax.vmap."
            )
        if self.columns is not None and len(self.columns) != self.n_columns:
            raise ValueError(f"columns has {len(self.columns)} names for {self.n_columns} columns.")
        for table in jax.tree.leaves(values):
            if table.shape[1] != self.n_columns:
                raise ValueError(
                    f"The data has {table.shape[1]} columns (shape {table.shape}), but the model "
                    f"has {self.n_columns}. Give it the shape (rows, {self.n_columns})."
                )


def read_alike(**parameters: Numbers) -> list[Array]:
    """Constructor arguments as arrays of one type and shape."""
    arrays = [as_parameter(value, name) for name, value in parameters.items()]
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim == 0:
        raise ValueError(
            f"{' and '.join(parameters)} must have shape (components, columns), not "
            f"{' and '.join(str(array.shape) for array in arrays)}."
        )
    return [to_device(array, float_type(*arrays)) for array in arrays]


def worth_telling(
    floored: Array, on_grid: Array, family: TableFamily, evidence: Evidence
) -> Int[Array, " components"]:
    """The `floored` directions, less those that only a grid holds in a sound component.

    Many rows often share one rating or one pixel value. It is worth a look if they share all.
    """
    is_point = floored >= family.dim
    is_scarce = evidence.counts < (family.traits.least_rows + SPARE_ROWS) * evidence.row_weight
    return jnp.where(is_point | is_scarce, floored, jnp.maximum(floored - on_grid, 0))


def is_count(values: Array) -> Array:
    return (values >= 0) & (values == jnp.floor(values)) & jnp.isfinite(values)


def can_be_squared(values: Array) -> Array:
    """With room to add up a hundred million of the squares."""
    return jnp.abs(values) < float(jnp.finfo(values.dtype).max) ** 0.5 / 1e4


def not_positive(name: str, values: Array) -> dict[str, Array]:
    message = f"The {name} of component {{index}} is not positive. Make every {name} positive."
    return {message: values <= 0}
