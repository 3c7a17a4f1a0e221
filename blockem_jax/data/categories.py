"""Turning the labels of categories into codes."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from blockem_jax.data import tables
from blockem_jax.numerics.control import is_traced

Labels = tuple[Hashable, ...]

# Each category costs a feature a row, and a column with more is most likely an identifier.
_MOST_CATEGORIES = 10_000


def as_lists(categories: Any, n_columns: int) -> tuple[Labels, ...]:
    """One tuple of labels for each column. A flat list serves all columns."""
    if all(np.ndim(entry) == 0 for entry in categories):
        categories = [categories] * n_columns
    lists = tuple(tuple(np.asarray(labels, object).tolist()) for labels in categories)
    if len(lists) != n_columns or any(not 0 < len(own) == len(set(own)) for own in lists):
        raise ValueError(
            f"categories needs a list of distinct labels for each of the {n_columns} columns, "
            f"not {categories!r}."
        )
    return lists


def columns_of(data: Any, names: tables.Names | None, name: str) -> list[tuple[Any, Hashable]]:
    """Each column as a 1-D array, with its name or number."""
    columns = tables.columns_of(data, names, name)
    if columns is not None:
        return [
            (c.to_numpy() if tables.is_numeric(c) else tables.as_labels(c), c.name) for c in columns
        ]
    table = data if isinstance(data, jax.Array | np.ndarray) else np.asarray(data, object)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"{name} must have shape (rows, columns), but has {table.shape}.")
    table = table if is_traced(table) else np.asarray(table)
    return [(table[:, number], number) for number in range(table.shape[1])]


def _is_missing(label: Any) -> bool:
    return label is None or label != label


def _distinct(column: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct values, and each row's place among them."""
    if column.dtype != object:
        distinct, places = np.unique(column, return_inverse=True)
        return distinct.tolist(), places
    seen: dict[Any, int] = {}
    places = np.fromiter((seen.setdefault(v, len(seen)) for v in column), np.intp, len(column))
    return list(seen), places


def found_in(column: Any, label: Hashable) -> Labels:
    """The labels that occur, in order."""
    if is_traced(column):
        raise TypeError("Traced data cannot set a shape. Give Categorical n_categories.")
    labels = [value for value in _distinct(column)[0] if not _is_missing(value)]
    if not 0 < len(labels) <= _MOST_CATEGORIES:
        raise ValueError(
            f"Column {label!r} has {len(labels):,} distinct values, but Categorical takes from 1 "
            f"to {_MOST_CATEGORIES:,}. Leave the column out, or give it another family."
        )
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in labels)
    return tuple(sorted(whole, key=lambda value: (isinstance(value, str), value)))


def codes_for(labels: Sequence[Any]) -> list[float]:
    """Numbers stand for themselves, so that traced data needs no recoding."""
    if not all(isinstance(label, int | float) for label in labels):
        return list(range(len(labels)))
    if len(set(np.array(labels, np.float32))) < len(labels):
        raise ValueError(f"float32 cannot tell apart categories such as {labels[-1]}. Use text.")
    return list(labels)


def encode(data: Any, names: tables.Names | None, lists: Sequence[Labels], name: str) -> np.ndarray:
    """Codes of shape (rows, columns), with NaN where a label is missing."""
    columns = columns_of(data, names, name)
    if len(columns) != len(lists):
        raise ValueError(f"{name} has {len(columns)} columns, but the model has {len(lists)}.")
    coded = []
    for (column, label), labels in zip(columns, lists, strict=True):
        distinct, places = _distinct(column)
        code_of = dict(zip(labels, codes_for(labels), strict=True))
        codes = np.array([np.nan if _is_missing(v) else code_of.get(v, np.inf) for v in distinct])
        coded.append(codes[places])
        if (unknown := np.isinf(coded[-1])).any():
            row = int(unknown.argmax())
            raise ValueError(
                f"{name} has {distinct[places[row]]!r} at row {row}, column {label!r}, but the "
                f"categories there are {list(labels[:20])}. Give `init` all of them as categories=."
            )
    return np.stack(coded, axis=1)
