"""Pieces that the fast and the centred Gaussian kernels share."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.kernel import ByColumn, PerComponent
from blockem_jax.numerics import hardware
from blockem_jax.numerics.elementary import HALF_LOG_TAU, epsilon
from blockem_jax.numerics.products import join

Matrices = Float[Array, "components dim dim"]
Values = Float[Array, "tile dim"]
Padded = Float[Array, "dim+1 tile"]  # a row of ones, then the columns
Sums = Float[Array, "components features"]


def log_peak(inverse_widths: Float[Array, "... dim"]) -> Float[Array, "..."]:
    """The log density at the mean, from the diagonal of the whitening matrix."""
    return jnp.sum(jnp.log(inverse_widths) - HALF_LOG_TAU, axis=-1)


def cancellation_limit(like: Array) -> float:
    """Up to this factor, cancellation leaves variances 3 digits in float32 and 8 in float64."""
    return 2.0**10 if like.dtype.itemsize == 4 else 2.0**20


def score_error(mean: ByColumn, precision: ByColumn, cancellation: ByColumn) -> PerComponent:
    eps = epsilon(mean)
    # Rounding the mean itself costs this much, except at the floor, where it is exact.
    misplaced = (eps * mean) ** 2 * precision
    terms = eps * (cancellation + jnp.abs(jnp.log(precision)))
    error = jnp.sum(terms + jnp.where(misplaced < 0.2, misplaced / 16, 0), axis=1)
    return jax.lax.stop_gradient(error)


def pairs(dim: int, full: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which two entries of (1, x) each feature multiplies: 1, then x, then the second order."""
    if full:
        first, second = np.triu_indices(dim + 1)
        return first, second
    columns = np.arange(1, dim + 1)
    return np.r_[0, 0 * columns, columns], np.r_[0, columns, columns]


def pair_products(padded: Padded, full: bool) -> Float[Array, "features tile"]:
    """Those features. On a CPU, gathering their factors vectorises, where joining does not."""
    if not (full or hardware.on_cpu()):
        return jnp.concatenate([padded, padded[1:] ** 2])
    first, second = pairs(len(padded) - 1, full)
    return padded[first] * padded[second]


def unpack(sums: Sums, dim: int, full: bool) -> Moments:
    """Moments from the sums of those features."""
    second_order = sums[:, dim + 1 :]
    if full:
        first, second = pairs(dim, full)
        place = np.zeros((dim + 1, dim + 1), np.int32)
        place[first, second] = place[second, first] = np.arange(len(first))
        second_order = sums[:, place[1:, 1:]]
    return Moments.from_sums(sums[:, 0], sums[:, 1 : dim + 1], second_order)


def with_ones(columns: Float[Array, "dim tile"]) -> Padded:
    return join(jnp.ones_like(columns[:1]), columns)
