"""Columns that each hold one of a few categories."""

from collections.abc import Hashable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.data import categories as coding
from blockem_jax.data.arrays import float_type
from blockem_jax.data.options import as_count
from blockem_jax.data.tables import column_names
from blockem_jax.families.builtin import read_alike
from blockem_jax.families.discrete.base import OnSimplex
from blockem_jax.families.exponential import Terms, Totals
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.numerics.control import replace


class Categorical(OnSimplex):
    """Independent categories, with `probabilities` of shape (components, columns, categories).

    Cells are 0, 1, ..., or labels from `categories`, which has one list for each column. In an
    array of numbers, as `sample` gives, a text label is its place in that list. Columns with fewer
    categories are padded with probability 0. Takes a `Dirichlet` prior.
    """

    categories: tuple[tuple[Hashable, ...], ...] | None = eqx.field(static=True)
    main: ClassVar[str] = "probabilities"
    axes: ClassVar[tuple[str, ...]] = ("columns", "categories")
    shares_units: ClassVar[bool] = True

    def __init__(
        self,
        probabilities: Any,
        categories: Any = None,
        *,
        prior: Any = None,
        missing: bool = False,
        columns: Any = None,
    ) -> None:
        (self.probabilities,) = read_alike(probabilities=probabilities)
        shape = self.probabilities.shape
        if len(shape) < 2:
            raise ValueError(
                f"probabilities must have shape (components, columns, categories), not {shape}."
            )
        self.categories = None if categories is None else coding.as_lists(categories, shape[-2])
        if max(self.sizes) > shape[-1]:
            raise ValueError(
                f"A column has {max(self.sizes)} categories, but probabilities has {shape[-1]}."
            )
        if prior is not None:
            prior = require_prior(prior, Dirichlet, "Categorical")
            prior = prior.spread_evenly(self.probabilities.dtype, shape)
        self._configure(prior, missing, columns)

    @classmethod
    def template(
        cls, data: Any, size: int, n_categories: Any = None, categories: Any = None, **options: Any
    ) -> Self:
        columns = coding.columns_of(data, None, "x")
        if n_categories is not None:
            categories = [range(as_count(n_categories, "n_categories"))] * len(columns)
        elif categories is None:
            categories = [coding.found_in(*entry) for entry in columns]
        lists, dtype = (
            coding.as_lists(categories, len(columns)),
            float_type(*(c for c, _ in columns)),
        )
        return cls(_even(lists, size, dtype), lists, columns=column_names(data), **options)

    @property
    def looks_at_values(self) -> bool:
        return True

    def covering(self, other: Self) -> Self:
        if other.categories == self.categories:
            return self
        pairs = enumerate(zip(self.categories or (), other.categories or (), strict=True))
        lists = [coding.found_in(np.array(a + b, object), self.label(n)) for n, (a, b) in pairs]
        even = _even(lists, self.n_components, self.probabilities.dtype)
        prior = self.prior and Dirichlet(self.prior.concentration[..., :1])
        return type(self)(even, lists, prior=prior, missing=self.missing, columns=self.columns)

    @property
    def sizes(self) -> list[int]:
        if self.categories is None:
            return [self.probabilities.shape[-1]] * self.dim
        return list(map(len, self.categories))

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"probabilities": sum(self.sizes) - self.dim}

    def table(self, total: float = 1.0) -> Totals:
        return self.probabilities.mT

    def with_table(self, table: Totals) -> Self:
        return replace(self, probabilities=table.mT)

    def pseudo_counts(self) -> Totals:
        real = _real(self.sizes, self.probabilities.shape[-1])
        return jnp.where(real.T[None], super().pseudo_counts(), 0)

    def read(self, data: Any, name: str) -> Any:
        is_numeric = isinstance(data, jax.Array | np.ndarray) and data.dtype.kind not in "OSUT"
        if self.categories is None or is_numeric:
            return super().read(data, name)
        return coding.encode(data, self.columns, self.categories, name)

    def _codes(self, like: Array) -> Float[Array, "dim categories"]:
        """The number that stands for each category, and NaN for padding."""
        codes = np.full(self.probabilities.shape[-2:], np.nan)
        for column, size in enumerate(self.sizes):
            labels = range(size) if self.categories is None else self.categories[column]
            codes[column, :size] = coding.codes_for(labels)
        return jnp.asarray(codes, like.dtype)

    def supports(self, values: Array) -> Array:
        codes = jnp.expand_dims(self._codes(values).T, range(2, values.ndim + 1))
        return jnp.any(values.T[None] == codes, axis=0).T

    def explain(self, path: tuple[Any, ...], column: int) -> tuple[Any, str]:
        labels = self.categories[column] if self.categories else range(self.sizes[column])
        return self.label(column), f"The categories there are {list(labels[:20])}"

    def terms(self, cells: Array) -> tuple[Terms, float]:
        return [(cells[None] == self._codes(cells).T[..., None]).astype(cells.dtype)], 0.0

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        ends = jnp.cumsum(self.probabilities, axis=-1)[labels]
        draws = ends[..., -1:] * jax.random.uniform(key, (*ends.shape[:2], 1), ends.dtype)
        places = jnp.sum(ends <= draws, axis=-1, dtype=jnp.int32)
        return jnp.take_along_axis(self._codes(ends), places.T, axis=1).T


def _real(sizes: list[int], width: int) -> np.ndarray:
    return np.arange(width)[None] < np.array(sizes)[:, None]


def _even(lists: Any, size: int, dtype: Any) -> np.ndarray:
    real = _real(list(map(len, lists)), max(map(len, lists)))
    return np.tile(real / real.sum(axis=1, keepdims=True), (size, 1, 1)).astype(dtype)
