"""Mixtures of hundreds or thousands of components, and of hundreds of columns."""

import warnings

import numpy as np

from benchmarks import problems
from benchmarks.harness import clock, isolated, peak_mib, print_header, print_row
from benchmarks.problems import Shape

SQUAREM_ROUNDS = 60
GRID = 1 / 12  # the variance of rounding to whole numbers


def colour_patches(name, side):
    windows = np.lib.stride_tricks.sliding_window_view(problems.photo(name), (side, side), (0, 1))
    return windows.reshape(-1, 3 * side**2)


def _blobs(dim, size, spread):
    return lambda rng: (
        problems.blobs(Shape(200_000, dim, size, False), rng, spread).x,
        size,
        False,
    )


# Each gives data, K, and whether covariances are full. No default was chosen on these.
PROBLEMS = {
    "flower.jpg pixels, K=256, full": lambda _: (problems.photo_pixels("flower.jpg"), 256, True),
    "flower.jpg pixels, K=1024, full": lambda _: (problems.photo_pixels("flower.jpg"), 1024, True),
    "flower.jpg 2x2 patches, K=256, diagonal": lambda _: (
        colour_patches("flower.jpg", 2),
        256,
        False,
    ),
    "overlapping, D=48 K=400, diagonal": _blobs(48, 400, 0.8),
    "thin mass, D=24 K=300, diagonal": _blobs(24, 300, 0.3),
}

SEEDED = {
    "flower.jpg pixels, full": (
        lambda rng: rng.choice(problems.photo_pixels("flower.jpg"), 50_000, replace=False),
        True,
    ),
    "clusters, D=8, diagonal": (
        lambda rng: problems.blobs(Shape(50_000, 8, 160, False), rng, 3.0).x,
        False,
    ),
}


def _start(x, size, full, seed):
    import jax

    import blockem_jax as bem

    warnings.simplefilter("ignore", bem.ConvergenceWarning)
    family = bem.Gaussian if full else bem.DiagonalGaussian
    return bem.init(family, x, size, key=jax.random.key(seed), min_variance=GRID)


def curve(start, x, solver, n_rounds, target=np.inf):
    """The seconds and the objective after each round, until one passes the `target`."""
    import blockem_jax as bem

    points = []

    def note(now):
        points.append((now.seconds, now.objective))
        return now.objective >= target

    bem.fit(start, x, solver, max_rounds=n_rounds, tol=None, callback=note)
    return np.transpose(points)


def _race(name, seed):
    import blockem_jax as bem

    x, size, full = PROBLEMS[name](np.random.default_rng(seed))
    start = _start(x, size, full, seed)
    curve(start, x, bem.Squarem(), 1)  # compiles
    seconds, objectives = curve(start, x, bem.Squarem(), SQUAREM_ROUNDS)
    curve(start, x, None, 12)
    own, reached = curve(start, x, None, 5 * SQUAREM_ROUNDS, objectives[-1])
    if reached[-1] < objectives[-1]:
        return f"{seconds[-1]:.1f}", f"{own[-1]:.1f}", len(own), "missed"
    return f"{seconds[-1]:.1f}", f"{own[-1]:.1f}", len(own), f"{seconds[-1] / own[-1]:.1f}"


def short_lists(rng, options):
    title = f"To the objective of {SQUAREM_ROUNDS} rounds of Squarem"
    print_header(title, "Problem", "Squarem s", "Default s", "Its rounds", "Ratio")
    for name in (name for name in PROBLEMS if any(part in name for part in options.problems)):
        cells = isolated(_race, name, int(rng.integers(2**31)), limit_seconds=20 * options.limit)
        print_row(name, *([cells] if isinstance(cells, str) else cells))


def optima(rng, options):
    import blockem_jax as bem

    title = f"Final objective less EM's, over {options.seeds} seeds of 50,000 rows, K=160"
    print_header(title, "Problem", "Mean", "Lowest", "Highest", "Share of sparse rounds")
    for name, (make, full) in SEEDED.items():
        leads, shares = [], []
        for _ in range(options.seeds):
            x = make(rng)
            start = _start(x, 160, full, int(rng.integers(2**31)))
            own, plain = (bem.fit(start, x, solver, tol=1e-4) for solver in (None, bem.EM()))
            leads.append(float(own.objective - plain.objective))
            shares.append(1 - np.mean(own.history.objective_exact))
        cells = (f"{summary(leads):+.1e}" for summary in (np.mean, min, max))
        print_row(name, *cells, f"{np.mean(shares):.2f}")


def many_components(rng, options):
    print_header("flower.jpg pixels", "K", "init s", "Median round ms", "Longest round ms")
    x = problems.photo_pixels("flower.jpg")
    for size in (256, 4096):
        seconds, start = clock(lambda size=size: _start(x, size, True, int(rng.integers(2**31))))
        curve(start, x, None, 4)
        rounds = 1e3 * np.diff(curve(start, x, None, 20)[0])
        print_row(size, f"{seconds:.0f}", f"{np.median(rounds):.0f}", f"{rounds.max():.0f}")


def _fit_patches(rank, seed):
    import jax

    import blockem_jax as bem

    warnings.simplefilter("ignore", bem.ConvergenceWarning)
    x = problems.photo_patches(np.random.default_rng(seed), side=28, count=55_000)
    family = bem.LowRankGaussian.using(rank=rank) if rank else bem.DiagonalGaussian
    starting, start = clock(lambda: jax.device_get(bem.init(family, x[:50_000], 100)))
    fitting, result = clock(lambda: bem.fit(start, x[:50_000], max_rounds=20, tol=None))
    held_out = float(result.model.log_prob(x[50_000:]).mean())
    return f"{starting:.0f}", f"{fitting:.0f}", f"{peak_mib():.0f}", f"{held_out:.1f}"


def low_rank(rng, options):
    title = "50,000 grey 28x28 patches, K=100, 20 rounds, with compilation"
    print_header(title, "Rank", "init s", "fit s", "Peak MiB", "Held out")
    seed = int(rng.integers(2**31))
    for rank in (0, 8):
        cells = isolated(_fit_patches, rank, seed, limit_seconds=20 * options.limit)
        print_row(rank, *([cells] if isinstance(cells, str) else cells))
