"""windowEM on overlapping Gaussians in one column: speed, spread and held-out likelihood."""

import warnings

import jax
import numpy as np

import blockem_jax as bem
from benchmarks import peers, problems
from benchmarks.converge import MARGIN
from benchmarks.harness import clock, print_header, print_row

ROW_COUNTS = (10_000, 100_000, 1_000_000)
N_BLOCKS, WINDOWS = 10, (1, 2, 5, 10)
HELD_OUT_ROWS = 1_000_000
MOST_ROUNDS = 400


def seconds_to(target, start, rows, solver):
    for rounds, model in zip(range(MOST_ROUNDS), bem.iterates(start, rows, solver), strict=False):
        if bem.e_step(model, rows)[1] >= target:
            return clock(
                lambda n=rounds: float(
                    bem.fit(start, rows, solver, max_rounds=n, tol=None).objective
                )
            )[0]
    return np.inf


def trial(n_rows, rng, solvers):
    """For each solver: speed-up over EM, two spreads, and its held-out and training leads."""
    x, start = problems.from_kmeans(problems.overlapping_line(rng, n_rows), 3, rng, full=False)
    start = peers.to_mixture(start)
    rows, held_out = (
        bem.prepare(start, x),
        bem.prepare(start, problems.overlapping_line(rng, HELD_OUT_ROWS)),
    )
    maximum = bem.fit(start, rows, tol=1e-8)
    target, reference = maximum.objective - MARGIN, bem.e_step(maximum.model, held_out)[1]
    em_seconds = seconds_to(target, start, rows, bem.EM())
    outcomes = []
    for solver in solvers:
        result = bem.fit(start, rows, solver)
        outcomes.append(
            [
                em_seconds / seconds_to(target, start, rows, solver),
                result.details.spread.components.mean.mean(),
                result.details.window_spread.components.mean.mean(),
                result.objective - maximum.objective,
                bem.e_step(result.model, held_out)[1] - reference,
            ]
        )
    return jax.device_get(outcomes)


def run(rng, options):
    warnings.simplefilter("ignore", bem.ConvergenceWarning)
    seeds = 4 * options.seeds
    solvers = {w: bem.WindowEM(N_BLOCKS, w) for w in WINDOWS} | {"default B, w": bem.WindowEM()}
    print_header(
        f"windowEM with B = {N_BLOCKS}, {seeds} seeds; "
        "likelihoods in 1e-6 nats a row, less the maximum-likelihood fit's",
        *(
            "Rows",
            "w",
            "Speed-up over EM",
            "Spread of block means",
            "Spread of window means",
            "Training",
            "Held out",
        ),
    )
    for n_rows in ROW_COUNTS:
        trials = np.array([trial(n_rows, rng, solvers.values()) for _ in range(seeds)], float)
        for name, (speed, blocks, windows, training, held_out) in zip(
            solvers, trials.transpose(1, 2, 0), strict=True
        ):
            misses = f" ({np.sum(speed == 0)} missed)" if np.any(speed == 0) else ""
            error = held_out.std(ddof=1) / seeds**0.5
            print_row(
                f"{n_rows:,}",
                name,
                f"{np.nanmedian(speed):.1f}{misses}",
                f"{blocks.mean():.4f}",
                f"{windows.mean():.4f}",
                f"{1e6 * training.mean():+.0f}",
                f"{1e6 * held_out.mean():+.0f} ± {1e6 * error:.0f}",
            )
