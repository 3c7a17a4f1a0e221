"""Mixtures of factor analysers."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from sklearn.decomposition import FactorAnalysis

import blockem_jax as bem
from tests.support import KEY, assert_close, assert_finite, fit_from_scratch, same_partition, slow

TWO = bem.LowRankGaussian.using(rank=2)


def truth(size=2, dim=8, apart=3.0):
    rng = np.random.default_rng(0)
    parts = (
        apart * rng.normal(size=(size, dim)),
        rng.normal(size=(size, dim, 2)),
        rng.uniform(0.3, 1, (size, dim)),
    )
    return bem.Mixture(
        np.full(size, 1 / size, np.float32), bem.LowRankGaussian(*map(np.float32, parts))
    )


def drawn(model, n_rows=2000):
    rng, own = np.random.default_rng(1), jax.device_get(model.components)
    labels = np.arange(n_rows) % model.n_components
    factors = np.einsum("tdq,tq->td", own.loadings[labels], rng.normal(size=(n_rows, 2)))
    return np.float32(rng.normal(own.mean[labels] + factors, own.variance[labels] ** 0.5)), labels


def log_probs(model, x):
    own = jax.tree.map(np.float64, model.components)
    densities = [
        stats.multivariate_normal(mean, loadings @ loadings.T + np.diag(variance)).logpdf(x)
        for mean, loadings, variance in zip(own.mean, own.loadings, own.variance, strict=True)
    ]
    return logsumexp(densities, axis=0, b=np.float64(model.weights)[:, None])


@pytest.mark.parametrize(
    ("n_rows", "dim"), [(100, 8), (2000, 8), (2000, 60)], ids=["centred", "fast", "wide"]
)
def test_density_matches_scipy(n_rows, dim):
    model = truth(dim=dim)
    x, _ = drawn(model, n_rows)
    assert_close(model.log_prob(x), log_probs(model, x), 1e-5)


@pytest.mark.parametrize("dim", [8, slow(60)])
def test_one_component_is_scikit_learns_factor_analysis(dim):
    x, _ = drawn(truth(1, dim))
    wanted = FactorAnalysis(2, tol=1e-8, svd_method="lapack").fit(np.float64(x))
    result = fit_from_scratch(TWO, x, 1, bem.EM())
    assert result.status == bem.Status.CONVERGED
    assert_close(result.objective, wanted.score(np.float64(x)), 1e-6)
    assert_close(result.model.components.variance[0], wanted.noise_variance_, 2e-3)
    assert_close(result.model.components.covariance[0], wanted.get_covariance(), 2e-3)
    assert result.model.n_parameters == dim + (2 * dim - 1) + dim


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [None, "tied", "mean", "loadings", "variance"])
def test_q_bounds_each_gain_and_constraints_hold(fixed, x64):
    x = np.float64(drawn(truth(apart=0.7))[0])
    start = bem.init(TWO, x, 2, tied=fixed == "tied")
    start = start if fixed in (None, "tied") else start.freeze(fixed)
    result = bem.fit(start, x, bem.EM(), max_rounds=30, tol=None)
    assert np.all(result.history.q_gain > 0)
    assert np.all(result.history.gain >= result.history.q_gain - 1e-12)
    assert_close(result.objective, log_probs(result.model, x).mean(), 1e-12)
    own = result.model.components
    if fixed == "tied":
        assert_close(own.variance[0], own.variance[1], 0)
    elif fixed:
        assert_close(getattr(own, fixed), getattr(start.components, fixed), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [None, bem.Squarem(), bem.BlockEM(0.5), bem.WindowEM(4, 4)],
    ids=lambda s: type(s).__name__,
)
def test_every_solver_reaches_the_maximum(solver):
    x, labels = drawn(truth())
    result = fit_from_scratch(TWO, x, 2, solver)
    assert result.status == bem.Status.CONVERGED
    assert same_partition(result.model.predict(x), labels)
    parts = [np.float64(x[labels == k]) for k in range(2)]
    best = np.mean(
        [FactorAnalysis(2, tol=1e-8, svd_method="lapack").fit(p).score(p) for p in parts]
    )
    assert_close(result.objective, best - np.log(2), 1e-5)


CHANGES = {
    "far apart": lambda x, labels: x + 1e4 * labels[:, None],
    "far from the origin": lambda x, _: x + 1e5,
    "tiny": lambda x, _: x * 1e-6,
    "own units": lambda x, _: x * 10.0 ** np.arange(-4, 4),
}


@pytest.mark.parametrize("name", [slow(name) for name in CHANGES])
def test_the_fit_follows_the_datas_place_and_units(name):
    x, labels = drawn(truth())
    x = np.float32(CHANGES[name](x, labels))
    result = fit_from_scratch(TWO, x, 2)
    assert result.status == bem.Status.CONVERGED
    assert not result.collapsed.any()
    found = np.asarray(result.model.predict(x))
    assert same_partition(found, labels)
    for k in range(2):
        part = np.float64(x[found == k])
        wanted = FactorAnalysis(2, tol=1e-8, svd_method="lapack").fit(stats.zscore(part))
        noise = np.asarray(result.model.components.variance[k]) / part.var(axis=0)
        assert_close(noise, wanted.noise_variance_, 3e-3)


DEGENERATE = {
    "constant column": lambda x: np.c_[x[:, 1:], np.full(len(x), 7)],
    "copied column": lambda x: np.c_[x[:, 1:], x[:, 1]],
    "three rows": lambda x: x[np.arange(len(x)) % 3],
    "one row": lambda x: x[np.zeros(len(x), int)],
    "outlier": lambda x: np.r_[x[1:], x[:1] + 3e3],
}


@pytest.mark.parametrize("name", [slow(name) for name in DEGENERATE])
def test_degenerate_data_gives_a_finite_fit_that_is_flagged(name):
    x = np.float32(DEGENERATE[name](drawn(truth())[0]))
    result = fit_from_scratch(TWO, x, 3)
    assert result.status == bem.Status.CONVERGED
    assert_finite((result.model, result.objective))
    assert result.collapsed.any()
    assert_close(result.model.posterior(x).sum(axis=1), np.ones(len(x)), 1e-5)


@pytest.mark.slow
def test_more_columns_than_rows_and_a_component_without_any():
    model = truth(3, dim=500)
    x, labels = drawn(model, 300)
    result = bem.fit(model, x[labels < 2])
    assert result.status == bem.Status.CONVERGED
    assert_close(result.objective, log_probs(result.model, x[labels < 2]).mean(), 1e-6)
    assert_close(result.model.components.loadings[2], model.components.loadings[2], 0)


@pytest.mark.slow
def test_samples_restarts_gradients_and_files(tmp_path):
    model = truth(1)
    sample = np.asarray(model.sample(KEY, 50_000))
    assert_close(np.cov(sample.T), model.components.covariance[0], 0.05)
    x, _ = drawn(truth())
    result = bem.fit_restarts(TWO, x, 2, n_restarts=4, moves=2)
    assert result.objective > log_probs(truth(), x).mean()
    bem.save(tmp_path / "model", result.model)
    assert_close(bem.load(tmp_path / "model"), result.model, 0)

    def spread(scale):
        fitted = bem.fit(result.model, scale * x, bem.EM()).model
        return jax.numpy.log(fitted.components.variance).mean()

    assert_close(jax.grad(spread)(1.0), 2, 1e-2)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({}, "how many factors"),
        ({"rank": 8}, "less than the number of columns, 8"),
        ({"rank": 0}, "rank"),
        ({"rank": 2, "missing": True}, "no missing values"),
    ],
)
def test_bad_options_are_named(options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        bem.init(bem.LowRankGaussian, np.eye(8), 2, **options)
