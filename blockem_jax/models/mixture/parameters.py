"""The parameters of a mixture, which is all that its passes and steps need of it."""

import typing
from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx

from blockem_jax.data.writing import FrameKind
from blockem_jax.families.base import Family
from blockem_jax.families.kernel import PerComponent
from blockem_jax.families.membership import Membership
from blockem_jax.families.priors import Dirichlet
from blockem_jax.families.with_membership import WithMembership
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import replace


class MixtureParameters(LatentModel):
    weights: PerComponent
    components: Any  # one family, or a tuple of them, whose own fields users read
    prior: Dirichlet | None = eqx.field(repr=False)
    frozen: PerComponent | None = eqx.field(repr=False)  # 1 where a weight is
    membership: Membership | None = eqx.field(repr=False)
    frame: FrameKind | None = eqx.field(static=True, repr=False)  # that it was started from

    @property
    def groups(self) -> tuple[Family, ...]:
        """The stacks of components, as a tuple even if there is one."""
        if self.membership is not None:
            return (WithMembership.of(self.components, self.membership),)
        return self.components if isinstance(self.components, tuple) else (self.components,)

    @property
    def n_components(self) -> int:
        """K."""
        return self.weights.shape[-1]


M = TypeVar("M", bound=MixtureParameters)


def rebuilt(model: M, weights: PerComponent, groups: Sequence[Family]) -> M:
    if model.membership is not None:
        family, membership = typing.cast(WithMembership, groups[0]).parts
        return replace(model, weights=weights, components=family, membership=membership)
    components = tuple(groups) if isinstance(model.components, tuple) else groups[0]
    return replace(model, weights=weights, components=components)


def without_membership(model: M) -> M:
    return model if model.membership is None else replace(model, membership=None)


def has_prior(model: MixtureParameters) -> bool:
    return model.prior is not None or any(group.traits.has_prior for group in model.groups)
