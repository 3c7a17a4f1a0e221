"""Accuracy, a sweep of tiles and precisions, and a race, on the default device: one table.

    python -m benchmarks.gpu_check [--small]

Work that would start after the time limit is listed as skipped. The exit status is 1 if an
accuracy check fails.
"""

import argparse
import importlib.util
import os
import time
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the card too

import jax
import numpy as np

import blockem_jax as bem
from benchmarks import peers, problems
from benchmarks.harness import Timing, isolated, print_header, print_row, time_calls
from benchmarks.problems import Shape
from benchmarks.rounds import AGREEMENT, ROUNDS, time_rounds
from blockem_jax.numerics import hardware, products

SHAPES = [
    Shape(1_000_000, 128, 1024, False),
    Shape(1_000_000, 16, 32, True),
    Shape(10_000_000, 2, 16, True),
]
SMALL_SHAPES = [Shape(3000, 3, 4, False)]
SECONDS, PEER_SECONDS = 400, 30
# In standard deviations for means, and as a share for variances. TF32 would miss it.
MOST_ERROR = 2e-3


def round_error(start, x, fitted):
    """The largest miss of one EM round, against NumPy in float64."""
    from scipy.special import softmax
    from scipy.stats import multivariate_normal

    x, worst = np.float64(x), 0.0
    scores = [
        multivariate_normal(*own).logpdf(x) for own in zip(*map(np.float64, start[1:]), strict=True)
    ]
    for shares, mean, spread in zip(softmax(scores, axis=0), *fitted[1:], strict=True):
        wanted = np.average(x, axis=0, weights=shares)
        variance = np.average((x - wanted) ** 2, axis=0, weights=shares)
        own = np.diagonal(spread) if start.full else spread
        worst = np.max([worst, *np.abs(mean - wanted) / variance**0.5, *np.abs(own / variance - 1)])
    return worst


def errors(shape, spread, batched):
    x, start = problems.blobs(shape, 0, spread)
    model = peers.to_mixture(start)

    def one_round(model):
        return bem.fit(model, x, bem.EM(), max_rounds=1, tol=None).model

    if batched:
        fitted = jax.vmap(one_round)(jax.tree.map(lambda leaf: np.stack([leaf] * 3), model))
        return round_error(start, x, peers.from_mixture(jax.tree.map(lambda leaf: leaf[2], fitted)))
    return round_error(start, x, peers.from_mixture(one_round(model)))


def accuracy(small):
    for full in (False,) if small else (False, True):
        shape = Shape(3000 if small else 200_001, 3 if small else 12, 4, full)
        for name, spread in (("fast kernel", 8.0), ("centred kernel", 3000.0)):
            for batched in (False, True):
                error = errors(shape, spread, batched)
                yield (
                    "accuracy",
                    shape,
                    name + ", vmap" * batched,
                    f"{error:.0e}",
                    "ok" if error < MOST_ERROR else "FAILED",
                )


def _milliseconds(problem):
    run = peers.blockem(problem)
    timing = time_calls(lambda: run(ROUNDS), budget_seconds=0.5, most=3)
    return 1e3 * timing.seconds / ROUNDS, timing


def settings(small):
    tile = "_CPU_TILE_BYTES" if hardware.on_cpu() else "_ACCELERATOR_TILE_BYTES"
    for factor in (1 / 16,) if small else (1 / 16, 8):
        size = int(getattr(hardware, tile) * factor)
        yield f"tiles of {size / 2**20:g} MiB", mock.patch.object(hardware, tile, size)
    presets = ("F32_F32_F32",) if hardware.on_cpu() else ("TF32_TF32_F32_X3", "BF16_BF16_F32_X6")
    for preset in presets:
        yield (
            preset,
            mock.patch.object(products, "PRECISION", getattr(jax.lax.DotAlgorithmPreset, preset)),
        )


def sweep(shape, small):
    problem = problems.blobs(shape, 1)
    for name, setting in settings(small):
        jax.clear_caches()
        with setting:
            milliseconds, _ = _milliseconds(problem)
            error = errors(shape._replace(rows=min(shape.rows, 50_000), components=4), 8.0, False)
        jax.clear_caches()
        yield "sweep", shape, name, f"{milliseconds:.2f} ms", f"error {error:.0e}"


def device_rates(small):
    """Operations a second at the library's precision, and bytes read a second."""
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
        "arithmetic": 4 * shape.rows * shape.components * features,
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
        sweep(shapes[0], small),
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
