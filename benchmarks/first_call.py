"""Whole new processes, imports and compilation included, beside scikit-learn's."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from typing import NamedTuple

import numpy as np

from benchmarks import peers, problems
from benchmarks.harness import clock, print_header, print_row

# Each script prints the objective that it reached.
START = "import sys, numpy as np\nx, *given = np.load(sys.argv[1]), *map(float, sys.argv[2:])\n"
OURS = """
import blockem_jax as bem
size, floor, *target = given
start = bem.init(bem.Gaussian, x, int(size), min_variance=floor or None)
stop = (lambda now: now.objective >= target[0]) if target else None
print(float(bem.fit(start, x, callback=stop).objective))
"""
THEIRS = """
from sklearn.mixture import GaussianMixture
print(GaussianMixture(int(given[0]), reg_covar=given[1] or 1e-6).fit(x).lower_bound_)
"""
GRID = """
from {} import GaussianMixture
from sklearn.model_selection import GridSearchCV
grid = dict(n_components=range(1, 7), covariance_type=["full", "tied", "diag", "spherical"])
print(GridSearchCV(GaussianMixture(n_init=4, random_state=0), grid).fit(x).best_score_)
"""
GROUPS = """
import jax, psutil, blockem_jax as bem
names = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: names.append(name))
for rows in (x[:n] for n in range(1000, 5000, 20)):
    bem.fit(bem.init(bem.Gaussian, rows, 3), rows).model.predict(rows)
me = psutil.Process()
print(sum("backend_compile" in name for name in names), len(me.memory_maps(False)))
"""


class Process(NamedTuple):
    seconds: float
    printed: list[float]


def process(script, x, *arguments, kept="off", limit_seconds=None):
    """The finished process, or a string that says why there is none."""
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, x)
        command = [sys.executable, "-W", "ignore", "-c", START + script, file.name]
        variables = os.environ | {"BLOCKEM_JAX_CACHE": kept}
        command += map(str, arguments)
        try:
            seconds, text = clock(
                lambda: subprocess.check_output(command, env=variables, timeout=limit_seconds)
            )
        except subprocess.TimeoutExpired:
            return "timed out"
        except subprocess.CalledProcessError:
            return "failed"
    return Process(seconds, list(map(float, text.split())))


def race(name, ours, theirs, x, other, arguments=(), chase=False, repeats=1):
    """A first process on `x`, and a later one on `other`, each beside scikit-learn's."""
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as kept:
            for data in (x, other):
                peer = process(theirs, data, *arguments)
                runs.append(
                    (process(ours, data, *arguments, *peer.printed[:chase], kept=kept), peer)
                )
    for turn, when in enumerate(("first", "later")):
        sides = list(zip(*runs[turn::2], strict=True))
        seconds = [statistics.median(run.seconds for run in side) for side in sides]
        cells = (
            f"{s:.1f} s, {side[0].printed[0]:.4f}" for s, side in zip(seconds, sides, strict=True)
        )
        print_row(f"{name}, {when}", *cells, f"{seconds[0] / seconds[1]:.2f}")


def blobs(rng, rows, columns):
    return np.float64(problems.blobs(problems.Shape(rows, columns, 3, True), rng).x)


def run(rng, options):
    names = ("Job", "blockem_jax", "scikit-learn", "Times as long")
    print_header("A new process: seconds and objective", *names)
    race("180 rows, K=3", OURS, THEIRS, blobs(rng, 180, 4), blobs(rng, 205, 4), (3, 0), repeats=3)
    scripts = (GRID.format(module) for module in ("blockem_jax.sklearn", "sklearn.mixture"))
    race("Grid search", *scripts, blobs(rng, 2000, 5), blobs(rng, 1900, 5))
    photo = problems.photo_pixels()
    race("china.jpg to their stop", OURS, THEIRS, photo, photo[::-1], (32, 1 / 12), chase=True)


def row_counts(rng, options):
    print_header("200 row counts in one process", "Seconds", "Programs", "Memory maps")
    seconds, counts = process(GROUPS, blobs(rng, 5000, 4))
    print_row(f"{seconds:.0f}", *map(int, counts))


def warm(rng, options):
    import jax

    import blockem_jax as bem

    x, start = problems.blobs(problems.Shape(700, 4, 3, False), rng)
    model, solver = peers.to_mixture(start), bem.EM()
    calls = {
        "Ten rounds": lambda model, x: bem.fit(model, x, solver, max_rounds=10, tol=None),
        "A score": bem.Mixture.log_prob,
    }

    def milliseconds(call):
        times = timeit.repeat(lambda: jax.block_until_ready(call(model, x)), number=20, repeat=21)
        return f"{50 * statistics.median(times):.2f}"

    print_header("A warm call on 700 rows, in ms", "Call", "Direct", "Under jit")
    for name, call in calls.items():
        print_row(name, milliseconds(call), milliseconds(jax.jit(call)))
