"""Products and sums over a tile, at full precision and in the form that each platform runs best."""

import math
import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from blockem_jax.numerics import cpu_products, hardware, tensor_cores

PRECISION = jax.lax.Precision.HIGHEST
_CPU_SLICES = 8
_SHORTEST_RUN, _LONGEST_RUN = 16, 64


def product(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """An `einsum` at full precision: GPUs would otherwise keep about three digits.

    `t` names the axis along a tile.
    """
    *sides, result = re.split(",|->", subscripts)
    if hardware.on_cpu() or "t" in result or not all("t" in side for side in sides):
        return jnp.einsum(subscripts, a, b, precision=PRECISION)
    # One long sum would keep few of a GPU's cores busy, and would lose digits.
    a, b = map(_in_chunks, (a, b), sides)
    by_chunk = subscripts.replace("t", "Ct").replace("->", "->C")
    return jnp.sum(jnp.einsum(by_chunk, a, b, precision=PRECISION), axis=0)


def _in_chunks(array: Array, letters: str) -> Array:
    axis, spare = letters.index("t"), [(0, 0)] * array.ndim
    chunk = min(hardware.row_multiple(), array.shape[axis])
    spare[axis] = 0, -array.shape[axis] % chunk
    return jnp.pad(array, spare).reshape(*array.shape[:axis], -1, chunk, *array.shape[axis + 1 :])


def linear_scores(
    natural: Float[Array, "m n"], features: Float[Array, "n tile"]
) -> Float[Array, "m tile"]:
    """natural @ features."""
    if tensor_cores.suit(natural.shape, natural.dtype):
        return _in_parts(tensor_cores.matmul, "mn,nt->mt")(natural, features)
    return product("mn,nt->mt", natural, features)


def inner_products(
    a: Float[Array, "m tile"], b: Float[Array, "n tile"], of_shares: bool = False
) -> Float[Array, "m n"]:
    """a @ b.T. An `a` that is `of_shares` may be rounded to 16 bits, alike for all rows of `b`."""
    if hardware.on_cpu():
        return cpu_products.inner_products(a, b)
    if tensor_cores.suit((len(a), len(b)), a.dtype):
        split = partial(tensor_cores.inner_products, n_parts=2 if of_shares else 3)
        return _in_parts(split, "mt,nt->mn")(a, b)
    return product("mt,nt->mn", a, b)


def _in_parts(split: Callable[[Array, Array], Array], subscripts: str) -> Callable[..., Array]:
    """With the plain product's derivative, since that of bfloat16 parts would have three digits."""
    function = jax.custom_jvp(lambda a, b: split(a, b))
    function.defjvps(
        lambda change, _, a, b: product(subscripts, change, b),
        lambda change, _, a, b: product(subscripts, a, change),
    )
    return function


def add_rows(weights: Float[Array, " tile"], table: Float[Array, "tile n"]) -> Float[Array, " n"]:
    """weights @ table, in short runs: over like rows, one running sum would lose two digits."""
    spare = -len(weights) % _SHORTEST_RUN
    weights, table = jnp.pad(weights, (0, spare)), jnp.pad(table, ((0, spare), (0, 0)))
    run = math.gcd(len(weights), _LONGEST_RUN)
    runs = product("rt,rtn->rn", weights.reshape(-1, run), table.reshape(-1, run, table.shape[1]))
    return jnp.sum(runs, axis=0)


def add_by_key(
    values: Float[Array, "terms n"], keys: Int[Array, " terms"], n_keys: int
) -> Float[Array, "keys n"]:
    """The sum of the values that have each key, to the same bits in every run.

    A GPU would scatter by atomic additions, whose order varies. Keys past the end are dropped.
    """
    if hardware.on_cpu():
        return jax.ops.segment_sum(values, keys, n_keys)
    places = jnp.arange(len(keys), dtype=jnp.int32)
    keys, order = jax.lax.sort_key_val(keys, places)

    def doubled(sums: Array, span: Array) -> tuple[Array, None]:
        earlier = jnp.maximum(places - span, 0)
        joins = (places >= span) & (keys[earlier] == keys)
        return sums + jnp.where(joins[:, None], sums[earlier], 0), None

    spans = 2 ** jnp.arange((len(keys) - 1).bit_length(), dtype=jnp.int32)
    sums, _ = jax.lax.scan(doubled, values[order], spans)
    wanted = jnp.arange(n_keys, dtype=keys.dtype)
    last = jnp.searchsorted(keys, wanted, side="right", method="scan_unrolled") - 1
    return jnp.where((keys[last] == wanted)[:, None], sums[last], 0)


def join(*parts: Array) -> Array:
    """Concatenate. A CPU would work out the parts one number at a time within a concatenation."""
    if not hardware.on_cpu():
        return jnp.concatenate(parts)
    whole, first = jnp.zeros((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        whole = jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)
        first += len(part)
    return whole


def transposed(table: Float[Array, "tile n"]) -> Float[Array, "n tile"]:
    """A GPU would leave the rows as they lie, and each later kernel would then read in strides."""
    if hardware.on_cpu():
        return table.T
    return jax.lax.optimization_barrier(table.T.ravel()).reshape(table.shape[::-1])


def sum_of_broadcast(terms: Array, axis: int) -> Array:
    """The newest JAX's CPU library is slow at a sum that is fused with its broadcast terms."""
    return jnp.sum(jax.lax.optimization_barrier(terms) if hardware.on_cpu() else terms, axis=axis)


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
