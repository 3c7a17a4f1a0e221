"""The steps that solvers take with a mixture."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from blockem_jax.data.rows import Rows
from blockem_jax.families import constraints
from blockem_jax.families.stacks import normalise, split
from blockem_jax.models.base import Engine, Expectation, Health, Scalar
from blockem_jax.models.mixture.health import diagnose
from blockem_jax.models.mixture.parameters import M, rebuilt
from blockem_jax.models.mixture.passes import MixtureStatistics, full_pass, map_scores
from blockem_jax.models.mixture.update import Update
from blockem_jax.models.mixture.weights import normalised
from blockem_jax.numerics.elementary import epsilon


class MixtureEngine(Engine[M]):
    @property
    def ascends(self) -> bool:
        return all(group.traits.ascends for group in self.model.groups)

    @property
    def has_statistics(self) -> bool:
        return all(group.traits.has_statistics for group in self.model.groups)

    def project(self, rows: Rows) -> M:
        model, weights = self.model, self.model.weights
        is_off = jnp.abs(jnp.sum(weights) - 1) > 4 * epsilon(weights)
        groups = list(map(constraints.projected, model.groups, rows.survey))
        return rebuilt(model, jnp.where(is_off, normalised(model, weights), weights), groups)

    def expect(self, rows: Rows) -> Expectation:
        return full_pass(self.model, rows)[0]

    def row_log_probs(self, rows: Rows) -> Float[Array, " rows"]:
        return map_scores(self.model, rows, lambda scores: normalise(scores)[1])

    def q_gain(
        self, candidate: M, statistics: MixtureStatistics, rows: Rows
    ) -> tuple[Scalar, Scalar]:
        return Update(self.model, statistics, rows).gains(candidate)[1:]

    def smooth_step(self, statistics: MixtureStatistics, rows: Rows) -> M:
        return Update(self.model, statistics, rows, smooth=True).maximise()

    def window_step(
        self, statistics: MixtureStatistics, rows: Rows, share: Scalar, fallback: M
    ) -> M:
        stepped = self.model.m_step(statistics, rows)
        seen = split(statistics.counts * share / rows.mean_weight, stepped.groups)
        groups, scarce = zip(
            *map(constraints.after_window, stepped.groups, fallback.groups, seen), strict=True
        )
        weights = jnp.where(jnp.concatenate(scarce), fallback.weights, stepped.weights)
        model = rebuilt(self.model, normalised(self.model, weights), groups)
        # Components from two models may not have what those of one share.
        return model.engine.project(rows) if any(g.traits.is_coupled for g in groups) else model

    def health(self, statistics: MixtureStatistics, rows: Rows) -> Health:
        return diagnose(Update(self.model, statistics, rows))
