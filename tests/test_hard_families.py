"""Awkward data for the families other than Gaussians, in float32 with default settings."""

import math

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax.numerics.special import log_factorial
from tests.support import assert_close, assert_finite, fit_from_scratch

RNG = np.random.default_rng(0)
SOME = RNG.gamma(3, 1, 100)


@pytest.mark.slow
def test_one_poisson_count_of_100000():
    x = np.r_[RNG.poisson([2, 15], (200, 2)).ravel(), 100_000]
    result = fit_from_scratch(bem.Poisson, x, 3)
    assert result.status == bem.Status.CONVERGED
    assert_close(np.sort(result.model.components.rate[:, 0]), np.array([2, 15, 1e5]), 0.1)
    assert_close(result.model.posterior(x).sum(axis=1), np.ones(401), 1e-6)


@pytest.mark.slow
def test_bernoulli_columns_of_all_zeros_and_all_ones():
    labels = np.arange(400) % 2
    x = np.c_[RNG.random((400, 6)) < 0.02 + 0.96 * labels[:, None], 0 * labels, 0 * labels + 1]
    result = fit_from_scratch(bem.Bernoulli, x, 2)
    assert result.status == bem.Status.CONVERGED
    assert result.model.components.probability[:, 6:].tolist() == [[0, 1]] * 2
    assert result.model.log_prob([[0] * 6 + [1, 1]])[0] == -np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "spike"),
    [(bem.Exponential, 0), (bem.Gamma, 30), (bem.Laplace, 30), (bem.StudentT, 30)],
)
def test_exact_copies_take_a_component_at_the_floor(family, spike):
    x = np.r_[SOME + 1, [spike] * 30]
    result = bem.fit(bem.init(family, x, 2, labels=x == spike), x)
    assert result.status == bem.Status.CONVERGED
    assert_finite((result.model, result.objective))
    lighter = np.argmin(result.model.weights)
    assert_close(result.model.weights[lighter], 3 / 13, 1e-3)
    assert result.collapsed.tolist() == [lighter == 0, lighter == 1]


@pytest.mark.slow
def test_regression_far_from_the_origin_with_little_noise_and_redundant_predictors():
    x = RNG.normal(size=(600, 2))
    y = np.where(np.arange(600) % 2, 50 + 20 * x[:, 0], -30 * x[:, 1]) + RNG.normal(0, 0.01, 600)
    x = np.c_[x + 100, x.sum(axis=1), np.ones(600)]
    start = bem.init(bem.LinearRegression, (x, y), 2, labels=np.arange(600) % 2)
    result = bem.fit(start, (x, y))
    assert result.status == bem.Status.CONVERGED
    np.testing.assert_allclose(result.model.components.variance, 1e-4, rtol=0.2)
    lines = np.asarray(result.model.components.mean(x))
    np.testing.assert_allclose(lines[np.arange(600), np.arange(600) % 2], y, atol=0.05)


@pytest.mark.slow
def test_a_student_t_on_gaussian_data_converges():
    x = RNG.normal(size=(2000, 2)) + 6 * (np.arange(2000) % 2)[:, None]
    result = fit_from_scratch(bem.StudentT, x, 2)
    assert result.status == bem.Status.CONVERGED
    assert np.all(result.model.components.df > 15)


def test_categories_are_whatever_labels_occur():
    x = np.array([["no", 5], ["yes", 1], ["no", 1], [None, 1]], object)
    model = bem.init(bem.Categorical, x, 1, labels=[0] * 4, missing=True)
    assert model.components.categories == (("no", "yes"), (1, 5))
    assert_close(model.log_prob([["yes", 5], [None, 1]]), np.log([1 / 12, 3 / 4]), 1e-6)
    with pytest.raises(ValueError, match="'maybe' at row 1, column 0"):
        model.predict([["no", 1], ["maybe", 1]])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_log_factorials_are_exact_to_rounding_on_both_sides_of_the_series(dtype, tolerance):
    counts = np.r_[0:40, 1000, 10**7].astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        found = log_factorial(jax.numpy.asarray(counts))
    np.testing.assert_allclose(found, [math.lgamma(int(n) + 1) for n in counts], tolerance)


@pytest.mark.parametrize("seed", [1, 2, 3, 13, 20, 53])
@pytest.mark.slow
def test_rounding_is_no_failure_when_a_heavy_row_draws_a_component_onto_a_line(seed):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(60, 2)) @ [[1, 0.8], [0, 0.6]] + [500, 0])
    weights = np.float32(rng.lognormal(0, 2.5, 60))
    start = bem.init(bem.StudentT, x, 3, key=jax.random.key(seed), sample_weight=weights)
    result = bem.fit(start, x, bem.EM(), sample_weight=weights)
    assert result.status == bem.Status.CONVERGED
    assert result.collapsed.any()
