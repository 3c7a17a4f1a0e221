"""A hidden Markov model with Gaussian emissions, over a batch of padded sequences.

One row is one sequence: `{"values": (rows, steps), "length": (rows,)}`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jax.scipy.stats import norm

import blockem_jax as bem


class HiddenMarkov(bem.LatentModel):
    initial: jax.Array  # (states,)
    transition: jax.Array  # (from, to)
    mean: jax.Array  # (states,)
    variance: jax.Array  # (states,)

    def _forward(self, log_initial, log_transition, log_emissions, length):
        def step(belief, inputs):
            time, emission = inputs
            after = jax.nn.logsumexp(belief[:, None] + log_transition, axis=0) + emission
            return jnp.where(time < length, after, belief), None

        times = jnp.arange(1, len(log_emissions), dtype=length.dtype)
        belief, _ = jax.lax.scan(step, log_initial + log_emissions[0], (times, log_emissions[1:]))
        return jax.nn.logsumexp(belief)

    def _one_sequence(self, values, length):
        values = values[:, None]
        emissions = norm.logpdf(values, self.mean[None], jnp.sqrt(self.variance)[None])
        # Expected counts are the log-likelihood's gradient, so the backward pass comes free.
        log_likelihood, (first, moves, states) = jax.value_and_grad(self._forward, (0, 1, 2))(
            jnp.log(self.initial), jnp.log(self.transition), emissions, length
        )
        powers = [jnp.sum(states * values**power, axis=0) for power in range(3)]
        return (first, moves, *powers), log_likelihood

    def e_step(self, rows, weights):
        counts, log_likelihoods = jax.vmap(self._one_sequence)(rows["values"], rows["length"])
        weighed = [jnp.tensordot(weights, own, 1, precision="highest") for own in counts]
        return weighed, log_likelihoods

    def m_step(self, statistics, rows):
        first, moves, count, total, squares = statistics
        transition, mean = moves / jnp.sum(moves, axis=1, keepdims=True), total / count
        return HiddenMarkov(first / jnp.sum(first), transition, mean, squares / count - mean**2)

    def q(self, candidate, statistics, rows):
        first, moves, count, total, squares = statistics
        misfit = (
            squares - 2 * total * candidate.mean + count * candidate.mean**2
        ) / candidate.variance
        return (
            jnp.sum(xlogy(first, candidate.initial))
            + jnp.sum(xlogy(moves, candidate.transition))
            - jnp.sum(count * jnp.log(candidate.variance) + misfit) / 2
        )


def simulate(model, n_sequences, steps, seed=0):
    rng, transition = np.random.default_rng(seed), np.cumsum(model.transition, axis=1)
    states = [np.searchsorted(np.cumsum(model.initial), rng.random(n_sequences))]
    for _ in range(steps - 1):
        states.append(np.sum(transition[states[-1]][:, :-1] < rng.random((n_sequences, 1)), axis=1))
    states = np.transpose(states)
    values = rng.normal(np.asarray(model.mean)[states], np.sqrt(model.variance)[states])
    return {"values": values, "length": rng.integers(steps // 2, steps + 1, n_sequences)}


TRUTH = HiddenMarkov(*map(np.array, ([0.7, 0.3], [[0.9, 0.1], [0.2, 0.8]], [0.0, 2.5], [1.0, 0.5])))
START = HiddenMarkov(np.full(2, 0.5), np.full((2, 2), 0.5), np.array([-1.0, 1.0]), np.ones(2))

if __name__ == "__main__":
    result = bem.fit(START, simulate(TRUTH, 500, 40))
    print(result, result.model.transition, result.model.mean, sep="\n")
