"""A scan that keeps the total of its last few terms, at a cost that ignores how many those are.

Subtracting the oldest term would drift, and could turn a total negative. So the steps go in
stretches as long as the window. A window is then the end of one stretch and the beginning of the
next, and both of those are running totals.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from blockem_jax.numerics.control import take, zeros_from
from blockem_jax.numerics.merging import merge

T = TypeVar("T")

# From the carry, the step's number and the total of the earlier terms that stay in the window:
# the next carry, the step's own term, and its output.
Step = Callable[[T, Int[Array, ""], PyTree], tuple[T, PyTree, PyTree]]


def sliding_scan(step: Step, carry: T, earlier: PyTree, length: int) -> tuple[T, PyTree]:
    """The last carry and the stacked outputs. `earlier` is a window of terms, oldest first."""
    window = len(jax.tree.leaves(earlier)[0])
    nothing = jax.tree.map(jnp.zeros_like, take(earlier, 0))
    step = jax.jit(step)  # one trace then serves both the shapes and the loop
    blank = zeros_from(jax.eval_shape(step, carry, jnp.int32(0), nothing)[2])

    def one(carried: tuple[T, PyTree], given: tuple[Array, PyTree]) -> tuple[Any, Any]:
        (carry, begun), (number, ended) = carried, given

        def taken() -> tuple[Any, Any]:
            after, term, output = step(carry, number, merge(ended, begun))
            return (after, merge(begun, term)), (term, output)

        if length % window == 0:
            return taken()
        return jax.lax.cond(number < length, taken, lambda: (carried, (nothing, blank)))

    def stretch(carried: tuple[T, PyTree], numbers: Array) -> tuple[Any, Any]:
        carry, terms = carried
        _, ends = jax.lax.scan(
            lambda later, t: (merge(t, later), later), nothing, terms, reverse=True
        )
        (carry, _), (terms, outputs) = jax.lax.scan(one, (carry, nothing), (numbers, ends))
        return (carry, terms), outputs

    numbers = jnp.arange(-(-length // window) * window, dtype=jnp.int32).reshape(-1, window)
    (carry, _), outputs = jax.lax.scan(stretch, (carry, earlier), numbers)
    return carry, jax.tree.map(lambda a: a.reshape(numbers.size, *a.shape[2:])[:length], outputs)
