"""Known labels, and responsibilities, that users give for their rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from blockem_jax.data import arrays
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.rows import Rows
from blockem_jax.numerics.control import is_traced


def _read(values: Any, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    given = arrays.as_numbers(values, name)
    if given.shape != shape:
        raise ValueError(
            f"{name} has shape {given.shape}, but these rows and components need {shape}."
        )
    return arrays.as_type(given, dtype)


def _all_good(good: Any, values: Any, name: str, rule: str) -> Any:
    if not is_traced(good) and not good.all():
        row = int(good.argmin())
        shown = ", ".join(f"{value:g}" for value in np.ravel(values[row]))
        raise ValueError(f"{name} has {shown} at row {row}. {rule}")
    return good.all()


def read_labels(labels: Numbers, n_rows: int, n_labels: int) -> tuple[Any, Any]:
    """The labels as integers, left where they are, and whether traced ones are valid."""
    if n_labels == 0:
        raise TypeError("Only a Mixture takes labels. Put them in your own model's data.")
    values = _read(labels, "labels", (n_rows,), np.float32)
    values = values.__array_namespace__().where(values != values, -1, values)
    good = (values >= -1) & (values < n_labels) & (values == values.round())
    rule = f"Each must be a whole number from 0 to {n_labels - 1}, or -1 where it is not known."
    valid = _all_good(good, values, "labels", rule)
    return values.astype(np.int32), valid


def as_responsibilities(given: object, rows: Rows, size: int) -> Float[Array, "rows components"]:
    """Traced bad values become NaN, which gives a start that `fit` refuses."""
    if not rows.source.is_local:
        raise ValueError("responsibilities need the rows on one device. Give labels instead.")
    values = _read(given, "responsibilities", (len(rows), size), rows.dtype)
    good = (values >= 0).all(axis=1) & (abs(values.sum(axis=1) - 1) <= 1e-3)
    rule = "Each row must be 0 or more, and add up to 1."
    return jnp.where(_all_good(good, values, "responsibilities", rule), values, jnp.nan)
