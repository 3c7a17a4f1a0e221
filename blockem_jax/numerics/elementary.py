"""Elementwise functions that stay accurate, and differentiable, at their awkward points."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

Real = Float[Array, "..."]

HALF_LOG_TAU = math.log(2 * math.pi) / 2
# The relative error of a sum over a tile, in units of epsilon.
SUM_ERROR = 32


def epsilon(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps)


@jax.custom_jvp
def divide(numerator: Real, denominator: Real) -> Real:
    """The quotient. JAX's own derivative squares the denominator, which a floor would underflow."""
    return numerator / denominator


@divide.defjvp
def _divide_change(primals: PyTree, tangents: PyTree) -> tuple[Real, Real]:
    quotient = divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def safe_divide(numerator: Real, denominator: Real) -> Real:
    """The quotient, or 0 where the denominator is 0."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def safe_log(values: Real) -> Real:
    """The logarithm, with a gradient of 0 rather than NaN at 0."""
    zero = values == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, values)))


def weighted(weights: Real, values: Real) -> Real:
    """The product, in which 0 times infinity is 0."""
    return weights * jnp.where(weights == 0, 0, values)


def grown(values: Real, change: Real) -> Real:
    """`values` plus `change` to first order, but never under half of `values`."""
    return values + change + safe_divide(change, values) * change / 2


def moved_on_simplex(shares: Real, change: Real, axis: int | None) -> Real:
    """`grown`, and scaled to add up to 1. No share more than triples, or leaves 0."""
    shares = grown(shares, jnp.clip(change, -shares, shares))
    return safe_divide(shares, jnp.sum(shares, axis, keepdims=True))


def log_gap(new: Real, old: Real) -> Real:
    """r - 1 - log(r) for r = new / old, with full relative accuracy as r nears 1.

    Gains in Q are sums of such terms, so they stay visible far below the rounding of Q itself.
    """
    change = (new - old) / old
    near = jnp.abs(change) < 0.01
    small = jnp.where(near, change, 0)
    series = small**2 * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small * (1 / 5 - small / 6))))
    close = jnp.abs(change) < 0.5
    logarithm = jnp.where(
        close, jnp.log1p(jnp.where(close, change, 0)), jnp.log(new) - jnp.log(old)
    )
    return jnp.where(near, series, change - logarithm)
