"""Data sets and starting points, in plain NumPy so that every library can take them."""

from typing import NamedTuple

import numpy as np


class Parameters(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray  # (K, D, D), or (K, D) for diagonal

    @property
    def full(self):
        return self.covariances.ndim == 3


class Problem(NamedTuple):
    x: np.ndarray
    start: Parameters


class Shape(NamedTuple):
    rows: int
    columns: int
    components: int
    full: bool

    def __str__(self):
        kind = "full" if self.full else "diagonal"
        return f"N={self.rows:,} D={self.columns} K={self.components} {kind}"


def scatter_around(rng, centres, rows):
    noise = rng.standard_normal((rows, centres.shape[1]), np.float32)
    return noise + centres.astype(np.float32)[rng.integers(len(centres), size=rows)]


def unit_start(means, full):
    size, dim = means.shape
    covariances = np.tile(np.eye(dim), (size, 1, 1)) if full else np.ones((size, dim))
    return Parameters(*(np.float32(a) for a in (np.full(size, 1 / size), means, covariances)))


def blobs(shape, seed, spread=2.0):
    """Unit-variance clusters whose centres have sd `spread`, and a start near them."""
    rng = np.random.default_rng(seed)
    centres = spread * rng.standard_normal((shape.components, shape.columns))
    start = unit_start(centres + 0.3 * rng.standard_normal(centres.shape), shape.full)
    return Problem(scatter_around(rng, centres, shape.rows), start)


def photo(name="china.jpg"):
    from sklearn.datasets import load_sample_image

    return load_sample_image(name).astype(np.float32)


def photo_pixels(name="china.jpg"):
    return photo(name).reshape(-1, 3)


def objective(parameters, x):
    """The mean log-likelihood in float64, by SciPy."""
    from scipy.special import logsumexp
    from scipy.stats import multivariate_normal

    scores = [
        np.log(weight) + multivariate_normal(mean, covariance).logpdf(x)
        for weight, mean, covariance in zip(*(np.float64(a) for a in parameters), strict=True)
    ]
    return float(np.mean(logsumexp(scores, axis=0)))
