"""The M-step of the mixing weights, and what it adds to Q."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from blockem_jax.families.base import Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.mixture.parameters import MixtureParameters, has_prior
from blockem_jax.numerics.elementary import epsilon, safe_divide
from blockem_jax.numerics.special import best_rate, rate_gain


def full_update(counts: PerComponent) -> PerComponent:
    return best_rate(counts, jnp.sum(counts), counts)


def pseudo_counts(model: MixtureParameters) -> PerComponent:
    """What the prior adds. A weight of 0 is padding, and gets nothing."""
    if model.prior is None:
        return jnp.zeros_like(model.weights)
    return jnp.where(model.weights > 0, model.prior.concentration - 1, 0)


def shared_out(weights: PerComponent, wanted: PerComponent, movable: Mask) -> PerComponent:
    """The `movable` weights in the ratios `wanted`, and the others as they are."""
    wanted = jnp.where(movable, wanted, 0)
    room = jnp.maximum(1 - jnp.sum(jnp.where(movable, 0, weights)), epsilon(weights))
    return jnp.where(movable, best_rate(room * wanted, jnp.sum(wanted), weights), weights)


def normalised(model: MixtureParameters, wanted: PerComponent) -> PerComponent:
    """Weights in the ratios `wanted`, but for the frozen ones."""
    if model.frozen is None:
        return wanted / jnp.sum(wanted)
    return shared_out(model.weights, wanted, model.frozen == 0)


class Shares(NamedTuple):
    """The responsibilities that set the weights. Only those of `active` components are fresh."""

    model: MixtureParameters
    counts: PerComponent
    total: Float[Array, ""]
    active: Mask | None

    @classmethod
    def of(
        cls, model: MixtureParameters, counts: PerComponent, total: Array, active: Mask | None
    ) -> "Shares":
        if has_prior(model):
            # A weight that underflowed would take its component's prior out of the objective.
            least = jnp.where(model.weights > 0, jnp.finfo(counts.dtype).tiny, 0)
            extra = pseudo_counts(model)
            counts, total = (
                jnp.maximum(counts + extra, least.astype(counts.dtype)),
                total + jnp.sum(extra),
            )
        return cls(model, counts, total, active)

    def update(self, boundary_step: ArrayLike | None = None) -> PerComponent:
        """Active weights become count / total; the others keep their ratios and share the rest.

        An update that would zero a positive weight goes only `boundary_step` of the way.
        """
        model, counts, total, active = self
        weights = model.weights
        if model.frozen is not None:
            movable = (model.frozen == 0) & (True if active is None else active)
            return shared_out(weights, counts, movable)
        if active is None:
            return full_update(counts)
        if boundary_step is None:
            boundary_step = 1 - epsilon(weights) ** 0.5
        idle = jnp.where(active, 0, weights)
        rest = jnp.maximum(total - jnp.sum(jnp.where(active, counts, 0)), 0)
        target = full_update(jnp.where(active, counts, rest * safe_divide(idle, jnp.sum(idle))))
        stops_short = jnp.any(idle > 0) & jnp.any((target == 0) & (weights > 0))
        relaxed = full_update(weights * (1 - jnp.asarray(boundary_step)) + target * boundary_step)
        return jnp.where(stops_short, relaxed, target)

    def gains(self, candidate: PerComponent) -> tuple[Array, Array]:
        """`rate_gain` for each active weight, and last for the inactive ones, which move as one."""
        model, counts, total, active = self
        active = jnp.ones(len(counts), bool) if active is None else active
        if model.frozen is not None:
            active &= model.frozen == 0
            mass, room = (jnp.sum(jnp.where(active, own, 0)) for own in (counts, model.weights))
            own = (jnp.where(active, values, 0) for values in (model.weights, candidate, counts))
            gain, size = rate_gain(*own, safe_divide(mass, room))  # type: ignore[call-arg]
            return jnp.append(gain, 0 * total), size

        def lumped(values: Array, rest: Array) -> Array:
            return jnp.append(jnp.where(active, values, 0), rest)

        old, new = (jnp.sum(jnp.where(active, 0, own)) for own in (model.weights, candidate))
        rest = jnp.maximum(total - jnp.sum(jnp.where(active, counts, 0)), 0)
        return rate_gain(
            lumped(model.weights, old),
            lumped(candidate, new),
            lumped(counts, jnp.where(old > 0, rest, 0)),
            total,
        )
