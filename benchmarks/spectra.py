"""Site frequency spectra: a pass, reading, streaming and precision."""

import gzip
import tempfile
from pathlib import Path

import jax
import numpy as np

import blockem_jax as bem
from benchmarks import sequencing
from benchmarks.harness import clock, isolated, peak_mib, print_header, print_row, time_calls
from blockem_jax import sfs

SHAPES = {
    (11,): 4_000_000,
    (41,): 2_000_000,
    (81, 21): 400_000,
    (41, 41): 400_000,
    (81, 21, 11): 100_000,
}
ROUNDS = 20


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
            paths = sequencing.write(
                Path(folder), sequencing.populations(rng, n_sites, (20, 20), 2)[0]
            )
            streamed = isolated(streaming_peak, paths, limit_seconds=900)
            inflating, _ = clock(lambda: [_inflate(path) for path in Path(folder).glob("*.gz")])
            reading, _ = clock(lambda paths=paths: len(sfs.read_saf(*paths)))
            print_row(f"{n_sites:,}", f"{reading:.2f}", f"{inflating:.2f}", *streamed)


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
