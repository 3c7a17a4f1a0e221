"""What families share whose statistics are counts of outcomes."""

import abc
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from blockem_jax.families.base import Evidence, Gain, Traits
from blockem_jax.families.exponential import ExponentialFamily, Totals
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.families.protocols import Floored
from blockem_jax.numerics.control import pad_axes, replace
from blockem_jax.numerics.elementary import epsilon, moved_on_simplex, safe_log, weighted
from blockem_jax.numerics.special import best_rate, poisson_log_prob, rate_gain

# Keeps the past steps of a vanishing probability from dwarfing all others in `whiten`.
_NEGLIGIBLE = 1e-6
# Allows probabilities typed to four digits.
_SUM_TOLERANCE = 1e-3


class Outcomes(ExponentialFamily, Floored):
    """The terms are counts of each outcome in each column."""

    @abc.abstractmethod
    def table(self, total: float = 1.0) -> Totals:
        """The probability of each outcome. For a change of the parameters, `total` is 0."""

    @abc.abstractmethod
    def with_table(self, table: Totals) -> Self: ...

    @abc.abstractmethod
    def pseudo_counts(self) -> Totals:
        """What the prior adds."""

    def trials_in(self, survey: PyTree) -> Float[Array, " dim"] | float:
        """The mean number of outcomes in a cell."""
        return 1.0

    @property
    def traits(self) -> Traits:
        return super().traits._replace(least_rows=1)

    def natural(self) -> Totals:
        return safe_log(self.table())

    def cell_log_probs(self, cells: PyTree) -> Float[Array, " dim"]:
        terms, _ = self.terms(jax.tree.map(lambda leaf: leaf[:, None], cells))
        counts = jnp.concatenate(terms).reshape(-1, self.dim)
        if not self.can_cancel:
            return jnp.sum(weighted(counts, self.natural()), axis=0)
        # Independent Poisson counts, given their total.
        trials = jnp.sum(counts, axis=0)
        apart = poisson_log_prob(counts, trials[None] * self.table())
        return jnp.sum(apart, axis=0) - poisson_log_prob(trials, trials)

    def exposure(self, totals: Float[Array, "terms dim"]) -> Float[Array, "1 dim"]:
        return jnp.sum(totals, axis=0, keepdims=True)

    def _posterior(self, evidence: Evidence) -> tuple[Totals, Totals]:
        counts = evidence.statistics + (0 if self.prior is None else self.pseudo_counts())
        return counts, jnp.sum(counts, axis=1, keepdims=True)

    def m_step(self, evidence: Evidence) -> Self:
        return self.with_table(best_rate(*self._posterior(evidence), self.table()))

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        gain, size = rate_gain(self.table(), candidate.table(), *self._posterior(evidence))
        return jnp.sum(gain, axis=(1, 2)), jnp.sum(size, axis=(1, 2))

    def log_prior(self) -> PerComponent:
        return jnp.sum(weighted(self.pseudo_counts(), self.natural()), axis=(1, 2))

    def project(self, survey: PyTree) -> Self:
        total = jnp.sum(self.table(), axis=1, keepdims=True)
        exact = jnp.abs(total - 1) <= 4 * epsilon(total)
        return self.with_table(self.table() / jnp.where(exact, 1, total))

    def for_unseen_rows(self, fallback: Self, share: PerComponent) -> Self:
        table = self.table()
        return self.with_table(table + pad_axes(share, table) * (fallback.table() - table))

    def whiten(self, change: Self, survey: PyTree) -> Totals:
        trials = jnp.broadcast_to(self.trials_in(survey), (1, 1, self.dim))
        table = self.table()
        return change.table(0.0) * jnp.sqrt(
            trials.astype(table.dtype) / jnp.maximum(table, _NEGLIGIBLE)
        )

    def moved(self, change: Self, survey: PyTree) -> Self:
        return self.with_table(moved_on_simplex(self.table(), change.table(0.0), axis=1))


class OnSimplex(Outcomes):
    probabilities: Array

    def faults(self) -> dict[str, Array]:
        total = jnp.sum(self.probabilities, axis=-1)
        return {
            "A probability of component {index} is negative. Make them 0 or more.": (
                self.probabilities < 0
            ),
            "The probabilities of component {index} do not add up to 1 on their last axis. Divide "
            "them by their sum.": jnp.abs(total - 1) > _SUM_TOLERANCE,
        }

    def pseudo_counts(self) -> Totals:
        return replace(self, probabilities=self.prior.concentration - 1).table()


def counting_magnitude(most_trials: Array | float, like: Array, dim: int) -> ByColumn:
    trials = jnp.asarray(most_trials, like.dtype)
    return jnp.broadcast_to(trials * jnp.log1p(trials), (len(like), dim))
