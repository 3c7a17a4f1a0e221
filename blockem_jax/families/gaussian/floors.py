"""Keeping full covariances factorable without giving up ascent."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from blockem_jax.families.gaussian.terms import Matrices
from blockem_jax.families.kernel import ByColumn
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose
from blockem_jax.numerics.elementary import divide, epsilon
from blockem_jax.programs.staging import (
    Branch,
    rarely,
)

# A direction that has just gone flat gets this many times the least eigenvalue, which leaves
# the other variances room to grow, but never more than _WIDEST times.
_FRESH = 20
_WIDEST = 500


def least_eigenvalue(like: Matrices) -> float:
    """The thinnest direction of a correlation matrix that its dtype can hold and factor."""
    return max(epsilon(like) ** 0.7, 4 * like.shape[-1] * epsilon(like))


def floor_columns(covariance: Matrices, floor: ByColumn, old: Matrices | None = None) -> Matrices:
    """Columns with variance under `floor` get exactly that, and no covariance with others.

    One that has covariances in `old` keeps them down to half the floor. From there, leaving
    `grain` behind gains more in Q than the covariances can be worth.
    """
    limit = floor if old is None else jnp.where(is_coupled(old), floor / 2, floor)
    low = linalg.diagonal(covariance) <= limit
    cut = low[:, :, None] | low[:, None, :]
    return jnp.where(cut, linalg.diagonal_matrix(floor), covariance)


def grain(covariance: Matrices, floor: ByColumn) -> ByColumn:
    """The least variance along a slanted direction: a rounded mean would fall off a thinner one.

    A column on its own may rest on `floor`, where its mean is exact.
    """
    rests = ~is_coupled(covariance) & (linalg.diagonal(covariance) >= floor)
    return jnp.maximum(jnp.where(rests, floor / 2, 2 * floor), 0)


def _thinnest(covariance: Matrices, minimum: ByColumn) -> Matrices:
    margin = least_eigenvalue(covariance) * linalg.diagonal(covariance)
    return linalg.diagonal_matrix(jnp.maximum(margin, minimum))


def is_flat(covariance: Matrices, minimum: ByColumn) -> Bool[Array, " components"]:
    return ~linalg.is_positive_definite(covariance - _thinnest(covariance, minimum))


def count_flat(covariance: Matrices, minimum: ByColumn) -> Int[Array, " components"]:
    """How many directions are too thin to hold, or thinner than `minimum`."""
    units = linalg.outer(jnp.sqrt(linalg.diagonal(covariance)))
    excess = (covariance - _thinnest(covariance, minimum)) / units
    return rarely(
        Branch.FLAT,
        ~linalg.is_positive_definite(excess),
        lambda: jnp.sum(jnp.linalg.eigvalsh(excess) <= 0, axis=1, dtype=jnp.int32),
        jnp.zeros(len(covariance), jnp.int32),
    )


def fill_flat(
    covariance: Matrices, previous: Matrices, pooled: Float[Array, " dim"], smooth: bool
) -> Matrices:
    """Give each flat direction a small variance.

    A direction that was already thin keeps the variance it had. A floor that followed the
    component's width instead would charge for any widening, and so block it. One that has just
    gone flat is set from the `pooled` variances, so that a column which depends on others adds
    the same to every component's score.
    """
    least = least_eigenvalue(covariance)
    widest = min(_WIDEST * least, 0.05)

    def ones_and_values_where_flat(values: Array) -> tuple[Array, Array]:
        flat, zero = (values < least).astype(values.dtype), jnp.zeros_like(values)
        return jnp.stack([zero, flat]), jnp.stack([flat, zero])

    def clipped(values: Array) -> tuple[Array, Array]:
        kept = jnp.clip(values, 2 * least, widest)
        return (kept == values).astype(values.dtype), jnp.where(kept == values, 0, kept)

    variance = linalg.diagonal(covariance)
    units = linalg.outer(jnp.sqrt(variance))
    projector, removed = linalg.map_spectrum(ones_and_values_where_flat, divide(covariance, units))
    # A column that is flat on its own has a ratio far beyond anything that will be kept.
    had = linalg.sandwich(projector, jnp.clip(divide(previous, units), -1e3, 1e3))
    relative = jnp.minimum(divide(pooled[None], variance), 1e3)
    fresh = linalg.sandwich(projector, linalg.diagonal_matrix(_FRESH * least * relative))
    was_thin = jnp.sum(linalg.diagonal(had - 2 * widest * projector), axis=1) <= 0
    filling = linalg.map_spectrum(clipped, choose(was_thin, had, fresh))
    if smooth:
        filling = _in_step_with(fresh, filling, projector)
    change = units * (linalg.sandwich(projector, filling) - removed)
    return covariance + _keeping_zeros(change, covariance)


def _in_step_with(fresh: Matrices, filling: Matrices, projector: Matrices) -> Matrices:
    """`filling`, with the relative changes of `fresh`, from which an earlier round set it.

    Any variance that a flat direction keeps is a fixed point, so that alone gives no derivative.
    """
    fixed, filling, projector = jax.lax.stop_gradient((fresh, filling, projector))
    outside = linalg.diagonal_matrix(jnp.ones_like(projector[:, 0])) - projector
    _, whitener = linalg.factor(fixed + least_eigenvalue(fixed) * outside)
    ratio = linalg.matmul(linalg.matmul(filling, whitener.mT), linalg.matmul(whitener, projector))
    return filling + linalg.symmetrise(linalg.matmul(ratio, fresh - fixed))


def raise_to(covariance: Matrices, minimum: ByColumn) -> Matrices:
    """The likeliest covariance that is at least `diag(minimum)` in every direction."""

    def short_of_one(values: Array) -> tuple[Array, Array]:
        low = (values < 1).astype(values.dtype)
        return -low, low

    # Columns with next to no minimum would make the scaled matrix too uneven to decompose.
    unit = jnp.maximum(minimum, least_eigenvalue(covariance) * linalg.diagonal(covariance))
    units = linalg.outer(jnp.sqrt(unit))
    lacking = linalg.map_spectrum(short_of_one, divide(covariance, units))
    return covariance + _keeping_zeros(units * lacking, covariance)


def is_coupled(covariance: Matrices) -> Bool[Array, "components dim"]:
    """Which columns have some covariance with another."""
    return jnp.any((covariance != 0) & ~jnp.eye(covariance.shape[1], dtype=bool)[None], axis=-1)


@jax.custom_jvp
def _keeping_zeros(change: Matrices, covariance: Matrices) -> Matrices:
    """`change`, without the rounding that would couple a column that is independent of all."""
    alone = ~is_coupled(covariance)
    cut = (alone[:, :, None] | alone[:, None, :]) & ~jnp.eye(alone.shape[1], dtype=bool)[None]
    return jnp.where(cut, 0, linalg.symmetrise(change))


# Other rows would couple those columns, so the derivative keeps no zeros.
_keeping_zeros.defjvps(lambda tangent, *_: linalg.symmetrise(tangent), None)
