"""Counts over the columns, such as the words of a document."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.options import as_count
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data
from blockem_jax.families.base import Columns, Points, Traits, ones_for
from blockem_jax.families.builtin import can_be_squared, is_count, read_alike
from blockem_jax.families.discrete.base import OnSimplex, counting_magnitude
from blockem_jax.families.exponential import Terms, Totals
from blockem_jax.families.kernel import ByColumn
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.families.survey import Trials
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.special import log_factorial


@saveable
class Multinomial(OnSimplex):
    """Rows of counts, with `probabilities` of shape (components, columns).

    Each row's total is taken as given, and `trials` is that total for `sample`. `prior` is a
    `Dirichlet`. With `missing`, a row may be NaN as a whole. `columns` is as in `Family`.
    """

    trials: int | None = eqx.field(static=True)
    main: ClassVar[str] = "probabilities"
    support: ClassVar[str] = "whole numbers from 0 up, or with missing=True a whole row of NaN"
    can_cancel: ClassVar[bool] = True

    def __init__(
        self,
        probabilities: Numbers,
        trials: int | None = None,
        *,
        prior: Dirichlet | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        (self.probabilities,) = read_alike(probabilities=probabilities)
        self.trials = None if trials is None else as_count(trials, "trials")
        if prior is not None:
            prior = require_prior(prior, Dirichlet, "Multinomial")
            prior = prior.spread_evenly(self.probabilities.dtype, self.probabilities.shape)
        self._configure(prior, missing, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones / ones.shape[1], columns=columns, **options)

    @property
    def dim(self) -> int:
        return 1  # all the columns together are one observation

    @property
    def n_columns(self) -> int:
        return self.probabilities.shape[-1]

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"probabilities": self.n_columns - 1}

    @property
    def traits(self) -> Traits:
        return super().traits._replace(shares_units=True)

    def table(self, total: float = 1.0) -> Totals:
        return self.probabilities[..., None]

    def with_table(self, table: Totals) -> Self:
        return replace(self, probabilities=table[..., 0])

    def supports(self, values: Array) -> Array:
        return is_count(values) & can_be_squared(values)

    def accepts(self, values: Array) -> Array:
        return self.supports(values) | (jnp.isnan(values).all(-1, keepdims=True) & self.missing)

    def _by_cell(
        self, values: PyTree, function: Callable[[PyTree], PyTree]
    ) -> tuple[Any, Array, Array]:
        result, real, outside = super()._by_cell(values, function)
        return result, real.all(-1, keepdims=True), outside.any(-1, keepdims=True)

    def terms(self, cells: Array) -> tuple[Terms, Array]:
        base = log_factorial(jnp.sum(cells, axis=0)) - jnp.sum(log_factorial(cells), axis=0)
        return [cells], base[None]

    def survey(self, rows: Data | None) -> Trials | None:
        return None if rows is None else Trials.of(rows, lambda x: jnp.sum(x, 1, keepdims=True))

    def magnitude(self, survey: Trials | None) -> ByColumn | None:
        # As for columns of their own, the limit is on each column's share of the rounding.
        return survey and counting_magnitude(
            survey.most / self.n_columns**0.5, self.probabilities, self.n_columns
        )

    def trials_in(self, survey: Trials) -> Float[Array, " dim"]:
        return survey.mean

    def points(self, values: Array) -> Points:
        total = jnp.sum(values, axis=1, keepdims=True)
        return jnp.where(total > 0, safe_divide(values, total), jnp.nan)

    def information(self, values: Array) -> Float[Array, " rows"]:
        return jnp.maximum(jnp.nansum(values, axis=1), 1)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        if self.trials is None:
            raise TypeError("Sampling needs each row's total. Give Multinomial trials=.")
        probabilities = self.probabilities[labels]
        return jax.random.multinomial(key, self.trials, probabilities, dtype=probabilities.dtype)
