"""`NegativeBinomial` and `VonMisesFisher` at their extremes. `test_families` has the rest."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import blockem_jax as bem
from tests.family_cases import CASES
from tests.support import KEY, assert_close, assert_finite, fit_from_scratch, same_partition, slow

RNG = np.random.default_rng(0)


def test_negative_binomial_densities_over_many_magnitudes():
    x = np.r_[0:6, 30, 1000, 100_000].astype(float)[:, None]
    mean, shape = (a.reshape(-1, 1) for a in np.meshgrid([1e-3, 2, 1e3, 1e5], [0.01, 1, 50, 1e6]))
    found = jax.jit(lambda own: own.scores(np.float32(x)))(bem.NegativeBinomial(mean, shape))
    wanted = stats.nbinom(shape, shape / (shape + mean)).logpmf(x.T)
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_counts_that_are_poisson_or_zero_or_missing_or_wild():
    labels = np.arange(600) % 2
    rates = np.where(labels[:, None], [40, 0, 3000], [3, 0, 2000])
    x = np.float32(RNG.poisson(rates))
    x[::7, 2] = np.nan
    result, poisson = (
        bem.fit(bem.init(own, x, 2, missing=True), x) for own in (bem.NegativeBinomial, bem.Poisson)
    )
    assert result.status == bem.Status.CONVERGED
    assert same_partition(result.model.predict(x), labels)
    assert result.objective > poisson.objective - 1e-3
    assert result.model.log_prob([3, 1, 2000]) == -np.inf
    x[0, 0] = 1e7
    result = bem.fit(bem.init(bem.NegativeBinomial, x, 2, missing=True), x)
    assert result.status == bem.Status.CONVERGED
    assert_finite((result.model, result.objective))


def log_peak(dim, kappa):
    """By the power series of the Bessel function, where SciPy's would underflow."""
    order, m = dim / 2 - 1, np.arange(200_000)
    terms = 2 * m * np.log(kappa / 2) - gammaln(m + 1) - gammaln(m + order + 1)
    return kappa + order * np.log(2) - dim / 2 * np.log(2 * np.pi) - logsumexp(terms)


@pytest.mark.parametrize("dim", [slow(2), slow(3), slow(50), 1024])
def test_direction_densities_hold_in_float32(dim):
    kappas = np.array([1e-3, 1, 30, 1e3, 1e5])
    x = np.float32(np.eye(dim)[:1] + RNG.normal(size=(4, dim)) * [[0], [0.002], [0.05], [9]])
    family = bem.VonMisesFisher(np.tile(np.eye(dim)[0], (5, 1)), kappas)
    cosines = x[:, 0] / np.linalg.norm(np.float64(x), axis=1)
    wanted = [log_peak(dim, kappa) + kappa * (cosines - 1) for kappa in kappas]
    np.testing.assert_allclose(jax.jit(lambda own: own.scores(x))(family), wanted, 2e-6, 1e-4)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 3.0), (3, 1e6), (1024, 300.0), (1024, 1e5)])
@pytest.mark.slow
def test_fits_match_scipys_and_samples_have_their_spread(dim, kappa):
    axes = np.eye(dim)[:2] * [[1], [-1]] if dim > 2 else np.eye(2)[:1]
    truth = bem.Mixture(np.full(len(axes), 1 / len(axes)), bem.VonMisesFisher(axes, kappa))
    x = np.float64(truth.sample(KEY, 3000))
    result = fit_from_scratch(bem.VonMisesFisher, np.float32(7 * x), len(axes))
    assert result.status == bem.Status.CONVERGED
    labels, found = np.asarray(result.model.predict(x)), result.model.components
    for number, own in enumerate(np.float64(found.concentration)):
        rows = x[labels == number] / np.linalg.norm(x[labels == number], axis=1)[:, None]
        gap = 1 - np.linalg.norm(rows.mean(axis=0))
        if kappa < 1e6:
            wanted = (log_peak(dim, own * 1.001) - log_peak(dim, own * 0.999)) / (0.002 * own)
        else:
            wanted = 1 / own
        assert gap == pytest.approx(wanted, rel=1e-3)
        assert own == pytest.approx(kappa, rel=0.1)


@pytest.mark.slow
def test_copies_of_one_direction_and_a_row_of_zeros():
    x = np.float32(np.r_[RNG.normal([3, 0, 0], size=(100, 3)), [[-1, 2, 2]] * 30])
    result = fit_from_scratch(bem.VonMisesFisher, x, 2)
    assert result.status == bem.Status.CONVERGED
    assert result.collapsed.tolist() == (result.model.weights < 0.5).tolist()
    x[4] = 0
    with pytest.raises(ValueError, match=r"row 4.*length is neither 0"):
        bem.fit(result.model, x)


@pytest.mark.parametrize("name", ["NegativeBinomial", "VonMisesFisher"])
@pytest.mark.slow
def test_transforms_other_solvers_and_files(name, tmp_path):
    x = CASES[name].rows()
    keys = jax.random.split(KEY, 2)
    results = jax.jit(jax.vmap(lambda key: fit_from_scratch(CASES[name].family, x, 2, key=key)))(
        keys
    )
    start = bem.init(CASES[name].family, x, 2)
    for solver in (bem.BlockEM(), bem.WindowEM(10, 10)):
        assert_close(bem.fit(start, x, solver).objective, results.objective[0], 1e-5)
    bem.save(tmp_path / "fit", results[1].model)
    assert_close(bem.load(tmp_path / "fit"), results[1].model, 0)
