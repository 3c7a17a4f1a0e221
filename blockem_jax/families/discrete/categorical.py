"""Columns that each hold one of a few categories."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.data import categories as coding
from blockem_jax.data.arrays import Numbers, float_type
from blockem_jax.data.columns import Column
from blockem_jax.data.options import as_count
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.tables import as_cells
from blockem_jax.families.base import Columns, Points, Traits
from blockem_jax.families.builtin import read_alike
from blockem_jax.families.discrete.base import OnSimplex
from blockem_jax.families.discrete.lookup import LookupKernel, Slots, tally
from blockem_jax.families.exponential import Terms, Totals
from blockem_jax.families.kernel import Kernel, PerComponent
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import add_by_key, product
from blockem_jax.numerics.special import best_rate

# Beyond this many categories, looking a cell up is quicker than a feature for each.
_MOST_FEATURES = 64
_COPIES_IN_A_ROUND = 12


@saveable
class Categorical(OnSimplex):
    """Independent categories, with `probabilities` of shape (components, columns, categories).

    Cells are 0, 1, ..., or labels from `categories`, which has one list for each column. In an
    array of numbers, as `sample` gives, a text label is its place in that list. Columns with fewer
    categories are padded with probability 0.

    `prior` is a `Dirichlet`. `missing` and `columns` are as in `Family`.
    """

    categories: tuple[tuple[Hashable, ...], ...] | None = eqx.field(static=True)
    main: ClassVar[str] = "probabilities"
    axes: ClassVar[tuple[str, ...]] = ("columns", "categories")
    support: ClassVar[str] = "its categories"

    def __init__(
        self,
        probabilities: Numbers,
        categories: Iterable[Iterable[Hashable]] | None = None,
        *,
        prior: Dirichlet | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        (self.probabilities,) = read_alike(probabilities=probabilities)
        shape = self.probabilities.shape
        if len(shape) < 2:
            raise ValueError(
                f"probabilities must have shape (components, columns, categories), not {shape}."
            )
        coding.refuse_count(shape[-1], 0)
        self.categories = None if categories is None else coding.as_lists(categories, shape[-2])
        if max(self._sizes) > shape[-1]:
            raise ValueError(
                f"A column has {max(self._sizes)} categories, but probabilities has {shape[-1]}."
            )
        if prior is not None:
            prior = require_prior(prior, Dirichlet, "Categorical")
            prior = prior.spread_evenly(self.probabilities.dtype, shape)
        self._configure(prior, missing, columns)

    @classmethod
    def template(
        cls,
        data: object,
        size: int,
        n_categories: int | None = None,
        categories: Iterable[Iterable[Hashable]] | None = None,
        **options: Any,
    ) -> Self:
        table = as_cells(data, "x")
        if n_categories is not None:
            coding.refuse_count(count := as_count(n_categories, "n_categories"), 0)
            categories = [range(count)] * len(table.columns)
        elif categories is None:
            categories = list(map(coding.found_in, table.columns))
        lists = coding.as_lists(categories, len(table.columns))
        dtype = float_type(*(column.values for column in table.columns if column.labels is None))
        return cls(_even(lists, size, dtype), lists, columns=table.names, **options)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(shares_units=True, looks_at_values=True, by_column=True)

    def covering(self, other: Self) -> Self:
        if other.categories == self.categories:
            return self
        pairs = enumerate(zip(self.categories or (), other.categories or (), strict=True))
        no_rows = np.array([np.nan])
        lists = [
            coding.found_in(Column(self.label(n), no_rows, (*{*a, *b},))) for n, (a, b) in pairs
        ]
        even = _even(lists, self.n_components, self.probabilities.dtype)
        prior = self.prior and Dirichlet(self.prior.concentration[..., :1])
        return type(self)(even, lists, prior=prior, missing=self.missing, columns=self.columns)

    @property
    def _sizes(self) -> list[int]:
        if self.categories is None:
            return [self.probabilities.shape[-1]] * self.dim
        return list(map(len, self.categories))

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"probabilities": sum(self._sizes) - self.dim}

    def table(self, total: float = 1.0) -> Totals:
        return self.probabilities.mT

    def with_table(self, table: Totals) -> Self:
        return replace(self, probabilities=table.mT)

    def pseudo_counts(self) -> Totals:
        real = _real(self._sizes, self.probabilities.shape[-1])
        return jnp.where(real.T[None], super().pseudo_counts(), 0)

    def read(self, data: object, name: str) -> Any:
        is_numeric = isinstance(data, jax.Array | np.ndarray) and data.dtype.kind not in "OSUTmM"
        if self.categories is None or is_numeric:
            return super().read(data, name)
        return coding.encode(as_cells(data, name).select(self.columns, name), self.categories, name)

    def _codes(self, like: Array) -> Float[np.ndarray, "dim categories"]:
        """The number that stands for each category, and NaN for padding."""
        codes = np.full(self.probabilities.shape[-2:], np.nan, like.dtype)
        for column, size in enumerate(self._sizes):
            labels = range(size) if self.categories is None else self.categories[column]
            codes[column, :size] = coding.codes_for(labels)
        return codes

    @property
    def holds_data(self) -> bool:
        """Whether compiled code would show values from the data, and so must not be kept."""
        codes = [list(coding.codes_for(labels)) for labels in self.categories or ()]
        return any(own not in ([*range(len(own))], [*range(1, len(own) + 1)]) for own in codes)

    @property
    def _is_wide(self) -> bool:
        """Whether a feature for every entry of the padded table would be mostly waste."""
        width = self.probabilities.shape[-1]
        return width > _MOST_FEATURES or self.dim * width > 4 * sum(self._sizes)

    def slots(self, values: Float[Array, "... dim"]) -> Slots:
        """The place of each cell of `values` in the table, as `LookupKernel` counts them."""
        codes = self._codes(values)
        order, starts = np.argsort(codes, axis=1), codes.shape[1] * np.arange(self.dim)[:, None]

        def of_column(cells: Array, ordered: Array, slots: Array) -> Array:
            at = jnp.minimum(jnp.searchsorted(ordered, cells), len(ordered) - 1)
            return jnp.where(ordered[at] == cells, slots[at], codes.size + 1)

        tables: Any = np.take_along_axis(codes, order, axis=1), (starts + order).astype(np.int32)
        found = jax.vmap(of_column, (-1, 0, 0), -1)(values, *tables)
        return jnp.where(jnp.isnan(values), codes.size, found)

    def supports(self, values: Array) -> Array:
        if self._is_wide:
            return self.slots(values) < self.dim * self.probabilities.shape[-1]
        codes = jnp.expand_dims(self._codes(values).T, range(2, values.ndim + 1))
        return jnp.any(values.T[None] == codes, axis=0).T

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return LookupKernel(self, log_weights) if self._is_wide else super().kernel(log_weights)

    def _coordinates(self) -> tuple[Int[np.ndarray, " slots"], Int[np.ndarray, " coordinates"]]:
        """For clustering, a wide column's categories share coordinates: each slot's, and whose."""
        widths, places = np.minimum(self._sizes, _MOST_FEATURES), np.arange(self.table().shape[1])
        shared = (np.cumsum(widths) - widths)[:, None] + places[None] % widths[:, None]
        return shared.ravel().astype(np.int32), np.repeat(np.arange(self.dim), widths)

    def points(self, values: Array) -> Points:
        if not self._is_wide:
            return super().points(values)
        coordinate, column = self._coordinates()
        hit = jnp.take(coordinate, self.slots(values), mode="fill", fill_value=-1)[:, column]
        is_own = hit == np.arange(len(column), dtype=np.int32)[None]
        return jnp.where(hit < 0, jnp.nan, is_own.astype(values.dtype))

    def around(self, centres: Points, rows: Rows) -> Self:
        if not self._is_wide:
            return super().around(centres, rows)
        (coordinate, column), shape = self._coordinates(), self.probabilities.shape[1:]
        counts = tally(self.slots(rows.values), rows.dense_weights()[None], shape)
        overall = safe_divide(counts, jnp.sum(counts, axis=-1, keepdims=True)).ravel()
        totals = add_by_key(overall[:, None], jnp.asarray(coordinate), len(column))
        within = safe_divide(overall, totals[coordinate, 0])
        table = (centres[:, coordinate] * within[None] + overall[None]).reshape(-1, *shape)
        table = best_rate(table, jnp.sum(table, axis=-1, keepdims=True), self.probabilities)
        return replace(self, probabilities=table)

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        labels = self.categories[column] if self.categories else range(self._sizes[column])
        return self.label(column), f"The categories there are {list(labels[:20])}"

    def terms(self, cells: Array) -> tuple[Terms, float]:
        return [(cells[None] == self._codes(cells).T[..., None]).astype(cells.dtype)], 0.0

    def _likeliest(self, shares: Float[Array, "components tile"]) -> Float[Array, "tile dim"]:
        """Each column's likeliest cell, in rows with these `shares` of the components."""
        places = jnp.argmax(product("kt,kdc->tdc", shares, self.probabilities), axis=2)
        cells = jnp.asarray(self._codes(shares))[np.arange(self.dim)[None], places]
        return cells + 0 * shares[0][:, None]  # an impossible row stays NaN

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        ends, width = jnp.cumsum(self.probabilities, axis=-1), self.probabilities.shape[-1]
        own = labels[:, None], np.arange(self.dim, dtype=np.int32)[None]
        draws = ends[(*own, -1)] * jax.random.uniform(key, (len(labels), self.dim), ends.dtype)
        # By bisection, so that no row holds all the categories.
        places = jnp.zeros(draws.shape, jnp.int32)
        for bit in reversed(range((width - 1).bit_length())):
            further = jnp.minimum(places + 2**bit, width - 1)
            places = jnp.where(ends[(*own, further - 1)] <= draws, further, places)
        return jnp.asarray(self._codes(ends))[own[1], places]


def _real(sizes: list[int], width: int) -> np.ndarray:
    return np.arange(width)[None] < np.array(sizes)[:, None]


def _even(lists: Any, size: int, dtype: DTypeLike) -> np.ndarray:
    width = max(map(len, lists))
    hardware.require_memory(
        _COPIES_IN_A_ROUND * size * len(lists) * width * np.dtype(dtype).itemsize,
        f"Fitting {size} components over {len(lists):,} columns padded to {width:,} categories",
        "Give the widest columns their own parts of a Product.",
    )
    real = _real(list(map(len, lists)), width)
    return np.tile(real / real.sum(axis=1, keepdims=True), (size, 1, 1)).astype(dtype)
