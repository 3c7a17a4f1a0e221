"""One round of full EM, beside every peer."""

import statistics

import numpy as np

from benchmarks import peers
from benchmarks.harness import Timing, isolated, print_header, print_row, time_calls
from benchmarks.problems import Parameters, Problem, Shape, blobs

SHAPES = [
    Shape(1_000_000, 1, 8, False),
    Shape(200_000, 2, 16, True),
    Shape(200_000, 16, 32, True),
    Shape(50_000, 64, 16, True),
    Shape(200_000, 32, 64, False),
    Shape(100_000, 128, 256, False),
]
ROUNDS = 20
# Means that differ by more than this, in standard deviations, are a different answer.
AGREEMENT = 0.02


def neighbour(shape, rng):
    """The shape with each size moved by up to a quarter."""
    return Shape(*(round(size * rng.uniform(0.75, 1.25)) for size in shape[:3]), shape.full)


def time_rounds(adapter, shape, seed):
    run = adapter(blobs(shape, seed))
    warm_up = None if adapter in peers.COMPILED else lambda: run(1)
    return time_calls(lambda: run(ROUNDS), warm_up)


def compare(title, shapes, rng, options):
    rivals = peers.installed(options.peers)
    print_header(
        f"{title}: ms a round (peak MiB)", "Shape", "blockem_jax", "Compile s", *rivals, "Ratio"
    )
    ratios = []
    for shape in shapes:
        seed = int(rng.integers(2**31))
        ours, *others = (
            isolated(time_rounds, adapter, shape, seed, limit_seconds=options.limit)
            for adapter in (peers.blockem, *rivals.values())
        )
        if not isinstance(ours, Timing):
            raise SystemExit(f"blockem_jax {ours} on {shape}")
        others = [_if_agreeing(other, ours) for other in others]
        fastest = min((t.seconds for t in others if isinstance(t, Timing)), default=np.nan)
        ratios.append(fastest / ours.seconds)
        compiling = f"{ours.warm_up_seconds - ours.seconds:.1f}"
        print_row(shape, _cell(ours), compiling, *map(_cell, others), f"{ratios[-1]:.1f}")
    print(
        f"\nLeast ratio {min(ratios):.1f}; geometric mean {statistics.geometric_mean(ratios):.1f}."
    )


def _if_agreeing(other, ours):
    if isinstance(other, Timing) and not np.allclose(
        other.value.means, ours.value.means, 0, AGREEMENT
    ):
        return f"another answer, in {_cell(other)}"
    return other


def _cell(timing):
    if not isinstance(timing, Timing):
        return timing
    return f"{1e3 * timing.seconds / ROUNDS:.1f} ({timing.peak_mib:.0f})"


def standard(rng, options):
    compare("A round of EM", SHAPES, rng, options)


def neighbours(rng, options):
    compare("A round of EM, on nearby shapes", [neighbour(s, rng) for s in SHAPES], rng, options)


def time_estimator(adapter, shape, seed, dtype):
    x, start = blobs(shape, seed)
    run = adapter(Problem(x.astype(dtype), Parameters(*(a.astype(dtype) for a in start))))
    return time_calls(
        lambda: run(ROUNDS // 2),
        lambda: run(ROUNDS // 2 if adapter is peers.drop_in else 1),
        budget_seconds=1,
    )


def drop_in(rng, options):
    print_header(
        "The drop-in with EM: speed-up over scikit-learn, ten rounds", "Shape", "float32", "float64"
    )
    for shape in SHAPES:
        seed, ratios = int(rng.integers(2**31)), []
        for dtype in (np.float32, np.float64):
            ours, theirs = (
                isolated(time_estimator, a, shape, seed, dtype, limit_seconds=2 * options.limit)
                for a in (peers.drop_in, peers.sklearn)
            )
            theirs = _if_agreeing(theirs, ours)
            ratios.append(
                f"{theirs.seconds / ours.seconds:.1f}" if isinstance(theirs, Timing) else theirs
            )
        print_row(shape, *ratios)
