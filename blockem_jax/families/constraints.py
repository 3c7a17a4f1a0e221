"""Priors, ties and frozen parameters, for every family. Models change families only from here."""

from collections.abc import Collection
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from blockem_jax.data.preparation.schema import Faults
from blockem_jax.families import protocols
from blockem_jax.families.base import SETTINGS, Evidence, Family, Gain, Mask
from blockem_jax.families.kernel import PerComponent
from blockem_jax.families.protocols import HasParts
from blockem_jax.numerics.control import choose, replace

F = TypeVar("F", bound=Family)

# A window needs this many times the rows that determine a component, or its noise can lose it.
_WINDOW_MARGIN = 16
# An outcome that a window misses must stay possible in the next block.
_UNSEEN_ROWS = 0.5


def constrained(old: F, new: Family, taken: Mask | None = None) -> F:
    """`new` for the components `taken`, by default all, within the constraints of `old`."""
    if isinstance(old, HasParts) and isinstance(new, HasParts):
        pairs = zip(old.parts, new.parts, strict=True)
        return replace(old, parts=tuple(constrained(*pair, taken) for pair in pairs))
    kept = SETTINGS + old.traits.options
    merged = replace(old, **{k: v for k, v in vars(new).items() if k not in kept})
    merged = merged if taken is None else choose(taken, merged, old)
    if old.frozen and not old.traits.keeps_frozen:
        held = {name: unless_frozen(old, name, getattr(merged, name)) for name in old.frozen}
        merged = replace(merged, **held)
    return _tied(old, merged, 0 if taken is None or not old.ties else jnp.argmax(taken))


def _tied(old: F, new: F, source: Array | int) -> F:
    """`new`, with the tied fields of its component `source`, unless they are given just once."""

    def copies(name: str) -> Array:
        value, like = getattr(new, name), getattr(old, name)
        return jnp.broadcast_to(value[source] if value.ndim == like.ndim else value, like.shape)

    return replace(new, **{name: copies(name) for name in old.ties})


def unless_frozen(family: Family, name: str, new: PyTree) -> PyTree:
    if family.frozen is None or name not in family.frozen:
        return new
    return choose(family.frozen[name] > 0, getattr(family, name), new)


def updated(family: F, evidence: Evidence) -> F:
    """The M-step."""
    new = family.m_step(evidence)
    if isinstance(family, HasParts):  # each part has been through here
        return new
    new = _tied(family, new, jnp.argmax(evidence.counts)) if family.ties else new
    moves_all = family.traits.has_prior or family.traits.is_coupled
    return constrained(family, new, None if moves_all else evidence.suffices)


def q(family: F, candidate: F, evidence: Evidence) -> PerComponent:
    return jnp.where(evidence.counts > 0, family.q(candidate, evidence), 0)


def gain(family: F, candidate: F, evidence: Evidence) -> Gain:
    counted = (evidence.counts > 0) | family.traits.has_prior
    return choose(
        counted, protocols.q_gain(family, candidate, evidence), (0 * evidence.counts,) * 2
    )


def projected(family: F, survey: PyTree) -> F:
    return constrained(family, protocols.project(family, survey))


def for_unseen_rows(family: F, fallback: F, share: PerComponent) -> F:
    return constrained(family, protocols.for_unseen_rows(family, fallback, share))


def after_window(stepped: F, fallback: F, rows_seen: PerComponent) -> tuple[F, Mask]:
    """The M-step on a window, and the components of which that saw too little to move them."""
    scarce = rows_seen < _WINDOW_MARGIN * stepped.traits.least_rows
    stepped = for_unseen_rows(stepped, fallback, _UNSEEN_ROWS / (1 + rows_seen))
    return constrained(fallback, stepped, ~scarce), scarce


def for_each_inner(values: Array, stack: Family) -> Array:
    """One of `values` for each component of a part, which may have several for each outer one."""
    return jnp.repeat(values, stack.n_components // len(values))


def with_frozen(family: F, names: Collection[str], mask: PerComponent) -> F:
    if isinstance(family, HasParts):
        stacks = []
        for stack, part in zip(family.stacks, family.part_names, strict=True):
            own = [name[len(part) + 1 :] for name in names if name.startswith(f"{part}.")]
            stacks.append(with_frozen(stack, own, for_each_inner(mask, stack)))
        return family.from_stacks(stacks)
    frozen = dict(family.frozen or {})
    for name in set(names) & set(family.parameter_counts):
        chosen = jnp.full_like(mask, jnp.max(mask)) if name in family.ties else mask
        frozen[name] = jnp.maximum(frozen.get(name, 0), chosen)
    return replace(family, frozen=frozen or None)


def are_separate(family: Family) -> bool:
    """Whether its components can be updated one at a time."""
    return not family.ties and not family.traits.is_coupled


def has_frozen(family: Family) -> bool:
    parts = family.parts if isinstance(family, HasParts) else ()
    return bool(family.frozen) or any(map(has_frozen, parts))


def count_free(family: Family, live: Mask) -> Int[Array, ""]:
    """The numbers that a fit estimates in the `live` components."""
    total = jnp.int32(0)
    if isinstance(family, HasParts):
        return sum((count_free(own, for_each_inner(live, own)) for own in family.stacks), total)
    for name in family.parameter_counts:
        copies = jnp.sum(live & ((family.frozen or {}).get(name, 0) == 0), dtype=jnp.int32)
        total += protocols.count_free(family, name, copies)
    return total


def faults(family: Family) -> Faults:
    """The family's own, and those of its prior and ties."""
    found = (family.prior.faults() if hasattr(family.prior, "faults") else {}) | family.faults()
    for name in () if isinstance(family, HasParts) else family.ties:
        copies = getattr(family, name)
        message = f"The {name} is tied, so component {{index}} needs the {name} of the first."
        found[message] = copies != copies[:1]
    return found
