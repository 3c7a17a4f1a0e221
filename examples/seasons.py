"""A mixture of any family whose weights change with the season.

One row is one year: `{"observed": (years, seasons, ...)}`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

import blockem_jax as bem


@bem.saveable
class Seasonal(bem.EmissionModel):
    weights: jax.Array  # (seasons, components)
    emissions: bem.Family

    def infer(self, scores, row):
        joint = jnp.log(self.weights) + scores
        states = jax.nn.softmax(joint, axis=1)
        return states, states, jnp.sum(jax.nn.logsumexp(joint, axis=1))

    def update(self, statistics):
        return Seasonal(statistics / jnp.sum(statistics, axis=1, keepdims=True), self.emissions)

    def hidden_q(self, statistics):
        return jnp.sum(xlogy(statistics, self.weights))


def undecided(emissions, n_seasons=4):
    size = emissions.n_components
    return Seasonal(np.full((n_seasons, size), 1 / size), emissions)


def simulate(n_years):
    rng = np.random.default_rng(0)
    is_wet = rng.random((n_years, 4)) < TRUTH.weights[:, 1]
    return {"observed": rng.normal(3.0 * is_wet)[..., None]}


TRUTH = Seasonal(
    np.array([[0.2, 0.8], [0.6, 0.4], [0.9, 0.1], [0.5, 0.5]]),
    bem.DiagonalGaussian([[0.0], [3.0]], [[1.0], [1.0]]),
)
START = undecided(bem.DiagonalGaussian([[-1.0], [1.0]], [[1.0], [1.0]]))

if __name__ == "__main__":
    result = bem.fit(START, simulate(2000))
    print(result, result.model.weights, result.model.emissions.mean, sep="\n")
