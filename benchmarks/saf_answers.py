"""Check the answers that winsfs and realSFS give on winsfs's sample files.

    python -m benchmarks.saf_answers FOLDER

FOLDER holds samples/ (from the winsfs repository, by Malthe Sebro Rasmussen) and expected/.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import blockem_jax as bem
from benchmarks.harness import print_header, print_row
from blockem_jax import sfs


def total(spectrum, sites):
    return np.sum(np.float64(spectrum.log_prob(sites)))


def windows(sites, epochs):
    ordered = sites[np.argsort(np.arange(len(sites)) % 100, kind="stable")]
    solver = bem.WindowEM(500, 100, shuffle=False, estimate="window")
    return bem.fit(sfs.Spectrum.uniform(sites.shape), ordered, solver, max_rounds=epochs, tol=None)


def misses(folder):
    """For each check: the miss in log-likelihood, that log-likelihood, and the miss in counts."""
    a = sfs.read_saf(folder / "samples/A.saf.idx")
    de = sfs.read_saf(*(folder / f"samples/{name}.banded.saf.idx" for name in "DE"))

    def against(result, sites, name=None, published=None):
        cells = np.nan
        if name:
            counts = sfs.read_spectrum(folder / name, sites.shape)
            cells = np.abs(result.counts(len(sites)) - counts).max()
            published = published or total(sfs.Spectrum(counts), sites)
        return total(result, sites) - published, published, cells

    def given(name, sites, published):
        return against(sfs.Spectrum(sfs.read_spectrum(folder / name)), sites, None, published)

    def maximum(folded):
        return bem.fit(sfs.Spectrum.uniform(a.shape, folded), a, tol=1e-11).model

    plain = bem.fit(sfs.Spectrum.uniform(de.shape), de, bem.EM(), max_rounds=10, tol=None)
    return {
        "A.sfs on A": given("samples/A.sfs", a, -17383.079229),
        "D-E.sfs on D, E": given("samples/D-E.sfs", de, -54685.134529),
        "11 window epochs, A": against(windows(a, 11).model, a, "expected/A.window-11-epochs.sfs"),
        "3 window epochs, D, E": against(
            windows(de, 3).model, de, "expected/D-E.window-3-epochs.sfs"
        ),
        "10 EM rounds, D, E": against(plain.model, de, "expected/D-E.em-10-rounds.realsfs"),
        "Maximum, A": against(maximum(False), a, None, -17377.2144),
        "Folded maximum, A": against(maximum(True), a, "expected/A.folded.realsfs", -16563.924),
    }


def main(folder):
    narrow = misses(folder)
    with jax.enable_x64(True):
        wide = misses(folder)
    columns = (
        "Check",
        "float64 log-likelihood",
        "float64 counts",
        "float32 relative log-likelihood",
    )
    print_header("Differences from the published answers", *columns)
    for name, (miss, _, cells) in wide.items():
        print_row(name, f"{miss:.1e}", f"{cells:.1e}", f"{narrow[name][0] / narrow[name][1]:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
