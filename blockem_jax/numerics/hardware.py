"""Every choice that depends on the platform: tile size, matrix precision, memory."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import Array, Float

# Bytes of temporaries a tile may hold. A CPU wants them in cache; an accelerator wants few
# launches.
_CPU_TILE_BYTES = 3 * 2**20
_ACCELERATOR_TILE_BYTES = 2**30
_CPU_PIECE_BYTES = 2**22
_ACCELERATOR_PIECE_BYTES = 2**26
PRECISION = jax.lax.Precision.HIGHEST
_CPU_SLICES = 8
# XLA runs a matrix product with fewer results than this as a plain loop.
_FEWEST_CPU_PRODUCTS = 15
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


def piece_rows(bytes_per_row: int) -> int:
    """How many rows of a stream to hand to the device at once."""
    return max(1, (_CPU_PIECE_BYTES if on_cpu() else _ACCELERATOR_PIECE_BYTES) // bytes_per_row)


def lanes_at_once(bytes_per_lane: int) -> int:
    """How many restarts to batch, given the temporaries that each one needs."""
    budget = 12 * _CPU_TILE_BYTES if on_cpu() else 4 * _ACCELERATOR_TILE_BYTES
    return max(1, budget // max(bytes_per_lane, 1))


def product(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """An `einsum` at full precision: GPUs would otherwise keep about three digits."""
    return jnp.einsum(subscripts, a, b, precision=PRECISION)


def inner_products(a: Float[Array, "m tile"], b: Float[Array, "n tile"]) -> Float[Array, "m n"]:
    """a @ b.T, with the taller operand first: CPU libraries repack the second one."""
    if on_cpu() and len(a) * len(b) < _FEWEST_CPU_PRODUCTS:
        return jnp.stack([product("mt,t->m", a, row) for row in b], axis=1)
    if len(a) < len(b):
        return jax.lax.optimization_barrier(inner_products(b, a)).T
    return jax.lax.dot_general(a, b, (((1,), (1,)), ((), ())), PRECISION)


def add_rows(weights: Float[Array, " tile"], table: Float[Array, "tile n"]) -> Float[Array, " n"]:
    """weights @ table. For wide rows, a CPU's matrix product is quicker even at twice the work."""
    if not on_cpu() or table.shape[1] < 24:
        return product("t,tn->n", weights, table)
    twice = jax.lax.optimization_barrier(jnp.stack([weights, weights]))
    return jax.lax.optimization_barrier(product("mt,tn->mn", twice, table))[0]


def join(*parts: Array) -> Array:
    """Concatenate. A CPU would work out the parts one number at a time within a concatenation."""
    if not on_cpu():
        return jnp.concatenate(parts)
    whole, first = jnp.zeros((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        whole = jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)
        first += len(part)
    return whole


def sum_over_tile(
    term: Callable[..., Float[Array, "... tile"]], *inputs: Float[Array, "... tile"]
) -> Float[Array, "..."]:
    """The sum of the elementwise `term(*inputs)` over the last axis, without storing it whole."""
    length = inputs[0].shape[-1] // _CPU_SLICES
    if not on_cpu() or length < _CPU_SLICES:
        return jnp.sum(term(*inputs), axis=-1)
    # XLA's CPU back end vectorises a sum of slices, but not a reduction fused with its input.
    inputs = jax.lax.optimization_barrier(inputs)
    slices = [
        term(*(a[..., n * length : (n + 1) * length] for a in inputs)) for n in range(_CPU_SLICES)
    ]
    total = product("...t,t->...", sum(slices[1:], slices[0]), jnp.ones(length, inputs[0].dtype))
    if inputs[0].shape[-1] % _CPU_SLICES == 0:
        return total
    return total + jnp.sum(term(*(a[..., _CPU_SLICES * length :] for a in inputs)), axis=-1)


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
