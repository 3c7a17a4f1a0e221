"""Mixing weights that depend on covariates."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, log_expit

import blockem_jax as bem
from tests.support import KEY, assert_close, assert_finite

ITEMS = list("abcde")


def survey(n_rows=600):
    rng = np.random.default_rng(0)
    age, town = rng.normal(45, 12, n_rows), rng.choice(["Ayr", "Bath", "Cork"], n_rows)
    second = rng.random(n_rows) < expit(0.08 * (age - 45) + (town == "Cork"))
    agrees = rng.random((n_rows, 5)) < np.where(second, 0.85, 0.2)[:, None]
    table = pd.DataFrame(np.where(agrees, "yes", "no"), columns=ITEMS)
    return table.mask(rng.random((n_rows, 5)) < 0.1).assign(age=age, town=town)


TABLE = survey()
TERMS = np.c_[TABLE.age, TABLE.town == "Bath", TABLE.town == "Cork"]
ANSWERS = np.where(TABLE[ITEMS].isna(), np.nan, TABLE[ITEMS] == "yes")
OPTIONS = {"covariates": ["age", "town"], "missing": True}


def row_scores(flat):
    odds, logits = flat[0] + TERMS @ flat[1:4], flat[4:].reshape(2, 1, 5)
    items = np.nansum(ANSWERS * log_expit(logits) + (1 - ANSWERS) * log_expit(-logits), axis=2)
    return np.logaddexp(log_expit(-odds) + items[0], log_expit(odds) + items[1])


def flattened(model):
    yes = np.float64(model.components.probabilities[..., 1])
    return np.r_[
        model.membership.intercept[1],
        model.membership.coefficients[1],
        np.log(yes / (1 - yes)).ravel(),
    ]


@pytest.fixture(scope="module")
def result():
    start = bem.init(bem.Categorical, TABLE, 2, **OPTIONS)
    return bem.fit(start, TABLE, covariates=["age", "town"], tol=1e-7)


def test_the_fit_is_the_maximum_that_an_optimiser_finds(result):
    model = result.model
    assert result.status == bem.Status.CONVERGED
    assert model.membership.terms == ("age", "town=Bath", "town=Cork")
    assert model.n_parameters == 14
    assert not np.any(model.membership.coefficients[0])
    assert_close(model.log_prob(TABLE), row_scores(flattened(model)), 1e-5)
    found = minimize(lambda flat: -row_scores(flat).sum(), 0.8 * flattened(model), tol=1e-6)
    assert_close(flattened(model), found.x, 3e-3)
    assert_close(model.weights, model.weights_given(TABLE).mean(axis=0), 1e-3)


def test_covariates_may_come_in_any_form(result):
    model, wanted = result.model, result.model.posterior(TABLE)
    for covariates in (TABLE[["town", "age"]], TERMS, {"age": TABLE.age, "town": TABLE.town}):
        assert_close(model.posterior(TABLE[ITEMS], covariates=covariates), wanted, 1e-6)
    assert_close(model.posterior(TABLE.iloc[3]), wanted[3], 1e-6)


def test_samples_follow_their_covariates(result):
    people = pd.DataFrame({"age": np.repeat([20.0, 70.0], 4000), "town": "Ayr"})
    drawn = result.model.sample(KEY, covariates=people)
    wanted = result.model.weights_given(people) @ result.model.components.probabilities[:, 0, 1]
    assert_close((drawn.a == "yes").groupby(people.age).mean().to_numpy(), wanted[::4000], 0.02)


def test_mistakes_are_named(result):
    model = result.model
    with pytest.raises(
        ValueError,
        match=r"^covariates has nan at row 7, column 'age'\. Drop the row or fill in the value\.$",
    ):
        model.predict(TABLE.assign(age=TABLE.age.mask(TABLE.index == 7)))
    with pytest.raises(ValueError, match="'Derry'"):
        model.predict(TABLE.assign(town="Derry"))
    with pytest.raises(ValueError, match="same number of rows"):
        model.predict(TABLE, covariates=TERMS[:10])
    with pytest.raises(ValueError, match="'agee'"):
        bem.init(bem.Categorical, TABLE, 2, covariates=["agee"])
    with pytest.raises(TypeError, match="Give covariates="):
        model.predict(ANSWERS)
    with pytest.raises(TypeError, match="without covariates"):
        bem.Mixture(model.weights, model.components).predict(TABLE, covariates=TERMS)
    with pytest.raises(ValueError, match="have covariates"):
        bem.fit(model, TABLE, bem.BlockEM())


@pytest.mark.slow
def test_it_matches_stepmix(result):
    from stepmix.stepmix import StepMix

    structural = {"structural": "covariate", "structural_params": {"method": "newton-raphson"}}
    with warnings.catch_warnings(action="ignore"):
        peer = StepMix(
            2, measurement="binary_nan", abs_tol=1e-10, random_state=0, progress_bar=0, **structural
        ).fit(ANSWERS, TERMS)
        assert_close(result.objective, peer.score(ANSWERS, TERMS), 1e-5)


@pytest.mark.slow
def test_restarts_sweeps_the_bootstrap_and_files(result, tmp_path):
    found = bem.sweep(bem.Product, TABLE, [1, 2, 3], **OPTIONS)
    assert found.table["n_parameters"] == [5, 14, 23]
    assert_close(found.best.objective, result.objective, 1e-5)
    moved = bem.fit_restarts(bem.Categorical, TABLE, 2, moves=2, **OPTIONS)
    assert_close(moved.objective, result.objective, 1e-5)
    flat, step = flattened(result.model), 1e-4 * np.eye(14)
    slopes = np.array([row_scores(flat + own) - row_scores(flat - own) for own in step]) / 2e-4
    wanted = np.sqrt(np.diag(np.linalg.inv(slopes @ slopes.T)))[[1, 2, 3, 0]]
    effects = bem.bootstrap(result.model, TABLE, 150).table(prefix="membership")
    assert effects["parameter"][1] == "membership.coefficients[1, town=Bath]"
    np.testing.assert_allclose(effects["standard_error"], wanted, rtol=0.2)
    bem.save(tmp_path / "fit", result)
    assert_close(bem.load(tmp_path / "fit").model.log_prob(TABLE), result.model.log_prob(TABLE), 0)


def experts(n_rows=2000):
    rng = np.random.default_rng(0)
    x = np.float32(rng.uniform(-2, 2, (n_rows, 1)))
    is_right = rng.random(n_rows) < expit(4 * x[:, 0])
    return x, np.float32(np.where(is_right, 2 * x[:, 0], 1 - x[:, 0]) + rng.normal(0, 0.2, n_rows))


@pytest.mark.slow
def test_a_mixture_of_experts_under_transforms_and_other_solvers():
    x, y = experts()

    def fit(key):
        start = bem.init(bem.LinearRegression, (x, y), 2, key=key, covariates=x)
        return bem.fit(start, (x, y), covariates=x)

    best = bem.best(jax.jit(jax.vmap(fit))(jax.random.split(KEY, 3)))
    model = best.model
    assert_close(np.sort(model.components.coefficients[:, 0]), np.array([-1, 2]), 0.03)
    assert abs(model.membership.coefficients[1, 0]) == pytest.approx(4, abs=0.5)
    lines = np.asarray(model.components.mean(x))
    densities = stats.norm(lines, np.sqrt(model.components.variance)).pdf(y[:, None])
    assert_close(
        best.objective, np.log(np.sum(densities * np.array(model.weights_given(x)), 1)).mean(), 1e-5
    )
    plain = bem.Mixture([0.5, 0.5], model.components)
    for solver in (bem.EM(), bem.Squarem(), bem.WindowEM(20, 20)):
        assert_close(bem.fit(plain, (x, y), solver, covariates=x).objective, best.objective, 1e-4)


@pytest.mark.parametrize("kind", ["separating", "redundant", "years", "an outlier"])
@pytest.mark.slow
def test_awkward_covariates(kind):
    rng = np.random.default_rng(0)
    z = np.float32(rng.normal(size=400))
    labels = z > 0 if kind == "separating" else rng.random(400) < expit(z)
    x = np.float32(rng.normal(10 * labels))
    covariates = {
        "separating": np.c_[z, rng.normal(size=(400, 2))],
        "redundant": np.c_[z, 2 * z, 0 * z + 5],
        "years": np.c_[2000 + 10 * z, 1e-6 * z**2, 1e6 * z**3],
        "an outlier": np.c_[np.where(z == z.max(), 1e4, z), rng.normal(size=(400, 2))],
    }[kind]
    start = bem.init(bem.DiagonalGaussian, x, 2, covariates=covariates, labels=labels)
    result = bem.fit(start, x, covariates=covariates)
    assert result.status == bem.Status.CONVERGED
    assert_finite((result.model, result.objective))
    found = np.log(
        np.asarray(result.model.weights_given(covariates))[np.arange(400), 1 * labels]
    ).mean()
    spread = np.std(covariates, axis=0)
    units = np.c_[np.ones(400), (covariates - covariates.mean(0)) / np.where(spread > 0, spread, 1)]
    best = minimize(
        lambda b: -log_expit(np.where(labels, 1, -1) * (units @ b)).mean(), np.zeros(4), tol=1e-9
    )
    assert found == pytest.approx(-best.fun, abs=3e-3 if kind == "separating" else 1e-4)
