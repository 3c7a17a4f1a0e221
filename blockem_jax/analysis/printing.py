"""Models as tables, and tables as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.families.composite import Composite
from blockem_jax.models.mixture.model import Mixture

_SETTINGS = ("prior", "frozen", "min_variance", "ridge", "optimiser_state")


def as_text(table: Mapping[str, Sequence[Any]]) -> str:
    columns = [
        [name, *(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells)]
        for name, cells in table.items()
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def named_numbers(node: PyTree, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Each parameter's entries, named by part, column and category where those have names."""
    if isinstance(node, Mixture):
        yield from named_numbers({"weights": node.weights}, prefix)
        for number, group in enumerate(node.groups):
            yield from named_numbers(
                group, f"components[{number}]." if len(node.groups) > 1 else ""
            )
        return
    if isinstance(node, Composite):
        for name, part in zip(node.part_names, node.parts, strict=True):
            yield from named_numbers(part, prefix if part.columns else f"{prefix}{name}.")
        return
    columns, categories = getattr(node, "columns", None), getattr(node, "categories", None)
    for path, leaf in jax.tree.leaves_with_path(node):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name.split(".")[0] in _SETTINGS or not eqx.is_inexact_array(leaf):
            continue
        for index in np.ndindex(leaf.shape):
            labels: list[Any] = [
                *index[:1],
                *(columns[n] if columns and n < len(columns) else n for n in index[1:]),
            ]
            if name == "loadings":  # whose last axis counts factors
                labels[2:] = index[2:]
            if categories:
                if index[2] >= len(categories[index[1]]):
                    continue
                labels[2] = categories[index[1]][index[2]]
            yield (
                f"{prefix}{name}" + f"[{', '.join(map(str, labels))}]" * bool(index),
                float(leaf[index]),
            )
