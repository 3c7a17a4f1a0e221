"""Quasi-Newton steps that use the EM step as their gradient.

Near a fixed point the EM step is the gradient of the log-likelihood in the model's own metric. So
L-BFGS in that metric starts from plain EM, and learns only what EM gets wrong: its slow modes.
All vectors are held as coefficients on the remembered steps, so the recursion runs on their small
Gram matrix rather than on the parameters.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.solvers import extrapolation
from blockem_jax.solvers.extrapolation import difference

Vector = Float[Array, " basis"]

_REMEMBERED = 8
# No direction is taken to be flatter than this, relative to EM's own curvature.
_LEAST_CURVATURE = 1e-3
# Directions of which nothing is remembered get at most this many EM steps.
_LONGEST_PLAIN_STEP = 30


class Secants(NamedTuple):
    """Recent moves, oldest first, and by how much each one shortened the EM step."""

    moves: Any
    changes: Any

    @classmethod
    def empty(cls, model: LatentModel) -> "Secants":
        blank = extrapolation.stack(*[difference(model, model)] * _REMEMBERED)
        return cls(blank, blank)

    def plus(self, move: LatentModel, change: LatentModel) -> "Secants":
        return jax.tree.map(
            lambda old, new: jnp.concatenate([old[1:], new[None]]), self, Secants(move, change)
        )


class Direction(NamedTuple):
    extra: Any  # to add to the EM step
    length: Scalar  # of `extra`, in the model's metric
    horizon: Scalar  # the rounds EM would need along the flattest remembered move


def direction(
    model: LatentModel, secants: Secants, em_step: LatentModel, radius: Scalar, rows: Rows
) -> Direction:
    basis = jax.tree.map(lambda s, y, g: jnp.concatenate([s, y, g[None]]), *secants, em_step)
    gram = extrapolation.gram(model, basis, rows)
    unit = jnp.eye(len(gram), dtype=gram.dtype)

    def inner(a: Vector, b: Vector) -> Scalar:
        return jnp.sum(a[:, None] * gram * b[None])

    moves, changes, gradient = unit[:_REMEMBERED], unit[_REMEMBERED:-1], unit[-1]
    squares = jnp.diagonal(gram)[:_REMEMBERED]
    measured = safe_divide(jnp.diagonal(gram, _REMEMBERED)[:_REMEMBERED], squares)
    # Where EM is speeding up, as it does off a saddle, the curvature is negative: leap there too.
    curvature = jnp.maximum(jnp.abs(measured), _LEAST_CURVATURE)
    changes = changes + (curvature - measured)[:, None] * moves
    pairs = (moves, changes, safe_divide(jnp.ones_like(squares), curvature * squares))

    def remove(left: Vector, pair: tuple[Vector, Vector, Scalar]) -> tuple[Vector, Scalar]:
        move, change, scale = pair
        share = scale * inner(move, left)
        return left - share * change, share

    def restore(step: Vector, pair: tuple[Vector, Vector, Scalar, Scalar]) -> tuple[Vector, None]:
        move, change, scale, share = pair
        return step + (share - scale * inner(change, step)) * move, None

    left, shares = jax.lax.scan(remove, gradient, pairs, reverse=True)
    stiffness = safe_divide(curvature[-1] * squares[-1], inner(changes[-1], changes[-1]))
    step, _ = jax.lax.scan(
        restore, jnp.clip(stiffness, 1, _LONGEST_PLAIN_STEP) * left, (*pairs, shares)
    )
    extra = step - gradient
    length = jnp.sqrt(jnp.maximum(inner(extra, extra), 0))
    allowed = jnp.minimum(length, radius)
    flattest = jnp.min(jnp.where(squares > 0, jnp.abs(measured), 1))
    return Direction(
        extrapolation.combine(extra * safe_divide(allowed, length), basis), allowed, 1 / flattest
    )
