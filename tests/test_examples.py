"""The latent models in examples/, which use only public names."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize_scalar

import blockem_jax as bem
from examples import gene_frequency, hidden_markov, linkage
from tests.support import assert_close

COUNTS = np.array([125.0, 18, 20, 34])


def test_genetic_linkage_gives_the_published_iterates_and_estimate():
    iterates = bem.iterates(linkage.Linkage(0.5), [0, 1, 2, 3], sample_weight=COUNTS)
    thetas = [model.theta for model in itertools.islice(iterates, 4)]
    assert_close(thetas, [0.5, 0.608247, 0.624321, 0.626489], 1e-6)
    result = bem.fit(linkage.Linkage(0.5), [0, 1, 2, 3], sample_weight=COUNTS, tol=1e-9)
    assert result.status == bem.Status.CONVERGED
    assert round(float(result.model.theta), 4) == 0.6268


def test_the_gradient_of_a_users_model_matches_its_closed_form():
    def root(a, b, c, d):
        n, slope = a + b + c + d, a - 2 * b - 2 * c - d
        return (slope + (slope**2 + 8 * n * d) ** 0.5) / (2 * n)

    def fitted(counts):
        return bem.fit(
            linkage.Linkage(0.5), [0, 1, 2, 3], sample_weight=counts, tol=1e-9
        ).model.theta

    np.testing.assert_allclose(
        jax.grad(fitted)(COUNTS), jax.grad(lambda counts: root(*counts))(COUNTS), rtol=2e-3
    )


@pytest.mark.parametrize("solver", [bem.EM(), bem.WindowEM(10, 3)], ids=["EM", "WindowEM"])
def test_gene_frequency_is_the_maximum_likelihood_one(solver):
    reads = gene_frequency.simulate(0.2, 20_000)
    by_copies = stats.binom.pmf(reads["allele"], reads["depth"], [[0.01], [0.5], [0.99]])
    best = minimize_scalar(
        lambda f: -np.log(stats.binom.pmf([0, 1, 2], 2, f) @ by_copies).sum(), bounds=(0.01, 0.99)
    )
    result = bem.fit(gene_frequency.GeneFrequency(0.5), reads, solver, tol=1e-7)
    assert result.status == bem.Status.CONVERGED
    np.testing.assert_allclose(result.model.frequency, best.x, atol=5e-4)


def test_hidden_markov_model_sums_over_paths_and_recovers_its_parameters():
    truth = hidden_markov.TRUTH
    data = hidden_markov.simulate(truth, 1500, 12)
    values = data["values"][0, : data["length"][0]]
    paths = np.array(list(itertools.product(range(2), repeat=len(values))))
    chances = truth.initial[paths[:, 0]] * truth.transition[paths[:, :-1], paths[:, 1:]].prod(1)
    chances *= stats.norm.pdf(values, truth.mean[paths], truth.variance[paths] ** 0.5).prod(1)
    np.testing.assert_allclose(truth.log_prob(data)[0], np.log(chances.sum()), rtol=1e-5)

    result = bem.fit(hidden_markov.START, data, tol=1e-4)
    assert result.status == bem.Status.CONVERGED
    assert_close(result.model, truth, 0.03)
