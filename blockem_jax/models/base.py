"""What a solver needs from a latent-variable model."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from blockem_jax.data.rows import Data, Rows
from blockem_jax.data.tables import read_arrays
from blockem_jax.data.tiles import fold, map_rows
from blockem_jax.families.base import Faults
from blockem_jax.models.scoring import score_rows
from blockem_jax.numerics.elementary import epsilon, weighted

Scalar = Float[Array, ""]


class Expectation(NamedTuple):
    """The outcome of a pass over the rows."""

    statistics: PyTree
    log_likelihood: Scalar  # weighted sum over the rows
    rounding: Scalar  # of one row's log-likelihood, beyond that of its own magnitude

    def objective(self, model: "LatentModel", rows: Rows) -> Scalar:
        total = self.log_likelihood + model.log_prior() if model.has_prior else self.log_likelihood
        return total / rows.total_weight


class Health(NamedTuple):
    collapsed: Bool[Array, " components"]  # held up by a floor
    spiked: Bool[Array, ""]  # some floored component rests on a handful of distinct rows


class LatentModel(eqx.Module):
    """A model that `EM` and `WindowEM` can fit. A subclass needs `e_step`, `m_step` and `q`.

    Array fields are its parameters; mark any other field `eqx.field(static=True)`.
    """

    # Whether integer data stays integer, rather than taking the fit's floating-point type.
    keeps_integers: ClassVar[bool] = True

    def __getattribute__(self, name: str) -> Any:
        # Equinox's own bound methods hash their arrays, which `jax.jit(model.predict)` cannot do.
        return object.__getattribute__(self, name)

    @abc.abstractmethod
    def e_step(
        self, values: PyTree, weights: Float[Array, " tile"]
    ) -> tuple[PyTree, Float[Array, " tile"]]:
        """One tile's weighted expected statistics, and the log-likelihood of each row."""

    @abc.abstractmethod
    def m_step(self, statistics: PyTree, rows: Rows) -> Self:
        """A model whose Q is no lower, given the statistics of `rows` under this one."""

    @abc.abstractmethod
    def q(self, candidate: Self, statistics: PyTree, rows: Rows) -> Scalar:
        """The candidate's expected complete-data log-likelihood, up to a constant."""

    @property
    def has_prior(self) -> bool:
        return type(self).log_prior is not LatentModel.log_prior

    def log_prior(self) -> Scalar | float:
        """Added to the log-likelihood in the objective. `q` and `m_step` must include it."""
        return 0.0

    def smooth_step(self, statistics: PyTree, rows: Rows) -> Self:
        """A differentiable step with the M-step's fixed points, for gradients through a fit."""
        return self.m_step(statistics, rows)

    def q_gain(self, candidate: Self, statistics: PyTree, rows: Rows) -> tuple[Scalar, Scalar]:
        """Q(candidate) - Q(self), and the size of the terms that cancel in working it out."""
        own = self.q(self, statistics, rows)
        return self.q(candidate, statistics, rows) - own, jnp.abs(own) + rows.total_weight

    def expect(self, rows: Rows) -> Expectation:
        """The E-step over all of `rows`."""

        def tile_total(values: PyTree, weights: Float[Array, " tile"]) -> tuple[PyTree, Scalar]:
            statistics, log_likelihood = self.e_step(values, weights)
            chex.assert_equal_shape(
                [log_likelihood, weights],
                custom_message="e_step must give one log-likelihood for each row",
            )
            return statistics, jnp.sum(weighted(weights, log_likelihood))

        statistics, total = fold(tile_total, rows, self.tile_width)
        return Expectation(statistics, total, jnp.full_like(total, epsilon(total)))

    @property
    def tile_width(self) -> int:
        """About how many numbers `e_step` holds for each row, which sets the size of a tile."""
        return 64

    def log_prob(self, x: Any) -> Float[Array, " rows"]:
        """The log-likelihood of each row."""
        return score_rows(type(self).row_log_probs, self, x)

    def row_log_probs(self, rows: Rows) -> Float[Array, " rows"]:
        def tile_scores(values: PyTree) -> Float[Array, " tile"]:
            return self.e_step(values, jnp.ones(len(jax.tree.leaves(values)[0]), rows.dtype))[1]

        return map_rows(tile_scores, rows, self.tile_width)

    def window_step(self, statistics: PyTree, rows: Rows, share: Scalar, fallback: Self) -> Self:
        """The M-step on statistics that were scaled up from a `share` of the data.

        Whatever so few rows cannot determine should come from `fallback`, so that a part of the
        model which one window misses can come back in the next.
        """
        return self.m_step(statistics, rows)

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        """A small `change` of the parameters, in units that make all of them comparable.

        Half its squared norm should be about the KL divergence that it causes for one row.
        """
        return change

    def moved(self, change: Self, rows: Rows) -> Self:
        """This model plus `change`, bent if need be so as to stay in the parameter space."""
        return jax.tree.map(lambda a, b: a + b if eqx.is_inexact_array(a) else a, self, change)

    @property
    def extrapolates(self) -> bool:
        """Whether `whiten` and `moved` can be trusted, so that the default solver may use them."""
        return False

    @property
    def ascends(self) -> bool:
        """Whether the M-step never lowers the objective. If not, only leaps are gated on that."""
        return True

    @property
    def has_statistics(self) -> bool:
        """Whether the M-step needs only the statistics, and never reads the rows again."""
        return True

    def survey(self, rows: Data | None) -> PyTree:
        """Anything to measure once for a fit; it comes back as `rows.survey`."""
        return None

    def project(self, rows: Rows) -> Self:
        """The model from which a fit sets out: this one, brought within its constraints."""
        return self

    def health(self, statistics: PyTree, rows: Rows) -> Health:
        return Health(jnp.zeros(0, bool), jnp.array(False))

    def read(self, data: Any, name: str) -> PyTree:
        """The user's data as arrays with one leading row axis."""
        return read_arrays(data, name)

    def check_shapes(self, values: PyTree) -> None:
        """Raise if the shapes of the model, or of `values` unless that is None, are wrong."""

    def faults(self) -> Faults:
        """What is wrong with the parameters, beyond not being finite."""
        return {}

    def supports(self, values: PyTree) -> PyTree:
        """For each cell, whether the model can score it."""
        return jax.tree.map(jnp.isfinite, values)

    def explain(self, path: tuple[Any, ...], column: int) -> tuple[Any, str]:
        """The name of a refused cell's column, and what belongs there."""
        return column, f"{type(self).__name__} cannot score that"

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        """Raise if `dtype` is too coarse for the structure that this model has found."""

    @property
    def n_labels(self) -> int:
        """How many values a row's known label can take."""
        return 0

    @property
    def least_data(self) -> int:
        """The fewest rows to which the model can be fitted."""
        return 1


def count_parameters(model: LatentModel) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model))
