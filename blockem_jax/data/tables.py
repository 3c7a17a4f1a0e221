"""Tables whose columns go by name. Dataframes are read through narwhals."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from blockem_jax.data import misreads
from blockem_jax.data.arrays import AnyArray, as_matrix, as_numbers, float_type, to_device
from blockem_jax.data.columns import Column, Labels, is_number

Names = tuple[Hashable, ...]


class Table:
    """Columns that are converted only when a model asks for them.

    `names` is None for a lone series or an array, whose columns go by position.
    """

    def __init__(self, names: Names | None, makers: Sequence[Callable[[], Column]]) -> None:
        self.names, self._makers = names, makers

    @classmethod
    def of_columns(cls, columns: Sequence[Column], named: bool = True) -> "Table":
        names = tuple(column.name for column in columns) if named else None
        return cls(names, [lambda column=column: column for column in columns])

    @functools.cached_property
    def columns(self) -> list[Column]:
        return [make() for make in self._makers]

    def select(self, names: Sequence[Hashable] | None, name: str) -> "Table":
        """The columns `names`, or all if either side has no names to match."""
        if names is None or self.names is None:
            return self
        makers = dict(zip(self.names, self._makers, strict=True))
        if absent := [column for column in names if column not in makers]:
            raise ValueError(misreads.no_column(absent[0], self.names, name))
        return Table(tuple(names), [makers[column] for column in names])

    def numbers(self, name: str) -> AnyArray:
        """Of shape (rows, columns), with NaN for missing cells."""
        return stacked([_numbers(column, name) for column in self.columns])

    # For the `template` of a user's family, which may take its data for an array.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns[0].values), len(self.columns)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numbers("data"), dtype)


class Header(NamedTuple):
    """What the columns of a matrix were in their table."""

    names: Names | None
    categories: tuple[Labels, ...] | None = None  # if the matrix holds their codes

    def table(self, matrix: AnyArray) -> Table:
        columns = []
        for place in range(matrix.shape[1]):
            labels = self.categories[place] if self.categories else ()
            columns.append(
                Column(
                    self.names[place] if self.names else place,
                    matrix[:, place],
                    None if stand_for_themselves(labels) else labels,
                    declared=bool(labels),
                )
            )
        return Table.of_columns(columns, named=self.names is not None)


@dataclasses.dataclass(frozen=True)
class Headed:
    """A matrix, as a model read it from the user's data."""

    values: AnyArray
    header: Header | None


def stand_for_themselves(labels: Sequence[Any]) -> bool:
    """Numeric labels are their own codes, so that traced data needs no recoding."""
    return all(isinstance(label, int | float) for label in labels)


def stacked(columns: Sequence[AnyArray]) -> AnyArray:
    """Columns, or groups of them, side by side."""
    if not columns:
        return np.empty((0, 0))
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.column_stack(columns)
    return jnp.column_stack([to_device(column, float_type(*columns)) for column in columns])


def _numbers(column: Column, name: str) -> AnyArray:
    if column.labels is None:
        return column.values
    if not all(map(is_number, column.labels)):
        raise TypeError(misreads.not_numbers(column, name))
    return column.translated(column.labels)


def as_frame(data: object) -> Any:
    """A narwhals frame or series if `data` is one of any library, and otherwise None."""
    if not any(hasattr(data, mark) for mark in ("__arrow_c_stream__", "iloc", "collect_schema")):
        return None
    import narwhals as nw  # here, so that users of plain arrays never wait for it

    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    is_known = isinstance(frame, nw.DataFrame | nw.Series)
    return frame if is_known else nw.from_arrow(data, backend="pyarrow")


def collected(data: object) -> Any:
    """`data` with every lazy frame and one-shot reader in it read, once and for all.

    A second reading might give the rows in another order, or none.
    """
    if type(data) is dict:
        return {key: collected(part) for key, part in data.items()}
    if type(data) is tuple:
        return tuple(map(collected, data))
    frame = as_frame(data)
    return data if frame is None else frame.to_native()


def as_table(data: object) -> Table | None:
    """`data` as a table, if it is a dataframe or a series."""
    if isinstance(data, Table):
        return data
    if (frame := as_frame(data)) is None:
        return None
    if not hasattr(frame, "iter_columns"):
        return Table(None, [functools.partial(Column.of_series, frame)])
    makers = [functools.partial(Column.of_series, series) for series in frame.iter_columns()]
    names, native = tuple(frame.columns), frame.to_native()
    if makers and frame.implementation.is_pandas():
        misreads.refuse_index(names, native.index, makers[-1])
    return Table(names, makers)


def as_cells(data: object, name: str) -> Table:
    """A table of anything with rows and columns, which may hold labels."""
    if (table := as_table(data)) is not None:
        return table
    cells = data if isinstance(data, jax.Array | np.ndarray) else np.asarray(data, object)
    cells = cells[:, None] if cells.ndim == 1 else cells
    if cells.ndim != 2 or cells.shape[1] == 0:
        raise ValueError(f"{name} must have shape (rows, columns), but has {cells.shape}.")
    cells = cells if isinstance(cells, jax.core.Tracer) else np.asarray(cells)
    return Table.of_columns([Column.of_cells(*entry) for entry in enumerate(cells.T)], named=False)


def column_names(data: object) -> Names | None:
    table = as_table(data)
    return None if table is None else table.names


def read_numbers(data: object, names: Names | None, name: str) -> Headed:
    """A (rows, columns) matrix: a table's columns `names`, or all those of an array."""
    if (table := as_table(data)) is None:
        return Headed(as_matrix(data, name), None)
    table = table.select(names, name)
    header = None if table.names is None else Header(table.names)
    return Headed(as_matrix(table.numbers(name), name), header)


def read_arrays(data: object, name: str) -> Any:
    """A pytree of arrays, each in the shape in which it was given. A list is one array."""

    def of_leaf(leaf: object) -> Any:
        if (table := as_table(leaf)) is None:
            return as_numbers(leaf, name)
        read = read_numbers(table, None, name)
        return read if table.names is not None or table.shape[1] > 1 else read.values[:, 0]

    return jax.tree.map(of_leaf, data, is_leaf=lambda node: isinstance(node, list))
