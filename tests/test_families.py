"""One suite, run over every family."""

import functools

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import blockem_jax as bem
from tests.family_cases import CASES, WEIGHTS
from tests.support import KEY, assert_close, slow

COMMON = ("Gaussian", "Poisson", "Categorical", "Gamma")


@pytest.fixture(params=CASES, scope="module")
def name(request):
    return request.param


@functools.cache
def rows(name):
    return CASES[name].rows()


@functools.cache
def start(name):
    case = CASES[name]
    return bem.init(case.family, rows(name), 2, key=KEY, **case.options)


def test_density_matches_scipy(name):
    case, x = CASES[name], rows(name)
    wanted = logsumexp(case.joint(case.model(), x), axis=1)
    np.testing.assert_allclose(case.model().log_prob(x), wanted, rtol=2e-5, atol=4e-4)


@pytest.mark.parametrize("name", [name if name in COMMON else slow(name) for name in CASES])
def test_m_step_is_what_an_optimiser_finds(name):
    case, x = CASES[name], jax.tree.map(np.float64, rows(name))
    with jax.enable_x64(True):
        model = case.model(np.float64)
        shares = softmax(case.joint(model, x), axis=1)
        if name in ("StudentT", "NegativeBinomial"):  # with more hidden, only the limit agrees
            one = jax.tree.map(lambda leaf: leaf[:1], model.components)
            fitted = bem.fit(
                bem.Mixture([1.0], one), x, sample_weight=shares[:, 0], tol=1e-11
            ).model
        else:
            fitted = bem.fit(model, x, bem.EM(), max_rounds=1, tol=None).model
            assert_close(fitted.weights, shares.mean(axis=0), 1e-9)
        ours, truth = case.values(fitted, 0), case.values(model, 0)
    maps = [free for free, _ in case.parameters.values()]
    edges = np.cumsum([value.size for value in truth])[:-1]

    def loss(values):
        return -np.average(case.density(x, *values), weights=shares[:, 0])

    def values_at(flat):
        parts = zip(maps, np.split(flat, edges), truth, strict=True)
        return [free.forward(part.reshape(like.shape)) for free, part, like in parts]

    guess = np.concatenate([np.ravel(f.back(value)) for f, value in zip(maps, truth, strict=True)])
    method = "Nelder-Mead" if "narrow" in name or name == "Laplace" else "BFGS"
    found = minimize(lambda flat: loss(values_at(flat)), guess, method=method, tol=1e-9)
    assert found.fun - 1e-4 < loss(ours) < found.fun + 1e-8 < loss(truth)


@pytest.mark.slow
def test_sampled_parameters_are_recovered(name):
    case = CASES[name]
    result = bem.fit(start(name), rows(name))
    assert result.status == bem.Status.CONVERGED
    assert not result.collapsed.any()
    order = np.argsort(result.model.weights)
    np.testing.assert_allclose(np.asarray(result.model.weights)[order], WEIGHTS, atol=0.025)
    for true, found in enumerate(order):
        pairs = zip(case.values(result.model, found), case.values(case.model(), true), strict=True)
        for got, wanted in pairs:
            np.testing.assert_allclose(got, wanted, rtol=0.2, atol=0.1)
    exact = np.mean(logsumexp(case.joint(result.model, rows(name)), axis=1))
    np.testing.assert_allclose(result.objective, exact, atol=3e-5)


@pytest.mark.slow
def test_em_climbs_and_float32_follows_float64(name):
    model, x = start(name), rows(name)
    narrow = bem.fit(model, x, bem.EM(), max_rounds=8, tol=None)
    with jax.enable_x64(True):
        wide = bem.fit(model, jax.tree.map(np.float64, x), bem.EM(), max_rounds=8, tol=None)
        assert wide.objective.dtype == np.float64
        objectives, wide_model = np.asarray(wide.history.objective), jax.device_get(wide.model)
    assert narrow.history.accepted.all()
    assert np.all(np.diff(objectives) > -1e-9)
    assert objectives[-1] > objectives[0]
    np.testing.assert_allclose(narrow.history.objective, objectives, atol=5e-5)
    assert_close(narrow.model, wide_model, 5e-3)


@pytest.mark.slow
def test_a_cell_outside_the_support_is_named(name):
    x = jax.tree.map(np.array, rows(name))
    jax.tree.leaves(x)[0][17, 1] = CASES[name].outside
    with pytest.raises(ValueError, match="row 17, column 1"):
        bem.fit(start(name), x)
