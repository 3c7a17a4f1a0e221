"""Dataframes, read by column name through narwhals."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

Names = tuple[Hashable, ...]


def as_frame(data: Any) -> Any:
    """A narwhals frame if `data` is a table or a named column, and otherwise None."""
    if not any(hasattr(data, mark) for mark in ("__arrow_c_stream__", "iloc", "collect_schema")):
        return None
    import narwhals as nw  # here, so that users of plain arrays never wait for it

    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame) else nw.from_arrow(data, backend="pyarrow")


def column_names(data: Any) -> Names | None:
    frame = as_frame(data)
    is_series = np.ndim(getattr(data, "columns", getattr(data, "column_names", 0))) == 0
    return None if frame is None or is_series else tuple(frame.columns)


def select(frame: Any, names: Sequence[Hashable], name: str) -> Any:
    if absent := [column for column in names if column not in frame.columns]:
        raise ValueError(
            f"{name} has no column {absent[0]!r}, which the model needs. "
            f"Its columns are {list(frame.columns)}."
        )
    return frame[:, [frame.columns.index(column) for column in names]]


def columns_of(data: Any, names: Names | None, name: str) -> list[Any] | None:
    """The columns `names`, or all if there are none to match; None unless `data` is a table."""
    frame = as_frame(data)
    if frame is None:
        return None
    if names is not None and column_names(data) is not None:
        frame = select(frame, names, name)
    return list(frame.iter_columns())


def is_numeric(column: Any) -> bool:
    return column.dtype.is_numeric()


def as_labels(column: Any) -> np.ndarray:
    """Python objects, with None for a null."""
    labels = np.array(column.to_list(), object)
    labels[column.is_null().to_numpy()] = None
    return labels


def numbers_from(data: Any, names: Names | None, name: str) -> Any:
    """A table as one array, with NaN for nulls. Anything else is returned as it is."""
    columns = columns_of(data, names, name)
    if columns is None:
        return data
    return np.stack([_numbers(column, name) for column in columns], axis=1) if columns else data


def _numbers(column: Any, name: str) -> np.ndarray:
    values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    if values.dtype == object:
        values = as_labels(column)
        if not any(isinstance(value, str | bytes) for value in values):
            try:
                return values.astype(np.float64)
            except (TypeError, ValueError):
                pass
    raise TypeError(
        f"Column {column.name!r} of {name} holds {column.dtype}, not numbers. Convert it, leave "
        "it out, or model it as Categorical, as init(Product, table, ...) does for text."
    )
