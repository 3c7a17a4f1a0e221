"""Signs that a file was not read as its author meant, for errors that name the cell and the cure.

Nothing here repairs a cell: parsing text is the dataframe library's job.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from blockem_jax.data.columns import Column, is_number

# With a leading zero, as in 007, digits are a code.
_PLAIN_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d*)", re.ASCII)
_DRESSED_NUMBER = re.compile(
    r"[-+\u2212(]?[$€£]?\s?(?!0\d)[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[%€$£)]?"
)
_QUANTITY = re.compile(r"-?[\d.,]+ ?(\D+)")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}"
_DAY_IN_WORDS = rf"([a-z]+,? )?(\d\d? )?{_MONTH}( \d\d?,?)?[ -]\d{{2,4}}"
_DATE = re.compile(rf"({_DAY}|{_DAY_IN_WORDS})([ t].*)?|\d{{4}}-\d\d|\d\d?:[\d:.]+( ?[ap]m)?")
_PLACEHOLDER = re.compile(r"\?*|n[/.]a|<na>|nan|null|\\n|#(n/a|name\?|[a-z/0]+!)")
_DASH = re.compile(r"[-\u2013\u2014]+")
# These can be categories in their own right, but not among numbers.
_NO_NUMBER = re.compile(r"na|n\.?d|none|nil|missing|unknown|[*_]+")
_UNNAMED = re.compile(r"\s*|Unnamed: \d+(_level_\d+)?|_duplicated_\d+|__index_level_\d+__")
_COUNTER = re.compile(r"(?i:index|level_0|row[ _]?(n\w*)?|n[or]\.?|#|(.*[ _])?id)|.*[a-z]I[dD]")
_SEPARATOR = re.compile(r"[;\t|]|,(?! )")
# Up to this many whole numbers or dates, written as text, can well be meant as categories.
_FEW = 25
_MANY = 100

_BY_TYPE = "give the column a categorical type"
_DECLARE = f"{_BY_TYPE}, or give Categorical its categories="
_NAME_MISSING = (
    "name it as missing when reading the file (na_values= in pandas, null_values= in Polars)"
)
_SKIP_TITLE = "If the file has a title above its header, skip that when reading it"
_CORRECT = (
    f"Correct that cell, {_NAME_MISSING}, or skip its row if that is a title, header or units"
)


def refuse_index(names: Sequence[Hashable], index: Any, last: Callable[[], Column]) -> None:
    """Where rows have more fields than the header, pandas makes the first ones an unnamed index."""
    if not len(index) or any(name is not None for name in index.names):
        return
    fields = index[0] if index.nlevels > 1 else (index[0],)
    is_text = all(isinstance(field, str) for field in fields)
    if cure := _separator_cure(names, "".join(map(str, fields))):
        cure += " and decimal=','"
    elif len(names) == 1 and is_text and _starts_with_a_heading(last()):
        cure = _SKIP_TITLE
    elif (index.dtype.kind == "f" or (is_text and not index.is_unique)) and _is_empty(last()):
        cure = "If they end in a separator, read the file again with index_col=False"
    else:
        return
    raise ValueError(
        f"The file's rows seem to have more fields than its header, which ends in {names[-1]!r}: "
        f"pandas has put {', '.join(map(repr, np.array(fields).tolist()))} of row 0 in the index. "
        f"{cure}. If the table is as you meant it, give its index a name."
    )


def refuse_header(names: Sequence[Hashable], first: Callable[[], Column]) -> None:
    """For a table all of whose columns are about to be modelled."""
    if not names:
        return
    column = first()
    if column.labels and (cure := _separator_cure(names, *map(str, column.labels[:_MANY]))):
        raise ValueError(
            f"The table has the one column {names[0]!r}, with {column.cell(column.labels[0])}. "
            f"{cure}."
        )
    if unnamed := list(filter(_is_unnamed, names)):
        raise ValueError(
            f"Column {unnamed[0]!r} has no name of its own. If it holds row numbers or nothing, "
            f"drop it. {_SKIP_TITLE}. Otherwise rename it."
        )
    refuse_row_names(column)


def refuse_row_names(column: Column, most_labels: float = math.inf) -> None:
    """Raise if a column only tells the rows apart, as row numbers and IDs do."""
    where, values = f"Column {column.name!r}", column.values
    if column.declared or column.temporal or not isinstance(values, np.ndarray):
        return
    if labels := column.labels:
        n_cells = _counts(column).sum()
        most_labels = min(most_labels, max(_FEW / 2, 0.9 * n_cells))
        if len(labels) > most_labels and not _is_mostly_numbers(column):
            raise ValueError(
                f"{where} has {len(labels):,} distinct values in {n_cells:,} rows, such as "
                f"{column.cell(labels[0])}, so it looks like an identifier, a date or free "
                f"text. Drop it. If they are categories, {_BY_TYPE}."
            )
    elif len(values) > _FEW / 2 and _COUNTER.fullmatch(str(column.name)):
        steps = np.diff(values.astype(float))
        if steps.min() >= 1 and np.median(steps) == 1:
            raise ValueError(
                f"{where} numbers the rows, from {values[0]} at row 0. Drop it. If it is a "
                "measurement, rename it."
            )


def refuse_empty(column: Column) -> None:
    if _is_empty(column):
        raise ValueError(f"Column {column.name!r} is empty: every cell is missing. Drop it.")


def refuse_guess(column: Column) -> None:
    """Raise unless the column's type can be trusted to choose its family."""
    if column.temporal:
        raise TypeError(f"Column {column.name!r} holds times. Make them numbers, or drop it.")
    refuse_empty(column)
    labels = () if column.declared else column.labels or ()
    if len(labels) > _FEW and _share(column, is_date := list(map(_is_date, labels))) > 0.5:
        raise ValueError(
            f"Column {column.name!r} holds dates or times, such as "
            f"{column.cell(labels[is_date.index(True)])}. Make them numbers, or drop it. If they "
            f"are categories, {_BY_TYPE}."
        )
    refuse_row_names(column, max(_MANY, len(column.values) / 2))
    if not labels or not _is_mostly_numbers(column):
        return
    written = [str(label) for label in labels if _looks_like_number(label)]
    # A few whole numbers make a scale, which may also have steps such as "3+".
    is_scale = 0 < len(written) <= _FEW and all(map(_WHOLE_NUMBER.fullmatch, written))
    if not is_scale or _strays(column):
        raise _numbers_as_text(column, _BY_TYPE)


def refuse_labels(column: Column) -> None:
    """Raise if labels that nobody declared are probably not the categories that were meant."""
    assert column.labels is not None
    if column.declared:
        return
    seen: dict[str, Hashable] = {}
    for label in column.labels:
        if (other := seen.setdefault(_gist(label), label)) is not label:
            raise ValueError(
                f"Column {column.name!r} has {column.cell(other)} and {column.cell(label)}, which "
                f"differ only in {_difference(other, label)}. Make them the same. If they are "
                f"different categories, {_DECLARE}."
            )
    # Where the reader has found the missing cells, NA is likelier to be a label, as for Namibia.
    meant = {"na"} if np.isnan(column.values).any() else set()
    meant |= {"-", "--", "---"} if "+" in seen else set()
    for text, label in seen.items():
        if _is_placeholder(label) and text not in meant:
            raise ValueError(
                f"Column {column.name!r} has {column.cell(label)}, which looks like a missing "
                f"value. Correct that cell, or {_NAME_MISSING}. If it is a category, {_DECLARE}."
            )
    if _strays(column) and _is_mostly_numbers(column):
        raise _numbers_as_text(column, _DECLARE)


def not_numbers(column: Column, name: str) -> str:
    """Why a column cannot be read as numbers."""
    assert column.labels is not None
    if _is_mostly_numbers(column) or any(map(_is_placeholder, column.labels)):
        return f"Column {column.name!r} of {name} holds text, not numbers: {_spoiler(column)}."
    odd = next(label for label in column.labels if not is_number(label))
    return (
        f"Column {column.name!r} of {name} holds {column.cell(odd)}, which is not a number. "
        "Convert the column, leave it out, or model it as Categorical, as "
        "init(Product, table, ...) does for text."
    )


def no_column(wanted: Hashable, names: Sequence[Hashable], name: str) -> str:
    """Why a table lacks a column."""
    if alike := [own for own in names if _gist(own) == _gist(wanted)]:
        cure = f"Rename {alike[0]!r}, which differs only in {_difference(alike[0], wanted)}"
    elif not (cure := _separator_cure(names)):
        cure = f"Add or rename a column. {_SKIP_TITLE}"
    return (
        f"{name} has no column {wanted!r}, which the model needs. Its columns are {list(names)}. "
        f"{cure}."
    )


def no_category(
    column: Column, unknown: Sequence[Hashable], known: Sequence[Hashable], name: str
) -> str:
    """Why a column has labels that the model does not know."""
    meant = {_gist(label): label for label in known}
    # One bad cell turns all the numbers around it into text, so it is the one to name.
    label = min(unknown, key=lambda own: (_gist(own) in meant) + _looks_like_number(own))
    if is_number(label) and all(isinstance(own, str) for own in known):
        cure = "Read the column as text (dtype= in pandas, schema_overrides= in Polars)"
    elif (text := _gist(label)) in meant:
        cure = f"Make it {meant[text]!r}, which differs only in {_difference(label, meant[text])}"
    else:
        cure = f"{_CORRECT}. If it is a category, give `init` all of them as categories="
    return (
        f"{name} has {column.cell(label)}, column {column.name!r}, but the categories there are "
        f"{list(known[:20])}. {cure}."
    )


def _gist(label: Hashable) -> str:
    """What is left without case, spacing, a full stop, and characters that do not show."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    return "".join(filter(str.isprintable, text)).rstrip(". ")


def _difference(one: Hashable, other: Hashable) -> str:
    if not (isinstance(one, str) and isinstance(other, str)):
        return "type"
    if one.lower().split() == other.lower().split() and (one + other).isprintable():
        return "case or spaces"
    return f"how they are written ({one!a}, {other!a})"


def _separator_cure(names: Sequence[Hashable], *cells: str) -> str:
    """If a table's one column is several, judging by its name and these cells."""
    if len(names) != 1 or not isinstance(header := names[0], str):
        return ""
    if found := _SEPARATOR.search(header):
        separator = found[0]
        fits = all(separator in cell for cell in cells)
    else:  # names and labels have spaces of their own, but seldom between numbers
        separator = "," if "," in header else " "
        numbers = (map(_PLAIN_NUMBER.fullmatch, re.split("[, ]+", cell)) for cell in cells)
        fits = " " in header and bool(cells) and all(sum(map(bool, own)) > 1 for own in numbers)
        fits = fits and all(len(cell.split()) == len(header.split()) for cell in cells)
    return f"Read the file again with {separator!r} as its separator" if fits else ""


def _is_unnamed(name: Hashable) -> bool:
    parts = name if isinstance(name, tuple) else (name,)
    return all(isinstance(part, str) and _UNNAMED.fullmatch(part) for part in parts)


def _is_empty(column: Column) -> bool:
    return not np.any(column.values == column.values)


def _is_date(label: Hashable) -> bool:
    return isinstance(label, datetime.date | datetime.time) or bool(_DATE.fullmatch(_gist(label)))


def _is_placeholder(label: Hashable) -> bool:
    if not isinstance(label, str):
        return label in (math.inf, -math.inf)
    text = _gist(label)
    return text == "na" or bool(_PLACEHOLDER.fullmatch(text) or _DASH.fullmatch(text))


def _looks_like_number(label: Hashable) -> bool:
    return bool(_DRESSED_NUMBER.fullmatch(str(label).strip())) and not _is_date(label)


def _starts_with_a_heading(column: Column) -> bool:
    return bool(column.labels) and not column.declared and _counts(column)[0] == 1


def _counts(column: Column) -> np.ndarray:
    """How many cells hold each label."""
    places = np.asarray(column.values)
    return np.bincount(places[places == places].astype(int), minlength=len(column.labels or ()))


def _share(column: Column, flags: Sequence[bool]) -> float:
    """Of the cells that are there, those whose label is flagged."""
    counts = _counts(column)
    return float(counts @ np.array(flags, bool)) / max(counts.sum(), 1)


def _is_mostly_numbers(column: Column) -> bool:
    """By rows, or by distinct values, since a sparse column may be mostly placeholders."""
    assert column.labels is not None
    flags = list(map(_looks_like_number, column.labels))
    units = [found[1] for label in column.labels if (found := _QUANTITY.fullmatch(str(label)))]
    if len(units) > _FEW / 2 and len(set(units)) <= 2:  # as in "1 day" and "2 days"
        return True
    return _share(column, flags) > 0.5 or sum(flags) > max(2, len(flags) / 2)


def _strays(column: Column) -> list[Hashable]:
    """Text that would be no category among numbers: placeholders, and a lone word."""
    assert column.labels is not None
    pairs = zip(column.labels, _counts(column), strict=True)
    odd = {label: n for label, n in pairs if isinstance(label, str) and not _is_code(label)}
    return [
        label
        for label, count in odd.items()
        if _is_placeholder(label) or _NO_NUMBER.fullmatch(_gist(label)) or count == len(odd) == 1
    ]


def _is_code(text: str) -> bool:
    """Digits, which may have leading zeros or an open end."""
    return text.strip().rstrip("+").isdecimal() or bool(_PLAIN_NUMBER.fullmatch(text.strip()))


def _numbers_as_text(column: Column, declare: str) -> ValueError:
    return ValueError(
        f"Column {column.name!r} holds numbers as text: {_spoiler(column)}. If they are "
        f"categories, {declare}."
    )


def _spoiler(column: Column) -> str:
    """The cell that kept a column of numbers from being read as one, and the cure."""
    assert column.labels is not None
    odd = [label for label in column.labels if not _PLAIN_NUMBER.fullmatch(str(label))]
    label = (_strays(column) or odd or column.labels)[0]
    text = str(label).strip()
    if not odd:
        cure = "Convert the column to a numeric type"
    elif _PLAIN_NUMBER.fullmatch(text):
        cure = "Strip the spaces, and convert the column to a numeric type"
    elif _DRESSED_NUMBER.fullmatch(text) or _QUANTITY.fullmatch(text):
        cure = (
            "Tell the reader of any decimal comma or thousands separator (decimal= and thousands= "
            "in pandas, decimal_comma= in Polars), or remove the marks or units and convert the "
            "column"
        )
    else:
        cure = _CORRECT
    return f"it has {column.cell(label)}. {cure}"
