"""Every public operation: called directly, under `jit` and under `vmap`, beside a peer."""

import warnings
from types import SimpleNamespace

import numpy as np

from benchmarks import families, peers, problems
from benchmarks.harness import Timing, isolated, print_header, print_row, time_calls
from benchmarks.problems import Parameters, Problem, Shape

SIZES = {"small": Shape(700, 3, 4, True), "large": Shape(150_000, 6, 11, True)}
ROUNDS, LANES, REPEATS = 10, 3, 8


def setting(size, seed, dtype, spread=2.0):
    x, start = problems.blobs(SIZES[size], seed, spread)
    return Problem(x.astype(dtype), Parameters(*(a.astype(dtype) for a in start)))


def _fit(solver):
    return lambda b, s, x: (
        b.fit(s.model, x, getattr(b, solver)(), max_rounds=ROUNDS, tol=None).objective
    )


def _rounds(g, s):
    return peers.sklearn_model(s.start, max_iter=ROUNDS, tol=0).fit(s.x)


def _refits(g, s):
    rng = np.random.default_rng(0)
    return [
        peers.sklearn_model(s.start, tol=1e-6).fit(rng.choice(s.x, len(s.x)))
        for _ in range(REPEATS)
    ]


def _drop_in(b, s, x):
    from blockem_jax.sklearn import GaussianMixture

    return GaussianMixture(s.size, random_state=0).fit(x).means_


def _scoring(ours, theirs):
    return lambda b, s, x: getattr(s.model, ours)(x), lambda g, s: getattr(s.fitted, theirs)(s.x)


# Ours, of (blockem_jax, setting, data), and scikit-learn's, of (GaussianMixture, setting).
OPERATIONS = {
    "init": (
        lambda b, s, x: b.init(b.Gaussian, x, s.size),
        lambda g, s: g(s.size, max_iter=0).fit(s.x),
    ),
    **{name: (_fit(name), _rounds) for name in ("EM", "Auto", "Squarem", "BlockEM", "WindowEM")},
    "EM, far apart": (_fit("EM"), _rounds),
    "log_prob": _scoring("log_prob", "score_samples"),
    "posterior": _scoring("posterior", "predict_proba"),
    "predict": _scoring("predict", "predict"),
    "sample": (
        lambda b, s, x: s.model.sample(s.key, len(x)) + x[0, 0],
        lambda g, s: s.fitted.sample(len(s.x)),
    ),
    "impute": (lambda b, s, x: b.impute(s.model, x), None),
    "restarts": (
        lambda b, s, x: (
            b.fit_restarts(b.Gaussian, x, s.size, n_restarts=REPEATS, key=s.key, tol=1e-3).objective
        ),
        lambda g, s: g(s.size, n_init=REPEATS).fit(s.x),
    ),
    "bootstrap": (lambda b, s, x: b.bootstrap(s.model, x, REPEATS).replicates.weights, _refits),
    "sweep": (
        lambda b, s, x: (
            b.sweep(b.Gaussian, x, range(1, s.size + 1), n_restarts=1, tol=1e-3).best.objective
        ),
        lambda g, s: [g(size + 1).fit(s.x).bic(s.x) for size in range(s.size)],
    ),
    "stream": (lambda b, s, x: _fit("EM")(b, s, b.Stream(lambda: np.array_split(x, 7))), _rounds),
    "drop-in": (_drop_in, lambda g, s: g(s.size, random_state=0).fit(s.x)),
}
ON_THE_HOST = ("sweep", "stream", "drop-in")
# Batches of batches take long to compile, and show nothing new.
BATCHED_ALREADY = ("restarts", "bootstrap")


def _namespace(name, size, seed, dtype):
    warnings.simplefilter("ignore")
    x, start = setting(size, seed, dtype, 300.0 if "far apart" in name else 2.0)
    return SimpleNamespace(x=x, start=start, size=len(start.weights))


def time_ours(name, size, seed, dtype, modes):
    import jax

    import blockem_jax as bem

    jax.config.update("jax_enable_x64", dtype == np.float64)
    s = _namespace(name, size, seed, dtype)
    s.model, s.key = peers.to_mixture(s.start), jax.random.key(seed)
    if name in families.RIVALS:
        x, start = families.problem(name, seed, *SIZES[size][:3])
        s.x, s.model = x.astype(dtype), families.to_mixture(name, start)
    operation = OPERATIONS.get(name, OPERATIONS["EM"])[0]

    def direct(x):
        return operation(bem, s, x)

    calls = [
        (direct, s.x),
        (jax.jit(direct), s.x),
        (jax.jit(jax.vmap(direct)), np.stack([s.x] * LANES)),
    ]
    modes = min(modes, 1 if name in ON_THE_HOST else 2 if name in BATCHED_ALREADY else 3)
    return [
        time_calls(lambda f=f, x=x: jax.block_until_ready(f(x)) is None, budget_seconds=0.4)
        for f, x in calls[:modes]
    ]


def time_theirs(name, size, seed, dtype):
    from sklearn.mixture import GaussianMixture

    s = _namespace(name, size, seed, dtype)
    s.fitted = peers.sklearn_model(s.start, max_iter=1).fit(s.x[:500])
    return time_calls(lambda: OPERATIONS[name][1](GaussianMixture, s) is None, lambda: None, 0.4)


def run(rng, options):
    dtype = np.float64 if options.float64 else np.float32
    names = [
        name for name in (*OPERATIONS, *families.RIVALS) if any(p in name for p in options.problems)
    ]
    for size in options.sizes:
        print_header(
            f"{SIZES[size]}, {dtype.__name__}: ms a call; fits run {ROUNDS} rounds",
            *(
                "Operation",
                "Direct",
                "jit",
                "vmap, a lane",
                "First call s",
                "Peak MiB",
                "scikit-learn",
                "Ratio",
            ),
        )
        for name in names:
            arguments = (name, size, int(rng.integers(2**31)), dtype)
            ours = isolated(time_ours, *arguments, options.modes, limit_seconds=3 * options.limit)
            if isinstance(ours, str):
                raise SystemExit(f"blockem_jax {ours} on {name}")
            theirs = "-"
            if OPERATIONS.get(name, (None, None))[1]:
                theirs = isolated(time_theirs, *arguments, limit_seconds=options.limit)
            times = [
                f"{1e3 * t.seconds / n:.1f}" for t, n in zip(ours, (1, 1, LANES), strict=False)
            ]
            versus = (theirs, "-")
            if isinstance(theirs, Timing):
                versus = (f"{1e3 * theirs.seconds:.1f}", f"{theirs.seconds / ours[0].seconds:.1f}")
            first = ours[0]
            print_row(
                name,
                *[*times, "-", "-"][:3],
                f"{first.warm_up_seconds:.1f}",
                f"{first.peak_mib:.0f}",
                *versus,
            )
