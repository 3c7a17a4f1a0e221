"""Missing values, marginalised on request."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import blockem_jax as bem
from tests.support import KEY, assert_close, clusters, covariances, every_family, parameters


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
@pytest.mark.slow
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


def many_holes(last_noise):
    """Rows with any number of holes, whose last column is the sum of two others plus noise."""
    rng = np.random.default_rng(2)
    root = np.eye(7) + 0.3 * np.tril(rng.normal(size=(7, 7)))
    root[6] = root[0] + root[1] + last_noise * np.eye(7)[6]
    means, roots = np.outer([0, 1], root.sum(axis=1)), np.stack([root, 1.3 * root])
    labels = rng.integers(2, size=1501)
    x = means[labels] + np.einsum("nij,nj->ni", roots[labels], rng.normal(size=(1501, 7)))
    x[rng.random(x.shape) < rng.random((1501, 1)) ** 3] = np.nan
    family = bem.Gaussian(means, roots @ roots.mT, missing=True)
    return bem.Mixture([0.4, 0.6], family), np.float32(x)


def textbook_round(model, x):
    """The parameters after one round, and the expected rows."""
    weights, means, matrices = map(np.float64, parameters(model))
    filled, hidden = np.tile(np.float64(x), (2, 1, 1)), np.zeros((2, len(x), 7, 7))
    scores = np.tile(np.log(weights)[:, None], len(x))
    for (k, n), _ in np.ndenumerate(scores):
        seen, matrix = ~np.isnan(x[n]), matrices[k]
        inverse, offset = np.linalg.inv(matrix[seen][:, seen]), (x[n] - means[k])[seen]
        filled[k, n] = means[k] + matrix[:, seen] @ inverse @ offset
        hidden[k, n] = matrix - matrix[:, seen] @ inverse @ matrix[seen]
        scores[k, n] += (np.linalg.slogdet(inverse)[1] - offset @ inverse @ offset) / 2
    shares = softmax(scores, axis=0)
    means = [np.average(filled[k], 0, shares[k]) for k in (0, 1)]
    matrices = [
        np.cov(filled[k].T, aweights=shares[k], ddof=0) + np.average(hidden[k], 0, shares[k])
        for k in (0, 1)
    ]
    stepped = shares.mean(axis=1), np.array(means), np.array(matrices)
    return stepped, np.einsum("kn,knd->nd", shares, filled)


@pytest.mark.slow
@pytest.mark.parametrize(("last_noise", "tolerance"), [(1.0, 2e-5), (0.02, 1e-3)])
def test_many_rows_with_holes_match_the_textbook_however_collinear(last_noise, tolerance):
    model, x = many_holes(last_noise)
    stepped, filled = textbook_round(model, x)
    wanted = observed_log_prob(*map(np.float64, parameters(model)), x)
    assert_close(model.log_prob(x), wanted, 3 * tolerance)
    assert_close(bem.impute(model, x), filled, tolerance)
    assert_close(parameters(bem.m_step(model, bem.e_step(model, x)[0], x)), stepped, tolerance)


@pytest.mark.slow
def test_rows_with_holes_are_scored_under_vmap_and_grad():
    model, x = many_holes(1.0)
    both = np.stack([x, np.nan_to_num(x)])
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: model.log_prob(x).sum())))(both)
    weights, means, matrices = map(np.float64, parameters(model))
    step = 1e-5 * np.eye(7)[2]
    for rows, slope in zip(np.float64(both), slopes, strict=True):
        rows = np.r_[rows, np.full((1, 7), np.nan)]
        low, high = (observed_log_prob(weights, means, matrices, rows + s) for s in (-step, step))
        assert_close(slope[:, 2], (high - low)[:-1] / 2e-5, 1e-3)


@pytest.mark.slow
def test_block_em_fits_many_rows_with_holes():
    model, x = many_holes(1.0)
    result = bem.fit(model, x, bem.BlockEM(0.5))
    wanted = observed_log_prob(*map(np.float64, parameters(result.model)), x).mean()
    assert result.status == bem.Status.CONVERGED
    assert_close(result.objective, wanted, 1e-5)
    assert_close(parameters(result.model), textbook_round(result.model, x)[0], 5e-3)


@pytest.mark.slow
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
