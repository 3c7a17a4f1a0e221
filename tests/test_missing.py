"""Missing values, marginalised on request."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp

import blockem_jax as bem
from tests.support import KEY, assert_close, clusters, covariances, every_family


def holed():
    x, labels = clusters([[0, 0, 0], [4, 3, -3]], 240)
    x[:, 1] += 0.8 * x[:, 0]
    x[np.random.default_rng(1).random(x.shape) < 0.25] = np.nan
    x[0] = np.nan
    return x, labels


def observed_log_prob(weights, means, matrices, x):
    scores = np.tile(np.log(weights), (len(x), 1))
    for seen in np.unique(~np.isnan(x), axis=0)[1:]:
        rows = np.all(~np.isnan(x) == seen, axis=1)
        for k, (mean, matrix) in enumerate(zip(means, matrices, strict=True)):
            marginal = stats.multivariate_normal(mean[seen], matrix[seen][:, seen])
            scores[rows, k] += marginal.logpdf(x[rows][:, seen])
    return logsumexp(scores, axis=1)


@every_family
def test_a_gaussian_fit_maximises_the_likelihood_of_the_observed_cells(family):
    x, labels = holed()
    result = bem.fit(bem.init(family, x, 2, key=KEY, missing=True), x, tol=1e-8)
    model = result.model
    assert result.status == bem.Status.CONVERGED
    weights, means = np.float64(model.weights), np.float64(model.components.mean)
    matrices = covariances(model.components)
    assert_close(model.log_prob(x), observed_log_prob(weights, means, matrices, x), 1e-5)
    assert abs(np.mean(model.predict(x) == labels) - 0.5) > 0.45

    free = {bem.Gaussian: np.tri(3), bem.DiagonalGaussian: np.eye(3)}.get(family)

    def loss(step):
        stretch = step[3] * np.eye(3) if free is None else free * step[3:].reshape(3, 3)
        matrix = (np.eye(3) + stretch) @ matrices[0] @ (np.eye(3) + stretch).T
        return -observed_log_prob(
            weights, [means[0] + step[:3], means[1]], [matrix, matrices[1]], x
        ).mean()

    assert loss(np.zeros(12)) - minimize(loss, np.zeros(12), options={"maxiter": 3}).fun < 1e-6


def test_each_column_of_a_product_is_fitted_to_the_cells_that_it_has():
    rng = np.random.default_rng(0)
    full = {name: rng.integers(1, 5, (401, 2)).astype(float) for name in "abcdef"}
    data = {name: np.where(rng.random((401, 1)) < 0.3, np.nan, x) for name, x in full.items()}
    families = (bem.Poisson, bem.Exponential, bem.Laplace, bem.Multinomial, bem.Gamma)
    families = dict(zip("abcdef", (*families, bem.Binomial.using(trials=4)), strict=True))
    parts = bem.fit(bem.init(families, data, 1, missing=True), data, bem.EM()).model.components
    means = {name: np.nanmean(x, axis=0) for name, x in data.items()}
    assert_close(parts["a"].rate[0], means["a"], 1e-5)
    assert_close(parts["b"].rate[0], 1 / means["b"], 1e-5)
    assert_close(
        parts["c"].scale[0], np.nanmean(abs(data["c"] - np.nanmedian(data["c"], 0)), 0), 1e-5
    )
    assert_close(parts["d"].probabilities[0], means["d"] / means["d"].sum(), 1e-5)
    assert_close(parts["e"].mean[0], means["e"], 1e-5)
    assert_close(parts["f"].probability[0], means["f"] / 4, 1e-5)


def test_missing_values_are_refused_unless_asked_for_and_possible():
    x, _ = holed()
    with pytest.raises(ValueError, match=r"row 0, column 0.*missing=True"):
        bem.init(bem.Gaussian, x, 2)
    with pytest.raises(ValueError, match="inf at row 3"):
        bem.init(bem.Gaussian, np.where(np.arange(240)[:, None] == 3, np.inf, x), 2, missing=True)
    for family in (bem.StudentT, bem.LinearRegression):
        with pytest.raises(ValueError, match="cannot marginalise"):
            bem.init(family, x, 2, missing=True)
