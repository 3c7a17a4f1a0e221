"""Products and sums over a tile, at full precision and in the form that each platform runs best."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from blockem_jax.numerics import hardware

PRECISION = jax.lax.Precision.HIGHEST
_CPU_SLICES = 8
# XLA runs a matrix product with fewer results than this as a plain loop.
_FEWEST_CPU_PRODUCTS = 15


def product(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """An `einsum` at full precision: GPUs would otherwise keep about three digits."""
    return jnp.einsum(subscripts, a, b, precision=PRECISION)


def inner_products(a: Float[Array, "m tile"], b: Float[Array, "n tile"]) -> Float[Array, "m n"]:
    """a @ b.T, with the taller operand first: CPU libraries repack the second one."""
    if hardware.on_cpu() and len(a) * len(b) < _FEWEST_CPU_PRODUCTS:
        return jnp.stack([product("mt,t->m", a, row) for row in b], axis=1)
    if len(a) < len(b):
        return jax.lax.optimization_barrier(inner_products(b, a)).T
    return jax.lax.dot_general(a, b, (((1,), (1,)), ((), ())), PRECISION)


def add_rows(weights: Float[Array, " tile"], table: Float[Array, "tile n"]) -> Float[Array, " n"]:
    """weights @ table. For wide rows, a CPU's matrix product is quicker even at twice the work."""
    if not hardware.on_cpu() or table.shape[1] < 24:
        return product("t,tn->n", weights, table)
    twice = jax.lax.optimization_barrier(jnp.stack([weights, weights]))
    return jax.lax.optimization_barrier(product("mt,tn->mn", twice, table))[0]


def join(*parts: Array) -> Array:
    """Concatenate. A CPU would work out the parts one number at a time within a concatenation."""
    if not hardware.on_cpu():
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
    if not hardware.on_cpu() or length < _CPU_SLICES:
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
