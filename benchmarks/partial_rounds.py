"""What a round of block EM at budget 1/8 costs, as a share of a full round."""

from functools import partial

import numpy as np

from benchmarks import peers, problems
from benchmarks.harness import isolated, print_header, print_row, time_calls
from benchmarks.problems import Shape

PROBLEMS = {
    "few hard, D=4 K=64 full": problems.few_hard_pairs,
    "D=16 K=64 full": partial(problems.blobs, Shape(200_000, 16, 64, True)),
    "D=32 K=128 diagonal": partial(problems.blobs, Shape(200_000, 32, 128, False)),
}
ROUNDS = (2, 18)


def round_seconds(name, seed):
    import blockem_jax as bem

    problem = PROBLEMS[name](np.random.default_rng(seed))
    start = peers.to_mixture(problem.start)
    rows = bem.prepare(start, problem.x)
    schedules = (
        bem.Schedule(),
        bem.Schedule(restrict_rows=False, schedule_wave_rounds=None),
        bem.Schedule(restrict_rows=False, schedule_wave_rounds=1),
    )

    def seconds(solver, rounds):
        def call():
            return float(bem.fit(start, rows, solver, max_rounds=rounds, tol=None).objective)

        return time_calls(call, budget_seconds=1).seconds

    solvers = (bem.EM(), *(bem.BlockEM(1 / 8, schedule=schedule) for schedule in schedules))
    return [
        (seconds(s, ROUNDS[1]) - seconds(s, ROUNDS[0])) / (ROUNDS[1] - ROUNDS[0]) for s in solvers
    ]


def run(rng, options):
    names = ("Default schedule", "All rows, same selection", "All rows, new selection")
    print_header(
        "A partial round at budget 1/8, over a full one", "Problem", "Full round ms", *names
    )
    for name in PROBLEMS:
        full, *parts = isolated(
            round_seconds, name, int(rng.integers(2**31)), limit_seconds=5 * options.limit
        )
        print_row(name, f"{1e3 * full:.1f}", *(f"{part / full:.2f}" for part in parts))
