"""One column of a table, as numbers or as labels, whichever library it came from."""

import numbers
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from blockem_jax.data.arrays import AnyArray

Labels = tuple[Hashable, ...]


class Column(NamedTuple):
    name: Hashable
    values: AnyArray  # numbers, or places in `labels`; NaN where a cell is missing
    labels: Labels | None = None
    declared: bool = False  # whether its type says that it holds categories
    temporal: bool = False  # whether its type says that it holds times

    @classmethod
    def of_cells(cls, name: Hashable, cells: AnyArray) -> "Column":
        if cells.dtype.kind not in "OSUTmM":
            return cls(name, cells)
        seen: dict[Any, int] = {}
        try:
            places = [seen.setdefault(cell, len(seen)) for cell in _objects(cells)]
        except TypeError as error:
            raise TypeError(
                f"Column {name!r} must hold one number or label in each cell: {error}."
            ) from None
        there = np.array([not _is_missing(label) for label in seen], bool)
        labels = tuple(plain(label) for label, kept in zip(seen, there, strict=True) if kept)
        column = cls(name, np.where(there, np.cumsum(there) - 1, np.nan)[places], labels)
        if all(is_number(label) and not isinstance(label, bool) for label in labels):
            return cls(name, column.translated(labels))
        return column

    @classmethod
    def of_series(cls, series: Any) -> "Column":
        """From a narwhals series."""
        kind = type(series.dtype).__name__
        declared = kind in ("Categorical", "Enum")
        if series.dtype.is_numeric() or kind == "Boolean":
            values = series.to_numpy()
            if values.dtype != object:
                return cls(series.name, values)
        cells = np.fromiter(series.to_list(), object, len(series))
        cells[series.is_null().to_numpy()] = None
        # Declared labels go first, so that those which no row has are kept.
        known = _declared_labels(series) if declared else []
        whole = cls.of_cells(series.name, np.r_[np.fromiter(known, object, len(known)), cells])
        whole = whole.labelled() if declared else whole
        return whole._replace(
            values=whole.values[len(known) :],
            declared=declared,
            temporal=series.dtype.is_temporal(),
        )

    @property
    def is_numeric(self) -> bool:
        return self.labels is None and not self.declared and self.values.dtype != bool

    def labelled(self) -> "Column":
        """With any numbers taken as labels."""
        if self.labels is not None:
            return self
        distinct, places = np.unique(np.asarray(self.values), return_inverse=True)
        labels = tuple(plain(label) for label in distinct.tolist() if label == label)
        return self._replace(values=np.where(places < len(labels), places, np.nan), labels=labels)

    def translated(self, meanings: Sequence[Any]) -> AnyArray:
        """Each cell's number, given one for each label."""
        library = self.values.__array_namespace__()
        table = library.asarray(np.array([*meanings, np.nan], float))
        places = library.where(library.isnan(self.values), len(meanings), self.values)
        return table[places.astype(np.int32)]

    def cell(self, label: Hashable) -> str:
        """Where a label first occurs, in words."""
        assert self.labels is not None
        (rows,) = np.nonzero(np.asarray(self.values) == self.labels.index(label))
        return f"{label!r} at row {rows[0]}" if len(rows) else f"the category {label!r}"


def is_number(label: object) -> bool:
    return isinstance(label, numbers.Real | Decimal)


def plain(label: object) -> Any:
    """As one of Python's own types where it has one, so that equal labels look and save alike."""
    if isinstance(label, np.generic):
        label = _objects(np.array([label]))[0]
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _objects(cells: Any) -> list[Any]:
    # At a finer unit than Python's own, NumPy would give integers.
    if cells.dtype.kind in "mM" and np.datetime_data(cells.dtype)[0] == "ns":
        cells = cells.astype(f"{cells.dtype.kind}8[us]")
    return cells.tolist()


def _is_missing(label: object) -> bool:
    return label is None or type(label).__name__ == "NAType" or label != label


def _declared_labels(series: Any) -> list[Any]:
    """narwhals gives them only for ordered categories."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return [label for chunk in native.chunks for label in chunk.dictionary.to_pylist()]
    return list(getattr(native.dtype, "categories", ())) if _lists_labels(series) else []


def _lists_labels(series: Any) -> bool:
    """A Polars Categorical shares its labels with unrelated columns."""
    return not series.implementation.is_polars() or type(series.dtype).__name__ == "Enum"
