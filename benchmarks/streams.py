"""A fit from a memory-mapped file: speed beside the same rows in memory, and peak memory."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import peers, problems
from benchmarks.harness import clock, isolated, peak_mib, print_header, print_row

SHAPE, ROW_COUNTS, ROUNDS = problems.Shape(1_000_000, 16, 16, False), (10**7, 10**8), 6


def write(path, seed, n_rows):
    with path.open("wb") as file:
        x = problems.blobs(SHAPE, seed).x
        for _ in range(n_rows // len(x)):
            x.tofile(file)


def measure(path, seed, in_memory):
    """Seconds to prepare, seconds a round, and the whole process's peak."""
    import blockem_jax as bem

    x = np.memmap(path, np.float32, "r").reshape(-1, SHAPE.columns)
    start = peers.to_mixture(problems.blobs(SHAPE._replace(rows=1), seed).start)
    x = np.array(x) if in_memory else x
    preparing, rows = clock(lambda: bem.prepare(start, x))
    bem.fit(start, rows, bem.EM(), max_rounds=0, tol=None)
    seconds, _ = clock(
        lambda: float(bem.fit(start, rows, bem.EM(), max_rounds=ROUNDS - 1, tol=None).objective)
    )
    return preparing, seconds / ROUNDS, peak_mib()


def run(rng, options):
    print_header(
        f"Streaming, D={SHAPE.columns} K={SHAPE.components} diagonal",
        "Rows",
        "File MiB",
        "Peak MiB",
        "prepare s",
        "Pass s",
        "Speed over in-memory",
    )
    seed, per_row = int(rng.integers(2**31)), None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows"
        for n_rows in ROW_COUNTS:
            isolated(write, path, seed, n_rows, limit_seconds=600)
            per_row = per_row or isolated(measure, path, seed, True, limit_seconds=600)[1] / n_rows
            preparing, seconds, peak = isolated(measure, path, seed, False, limit_seconds=600)
            print_row(
                f"{n_rows:,}",
                f"{path.stat().st_size / 2**20:.0f}",
                f"{peak:.0f}",
                f"{preparing:.1f}",
                f"{seconds:.2f}",
                f"{per_row * n_rows / seconds:.2f}",
            )
