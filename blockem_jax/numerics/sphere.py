"""The von Mises-Fisher distribution of y = 1 - cos(angle), without Bessel functions.

Those overflow in many dimensions. Over t = logit(y / 2) the density is smooth and has one mode, so
the trapezoid rule about that mode is exact to rounding, for any dimension and concentration.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from blockem_jax.numerics.elementary import Real, epsilon

# In units of the mode's width. On a circle, the tails take this long to vanish.
_STEP, _REACH = 0.25, 64


class Spread(NamedTuple):
    log_peak: Real  # the log density on the sphere, at the mean direction
    mean: Real  # of y
    variance: Real


def spread(concentration: Real, dim: int) -> Spread:
    half = (dim - 1) / 2
    step = _STEP / math.sqrt(max(half, 1))
    nodes = step * np.arange(-_REACH / _STEP, _REACH / _STEP + 1).astype(concentration.dtype)
    kappa, nodes = concentration[..., None], nodes.reshape((1,) * concentration.ndim + (-1,))
    mode = jax.lax.stop_gradient(2 * half / (kappa + half + jnp.hypot(kappa, half)))
    squeeze = jnp.log1p(mode / 2 * np.expm1(nodes))
    offsets = mode * jnp.expm1(nodes - squeeze)
    masses = jnp.exp(half * (nodes - 2 * squeeze) - kappa * offsets)
    total = jnp.sum(masses, axis=-1)
    shift = jnp.sum(masses * offsets, axis=-1) / total
    variance = jnp.sum(masses * (offsets - shift[..., None]) ** 2, axis=-1) / total
    mode = mode[..., 0]
    constant = half * math.log(math.pi) - math.lgamma(half) + math.log(step)
    log_mass = jnp.log(total) + half * jnp.log(mode * (2 - mode)) + constant
    return Spread(concentration * mode - log_mass, mode + shift, variance)


def best_concentration(gap: Real, dim: int) -> Real:
    """The one under which y has the mean `gap`: Banerjee's guess, and Newton's steps."""

    def closer(_: int, kappa: Real) -> Real:
        own = spread(kappa, dim)
        return jnp.maximum(kappa + (own.mean - gap) / own.variance, 0)

    length = 1 - gap
    guess = length * (dim - length**2) / (gap * (2 - gap))
    return jax.lax.fori_loop(0, 3 + gap.dtype.itemsize // 4, closer, guess)


def concentration_gain(old: Real, new: Real, gap: Real, dim: int) -> tuple[Real, Real]:
    """The rise in log_peak - concentration * gap, and the size of the terms that cancel in it."""
    step, at = new - old, spread(jnp.stack([old, (old + new) / 2, new]), dim)
    near = jnp.abs(step) < epsilon(old) ** 0.2 * (old + dim / 2)
    simpson = step * (at.mean[0] + 4 * at.mean[1] + at.mean[2]) / 6
    rise = jnp.where(near, simpson, at.log_peak[2] - at.log_peak[0])
    size = jnp.where(near, 0, 4 * dim + jnp.abs(at.log_peak[0]))
    return rise - step * gap, size + 8 * jnp.abs(step) * gap


def draw_gaps(key: PRNGKeyArray, concentration: Real, dim: int) -> Real:
    """One y for each concentration, by Wood's (1994) rejection sampler."""
    half, shape, dtype = (dim - 1) / 2, concentration.shape, concentration.dtype
    squeeze = half / (concentration + jnp.hypot(concentration, half))
    mode = 2 * squeeze / (1 + squeeze)

    def again(carried: tuple[PRNGKeyArray, Real]) -> tuple[PRNGKeyArray, Real]:
        key, beta_key, test_key = jax.random.split(carried[0], 3)
        z = jax.random.beta(beta_key, half, half, shape, dtype)
        y = 2 * squeeze * z / (1 - z + squeeze * z)
        fit = 2 * half * jnp.log1p((y - mode) * (1 - mode) / (mode * (2 - mode)))
        is_refused = fit - concentration * (y - mode) < -jax.random.exponential(
            test_key, shape, dtype
        )
        return key, jnp.where((carried[1] < 0) & ~is_refused, y, carried[1])

    unset = jnp.full(shape, -1, dtype)
    return jax.lax.while_loop(lambda carried: jnp.any(carried[1] < 0), again, (key, unset))[1]
