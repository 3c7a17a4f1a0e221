"""Covariates, covariance structures, variational Bayes, counts and directions: a round of each."""

import warnings

import numpy as np

from benchmarks import problems
from benchmarks.harness import print_header, print_row, time_calls

N_ROWS, SIZE = 100_000, 6


def _each_round(fit, fewer, more):
    """In ms. The difference of two lengths leaves out each library's own start."""
    short, long = (
        time_calls(lambda n=n: fit(n), budget_seconds=0.5).seconds for n in (fewer, more)
    )
    return 1e3 * (long - short) / (more - fewer)


def _ours(start, x, **options):
    import blockem_jax as bem

    return _each_round(
        lambda n: float(bem.fit(start, x, bem.EM(), max_rounds=n, tol=None, **options).objective),
        5,
        25,
    )


def _by_scipy(scores, step):
    """A round as users write it: SciPy's densities, and a weighted fit."""
    from scipy.special import softmax

    return 1e3 * time_calls(lambda: step(softmax(scores(), axis=1)), lambda: None, 0.5).seconds


def covariates(rng):
    from stepmix.stepmix import StepMix

    import blockem_jax as bem

    z = rng.normal(size=(N_ROWS, 3))
    labels = np.argmax(z @ rng.normal(size=(3, SIZE)) + rng.gumbel(size=(N_ROWS, SIZE)), axis=1)
    x = np.float64(rng.random((N_ROWS, 20)) < rng.random((SIZE, 20))[labels])
    x[rng.random(x.shape) < 0.1] = np.nan
    options = {
        "measurement": "binary_nan",
        "structural": "covariate",
        "abs_tol": 0,
        "progress_bar": 0,
    }
    start = bem.init(bem.Bernoulli, x, SIZE, covariates=z, missing=True)
    theirs = _each_round(lambda n: StepMix(SIZE, max_iter=n, **options).fit(x, z), 1, 6)
    return _ours(start, x, covariates=z), "StepMix", theirs


def _clusters(rng):
    return problems.blobs(problems.Shape(N_ROWS, 8, SIZE, True), rng, 1.0).x


def structured(rng):
    from sklearn.mixture import GaussianMixture

    import blockem_jax as bem

    x, options = _clusters(rng), {"tol": 0, "init_params": "random_from_data"}
    start = bem.init(bem.StructuredGaussian, x, SIZE, structure="VVE")
    theirs = _each_round(lambda n: GaussianMixture(SIZE, max_iter=n, **options).fit(x), 1, 6)
    return _ours(start, x), "scikit-learn, with no structure", theirs


def variational(rng):
    from sklearn import mixture

    import blockem_jax as bem
    from blockem_jax.sklearn import BayesianGaussianMixture

    x, options = _clusters(rng), {"n_components": SIZE, "tol": 0, "init_params": "random_from_data"}
    ours = _each_round(
        lambda n: BayesianGaussianMixture(max_iter=n, solver=bem.EM(), **options).fit(x), 5, 25
    )
    theirs = _each_round(
        lambda n: mixture.BayesianGaussianMixture(max_iter=n, **options).fit(x), 1, 6
    )
    return ours, "scikit-learn", theirs


def counts(rng):
    from scipy import stats

    import blockem_jax as bem

    means = rng.gamma(2, 10, (SIZE, 8))
    x = rng.negative_binomial(4, 4 / (4 + means[rng.integers(SIZE, size=N_ROWS)]))
    theirs = _by_scipy(
        lambda: stats.nbinom.logpmf(x[:, None], 4, 4 / (4 + means)).sum(axis=2), lambda r: r.T @ x
    )
    return _ours(bem.init(bem.NegativeBinomial, x, SIZE), x), "SciPy, with the shape fixed", theirs


def directions(rng):
    import blockem_jax as bem

    axes = rng.normal(size=(SIZE, 256)).astype(np.float32)
    x = problems.scatter_around(rng, axes, N_ROWS)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    theirs = _by_scipy(lambda: x @ axes.T, lambda r: r.T @ x)
    return _ours(bem.init(bem.VonMisesFisher, x, SIZE), x), "NumPy's two products", theirs


def run(rng, options):
    warnings.simplefilter("ignore")
    print_header(
        f"ms a round, {N_ROWS:,} rows, K={SIZE}",
        "Model",
        "blockem_jax",
        "Peer",
        "Its time",
        "Ratio",
    )
    for case in (covariates, structured, variational, counts, directions):
        ours, peer, theirs = case(rng)
        print_row(case.__name__, f"{ours:.1f}", peer, f"{theirs:.0f}", f"{theirs / ours:.1f}")
