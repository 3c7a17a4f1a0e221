"""Fit the colours of a photo with each engine, beside scikit-learn, and plot the race."""

import time
import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import blockem_jax as bem
from benchmarks import peers, problems

N_COMPONENTS = 32
# scikit-learn needs many minutes to converge here, so it gets this many rounds.
SKLEARN_ROUNDS = 50
PICTURE = Path("build/demo.png")
SOLVERS = {
    "default": None,
    "EM": bem.EM(),
    "BlockEM": bem.BlockEM(),
    "WindowEM": bem.WindowEM(),
}
# Colours are whole numbers. Without this floor, the variance of that rounding, components
# collapse onto single colours and the objective measures little else.
MIN_VARIANCE = 1 / 12


def show(name, seconds, rounds, objective, status):
    print(
        f"{name:<13}{seconds:>8.1f}{rounds:>8}{1e3 * seconds / rounds:>10.1f}"
        f"{objective:>12.4f}  {status}",
        flush=True,
    )


def race_ours(name, start, x, solver):
    options = {"max_rounds": 1000, "tol": 1e-4}
    bem.fit(start, x, solver, max_rounds=2, tol=None)  # compiles
    curve = []
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=bem.ConvergenceWarning):
        result = bem.fit(
            start, x, solver, callback=lambda r: curve.append((r.seconds, r.objective)), **options
        )
    show(
        name,
        time.perf_counter() - began,
        int(result.rounds),
        float(result.objective),
        result.status,
    )
    return np.array(curve)


def race_sklearn(start, x):
    model = peers.sklearn_model(peers.from_mixture(start), max_iter=SKLEARN_ROUNDS, tol=1e-7)
    began = time.perf_counter()
    model.fit(x)
    seconds = time.perf_counter() - began
    show(
        "scikit-learn",
        seconds,
        model.n_iter_,
        model.score(x),
        "converged" if model.converged_ else "not converged",
    )
    return np.c_[np.linspace(0, seconds, model.n_iter_ + 1)[1:], model.lower_bounds_]


def plot(curves):
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    for name, curve in curves.items():
        axes.plot(*curve.T, label=name)
    top = max(curve[:, 1].max() for curve in curves.values())
    axes.set(
        xscale="log",
        ylim=(top - 0.25, top + 0.02),
        xlabel="seconds, after compilation",
        ylabel="log-likelihood a pixel",
        title=f"{N_COMPONENTS} Gaussians fitted to the colours of china.jpg",
    )
    axes.legend()
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=120)
    print(f"\nSaved {PICTURE}.")


def main():
    x = problems.photo_pixels()
    print(
        f"{len(x):,} pixels, {N_COMPONENTS} full Gaussians, one start, on {jax.default_backend()}."
    )
    print("Each solver first compiles for some seconds, which is not counted.\n")
    start = bem.init(
        bem.Gaussian, x, N_COMPONENTS, key=jax.random.key(0), min_variance=MIN_VARIANCE
    )
    print(f"{'':<13}{'seconds':>8}{'rounds':>8}{'ms/round':>10}{'objective':>12}  status")
    curves = {name: race_ours(name, start, x, solver) for name, solver in SOLVERS.items()}
    plot(curves | {"scikit-learn": race_sklearn(start, x)})


if __name__ == "__main__":
    main()
