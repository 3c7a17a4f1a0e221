"""Variational Bayes for Gaussian mixtures (Attias, 2000; Bishop, 2006, chapter 10).

Its E-step is that of a plain mixture with other weights, and its M-step that of plain Gaussians on
more evidence. The objective is the evidence lower bound, less the constants of the prior.
"""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln, logsumexp
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.data.arrays import Numbers, broadcast_parameter
from blockem_jax.data.preparation.schema import Faults, Form, Leeway, Schema
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import DataLike
from blockem_jax.families import constraints
from blockem_jax.families.base import Evidence
from blockem_jax.families.gaussian.base import AbstractGaussian
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.kernel import PerComponent
from blockem_jax.families.priors import NormalInverseWishart, require_prior
from blockem_jax.models.base import Engine, Expectation, LatentModel, Scalar
from blockem_jax.models.mixture.model import Mixture, unchecked_mixture
from blockem_jax.models.mixture.passes import MixtureStatistics
from blockem_jax.models.mixture.schema import MixtureSchema
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import HALF_LOG_TAU, epsilon, grown, weighted
from blockem_jax.programs.calls import program


@saveable
class VariationalMixture(LatentModel):
    """A posterior over Gaussian mixtures, whose fit leaves components that it has no use for empty.

        start = bem.init(bem.Gaussian, x, 10)
        prior = bem.NormalInverseWishart(x.mean(0), 1.0, x.shape[1], np.cov(x.T))
        bem.fit(bem.VariationalMixture(start.weights * len(x), start.components, prior), x)

    - `counts`: how many rows each component has, which sets how sure the posterior is of it.
    - `components`: full, diagonal or spherical Gaussians, which may be tied. They hold the expected
      means, and the inverses of the expected precisions.
    - `prior`: a `NormalInverseWishart` for every component, with `df` above columns - 1.
    - `concentration`: that of the weights' prior. By default it is 1 / K.
    - `process`: whether that prior is a Dirichlet process, and not a Dirichlet distribution.
    - `ridge` is added to the variances of each component's rows, as scikit-learn's `reg_covar` is.
    """

    counts: PerComponent
    components: Any
    prior: NormalInverseWishart = eqx.field(repr=False)
    concentration: Scalar
    ridge: Scalar | None
    process: bool = eqx.field(static=True)

    def __init__(
        self,
        counts: Numbers,
        components: AbstractGaussian,
        prior: NormalInverseWishart,
        concentration: Numbers | None = None,
        *,
        process: bool = True,
        ridge: Numbers | None = None,
    ) -> None:
        if not isinstance(components, AbstractGaussian) or components.traits.is_coupled:
            raise TypeError(f"components must be plain Gaussians, not {type(components).__name__}.")
        if components.prior is not None or components.frozen or components.ridge is not None:
            raise ValueError("The components can have no prior, ridge or frozen part of their own.")
        (size, dim), dtype = components.mean.shape, components.mean.dtype
        self.counts = broadcast_parameter(counts, "counts", (size,), dtype)
        self.components, self.process = components, bool(process)
        self.prior = require_prior(prior, NormalInverseWishart, "VariationalMixture").spread(
            dtype, mean=(dim,), strength=(), df=(), scale=(dim, dim)
        )
        concentration = 1 / size if concentration is None else concentration
        self.concentration = broadcast_parameter(concentration, "concentration", (), dtype)
        self.ridge = None if ridge is None else broadcast_parameter(ridge, "ridge", (), dtype)

    @property
    def mixture(self) -> Mixture:
        """The plain mixture with the expected weights, to print, plot or sample from."""
        return _expected(self)

    def posterior(self, x: DataLike) -> Float[Array, "rows components"]:
        """The responsibility of each component for each row of `x`."""
        return _scorer(self)[0].posterior(x)

    def predict(self, x: DataLike) -> Int[Array, " rows"]:
        """The most responsible component for each row of `x`."""
        return _scorer(self)[0].predict(x)

    def _sticks(self, counts: PerComponent) -> Array:
        """The Dirichlet parameters of the weights: one row for all, or a pair for each stick."""
        if not self.process:
            return (self.concentration + counts)[None]
        later = jnp.append(jnp.cumsum(counts[::-1])[::-1][1:], 0 * self.concentration)
        return jnp.column_stack([1 + counts, self.concentration + later])

    def _by_component(self, logs: Array) -> PerComponent:
        """Log weights, from the logarithms of those shares."""
        if not self.process:
            return logs[0]
        return logs[:, 0] + jnp.append(0 * self.concentration, jnp.cumsum(logs[:-1, 1]))

    def _halves(self) -> Float[Array, "components dim"]:
        """The arguments of the Wishart's gamma functions."""
        places = jnp.arange(self.components.dim, dtype=self.counts.dtype)
        return (self._df(self.counts)[:, None] - places[None]) / 2

    def _df(self, counts: PerComponent) -> PerComponent:
        return self.prior.df + (0 * counts + jnp.mean(counts) if self.components.tied else counts)

    def _log_weights(self) -> PerComponent:
        """What each component's score has beyond the density of its Gaussian."""
        dim, df = self.components.dim, self._df(self.counts)
        spread = jnp.sum(digamma(self._halves()), axis=1) - dim * jnp.log(df / 2)
        doubt = dim / (self.prior.strength + self.counts)
        return self._by_component(_expected_logs(self._sticks(self.counts))) + (spread - doubt) / 2

    def _closeness(self) -> Scalar:
        """The part of minus the divergence from the prior that depends only on the counts."""
        prior, dim, df = self.prior, self.components.dim, self._df(self.counts)
        strength, halves = prior.strength + self.counts, self._halves()
        normal = dim / 2 * (1 - prior.strength / strength - jnp.log(strength))
        wishart = jnp.sum(gammaln(halves) - (df - prior.df)[:, None] / 2 * digamma(halves), axis=1)
        wishart += dim / 2 * (df - prior.df * jnp.log(df / 2)) + prior.df * dim * HALF_LOG_TAU
        sticks = self._sticks(self.counts)
        weights = jnp.sum(gammaln(sticks)) - jnp.sum(gammaln(jnp.sum(sticks, axis=1)))
        weights -= jnp.sum((sticks - self._sticks(0 * self.counts)) * _expected_logs(sticks))
        return jnp.sum(normal + wishart) + weights

    @property
    def _rounding_size(self) -> Scalar:
        """That of the terms which cancel there."""
        total = jnp.sum(self._df(self.counts))
        return (self.components.dim + 2) * total * jnp.log(3 + total)

    def _evidence(self, seen: Moments | None = None, rows: Rows | None = None) -> Evidence:
        """For the Gaussians: the prior as more rows, and any that were `seen`."""
        prior, ones = self.prior, jnp.ones_like(self.counts)
        scale = prior.scale if self.components.is_full else linalg.diagonal(prior.scale)
        moments = Moments(
            prior.strength * ones,
            *(jnp.broadcast_to(a, (len(ones), *a.shape)) for a in (prior.mean, scale)),
        )
        unused: Any = None
        if seen is None or rows is None:
            return Evidence(prior.df * ones, moments, None, unused, 0 * prior.df)
        if self.ridge is not None:
            seen = seen.widened(self.ridge * seen.count[:, None] * jnp.ones_like(seen.mean))
        return Evidence(
            prior.df + seen.count, seen.merge(moments), rows.survey[0], unused, 0 * prior.df
        )

    def log_prior(self) -> Scalar:
        return self._closeness() + jnp.sum(self.components.q(self.components, self._evidence()))

    def e_step(self, values: PyTree, weights: Array) -> tuple[MixtureStatistics, Array]:
        scorer, shift = _scorer(self)
        statistics, scores = scorer.e_step(values, weights)
        return statistics, scores + shift

    def m_step(self, statistics: MixtureStatistics, rows: Rows) -> Self:
        components = self.components.m_step(self._evidence(statistics.groups[0], rows))
        return replace(self, counts=statistics.counts, components=components)

    def _q_of_counts(self, statistics: MixtureStatistics) -> Scalar:
        return jnp.sum(weighted(statistics.counts, self._log_weights())) + self._closeness()

    def q(self, candidate: Self, statistics: MixtureStatistics, rows: Rows) -> Scalar:
        own = self.components.q(candidate.components, self._evidence(statistics.groups[0], rows))
        return jnp.sum(own) + candidate._q_of_counts(statistics)

    def faults(self) -> Faults:
        prior, least = self.prior, self.components.dim - 1
        return constraints.faults(self.components) | {
            "The count of component {index} is negative. Make it 0 or more.": self.counts < 0,
            f"The prior's df must be above {least}, the columns less 1.": prior.df <= least,
            "The prior's strength must be positive.": prior.strength <= 0,
            "The prior's scale must have no negative variance.": linalg.diagonal(prior.scale) < 0,
            "concentration must be positive.": self.concentration <= 0,
        }

    @property
    def extrapolates(self) -> bool:
        return True

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        own, step = (
            replace(_by_counts(m), weights=m.counts / rows.total_weight) for m in (self, change)
        )
        return own.whiten(step, rows)

    def moved(self, change: Self, rows: Rows) -> Self:
        is_used = self.counts >= rows.lightest / 2
        counts = jnp.where(is_used, grown(self.counts, change.counts), self.counts)
        components = self.components.moved(change.components, rows.survey[0])
        return replace(
            self,
            counts=counts * (jnp.sum(self.counts) / jnp.sum(counts)),
            components=constraints.constrained(self.components, components, is_used),
        )

    @property
    def schema(self) -> Schema:
        return _Schema(_by_counts(self), self)

    @property
    def engine(self) -> Engine[Any]:
        return _Engine(self)


def _expected_logs(sticks: Array) -> Array:
    return digamma(sticks) - digamma(jnp.sum(sticks, axis=1, keepdims=True))


def _by_counts(model: VariationalMixture) -> Mixture:
    return unchecked_mixture(model.counts, model.components)


@program
def _scorer(model: VariationalMixture) -> tuple[Mixture, Scalar]:
    """The mixture that has the same responsibilities, and what to add to its scores."""
    logs = model._log_weights()
    return Mixture(jax.nn.softmax(logs), model.components), logsumexp(logs)


@program
def _expected(model: VariationalMixture) -> Mixture:
    sticks = model._sticks(model.counts)
    logs = model._by_component(jnp.log(sticks / jnp.sum(sticks, axis=1, keepdims=True)))
    return Mixture(jax.nn.softmax(logs), model.components)


@dataclasses.dataclass(frozen=True)
class _Schema(MixtureSchema):
    owner: VariationalMixture

    def with_holes(self) -> VariationalMixture:
        return replace(self.owner, components=super().with_holes().components)

    def form(self, n_rows: int, leeway: Leeway, n_fits: int) -> Form:
        """Spare components would change the prior."""
        return Form.of(self.model, leeway)


class _Engine(Engine[VariationalMixture]):
    @property
    def ascends(self) -> bool:
        return self.model.ridge is None

    def project(self, rows: Rows) -> VariationalMixture:
        """The prior keeps even a constant column's variance off its floor."""
        return replace(self.model, components=constraints.constrained(*[self.model.components] * 2))

    def expect(self, rows: Rows) -> Expectation:
        scorer, shift = _scorer(self.model)
        statistics, total, rounding = scorer.engine.expect(rows)
        rounding += epsilon(total) * self.model._rounding_size / rows.total_weight
        return Expectation(
            statistics, total + shift * rows.total_weight, jax.lax.stop_gradient(rounding)
        )

    def row_log_probs(self, rows: Rows) -> Float[Array, " rows"]:
        scorer, shift = _scorer(self.model)
        return scorer.engine.row_log_probs(rows) + shift

    def q_gain(
        self, candidate: VariationalMixture, statistics: MixtureStatistics, rows: Rows
    ) -> tuple[Scalar, Scalar]:
        model = self.model
        evidence = model._evidence(statistics.groups[0], rows)
        gain, size = model.components.q_gain(candidate.components, evidence)
        rise = candidate._q_of_counts(statistics) - model._q_of_counts(statistics)
        return jnp.sum(gain) + rise, jnp.sum(size) + model._rounding_size
