"""A whole new process, imports and compilation included, beside scikit-learn's."""

import statistics
import subprocess
import sys
import tempfile
from itertools import chain
from typing import NamedTuple

import numpy as np

from benchmarks import problems
from benchmarks.harness import clock, print_header, print_row

# Both print the objective and a count of programs. Given a target, they stop on reaching it.
OURS = """
import sys, numpy as np, jax, blockem_jax as bem
programs = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: programs.append(name))
x, size, floor, *target = np.load(sys.argv[1]), int(sys.argv[2]), *map(float, sys.argv[3:])
start = bem.init(bem.Gaussian, x, size, min_variance=floor or None)
stop = (lambda now: now.objective >= target[0]) if target else None
result = bem.fit(start, x, tol=1e-3, callback=stop)
print(float(result.objective), sum("backend_compile" in name for name in programs))
"""
THEIRS = """
import sys, time, numpy as np
from sklearn.mixture import GaussianMixture
x, size, floor, *target = np.load(sys.argv[1]), int(sys.argv[2]), *map(float, sys.argv[3:])
model, began = GaussianMixture(size, reg_covar=floor or 1e-6, warm_start=True), time.monotonic()
model.fit(x).set_params(max_iter=20, tol=0)
while target and model.lower_bound_ < target[0] and time.monotonic() - began < target[1]:
    model.fit(x)
print(model.lower_bound_, 0)
"""


class Process(NamedTuple):
    seconds: float
    objective: float
    programs: int


def process(script, *arguments, repeats=1):
    command = [sys.executable, "-W", "ignore", "-c", script, *map(str, arguments)]
    runs = [clock(lambda: subprocess.check_output(command, text=True)) for _ in range(repeats)]
    objective, programs = runs[-1][1].split()
    return Process(statistics.median(run[0] for run in runs), float(objective), int(programs))


def _row(name, ours, theirs):
    cells = ((f"{side.seconds:.1f}", f"{side.objective:.4f}") for side in (ours, theirs))
    print_row(name, ours.programs, *chain(*cells), f"{theirs.seconds / ours.seconds:.2f}")


def run(rng, options):
    from sklearn.datasets import load_iris

    names = ("Programs", "blockem_jax s", "Objective", "scikit-learn s", "Objective", "Ratio")
    print_header("A new process, tol=1e-3", "Data", *names)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/x.npy"
        np.save(path, load_iris().data)
        _row("iris, K=3", *(process(script, path, 3, 0, repeats=5) for script in (OURS, THEIRS)))
        np.save(path, problems.photo_pixels())
        photo = (path, 32, 1 / 12)
        ours, theirs = process(OURS, *photo), process(THEIRS, *photo)
        _row("china.jpg, to their stop", process(OURS, *photo, theirs.objective), theirs)
        _row("china.jpg, to our stop", ours, process(THEIRS, *photo, ours.objective, options.limit))
