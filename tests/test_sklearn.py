"""The drop-in against scikit-learn's own estimator."""

import pickle

import jax
import numpy as np
import pytest
from sklearn import mixture
from sklearn.datasets import load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import blockem_jax as bem
from blockem_jax.sklearn import GaussianMixture
from tests.support import TRIANGLE, assert_close, clusters

IRIS = load_iris().data
PRECISIONS = {
    "full": np.tile(np.eye(4), (3, 1, 1)),
    "tied": np.eye(4),
    "diag": np.ones((3, 4)),
    "spherical": np.ones(3),
}


def explicit(kind="full", **options):
    start = {"weights_init": np.ones(3) / 3, "means_init": IRIS[[0, 60, 120]]}
    return (
        start
        | {
            "n_components": 3,
            "covariance_type": kind,
            "precisions_init": PRECISIONS[kind],
            "random_state": 0,
        }
        | options
    )


@pytest.mark.parametrize("kind", PRECISIONS)
@pytest.mark.parametrize("reg_covar", [1e-6, 0.5])
def test_em_from_the_same_start_gives_the_same_numbers(kind, reg_covar):
    options = explicit(kind, reg_covar=reg_covar, tol=1e-4, max_iter=300)
    ours = GaussianMixture(solver=bem.EM(), **options).fit(IRIS)
    theirs = mixture.GaussianMixture(**options).fit(IRIS)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        assert_close(np.float64(getattr(ours, name)), np.float64(getattr(theirs, name)), 1e-8)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_close(getattr(ours, method)(IRIS), getattr(theirs, method)(IRIS), 1e-8)
    assert_close(ours.sample(5), theirs.sample(5), 1e-8)
    assert type(ours.means_) is np.ndarray
    assert not jax.config.jax_enable_x64


def test_a_large_ridge_lowers_the_objective_without_failing_the_default_solver():
    tight = mixture.GaussianMixture(3, random_state=0).fit(IRIS)
    options = explicit(
        reg_covar=0.3,
        means_init=tight.means_,
        precisions_init=tight.precisions_,
        tol=1e-9,
        max_iter=999,
    )
    ours = GaussianMixture(**options).fit(IRIS)
    assert ours.converged_
    assert ours.score(IRIS) < tight.score(IRIS) - 1
    assert_close(ours.means_, mixture.GaussianMixture(**options).fit(IRIS).means_, 2e-3)


def test_default_fits_are_no_worse():
    for x in (IRIS, load_wine().data[:, :4]):
        ours, theirs = (
            np.mean([kind(3, random_state=seed).fit(x).score(x) for seed in range(10)])
            for kind in (GaussianMixture, mixture.GaussianMixture)
        )
        assert ours > theirs - 1e-3


def test_many_rows_in_float32_are_scored_as_scikit_learn_scores_them():
    x = np.float32(np.tile(IRIS, (60, 1)))
    ours = GaussianMixture(solver=bem.EM(), **explicit("diag")).fit(x)
    theirs = mixture.GaussianMixture(**explicit("diag")).fit(np.float64(x))
    assert ours.means_.dtype == ours.score_samples(x).dtype == np.float32
    assert_close(ours.score_samples(x), theirs.score_samples(x), 1e-3)
    np.testing.assert_array_equal(ours.predict(x), theirs.predict(x))


def test_pipelines_grids_and_pickles():
    x, _ = clusters(4 * np.c_[TRIANGLE, TRIANGLE], 240, dtype=float)
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    grid = {"gaussianmixture__n_components": [1, 2, 3]}
    search = GridSearchCV(pipeline, grid, cv=KFold(2, shuffle=True, random_state=0)).fit(x)
    assert search.best_params_ == {"gaussianmixture__n_components": 3}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))


def test_weights_warm_starts_and_warnings():
    weights = np.arange(150) % 3
    ours = GaussianMixture(solver=bem.EM(), warm_start=True, **explicit(max_iter=2, tol=0))
    theirs = mixture.GaussianMixture(**explicit(max_iter=4, tol=0))
    for _ in range(2):
        with pytest.warns(ConvergenceWarning, match="did not converge"):
            ours.fit(IRIS, sample_weight=weights)
    with pytest.warns(ConvergenceWarning):
        theirs.fit(np.repeat(IRIS, weights, axis=0))
    assert_close(ours.covariances_, theirs.covariances_, 1e-8)


def test_partial_fit_in_small_batches_nears_the_full_fit():
    x = np.random.default_rng(0).permutation(
        clusters(2 * np.c_[TRIANGLE, TRIANGLE], 3000, dtype=float)[0]
    )
    online = GaussianMixture(3, random_state=0, means_init=2 * np.c_[TRIANGLE, TRIANGLE] + 0.5)
    for batch in np.split(x, 60):
        online = pickle.loads(pickle.dumps(online)).partial_fit(batch)
    assert online.score(x) > mixture.GaussianMixture(3, random_state=0).fit(x).score(x) - 0.04
