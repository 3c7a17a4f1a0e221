"""Simulated sites, and spectra worked out in NumPy."""

import numpy as np
from scipy.stats import binom

from blockem_jax import sfs

N_SITES = 6000


def log_likelihoods(n_sites, n_bins, seed=0):
    """Noisy views of mostly monomorphic sites, with -inf outside a band."""
    rng = np.random.default_rng(seed)
    chances = np.r_[3 * np.log(n_bins), 1 / np.arange(1, n_bins)]
    counts = rng.choice(n_bins, n_sites, p=chances / chances.sum())
    shares = 0.01 + 0.98 * np.arange(n_bins) / (n_bins - 1)
    logs = binom.logpmf(rng.binomial(30, shares[counts])[:, None], 30, shares)
    logs -= logs.max(axis=1, keepdims=True)
    return np.float32(np.where(logs < -20, -np.inf, logs))


def write(prefix, logs, version=4, contigs=("chr1", "chr2", "chr3")):
    parts = zip(contigs, np.array_split(logs, len(contigs)), strict=True)
    sfs.write_saf(prefix, [(name, 2 * np.arange(len(own)), own) for name, own in parts], version)
    return f"{prefix}.saf.idx"


def three_populations(folder):
    return [
        write(folder / f"p{n}", log_likelihoods(N_SITES, bins, n), 3 + n % 2)
        for n, bins in enumerate((5, 7, 3))
    ]


def joint(tables):
    """The likelihood of every site in every cell."""
    whole = np.ones(len(tables[0]))
    for table in tables:
        whole = np.einsum("s...,sb->s...b", whole, np.float64(table))
    return whole


def em_rounds(whole, cells, rounds, weights=None):
    flat = whole.reshape(len(whole), -1)
    cells = np.ravel(cells)
    for _ in range(rounds):
        cells = np.average(flat * cells / (flat @ cells)[:, None], axis=0, weights=weights)
    return cells.reshape(whole.shape[1:])
