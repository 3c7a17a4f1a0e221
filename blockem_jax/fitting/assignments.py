"""Labels or responsibilities that a user gives to `init`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blockem_jax.data import arrays
from blockem_jax.families.kernel import Scores
from blockem_jax.numerics.control import is_traced


def read_assignments(
    labels: Any, responsibilities: Any, n_rows: int, size: int, dtype: np.dtype
) -> Array | None:
    """Whichever was given, checked. Traced bad values give a start that `fit` refuses."""
    if labels is not None and responsibilities is not None:
        raise ValueError("Give labels or responsibilities, not both.")
    if labels is None and responsibilities is None:
        return None
    name, shape = ("responsibilities", (n_rows, size)) if labels is None else ("labels", (n_rows,))
    given = arrays.as_numbers(responsibilities if labels is None else labels, name)
    if given.shape != shape:
        raise ValueError(
            f"{name} has shape {given.shape}, but {n_rows} rows and {size} components need {shape}."
        )
    values = arrays.to_device(given, dtype)
    if labels is None:
        good = jnp.all(values >= 0, axis=1) & (jnp.abs(jnp.sum(values, axis=1) - 1) <= 1e-3)
        rule = "Each row must be 0 or more, and add up to 1."
    else:
        good = (values >= 0) & (values < size) & (values == jnp.round(values))
        rule = f"Each must be a whole number from 0 to {size - 1}."
    if not is_traced(good) and not jnp.all(good):
        row = int(jnp.argmin(good))
        raise ValueError(f"{name} has {given[row]} at row {row}. {rule}")
    return jnp.where(jnp.all(good), values, jnp.nan)


def shares_from(given: Array, weights: Float[Array, " tile"], size: int) -> Scores:
    """Weighted responsibilities for a tile, from its labels or its rows of responsibilities."""
    if given.ndim == 2:
        return given.T * weights[None]
    members = jax.nn.one_hot(given.astype(jnp.int32), size, dtype=weights.dtype, axis=0)
    return members * jnp.where(jnp.isnan(given), jnp.nan, weights)[None]
