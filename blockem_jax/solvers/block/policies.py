"""Controllers that choose each round's budget, and learn from the gain it bought.

A controller is its own state. The one in `result.details` has learnt from that fit, and can be
passed as `policy` to warm-start the next.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from blockem_jax.data.options import as_real
from blockem_jax.data.registry import saveable
from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.base import Scalar
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import product

PerBudget = Float[Array, " budgets"]
Arm = Int[Array, ""]

BUDGETS = (0.125, 0.25, 0.5)
_LARGEST_REWARD = 3.0


class Context(NamedTuple):
    """What is known before a round, over its eligible blocks."""

    n_eligible: Scalar
    mean_gain: Scalar
    mean_cost: Scalar
    score_spread: Scalar  # standard deviation over mean

    @classmethod
    def of(cls, gains: PerComponent, costs: PerComponent, eligible: Mask) -> "Context":
        count = jnp.sum(eligible).astype(gains.dtype)

        def mean(values: PerComponent) -> Scalar:
            return safe_divide(jnp.sum(jnp.where(eligible, values, 0)), count)

        relative = safe_divide(gains / costs, mean(gains / costs))
        return cls(count, mean(gains), mean(costs), jnp.sqrt(mean((relative - 1) ** 2)))

    def reward(self, gain: Scalar, columns: Scalar) -> Scalar:
        """The realised gain for each column of work, as a log ratio to what a full round promised.

        Raw gains fall by orders of magnitude during a fit, which would swamp the budget's effect.
        """
        ratio = safe_divide(safe_divide(jnp.maximum(gain, 0), columns), self.mean_gain)
        return jnp.minimum(jnp.log1p(jnp.nan_to_num(ratio)), _LARGEST_REWARD)


class Controller(eqx.Module):
    budgets: eqx.AbstractVar[PerBudget]

    @abc.abstractmethod
    def choose(self, context: Context) -> Arm:
        """The index of the budget to use."""

    @abc.abstractmethod
    def learn(self, context: Context, arm: Arm, reward: Scalar) -> Self:
        """The controller after a round that it chose."""


def _as_budgets(budgets: Sequence[float]) -> PerBudget:
    if len(budgets) == 0:
        raise ValueError("budgets is empty. Give the fractions to choose among.")
    return jnp.array([as_real(b, "Each budget", high=1, open_low=True) for b in budgets])


@saveable
class Bandit(Controller):
    """A `policy` that picks among `budgets` by upper confidence bound.

    `exploration` is the width of that bound. Each round multiplies past rewards by `discount`.
    """

    budgets: PerBudget
    pulls: PerBudget
    rewards: PerBudget
    exploration: Scalar
    discount: Scalar

    def __init__(
        self,
        budgets: Sequence[float] = BUDGETS,
        *,
        exploration: float = 0.2,
        discount: float = 0.98,
    ) -> None:
        self.budgets = _as_budgets(budgets)
        self.pulls = self.rewards = jnp.zeros_like(self.budgets)
        self.exploration = jnp.asarray(as_real(exploration, "exploration"))
        self.discount = jnp.asarray(as_real(discount, "discount", high=1, open_low=True))

    def choose(self, context: Context) -> Arm:
        doubt = jnp.sqrt(safe_divide(jnp.log1p(jnp.sum(self.pulls)), self.pulls))
        bound = safe_divide(self.rewards, self.pulls) + self.exploration * doubt
        return jnp.argmax(jnp.where(self.pulls > 0, bound, jnp.inf))

    def learn(self, context: Context, arm: Arm, reward: Scalar) -> Self:
        pulls = (self.discount * self.pulls).at[arm].add(1)
        return replace(
            self, pulls=pulls, rewards=(self.discount * self.rewards).at[arm].add(reward)
        )


@saveable
class DesignModel(Controller):
    """Predicts the reward from the budget and the round's context, by ridge regression.

    Of the `budgets` it picks that whose prediction, plus `exploration` standard errors, is highest.
    """

    budgets: PerBudget
    covariance: Float[Array, "features features"]  # of the coefficients
    coefficients: Float[Array, " features"]
    exploration: Scalar

    def __init__(self, budgets: Sequence[float] = BUDGETS, *, exploration: float = 0.3) -> None:
        self.budgets = _as_budgets(budgets)
        self.coefficients = jnp.zeros(self._features(Context(*jnp.ones(4))).shape[1])
        # A wide prior, so that every budget is tried before one is trusted.
        self.covariance = 100 * jnp.eye(len(self.coefficients))
        self.exploration = jnp.asarray(as_real(exploration, "exploration"))

    def _features(self, context: Context) -> Float[Array, "budgets features"]:
        """Each power of the log budget times each context term, all of about unit size."""
        terms = jnp.stack(
            [
                jnp.ones_like(context.mean_gain),
                jnp.log1p(context.n_eligible) / 5,
                jnp.log(context.mean_gain + 1e-12) / 15,
                jnp.log1p(context.mean_cost) / 5,
                jnp.log1p(context.score_spread),
            ]
        )
        size = jnp.log(self.budgets) / 2
        powers = jnp.stack([jnp.ones_like(size), size, size**2], axis=1)
        return (powers[:, :, None] * terms[None, None]).reshape(len(size), -1)

    def choose(self, context: Context) -> Arm:
        features = self._features(context)
        variance = jnp.sum(product("bf,fg->bg", features, self.covariance) * features, axis=1)
        predicted = product("bf,f->b", features, self.coefficients)
        return jnp.argmax(predicted + self.exploration * jnp.sqrt(jnp.maximum(variance, 0)))

    def learn(self, context: Context, arm: Arm, reward: Scalar) -> Self:
        features = self._features(context)[arm]
        pull = product("fg,g->f", self.covariance, features)
        gain = pull / (1 + jnp.sum(features * pull))
        return replace(
            self,
            coefficients=self.coefficients
            + gain * (reward - jnp.sum(features * self.coefficients)),
            covariance=self.covariance - gain[:, None] * pull[None],
        )
