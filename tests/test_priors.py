"""Fits with priors maximise the log posterior, as SciPy's densities give it."""

import jax
import numpy as np
import pytest
from scipy import stats

import blockem_jax as bem
from tests.support import KEY, assert_close, clusters, mixture, objective, posterior

RNG = np.random.default_rng(0)
REALS, COUNTS = RNG.normal(1, 2, (12, 2)), RNG.integers(3, size=(12, 2))
NIG = bem.NormalInverseGamma(mean=-1.0, strength=2.0, shape=3.0, scale=1.5)


def nig(mean, variance):
    own = stats.norm(-1, np.sqrt(variance / 2)).logpdf(mean).sum()
    return own + stats.invgamma(3, scale=1.5).logpdf(variance).sum()


def niw(means, matrix):
    own = np.sum(stats.multivariate_normal([-1, -1], matrix / 2).logpdf(means))
    return own + stats.invwishart(4, np.diag([1.0, 2.0])).logpdf(matrix)


NIW = bem.NormalInverseWishart(mean=-1.0, strength=2.0, df=4.0, scale=[1.0, 2.0])
# The family with its prior, the data, and the log prior of its first component.
PARTS = {
    "full": (bem.Gaussian.using(prior=NIW), REALS, lambda p: niw(p.mean[0], p.covariance[0])),
    "t": (bem.StudentT.using(prior=NIW), REALS, lambda p: niw(p.mean[0], p.scale[0])),
    "diagonal": (bem.DiagonalGaussian.using(prior=NIG), REALS, lambda p: nig(p.mean, p.variance)),
    "spherical": (bem.SphericalGaussian.using(prior=NIG), REALS, lambda p: nig(p.mean, p.variance)),
    "line": (
        bem.LinearRegression.using(prior=NIG),
        REALS,
        lambda p: nig(p.coefficients, p.variance),
    ),
    "poisson": (
        bem.Poisson.using(prior=bem.GammaPrior(3.0, 2.0)),
        COUNTS,
        lambda p: stats.gamma(3, scale=0.5).logpdf(p.rate).sum(),
    ),
    "exponential": (
        bem.Exponential.using(prior=bem.GammaPrior(3.0, 2.0)),
        COUNTS,
        lambda p: stats.gamma(3, scale=0.5).logpdf(p.rate).sum(),
    ),
    "bernoulli": (
        bem.Bernoulli.using(prior=bem.Beta(2.0, 5.0)),
        COUNTS > 5,
        lambda p: stats.beta(2, 5).logpdf(p.probability).sum(),
    ),
    "categorical": (
        bem.Categorical.using(prior=bem.Dirichlet([2.0, 3.0, 4.0])),
        COUNTS,
        lambda p: np.sum([1, 2, 3] * np.log(p.probabilities)),
    ),
}


@pytest.mark.slow
def test_conjugate_priors_give_the_posterior_mode(x64):
    data = {name: x for name, (_, x, _) in PARTS.items()}
    start = bem.init({name: family for name, (family, _, _) in PARTS.items()}, data, 1)
    fitted = bem.fit(start.freeze("df"), data, bem.EM(), tol=1e-13).model

    def log_prior(model):
        parts = jax.device_get(model.components)
        return sum(density(parts[name]) for name, (_, _, density) in PARTS.items())

    def log_posterior(model):
        return float(model.log_prob(data).sum()) + log_prior(model)

    peak, tried = log_posterior(fitted), 0
    leaves, structure = jax.tree.flatten_with_path(fitted)
    for number, (path, leaf) in enumerate(leaves):
        name = jax.tree_util.keystr(path)
        if any(word in name for word in ("prior", "frozen", "weights", "df")):
            continue
        for step in (-1e-3, 1e-3):
            moved = np.asarray(leaf) * (1 + step)
            if name.endswith("probabilities"):
                moved = np.asarray(leaf) + step * np.array([1, -1, 0])
            changed = [moved if n == number else own for n, (_, own) in enumerate(leaves)]
            model = jax.tree.unflatten(structure, changed)
            assert log_posterior(model) < peak, name
            assert_close(
                model.log_prior() - fitted.log_prior(), log_prior(model) - log_prior(fitted), 1e-9
            )
            tried += 1
    assert tried == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [None, bem.BlockEM(0.4), bem.WindowEM(4, 4)], ids=["default", "BlockEM", "WindowEM"]
)
def test_every_solver_climbs_the_log_posterior_and_leaves_padding_out(solver):
    x, _ = clusters([0, 3], 200)
    means = [[0.5], [2.0], [7.0], [9.0]]
    start = bem.Mixture(
        [0.4, 0.4, 0.2, 0],
        bem.DiagonalGaussian(means, np.ones((4, 1)), prior=NIG),
        prior=bem.Dirichlet(6.0),
    )
    result = bem.fit(start, x, solver, tol=1e-7)
    model, shares = result.model, posterior(result.model, x)[:, :3]
    assert result.status == bem.Status.CONVERGED
    assert (model.weights[3], model.components.mean[3, 0]) == (0, 9)
    assert_close(model.weights[:3], (shares.sum(0) + 5) / 215, 5e-3)
    assert_close(model.components.mean[:3, 0], (x[:, 0] @ shares - 2) / (shares.sum(0) + 2), 0.02)
    assert_close(result.objective, objective(model, x) + model.log_prior() / 200, 1e-5)
    if not isinstance(solver, bem.WindowEM):
        assert np.all(np.diff(result.history.objective) > -2e-6)


@pytest.mark.slow
def test_a_tied_covariance_has_its_prior_once():
    x, _ = clusters([[0, 0], [9, 9]], 20)
    start = bem.init(bem.Gaussian, x, 2, key=KEY, tied=True, prior=NIW)
    labels = np.arange(20) // 10
    parts = jax.device_get(bem.fit(start, x, bem.EM(), labels=labels).model.components)
    means = parts.mean
    offsets = x - np.repeat(means, 10, axis=0)
    scatter = offsets.T @ offsets + np.diag([1, 2]) + 2 * (means + 1).T @ (means + 1)
    assert_close(parts.covariance[1], scatter / (20 + 4 + 2 + 1 + 2), 1e-5)


def test_priors_without_a_mode_or_of_the_wrong_kind_are_refused():
    plain = mixture(bem.DiagonalGaussian, [0, 1])
    with pytest.raises(ValueError, match="concentration is under 1"):
        bem.Mixture(plain.weights, plain.components, prior=bem.Dirichlet(0.5)).log_prob([0.0])
    with pytest.raises(TypeError, match="must be a GammaPrior"):
        bem.Poisson([[1.0]], prior=bem.Beta(1, 1))
