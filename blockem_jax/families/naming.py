"""A family's parameters and columns, by the names that the user gave them."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.categories import codes_for
from blockem_jax.data.columns import Column
from blockem_jax.families.base import Family
from blockem_jax.families.membership import Membership
from blockem_jax.families.product import Product
from blockem_jax.families.protocols import HasParts
from blockem_jax.families.submixture import Submixture

Index = tuple[int, ...]


class Parameter(NamedTuple):
    name: str
    values: np.ndarray  # with a leading axis of components
    labels: Callable[[Index], list[Any] | None]  # of one component's entry; None for padding

    def entries(self) -> Iterator[tuple[Index, list[Any]]]:
        places = ((index, self.labels(index)) for index in np.ndindex(self.values.shape[1:]))
        return ((index, labels) for index, labels in places if labels is not None)

    def title(self, labels: list[Any]) -> str:
        return self.name + f"[{', '.join(map(str, labels))}]" * bool(labels)


def parameters(family: Any, prefix: str = "", n_inner: int = 0) -> Iterator[Parameter]:
    """Those that a fit estimates. Each has `n_inner` more axes of components, within mixtures."""
    if isinstance(family, HasParts):
        for number, (name, part) in enumerate(zip(family.part_names, family.parts, strict=True)):
            is_inner = isinstance(family, Submixture) and number > 0
            own = prefix if part.columns else f"{prefix}{name}."
            yield from parameters(part, own, n_inner + is_inner)
        return
    columns, categories = (
        family.terms if isinstance(family, Membership) else family.columns,
        getattr(family, "categories", None),
    )
    for path, leaf in jax.tree.leaves_with_path(family):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not eqx.is_inexact_array(leaf) or not _is_estimated(family, name.split(".")[0]):
            continue

        def labels(index: Index, shape: Index = leaf.shape[1:]) -> list[Any] | None:
            own: list[Any] = list(index)
            for axis in range(n_inner, len(index)):
                if columns and shape[axis] == getattr(family, "dim", len(columns)):
                    own[axis] = columns[index[axis]]
            if categories:
                if index[-1] >= len(categories[index[-2]]):
                    return None
                own[-1] = categories[index[-2]][index[-1]]
            return own

        yield Parameter(prefix + name, np.asarray(leaf), labels)


def _is_estimated(family: Any, field: str) -> bool:
    return field in ({"parameters"} if hasattr(family, "optimiser") else family.parameter_counts)


def columns_of(family: Family, values: PyTree) -> Iterator[Column]:
    """Rows in the form that `family` reads, as named columns. `LookupError` if some has no name."""
    if isinstance(family, Submixture):
        yield from columns_of(family.parts[1], values)
    elif isinstance(family, Product):
        for name, part in zip(family.part_names, family.parts, strict=True):
            yield from columns_of(part, values[name])
    elif family.columns is None or np.shape(values)[1:] != (len(family.columns),):
        raise LookupError(f"{type(family).__name__} has no names for its columns.")
    else:
        categories = getattr(family, "categories", None) or [None] * len(family.columns)
        yield from map(_column, family.columns, np.asarray(values).T, categories)


def _column(name: Hashable, cells: np.ndarray, labels: Any) -> Column:
    if labels is None:
        return Column(name, cells)
    codes = np.array(codes_for(labels), cells.dtype)
    order = np.argsort(codes)
    places = order[np.minimum(np.searchsorted(codes[order], cells), len(codes) - 1)]
    return Column(name, np.where(np.isnan(cells), np.nan, places), labels)


def leaf_families(family: Family) -> Iterator[Any]:
    """The families that read the columns, within any products and inner mixtures."""
    if isinstance(family, Submixture):
        yield from leaf_families(family.parts[1])
    elif isinstance(family, HasParts):
        for part in family.parts:
            yield from leaf_families(part)
    else:
        yield family
