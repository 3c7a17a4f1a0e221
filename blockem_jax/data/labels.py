"""Known labels, and responsibilities, that users give for their rows."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from blockem_jax.data import arrays
from blockem_jax.data.rows import Rows
from blockem_jax.numerics.control import is_traced, replace


def _read(values: Any, name: str, shape: tuple[int, ...], rows: Rows) -> Array:
    given = arrays.as_numbers(values, name)
    if given.shape != shape:
        raise ValueError(
            f"{name} has shape {given.shape}, but these rows and components need {shape}."
        )
    return arrays.to_device(given, rows.dtype)


def _all_good(good: Bool[Array, " rows"], values: Array, name: str, rule: str) -> Bool[Array, ""]:
    if not is_traced(good) and not jnp.all(good):
        row = int(jnp.argmin(good))
        shown = ", ".join(f"{value:g}" for value in jnp.ravel(values[row]).tolist())
        raise ValueError(f"{name} has {shown} at row {row}. {rule}")
    return jnp.all(good)


def with_labels(rows: Rows, labels: Any, n_labels: int) -> Rows:
    if n_labels == 0:
        raise TypeError("Only a Mixture takes labels. Put them in your own model's data.")
    values = _read(labels, "labels", (len(rows),), rows)
    values = jnp.where(jnp.isnan(values), -1, values)
    good = (values >= -1) & (values < n_labels) & (values == jnp.round(values))
    rule = f"Each must be a whole number from 0 to {n_labels - 1}, or -1 where it is not known."
    valid = rows.summary.valid & _all_good(good, values, "labels", rule)
    return replace(
        rows, labels=values.astype(jnp.int32), summary=replace(rows.summary, valid=valid)
    )


def as_responsibilities(given: Any, rows: Rows, size: int) -> Float[Array, "rows components"]:
    """Traced bad values become NaN, which gives a start that `fit` refuses."""
    values = _read(given, "responsibilities", (len(rows), size), rows)
    good = jnp.all(values >= 0, axis=1) & (jnp.abs(jnp.sum(values, axis=1) - 1) <= 1e-3)
    rule = "Each row must be 0 or more, and add up to 1."
    return jnp.where(_all_good(good, values, "responsibilities", rule), values, jnp.nan)
