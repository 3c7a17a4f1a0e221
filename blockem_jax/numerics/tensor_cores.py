"""Products as accurate as float32, from the far faster bfloat16 ones of a GPU's tensor cores.

Three bfloat16 parts hold all 24 bits of a number, and a product needs the six pairs of parts whose
ranks add up to 2 or less. The parts are laid side by side, so that one call covers several pairs.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float32

from blockem_jax.numerics import hardware

# With a narrower operand a product waits for memory, and the parts only add to the traffic.
_FEWEST_ROWS = 96
_ALIGNMENT = 8  # the fastest kernels load 16 bytes at a time
_LONG_CHUNKS = 8


def suit(sizes: tuple[int, ...], dtype: jnp.dtype) -> bool:
    return min(sizes) >= _FEWEST_ROWS and dtype == jnp.float32 and hardware.has_tensor_cores()


def matmul(a: Float32[Array, "m n"], b: Float32[Array, "n tile"]) -> Float32[Array, "m tile"]:
    """a @ b, with the least terms first."""
    length = b.shape[1]
    left, right = _parts(a, 1, _ALIGNMENT), _parts(b, _ALIGNMENT, _ALIGNMENT)
    a = jnp.concatenate([left[rank] for rank in (2, 1, 0, 1, 0, 0)], axis=1)
    b = jnp.concatenate([right[rank] for rank in (0, 1, 2, 0, 1, 0)], axis=0)
    return _product("mn,nt->mt", a, b)[:, :length]


def inner_products(
    a: Float32[Array, "m tile"], b: Float32[Array, "n tile"], n_parts: int
) -> Float32[Array, "m n"]:
    """a @ b.T, from the first `n_parts` of `a`.

    Tensor cores round their running sums down, so the main term's are kept short.
    """
    chunk = hardware.row_multiple()
    left, right = _parts(a, 1, chunk), _parts(b, _ALIGNMENT, chunk)
    width, length = right[0].shape

    def total(rank: int, others: slice, n_chunks: int) -> Array:
        own, other = left[rank], jnp.concatenate(right[others])
        sums = _product("mct,nct->cmn", *(x.reshape(len(x), n_chunks, -1) for x in (own, other)))
        return jnp.sum(jnp.sum(sums, axis=0).reshape(len(a), -1, width), axis=1)

    lesser = total(0, slice(1, 3), _LONG_CHUNKS)
    for rank in range(1, n_parts):
        lesser += total(rank, slice(3 - rank), _LONG_CHUNKS)
    return (lesser + total(0, slice(1), length // chunk))[:, : len(b)]


def _parts(table: Float32[Array, "m n"], *multiples: int) -> list[BFloat16[Array, "m2 n2"]]:
    """With each side padded to its multiple."""
    spare = [(0, -size % multiple) for size, multiple in zip(table.shape, multiples, strict=True)]
    rest, parts = jnp.pad(table, spare), list[Array]()
    for _ in range(3):
        # XLA may skip a conversion there and back, but not this.
        part = jax.lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
        parts.append(part.astype(jnp.bfloat16))
        rest -= part
    return parts


def _product(subscripts: str, a: BFloat16[Array, "..."], b: BFloat16[Array, "..."]) -> Array:
    multiply = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)

    def widened(a: Array, b: Array) -> Array:
        """For arrays placed on the CPU, where JAX 0.9 aborts on these products in bfloat16."""
        return multiply(a.astype(jnp.float32), b.astype(jnp.float32))

    a, b = jax.lax.optimization_barrier((a, b))
    return jax.lax.platform_dependent(a, b, cpu=widened, default=multiply)
