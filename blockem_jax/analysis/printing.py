"""Tables as text."""

from collections.abc import Mapping, Sequence
from typing import Any


def as_text(table: Mapping[str, Sequence[Any]]) -> str:
    columns = [
        [name, *(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells)]
        for name, cells in table.items()
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
