"""The genetic-linkage example of Dempster, Laird and Rubin (1977), as a latent model.

Animals fall into four classes with probabilities (2 + t, 1 - t, 1 - t, t) / 4. The first class
hides two kinds of animal, in the ratio 2 : t.
"""

import jax
import jax.numpy as jnp

import blockem_jax as bem


class Linkage(bem.LatentModel):
    theta: jax.Array

    def e_step(self, classes, weights):
        t = self.theta
        linked = jnp.stack([t / (2 + t), 0 * t, 0 * t, 0 * t + 1])[classes]
        unlinked = jnp.array([0, 1, 1, 0], weights.dtype)[classes]
        counts = jnp.sum(weights * linked), jnp.sum(weights * unlinked)
        return counts, jnp.log(jnp.stack([2 + t, 1 - t, 1 - t, t]) / 4)[classes]

    def m_step(self, counts, rows):
        return Linkage(counts[0] / (counts[0] + counts[1]))

    def q(self, candidate, counts, rows):
        return counts[0] * jnp.log(candidate.theta) + counts[1] * jnp.log1p(-candidate.theta)


if __name__ == "__main__":
    result = bem.fit(Linkage(0.5), [0, 1, 2, 3], sample_weight=[125, 18, 20, 34], tol=1e-9)
    print(result, f"theta = {result.model.theta:.4f}")
