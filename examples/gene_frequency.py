"""An allele's frequency from sequencing reads, when no genotype is known for sure.

Each individual carries Binomial(2, frequency) copies of the allele. Each of its reads shows the
allele with probability `error`, 1/2 or 1 - `error`, for 0, 1 or 2 copies.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import binom

import blockem_jax as bem


class GeneFrequency(bem.LatentModel):
    frequency: jax.Array
    error: float = eqx.field(static=True, default=0.01)

    def e_step(self, reads, weights):
        copies = jnp.arange(3, dtype=weights.dtype)[:, None]
        shown = self.error + (1 - 2 * self.error) * copies / 2
        allele, depth = (reads[name].astype(weights.dtype)[None] for name in ("allele", "depth"))
        joint = binom.logpmf(copies, 2.0, self.frequency) + binom.logpmf(allele, depth, shown)
        carried = jnp.sum(copies * jax.nn.softmax(joint, axis=0), axis=0)
        counts = jnp.sum(weights * carried), jnp.sum(weights * (2 - carried))
        return counts, jax.nn.logsumexp(joint, axis=0)

    def m_step(self, counts, rows):
        return GeneFrequency(counts[0] / (counts[0] + counts[1]), self.error)

    def q(self, candidate, counts, rows):
        frequency = candidate.frequency
        return counts[0] * jnp.log(frequency) + counts[1] * jnp.log1p(-frequency)


def simulate(frequency, n_individuals, mean_depth=1.0, error=0.01, seed=0):
    rng = np.random.default_rng(seed)
    copies, depth = (
        rng.binomial(2, frequency, n_individuals),
        rng.poisson(mean_depth, n_individuals),
    )
    return {"allele": rng.binomial(depth, error + (1 - 2 * error) * copies / 2), "depth": depth}


if __name__ == "__main__":
    result = bem.fit(GeneFrequency(0.5), simulate(0.2, 100_000), bem.WindowEM(10, 3))
    print(result, f"{result.model.frequency:.4f}, by block {result.details.estimates.frequency}")
