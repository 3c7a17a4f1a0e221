"""Time to come within 1e-4 nats a row of the objective at which plain EM converges.

Each of our solvers is first run to the end, to find the round that reaches the target, and is then
timed for exactly that many rounds.
"""

import math
import statistics
import warnings
from functools import partial

import numpy as np

from benchmarks import peers, problems
from benchmarks.harness import Timing, clock, isolated, print_header, print_row, time_calls

MARGIN = 1e-4
EVERY_PROBLEM = problems.TO_CONVERGE | problems.HELD_OUT
BLOCK_PROBLEMS = {
    "few hard, D=4 K=64": problems.few_hard_pairs,
    "few mildly hard, D=4 K=64": partial(problems.few_hard_pairs, gap=2.0),
    "few hard, D=8 K=150": partial(problems.few_hard_pairs, size=150, dim=8, rows=300_000, pairs=5),
    "all overlapping, D=7 K=9": problems.HELD_OUT["overlapping, N=5e4 D=7 K=9"],
}


def make_solver(name):
    import blockem_jax as bem

    return {
        "default": bem.Auto,
        "EM": bem.EM,
        "Squarem": bem.Squarem,
        "BlockEM": bem.BlockEM,
        "fixed 1/8": lambda: bem.BlockEM(1 / 8),
        "Bandit": lambda: bem.BlockEM(policy=bem.Bandit()),
        "DesignModel": lambda: bem.BlockEM(policy=bem.DesignModel()),
    }[name]()


def race(problem, names):
    """For "EM" and each named solver: seconds and rounds to the target, and the final objective."""
    import blockem_jax as bem

    warnings.simplefilter("ignore", bem.ConvergenceWarning)
    start, x = peers.to_mixture(problem.start), peers.jax_data(problem.x)
    outcomes, target = {}, None
    for name in ("EM", *names):
        solver = make_solver(name)
        bem.fit(start, x, solver, max_rounds=2, tol=None)  # compiles
        whole, result = clock(lambda solver=solver: bem.fit(start, x, solver))
        target = float(result.objective) - MARGIN if target is None else target
        reached = np.flatnonzero(np.asarray(result.history.objective) >= target)
        seconds, rounds = math.inf, math.inf
        if len(reached):
            rounds = int(reached[0]) + 1

            def call(solver=solver, rounds=rounds):
                return float(bem.fit(start, x, solver, max_rounds=rounds, tol=None).objective)

            # EM's rounds all cost the same, so a long run need not be repeated.
            seconds = whole * (rounds + 1) / (int(result.rounds) + 1) if name == "EM" else 0
            if seconds < 3:
                seconds = time_calls(call, lambda: None, budget_seconds=0.5, most=3).seconds
        outcomes[name] = (seconds, rounds, float(result.objective))
    return outcomes


def race_seeds(make, seeds, names):
    made = [make(np.random.default_rng(seed)) for seed in seeds]
    return made[0], [race(problem, names) for problem in made]


def race_named(name, seeds, names):
    return race_seeds((EVERY_PROBLEM | BLOCK_PROBLEMS)[name], seeds, names)


def speed_ups(races, name):
    """EM's time over the solver's, for each seed; 0 where the solver missed the target."""
    return [outcome["EM"][0] / outcome[name][0] for outcome in races]


def _summary(races, name):
    ratios = speed_ups(races, name)
    misses = ratios.count(0)
    return f"{statistics.median(ratios):.1f}" + (f" ({misses} missed)" if misses else "")


def _races(name, solvers, rng, options):
    seeds = rng.integers(2**31, size=options.seeds).tolist()
    answer = isolated(
        race_named, name, seeds, solvers, limit_seconds=20 * options.limit * options.seeds
    )
    if isinstance(answer, str):
        raise SystemExit(f"blockem_jax {answer} on {name}")
    problem, races = answer
    rounds, seconds = (statistics.median(r["EM"][n] for r in races) for n in (1, 0))
    return problem, races, (name, f"{rounds:.0f}", f"{seconds:.2f}")


def default_solver(rng, options):
    solvers = ("default", *options.solvers)
    print_header(
        f"Time to plain EM's limit: median speed-ups over {options.seeds} seeds",
        *("Problem", "EM rounds", "EM s", *(f"{name} / EM" for name in solvers)),
        "Mean final objective less EM's",
    )
    for name in (name for name in EVERY_PROBLEM if any(p in name for p in options.problems)):
        _, races, cells = _races(name, solvers, rng, options)
        lead = statistics.mean(r["default"][2] - r["EM"][2] for r in races)
        print_row(*cells, *(_summary(races, solver) for solver in solvers), f"{lead:+.1e}")


def mixle_seconds(problem, target):
    """mixle's block EM in float64, run once for long enough, and read off its own round times."""
    from mixle import stats
    from mixle.inference.block_em import run_block_em

    weights, means, covariances = (np.float64(a) for a in problem.start)
    parts = [
        stats.MultivariateGaussianDistribution(m, c)
        for m, c in zip(means, covariances, strict=True)
    ]
    model = stats.MixtureDistribution(parts, weights / weights.sum())
    estimator = stats.MixtureEstimator(
        [stats.MultivariateGaussianEstimator(means.shape[1]) for _ in parts]
    )
    encoded = stats.seq_encode(np.float64(problem.x), model=model)
    seconds = 0.0
    for _ in range(20):
        model, history = run_block_em(encoded, estimator, model, max_its=20)
        for entry in history:
            seconds += entry.wall_time_seconds
            if entry.objective / len(problem.x) >= target:
                return Timing(seconds, 0, 0, entry.objective)
    return "missed"


def block_solver(rng, options):
    solvers = ("BlockEM", *options.solvers)
    title = f"Block EM: median speed-ups over EM, {options.seeds} seeds"
    print_header(title, "Problem", "EM rounds", "EM s", *solvers, "BlockEM / mixle")
    for number, name in enumerate(BLOCK_PROBLEMS):
        if not any(part in name for part in options.problems):
            continue
        problem, races, cells = _races(name, solvers, rng, options)
        theirs = "not run"
        if number == 0 and "mixle" in options.peers:
            target = races[0]["EM"][2] - MARGIN
            theirs = isolated(mixle_seconds, problem, target, limit_seconds=2 * options.limit)
        if isinstance(theirs, Timing):
            theirs = f"{theirs.seconds / races[0]['BlockEM'][0]:.0f}"
        print_row(*cells, *(_summary(races, solver) for solver in solvers), theirs)
