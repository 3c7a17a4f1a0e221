"""Models and families written as a user would, with public names only."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

import blockem_jax as bem


class CensoredExponential(bem.LatentModel):
    """Lifetimes, some of which are only known to exceed their recorded time. Not a mixture."""

    rate: jax.Array

    def e_step(self, values, weights):
        time, died = values["time"], values["died"]
        lifetime = jnp.where(died, time, time + 1 / self.rate)
        statistics = {"count": jnp.sum(weights), "lifetime": jnp.sum(weights * lifetime)}
        return statistics, jnp.where(died, jnp.log(self.rate), 0) - self.rate * time

    def m_step(self, statistics, rows):
        return type(self)(statistics["count"] / statistics["lifetime"])

    def q(self, candidate, statistics, rows):
        return (
            statistics["count"] * jnp.log(candidate.rate) - candidate.rate * statistics["lifetime"]
        )


def censored_lifetimes(n_rows=5000):
    """The data, and its maximum-likelihood rate in closed form."""
    lifetimes = np.random.default_rng(0).exponential(2.0, n_rows)
    data = {"time": np.minimum(lifetimes, 0.3), "died": lifetimes < 0.3}
    return data, data["died"].sum() / data["time"].sum()


class Cauchy(bem.Family):
    """Unit-scale Cauchy components, which have no finite statistics."""

    location: jax.Array

    def log_prob(self, row):
        return -jnp.sum(jnp.log(jnp.pi * (1 + (row - self.location) ** 2)))

    def m_step(self, evidence):
        def reweighted(values, shares):
            pull = shares[:, :, None] / (1 + (values[None] - self.location[:, None]) ** 2)
            return jnp.sum(pull * values[None], axis=1), jnp.sum(pull, axis=1)

        total, weight = evidence.fold(reweighted)
        return Cauchy(total / weight)


class Coin(bem.Family):
    """Independent binary columns, under which a row can be impossible."""

    p: jax.Array

    def log_prob(self, row):
        return jnp.sum(xlogy(row, self.p) + xlogy(1 - row, 1 - self.p))

    def sufficient(self, row):
        return row

    def m_step(self, evidence):
        return Coin(evidence.statistics / evidence.counts[:, None])


class Saboteur(bem.Family):
    """Unit Gaussians whose M-step goes wrong on cue. Array cues let tests share a program."""

    mean: jax.Array
    updates: jax.Array  # how many M-steps each component has had
    honest_updates: jax.Array
    error: jax.Array  # added to the mean once those are used up; NaN if negative
    q_bias: jax.Array  # added to gains in Q, for each row: always if negative, else when erring
    own_q: jax.Array  # its logarithm is added to Q itself

    @classmethod
    def start(cls, means, honest_updates=1e9, error=0.0, q_bias=0.0, own_q=1.0):
        means = jnp.asarray(means, jnp.float32)
        cues = (0.0, honest_updates, error, q_bias, own_q)
        components = cls(means, *(jnp.full(len(means), cue, jnp.float32) for cue in cues))
        return bem.Mixture(np.full(len(means), 1 / len(means), np.float32), components)

    def log_prob(self, row):
        return -jnp.sum((row - self.mean) ** 2 + np.float32(np.log(2 * np.pi))) / 2

    def sufficient(self, row):
        return row

    def m_step(self, evidence):
        error = jnp.where(self.updates >= self.honest_updates, jnp.sqrt(self.error) ** 2, 0)
        mean = evidence.statistics / evidence.counts[:, None] + error[:, None]
        return Saboteur(
            mean, self.updates + 1, self.honest_updates, self.error, self.q_bias, self.own_q
        )

    def q(self, candidate, evidence):
        misfit = jnp.sum(
            (evidence.statistics / evidence.counts[:, None] - candidate.mean) ** 2, axis=1
        )
        lying = (self.updates >= self.honest_updates) | (self.q_bias < 0)
        bias = jnp.where(lying, self.q_bias, 0) * (candidate.updates - self.updates)
        return evidence.counts * (bias - misfit / 2) + jnp.log(self.own_q)
