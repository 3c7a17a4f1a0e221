"""The M-step of the mixing weights, and what it adds to Q."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from blockem_jax.families.kernel import PerComponent
from blockem_jax.numerics.elementary import epsilon, log_gap, safe_divide

Mask = Bool[Array, " components"]


def full_update(counts: PerComponent) -> PerComponent:
    shares = counts / jnp.sum(counts)
    # A weight that underflowed to 0 would rule out rows that the component still explains.
    return jnp.where(counts > 0, jnp.maximum(shares, jnp.finfo(counts.dtype).tiny), 0)


def partial_update(
    weights: PerComponent,
    counts: PerComponent,
    total: Float[Array, ""],
    active: Mask,
    boundary_step: ArrayLike | None = None,
) -> PerComponent:
    """Active weights become count / total; the others keep their ratios and share the rest.

    An update that would zero a positive weight goes only `boundary_step` of the way.
    """
    if boundary_step is None:
        boundary_step = 1 - epsilon(weights) ** 0.5
    idle = jnp.where(active, 0, weights)
    own = jnp.where(active, counts, 0)
    rest = jnp.maximum(total - jnp.sum(own), 0)
    target = full_update(jnp.where(active, own, rest * safe_divide(idle, jnp.sum(idle))))
    stops_short = jnp.any(idle > 0) & jnp.any((target == 0) & (weights > 0))
    relaxed = full_update(weights * (1 - jnp.asarray(boundary_step)) + target * boundary_step)
    return jnp.where(stops_short, relaxed, target)


def q_gain(old: Array, new: Array, counts: Array, total: Float[Array, ""]) -> tuple[Array, Array]:
    """Each weight's part of the gain in Q, and the size of the terms that cancel in it.

    The part is count * log(new / old) - total * (new - old). The second term sums to 0, but it
    makes each part a second-order quantity, which rounding in the weights cannot swamp.
    """
    best = counts / total
    seen = best > jnp.finfo(best.dtype).tiny / epsilon(best)
    best = jnp.where(seen, best, 1)
    before, after = (
        jnp.where(seen, counts * log_gap(jnp.where(seen, weight, 1), best), total * weight)
        for weight in (old, new)
    )
    return before - after, before + after
