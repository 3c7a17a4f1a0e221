"""One case of every solver, family and model, each beside an answer from NumPy or SciPy.

A check returns its error, and arrays that must come out the same in another process.
"""

import tempfile
from functools import partial

import jax
import numpy as np
from scipy import optimize, stats
from scipy.special import logsumexp, softmax
from sklearn.decomposition import FactorAnalysis

import blockem_jax as bem
from benchmarks import peers, problems
from benchmarks.problems import Shape
from blockem_jax import sfs
from tests.family_cases import CASES, Gumbel, gumbel_rows

# In standard deviations for means, as a share for variances, and in nats a row for objectives.
# One pass of TF32 would miss it.
MOST_ERROR = 2e-3


def gaussian_round(shape, spread, batched=False):
    """The largest miss of one EM round, against NumPy in float64."""
    x, start = problems.blobs(shape, 0, spread)
    model = peers.to_mixture(start)

    def one_round(model):
        return bem.fit(model, x, bem.EM(), max_rounds=1, tol=None).model

    if batched:
        lanes = jax.vmap(one_round)(jax.tree.map(lambda leaf: np.stack([leaf] * 3), model))
        fitted = peers.from_mixture(jax.tree.map(lambda leaf: leaf[2], lanes))
    else:
        fitted = peers.from_mixture(one_round(model))
    x, worst = np.float64(x), 0.0
    parts = zip(*map(np.float64, start[1:]), strict=True)
    scores = [stats.multivariate_normal(*own).logpdf(x) for own in parts]
    for shares, mean, spread in zip(softmax(scores, axis=0), *fitted[1:], strict=True):
        wanted = shares @ x / shares.sum()
        variance = shares @ (x - wanted) ** 2 / shares.sum()
        own = np.diagonal(spread) if start.full else spread
        worst = np.max([worst, *np.abs(mean - wanted) / variance**0.5, *np.abs(own / variance - 1)])
    return worst, fitted


def _miss(result, objective, at_least):
    """How far a result's objective is from its true one, or falls short of `at_least`."""
    error = max(abs(float(result.objective) - objective), at_least - objective)
    return (error if result.converged else np.inf), result.model


def family(name):
    case = CASES[name]
    x, result = case.rows(), bem.fit(case.model(), case.rows(), bem.EM())
    found, true = (logsumexp(case.joint(m, x), 1).mean() for m in (result.model, case.model()))
    return _miss(result, found, true)


def gaussian_fit(fit):
    """`fit(start, x)` beside scikit-learn's converged objective."""
    x, start = problems.blobs(Shape(60_000, 3, 8, True), 2, 4.0)
    best = peers.sklearn_model(start, tol=1e-6, max_iter=1000).fit(x).score(x)
    result = fit(peers.to_mixture(start), x)
    return _miss(result, problems.objective(peers.from_mixture(result.model), x), best)


def _restarts(start, x):
    return bem.fit_restarts(
        bem.Gaussian, x, 8, n_restarts=8, key=jax.random.key(0), solver=bem.EM()
    )


def _streamed(start, x):
    return bem.fit(start, bem.Stream(lambda: iter(np.array_split(x, 7))), bem.EM())


def _resumed(start, x):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = bem.Checkpoint(f"{folder}/fit")
        bem.fit(start, x, bem.EM(), max_rounds=2, tol=None, checkpoint=checkpoint)
        return bem.fit(start, x, bem.EM(), checkpoint=checkpoint)


def online():
    x, start = problems.blobs(Shape(80_000, 3, 4, False), 0, 6.0)
    solver, chunks = bem.OnlineEM(window=8), np.split(x, 8)
    state = solver.init(peers.to_mixture(start), chunks[0])
    for chunk in 2 * chunks:
        state = solver.update(state, chunk)
    best = peers.sklearn_model(start, tol=1e-6).fit(x).score(x)
    return abs(best - problems.objective(peers.from_mixture(state.model), x)), state.model


def missing_values():
    x, start = problems.blobs(Shape(20_000, 3, 1, True), 0)
    x[::3, 0] = np.nan
    result = bem.fit(bem.Mixture([1.0], bem.Gaussian(*start[1:], missing=True)), x, bem.EM())
    mean, matrix = (np.float64(own[0]) for own in peers.from_mixture(result.model)[1:])
    whole = stats.multivariate_normal(mean, matrix).logpdf(np.delete(x, np.s_[::3], 0))
    holed = stats.multivariate_normal(mean[1:], matrix[1:, 1:]).logpdf(x[::3, 1:])
    return _miss(result, np.r_[whole, holed].mean(), -np.inf)


def wide_product():
    rng = np.random.default_rng(0)
    x = {"word": rng.integers(500, size=50_000), "count": rng.poisson(3, 50_000)}
    words = bem.Categorical(np.full((1, 1, 500), 1 / 500))
    start = bem.Mixture([1.0], bem.Product({"word": words, "count": bem.Poisson([[1.0]])}))
    result = bem.fit(start, x, bem.EM())
    best = stats.poisson(x["count"].mean()).logpmf(x["count"]).mean()
    best -= stats.entropy(np.bincount(x["word"]))
    return _miss(result, best, best)


def low_rank():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(rng.normal(size=(20_000, 3)) @ rng.normal(size=(3, 100))))
    result = bem.fit(bem.init(bem.LowRankGaussian.using(rank=3), x, 1), x, bem.EM())
    best = FactorAnalysis(3, tol=1e-6, svd_method="lapack").fit(np.float64(x)).score(np.float64(x))
    return _miss(result, best, best)


def learned():
    x = gumbel_rows()
    result = bem.fit(bem.Mixture([1.0], bem.Learned([Gumbel(1.0, 1.0)])), x, bem.EM())
    best = stats.gumbel_r(*stats.gumbel_r.fit(x)).logpdf(x).mean()
    return _miss(result, best, best)


def spectrum():
    rng = np.random.default_rng(0)
    table = np.float32(stats.norm.pdf(rng.normal(rng.choice(3, 30_000))[:, None], np.arange(3)))
    result = bem.fit(sfs.Spectrum.uniform(3), table)
    best = -optimize.minimize(lambda a: -np.log(table @ softmax(a)).mean(), np.zeros(3)).fun
    return _miss(result, np.log(table @ np.float64(result.model.probabilities)).mean(), best)


def chain():
    emissions = bem.DiagonalGaussian([[0.0], [2.5]], [[1.0], [0.5]])
    truth = bem.HiddenMarkov([0.7, 0.3], [[0.9, 0.1], [0.2, 0.8]], emissions)
    x = np.asarray(truth.sample(jax.random.key(0), 5000)[0].x)
    result = bem.fit(truth, x, bem.EM())
    model = jax.tree.map(np.float64, result.model)
    belief, total = model.initial, 0.0
    for emitted in stats.norm.pdf(x, model.emissions.mean.T, model.emissions.variance.T**0.5):
        total += np.log(belief @ emitted)
        belief = belief * emitted / (belief @ emitted) @ model.transition
    return _miss(result, total / len(x), -np.inf)


def checks():
    """By name, the slowest to compile first."""
    solvers = {
        "BlockEM": bem.BlockEM(0.25),
        "Auto": bem.Auto(),
        "WindowEM": bem.WindowEM(8, 8),
        "Squarem": bem.Squarem(),
    }
    fits = {name: partial(bem.fit, solver=solver) for name, solver in solvers.items()}
    fits = {"restarts": _restarts, **fits, "stream": _streamed, "checkpoint": _resumed}
    found = {name: partial(gaussian_fit, fit) for name, fit in fits.items()}
    found["round on tensor cores"] = partial(gaussian_round, Shape(50_001, 48, 96, False), 2.0)
    for kind in ("diagonal", "full"):
        shape = Shape(200_001, 12, 4, kind == "full")
        for kernel, spread in (("fast", 8.0), ("centred", 3000.0)):
            found[f"{kind} round, {kernel}"] = partial(gaussian_round, shape, spread)
        found[f"{kind} round, vmap"] = partial(gaussian_round, shape, 8.0, batched=True)
    found |= {name: partial(family, name) for name in CASES}
    others = (online, missing_values, wide_product, low_rank, learned, spectrum, chain)
    return found | {check.__name__.replace("_", " "): check for check in others}


def run(name):
    error, arrays = checks()[name]()
    return float(error), [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(arrays)]
