"""Site frequency spectra: a pass, reading, streaming, precision, and windows against full EM."""

import gzip
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import comb

import blockem_jax as bem
from benchmarks.harness import clock, isolated, peak_mib, print_header, print_row, time_calls
from blockem_jax import sfs

SHAPES = {(41,): 2_000_000, (81, 21): 400_000, (41, 41): 400_000, (81, 21, 11): 100_000}
INDIVIDUALS, DEPTH, ERROR = 20, 2.0, 0.005
ROUNDS, BATCH, MOST_EPOCHS = 20, 100_000, 100


def numpy_round(cells, tables):
    if len(tables) == 1:
        chance = tables[0] @ cells
        return cells * (tables[0].T @ (1 / chance)) / len(chance), np.log(chance).sum()
    rest = tables[1] if len(tables) == 2 else np.einsum("sa,sb->sab", *tables[1:])
    rest = rest.reshape(len(rest), -1)
    chance = np.einsum("sb,sb->s", tables[0] @ cells.reshape(len(cells), -1), rest)
    pull = tables[0].T @ (rest / chance[:, None])
    return cells * pull.reshape(cells.shape) / len(chance), np.log(chance).sum()


def passes(rng, options):
    print_header(
        "A round on a spectrum, ms",
        "Bins",
        "Sites",
        "blockem_jax",
        "NumPy",
        "Ratio",
        "Cells differ by",
    )
    for shape, n_sites in SHAPES.items():
        tables = tuple(rng.random((n_sites, bins), np.float32) ** 4 for bins in shape)
        start = sfs.Spectrum.uniform(shape)
        rows = bem.prepare(start, tables)

        def baseline(cells=np.asarray(start.probabilities), tables=tables):  # noqa: B008
            for _ in range(ROUNDS):
                cells, _ = numpy_round(cells, tables)
            return cells

        ours = time_calls(
            lambda s=start, r=rows: np.asarray(
                bem.fit(s, r, bem.EM(), max_rounds=ROUNDS, tol=None).model.probabilities
            )
        )
        theirs = time_calls(baseline, lambda: None)
        times = (f"{1e3 * t.seconds / ROUNDS:.1f}" for t in (ours, theirs))
        print_row(
            shape,
            f"{n_sites:,}",
            *times,
            f"{theirs.seconds / ours.seconds:.2f}",
            f"{np.abs(ours.value / theirs.value - 1).max():.0e}",
        )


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
    logs = jnp.log(table) - np.log(comb(bins - 1, np.arange(bins)))[:, None]
    logs = logs - logs.max(axis=0)
    return jnp.where(logs < np.log(1e-9), -jnp.inf, logs).T


def sequence(rng, counts):
    """Log likelihoods of sites with these true counts of derived alleles."""
    copies, varied = np.zeros((INDIVIDUALS, len(counts)), int), np.flatnonzero(counts)
    carriers = rng.permuted(np.arange(2 * INDIVIDUALS) < counts[varied, None], axis=1)
    copies[:, varied] = carriers.reshape(len(varied), INDIVIDUALS, 2).sum(axis=2).T
    reads = (
        rng.poisson(DEPTH * (ERROR + (1 - 2 * ERROR) * share / 2)) for share in (copies, 2 - copies)
    )
    return np.asarray(_likelihoods(*map(np.float32, reads)))


def simulate(folder, rng, n_sites):
    """Two populations' files, and the spectrum that their sites really have."""
    frequency = np.where(rng.random(n_sites) < 0.02, 0.005 ** rng.random(n_sites), 0)
    counts = []
    for name in "ab":
        drifted = rng.beta(9 * frequency + 1e-12, 9 * (1 - frequency) + 1e-12)
        counts.append(own := rng.binomial(2 * INDIVIDUALS, drifted))
        runs = (
            (
                f"chr{at * 20 // n_sites}",
                np.arange(at, at + BATCH),
                sequence(rng, own[at : at + BATCH]),
            )
            for at in range(0, n_sites, BATCH)
        )
        sfs.write_saf(folder / name, runs)
    truth = np.zeros((2 * INDIVIDUALS + 1,) * 2)
    np.add.at(truth, tuple(counts), 1)
    return [folder / name for name in "ab"], truth


def streaming_peak(paths):
    sites = sfs.read_saf(*paths, stream=True)
    seconds, _ = clock(
        lambda: bem.fit(
            sfs.Spectrum.uniform(sites.shape), sites, bem.WindowEM(500, 100), max_rounds=1, tol=None
        )
    )
    return f"{peak_mib():.0f}", f"{seconds:.0f}"


def simulated(rng, options):
    print_header(
        "Reading two populations",
        "Sites",
        "read_saf s",
        "gzip s",
        "Streamed peak MiB",
        "Streamed epoch with set-up, s",
    )
    with tempfile.TemporaryDirectory() as folder:
        for n_sites in (10**6, 10**7):
            paths, truth = simulate(Path(folder), rng, n_sites)
            streamed = isolated(streaming_peak, paths, limit_seconds=900)
            inflating, _ = clock(lambda: [_inflate(path) for path in Path(folder).glob("*.gz")])
            reading, sites = clock(lambda paths=paths: sfs.read_saf(*paths))
            print_row(f"{n_sites:,}", f"{reading:.2f}", f"{inflating:.2f}", *streamed)
    print_header(
        "The error of each solver",
        "Solver",
        "Status",
        "Epochs",
        "Seconds",
        "Sites misplaced",
        "KL from the truth",
    )
    start = sfs.Spectrum.uniform(sites.shape)
    rows = bem.prepare(start, sites)
    solvers = {"WindowEM(500, 100)": bem.WindowEM(500, 100), "EM": bem.EM()}
    for name, solver in solvers.items():
        bem.fit(start, rows, solver, max_rounds=0, tol=None)
        seconds, result = clock(
            lambda solver=solver: bem.fit(start, rows, solver, max_rounds=MOST_EPOCHS)
        )
        counts, seen = result.model.counts(len(sites)), truth > 0
        divergence = np.sum(
            truth[seen] * np.log(truth[seen] / np.maximum(counts[seen], 1e-9))
        ) / len(sites)
        print_row(
            name,
            result.status,
            result.rounds,
            f"{seconds:.1f}",
            f"{np.abs(counts - truth).sum() / 2:.0f}",
            f"{divergence:.1e}",
        )


def _inflate(path):
    with gzip.open(path) as file:
        while file.read(2**22):
            pass


def precision(rng, options):
    """Pooled reads of ten haplotypes at 1e8 sites, in float32 and in float64."""
    bins, chances = (
        np.arange(11),
        np.r_[0.99, 0.01 / np.arange(1, 11) / np.sum(1 / np.arange(1, 11))],
    )
    shown = 0.005 + 0.99 * bins / 10
    x = np.empty((10**8, 11), np.float32)
    for at in range(0, len(x), 10**6):
        depth = rng.poisson(10, 10**6)
        derived = rng.binomial(depth, shown[rng.choice(11, 10**6, p=chances)])
        logs = np.float32(np.c_[derived, depth - derived]) @ np.float32(np.log([shown, 1 - shown]))
        x[at : at + 10**6] = np.exp(logs - logs.max(axis=1, keepdims=True))
    x, fits = jax.device_put(x), []  # one copy fewer, since float64 needs 9 GB more
    for wide in (False, True):
        with jax.enable_x64(wide):
            solver = bem.WindowEM(500, 100)
            result = bem.fit(sfs.Spectrum.uniform(11), x, solver)
            fits.append((int(result.rounds), result.model.counts(len(x))))
    (narrow_epochs, narrow), (wide_epochs, wide) = fits
    print_header(
        "1e8 sites, 99% in one bin",
        "Epochs in float32",
        "In float64",
        "Largest relative difference",
    )
    print_row(narrow_epochs, wide_epochs, f"{np.abs(narrow / wide - 1)[wide > 100].max():.1e}")
