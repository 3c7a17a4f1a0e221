"""The search for the best optimum: unlike starts, and moves."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from tests import support
from tests.support import KEY, TRIANGLE, assert_close, clusters, compilations, mixture

CENTRES = np.array([0.0, 10.0, 20.0, 30.0])
X, LABELS = clusters(CENTRES, 400)
# Two components share the first cluster, and one covers the last two.
STUCK = mixture(bem.DiagonalGaussian, [-0.5, 0.5, 10.0, 25.0], np.array([[1], [1], [1], [25.0]]))
RIGHT = support.objective(support.textbook_em(mixture(bem.DiagonalGaussian, CENTRES), X, 5), X)


def searched(start=STUCK, x=X, **options):
    return bem.fit_restarts(lambda _: start, x, n_restarts=2, **{"solver": bem.EM()} | options)


def means(result):
    return np.sort(np.asarray(result.model.components.mean).ravel())


def test_moves_leave_an_optimum_that_em_cannot_and_say_what_they_gained():
    plain, result = searched(moves=0), searched()
    assert plain.objective < RIGHT - 0.3
    assert plain.gain_from_moves == 0
    assert result.converged
    np.testing.assert_allclose(result.objective, RIGHT, atol=1e-4)
    np.testing.assert_allclose(result.objective, support.objective(result.model, X), atol=1e-5)
    np.testing.assert_allclose(result.gain_from_moves, result.objective - plain.objective, 1e-5)


@pytest.mark.slow
def test_moves_never_return_less_and_obey_a_cap_on_rounds():
    best = mixture(bem.DiagonalGaussian, CENTRES)
    assert_close(searched(best, moves=4).model, searched(best, moves=0).model, 0)
    assert searched(max_rounds=3, tol=None).gain_from_moves == 0


@pytest.mark.slow
def test_an_easy_problem_compiles_no_moves_and_needs_no_key():
    x, _ = clusters(9 * TRIANGLE, 300)
    with compilations() as names:
        result = bem.fit_restarts(bem.DiagonalGaussian, x, 3, solver=bem.EM())
    assert "jit(moved)" not in names
    assert support.same_partition(result.model.predict(x), np.arange(300) // 100)


@pytest.mark.slow
def test_moves_run_under_jit_and_on_a_stream():
    np.testing.assert_allclose(jax.jit(lambda x: searched(x=x).objective)(X), RIGHT, atol=1e-4)
    streamed = searched(x=bem.Stream(lambda: iter(np.split(X, 4))))
    np.testing.assert_allclose(streamed.objective, RIGHT, atol=1e-4)


@pytest.mark.slow
def test_weights_and_labels_are_respected():
    x, weights = np.r_[X, np.full((90, 1), 99, np.float32)], np.r_[np.full(400, 3), np.zeros(90)]
    labels = np.full(490, -1)
    labels[:3], labels[-100:-97] = 0, 3
    result = searched(x=x, sample_weight=weights, labels=labels)
    found = np.asarray(result.model.components.mean).ravel()
    np.testing.assert_allclose([*found[[0, 3]], *np.sort(found[1:3])], [0, 30, 10, 20], atol=0.3)


@pytest.mark.slow
def test_frozen_parts_priors_and_floors_stay_with_their_components():
    floors = np.float32([[0.1], [0.2], [0.3], [0.4]])
    family = bem.DiagonalGaussian(STUCK.components.mean, STUCK.components.variance, floors)
    start = bem.Mixture([0.25] * 4, family, prior=bem.Dirichlet([2.0, 3.0, 4.0, 5.0]))
    start = start.freeze(components=[2]).freeze("weights", components=[0])
    result = searched(start)
    np.testing.assert_allclose(means(result), CENTRES, atol=0.3)
    found = result.model
    assert (found.components.mean[2], found.components.variance[2], found.weights[0]) == (
        10,
        1,
        0.25,
    )
    kept = (found.prior, found.frozen, found.components.frozen, found.components.min_variance)
    assert_close(kept, (start.prior, start.frozen, start.components.frozen, floors), 0)


@pytest.mark.slow
def test_ties_and_several_stacks():
    tied = bem.DiagonalGaussian([[-0.5], [0.5], [10.0], [25.0]], [9.0], tied=True)
    result = searched(bem.Mixture([0.25] * 4, tied))
    np.testing.assert_allclose(means(result), CENTRES, atol=0.3)
    assert np.ptp(result.model.components.variance) == 0
    stacks = (
        bem.Laplace([[10.0]], [[1.0]]),
        bem.DiagonalGaussian([[-0.5], [0.5], [25.0]], [[1.0], [1.0], [25.0]]),
    )
    laplace, gaussians = searched(bem.Mixture([0.25] * 4, stacks)).model.components
    assert_close(
        (laplace.location, np.sort(gaussians.mean, 0)), (np.array([[10]]), np.c_[[0, 20, 30]]), 0.3
    )


@pytest.mark.slow
def test_a_sweep_never_loses_likelihood_as_k_grows():
    x, _ = clusters(np.random.default_rng(0).normal(0, 6, (9, 2)), 900)
    found = bem.sweep(bem.DiagonalGaussian, x, range(5, 10), n_restarts=2, solver=bem.EM())
    assert np.all(np.diff(found.table["log_likelihood"]) > 0)
    assert [len(result.model.weights) for result in found.results] == [5, 6, 7, 8, 9]
    assert found.table["collapsed"] == [0] * 5


@pytest.mark.slow
def test_restarts_find_lines_that_k_means_cuts_across():
    rng = np.random.default_rng(0)
    t, side = rng.uniform(0, 20, 200), np.arange(200) % 2
    x = np.c_[t, 3 * side - 4 * t + rng.normal(0, 0.2, 200)]
    found = bem.fit_restarts(bem.LinearRegression, x, 2, key=KEY, moves=0).model
    assert support.same_partition(found.predict(x), side)


@pytest.mark.slow
def test_one_far_row_captures_no_heavy_tailed_component():
    x = np.r_[clusters([0.0, 8.0], 600)[0], [[5000.0]]]
    result = bem.fit(bem.init(bem.StudentT, x, 2), x)
    np.testing.assert_allclose(means(result), [0, 8], atol=0.3)


@pytest.mark.slow
def test_short_documents_do_not_lead_the_start():
    rng = np.random.default_rng(0)
    topics, labels = rng.dirichlet(np.full(200, 0.3), 3), np.arange(300) % 3
    lengths = np.where(np.arange(300) < 150, 2, 80)
    x = rng.multinomial(lengths, topics[labels])
    assert support.same_partition(bem.init(bem.Multinomial, x, 3).predict(x)[150:], labels[150:])
