"""Signs that a file was not read as its author meant, for errors that name the cell and the cure.

Nothing here repairs a cell: parsing text is the dataframe library's job.
"""

import datetime
import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from blockem_jax.data.columns import Column, is_number

# With a leading zero, as in 007, digits are a code.
_PLAIN_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d*)")
_DRESSED_NUMBER = re.compile(r"[-+\u2212(]?[$€£]?\s?(?!0\d)[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%€$)]?")
_DATE = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ T].*)?|\d{4}-\d\d|\d\d?:\d\d(:[\d.]+)?")
_UNNAMED = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")
_PLACEHOLDERS = {"", "?", "-", "--", ".", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", r"\n"}
_SEPARATORS = ";\t|, "
# Up to this many whole numbers or dates, written as text, can well be meant as categories.
_FEW = 20
_MANY = 100

_DECLARE = "give the column a categorical type, or give `init` its categories="
_NAME_MISSING = "na_values= in pandas, null_values= in Polars"


def not_numbers(column: Column, name: str) -> str:
    """Why a column cannot be read as numbers."""
    assert column.labels is not None
    if _is_mostly_numbers(column):
        cell, cure = _spoiler(column)
        return f"Column {column.name!r} of {name} holds text, not numbers: it has {cell}. {cure}."
    odd = next(label for label in column.labels if not is_number(label))
    return (
        f"Column {column.name!r} of {name} holds {column.cell(odd)}, which is not a number. "
        "Convert the column, leave it out, or model it as Categorical, as "
        "init(Product, table, ...) does for text."
    )


def refuse_header(names: Sequence[Hashable], first: Callable[[], Column]) -> None:
    """For a table all of whose columns are about to be modelled."""
    if len(names) == 1 and (labels := first().labels):
        for separator in _SEPARATORS:
            count = str(names[0]).count(separator)
            if count and all(str(label).count(separator) >= count for label in labels):
                raise ValueError(
                    f"The table has the one column {names[0]!r}, with {first().cell(labels[0])}"
                    f". Read the file again with {separator!r} as its separator."
                )
    for name in names:
        if isinstance(name, str) and _UNNAMED.fullmatch(name):
            raise ValueError(
                f"Column {name!r} has no name of its own. If it holds row numbers or nothing, drop "
                "it. If the file has a title above its header, skip that. Otherwise rename it."
            )


def refuse_guess(column: Column) -> None:
    """Raise unless the column's type can be trusted to choose its family."""
    where = f"Column {column.name!r}"
    if column.temporal:
        raise TypeError(f"{where} holds times. Make them numbers, or drop it.")
    n_cells = int(np.count_nonzero(column.values == column.values))
    if not n_cells:
        raise ValueError(f"{where} is empty: every cell is missing. Drop it.")
    if column.declared or not (labels := column.labels):
        return
    keep = f"If they are categories, {_DECLARE}."
    texts = [str(label) for label in labels]
    is_date = [
        isinstance(label, datetime.date | datetime.time) or bool(_DATE.fullmatch(text.strip()))
        for label, text in zip(labels, texts, strict=True)
    ]
    if _share(column, is_date) > 0.5:
        if len(labels) > _FEW:
            raise ValueError(
                f"{where} holds dates or times, such as {column.cell(labels[is_date.index(True)])}"
                f". Make them numbers, or drop it. {keep}"
            )
    elif _is_mostly_numbers(column):
        if len(labels) > _FEW or not all(map(_WHOLE_NUMBER.fullmatch, texts)):
            cell, cure = _spoiler(column)
            raise ValueError(f"{where} holds numbers as text: it has {cell}. {cure}. {keep}")
    elif len(labels) > min(max(_MANY, 0.5 * n_cells), max(_FEW / 2, 0.9 * n_cells)):
        raise ValueError(
            f"{where} has {len(labels):,} distinct values in {n_cells:,} rows, such as "
            f"{column.cell(labels[0])}, so it looks like an identifier or free text. Drop it. "
            f"{keep}"
        )


def refuse_labels(column: Column) -> None:
    """Raise if labels that nobody declared are probably not the categories that were meant."""
    assert column.labels is not None
    seen: dict[str, Hashable] = {}
    for label in () if column.declared else column.labels:
        text = str(label).strip().casefold()
        if text in seen:
            raise ValueError(
                f"Column {column.name!r} has {column.cell(seen[text])} and {column.cell(label)}, "
                "which differ only in case, outer spaces or type. Make them the same. If they are "
                f"different categories, {_DECLARE}."
            )
        seen[text] = label
    placeholders = _PLACEHOLDERS - ({"-", "--"} if "+" in seen else set())
    # Where the reader has found the missing cells, NA is likelier to be a label, as for Namibia.
    if not np.isnan(column.values).any():
        placeholders.add("na")
    for text, label in seen.items():
        if text in placeholders:
            raise ValueError(
                f"Column {column.name!r} has {column.cell(label)}, which looks like a missing "
                f"value. Name it as one when reading the file ({_NAME_MISSING}). If it is a "
                f"category, {_DECLARE}."
            )


def _share(column: Column, flags: Sequence[bool]) -> float:
    """Of the cells that are there, those whose label is flagged."""
    places = np.asarray(column.values)
    counts = np.bincount(places[places == places].astype(int), minlength=len(flags))
    return float(counts @ np.array(flags, bool)) / max(counts.sum(), 1)


def _is_mostly_numbers(column: Column) -> bool:
    """By rows, or by distinct values, since a sparse column may be mostly placeholders."""
    assert column.labels is not None
    flags = [bool(_DRESSED_NUMBER.fullmatch(str(label).strip())) for label in column.labels]
    return _share(column, flags) > 0.5 or sum(flags) > max(2, len(flags) / 2)


def _spoiler(column: Column) -> tuple[str, str]:
    """The cell that kept a column of numbers from being read as one, and the cure."""
    assert column.labels is not None
    odd = [label for label in column.labels if not _PLAIN_NUMBER.fullmatch(str(label))]
    label = (odd or column.labels)[0]
    text = str(label).strip()
    if not odd:
        cure = "Convert the column to a numeric type"
    elif _PLAIN_NUMBER.fullmatch(text):
        cure = "Strip the spaces, and convert the column to a numeric type"
    elif _DRESSED_NUMBER.fullmatch(text):
        cure = (
            "Tell the reader of any decimal comma or thousands separator (decimal= and thousands= "
            "in pandas, decimal_comma= in Polars), or remove the marks and convert the column"
        )
    else:
        cure = (
            f"Correct that cell, name it as missing when reading the file ({_NAME_MISSING}), or "
            "skip its row if that is a title, header or units"
        )
    return column.cell(label), cure
