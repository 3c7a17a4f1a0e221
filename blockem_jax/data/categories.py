"""Turning the labels of categories into codes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from blockem_jax.data import misreads, tables
from blockem_jax.data.arrays import AnyArray
from blockem_jax.data.columns import Column, Labels, plain
from blockem_jax.numerics.control import is_traced

# A column with more is most likely an identifier.
_MOST_CATEGORIES = 10_000


def refuse_count(count: int, column: Hashable) -> None:
    if not 0 < count <= _MOST_CATEGORIES:
        raise ValueError(
            f"Column {column!r} has {count:,} distinct values, but Categorical takes from 1 to "
            f"{_MOST_CATEGORIES:,}. Leave the column out, merge its rare values, or give it "
            "another family."
        )


def as_lists(categories: Any, n_columns: int) -> tuple[Labels, ...]:
    """One tuple of labels for each column. A flat list serves all columns."""
    if all(np.ndim(entry) == 0 for entry in categories):
        categories = [categories] * n_columns
    for column, labels in enumerate(categories):
        refuse_count(len(labels), column)
    lists = tuple(tuple(map(plain, labels)) for labels in map(_on_host, categories))
    if len(lists) != n_columns or any(len(own) != len(set(own)) for own in lists):
        raise ValueError(
            f"categories needs a list of distinct labels for each of the {n_columns} columns, "
            f"not {categories!r}."
        )
    return lists


def _on_host(labels: Any) -> Any:
    return np.asarray(labels) if hasattr(labels, "devices") else labels


def found_in(column: Column) -> Labels:
    """The labels that occur or are declared, in order."""
    if column.labels is None and is_traced(column.values):
        raise TypeError("Traced data cannot set a shape. Give Categorical n_categories.")
    column = column.labelled()
    assert column.labels is not None
    if not column.labels:
        misreads.refuse_empty(column)
    refuse_count(len(column.labels), column.name)
    misreads.refuse_labels(column)
    return in_order(column.labels)


def in_order(labels: Iterable[Any]) -> Labels:
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))


def codes_for(labels: Sequence[Any]) -> list[float]:
    if not tables.stand_for_themselves(labels):
        return list(range(len(labels)))
    if len(set(np.array(labels, np.float32))) < len(labels):
        raise ValueError(f"float32 cannot tell apart categories such as {labels[-1]}. Use text.")
    return list(labels)


def encode(table: tables.Table, lists: tuple[Labels, ...], name: str) -> tables.Headed:
    """Codes of shape (rows, columns), with NaN where a label is missing."""
    if len(table.columns) != len(lists):
        raise ValueError(
            f"{name} has {len(table.columns)} columns, but the model has {len(lists)}."
        )
    coded = [_codes(*pair, name) for pair in zip(table.columns, lists, strict=True)]
    return tables.Headed(tables.stacked(coded), tables.Header(table.names, lists))


def _codes(column: Column, known: Labels, name: str) -> AnyArray:
    is_prepared = column.labels is None and not isinstance(column.values, np.ndarray)
    if is_prepared and tables.stand_for_themselves(known):
        return column.values  # the device checks them
    column, code_of = column.labelled(), dict(zip(known, codes_for(known), strict=True))
    assert column.labels is not None
    codes = column.translated([code_of.get(label, np.inf) for label in column.labels])
    if not is_traced(codes) and (is_unknown := codes == np.inf).any():
        places = dict.fromkeys(np.asarray(column.values[is_unknown], int).tolist())
        unknown = [column.labels[place] for place in places]
        raise ValueError(misreads.no_category(column, unknown, known, name))
    return codes
