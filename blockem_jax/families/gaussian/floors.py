"""Keeping full covariances factorable without giving up ascent."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from blockem_jax.families.gaussian.terms import Matrices
from blockem_jax.families.kernel import ByColumn
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import when
from blockem_jax.numerics.elementary import epsilon

# A direction that has just gone flat gets this many times the least eigenvalue, which leaves
# the other variances room to grow, but never more than _WIDEST times.
_FRESH = 20
_WIDEST = 500


def least_eigenvalue(like: Matrices) -> float:
    """The thinnest direction of a correlation matrix that its dtype can hold and factor."""
    return max(epsilon(like) ** 0.7, 4 * like.shape[-1] * epsilon(like))


def floor_columns(covariance: Matrices, floor: ByColumn) -> Matrices:
    """Columns with variance under `floor` get exactly that, and no covariance with others."""
    low = linalg.diagonal(covariance) <= floor
    cut = low[:, :, None] | low[:, None, :]
    return jnp.where(cut, linalg.diagonal_matrix(floor), covariance)


def is_flat(covariance: Matrices) -> Bool[Array, " components"]:
    margin = least_eigenvalue(covariance) * linalg.diagonal(covariance)
    return ~linalg.is_positive_definite(covariance - linalg.diagonal_matrix(margin))


def count_flat(covariance: Matrices, minimum: ByColumn | None) -> Int[Array, " components"]:
    """How many directions are too thin to hold, or thinner than the user's `minimum`."""
    variance = linalg.diagonal(covariance)
    margin = least_eigenvalue(covariance) * variance
    margin = margin if minimum is None else jnp.maximum(margin, minimum)
    excess = (covariance - linalg.diagonal_matrix(margin)) / linalg.outer(jnp.sqrt(variance))
    return when(
        ~linalg.is_positive_definite(excess),
        lambda: jnp.sum(jnp.linalg.eigvalsh(excess) <= 0, axis=1, dtype=jnp.int32),
        jnp.zeros(len(covariance), jnp.int32),
    )


def fill_flat(covariance: Matrices, previous: Matrices, pooled: Float[Array, " dim"]) -> Matrices:
    """Give each flat direction a small variance.

    A direction that was already thin keeps the variance it had. A floor that followed the
    component's width instead would charge for any widening, and so block it. One that has just
    gone flat is set from the `pooled` variances, so that a column which depends on others adds
    the same to every component's score.
    """
    least = least_eigenvalue(covariance)
    variance = linalg.diagonal(covariance)
    units = linalg.outer(jnp.sqrt(variance))
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(covariance / units))
    flat = values < least
    projector = linalg.from_spectrum(flat.astype(values.dtype), vectors)
    widest = min(_WIDEST * least, 0.05)
    # A column that is flat on its own has a ratio far beyond anything that will be kept.
    had = linalg.sandwich(projector, jnp.clip(previous / units, -1e3, 1e3))
    relative = jnp.minimum(pooled[None] / variance, 1e3)
    fresh = linalg.sandwich(projector, linalg.diagonal_matrix(_FRESH * least * relative))
    n_flat = jnp.sum(flat, axis=1).astype(values.dtype)
    was_thin = jnp.sum(linalg.diagonal(had), axis=1) <= 2 * widest * n_flat
    levels, axes = jnp.linalg.eigh(
        jax.lax.stop_gradient(jnp.where(was_thin[:, None, None], had, fresh))
    )
    filling = linalg.from_spectrum(jnp.clip(levels, 2 * least, widest), axes)
    removed = linalg.from_spectrum(jnp.where(flat, values, 0), vectors)
    return _add_where_coupled(covariance, units * (linalg.sandwich(projector, filling) - removed))


def raise_to(covariance: Matrices, minimum: ByColumn) -> Matrices:
    """The likeliest covariance that is at least `diag(minimum)` in every direction."""
    # Columns with next to no minimum would make the scaled matrix too uneven to decompose.
    unit = jnp.maximum(minimum, least_eigenvalue(covariance) * linalg.diagonal(covariance))
    units = linalg.outer(jnp.sqrt(unit))
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(covariance / units))
    lacking = linalg.from_spectrum(jnp.maximum(1 - values, 0), vectors)
    return _add_where_coupled(covariance, units * lacking)


def _add_where_coupled(covariance: Matrices, change: Matrices) -> Matrices:
    """Add `change`, keeping the exact zeros of columns that are independent of all others."""
    alone = jnp.sum(covariance != 0, axis=-1) == 1
    cut = (alone[:, :, None] | alone[:, None, :]) & ~jnp.eye(alone.shape[1], dtype=bool)[None]
    return covariance + jnp.where(cut, 0, jax.lax.stop_gradient(linalg.symmetrise(change)))
