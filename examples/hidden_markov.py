"""A hidden Markov model whose emissions are any family, over a batch of padded sequences.

One row is one sequence: `{"observed": (rows, steps, ...), "length": (rows,)}`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

import blockem_jax as bem


@bem.saveable
class HiddenMarkov(bem.EmissionModel):
    initial: jax.Array  # (states,)
    transition: jax.Array  # (from, to)
    emissions: bem.Family

    def infer(self, scores, row):
        def forward(log_initial, log_transition, scores):
            def step(belief, inputs):
                is_real, emitted = inputs
                after = jax.nn.logsumexp(belief[:, None] + log_transition, axis=0) + emitted
                return jnp.where(is_real, after, belief), None

            real = jnp.arange(1, len(scores), dtype=row["length"].dtype) < row["length"]
            belief, _ = jax.lax.scan(step, log_initial + scores[0], (real, scores[1:]))
            return jax.nn.logsumexp(belief)

        # Expected counts are the log-likelihood's gradient, so the backward pass comes free.
        log_likelihood, (first, moves, states) = jax.value_and_grad(forward, (0, 1, 2))(
            jnp.log(self.initial), jnp.log(self.transition), scores
        )
        return states, (first, moves), log_likelihood

    def update(self, statistics):
        first, moves = statistics
        transition = moves / jnp.sum(moves, axis=1, keepdims=True)
        return HiddenMarkov(first / jnp.sum(first), transition, self.emissions)

    def hidden_q(self, statistics):
        first, moves = statistics
        return jnp.sum(xlogy(first, self.initial)) + jnp.sum(xlogy(moves, self.transition))


def simulate(model, n_sequences, steps, seed=0):
    rng, transition = np.random.default_rng(seed), np.cumsum(model.transition, axis=1)
    states = [np.searchsorted(np.cumsum(model.initial), rng.random(n_sequences))]
    for _ in range(steps - 1):
        states.append(np.sum(transition[states[-1]][:, :-1] < rng.random((n_sequences, 1)), axis=1))
    drawn = model.emissions.sample(jax.random.key(seed), jnp.asarray(states).T.ravel())
    return {
        "observed": jax.tree.map(lambda cells: cells.reshape(n_sequences, steps, -1), drawn),
        "length": rng.integers(steps // 2, steps + 1, n_sequences),
    }


def undecided(emissions):
    even = np.full(emissions.n_components, 1 / emissions.n_components)
    return HiddenMarkov(even, np.tile(even, (len(even), 1)), emissions)


TRUTH = HiddenMarkov(
    np.array([0.7, 0.3]),
    np.array([[0.9, 0.1], [0.2, 0.8]]),
    bem.DiagonalGaussian([[0.0], [2.5]], [[1.0], [0.5]]),
)
START = undecided(bem.DiagonalGaussian([[-1.0], [1.0]], [[1.0], [1.0]]))

if __name__ == "__main__":
    result = bem.fit(START, simulate(TRUTH, 500, 40))
    print(result, result.model.transition, result.model.emissions.mean, sep="\n")
