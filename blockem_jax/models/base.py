"""A latent-variable model, and the steps that solvers build from its three methods."""

import abc
import dataclasses
from typing import Generic, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from blockem_jax.data.preparation.schema import Faults, Schema
from blockem_jax.data.rows import Rows
from blockem_jax.data.sequences import has_steps
from blockem_jax.data.sources.base import count_rows
from blockem_jax.data.streams import DataLike
from blockem_jax.data.tiles import fold, map_rows
from blockem_jax.models.scoring import score_rows
from blockem_jax.numerics.control import added
from blockem_jax.numerics.elementary import epsilon, weighted
from blockem_jax.programs.calls import program

Scalar = Float[Array, ""]
M = TypeVar("M", bound="LatentModel")


class LatentModel(eqx.Module):
    """A model that EM can fit. A subclass needs `e_step`, `m_step` and `q`.

    Array fields are its parameters; mark any other field `eqx.field(static=True)`.
    """

    # Equinox's bound methods hash and compare their arrays, which `jax.jit(model.predict)` cannot.
    __getattribute__ = object.__getattribute__

    @abc.abstractmethod
    def e_step(
        self, values: PyTree, weights: Float[Array, " tile"]
    ) -> tuple[PyTree, Float[Array, " tile"]]:
        """For a tile of rows, with their `values` and `weights`: the weighted sums of their
        expected statistics, and the log-likelihood of each row."""

    @abc.abstractmethod
    def m_step(self, statistics: PyTree, rows: Rows) -> Self:
        """A model whose Q is no lower, given the `statistics` of `rows` under this one."""

    @abc.abstractmethod
    def q(self, candidate: Self, statistics: PyTree, rows: Rows) -> Scalar:
        """Q of `candidate` up to a constant, given the `statistics` of `rows` under this model."""

    def log_prob(self, x: DataLike) -> Float[Array, " rows"]:
        """The log-likelihood of each row of the data `x`."""
        return score_rows(row_log_probs, self, x)

    def log_prior(self) -> Scalar | float:
        """Added to the log-likelihood in the objective. `q` and `m_step` must include it."""
        return 0.0

    def faults(self) -> Faults:
        """Maps each error message to where the parameters deserve it. They must also be finite."""
        return {}

    @property
    def tile_width(self) -> int:
        """About how many numbers `e_step` holds for each row, which sets the size of a tile."""
        return 64

    @property
    def extrapolates(self) -> bool:
        """Whether `whiten` and `moved` can be trusted, so that the default solver may use them."""
        return False

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        """A small `change` of the parameters, in units that make all of them comparable.

        Half its squared norm should be about the KL divergence that it causes for one of `rows`.
        """
        return change

    def moved(self, change: Self, rows: Rows) -> Self:
        """This model plus `change`, bent if need be so as to stay a valid model of `rows`."""
        return added(self, change)

    @property
    def schema(self) -> Schema:
        """How this model reads, checks and measures its data."""
        return Schema(self)

    @property
    def engine(self) -> "Engine[Self]":
        """The steps that solvers take with this model."""
        return Engine(self)


class Expectation(NamedTuple):
    """The outcome of a pass over the rows."""

    statistics: PyTree
    log_likelihood: Scalar  # weighted sum over the rows
    rounding: Scalar  # of one row's log-likelihood, beyond that of its own magnitude

    def objective(self, model: LatentModel, rows: Rows) -> Scalar:
        return (self.log_likelihood + model.log_prior()) / rows.total_weight


class Health(NamedTuple):
    collapsed: Bool[Array, " components"]  # held up by a floor
    spiked: Bool[Array, ""]  # some floored component rests on a handful of distinct rows


@dataclasses.dataclass(frozen=True)
class Engine(Generic[M]):
    """Steps over whole data sets. A model that has quicker or finer ones gives a subclass."""

    model: M

    @property
    def ascends(self) -> bool:
        """Whether the M-step never lowers the objective. If not, only leaps are gated on that."""
        return True

    @property
    def has_statistics(self) -> bool:
        """Whether the M-step needs only the statistics, and never reads the rows again."""
        return True

    def _width(self, rows: Rows) -> int:
        return self.model.tile_width

    def project(self, rows: Rows) -> M:
        """The model from which a fit sets out: this one, brought within its constraints."""
        return self.model

    def expect(self, rows: Rows) -> Expectation:
        """The E-step over all of `rows`."""

        def tile_total(values: PyTree, weights: Float[Array, " tile"]) -> tuple[PyTree, Scalar]:
            statistics, log_likelihood = self.model.e_step(values, weights)
            if jnp.shape(log_likelihood) != weights.shape:
                raise ValueError(
                    f"e_step must give one log-likelihood for each row, but gave the shape "
                    f"{jnp.shape(log_likelihood)} for {len(weights)} rows."
                )
            return statistics, jnp.sum(weighted(weights, log_likelihood))

        statistics, total = fold(tile_total, rows, self._width(rows))
        return Expectation(statistics, total, jnp.full_like(total, epsilon(total)))

    def row_log_probs(self, rows: Rows) -> Float[Array, " rows"]:
        def tile_scores(values: PyTree) -> Float[Array, " tile"]:
            return self.model.e_step(values, jnp.ones(count_rows(values), rows.dtype))[1]

        return map_rows(tile_scores, rows, self._width(rows))

    def q_gain(self, candidate: M, statistics: PyTree, rows: Rows) -> tuple[Scalar, Scalar]:
        """Q(candidate) - Q(model), and the size of the terms that cancel in working it out."""
        own = self.model.q(self.model, statistics, rows)
        return self.model.q(candidate, statistics, rows) - own, jnp.abs(own) + rows.total_weight

    def smooth_step(self, statistics: PyTree, rows: Rows) -> M:
        """A differentiable step with the M-step's fixed points, for gradients through a fit."""
        return self.model.m_step(statistics, rows)

    def window_step(self, statistics: PyTree, rows: Rows, share: Scalar, fallback: M) -> M:
        """The M-step on statistics that were scaled up from a `share` of the data.

        Whatever so few rows cannot determine should come from `fallback`, so that a part of the
        model which one window misses can come back in the next.
        """
        return self.model.m_step(statistics, rows)

    def health(self, statistics: PyTree, rows: Rows) -> Health:
        return Health(*jax.device_put((np.zeros(0, bool), np.False_)))


def row_log_probs(model: LatentModel, rows: Rows) -> Float[Array, " rows"]:
    return model.engine.row_log_probs(rows)


def count_parameters(model: LatentModel) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model))


def first_impossible(model: LatentModel, rows: Rows) -> str | None:
    """The first row to which `model` gives no probability, in words, if this process can tell."""
    if rows.source.is_endless or jax.process_count() > 1:
        return None
    if rows.source.is_resident:
        scores = np.asarray(program(row_log_probs)(model, rows.bare()))
        scores = np.where(np.asarray(rows.dense_weights()) > 0, scores, 0)
    else:
        scores = score_rows(row_log_probs, model, rows)
    (impossible,) = np.nonzero(~np.isfinite(scores))
    if not len(impossible) or (has_steps(rows.stand_in) and not rows.source.is_resident):
        return None
    return model.schema.place(rows.source.held.values, int(impossible[0]))
