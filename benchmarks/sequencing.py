"""Simulated low-depth sequencing of related populations."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import comb

from blockem_jax import sfs

ERROR, BATCH = 0.005, 10_000


@jax.jit
def _likelihoods(derived, ancestral):
    """Of each count of derived alleles, from every individual's reads, as ANGSD works them out."""

    def add(sofar, reads):
        shown = jnp.array([ERROR, 0.5, 1 - ERROR])[:, None]
        own = jnp.exp(reads[0] * jnp.log(shown) + reads[1] * jnp.log1p(-shown))
        sofar = sum(ways * own[g] * jnp.roll(sofar, g, axis=0) for g, ways in enumerate((1, 2, 1)))
        return sofar / sofar.max(axis=0), None

    bins = 2 * len(derived) + 1
    table, _ = jax.lax.scan(
        add, jnp.zeros((bins, derived.shape[1])).at[0].set(1), (derived, ancestral)
    )
    table = table / np.float32(comb(bins - 1, np.arange(bins)))[:, None]
    table = table / table.max(axis=0)
    return jnp.where(table < 1e-9, 0, table).T


def sequence(rng, counts, individuals, depth):
    """The likelihoods of sites with these true counts of derived alleles."""
    copies, varied = np.zeros((individuals, len(counts)), int), np.flatnonzero(counts)
    carriers = rng.permuted(np.arange(2 * individuals) < counts[varied, None], axis=1)
    copies[:, varied] = carriers.reshape(len(varied), individuals, 2).sum(axis=2).T
    reads = (
        rng.poisson(depth * (ERROR + (1 - 2 * ERROR) * share / 2)) for share in (copies, 2 - copies)
    )
    return np.asarray(_likelihoods(*map(np.float32, reads)))


def populations(rng, n_sites, individuals, depth, variable=0.02):
    """Each population's likelihoods, and the spectrum that the sites really have."""
    tables = [np.empty((n_sites, 2 * size + 1), np.float32) for size in individuals]
    truth = np.zeros([table.shape[1] for table in tables])
    for at in range(0, n_sites, BATCH):
        frequency = np.where(rng.random(BATCH) < variable, 0.005 ** rng.random(BATCH), 0)
        counts = []
        for table, size in zip(tables, individuals, strict=True):
            drifted, varies = np.zeros(BATCH), frequency > 0
            drifted[varies] = rng.beta(9 * frequency[varies], 9 * (1 - frequency[varies]))
            counts.append(rng.binomial(2 * size, drifted))
            table[at : at + BATCH] = sequence(rng, counts[-1], size, depth)
        np.add.at(truth, tuple(counts), 1)
    return tuple(tables), truth


def write(folder, tables, n_contigs=20):
    paths = [folder / f"population{number}" for number in range(len(tables))]
    for path, table in zip(paths, tables, strict=True):
        parts = enumerate(np.array_split(table, n_contigs))
        with np.errstate(divide="ignore"):
            sfs.write_saf(path, ((f"chr{n}", np.arange(len(own)), np.log(own)) for n, own in parts))
    return paths
