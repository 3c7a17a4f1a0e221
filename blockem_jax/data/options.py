"""Checking the numbers that users give as options."""

import functools
import math
import operator
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from blockem_jax.numerics.control import is_traced

NEVER = 2**30  # as a number of rounds


def as_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number that fixes a shape, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(
            f"{name} fixes a shape, so it must be a Python integer, not a traced value."
        )
    try:
        count = (
            int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        )
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} is {count}, but must be at least {least}.")
    return count


def as_interval(value: object, name: str, least: int = 1) -> Any:
    """A number of rounds, which may be traced. None means never."""
    if is_traced(value):
        return value
    return NEVER if value is None else min(as_count(value, name, least), NEVER)


def as_real(
    value: object, name: str, low: float = 0, high: float = math.inf, open_low: bool = False
) -> Any:
    """A number in a range, which may be traced. Always a float, so that no value retraces."""
    if is_traced(value):
        return value
    if not isinstance(value, int | float | np.number | np.ndarray | jax.Array) or np.ndim(value):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not low <= number <= high or (open_low and number == low):
        raise ValueError(
            f"{name} is {number}, but must lie in {'(' if open_low else '['}{low}, {high}]."
        )
    return number


def key_from_seed(seed: int) -> jax.Array:
    """As `jax.random.key(seed)`, which would compile two programs."""
    words = np.array(divmod(seed % 2**64, 2**32), "u4")
    with jax.ensure_compile_time_eval():
        return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


@functools.cache
def _first_key(_device: object) -> jax.Array:
    return key_from_seed(0)


def as_key(key: object) -> jax.Array:
    """A typed PRNG key. None gives a fixed one, so that results repeat."""
    if key is None:
        return _first_key(jax.extend.backend.get_default_device())
    if isinstance(key, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key  # type: ignore[return-value]
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jax.numpy.asarray(key))
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")
