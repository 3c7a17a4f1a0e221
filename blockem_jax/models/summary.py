"""A model as tables that people can read."""

import dataclasses
import html
import itertools
import math
from collections.abc import Iterable
from typing import Any

from blockem_jax.data.writing import as_html, as_text
from blockem_jax.families.naming import Parameter

Table = dict[str, list[Any]]

_MOST_COMPONENTS, _MOST_ENTRIES, _MOST_ROWS = 8, 12, 60
_DIGITS, _FIT_DIGITS = 4, 7
_MORE = "..."


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as text, and renders in a notebook.

    `tables` maps each title to a dictionary of columns, which any dataframe library takes.
    """

    tables: dict[str, Table]

    def _titled(self) -> list[tuple[str, Table, int]]:
        return [(t, own, _FIT_DIGITS if t == "fit" else _DIGITS) for t, own in self.tables.items()]

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{as_text(*own)}" for title, *own in self._titled())  # type: ignore[arg-type]

    def _repr_html_(self) -> str:
        return "".join(
            f"<p><b>{html.escape(title)}</b></p>{as_html(table, digits)}"
            for title, table, digits in self._titled()
        )


def by_component(parameters: Iterable[Parameter], first: int = 0, brief: bool = False) -> Table:
    """A row for each entry, and a column for each component, numbered from `first`."""
    rows: list[tuple[str, Any]] = []
    size = 0
    for own in parameters:
        size, entries = len(own.values), own.entries()
        is_matrix = own.name.endswith(("covariance", "scale")) and own.values.ndim == 3
        if is_matrix:  # one triangle says it all
            entries = (entry for entry in entries if entry[0][0] <= entry[0][1])
        shown = itertools.islice(entries, _MOST_ENTRIES if brief else None)
        rows += [(own.title(labels), own.values.T[index[::-1]]) for index, labels in shown]
        if next(entries, None) is not None:
            rows.append((_MORE, None))
        if brief and len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS:] = [(_MORE, None)]
            break
    width = min(size, _MOST_COMPONENTS) if brief else size
    table: Table = {"component": [title for title, _ in rows]}
    for number in range(width):
        table[str(first + number)] = ["" if own is None else own[number].item() for _, own in rows]
    return table | ({f"{size - width} more": [_MORE] * len(rows)} if width < size else {})


def criteria(log_likelihood: float, n_parameters: int, n_rows: float) -> dict[str, Any]:
    return {
        "n_parameters": n_parameters,
        "log_likelihood": log_likelihood,
        "bic": n_parameters * math.log(n_rows) - 2 * log_likelihood,
        "aic": 2 * (n_parameters - log_likelihood),
    }
