"""Covariates beside the data, and as numbers: a column of labels becomes columns of 0 and 1."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from blockem_jax.data import categories, misreads, tables
from blockem_jax.data.arrays import AnyArray, as_matrix
from blockem_jax.data.columns import Column, Labels
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Stream
from blockem_jax.data.tables import Names

OUTCOMES, COVARIATES = "x", "covariates"
# For each column, its labels, or None if it holds numbers.
Levels = tuple[Labels | None, ...]

# Each row costs their square.
_MOST_TERMS = 256


def joined(x: Any, covariates: Any) -> Any:
    """The data of a call. `covariates` may name columns of `x`, which then leave it."""
    if covariates is None:
        return x
    if isinstance(x, Rows | Stream):
        raise ValueError(
            "Prepared rows and streams carry their own covariates. Give them to `prepare`, or "
            f"yield dictionaries with {OUTCOMES!r} and {COVARIATES!r}."
        )
    names = [covariates] if isinstance(covariates, str) else covariates
    table = tables.as_table(x := tables.collected(x))
    if table is None or table.names is None or not _are_names(names, table.names):
        return {OUTCOMES: x, COVARIATES: covariates}
    others = [name for name in table.names if name not in names]
    chosen = table.select(names, "x")
    return {OUTCOMES: tables.as_frame(x)[others].to_native(), COVARIATES: chosen}


def _are_names(names: object, known: Names) -> bool:
    is_list = isinstance(names, list | tuple) and 0 < len(names) <= len(known)
    return is_list and all(isinstance(name, str) for name in names)  # type: ignore[attr-defined]


def are_in(data: object) -> bool:
    return isinstance(data, Mapping) and set(data) == {OUTCOMES, COVARIATES}


def outcomes(data: Any) -> Any:
    return data[OUTCOMES] if are_in(data) else data


def _as_table(data: Any) -> tables.Table | None:
    """None for an array of numbers, which needs no coding."""
    if isinstance(data, Mapping):
        pairs = ((name, tables.as_cells(own, COVARIATES)) for name, own in data.items())
        return tables.Table.of_columns([own.columns[0]._replace(name=name) for name, own in pairs])
    if (table := tables.as_table(data)) is not None:
        is_named = table.names is None and table.columns[0].name not in (None, "")
        return tables.Table.of_columns(table.columns) if is_named else table
    is_numeric = getattr(getattr(data, "dtype", None), "kind", "O") not in "OSUT"
    return None if is_numeric else tables.as_cells(data, COVARIATES)


def found_in(data: object) -> tuple[Names | None, Levels | None]:
    """The covariates' names and levels."""
    names, levels, width = None, None, 0
    if (table := _as_table(data)) is None:
        width = as_matrix(data, COVARIATES).shape[1]
    else:
        for column in table.columns:
            if column.labels is not None:
                misreads.refuse_guess(column)
        levels = tuple(None if c.labels is None else categories.found_in(c) for c in table.columns)
        names, width = table.names, sum(1 if own is None else len(own) - 1 for own in levels)
    if not 0 < width <= _MOST_TERMS:
        raise ValueError(
            f"The covariates make {width:,} terms, at one for each column of numbers and each "
            f"label but a column's first. Give from 1 to {_MOST_TERMS}."
        )
    return names, levels if levels and any(levels) else None


def terms(names: Names | None, levels: Levels | None) -> Names | None:
    """What each coefficient stands for."""
    if levels is None:
        return names
    found: list[Hashable] = []
    for name, labels in zip(names or range(len(levels)), levels, strict=True):
        found += [name] if labels is None else [f"{name}={label}" for label in labels[1:]]
    return tuple(found)


def coded(data: object, names: Names | None, levels: Levels | None) -> AnyArray:
    """Of shape (rows, terms). An array of numbers is taken to be that already."""
    if (table := _as_table(data)) is None:
        return as_matrix(data, COVARIATES)
    table = table.select(names, COVARIATES)
    if levels is None:
        return table.numbers(COVARIATES)
    if len(table.columns) != len(levels):
        raise ValueError(
            f"There are {len(table.columns)} covariates, but the model has {len(levels)}."
        )
    return tables.stacked(list(map(_indicators, table.columns, levels)))


def _indicators(column: Column, labels: Labels | None) -> AnyArray:
    alone = tables.Table.of_columns([column])
    if labels is None:
        return alone.numbers(COVARIATES)
    codes = np.asarray(categories.encode(alone, (labels,), COVARIATES).values)
    return np.where(np.isnan(codes), np.nan, codes == np.array([categories.codes_for(labels)[1:]]))
