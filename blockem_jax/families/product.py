"""Products of families over the columns of a mixed table."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from blockem_jax.data import misreads, tables
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data, Rows
from blockem_jax.families import protocols
from blockem_jax.families.base import Evidence, Family, FamilyLike, Points, Recipe
from blockem_jax.families.composite import Composite
from blockem_jax.families.discrete.categorical import Categorical
from blockem_jax.families.gaussian.full import Gaussian
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.families.product_kernel import ProductKernel
from blockem_jax.families.stacks import fast_kernels


@saveable
class Product(Composite):
    """Parts of a row that are independent, given its component: latent class analysis.

        Product({"visits": Poisson(rate), ("height", "weight"): Gaussian(mean, covariance)})

    `parts` maps keys to families. A key finds the part's data: a key of a dictionary, the name of a
    table's column, the number of an array's column, or a tuple of these. A tuple of families goes
    with a tuple of arrays. `product[key]` is that part.
    """

    keys: tuple[Hashable, ...] = eqx.field(static=True)

    def __init__(self, parts: Mapping[Hashable, Any] | Sequence[Any]) -> None:
        keyed = _keyed(parts)
        self.keys = tuple(keyed)
        self.parts = tuple(Product(p) if isinstance(p, Mapping) else p for p in keyed.values())
        if not self.parts or not all(isinstance(part, Family) for part in self.parts):
            raise TypeError(f"Product needs a dictionary or a tuple of families, not {parts!r}.")
        if len(set(self.part_names)) < len(self.keys):
            raise ValueError(f"The keys of a Product must differ as text, unlike {self.keys}.")
        self._configure()

    def __getitem__(self, key: Hashable) -> Any:
        """The part with this key, or the one that covers this column."""
        for own, part in zip(self.keys, self.parts, strict=True):
            if key == own or (isinstance(own, tuple) and key in own):
                return part
        raise KeyError(f"{key!r} is none of {self.keys}.")

    @classmethod
    def template(cls, data: object, size: int, parts: object = None, **options: Any) -> Self:
        keyed = _guess_parts(data) if parts is None else _keyed(parts)
        return cls(
            {
                key: template_for(family, _pick(data, key, "x"), size, options)
                for key, family in keyed.items()
            }
        )

    def covering(self, other: Self) -> Self:
        return self.from_stacks(self._each(protocols.covering, other.parts))

    @property
    def part_names(self) -> list[str]:
        return [_label(key) for key in self.keys]

    def read(self, data: object, name: str) -> PyTree:
        data = tables.as_table(data) or data
        return {
            _label(key): protocols.read(part, _pick(data, key, name), f"{name}[{_label(key)!r}]")
            for key, part in zip(self.keys, self.parts, strict=True)
        }

    def _columns(self, values: PyTree) -> list[PyTree]:
        return [values and values[name] for name in self.part_names]

    def _rows(self, rows: Data | None) -> list[Any]:
        return [None if rows is None else rows.part(name) for name in self.part_names]

    def _by_name(self, results: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.part_names, results, strict=True))

    def _evidence(self, evidence: Evidence) -> Iterator[Evidence]:
        def fold(name: str, body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
            return evidence.fold(lambda values, shares: body(values[name], shares))

        for name, own, survey in zip(
            self.part_names, evidence.statistics, evidence.survey, strict=True
        ):
            yield evidence._replace(statistics=own, survey=survey, fold=partial(fold, name))

    def kernel(self, log_weights: PerComponent) -> Kernel:
        zeros = jnp.zeros_like(log_weights)
        kernels = tuple(protocols.kernel(part, zeros) for part in self.parts)
        return ProductKernel(kernels, log_weights, tuple(self.part_names))

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel | None:
        kernels = fast_kernels([jnp.zeros_like(log_weights)] * len(self.parts), self.parts, survey)
        return (
            ProductKernel(tuple(kernels), log_weights, tuple(self.part_names)) if kernels else None
        )

    def survey(self, rows: Data | None) -> PyTree:
        return tuple(self._each(protocols.survey, self._rows(rows)))

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
        keys = list(jax.random.split(key, len(self.parts)))
        return self._by_name(self._each(lambda part, own: part.sample(own, labels), keys))

    def informative(self, values: PyTree) -> PyTree:
        return self._by_name(self._each(protocols.informative, self._columns(values)))

    def accepts(self, values: PyTree) -> PyTree:
        return self._by_name(self._each(protocols.accepts, self._columns(values)))

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        return protocols.explain(self.parts[self.part_names.index(path[0].key)], path[1:], column)

    def check_shapes(self, values: PyTree) -> None:
        for name, part, own in zip(self.part_names, self.parts, self._columns(values), strict=True):
            try:
                protocols.check_shapes(part, own)
            except ValueError as error:
                raise ValueError(f"In {name!r}: {error}") from None
        sizes = self._by_name([part.n_components for part in self.parts])
        if len(set(sizes.values())) > 1:
            raise ValueError(f"Every part needs the same number of components, not {sizes}.")

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        self._each(
            lambda part, own: protocols.refuse_rounding(part, own, dtype), self._columns(given)
        )

    def _points(self, values: PyTree) -> list[Points]:
        return self._each(protocols.points, self._columns(values))

    def points(self, values: PyTree) -> Points:
        return jnp.concatenate(self._points(values), axis=1)

    def around(self, centres: Points, rows: Rows) -> Self:
        widths = [own.shape[1] for own in jax.eval_shape(self._points, rows.values)]
        own = jnp.split(centres, np.cumsum(widths)[:-1], axis=1)
        return self.from_stacks(self._each(lambda a, b, c: a.around(b, c), own, self._rows(rows)))


def template_for(family: FamilyLike, data: object, size: int, options: dict[str, Any]) -> Family:
    """`size` components of whatever `init` takes as a family, shaped to suit `data`."""
    if isinstance(family, Recipe):
        return family.family.template(data, size, **options | family.options)
    if isinstance(family, Mapping | tuple | list):
        return Product.template(data, size, family, **options)
    if isinstance(family, type) and issubclass(family, Family):
        return family.template(data, size, **options)
    if not isinstance(family, Family):
        raise TypeError(
            f"family must be a class such as Gaussian, or a dictionary of them, not {family!r}."
        )
    if options or family.n_components != size:
        raise ValueError(
            f"A family given as an instance must hold all {size} components, and its own options. "
            f"This one has {family.n_components} components, and came with {sorted(options)}."
        )
    return family


def settled_for(family: FamilyLike, data: object) -> Any:
    """`family`, with a `Product`'s parts guessed once for all of a stream's chunks.

    Unless the user has named the columns, all are modelled, so the table's header must be sound.
    """
    recipe = Recipe(family, {}) if isinstance(family, type) else family
    if not isinstance(recipe, Recipe) or "parts" in recipe.options:
        return family
    if (table := tables.as_table(data)) is not None and table.names is not None:
        misreads.refuse_header(table.names, lambda: table.columns[0])
    if recipe.family is not Product:
        return family
    return Recipe(Product, recipe.options | {"parts": _guess_parts(table or data)})


def _keyed(parts: Any) -> dict[Hashable, Any]:
    return dict(parts if isinstance(parts, Mapping) else enumerate(parts))


def _label(key: Hashable) -> str:
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _guess_parts(data: object) -> dict[Hashable, Any]:
    """One Gaussian over a table's numeric columns, and a Categorical for each other one."""
    table = tables.as_table(data)
    if table is None:
        raise TypeError("Only a table's types suggest families. Give `init` a dictionary of them.")
    for column in table.columns:
        misreads.refuse_guess(column)
    numeric = tuple(column.name for column in table.columns if column.is_numeric)
    others = {column.name: Categorical for column in table.columns if not column.is_numeric}
    return ({numeric: Gaussian} if numeric else {}) | others


def _pick(data: object, key: Hashable, name: str) -> Any:
    """The part of `data` that `key` names."""
    keys = key if isinstance(key, tuple) else (key,)
    if (table := tables.as_table(data)) is not None:
        table = table if table.names is not None else tables.Table.of_columns(table.columns)
        # Under a MultiIndex, one column's name is itself a tuple.
        return table.select((key,) if key in (table.names or ()) else keys, name)
    try:
        if isinstance(data, Mapping) and _label(key) in data:
            return data[_label(key)]
        if not isinstance(data, Mapping | tuple):
            cells = data if isinstance(data, jax.Array | np.ndarray) else np.asarray(data, object)
            return cells[:, np.arange(cells.shape[1])[list(keys)]]
        pieces = [data[own] for own in keys]
    except (KeyError, IndexError, TypeError):
        has = list(data) if isinstance(data, Mapping) else type(data).__name__
        raise ValueError(f"{name} ({has}) has no part {key!r}, which the model needs.") from None
    if not isinstance(key, tuple):
        return pieces[0]
    if all(isinstance(p, jax.Array | np.ndarray) and p.dtype.kind in "biuf" for p in pieces):
        return tables.stacked(pieces)
    columns = [column for piece in pieces for column in tables.as_cells(piece, name).columns]
    return tables.Table.of_columns(columns, named=False)
