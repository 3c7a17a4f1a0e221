"""Variational Bayes, against scikit-learn's."""

import copy

import jax
import numpy as np
import pytest
from sklearn import mixture

import blockem_jax as bem
from blockem_jax.sklearn import BayesianGaussianMixture
from tests.support import TRIANGLE, assert_close, assert_finite, clusters, same_partition, slow

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, LABELS = clusters(3 * TRIANGLE, 450, dtype=np.float64)
FITTED = (
    *("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"),
    *("weight_concentration_", "mean_precision_", "degrees_of_freedom_"),
)


@pytest.mark.parametrize("process", ["dirichlet_process", slow("dirichlet_distribution")])
@pytest.mark.parametrize("kind", ["full", slow("tied"), slow("diag"), slow("spherical")])
def test_from_the_same_start_it_takes_scikit_learns_steps(kind, process):
    options = {"covariance_type": kind, "weight_concentration_prior_type": process, "tol": 0}
    options |= {
        "n_components": 5,
        "warm_start": True,
        "random_state": 0,
        "mean_precision_prior": 0.1,
    }
    theirs = mixture.BayesianGaussianMixture(max_iter=1, **options).fit(X)
    ours = BayesianGaussianMixture(solver=bem.EM())
    vars(ours).update(copy.deepcopy(vars(theirs)))
    for n_rounds in (10, 600):
        for estimator in (ours, theirs):
            estimator.set_params(max_iter=n_rounds).fit(X)
        assert_close(*([getattr(own, name) for name in FITTED] for own in (ours, theirs)), 1e-6)
    assert_close(ours.lower_bound_, theirs.lower_bound_, 1e-5)
    with jax.enable_x64(True):
        assert_close(ours.model_.log_prob(X), theirs.score_samples(X), 1e-6)
        assert_close(ours.model_.posterior(X), theirs.predict_proba(X), 1e-6)
        assert_close(ours.model_.mixture.weights, theirs.weights_, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x + 1e4, lambda x: np.c_[x[:, 0], 1e5 * x[:, 1]]]
)
def test_spare_components_empty_in_float32(change):
    x = np.float32(change(X))
    fitted = BayesianGaussianMixture(n_components=8, max_iter=500, random_state=0).fit(x)
    assert fitted.converged_
    assert same_partition(fitted.predict(x), LABELS)


@pytest.mark.slow
def test_weights_are_repeats_and_a_constant_column_does_no_harm():
    x, weights = np.c_[X, np.ones(450)], np.arange(450) % 3
    options = {"n_components": 3, "random_state": 0, "tol": 1e-8}
    weighed = BayesianGaussianMixture(**options).fit(x, sample_weight=weights)
    repeated = BayesianGaussianMixture(**options).fit(np.repeat(x, weights, axis=0))
    assert_close(np.sort(weighed.means_[:, 0]), np.sort(repeated.means_[:, 0]), 1e-4)
    assert same_partition(weighed.predict(x), LABELS)


@pytest.mark.slow
def test_the_native_model_climbs_under_transforms_and_saves(tmp_path):
    x, prior = np.float32(X), bem.NormalInverseWishart(X.mean(axis=0), 1.0, 2.0, np.cov(X.T))

    def fit(key):
        start = bem.init(bem.Gaussian, x, 6, key=key)
        return bem.fit(bem.VariationalMixture(450 * start.weights, start.components, prior), x)

    results = jax.jit(jax.vmap(fit))(jax.random.split(jax.random.key(0), 2))
    for result in results:
        assert result.status == bem.Status.CONVERGED
        assert np.diff(result.history.objective).min() > -1e-5
        assert np.sum(result.model.counts > 1) == 3
    bem.save(tmp_path / "fit", result)
    model = bem.load(tmp_path / "fit").model
    assert same_partition(model.predict(x), LABELS)
    assert_finite(model.log_prob([[np.nan, 1.0]]))
    with pytest.raises(ValueError, match="df must be above 1"):
        bem.fit(
            bem.VariationalMixture(1.0, model.components, bem.NormalInverseWishart(0, 1, 1, 1)), x
        )
