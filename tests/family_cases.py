"""For each family: a true mixture of two components, and its density by SciPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import blockem_jax as bem

WEIGHTS = np.array([0.35, 0.65])
N_ROWS = 6000


class Free(NamedTuple):
    """A smooth map from any real numbers onto a parameter's space, and its inverse."""

    forward: Callable
    back: Callable


def _unit(a):
    return a / np.linalg.norm(a, axis=-1, keepdims=True)


def _matrix(a):
    return np.tril(a) @ np.tril(a).T


REAL, POSITIVE = Free(np.array, np.array), Free(np.exp, np.log)
UNIT, SIMPLEX = Free(special.expit, special.logit), Free(lambda a: special.softmax(a, -1), np.log)
SPHERE = Free(_unit, np.array)
MATRIX = Free(_matrix, np.linalg.cholesky)


class Case(NamedTuple):
    family: type
    parameters: dict[str, tuple[Free, Any]]
    density: Callable  # of the rows under one component's parameters
    outside: Any = None  # a cell that the family must refuse
    options: dict = {}  # noqa: RUF012
    draw: Callable | None = None  # for families that cannot sample all of a row

    def model(self, dtype=np.float32):
        values = (np.asarray(value, dtype) for _, value in self.parameters.values())
        return bem.Mixture(WEIGHTS.astype(dtype), self.family(*values, **self.options))

    def rows(self):
        if self.draw is None:
            return np.asarray(self.model().sample(jax.random.key(1), N_ROWS))
        rng = np.random.default_rng(1)
        labels = rng.choice(2, N_ROWS, p=WEIGHTS)
        drawn = self.draw(rng, *(np.array(v)[labels] for _, v in self.parameters.values()))
        return jax.tree.map(np.float32, drawn)

    def values(self, model, component):
        return [np.float64(getattr(model.components, name)[component]) for name in self.parameters]

    def joint(self, model, x):
        x = jax.tree.map(np.float64, x)
        densities = [self.density(x, *self.values(model, k)) for k in range(2)]
        return np.log(np.float64(model.weights)) + np.transpose(densities)


def _trials(rng, probability):
    trials = rng.integers(0, 30, N_ROWS)
    return rng.binomial(trials[:, None], probability), trials


def _line(rng, coefficients, intercept, variance):
    x = rng.normal(3, 1, (N_ROWS, 2))
    return x, rng.normal(np.sum(x * coefficients, axis=1) + intercept, np.sqrt(variance))


MEANS = (REAL, [[0, 0], [4, 3]])
MATRICES = (MATRIX, [[[1, 0.5], [0.5, 1]], [[1.5, -0.3], [-0.3, 0.7]]])
SPREADS = (POSITIVE, [[1, 0.5], [0.8, 1.2]])
CASES = {
    "Gaussian": Case(
        bem.Gaussian,
        {"mean": MEANS, "covariance": MATRICES},
        lambda x, *p: stats.multivariate_normal(*p).logpdf(x),
        1e30,
    ),
    "Poisson": Case(
        bem.Poisson,
        {"rate": (POSITIVE, [[1, 12], [7, 4]])},
        lambda x, rate: stats.poisson(rate).logpmf(x).sum(1),
        1.5,
    ),
    "Poisson, large": Case(
        bem.Poisson,
        {"rate": (POSITIVE, [[1e5, 12], [1.01e5, 4]])},
        lambda x, rate: stats.poisson(rate).logpmf(x).sum(1),
        -1,
        draw=lambda rng, rate: rng.poisson(rate),
    ),
    "Binomial": Case(
        bem.Binomial,
        {"probability": (UNIT, [[0.1, 0.7], [0.6, 0.3]])},
        lambda x, p: stats.binom(x[1][:, None], p).logpmf(x[0]).sum(1),
        31,
        draw=_trials,
    ),
    "Bernoulli": Case(
        bem.Bernoulli,
        {"probability": (UNIT, [[0.1, 0.8, 0.2, 0.9, 0.3], [0.8, 0.2, 0.9, 0.3, 0.6]])},
        lambda x, p: stats.bernoulli(p).logpmf(x).sum(1),
        2,
    ),
    "Categorical": Case(
        bem.Categorical,
        {"probabilities": (SIMPLEX, [[[0.7, 0.2, 0.1]] * 4, [[0.1, 0.3, 0.6]] * 4])},
        lambda x, p: np.log(p[np.arange(4), x.astype(int)]).sum(1),
        3,
    ),
    "Multinomial": Case(
        bem.Multinomial,
        {"probabilities": (SIMPLEX, [[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]])},
        lambda x, p: stats.multinomial.logpmf(x, x.sum(1), p / p.sum()),
        0.5,
        {"trials": 20},
    ),
    "Gamma": Case(
        bem.Gamma,
        {"shape": (POSITIVE, [[0.8, 9], [12, 3]]), "rate": (POSITIVE, [[1, 1], [2, 2]])},
        lambda x, shape, rate: stats.gamma(shape, scale=1 / rate).logpdf(x).sum(1),
        0,
    ),
    "Gamma, narrow": Case(
        bem.Gamma,
        {"shape": (POSITIVE, [[1e6, 9], [2e6, 3]]), "rate": (POSITIVE, [[1e3, 1], [1.99e3, 2]])},
        lambda x, shape, rate: stats.gamma(shape, scale=1 / rate).logpdf(x).sum(1),
        -1,
    ),
    "NegativeBinomial": Case(
        bem.NegativeBinomial,
        {"mean": (POSITIVE, [[2, 300], [25, 40]]), "shape": (POSITIVE, [[1.5, 20], [6, 3]])},
        lambda x, mean, r: stats.nbinom(r, r / (r + mean)).logpmf(x).sum(1),
        1.5,
    ),
    "VonMisesFisher": Case(
        bem.VonMisesFisher,
        {
            "direction": (SPHERE, [[0.6, 0.8, 0], [0, -0.6, 0.8]]),
            "concentration": (POSITIVE, [4, 30]),
        },
        lambda x, m, k: stats.vonmises_fisher(_unit(m), float(k)).logpdf(_unit(x)),
        1e30,
    ),
    "Exponential": Case(
        bem.Exponential,
        {"rate": (POSITIVE, [[10, 0.2], [0.5, 3]])},
        lambda x, rate: stats.expon(scale=1 / rate).logpdf(x).sum(1),
        -0.1,
    ),
    "Laplace": Case(
        bem.Laplace,
        {"location": MEANS, "scale": SPREADS},
        lambda x, *p: stats.laplace(*p).logpdf(x).sum(1),
        1e30,
    ),
    "StudentT": Case(
        bem.StudentT,
        {"mean": (REAL, [[0, 0], [7, 5]]), "scale": MATRICES, "df": (POSITIVE, [3, 5])},
        lambda x, *p: stats.multivariate_t(*p[:2], df=float(p[2])).logpdf(x),
        1e30,
    ),
    "LinearRegression": Case(
        bem.LinearRegression,
        {
            "coefficients": (REAL, [[1, -1], [2, 0.5]]),
            "intercept": (REAL, [1, -2]),
            "variance": (POSITIVE, [0.25, 0.5]),
        },
        lambda x, c, b, v: stats.norm(x[0] @ c + b, np.sqrt(v)).logpdf(x[1]),
        1e30,
        draw=_line,
    ),
}


class Gumbel(eqx.Module):
    """A density as a user would write it, for `Learned`."""

    location: jax.Array
    log_scale: jax.Array

    def log_prob(self, row):
        z = (row[0] - self.location) * jnp.exp(-self.log_scale)
        return -z - jnp.exp(-z) - self.log_scale


def gumbel_rows(n_rows=3000):
    rng = np.random.default_rng(0)
    first = rng.random(n_rows) < 0.4
    return np.float32(rng.gumbel(np.where(first, 0, 6), np.where(first, 1, 1.5)))
