"""Turning what users pass into arrays, without silently changing their numbers."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PyTree

from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced

AnyArray = Array | np.ndarray

# At this alignment a CPU device uses an array where it lies. Its own copy would take four times as
# long as NumPy's, which gets huge pages.
_ALIGNMENT, _FEWEST_ALIGNED_BYTES = 64, 2**20


class HasArray(Protocol):
    def __array__(self) -> np.ndarray: ...


# Whatever NumPy would make an array of.
Numbers = ArrayLike | HasArray | Sequence["Numbers"]


def as_numbers(values: object, name: str) -> AnyArray:
    """An array of real numbers, left where it is and in its own type."""
    if isinstance(values, list | tuple) and is_traced(values):
        values = jnp.asarray(values)
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked cells. Fill them, or drop their rows.")
    # With x64 off, JAX would round a 64-bit array at its first use, before any check.
    if not isinstance(values, jax.Array) or not is_native(values.dtype):
        given = type(values).__name__
        try:
            values = np.asarray(values)
            if values.dtype == object and not any(isinstance(v, str) for v in values.flat):
                values = values.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must be a dense, rectangular array of numbers, but this {given} is "
                f"not: {error}"
            ) from error
    real = (jnp.floating, jnp.integer, jnp.bool_)
    if values.dtype.kind in "mM" or not any(jnp.issubdtype(values.dtype, kind) for kind in real):
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {values.dtype} (shape {values.shape}). "
            "Encode text and dates as numbers, and split complex values into two columns."
        )
    return values


def is_native(dtype: DTypeLike) -> bool:
    """Whether JAX, as it is now set, computes in this type."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) == dtype


def float_type(*arrays: Any) -> np.dtype:
    """float64 if x64 is on and any array is float64, or none is floating; otherwise float32."""
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    wide = not sizes or max(sizes) > 4
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def as_type(values: AnyArray, dtype: DTypeLike) -> AnyArray:
    if isinstance(values, jax.Array):
        return values if values.dtype == dtype and not values.weak_type else values.astype(dtype)
    values = np.asarray(values)
    if values.dtype == dtype and values.flags.c_contiguous:
        return values
    with np.errstate(over="ignore"):  # an overflow becomes inf, which the row checks name
        return _copied(values, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _copied(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if values.nbytes < _FEWEST_ALIGNED_BYTES or np.ma.isMaskedArray(values):  # keeps the mask
        return values.astype(dtype, order="C")
    copy = aligned_empty(values.shape, dtype)
    copy[...] = values
    return copy


def _shareable(values: Any) -> Any:
    is_large = isinstance(values, np.ndarray) and values.nbytes >= _FEWEST_ALIGNED_BYTES
    if is_large and values.ctypes.data % _ALIGNMENT and hardware.on_cpu():
        return _copied(values, values.dtype)
    return values


def on_device(values: AnyArray) -> Array:
    return values if isinstance(values, jax.Array) else jax.device_put(_shareable(values))


def all_on_device(tree: PyTree) -> Any:
    """In one transfer, which costs far less than one for each array."""
    leaves, structure = jax.tree.flatten(tree)
    if not (absent := [_shareable(leaf) for leaf in leaves if not isinstance(leaf, jax.Array)]):
        return tree
    moved = iter(jax.device_put(absent))
    return jax.tree.unflatten(
        structure, [leaf if isinstance(leaf, jax.Array) else next(moved) for leaf in leaves]
    )


def owned(values: Any) -> Any:
    """A copy of a NumPy array, which the caller cannot change. JAX arrays never change.

    On a CPU, `device_put` shares the array's memory when it can, whatever `may_alias` says.
    """
    return _copied(values, values.dtype) if isinstance(values, np.ndarray) else values


def to_device(values: AnyArray, dtype: DTypeLike) -> Array:
    """As an array that shares no memory with the caller."""
    return on_device(owned(as_type(values, dtype)))


def as_parameter(values: object, name: str) -> Float[Array, "..."]:
    numbers = as_numbers(values, name)
    return to_device(numbers, float_type(numbers))


def broadcast_parameter(
    values: object, name: str, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    numbers = as_numbers(values, name)
    try:
        spread = numbers.__array_namespace__().broadcast_to(numbers, shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} has shape {numbers.shape}. Give one number, or an array that broadcasts to "
            f"{shape}."
        ) from None
    return to_device(spread, dtype)


def as_matrix(values: object, name: str) -> AnyArray:
    """A (rows, columns) array; a 1-D array is one column."""
    table = as_numbers(values, name)
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (rows, columns) or (rows,), with at least one column, but "
            f"has shape {table.shape}. Reshape it so that each row is one observation."
        )
    return table


def read_weights(sample_weight: Numbers | None, size: int, unit: str = "row") -> AnyArray | None:
    if sample_weight is None:
        return None
    weights = as_numbers(sample_weight, "sample_weight")
    if weights.shape != (size,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but the data has {size} {unit}s. "
            f"Give one weight for each {unit}."
        )
    return weights


def as_integers(values: AnyArray, name: str) -> AnyArray:
    """Integers or booleans as they are, unless JAX would wrap them round."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype != values.dtype and not np.array_equal(values, values.astype(dtype)):
        raise ValueError(
            f"{name} has integers too large for {dtype}. Subtract an offset, or turn on 64-bit "
            "types with jax.config.update('jax_enable_x64', True)."
        )
    return as_type(values, dtype)
