"""Gamma-function terms in forms that do not cancel when their arguments are large."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln

from blockem_jax.numerics.elementary import HALF_LOG_TAU, Real, epsilon, log_gap, safe_divide


def _series_edge(like: Real) -> float:
    """From here up, the asymptotic series are exact to rounding."""
    return 3.0 if like.dtype.itemsize <= 4 else 12.0


def _by_size(a: Real) -> tuple[Real, Real, Real]:
    """Where the series holds, and a safe argument for each side."""
    edge = _series_edge(a)
    return a >= edge, jnp.minimum(a, edge), jnp.maximum(a, edge)


def _tail(large: Real) -> Real:
    """What Stirling's formula leaves out of log Gamma."""
    r = large**-2
    return (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / large


def _series(large: Real) -> Real:
    return jnp.log(large) / 2 - HALF_LOG_TAU - _tail(large)


def _slope_series(large: Real) -> Real:
    r = large**-2
    return 0.5 / large + r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r / 132))))


def stirling(a: Real) -> Real:
    """a log(a) - a - log Gamma(a)"""
    is_large, small, large = _by_size(a)
    direct = small * jnp.log(small) - small - gammaln(small)
    return jnp.where(is_large, _series(large), direct)


def stirling_slope(a: Real) -> Real:
    """log(a) - digamma(a), the derivative of `stirling`."""
    is_large, small, large = _by_size(a)
    return jnp.where(is_large, _slope_series(large), jnp.log(small) - digamma(small))


def after_counts(shape: Real, counts: Real, slope: bool) -> Real:
    """`stirling` or its slope at `shape` plus whole `counts`, with no gamma function for each."""
    edge = _series_edge(shape)
    large = shape + jnp.maximum(counts, edge)
    total = _slope_series(large) if slope else _series(large)
    for small in range(int(edge)):
        known = (stirling_slope if slope else stirling)(shape + small)
        total = jnp.where(counts == small, jax.lax.optimization_barrier(known), total)
    return total


def gamma_shape(gap: Real) -> Real:
    """The shape that maximises stirling(shape) - shape * gap."""

    # On log scales the slope falls at a rate between 1 and 1.17, so each step gains a digit.
    def closer(_: int, shape: Real) -> Real:
        return shape * (stirling_slope(shape) / gap) ** 0.93

    return jax.lax.fori_loop(0, 2 * gap.dtype.itemsize, closer, 0.7 / gap)


def shape_gain(old: Real, new: Real, gap: Real) -> tuple[Real, Real]:
    """The rise in stirling(shape) - shape * gap, and the size of the terms that cancel in it."""
    step = new - old
    slopes = stirling_slope(jnp.stack([old, old + step / 2, new]))
    before, after = stirling(jnp.stack([old, new]))
    near = jnp.abs(step) < epsilon(old) ** 0.2 * old
    rise = jnp.where(near, step * (slopes[0] + 4 * slopes[1] + slopes[2]) / 6, after - before)
    return rise - step * gap, jnp.where(near, 0, 4 + jnp.abs(before)) + 8 * jnp.abs(step) * gap


def inverse_digamma(target: Real) -> Real:
    def closer(_: int, a: Real) -> Real:
        # The divisor is within 3% of the trigamma function, which is slow to compile.
        return a - (digamma(a) - target) / (1 / (a + 0.5) + a**-2)

    guess = jnp.where(target > -2.2, jnp.exp(target) + 0.5, -1 / jnp.minimum(target + 0.577, -1))
    return jax.lax.fori_loop(0, 2 * target.dtype.itemsize, closer, guess)


def log_factorial(count: Real) -> Real:
    """For whole numbers, at the cost of one logarithm. `gammaln` takes several, and a sine."""
    edge = _series_edge(count)
    argument = count
    for small in range(int(edge)):
        argument = jnp.where(count == small, float(math.factorial(small)), argument)
    logarithm = jnp.log(argument)
    series = (count + 0.5) * logarithm - count + HALF_LOG_TAU + _tail(jnp.maximum(count, edge))
    return jnp.where(count < edge, logarithm, series)


def poisson_log_prob(count: Real, rate: Real) -> Real:
    some, positive = jnp.where(count > 0, count, 1), jnp.where(rate > 0, rate, 1)
    ordinary = stirling(some) - jnp.log(some) - some * log_gap(positive, some)
    return jnp.where(count > 0, jnp.where(rate > 0, ordinary, -jnp.inf), -rate)


def rate_gain(old: Real, new: Real, events: Real, exposure: Real) -> tuple[Real, Real]:
    """The rise in events * log(rate) - exposure * rate, and the size of the terms that cancel.

    Both ends are measured from the best rate, which makes them second-order quantities. For
    probabilities the second term sums to 0, so this is their gain in Q too.
    """
    best = safe_divide(events, exposure)
    seen = best > jnp.maximum(old, 1) * (float(jnp.finfo(best.dtype).tiny) / epsilon(best))
    best = jnp.where(seen, best, 1)
    before, after = (
        jnp.where(seen, events * log_gap(jnp.where(seen, rate, 1), best), exposure * rate)
        for rate in (old, new)
    )
    return before - after, before + after


def best_rate(events: Real, exposure: Real, otherwise: Real) -> Real:
    """events / exposure. One that underflowed to 0 would rule out rows that it still explains."""
    rate = jnp.maximum(safe_divide(events, exposure), jnp.finfo(events.dtype).tiny)
    return jnp.where(exposure > 0, jnp.where(events > 0, rate, 0), otherwise)
