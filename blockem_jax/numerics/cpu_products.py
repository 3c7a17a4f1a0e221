"""a @ b.T on a CPU, with the taller operand first, since its libraries repack the second."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# XLA runs a matrix product with fewer results than this as a plain loop.
_FEWEST_RESULTS = 15


def inner_products(a: Float[Array, "m tile"], b: Float[Array, "n tile"]) -> Float[Array, "m n"]:
    if len(a) * len(b) < _FEWEST_RESULTS:
        a, rows = jax.lax.optimization_barrier((a, list(b)))  # or each product works `a` out anew
        return jnp.stack([jnp.inner(a, row, precision="highest") for row in rows], axis=1)
    return _swapped(a, b) if len(a) < len(b) else jnp.inner(a, b, precision="highest")


def _second_first(a: Float[Array, "m tile"], b: Float[Array, "n tile"]) -> Float[Array, "m n"]:
    return jax.lax.optimization_barrier(inner_products(b, a)).T


def _swapped_in_lanes(size: int, batched: list[bool], a: Array, b: Array) -> tuple[Array, bool]:
    """Lanes that share `b` make one tall `a`, which XLA would copy if it went second."""
    if batched[1]:
        return jax.vmap(_second_first, (0 if batched[0] else None, 0))(a, b), True
    return inner_products(a.reshape(-1, a.shape[2]), b).reshape(size, -1, len(b)), True


_swapped_by_lanes = jax.custom_batching.custom_vmap(_second_first)
_swapped_by_lanes.def_vmap(_swapped_in_lanes)
# JAX cannot run a function with its own `vmap` rule backwards, so the derivative goes without.
_swapped = jax.custom_jvp(_swapped_by_lanes)
_swapped.defjvps(
    lambda change, _, a, b: _second_first(change, b),
    lambda change, _, a, b: _second_first(a, change),
)
