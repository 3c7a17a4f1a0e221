"""Whether CONVERGED is true: what long float64 EM still gains from where each solver stopped."""

import warnings

import jax
import numpy as np

import blockem_jax as bem
from benchmarks.harness import print_header, print_row
from blockem_jax import sfs

ROWS, SEEDS, TOL, LONG_RUN = 3000, 8, 1e-5, 10_000
SOLVERS = {
    "default": bem.Auto(),
    "EM": bem.EM(),
    "Squarem": bem.Squarem(),
    "BlockEM": bem.BlockEM(),
    "WindowEM, w = B": bem.WindowEM(8, 8),
}


def started(family, x, size, rng, **options):
    x = np.float32(x)
    return bem.init(family, x, size, key=jax.random.key(rng.integers(2**31)), **options), x


def gaussians(rng, centres, shares=None):
    centres = np.reshape(centres, (len(centres), -1))
    return centres[rng.choice(len(centres), ROWS, p=shares)] + rng.normal(
        size=(ROWS, centres.shape[1])
    )


def apart(rng):
    return started(bem.Gaussian, gaussians(rng, 5 * rng.normal(size=(4, 2))), 4, rng)


def overlapping(rng):
    return started(bem.Gaussian, gaussians(rng, 2 * rng.normal(size=(4, 2))), 4, rng)


def too_many_components(rng):
    return started(bem.DiagonalGaussian, gaussians(rng, [0.0, 4.0]), 3, rng)


def fast_hides_slow(rng):
    """A close pair that starts with the right mean and variance, and a far cluster that is off."""
    x = np.float32(gaussians(rng, [0.0, rng.uniform(1, 2), 12.0], [0.5, 0.2, 0.3]))
    near, step = x[x < 7], rng.uniform(0.2, 0.5)
    means = [[near.mean() - step], [near.mean() + step], [9.0]]
    variances = [[near.var() - step**2]] * 2 + [[9.0]]
    return bem.Mixture([0.3, 0.3, 0.4], bem.DiagonalGaussian(means, variances)), x


def mostly_missing(rng):
    """The third column is seen in 1% of the rows, so EM moves it a hundred times slower."""
    x = gaussians(rng, [[0.0, 0.0, 0.0], [5.0, 5.0, 1.0]])
    x[rng.random(ROWS) > 0.01, 2] = np.nan
    return started(bem.DiagonalGaussian, x, 2, rng, missing=True)


def heavy_tails(rng):
    x = rng.standard_t(rng.uniform(5, 30), ROWS) + 8 * rng.integers(2, size=ROWS)
    return started(bem.StudentT, x, 2, rng)


def counts(rng):
    x = rng.poisson(rng.choice([1.0, rng.uniform(2, 4), 30.0], ROWS))
    return started(bem.Poisson, x, 3, rng)


def latent_classes(rng):
    chances = rng.uniform(0.1, 0.9, (3, 7))
    x = rng.random((ROWS, 7)) < chances[rng.integers(3, size=ROWS)]
    return started(bem.Bernoulli, x, 3, rng)


def tiny_first_weight(rng):
    start, x = started(bem.DiagonalGaussian, gaussians(rng, [0.0, 3.0, 9.0]), 2, rng)
    means = np.r_[start.components.mean, [[3.0]]]
    variances = np.r_[start.components.variance, [[1.0]]]
    return bem.Mixture(np.r_[start.weights, 1e-12], bem.DiagonalGaussian(means, variances)), x


def low_depth_spectrum(rng):
    """One genotype at each site, from one or two reads."""
    depth, rates = 1 + rng.poisson(0.3, ROWS), np.array([0.002, 0.5, 0.998])
    seen = rng.binomial(depth, rates[rng.choice(3, ROWS, p=[0.98, 0.01, 0.01])])[:, None]
    likelihoods = rates**seen * (1 - rates) ** (depth[:, None] - seen)
    return sfs.Spectrum.uniform(3), np.float32(likelihoods)


PROBLEMS = [
    apart,
    overlapping,
    too_many_components,
    fast_hides_slow,
    mostly_missing,
    heavy_tails,
    counts,
    latent_classes,
    tiny_first_weight,
    low_depth_spectrum,
]


def still_to_gain(model, x, rounds=LONG_RUN):
    with jax.enable_x64(True):
        x = np.float64(x)
        first, last = (bem.fit(model, x, bem.EM(), tol=None, max_rounds=n) for n in (0, rounds))
        return float(last.objective - first.objective)


def cell(cases, solver):
    results = [(bem.fit(start, x, solver, tol=TOL), x) for start, x in cases]
    gaps = [still_to_gain(r.model, x) / TOL for r, x in results if r.converged]
    rounds = np.median([result.rounds for result, _ in results])
    false = sum(gap > 2 for gap in gaps)
    return f"{false} of {len(gaps)}, {max(gaps, default=0):.2g}, {rounds:.0f}"


def run(rng, options):
    print_header(
        "Fits marked CONVERGED with over 2 tol to gain; the most to gain, in tol; median rounds",
        "Problem",
        *SOLVERS,
    )
    for problem in PROBLEMS:
        cases = [problem(rng) for _ in range(SEEDS)]
        has_blocks = bem.BlockEM.supports(cases[0][0])
        with warnings.catch_warnings(action="ignore", category=bem.ConvergenceWarning):
            cells = [
                cell(cases, solver) if has_blocks or name != "BlockEM" else "-"
                for name, solver in SOLVERS.items()
            ]
        print_row(problem.__name__.replace("_", " ").capitalize(), *cells)
        jax.clear_caches()
