"""Many restarts on small data, starts included, beside scikit-learn's `n_init`."""

import warnings

from benchmarks.harness import isolated, print_header, print_row, time_calls
from benchmarks.problems import Shape, blobs

SHAPE, RESTARTS, ROUNDS = Shape(2000, 4, 5, True), 256, 50


def ours(seed):
    import jax

    import blockem_jax as bem

    x, key = blobs(SHAPE, seed).x, jax.random.key(seed)
    options = {"solver": bem.EM(), "max_rounds": ROUNDS, "tol": None, "key": key}
    return time_calls(
        lambda: float(
            bem.fit_restarts(
                bem.Gaussian, x, SHAPE.components, n_restarts=RESTARTS, **options
            ).objective
        )
    )


def sklearn(seed):
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore")
    x = blobs(SHAPE, seed).x

    def fit(n_init):
        model = GaussianMixture(
            SHAPE.components, n_init=n_init, max_iter=ROUNDS, tol=0, random_state=seed
        )
        return model.fit(x).score(x)

    return time_calls(lambda: fit(RESTARTS), lambda: fit(1))


def run(rng, options):
    seed = int(rng.integers(2**31))
    title = f"{RESTARTS} restarts of {ROUNDS} rounds, {SHAPE}"
    print_header(title, "Library", "Seconds", "First call s", "Peak MiB", "Best objective")
    timings = {
        f.__name__: isolated(f, seed, limit_seconds=10 * options.limit) for f in (ours, sklearn)
    }
    for name, t in timings.items():
        print_row(
            name,
            f"{t.seconds:.3f}",
            f"{t.warm_up_seconds:.1f}",
            f"{t.peak_mib:.0f}",
            f"{t.value:.5f}",
        )
    print(f"\nRatio {timings['sklearn'].seconds / timings['ours'].seconds:.0f}.")
