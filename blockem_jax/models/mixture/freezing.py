"""Freezing parts of a mixture, and counting the parameters that are left."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from blockem_jax.data.arrays import Numbers
from blockem_jax.families import constraints
from blockem_jax.families.stacks import split
from blockem_jax.models.mixture.parameters import M, MixtureParameters, rebuilt, without_membership
from blockem_jax.numerics.control import replace
from blockem_jax.programs.calls import program


def _means(name: str, parameter: str) -> bool:
    return name == parameter or parameter.endswith(f".{name}") or parameter.startswith(f"{name}.")


def freeze(model: M, names: Sequence[str], components: Numbers | None) -> M:
    if model.membership is not None:
        if "weights" in names:
            raise ValueError("Weights that depend on covariates cannot be frozen.")
        return replace(
            freeze(without_membership(model), names, components), membership=model.membership
        )
    known = {name for group in model.groups for name in group.parameter_counts}
    for name in names:
        if name != "weights" and not any(_means(name, parameter) for parameter in known):
            raise ValueError(f"Cannot freeze {name!r}. Choose from {['weights', *sorted(known)]}.")
    if not names and components is None:
        raise ValueError("Say what to freeze: some names, some components, or both.")
    chosen = np.zeros(model.n_components, model.weights.dtype)
    try:
        chosen[slice(None) if components is None else np.asarray(components)] = 1
    except IndexError:
        raise ValueError(
            f"components must be numbers under {model.n_components}, or as many booleans, not "
            f"{components!r}."
        ) from None
    mask = jnp.asarray(chosen)
    own = [name for name in names if name != "weights"]
    wanted = {p for p in known if not names or any(_means(name, p) for name in own)}
    pairs = zip(model.groups, split(mask, model.groups), strict=True)
    model = rebuilt(
        model,
        model.weights,
        [constraints.with_frozen(group, wanted, part) for group, part in pairs],
    )
    if "weights" not in names:
        return model
    return replace(model, frozen=mask if model.frozen is None else jnp.maximum(model.frozen, mask))


@program
def count_free(model: MixtureParameters) -> Int[Array, ""]:
    live = model.weights > 0
    movable = live if model.frozen is None else live & (model.frozen == 0)
    pairs = zip(without_membership(model).groups, split(live, model.groups), strict=True)
    weights = jnp.maximum(jnp.sum(movable, dtype=jnp.int32) - 1, 0)
    weights *= 1 if model.membership is None else 1 + model.membership.dim
    return sum((constraints.count_free(group, own) for group, own in pairs), weights)
