"""A product's like parts as one stack, so that many columns compile like one."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.families.base import Family
from blockem_jax.families.protocols import HasParts
from blockem_jax.numerics.control import replace


class Packing(NamedTuple):
    product: Any  # as the user has it
    packs: list[list[int]]  # the numbers of the parts that go into each stack

    @classmethod
    def of(cls, product: Any) -> "Packing":
        alike = defaultdict(list)
        for number, part in enumerate(product.parts):
            alike[_kind(part) or number].append(number)
        return cls(product, list(alike.values()))

    def packed(self, product: Any) -> Family:
        parts = tuple(_joined([product.parts[n] for n in pack]) for pack in self.packs)
        return replace(product, parts=parts, keys=tuple(range(len(parts))))

    def values(self, values: PyTree) -> PyTree:
        names = self.product.part_names
        return {
            str(place): _side_by_side(*(values[names[n]] for n in pack))
            for place, pack in enumerate(self.packs)
        }

    def unpacked(self, packed: HasParts, axis: int) -> Family:
        """`axis` is that of the columns."""
        parts = list(self.product.parts)
        for pack, stack in zip(self.packs, packed.parts, strict=True):
            pieces = [jax.tree.leaves(stack)]
            if len(pack) > 1:
                edges = np.cumsum([parts[n].dim for n in pack])[:-1]
                cut = (np.split(np.asarray(leaf), edges, axis) for leaf in pieces[0])
                pieces = list(map(list, zip(*cut, strict=True)))
            for number, leaves in zip(pack, pieces, strict=True):
                parts[number] = jax.tree.unflatten(jax.tree.structure(parts[number]), leaves)
        return replace(self.product, parts=tuple(parts))


def unnamed(family: Family) -> Family:
    """Compiled code goes by position, so tables with other names can share it."""
    return replace(family, columns=None)


def _kind(part: Any) -> Hashable:
    """What parts must share to be joined. None for one that must stay on its own."""
    leaves = jax.tree.leaves(part)
    if not part.traits.by_column or part.ties or any(leaf.ndim < 2 for leaf in leaves):
        return None
    has_labels = bool(getattr(part, "categories", None))
    bare = replace(unnamed(part), categories=None) if has_labels else unnamed(part)
    return jax.tree.structure(bare), has_labels, tuple((a.shape[2:], a.dtype) for a in leaves)


def _joined(parts: list[Any]) -> Family:
    first = unnamed(parts[0])
    if getattr(first, "categories", None):
        first = replace(first, categories=tuple(own for part in parts for own in part.categories))
    leaves = map(_side_by_side, *map(jax.tree.leaves, parts))
    return jax.tree.unflatten(jax.tree.structure(first), leaves)


def _side_by_side(*tables: Any) -> Any:
    return np.concatenate(tables, axis=1) if len(tables) > 1 else tables[0]
