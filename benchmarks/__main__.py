"""Run some or all of the benchmarks, and print Markdown tables."""

import argparse
import importlib.metadata
import os

import numpy as np

from benchmarks import peers

# Each is imported only when it runs, so that the processes of the others do not all load JAX.
BENCHMARKS = {
    "rounds": "rounds.standard",
    "neighbours": "rounds.neighbours",
    "dropin": "rounds.drop_in",
    "restarts": "restarts.run",
    "memory": "memory.run",
    "partial": "partial_rounds.run",
    "defaults": "defaults.run",
    "converge": "converge.default_solver",
    "blocks": "converge.block_solver",
    "lists": "large.short_lists",
    "list_optima": "large.optima",
    "thousands": "large.many_components",
    "factors": "large.low_rank",
    "chains": "chains.run",
    "series": "chains.series",
    "analysts": "analysts.run",
    "windows": "windows.run",
    "families": "families.run",
    "learned": "learned.run",
    "streams": "streams.run",
    "stopping": "stopping.run",
    "spectra": "spectra.passes",
    "saf": "spectra.simulated",
    "estimates": "estimates.run",
    "precision": "spectra.precision",
    "operations": "operations.run",
    "growth": "operations.growth",
    "optima": "optima.real",
    "clusters": "optima.clusters",
    "labels": "optima.labels",
    "first": "first_call.run",
    "groups": "first_call.row_counts",
    "warm": "first_call.warm",
}
PEERS = [*peers.PEERS, "stepmix", "mixle", "hmmlearn", "dynamax", "numpy"]


def main():
    known = BENCHMARKS
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument("--seed", type=int, help="fresh each time by default")
    parser.add_argument("--limit", type=float, default=60, help="seconds for each process")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each problem to convergence")
    parser.add_argument(
        "--solvers", nargs="*", default=["Squarem"], help="raced beside the default"
    )
    parser.add_argument("--problems", nargs="*", default=[""], help="parts of their names")
    parser.add_argument("--version", help="for lists: a clone of another version to race")
    parser.add_argument("--float64", action="store_true", help="for operations")
    parser.add_argument("--sizes", nargs="*", default=["small", "large"], help="for operations")
    parser.add_argument("--modes", nargs="*", default=["jit", "vmap"], help="for operations")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    seed = int.from_bytes(os.urandom(3)) if options.seed is None else options.seed
    print(f"Seed {seed}, JAX {importlib.metadata.version('jax')}, {os.cpu_count()} CPU cores.")
    for name in options.names or BENCHMARKS:
        module, function = known[name].split(".")
        getattr(importlib.import_module(f"benchmarks.{module}"), function)(
            np.random.default_rng(seed), options
        )


if __name__ == "__main__":
    main()
