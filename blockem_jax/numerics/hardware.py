"""Sizes that depend on the platform: of tiles, pieces, batches and memory."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
import psutil

from blockem_jax.numerics import buckets

# Bytes of temporaries a tile may hold. A CPU wants them in cache; an accelerator wants few
# launches.
_CPU_TILE_BYTES = 3 * 2**20
_ACCELERATOR_TILE_BYTES = 2**30
_CPU_PIECE_BYTES = 2**22
_ACCELERATOR_PIECE_BYTES = 2**26
_FEWEST_TILE_ROWS = 128
_MOST_CPU_TILE_ROWS = 4096
_MOST_ACCELERATOR_TILE_ROWS = 2**20
_ACCELERATOR_STRIP_STEPS = 96
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def has_tensor_cores() -> bool:
    """Whether the default device multiplies bfloat16, as NVIDIA's have since capability 8."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


def row_multiple() -> int:
    """Tiles are a multiple of this long: a CPU's vector, or the chunk that a GPU sums at once."""
    return 16 if on_cpu() else 1024


def tile_rows(bytes_per_row: int) -> int:
    """How many rows to process at once, given the temporaries that each row needs."""
    budget, most = (
        (_CPU_TILE_BYTES, _MOST_CPU_TILE_ROWS)
        if on_cpu()
        else (_ACCELERATOR_TILE_BYTES, _MOST_ACCELERATOR_TILE_ROWS)
    )
    return max(_FEWEST_TILE_ROWS, min(most, budget // max(bytes_per_row, 1)))


def tiles_at_once(n_rows: int) -> int | None:
    """How many tiles of a fixed size to batch; None for one after another."""
    return None if on_cpu() else _MOST_ACCELERATOR_TILE_ROWS // n_rows


def chain_strips(n_steps: int, n_states: int) -> int:
    """In how many strips to run a chain.

    On a CPU, one step of them all should stay in cache. An accelerator takes as long to launch a
    step of few strips as of many, so there they are short.
    """
    balanced = math.isqrt(n_steps) // 2 + 1
    if on_cpu():
        return min(buckets.rounded_up(balanced), max(128, 4096 // n_states // 64 * 64))
    return min(buckets.rounded_up(max(balanced, n_steps // _ACCELERATOR_STRIP_STEPS)), 2**14)


def piece_rows(bytes_per_row: int) -> int:
    """How many rows of a stream to hand to the device at once."""
    return max(1, (_CPU_PIECE_BYTES if on_cpu() else _ACCELERATOR_PIECE_BYTES) // bytes_per_row)


def lanes_at_once(bytes_per_lane: int) -> int:
    """How many restarts to batch, given the temporaries that each one needs."""
    budget = 12 * _CPU_TILE_BYTES if on_cpu() else 4 * _ACCELERATOR_TILE_BYTES
    return max(1, budget // max(bytes_per_lane, 1))


@functools.cache
def memory_bytes() -> int:
    """The least of the default device's, the host's, and any limit set on this process."""
    device = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or math.inf
    return int(min(psutil.virtual_memory().total, device, *_group_limits(), *_address_limits()))


def _group_limits() -> Iterator[int]:
    """Containers and batch jobs set theirs on a Linux control group, or on one above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        for folder in (own := PurePosixPath(group.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # not there, or "max"
                yield int((_GROUPS / controllers / folder / name).read_text())


def _address_limits() -> list[int]:
    """Those of `ulimit -v` and `ulimit -d`."""
    kinds = [
        getattr(psutil, name) for name in ("RLIMIT_AS", "RLIMIT_DATA") if hasattr(psutil, name)
    ]
    return [limit for kind in kinds if (limit := psutil.Process().rlimit(kind)[0]) > 0]


def require_memory(needed_bytes: int, what: str, instead: str) -> None:
    """Refuse a request that cannot fit."""
    if needed_bytes > (limit := memory_bytes()):
        raise ValueError(
            f"{what} needs about {needed_bytes / 2**30:,.1f} GiB, but this process can use "
            f"{limit / 2**30:,.1f} GiB. {instead}"
        )
