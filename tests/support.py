"""Data, and answers worked out without the library."""

import contextlib
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import blockem_jax as bem

KEY = jax.random.key(0)
FAMILIES = (bem.Gaussian, bem.DiagonalGaussian, bem.SphericalGaussian)
cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPUs take this path")
every_family = pytest.mark.parametrize("family", FAMILIES)
scale_free_families = pytest.mark.parametrize("family", FAMILIES[:2])


def clusters(centres, n_rows, sd=1.0, seed=0, dtype=np.float32):
    """Rows sorted by cluster, in equal shares, and their labels."""
    centres = np.asarray(centres, float).reshape(len(centres), -1)
    labels = np.arange(n_rows) * len(centres) // n_rows
    noise = np.random.default_rng(seed).normal(size=(n_rows, centres.shape[1]))
    return (centres[labels] + sd * noise).astype(dtype), labels


def mixture(family, means, variance=1.0, weights=None, dtype=np.float32):
    means = np.asarray(means, dtype).reshape(len(means), -1)
    size, dim = means.shape
    spread = {
        bem.Gaussian: np.tile(np.eye(dim), (size, 1, 1)),
        bem.SphericalGaussian: np.ones(size),
    }.get(family, np.ones((size, dim)))
    weights = np.full(size, 1 / size) if weights is None else weights
    return bem.Mixture(np.asarray(weights, dtype), family(means, (variance * spread).astype(dtype)))


TRIANGLE = np.array([[0.0, 0.0], [3.0, 0.5], [1.0, 3.5]])


def overlapping(family=bem.Gaussian, n_rows=3000, seed=0, dtype=np.float32):
    """A poor start, and three overlapping clusters."""
    x, _ = clusters(TRIANGLE, n_rows, seed=seed, dtype=dtype)
    return mixture(family, TRIANGLE * 0.7 + 0.6, 2.0, dtype=dtype), x


def lattice(n_rows, side=10, gap=4.0):
    """A start near clusters on a square grid, each of which overlaps its neighbours."""
    rng = np.random.default_rng(0)
    centres = gap * np.indices((side, side)).reshape(2, -1).T
    x = rng.permutation(clusters(centres, n_rows)[0])
    return mixture(bem.DiagonalGaussian, centres + 0.4 * rng.normal(size=centres.shape)), x


def covariances(components):
    if isinstance(components, bem.Gaussian):
        return np.asarray(components.covariance, float)
    size, dim = components.mean.shape
    return np.asarray(components.variance, float).reshape(size, -1, 1) * np.eye(dim)


def joint(model, x):
    """Log weight plus log density by SciPy, as (rows, components)."""
    x = np.asarray(x, float).reshape(len(x), -1)
    densities = [
        np.atleast_1d(multivariate_normal(mean, covariance).logpdf(x))
        for group in model.groups
        for mean, covariance in zip(np.asarray(group.mean, float), covariances(group), strict=True)
    ]
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(model.weights, float)) + np.transpose(densities)


def objective(model, x, weights=None):
    return np.average(logsumexp(joint(model, x), axis=1), weights=weights)


def posterior(model, x):
    scores = joint(model, x)
    return np.exp(scores - logsumexp(scores, axis=1, keepdims=True))


def maximiser(shares, x, family=bem.Gaussian):
    """The textbook M-step in float64: weights, means and covariance matrices."""
    x = np.asarray(x, float).reshape(len(x), -1)
    means = np.array([np.average(x, axis=0, weights=share) for share in shares.T])
    matrices = np.array([np.atleast_2d(np.cov(x.T, aweights=share, ddof=0)) for share in shares.T])
    identity = np.eye(x.shape[1])
    if family is bem.DiagonalGaussian:
        matrices = matrices * identity
    if family is bem.SphericalGaussian:
        matrices = np.trace(matrices, axis1=1, axis2=2)[:, None, None] / len(identity) * identity
    return shares.sum(axis=0) / shares.sum(), means, matrices


def textbook_em(model, x, n_rounds, weights=None):
    """`n_rounds` of EM in NumPy, from a mixture of diagonal Gaussians."""
    for _ in range(n_rounds):
        shares = posterior(model, x) * (1 if weights is None else weights[:, None])
        mixing, means, matrices = maximiser(shares, x, bem.DiagonalGaussian)
        variances = np.diagonal(matrices, axis1=1, axis2=2)
        model = mixture(bem.DiagonalGaussian, means, variances, mixing)
    return model


def parameters(model):
    return (
        np.asarray(model.weights),
        np.asarray(model.components.mean),
        covariances(model.components),
    )


def assert_close(got, wanted, tolerance):
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True))
    assert pairs
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_finite(tree):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def same_partition(a, b):
    a, b = np.asarray(a).tolist(), np.asarray(b).tolist()
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def fit_from_scratch(family, x, size, solver=None, key=KEY, **options):
    return bem.fit(bem.init(family, x, size, key=key, **options), x, solver, **options)


def slow(*values):
    """A case that `make test` leaves to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def failing_fit(*arguments, match=None, **options):
    with pytest.warns(bem.ConvergenceWarning, match=match):
        return bem.fit(*arguments, **options)


def launch(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    root = Path(__file__).parent.parent
    return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True)


def finish(process):
    """What the process printed, once it has ended well."""
    output, _ = process.communicate(timeout=400)
    assert process.returncode == 0
    return output


@contextlib.contextmanager
def compilations():
    """The names of all programs that JAX compiles meanwhile."""
    names = []

    def note(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
