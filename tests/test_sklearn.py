"""The drop-in against scikit-learn's own estimator."""

import pickle
import warnings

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
from tests.support import TRIANGLE, assert_close, clusters, slow

IRIS = load_iris().data
PRECISIONS = {
    "full": np.tile(np.eye(4), (3, 1, 1)),
    "tied": np.eye(4),
    "diag": np.ones((3, 4)),
    "spherical": np.ones(3),
}


KINDS = GaussianMixture, mixture.GaussianMixture
unconverged = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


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


@pytest.mark.parametrize("kind", [kind if kind == "full" else slow(kind) for kind in PRECISIONS])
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_default_fits_are_no_worse():
    for x in (IRIS, load_wine().data[:, :4]):
        ours, theirs = (
            np.mean([kind(3, random_state=seed).fit(x).score(x) for seed in range(10)])
            for kind in KINDS
        )
        assert ours > theirs - 1e-3


@pytest.mark.slow
def test_many_rows_in_float32_are_scored_as_scikit_learn_scores_them():
    x = np.float32(np.tile(IRIS, (60, 1)))
    ours = GaussianMixture(solver=bem.EM(), **explicit("diag")).fit(x)
    theirs = mixture.GaussianMixture(**explicit("diag")).fit(np.float64(x))
    assert ours.means_.dtype == ours.score_samples(x).dtype == np.float32
    assert_close(ours.score_samples(x), theirs.score_samples(x), 1e-3)
    np.testing.assert_array_equal(ours.predict(x), theirs.predict(x))


@pytest.mark.slow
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


@pytest.mark.slow
def test_partial_fit_in_small_batches_nears_the_full_fit():
    x = np.random.default_rng(0).permutation(
        clusters(2 * np.c_[TRIANGLE, TRIANGLE], 3000, dtype=float)[0]
    )
    online = GaussianMixture(3, random_state=0, means_init=2 * np.c_[TRIANGLE, TRIANGLE] + 0.5)
    for batch in np.split(x, 60):
        online = pickle.loads(pickle.dumps(online)).partial_fit(batch)
    assert online.score(x) > mixture.GaussianMixture(3, random_state=0).fit(x).score(x) - 0.04


def warm_loop(model, x, between=lambda model: None):
    """The bound after each call, until one converges. The model is pickled between calls."""
    bounds = []
    while not getattr(model, "converged_", False):
        assert len(bounds) < 200
        model = pickle.loads(pickle.dumps(model)).fit(x)
        bounds += model.lower_bounds_
        between(model)
    return model, bounds


@unconverged
@pytest.mark.parametrize("max_iter", [1, 3])
def test_a_warm_loop_of_em_ends_where_scikit_learns_does(max_iter):
    options = explicit(warm_start=True, max_iter=max_iter)
    ours, bounds = warm_loop(GaussianMixture(solver=bem.EM(), **options), IRIS)
    theirs, wanted = warm_loop(mixture.GaussianMixture(**options), IRIS)
    assert_close(bounds, wanted, 1e-8)
    for x in (IRIS, IRIS[::2]):  # one more round confirms a fit, but other rows start it again
        for model in (ours, theirs):
            model.set_params(max_iter=100).fit(x)
        assert (ours.n_iter_ == 1) == (x is IRIS)
        assert ours.converged_
        assert_close(ours.lower_bounds_, theirs.lower_bounds_, 1e-8)


@unconverged
@pytest.mark.slow
def test_a_warm_loop_that_edits_the_fit_ends_where_scikit_learns_does():
    def even_out(model):
        model.weights_[:] = 1 / 3

    options = explicit(warm_start=True, max_iter=1)
    ours, theirs = (warm_loop(kind(**options), IRIS, even_out)[1] for kind in KINDS)
    assert_close(ours, theirs, 1e-8)


@unconverged
def test_warm_rounds_of_the_default_solver_are_those_of_one_fit():
    options = {"n_components": 3, "init_params": "random", "random_state": 1}
    whole = GaussianMixture(**options).fit(IRIS)
    pieces, bounds = warm_loop(GaussianMixture(warm_start=True, max_iter=1, **options), IRIS)
    assert bounds == whole.lower_bounds_
    np.testing.assert_array_equal(pieces.covariances_, whole.covariances_)


@unconverged
def test_a_warm_start_on_other_rows_does_not_use_the_statistics_of_the_last():
    x = IRIS.copy()
    models = [kind(**explicit(warm_start=True, max_iter=1)).fit(x) for kind in KINDS]
    x[:20] += 1
    assert_close(*(model.fit(x).means_ for model in models), 1e-8)


def test_a_fit_that_runs_out_of_rounds_has_not_converged():
    enough = GaussianMixture(**explicit()).fit(IRIS)
    assert enough.converged_
    assert abs(enough.lower_bounds_[-1] - enough.lower_bounds_[-2]) < enough.tol
    with pytest.warns(ConvergenceWarning):
        assert not enough.set_params(max_iter=enough.n_iter_ - 1).fit(IRIS).converged_


def test_twin_components_converge_as_scikit_learns_do():
    ours, theirs = (kind(**explicit(means_init=IRIS[[0, 0, 0]])).fit(IRIS) for kind in KINDS)
    assert ours.converged_
    assert_close(ours.means_, theirs.means_, 1e-8)


def test_the_warning_is_scikit_learns():
    seen = []
    for kind in KINDS:
        with pytest.warns(ConvergenceWarning) as record:
            kind(**explicit(max_iter=1)).fit(IRIS)
        seen.append([(warning.category, str(warning.message)) for warning in record])
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", module=r"sklearn\.mixture")
            kind(**explicit(max_iter=1)).fit(IRIS)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("kind", PRECISIONS)
def test_a_constant_column_meets_the_start_as_given(kind):
    x = np.c_[IRIS[:, :3], np.full(150, 1.5)]  # the starting means differ in that column
    ours = GaussianMixture(solver=bem.EM(), **explicit(kind)).fit(x)
    theirs = mixture.GaussianMixture(**explicit(kind)).fit(x)
    assert_close(ours.lower_bounds_, theirs.lower_bounds_, 1e-8)
    ours.set_params(max_iter=0).fit(x)
    assert_close([ours.means_, ours.precisions_], [IRIS[[0, 60, 120]], PRECISIONS[kind]], 1e-12)


@unconverged
@pytest.mark.parametrize("max_iter", [1, 100])
def test_more_starts_never_score_lower(max_iter):
    options = {"n_components": 4, "init_params": "random", "max_iter": max_iter}
    gains = []
    for seed in range(3):
        fits = [GaussianMixture(n_init=n, random_state=seed, **options) for n in (1, 2, 4)]
        gains.append(
            np.diff([(fit.fit(IRIS).score(IRIS), fit.lower_bound_) for fit in fits], axis=0)
        )
    assert np.min(gains) >= 0
    assert np.max(gains) > 0.01


def test_attributes_set_by_hand_score_many_rows_as_in_scikit_learn():
    x, models = np.tile(IRIS, (67, 1)), [kind(covariance_type="tied") for kind in KINDS]
    for model in models:
        model.weights_, model.means_ = np.array([0.2, 0.3, 0.4]), IRIS[[0, 60, 120]].astype(int)
        model.precisions_cholesky_ = np.tril(np.ones((4, 4)))
    for method in ("score_samples", "predict_proba"):
        assert_close(*(getattr(model, method)(x) for model in models), 1e-10)


@pytest.mark.slow
def test_a_collapse_without_reg_covar_raises_scikit_learns_error():
    x = np.r_[IRIS[:100], np.full((50, 4), 0.0)]
    messages = []
    for kind in KINDS:
        with pytest.raises(ValueError, match="reg_covar") as caught:
            kind(**explicit("diag", reg_covar=0, means_init=x[[0, 60, 120]])).fit(x)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.slow
def test_partial_fit_goes_on_from_attributes_that_were_edited():
    online = GaussianMixture(3, random_state=0).partial_fit(IRIS)
    assert online.partial_fit(IRIS).n_iter_ == 2
    online.means_ += 0.2
    wanted = online.score(IRIS)
    assert_close(online.partial_fit(IRIS).lower_bound_, wanted, 1e-8)
