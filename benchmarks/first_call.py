"""A whole new process, imports and compilation included, beside scikit-learn's."""

import statistics
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks import problems
from benchmarks.harness import clock, print_header, print_row

OURS = """
import sys, numpy as np, jax, blockem_jax as bem
programs = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: programs.append(name))
x, size = np.load(sys.argv[1]), int(sys.argv[2])
start = bem.init(bem.Gaussian, x, size, min_variance=float(sys.argv[3]) or None)
print(float(bem.fit(start, x, tol=1e-3).objective), sum("backend_compile" in p for p in programs))
"""
THEIRS = """
import sys, numpy as np
from sklearn.mixture import GaussianMixture
x, size = np.load(sys.argv[1]), int(sys.argv[2])
print(GaussianMixture(size, reg_covar=float(sys.argv[3]) or 1e-6).fit(x).score(x), 0)
"""


def process(script, arguments, repeats):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    runs = [clock(lambda: subprocess.check_output(command, text=True)) for _ in range(repeats)]
    return statistics.median(seconds for seconds, _ in runs), *runs[-1][1].split()


def run(rng, options):
    from sklearn.datasets import load_iris

    print_header(
        "A new process, tol=1e-3",
        "Data",
        "blockem_jax s",
        "Programs",
        "Objective",
        "scikit-learn s",
        "Objective",
    )
    cases = {
        "iris, K=3": (load_iris().data, 3, 0, 3),
        "china.jpg, K=32": (problems.photo_pixels(), 32, 1 / 12, 1),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (x, *settings, repeats) in cases.items():
            np.save(f"{folder}/x.npy", x)
            ours, theirs = (
                process(s, [f"{folder}/x.npy", *settings], repeats) for s in (OURS, THEIRS)
            )
            print_row(
                name,
                f"{ours[0]:.1f}",
                ours[2],
                f"{float(ours[1]):.4f}",
                f"{theirs[0]:.1f}",
                f"{float(theirs[1]):.4f}",
            )
