"""Ties, frozen parameters and known labels."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import blockem_jax as bem
from tests.support import (
    KEY,
    TRIANGLE,
    assert_close,
    clusters,
    covariances,
    every_family,
    joint,
    maximiser,
    mixture,
    overlapping,
    posterior,
)

SOLVERS = {"default": None, "BlockEM": bem.BlockEM(0.5), "WindowEM": bem.WindowEM(4, 4)}


def tied(family, dtype=np.float32):
    start, x = overlapping(family, 900, dtype=dtype)
    mean, spread = jax.tree.leaves(start.components)
    return bem.Mixture(start.weights, family(mean, spread[0], tied=True)), x


@pytest.mark.slow
def test_tied_covariance_matches_scikit_learn(x64):
    start, x = tied(bem.Gaussian, np.float64)
    given = {"weights_init": start.weights, "means_init": start.components.mean}
    theirs = GaussianMixture(
        3,
        covariance_type="tied",
        reg_covar=0,
        tol=1e-12,
        max_iter=999,
        precisions_init=np.eye(2) / 2,
        **given,
    ).fit(x)
    ours = bem.fit(start, x, tol=1e-13)
    assert_close(ours.model.components.mean, theirs.means_, 1e-5)
    assert_close(list(ours.model.components.covariance), [theirs.covariances_] * 3, 1e-5)
    assert ours.model.n_parameters == theirs._n_parameters()


@every_family
def test_a_tied_step_pools_the_scatter_even_past_an_empty_component(family):
    start, x = tied(family)
    far = np.r_[start.components.mean[:2], [[50, 50]]]
    start = bem.Mixture(start.weights, family(far, jax.tree.leaves(start.components)[1], tied=True))
    weights, _, matrices = maximiser(posterior(start, x)[:, :2], x, family)
    model = bem.m_step(start, bem.e_step(start, x)[0], x)
    assert_close(
        list(covariances(model.components)), [np.tensordot(weights, matrices, 1)] * 3, 1e-4
    )
    assert not bem.BlockEM.supports(model)
    with pytest.raises(ValueError, match="tied or structured"):
        bem.fit(model, x, bem.BlockEM())


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.slow
def test_frozen_means_and_a_frozen_weight_stay_and_the_rest_is_fitted_about_them(solver):
    x, _ = clusters([0, 5, 12], 900)
    start = mixture(bem.DiagonalGaussian, [1, 4, 11], weights=[0.2, 0.5, 0.3])
    start = start.freeze("mean", components=[0, 1]).freeze("weights", components=[2])
    result = bem.fit(start, x, solver, tol=1e-7)
    model, shares = result.model, posterior(result.model, x)
    assert result.status == bem.Status.CONVERGED
    assert model.components.mean[:2].tolist() == [[1], [4]]
    assert model.weights[2] == start.weights[2]
    assert_close(model.components.mean[2], np.average(x, 0, shares[:, 2]), 1e-3)
    about = np.sum(shares * (x - np.asarray(model.components.mean).T) ** 2, 0) / shares.sum(0)
    assert_close(model.components.variance[:, 0], about, 5e-3)
    assert_close(model.weights[0] / model.weights[1], shares[:, 0].sum() / shares[:, 1].sum(), 5e-3)
    if not isinstance(solver, bem.WindowEM):
        assert np.all(np.diff(result.history.objective) > -2e-6)
    assert model.n_parameters == 5


@pytest.mark.slow
def test_freezing_within_a_product_leaves_conditional_maximisers():
    rng = np.random.default_rng(0)
    a, b, x = rng.gamma(3, 0.5, 500), rng.gamma(3, 0.5, 500), rng.normal(2, 1, 500)
    gamma, line = bem.Gamma([[2.0]], [[4.0]]), bem.LinearRegression([[0.0]], 1.0, 1.0)
    start = bem.Mixture([1.0], bem.Product({"a": gamma, "b": gamma, "line": line}))
    start = start.freeze("a.shape", "b.rate", "intercept")
    parts = bem.fit(start, {"a": a, "b": b, "line": (x, a + x)}, bem.EM()).model.components
    assert (parts["a"].shape, parts["b"].rate, parts["line"].intercept) == (2, 4, 1)
    assert_close(parts["a"].rate[0, 0], 2 / a.mean(), 1e-5)
    assert_close(special.digamma(parts["b"].shape[0, 0]), np.log(4 * b).mean(), 1e-5)
    assert_close(parts["line"].coefficients[0, 0], x @ (a + x - 1) / (x @ x), 1e-5)
    with pytest.raises(ValueError, match=r"Cannot freeze 'means'.*a\.rate"):
        start.freeze("means")


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
def test_known_labels_name_the_components_and_bind_their_rows(solver):
    x, truth = clusters(TRIANGLE, 900)
    labels = np.where(np.arange(900) % 10 == 0, 2 - truth, -1)
    labels[truth == 0] = -1  # one class has none
    start = bem.init(bem.DiagonalGaussian, x, 3, key=KEY, labels=labels)
    result = bem.fit(start, x, solver, labels=labels, tol=1e-7)
    assert_close(result.model.components.mean, TRIANGLE[::-1], 0.3)
    allowed = (labels[:, None] < 0) | (labels[:, None] == np.arange(3))
    scores = np.where(allowed, joint(result.model, x), -np.inf)
    assert_close(result.objective, special.logsumexp(scores, axis=1).mean(), 1e-6)
    _, means, _ = maximiser(special.softmax(scores, axis=1), x)
    assert_close(result.model.components.mean, means, 1e-3)


@pytest.mark.slow
def test_a_tied_student_t_with_frozen_degrees_of_freedom():
    x = stats.t(4).rvs((600, 1), random_state=0) + np.repeat([[0], [9]], 300, axis=0)
    start = bem.init(bem.StudentT, x, 2, key=KEY, tied=True, df=4.0).freeze("df")
    parts = bem.fit(start, x, bem.EM()).model.components
    assert parts.df.tolist() == [4, 4]
    assert parts.scale[0] == parts.scale[1] == pytest.approx(1, abs=0.15)
