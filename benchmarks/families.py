"""A round of EM for each family, beside the peers that have it."""

import importlib.util
import warnings

import numpy as np

from benchmarks.harness import Timing, isolated, print_header, print_row, time_calls

ROWS, COLUMNS, COMPONENTS, TRIALS, CATEGORIES = 60_000, 12, 10, 15, 4
ROUNDS = 10


def problem(name, seed, rows=ROWS, dim=COLUMNS, size=COMPONENTS):
    """The data, and the start as the family's constructor takes it."""
    rng = np.random.default_rng(seed)
    z, level = rng.integers(size, size=rows), rng.uniform(0.15, 0.85, (size, dim))
    simplex, ones = rng.dirichlet(np.full(CATEGORIES, 2), (size, dim)), np.ones((size, dim))
    shares, noise = level / level.sum(axis=1, keepdims=True), rng.normal(size=(rows, dim))
    made = {
        "Poisson": lambda: (rng.poisson(9 * level[z]), [9 * level]),
        "Bernoulli": lambda: (rng.random((rows, dim)) < level[z], [level]),
        "Binomial": lambda: (rng.binomial(TRIALS, level[z]), [level]),
        "Categorical": lambda: (
            np.sum(simplex.cumsum(-1)[z, :, :-1] < rng.random((rows, dim, 1)), -1),
            [simplex],
        ),
        "Multinomial": lambda: (rng.multinomial(4 * TRIALS, shares[z]), [shares]),
        "Gamma": lambda: (rng.gamma(3, 1 / level[z]), [3 * ones, level]),
        "Exponential": lambda: (rng.exponential(level[z] ** -2), [level**2]),
        "Laplace": lambda: (rng.laplace(6 * level[z]), [6 * level, ones]),
        "StudentT": lambda: (
            6 * level[z] + noise / rng.gamma(2.5, 0.4, (rows, 1)) ** 0.5,
            [6 * level, ones[:, None] * np.eye(dim), 5 * ones[:, 0]],
        ),
        "LinearRegression": lambda: (
            np.c_[noise, np.sum(9 * level[z] * noise, 1) + rng.normal(size=rows)],
            [9 * level, 0 * ones[:, 0], ones[:, 0]],
        ),
        "DiagonalGaussian, missing": lambda: (
            np.where(rng.random((rows, dim)) < 0.1, np.nan, 6 * level[z] + noise),
            [6 * level, ones],
        ),
        "Gaussian, missing": lambda: (
            np.where(rng.random((rows, dim)) < 0.1, np.nan, 6 * level[z] + noise),
            [6 * level, ones[:, None] * np.eye(dim)],
        ),
    }
    x, start = made[name]()
    return np.float32(x), [np.float32(part) for part in start]


def to_mixture(name, start):
    import blockem_jax as bem

    options = (
        {"missing": True} if "missing" in name else {"trials": TRIALS} if name == "Binomial" else {}
    )
    size = len(start[0])
    return bem.Mixture(
        np.full(size, 1 / size, start[0].dtype), getattr(bem, name.split(",")[0])(*start, **options)
    )


def blockem(name, x, start):
    import blockem_jax as bem

    model = to_mixture(name, start)
    return lambda rounds: np.asarray(
        bem.fit(model, x, bem.EM(), max_rounds=rounds, tol=None).model.weights
    )


def pomegranate(name, x, start):
    import torch
    from pomegranate import distributions
    from pomegranate.gmm import GeneralMixtureModel

    x = torch.tensor(x.astype(np.int64) if name == "Categorical" else x)
    start = [1 / start[0]] if name == "Exponential" else start

    def run(rounds):
        parts = [
            getattr(distributions, name)(*map(torch.tensor, own))
            for own in zip(*start, strict=True)
        ]
        model = GeneralMixtureModel(parts, max_iter=rounds)
        model.tol = -np.inf
        return model.fit(x).priors.numpy()

    return run


def stepmix(name, x, start):
    """It takes no start, so its answer is not compared."""
    from stepmix.stepmix import StepMix

    kind = {"Bernoulli": "binary", "Categorical": "categorical"}.get(name, "gaussian_diag_nan")

    def run(rounds):
        StepMix(len(start[0]), measurement=kind, max_iter=rounds, abs_tol=0, progress_bar=0).fit(x)

    return run


def mixle(name, x, start):
    from mixle import stats

    def component(*own):
        own = [np.float64(part) for part in own]
        if name == "StudentT":
            return stats.MultivariateStudentTDistribution(float(own[2]), *own[:2])
        if name == "Multinomial":
            return stats.IntegerMultinomialDistribution(0, own[0] / own[0].sum())
        column = {
            "Binomial": lambda p: stats.BinomialDistribution(p, TRIALS),
            "Gamma": lambda shape, rate: stats.GammaDistribution(shape, 1 / rate),
            "Exponential": lambda rate: stats.ExponentialDistribution(1 / rate),
        }.get(name) or getattr(stats, f"{name}Distribution")
        return stats.CompositeDistribution([column(*map(float, c)) for c in zip(*own, strict=True)])

    parts = [component(*own) for own in zip(*start, strict=True)]
    first = stats.MixtureDistribution(parts, np.full(len(parts), 1 / len(parts)))
    rows = (
        x.astype(int) if name in ("Poisson", "Binomial", "Multinomial", "Bernoulli") else x
    ).tolist()
    rows = (
        [[cell for cell in enumerate(row) if cell[1]] for row in rows]
        if name == "Multinomial"
        else rows
    )
    encoded = stats.seq_encode(rows, model=first)
    from mixle.inference import seq_estimate

    def run(rounds):
        model = first
        for _ in range(rounds):
            model = seq_estimate(encoded, first.estimator(), model)
        return np.asarray(model.w)

    return run


def numpy(name, table, start):
    """Weighted least squares for each component, since no peer has regression."""
    x, y = np.c_[table[:, :-1], np.ones(len(table), np.float32)], table[:, -1]

    def run(rounds):
        lines, variance, weights = np.c_[start[0], start[1]], start[2], np.ones_like(start[2])
        for _ in range(rounds):
            scores = np.log(weights / variance**0.5)[:, None] - (y - lines @ x.T) ** 2 / (
                2 * variance[:, None]
            )
            shares = np.exp(scores - scores.max(axis=0))
            shares /= shares.sum(axis=0)
            lines = np.array([np.linalg.solve((x.T * r) @ x, (r * y) @ x) for r in shares])
            variance = np.sum(shares * (y - lines @ x.T) ** 2, axis=1) / shares.sum(axis=1)
            weights = shares.mean(axis=1)
        return weights

    return run


RIVALS = {
    "Poisson": (pomegranate, mixle),
    "Bernoulli": (pomegranate, stepmix, mixle),
    "Binomial": (mixle,),
    "Categorical": (pomegranate, stepmix),
    "Multinomial": (mixle,),
    "Gamma": (pomegranate, mixle),
    "Exponential": (pomegranate, mixle),
    "Laplace": (mixle,),
    "StudentT": (mixle,),
    "LinearRegression": (numpy,),
    "DiagonalGaussian, missing": (stepmix,),
    "Gaussian, missing": (),
}


def time_rounds(adapter, name, seed):
    warnings.simplefilter("ignore")
    run = adapter(name, *problem(name, seed))
    return time_calls(lambda: run(ROUNDS), lambda: run(1), budget_seconds=1)


def run(rng, options):
    title = f"A round of EM, N={ROWS:,} D={COLUMNS} K={COMPONENTS}: ms (peak MiB)"
    print_header(title, "Family", "blockem_jax", "Compile s", "Peers", "Ratio", "Weights differ by")
    for name in (name for name in RIVALS if any(part in name for part in options.problems)):
        seed = int(rng.integers(2**31))
        rivals = [
            a
            for a in RIVALS[name]
            if a.__name__ in options.peers and importlib.util.find_spec(a.__name__)
        ]
        ours, *others = (
            isolated(time_rounds, a, name, seed, limit_seconds=options.limit)
            for a in (blockem, *rivals)
        )
        timed = [timing for timing in others if isinstance(timing, Timing)]
        cells = [f"{a.__name__} {_cell(t)}" for a, t in zip(rivals, others, strict=True)]
        ratio = min((t.seconds for t in timed), default=np.nan) / ours.seconds
        gap = max(
            (np.abs(t.value - ours.value).max() for t in timed if t.value is not None),
            default=np.nan,
        )
        print_row(
            name,
            _cell(ours),
            f"{ours.warm_up_seconds:.1f}",
            "; ".join(cells),
            f"{ratio:.1f}",
            f"{gap:.0e}",
        )


def _cell(timing):
    return (
        timing
        if isinstance(timing, str)
        else f"{1e3 * timing.seconds / ROUNDS:.1f} ({timing.peak_mib:.0f})"
    )
