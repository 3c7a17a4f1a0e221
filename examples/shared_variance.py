"""A family with a parameter that all components share: log-normals with one variance."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import blockem_jax as bem


class LogNormal(bem.Family):
    mean: jax.Array  # (components,), of the logarithm
    variance: jax.Array  # (components,), all the same

    ties = ("variance",)
    extrapolates = True

    def log_prob(self, row):
        return norm.logpdf(jnp.log(row[0]), self.mean, jnp.sqrt(self.variance)) - jnp.log(row[0])

    def sufficient(self, row):
        return jnp.log(row[0]), jnp.log(row[0]) ** 2

    def _scatter(self, evidence):
        total, squares = evidence.statistics
        return squares - 2 * self.mean * total + evidence.counts * self.mean**2

    def m_step(self, evidence):
        mean = evidence.statistics[0] / jnp.maximum(evidence.counts, 1e-30)
        scatter = LogNormal(mean, self.variance)._scatter(evidence)
        return LogNormal(mean, jnp.sum(scatter) / jnp.sum(evidence.counts))

    def q(self, candidate, evidence):
        misfit = candidate._scatter(evidence) / candidate.variance
        return -(evidence.counts * jnp.log(candidate.variance) + misfit) / 2

    def faults(self):
        return {"The variance of component {index} is not positive.": self.variance <= 0}

    def supports(self, values):
        return (values > 0) & jnp.isfinite(values)


def simulate(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.lognormal(rng.choice([0.0, 0.9, 2.0], n_rows, p=[0.3, 0.3, 0.4]), 0.5)


START = bem.Mixture(np.full(3, 1 / 3), LogNormal(jnp.array([-0.5, 0.5, 1.5]), jnp.ones(3)))

if __name__ == "__main__":
    result = bem.fit(START, simulate(5000))
    print(result, result.model.components.variance, result.model.n_parameters)
