"""Which estimate of a spectrum is nearest to the simulated truth, and how long each takes."""

import warnings

import numpy as np

import blockem_jax as bem
from benchmarks import sequencing
from benchmarks.harness import clock, print_header, print_row
from blockem_jax import sfs

# The individuals of each population.
ONE, TWO, THREE, FEW = (12,), (8, 12), (4, 5, 4), (5,)
DEPTHS, VARIABLE = (1, 4, 10), 0.05
GRID = [
    *((n, sample, DEPTHS) for n in (10**4, 10**5, 10**6) for sample in (ONE, TWO, THREE)),
    (10**7, ONE, DEPTHS),
    (10**7, TWO, (2,)),
    (10**8, FEW, (2,)),
]


def _cell(start, rows, truth, solver, **options):
    if len(rows) < 10**7:  # past that, compiling is a small part
        bem.fit(start, rows, solver, **options | {"max_rounds": 1})
    seconds, result = clock(lambda: bem.fit(start, rows, solver, **options))
    misplaced = np.abs(result.model.counts(len(rows)) - truth).sum() / 2
    return misplaced, f"{misplaced:,.0f}; {seconds:.2g}{'' if result.converged else '+'}"


def run(rng, options):
    warnings.simplefilter("ignore", bem.ConvergenceWarning)
    names = ("Default", "WindowEM(500, 100)", "Maximum", "Default over the better")
    print_header("Sites in the wrong cell; seconds", "Sites", "Bins", "Depth", *names)
    for n_sites, sample, depths in GRID:
        if not any(part in f"{n_sites:.0e}" for part in options.problems):
            continue
        for depth in depths:
            tables, truth = sequencing.populations(rng, n_sites, sample, depth, VARIABLE)
            start, blank = sfs.Spectrum.uniform(truth.shape), np.zeros(n_sites, np.int8)
            solver, tol = sfs.plan(sfs.Sites(tables, blank, blank, blank, blank, ()))
            given = start, bem.prepare(start, tables), truth
            del tables
            most = 100 if n_sites < 10**7 else 30
            errors, cells = zip(
                _cell(*given, solver, tol=tol),
                _cell(*given, bem.WindowEM(500, 100), max_rounds=most),
                _cell(*given, None, max_rounds=most),
                strict=True,
            )
            bins = " x ".join(map(str, truth.shape))
            print_row(f"{n_sites:.0e}", bins, depth, *cells, f"{errors[0] / min(errors[1:]):.2f}")
