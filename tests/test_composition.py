"""Products of families, mixtures of unlike families, and mixtures as components."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import blockem_jax as bem
from tests.support import KEY, assert_close, clusters, mixture, same_partition

TRUTH = bem.Mixture(
    [0.4, 0.6],
    bem.Product(
        {
            "visits": bem.Poisson([[1.0], [6.0]]),
            "size": bem.DiagonalGaussian([[0.0, 1.0], [2.0, -1.0]], np.ones((2, 2))),
            "smokes": bem.Bernoulli([[0.0], [0.7]]),
            "region": bem.Categorical([[[0.799, 0.2, 0.001]], [[0.2, 0.799, 0.001]]]),
            "wait": bem.Gamma([[2.0], [5.0]], [[1.0], [1.0]]),
        }
    ),
)
FAMILIES = {key: type(TRUTH.components[key]) for key in TRUTH.components.keys}


@pytest.fixture(scope="module")
def table():
    return jax.device_get(TRUTH.sample(KEY, 9000))


@pytest.fixture(scope="module")
def start(table):
    return bem.init(FAMILIES, table, 2, key=KEY)


def test_a_product_scores_as_scipy_does(table):
    x = {name: np.float64(column)[:, None] for name, column in table.items()}
    joint = (
        np.log(TRUTH.weights)
        + stats.poisson([1, 6]).logpmf(x["visits"][..., 0])
        + stats.norm([[0, 1], [2, -1]]).logpdf(x["size"]).sum(-1)
        + stats.bernoulli([0, 0.7]).logpmf(x["smokes"][..., 0])
        + np.log([[0.799, 0.2], [0.2, 0.799], [0.001, 0.001]])[x["region"].ravel().astype(int)]
        + stats.gamma([2, 5]).logpdf(x["wait"][..., 0])
    )
    assert_close(TRUTH.log_prob(table), logsumexp(joint, axis=1), 1e-5)
    assert TRUTH.n_parameters == 1 + 2 * (1 + 4 + 1 + 2 + 2)


@pytest.mark.parametrize(
    "solver",
    [None, bem.BlockEM(0.5), bem.WindowEM()],
    ids=["default", "BlockEM", "WindowEM"],
)
@pytest.mark.slow
def test_every_solver_fits_a_mixed_table_with_a_rare_category(table, start, solver):
    result = bem.fit(start, table, solver)
    assert result.status == bem.Status.CONVERGED
    assert 0 < result.objective - TRUTH.log_prob(table).mean() < 3e-3
    assert_close(np.sort(result.model.components["visits"].rate[:, 0]), np.array([1, 6]), 0.05)


def test_errors_name_the_part(table, start):
    with pytest.raises(ValueError, match=r"\['visits'\] has -1.0 at row 0.*Poisson takes whole"):
        bem.fit(start, table | {"visits": -np.ones(9000)})
    with pytest.raises(ValueError, match="no part 'wait'"):
        start.predict({name: column for name, column in table.items() if name != "wait"})


@pytest.mark.slow
def test_latent_classes_agree_with_stepmix():
    stepmix = pytest.importorskip("stepmix.stepmix")
    rng = np.random.default_rng(0)
    classes = rng.choice(3, 900, p=[0.5, 0.3, 0.2])
    x = np.c_[
        rng.random((900, 5)) < rng.choice([0.1, 0.9], (3, 5))[classes],
        (classes[:, None] + (rng.random((900, 2)) < 0.25) * rng.integers(3, size=(900, 2))) % 3,
    ].astype(float)
    x[rng.random(x.shape) < 0.1] = np.nan
    parts = {
        "yes": {"model": "binary_nan", "n_columns": 5},
        "choice": {"model": "categorical_nan", "n_columns": 2},
    }
    theirs = stepmix.StepMix(3, measurement=parts, n_init=3, random_state=0, progress_bar=0).fit(x)
    families = {(0, 1, 2, 3, 4): bem.Bernoulli, (5, 6): bem.Categorical}
    ours = bem.fit_restarts(families, x, 3, n_restarts=4, key=KEY, missing=True, tol=1e-7)
    np.testing.assert_allclose(ours.objective, theirs.score(x), atol=1e-5)
    assert_close(np.sort(ours.model.weights), np.sort(theirs.weights_), 1e-3)
    assert same_partition(ours.model.predict(x), theirs.predict(x))
    assert ours.model.n_parameters == theirs.n_parameters


@pytest.mark.slow
def test_unlike_families_share_rows_that_only_one_supports_and_have_their_own_costs():
    rng = np.random.default_rng(0)
    x = np.r_[rng.exponential(8, 2000), rng.laplace(-1, 0.5, 1000)]
    start = bem.Mixture([0.5, 0.5], (bem.Exponential([[1.0]]), bem.Laplace([[0.0]], [[1.0]])))
    joint = np.c_[stats.expon.logpdf(x), stats.laplace.logpdf(x)] + np.log(0.5)
    assert_close(start.log_prob(x), logsumexp(joint, axis=1), 1e-5)
    result = bem.fit(start, x, bem.BlockEM(0.5))
    waits, noise = result.model.components
    assert result.status == bem.Status.CONVERGED
    assert_close(
        [1 / waits.rate[0, 0], noise.location[0, 0], noise.scale[0, 0]], [8, -1, 0.5], 0.05
    )
    receipt = result.history.receipt
    assert_close(receipt.selected_cost, np.asarray(receipt.active) @ [1, 10], 0)


@pytest.mark.slow
def test_init_gives_each_family_its_components():
    x, labels = clusters([0, 30, 60], 600)
    start = bem.init([bem.DiagonalGaussian, bem.Laplace], x, [2, 1], key=KEY)
    assert [group.n_components for group in start.groups] == [2, 1]
    assert same_partition(start.predict(x), labels)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [bem.EM(), bem.BlockEM(1.0)], ids=["EM", "BlockEM"])
def test_mixtures_as_components_follow_the_flat_mixture(solver):
    x, _ = clusters([0, 3, 8, 11], 2000)
    means = np.float32([0.5, 2, 7, 12])
    pairs = jax.vmap(lambda m: bem.Mixture([0.5, 0.5], bem.DiagonalGaussian(m, 0 * m + 1)))
    nested = bem.Mixture([0.5, 0.5], pairs(means.reshape(2, 2, 1)))
    options = {"max_rounds": 6, "tol": None}
    flat = bem.fit(mixture(bem.DiagonalGaussian, means), x, bem.EM(), **options)
    result = bem.fit(nested, x, solver, **options)
    inner = result.model.components
    assert_close(result.history.objective, flat.history.objective, 1e-5)
    assert_close((result.model.weights[:, None] * inner.weights).ravel(), flat.model.weights, 1e-4)
    assert_close(inner.components.mean.reshape(4, 1), flat.model.components.mean, 1e-4)
    assert result.model.n_parameters == flat.model.n_parameters == 11


@pytest.mark.slow
def test_a_single_mixture_beside_a_family_is_sampled_and_fitted():
    inner = mixture(bem.DiagonalGaussian, [0, 5], weights=[0.25, 0.75])
    truth = bem.Mixture([0.8, 0.2], (inner, bem.DiagonalGaussian([[12.0]], [[1.0]])))
    x = np.asarray(truth.sample(KEY, 1000))
    assert_close(np.histogram(x, [-9, 2.5, 8.5, 20])[0] / 1000, np.array([0.2, 0.6, 0.2]), 0.03)
    result = bem.fit(truth, x)
    assert result.status == bem.Status.CONVERGED
    assert_close(result.model, truth, 0.15)
