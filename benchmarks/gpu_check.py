"""Accuracy, and then a race, on the default device: one table.

    python -m benchmarks.gpu_check [--small]

Work that would start after the time limit is listed as skipped. The exit status is 1 if an
accuracy check fails.
"""

import argparse
import importlib.util
import multiprocessing
import os
import tempfile
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the card too

import jax
import numpy as np

from benchmarks import gpu_accuracy, peers, problems
from benchmarks.harness import Timing, isolated, print_header, print_row, time_calls
from benchmarks.problems import Shape
from benchmarks.rounds import AGREEMENT, ROUNDS, time_rounds
from blockem_jax.numerics import products
from blockem_jax.programs.folder import VARIABLE

SHAPES = [
    Shape(1_000_000, 128, 1024, False),
    Shape(1_000_000, 16, 32, True),
    Shape(10_000_000, 2, 16, True),
]
SMALL_SHAPES = [Shape(3000, 3, 4, False)]
SECONDS, PEER_SECONDS = 400, 30
SMALL_CHECKS = ["diagonal round, fast", "Laplace"]
# Run twice: a resumed fit is the same bit for bit only if separate processes agree.
REPEATED = ["round on tensor cores", "full round, fast", "BlockEM", "Laplace", "wide product"]


def _answers(names, folder, n_processes):
    """Each check's error and arrays, from new processes that keep their programs in `folder`."""
    os.environ[VARIABLE] = folder
    pool = multiprocessing.get_context("spawn").Pool(n_processes)
    answers = pool.imap(gpu_accuracy.run, names)
    pool.close()
    return zip(names, answers, strict=True)


def accuracy(small):
    """Nothing here is timed, so the checks compile side by side."""
    names = SMALL_CHECKS if small else list(gpu_accuracy.checks())
    again, first = [name for name in names if name in REPEATED], {}
    with tempfile.TemporaryDirectory() as folder:
        anew = _answers(again, "off", len(again))
        for name, (error, first[name]) in _answers(names, folder, min(os.cpu_count(), 12)):
            verdict = "ok" if error < gpu_accuracy.MOST_ERROR else "FAILED"
            yield "accuracy", "", name, f"{error:.0e}", verdict
        kept = _answers(again, folder, len(again))
        n_kept = sum(len(files) for _, _, files in os.walk(folder))
        for how, answers in (("compiled anew", anew), (f"with {n_kept} kept files", kept)):
            for name, (_, arrays) in answers:
                yield "same bits", "", name, how, "ok" if arrays == first[name] else "FAILED"
    os.environ[VARIABLE] = "off"


def _milliseconds(problem):
    run = peers.blockem(problem)
    timing = time_calls(lambda: run(ROUNDS), budget_seconds=0.5, most=3)
    return 1e3 * timing.seconds / ROUNDS, timing


def device_rates(small):
    """Operations a second in plain float32, and bytes read a second."""
    square = jax.numpy.ones((256 if small else 8192,) * 2)
    multiply, total = jax.jit(lambda a: products.product("ij,jk->ik", a, a)), jax.jit(jax.numpy.sum)
    seconds = [
        time_calls(lambda f=f: f(square).block_until_ready()).seconds for f in (multiply, total)
    ]
    return 2 * len(square) ** 3 / seconds[0], square.nbytes / seconds[1]


def race(shape, small, rates):
    ours, timing = _milliseconds(problems.blobs(shape, 1))
    yield (
        "race",
        shape,
        "blockem_jax",
        f"{ours:.2f} ms",
        f"first call {timing.warm_up_seconds:.0f} s",
    )
    dim = shape.columns
    features = (dim + 1) * (dim + 2) // 2 if shape.full else 2 * dim + 1
    work = {
        "float32 arithmetic": 4 * shape.rows * shape.components * features,
        "bandwidth": 4 * shape.rows * dim,
    }
    for (name, amount), rate in zip(work.items(), rates, strict=True):
        yield "floor", shape, name, f"{1e3 * amount / rate:.2f} ms", ""
    rivals = peers.installed(["sklearn"] if small else ["gmmx", "pomegranate", "torchgmm"])
    if importlib.util.find_spec("torch"):
        rivals = {"plain PyTorch": peers.plain_torch} | rivals
    for name, adapter in rivals.items():
        theirs = isolated(time_rounds, adapter, shape, 1, limit_seconds=PEER_SECONDS)
        if not isinstance(theirs, Timing):
            yield "race", shape, name, theirs, ""
            continue
        agrees = np.allclose(theirs.value.means, timing.value.means, 0, AGREEMENT)
        ratio = f"{theirs.seconds / timing.seconds:.1f} times ours" if agrees else "another answer"
        yield "race", shape, name, f"{1e3 * theirs.seconds / ROUNDS:.2f} ms", ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny shapes, to check this script")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="start nothing after this")
    options = parser.parse_args()
    small, deadline, failed = options.small, time.monotonic() + options.seconds, False
    shapes, rates = SMALL_SHAPES if small else SHAPES, device_rates(small)
    stages = [
        accuracy(small),
        *(race(shape, small, rates) for shape in shapes),
    ]
    title = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    print_header(title, "Stage", "Shape", "What", "Result", "Note")
    for stage in stages:
        while time.monotonic() < deadline and (row := next(stage, None)):
            print_row(*row)
            failed |= row[-1] == "FAILED"
        if stage.gi_frame is not None:
            print_row(stage.__name__, "", "the rest", "skipped", "out of time")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
