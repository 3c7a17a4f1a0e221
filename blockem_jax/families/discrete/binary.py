"""Successes and failures."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import AnyArray, Numbers, as_matrix
from blockem_jax.data.options import as_count
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Data
from blockem_jax.data.tables import Headed, as_table, column_names, read_numbers
from blockem_jax.families.base import Columns, Points, Traits, ones_for
from blockem_jax.families.builtin import is_count, read_alike
from blockem_jax.families.discrete.base import Outcomes, counting_magnitude
from blockem_jax.families.exponential import Terms, Totals
from blockem_jax.families.kernel import ByColumn
from blockem_jax.families.priors import Beta, require_prior
from blockem_jax.families.survey import Trials
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.special import log_factorial


class _Binary(Outcomes):
    probability: ByColumn
    main: ClassVar[str] = "probability"

    def _set(
        self, probability: Numbers, prior: Beta | None, missing: bool, columns: Columns
    ) -> None:
        (self.probability,) = read_alike(probability=probability)
        if prior is not None:
            prior = require_prior(prior, Beta, type(self).__name__)
            prior = prior.spread_evenly(self.probability.dtype, self.probability.shape)
        self._configure(prior, missing, columns)

    @property
    def parameter_counts(self) -> dict[str, int]:
        return {"probability": self.dim}

    def table(self, total: float = 1.0) -> Totals:
        return jnp.stack([self.probability, total - self.probability], axis=-2)

    def with_table(self, table: Totals) -> Self:
        success, failure = table[..., 0, :], table[..., 1, :]
        # Rounding up to 1 would rule out failures that the component still explains.
        highest = jnp.where(failure > 0, 1 - epsilon(table) / 2, jnp.ones_like(failure))
        return replace(self, probability=jnp.where(success < highest, success, highest))

    def pseudo_counts(self) -> Totals:
        return jnp.stack([self.prior.a, self.prior.b], axis=-2) - 1

    def faults(self) -> Faults:
        message = "A probability of component {index} lies outside [0, 1]. Bring it within."
        return {message: (self.probability < 0) | (self.probability > 1)}


@saveable
class Bernoulli(_Binary):
    """Independent 0-or-1 columns, with a `probability` of shape (components, columns).

    `prior` is a `Beta`. `missing` and `columns` are as in `Family`.
    """

    support: ClassVar[str] = "0 or 1"

    def __init__(
        self,
        probability: Numbers,
        *,
        prior: Beta | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        self._set(probability, prior, missing, columns)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(by_column=True)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        ones, columns = ones_for(data, size)
        return cls(ones / 2, columns=columns, **options)

    def supports(self, values: Array) -> Array:
        return (values == 0) | (values == 1)

    def terms(self, cells: Array) -> tuple[Terms, float]:
        return [cells, 1 - cells], 0.0

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        return jax.random.bernoulli(key, self.probability[labels]).astype(self.probability.dtype)


@saveable
class Binomial(_Binary):
    """Independent counts of successes, with a `probability` of shape (components, columns).

    The data is a tuple `(successes, trials)`, with trials for each row or each cell. If the family
    has `trials`, one number for all cells, the data is just the successes.

    `prior` is a `Beta`. `missing` and `columns` are as in `Family`.
    """

    trials: int | None = eqx.field(static=True)
    support: ClassVar[str] = "whole numbers from 0 up to the trials"
    can_cancel: ClassVar[bool] = True

    def __init__(
        self,
        probability: Numbers,
        trials: int | None = None,
        *,
        prior: Beta | None = None,
        missing: bool = False,
        columns: Columns = None,
    ) -> None:
        self.trials = None if trials is None else as_count(trials, "trials")
        self._set(probability, prior, missing, columns)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        if options.get("trials") is None and isinstance(data, tuple):
            data = data[0]
        ones, columns = ones_for(data, size)
        return cls(ones / 2, columns=columns, **options)

    def read(self, data: object, name: str) -> PyTree:
        if self.trials is not None:
            return super().read(data, name)
        if not isinstance(data, tuple) or len(data) != 2:
            raise TypeError(
                f"Binomial needs {name} as a tuple (successes, trials), or else trials= of its own."
            )
        read = read_numbers(data[0], self.columns, f"{name}[0]")
        successes, scalar = read.values, as_table(data[1]) is None and np.ndim(data[1]) == 0
        trials = as_matrix([data[1]], "trials") if scalar else _trials_for(read, *data)
        if not scalar and trials.shape not in (successes.shape, (len(successes), 1)):
            raise ValueError(
                f"The trials have shape {trials.shape}, and the successes {successes.shape}. Give "
                "one number of trials for each row, or for each cell."
            )
        return read, trials.__array_namespace__().broadcast_to(trials, successes.shape)

    def _pair(self, values: PyTree) -> tuple[Array, Array]:
        return values if self.trials is None else (values, jnp.full_like(values, self.trials))

    def supports(self, values: PyTree) -> PyTree:
        successes, trials = self._pair(values)
        good = is_count(successes) & ~(successes > trials)
        # Where the successes are missing, the trials may be too.
        return (good, is_count(trials) | jnp.isnan(successes)) if self.trials is None else good

    def accepts(self, values: PyTree) -> PyTree:
        accepted = super().accepts(values)
        return accepted if self.trials else (accepted[0], self.supports(values)[1])

    def terms(self, cells: PyTree) -> tuple[Terms, Array]:
        successes, trials = self._pair(cells)
        terms = [successes, trials - successes]
        return terms, log_factorial(trials) - sum(map(log_factorial, terms))

    def survey(self, rows: Data | None) -> Trials | None:
        if self.trials is not None:
            return Trials(*jnp.full((2, self.dim), self.trials, self.probability.dtype))
        return None if rows is None else Trials.of(rows, lambda values: values[1])

    def magnitude(self, survey: Trials | None) -> ByColumn | None:
        return survey and counting_magnitude(survey.most, self.probability, self.dim)

    def trials_in(self, survey: Trials) -> Float[Array, " dim"]:
        return survey.mean

    def points(self, values: PyTree) -> Points:
        successes, trials = self._pair(values)
        share = jnp.where(trials > 0, safe_divide(successes, trials), jnp.nan)
        return jnp.concatenate([share, 1 - share], axis=1)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> Array:
        if self.trials is None:
            raise TypeError("Sampling needs a number of trials. Give Binomial trials=.")
        probability = self.probability[labels]
        return jax.random.binomial(key, self.trials, probability, dtype=probability.dtype)


def _trials_for(read: Headed, successes: Any, trials: Any) -> AnyArray:
    """Trials for each cell follow the successes, whose columns may have been picked by name."""
    picked, offered = read.header and read.header.names, column_names(successes)
    if picked and set(picked) <= set(column_names(trials) or ()):
        return read_numbers(trials, picked, "trials").values
    table = read_numbers(trials, None, "trials").values
    if picked and offered and table.shape[1] == len(offered):
        return table[:, np.array([offered.index(column) for column in picked])]
    return table
