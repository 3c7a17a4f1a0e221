"""Mixtures of hundreds or thousands of components, and of hundreds of columns."""

import sys
import warnings
from functools import partial

import numpy as np

from benchmarks import peers, problems
from benchmarks.harness import clock, isolated, peak_mib, print_header, print_row, time_calls
from benchmarks.problems import Shape

SQUAREM_ROUNDS = 60
_PEER_THINNING = 8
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


# Each gives data, K, and whether covariances are full.
PROBLEMS = {
    "flower.jpg pixels, K=256, full": lambda _: (problems.photo_pixels("flower.jpg"), 256, True),
    "flower.jpg pixels, K=1024, full": lambda _: (problems.photo_pixels("flower.jpg"), 1024, True),
    "flower.jpg 2x2 patches, K=256, diagonal": lambda _: (
        colour_patches("flower.jpg", 2),
        256,
        False,
    ),
    "china.jpg 2x2 patches, K=512, diagonal": lambda _: (
        colour_patches("china.jpg", 2),
        512,
        False,
    ),
    "overlapping, D=48 K=400, diagonal": _blobs(48, 400, 0.8),
    "thin mass, D=24 K=300, diagonal": _blobs(24, 300, 0.3),
}

SEEDED = {
    "flower.jpg pixels, N=40,000 K=512, full": (
        lambda rng: rng.choice(problems.photo_pixels("flower.jpg"), 40_000, replace=False),
        512,
        True,
    ),
    "clusters, N=50,000 D=8 K=160, diagonal": (
        lambda rng: problems.blobs(Shape(50_000, 8, 160, False), rng, 3.0).x,
        160,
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


def compiled_curve(*arguments):
    """Any round may be the first to need a program, so the whole fit runs twice."""
    curve(*arguments)
    return curve(*arguments)


def _to_target(start, x, target):
    """The default's seconds and rounds. The seconds are infinite if it never gets there."""
    seconds, reached = compiled_curve(start, x, None, 4 * SQUAREM_ROUNDS, target)
    return seconds[-1] if reached[-1] >= target else np.inf, len(seconds)


def _race(x, size, full, seed):
    import blockem_jax as bem

    start = _start(x, size, full, seed)
    seconds, target = compiled_curve(start, x, bem.Squarem(), SQUAREM_ROUNDS)[:, -1]
    return peers.from_mixture(start), target, seconds, *_to_target(start, x, target)


def _other_version(folder, start, x, target):
    sys.path.insert(0, folder)
    import blockem_jax as bem

    warnings.simplefilter("ignore", bem.ConvergenceWarning)
    family = bem.Gaussian if start.full else bem.DiagonalGaussian
    return _to_target(bem.Mixture(start.weights, family(*start[1:], GRID)), x, target)[0]


def _peer_round(adapter, start, x):
    """Scaled up from a sample, since the peers hold arrays of rows by components."""
    sample = x[::_PEER_THINNING]
    run = adapter(
        problems.Problem(sample + np.random.default_rng(0).random(sample.shape, x.dtype), start)
    )
    return _PEER_THINNING * time_calls(lambda: run(3), most=1).seconds / 3


def short_lists(rng, options):
    title = f"Seconds to the objective of {SQUAREM_ROUNDS} rounds of Squarem (over the default's)"
    others = "Squarem", "The other version", f"{SQUAREM_ROUNDS} rounds of the fastest peer"
    print_header(title, "Problem", "Default", "Its rounds", *others)
    for name in (name for name in PROBLEMS if any(part in name for part in options.problems)):
        x, size, full = PROBLEMS[name](rng)
        seed, apart = int(rng.integers(2**31)), partial(isolated, limit_seconds=10 * options.limit)
        if isinstance(raced := apart(_race, x, size, full, seed), str):
            raise SystemExit(f"blockem_jax {raced} on {name}")
        start, target, squarem, own, n_rounds = raced
        older = options.version and apart(_other_version, options.version, start, x, target)
        rounds = [apart(_peer_round, a, start, x) for a in peers.installed(options.peers).values()]
        fastest = min((own for own in rounds if not isinstance(own, str)), default=np.nan)
        cells = (
            f"{other:.1f} ({other / own:.1f})" if isinstance(other, float) else other
            for other in (squarem, older, SQUAREM_ROUNDS * fastest)
        )
        print_row(name, f"{own:.1f}", n_rounds, *cells)


def optima(rng, options):
    import blockem_jax as bem

    title = f"Final objective less EM's, over {options.seeds} seeds"
    print_header(title, "Problem", "Mean", "Lowest", "Highest", "Share of sparse rounds")
    for name, (make, size, full) in SEEDED.items():
        leads, shares = [], []
        for _ in range(options.seeds):
            x = make(rng)
            start = _start(x, size, full, int(rng.integers(2**31)))
            own, plain = (bem.fit(start, x, solver, tol=1e-4) for solver in (None, bem.EM()))
            leads.append(float(own.objective - plain.objective))
            shares.append(1 - np.mean(own.history.objective_exact))
        cells = (f"{summary(leads):+.1e}" for summary in (np.mean, min, max))
        print_row(name, *cells, f"{np.mean(shares):.2f}")


def many_components(rng, options):
    import jax

    seed = int(rng.integers(2**31))
    print_header("flower.jpg pixels", "K", "init s", "Median round ms", "Mean", "Longest")
    x = problems.photo_pixels("flower.jpg")
    for size in (256, 4096):
        timing = time_calls(lambda size=size: jax.device_get(_start(x, size, True, seed)), most=1)
        start = timing.value
        rounds = 1e3 * np.diff(compiled_curve(start, x, None, 50)[0])
        print_row(
            size,
            f"{timing.seconds:.1f}",
            *(f"{f(rounds):.0f}" for f in (np.median, np.mean, np.max)),
        )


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
