"""Columns as the user's kind of dataframe, and tables as text."""

import html
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from blockem_jax.data.columns import Column
from blockem_jax.data.tables import Names, as_frame

# The library of a dataframe, and its columns in order.
FrameKind = tuple[str, Names]
Cells = Mapping[str, Sequence[Any]]


def kind_of(data: object, wanted: Container[Hashable]) -> FrameKind | None:
    """If `data` is a dataframe with some of the `wanted` columns."""
    frame = as_frame(data)
    names = tuple(name for name in getattr(frame, "columns", ()) if name in wanted)
    is_known = names and str(frame.implementation) in ("pandas", "polars", "pyarrow")
    return (str(frame.implementation), names) if is_known else None


def _cells(column: Column, rows: Any = slice(None)) -> Any:
    values = np.asarray(column.values)[rows]
    if column.labels is None:
        return values
    labels = np.fromiter((*column.labels, None), object)
    return labels[np.nan_to_num(values, nan=-1).astype(int)].tolist()


def as_dataframe(columns: Iterable[Column], kind: FrameKind) -> Any:
    import narwhals as nw

    by_name = {column.name: column for column in columns}
    cells: Any = {name: _cells(by_name[name]) for name in kind[1] if name in by_name}
    return nw.from_dict(cells, backend=kind[0]).to_native()  # type: ignore[arg-type]


def filled(table: object, columns: Iterable[Column]) -> Any:
    """A copy of the dataframe `table`, with its missing cells taken from these `columns`."""
    import narwhals as nw

    frame, changed = as_frame(table), []
    for column in columns:
        series = frame.get_column(column.name)
        if not len(holes := np.flatnonzero(np.isnan(Column.of_series(series).values + 0.0))):
            continue
        if column.labels is None:
            cells = np.array(Column.of_series(series).values, float)
            cells[holes] = _cells(column, holes)
        else:
            cells = np.fromiter(series.to_list(), object)
            cells[holes] = np.fromiter(_cells(column, holes), object)
        own = nw.new_series(series.name, cells.tolist(), backend=frame.implementation)
        changed.append(_typed_like(own, series) if column.labels else own)
    return (frame.with_columns(changed) if changed else frame.clone()).to_native()


def _typed_like(series: Any, old: Any) -> Any:
    """narwhals would forget the levels of a pandas categorical."""
    import narwhals as nw

    if old.is_null().all():  # which says nothing of the type
        return series
    if old.implementation.is_pandas():
        return nw.from_native(series.to_native().astype(old.to_native().dtype), series_only=True)
    return series.cast(old.dtype)


def _shown(table: Cells, digits: int) -> list[list[str]]:
    return [
        [name, *(f"{cell:.{digits}g}" if isinstance(cell, float) else str(cell) for cell in cells)]
        for name, cells in table.items()
    ]


def as_text(table: Cells, digits: int = 6) -> str:
    padded = [[cell.ljust(max(map(len, own))) for cell in own] for own in _shown(table, digits)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def as_html(table: Cells, digits: int = 6) -> str:
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for number, row in enumerate(zip(*_shown(table, digits), strict=True))
        for tag in ["td" if number else "th"]
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
