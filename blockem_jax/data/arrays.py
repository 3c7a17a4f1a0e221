"""Turning what users pass into arrays, without silently changing their numbers."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blockem_jax.numerics.control import is_traced

AnyArray = Array | np.ndarray

# Rounding by this share of a standard deviation adds 0.1% to the variance.
_HARMFUL_ROUNDING = 0.03
_PROBE_ROWS = 2048


def as_numbers(values: Any, name: str) -> AnyArray:
    """An array of real numbers, left where it is and in its own type."""
    if isinstance(values, list | tuple) and is_traced(values):
        values = jnp.asarray(values)
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked cells. Fill them, or drop their rows.")
    if not isinstance(values, jax.Array):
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


def float_type(*arrays: Any) -> np.dtype:
    """float64 if x64 is on and any array is float64, or none is floating; otherwise float32."""
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    wide = not sizes or max(sizes) > 4
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def as_type(values: AnyArray, dtype: Any) -> AnyArray:
    if isinstance(values, jax.Array):
        return values if values.dtype == dtype and not values.weak_type else values.astype(dtype)
    with np.errstate(over="ignore"):  # an overflow becomes inf, which the row checks name
        return np.asarray(values, dtype, order="C")


def on_device(values: AnyArray) -> Array:
    return values if isinstance(values, jax.Array) else jax.device_put(values)


def to_device(values: AnyArray, dtype: Any) -> Array:
    return on_device(as_type(values, dtype))


def as_parameter(values: Any, name: str) -> Float[Array, "..."]:
    numbers = as_numbers(values, name)
    return to_device(numbers, float_type(numbers))


def broadcast_parameter(values: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    numbers = as_numbers(values, name)
    try:
        spread = numbers.__array_namespace__().broadcast_to(numbers, shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} has shape {numbers.shape}. Give one number, or an array that broadcasts to "
            f"{shape}."
        ) from None
    return to_device(spread, dtype)


def as_table(values: Any, name: str) -> AnyArray:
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


def read_weights(sample_weight: Any, n_rows: int) -> AnyArray | None:
    if sample_weight is None:
        return None
    weights = as_numbers(sample_weight, "sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but the data has {n_rows} rows. "
            "Give one weight for each row."
        )
    return weights


def _loses_digits(table: AnyArray, dtype: np.dtype) -> bool:
    """Whether converting a host array to `dtype` can round it."""
    return isinstance(table, np.ndarray) and not np.can_cast(table.dtype, dtype)


def refuse_rounded_columns(table: np.ndarray, dtype: np.dtype, label: Callable[[int], Any]) -> None:
    """Raise if `dtype` is too coarse for the overall spread of a column."""
    if not _loses_digits(table, dtype) or table.ndim != 2:
        return
    probe = table[:: -(-len(table) // _PROBE_ROWS)].astype(np.float64)
    seen: dict[str, Any] = {"axis": 0, "keepdims": True, "where": ~np.isnan(probe)}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        refuse_rounded_clusters(table, dtype, np.mean(probe, **seen), np.std(probe, **seen), label)


def refuse_rounded_clusters(
    table: np.ndarray,
    dtype: np.dtype,
    centres: Float[AnyArray, "clusters columns"],
    spreads: Float[AnyArray, "clusters columns"],
    label: Callable[[int], Any],
) -> None:
    """Raise if `dtype` is too coarse for the values around any of the `centres`."""
    if not _loses_digits(table, dtype):
        return
    centres, spreads = np.asarray(centres, float), np.asarray(spreads, float)
    steps = np.abs(centres) * np.finfo(dtype).eps
    for cluster, column in np.argwhere(steps > _HARMFUL_ROUNDING * spreads):
        centre, step = centres[cluster, column], steps[cluster, column]
        values = table[:, column].astype(np.float64)
        near = values[np.abs(values - centre) <= 3 * spreads[cluster, column] + step]
        if len(near) < 2:
            continue
        spread = np.std(near - near[0])
        # Differences in the last digits of float64 are themselves rounding, not structure.
        varies = spread > 1e-13 * abs(centre)
        if varies and np.std(near - near.astype(dtype)) > _HARMFUL_ROUNDING * spread:
            raise ValueError(
                f"Column {label(int(column))!r} of the data has values near {centre:.6g} that "
                "vary by about "
                f"{spread:.3g}, but {dtype} only resolves steps of about {step:.3g} there. "
                "Subtract an offset from the column, or turn on float64 with "
                "jax.config.update('jax_enable_x64', True)."
            )


def as_integers(values: AnyArray, name: str) -> AnyArray:
    """Integers or booleans as they are, unless JAX would wrap them round."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype != values.dtype and not np.array_equal(values, values.astype(dtype)):
        raise ValueError(
            f"{name} has integers too large for {dtype}. Subtract an offset, or turn on 64-bit "
            "types with jax.config.update('jax_enable_x64', True)."
        )
    return as_type(values, dtype)
