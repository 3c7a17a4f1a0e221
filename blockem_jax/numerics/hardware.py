"""Sizes that depend on the platform: of tiles, pieces, batches and memory."""

import functools

import jax
import psutil

# Bytes of temporaries a tile may hold. A CPU wants them in cache; an accelerator wants few
# launches.
_CPU_TILE_BYTES = 3 * 2**20
_ACCELERATOR_TILE_BYTES = 2**30
_CPU_PIECE_BYTES = 2**22
_ACCELERATOR_PIECE_BYTES = 2**26
_FEWEST_TILE_ROWS = 128
_MOST_CPU_TILE_ROWS = 4096
_MOST_ACCELERATOR_TILE_ROWS = 2**20


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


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


def piece_rows(bytes_per_row: int) -> int:
    """How many rows of a stream to hand to the device at once."""
    return max(1, (_CPU_PIECE_BYTES if on_cpu() else _ACCELERATOR_PIECE_BYTES) // bytes_per_row)


def lanes_at_once(bytes_per_lane: int) -> int:
    """How many restarts to batch, given the temporaries that each one needs."""
    budget = 12 * _CPU_TILE_BYTES if on_cpu() else 4 * _ACCELERATOR_TILE_BYTES
    return max(1, budget // max(bytes_per_lane, 1))


@functools.cache
def memory_bytes() -> int:
    """That of the default device or of the host, whichever has less."""
    host = psutil.virtual_memory().total
    return min(host, (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host)


def require_memory(needed_bytes: int, what: str, instead: str) -> None:
    """Refuse a request that cannot fit."""
    if needed_bytes > (limit := memory_bytes()):
        raise ValueError(
            f"{what} needs about {needed_bytes / 2**30:,.0f} GiB, but the device has "
            f"{limit / 2**30:,.0f} GiB. {instead}"
        )
