"""Every public operation: directly, under `jit` and under `vmap`, beside the fastest peer."""

import tempfile
import warnings
from types import SimpleNamespace

import numpy as np

from benchmarks import families, operation_peers, peers, problems
from benchmarks.harness import isolated, print_header, print_row, time_calls
from benchmarks.operation_peers import REPEATS, ROUNDS
from benchmarks.problems import Parameters, Shape

SIZES = {"small": Shape(900, 4, 5, True), "large": Shape(120_000, 7, 9, True)}
MODES = ("direct", "jit", "vmap")
LANES, BINS = 3, (23, 17)


def setting(name, shape, seed, dtype):
    """The data and the start of an operation, in NumPy."""
    warnings.simplefilter("ignore")
    if name in families.RIVALS:
        x, start = families.problem(name, seed, *shape[:3])
        start = [part.astype(dtype) for part in start]
    else:
        shape = shape._replace(full="diagonal" not in name.lower())
        x, start = problems.blobs(shape, seed, 300.0 if "far apart" in name else 2.0)
        start = Parameters(*(part.astype(dtype) for part in start))
    rng = np.random.default_rng(seed)
    if name == "spectrum":
        x = rng.random((shape.rows, sum(BINS))) ** 4
    if name in STARTED:
        x = STARTED[name][1](x)
    if name == "impute":
        x[rng.random(x.shape) < 0.1] = np.nan
    x = x.astype(dtype)
    tables = [np.ascontiguousarray(part) for part in np.split(x, BINS[:1], axis=1)]
    x = tuple(tables) if name == "spectrum" else x
    return SimpleNamespace(name=name, x=x, start=start, size=shape.components)


def _rounds(b, model, x, solver="EM"):
    return b.fit(model, x, getattr(b, solver)(), max_rounds=ROUNDS, tol=None).objective


def _solver(name):
    return lambda b, s, x: _rounds(b, s.model, x, name)


def _scoring(name):
    return lambda b, s, x: getattr(s.model, name)(x)


def _online(b, s, x):
    online, size = b.OnlineEM(), len(x) // ROUNDS
    state = online.init(s.model, x[:size])
    for number in range(ROUNDS):
        state = online.update(state, x[number * size : (number + 1) * size])
    return state.model


def _gradient(b, s, x):
    import jax

    return jax.grad(lambda x: b.fit(s.model, x).model.weights[0])(x)


def _sweep(**options):
    def run(b, s, x):
        sizes = range(1, s.size + 1)
        return b.sweep(b.Gaussian, x, sizes, n_restarts=1, tol=1e-3, **options).best.objective

    return run


def _spectrum(b, s, x):
    from blockem_jax.sfs import Spectrum

    return _rounds(b, Spectrum(np.ones(BINS, x[0].dtype)), x)


def _drop_in(b, s, x):
    from blockem_jax.sklearn import GaussianMixture

    return GaussianMixture(s.size, random_state=0).fit(x).means_


def _saved(b, s, x):
    with tempfile.TemporaryDirectory() as folder:
        b.save(f"{folder}/model", s.model)
        return b.load(f"{folder}/model")


# Models that start from `init`: the family, and the data made from the clusters.
STARTED = {
    "LowRankGaussian": (lambda b: b.LowRankGaussian.using(rank=2), np.asarray),
    "StructuredGaussian, VEV": (lambda b: b.StructuredGaussian.using(structure="VEV"), np.asarray),
    "NegativeBinomial": (lambda b: b.NegativeBinomial, lambda x: np.floor(np.exp(x / 2))),
    "VonMisesFisher": (lambda b: b.VonMisesFisher, lambda x: x / np.sqrt(np.sum(x**2, 1))[:, None]),
    "HiddenMarkov": (lambda b: b.HiddenMarkov.of(b.DiagonalGaussian), np.asarray),
}
# Each is a function of blockem_jax, the setting and the data.
OPERATIONS = {
    "init": lambda b, s, x: b.init(b.Gaussian, x, s.size),
    **{name: _solver(name) for name in ("EM", "Auto", "Squarem", "BlockEM", "WindowEM")},
    "OnlineEM": _online,
    "e_step, m_step": lambda b, s, x: b.m_step(s.model, b.e_step(s.model, x)[0], x),
    **dict.fromkeys(("EM, far apart", "EM, diagonal", "EM, diagonal, far apart"), _solver("EM")),
    **dict.fromkeys(families.RIVALS, _solver("EM")),
    **dict.fromkeys(STARTED, _solver("EM")),
    "spectrum": _spectrum,
    "stream": lambda b, s, x: _rounds(b, s.model, b.Stream(lambda: np.array_split(x, 7))),
    **{name: _scoring(name) for name in ("log_prob", "posterior", "predict")},
    "sample": lambda b, s, key: s.model.sample(key, len(s.x)),
    "impute": lambda b, s, x: b.impute(s.model, x),
    "condition": lambda b, s, x: b.condition(s.model, {1: x[0, 1]}),
    "grad of a fit": _gradient,
    "restarts": lambda b, s, x: b.fit_restarts(
        b.Gaussian, x, s.size, n_restarts=s.repeats, key=s.key, max_rounds=ROUNDS, tol=None
    ),
    "bootstrap": lambda b, s, x: b.bootstrap(s.model, x, s.repeats, max_rounds=ROUNDS),
    "sweep": _sweep(),
    "sweep, no moves": _sweep(moves=0),
    "drop-in": _drop_in,
    "save, load": _saved,
}
ON_THE_HOST = ("stream", "sweep", "sweep, no moves", "drop-in", "save, load")
# Batches of batches take long to compile, and show nothing new.
BATCHED_ALREADY = ("restarts", "bootstrap")


def time_ours(name, shape, seed, dtype, modes, repeats=REPEATS):
    import jax

    import blockem_jax as bem

    jax.config.update("jax_enable_x64", dtype == np.float64)
    s = setting(name, shape, seed, dtype)
    s.key, s.repeats = jax.random.key(seed), repeats
    is_gaussian = isinstance(s.start, Parameters)
    s.model = peers.to_mixture(s.start) if is_gaussian else families.to_mixture(name, s.start)
    if name in STARTED:
        s.model = bem.init(STARTED[name][0](bem), s.x, s.size)
    given = s.key if name == "sample" else s.x

    def direct(x):
        return OPERATIONS[name](bem, s, x)

    def timed(mode):
        call, x = direct if mode == "direct" else jax.jit(direct), given
        if mode == "vmap":
            call = jax.jit(jax.vmap(direct))
            x = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * LANES), given)
        timing = time_calls(lambda: jax.block_until_ready(call(x)) is None, None, 0.4, most=51)
        return timing._replace(seconds=timing.seconds / (LANES if mode == "vmap" else 1))

    possible = MODES[: 1 if name in ON_THE_HOST else 2 if name in BATCHED_ALREADY else 3]
    return {mode: timed(mode) for mode in possible if mode == "direct" or mode in modes}


def _ours(name, *arguments, options):
    timings = isolated(time_ours, name, *arguments, limit_seconds=5 * options.limit)
    if isinstance(timings, str):
        raise SystemExit(f"blockem_jax {timings} on {name}")
    return timings


def _milliseconds(seconds):
    return f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:,.0f}"


def run(rng, options):
    dtype = np.float64 if options.float64 else np.float32
    names = [name for name in OPERATIONS if any(part in name for part in options.problems)]
    for shape in map(SIZES.get, options.sizes):
        seed = int(rng.integers(2**31))
        fastest = operation_peers.fastest(names, (setting, shape, seed, dtype), options)
        print_header(
            f"{shape}, {dtype.__name__}: ms a call, or a lane; fits run {ROUNDS} rounds",
            *("Operation", *MODES, "First call s", "Peak MiB", "Fastest peer", "Ratio"),
        )
        for name in names:
            ours = _ours(name, shape, seed, dtype, options.modes, options=options)
            direct, versus = ours["direct"], ("-", "-")
            if name in fastest:
                seconds, peer = fastest[name]
                versus = (f"{peer}, {_milliseconds(seconds)}", f"{seconds / direct.seconds:.1f}")
            times = (_milliseconds(ours[mode].seconds) if mode in ours else "-" for mode in MODES)
            print_row(
                name, *times, f"{direct.warm_up_seconds:.1f}", f"{direct.peak_mib:.0f}", *versus
            )


def growth(rng, options):
    """Time and memory at ten times the rows, the components or the restarts."""
    base, seed = Shape(100_000, 5, 8, True), int(rng.integers(2**31))
    tenfold = {
        "rows": (base._replace(rows=10 * base.rows), REPEATS),
        "components": (base._replace(components=10 * base.components), REPEATS),
        "restarts": (base, 10 * REPEATS),
    }
    print_header(f"From {base}: times as long (more MiB at the peak)", "Operation", "ms", *tenfold)
    names = ("init", "EM", "Auto", "BlockEM", "WindowEM", "log_prob", "sample", *BATCHED_ALREADY)
    for name in (name for name in names if any(part in name for part in options.problems)):

        def measure(shape, repeats, name=name):
            return _ours(name, shape, seed, np.float32, (), repeats, options=options)["direct"]

        first, cells = measure(base, REPEATS), []
        for axis, sizes in tenfold.items():
            if axis == "restarts" and name not in BATCHED_ALREADY:
                cells.append("-")
                continue
            more = measure(*sizes)
            growth = more.peak_mib - first.peak_mib
            cells.append(f"{more.seconds / first.seconds:.1f} ({growth:+.0f})")
        print_row(name, _milliseconds(first.seconds), *cells)
