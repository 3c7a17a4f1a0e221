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


def photo_patches(rng, name="china.jpg", side=6, count=60_000):
    """Grey patches, dithered so that flat ones are not exact copies of each other."""
    windows = np.lib.stride_tricks.sliding_window_view(photo(name).mean(axis=2), (side, side))
    rows, columns = (rng.integers(size, size=count) for size in windows.shape[:2])
    patches = windows[rows, columns].reshape(count, -1)
    return patches + rng.random(patches.shape, np.float32)


def few_hard_pairs(rng, size=64, dim=4, rows=200_000, pairs=3, gap=1.5):
    """Clusters that lie well apart, but for a few pairs that overlap."""
    corners = rng.choice(4**dim, size, replace=False)
    centres = 9 * np.transpose(np.unravel_index(corners, (4,) * dim)) + rng.standard_normal(
        (size, dim)
    )
    offsets = rng.standard_normal((pairs, dim))
    centres[:pairs] = centres[-pairs:] + gap * offsets / np.linalg.norm(offsets, axis=1)[:, None]
    start = unit_start(centres + 0.5 * rng.standard_normal(centres.shape), full=True)
    # Unequal shares, which EM is slow to find where clusters overlap.
    return Problem(scatter_around(rng, np.r_[centres, centres[:pairs]], rows), start)


def overlapping_line(rng, rows=1_000_000):
    """Three overlapping Gaussians in one column."""
    labels = rng.choice(3, rows, p=[0.3, 0.45, 0.25])
    x = rng.normal(np.array([-2, 0.5, 3])[labels], np.array([1, 1.2, 0.8])[labels])
    return np.float32(x)[:, None]


def from_kmeans(x, size, rng, full=True):
    """The problem of fitting `x` from the library's default start."""
    import jax

    import blockem_jax as bem
    from benchmarks.peers import from_mixture

    family = bem.Gaussian if full else bem.DiagonalGaussian
    key = jax.random.key(int(rng.integers(2**31)))
    return Problem(x, from_mixture(bem.init(family, x, size, key=key)))


def _gaussian_clusters(rng, shape, spread):
    return from_kmeans(blobs(shape, rng, spread).x, shape.components, rng, shape.full)


# Each maps a NumPy generator to a problem.
TO_CONVERGE = {
    "china.jpg pixels, K=32": lambda rng: from_kmeans(photo_pixels(), 32, rng),
    "china.jpg 6x6 patches, K=12": lambda rng: from_kmeans(photo_patches(rng), 12, rng),
    "overlapping, N=1e6 D=1 K=3": lambda rng: from_kmeans(overlapping_line(rng), 3, rng, False),
    "overlapping, N=2e5 D=4 K=24": lambda rng: _gaussian_clusters(
        rng, Shape(200_000, 4, 24, True), 2.5
    ),
    "few hard, N=2e5 D=4 K=64": few_hard_pairs,
    "many, N=2e5 D=10 K=128 diagonal": lambda rng: _gaussian_clusters(
        rng, Shape(200_000, 10, 128, False), 1.5
    ),
}
# Problems on which no default was chosen.
HELD_OUT = {
    "flower.jpg pixels, K=12": lambda rng: from_kmeans(photo_pixels("flower.jpg"), 12, rng),
    "flower.jpg 4x4 patches, K=20": lambda rng: from_kmeans(
        photo_patches(rng, "flower.jpg", 4, 90_000), 20, rng
    ),
    "overlapping, N=5e4 D=7 K=9": lambda rng: _gaussian_clusters(
        rng, Shape(50_000, 7, 9, True), 0.9
    ),
}


def objective(parameters, x):
    """The mean log-likelihood in float64, by SciPy."""
    from scipy.special import logsumexp
    from scipy.stats import multivariate_normal

    scores = [
        np.log(weight) + multivariate_normal(mean, covariance).logpdf(x)
        for weight, mean, covariance in zip(*(np.float64(a) for a in parameters), strict=True)
    ]
    return float(np.mean(logsumexp(scores, axis=0)))
