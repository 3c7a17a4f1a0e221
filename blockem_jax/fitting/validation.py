"""Early stopping on held-out data."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import choose, replace
from blockem_jax.solvers.base import Flag, State


class HeldOut(NamedTuple):
    rows: Rows
    patience: ArrayLike

    def score(self, model: LatentModel) -> Scalar:
        """The log-likelihood per unit of weight. Nothing uses the statistics, so none are made."""
        return model.expect(self.rows).log_likelihood / self.rows.summary.total_weight


class Watch(NamedTuple):
    """The state that has scored best on the held-out rows so far."""

    best: State
    best_score: Scalar
    latest_score: Scalar
    rounds_since: Int[Array, ""]

    @classmethod
    def of(cls, state: State, held_out: HeldOut) -> "Watch":
        score = held_out.score(state.model)
        return cls(replace(state, memory=None), score, score, jnp.int32(0))

    def after(self, state: State, held_out: HeldOut) -> tuple["Watch", Flag]:
        """The watch after an accepted round, and whether patience has run out."""
        now = Watch.of(state, held_out)
        stale = self._replace(latest_score=now.latest_score, rounds_since=self.rounds_since + 1)
        watch = choose(now.best_score > self.best_score, now, stale)
        # A score that is -inf throughout says nothing about when to stop.
        return watch, (watch.rounds_since >= held_out.patience) & jnp.isfinite(watch.best_score)
