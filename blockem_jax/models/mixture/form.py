"""A mixture as programs get it: with spare components of weight 0, and like columns as one."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.covariates import OUTCOMES
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.families.packing import Packing, unnamed
from blockem_jax.families.product import Product
from blockem_jax.models.base import count_parameters
from blockem_jax.models.mixture.parameters import M, rebuilt, without_membership
from blockem_jax.numerics import buckets
from blockem_jax.numerics.control import replace


def can_widen(model: Any) -> bool:
    """A prior on a shared parameter is divided among the components, padding and all."""
    return len(model.groups) == 1 and not any(g.ties and g.traits.has_prior for g in model.groups)


def resized(model: M, size: int) -> M:
    """The first `size` components. Any that it lacks are copies of the last, with weight 0."""
    if size == model.n_components:
        return model
    places = np.arange(size)
    sized = jax.tree.map(lambda leaf: np.asarray(leaf).take(places, 0, mode="clip"), model)
    sized.weights[model.n_components :] = 0
    return sized


@dataclasses.dataclass(frozen=True)
class Widened(Form):
    """For a mixture of one stack."""

    size: int  # the user's components
    width: int

    def working(self, model: Any) -> Any:
        return resized(model, self.width)

    def unshaped(self, fitted: Any, n_axes: int = 0) -> Any:
        return self.trimmed(fitted, n_axes)

    def trimmed(self, by_component: PyTree, n_axes: int = 0) -> PyTree:
        if self.size == self.width:
            return by_component
        index = (slice(None),) * n_axes + (slice(self.size),)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[index], by_component)


@dataclasses.dataclass(frozen=True)
class Compact(Widened):
    """For one of the library's own families."""

    columns: Any
    packing: Packing | None
    frame: Any
    has_covariates: bool

    @classmethod
    def suiting(cls, model: Any, n_rows: int, leeway: Leeway, n_fits: int) -> "Compact":
        (family,), size = without_membership(model).groups, model.n_components
        each, width = count_parameters(model) // size, size
        if Leeway.COMPONENTS in leeway and can_widen(model):
            width = buckets.for_components(size, n_rows, each * n_fits)
        packing = Packing.of(family) if isinstance(family, Product) else None
        labels = family.columns, packing, model.frame, model.membership is not None
        return cls(width * each, size, width, *labels, leeway=leeway)

    def values(self, values: PyTree) -> PyTree:
        if self.packing is None:
            return values
        if self.has_covariates:
            return values | {OUTCOMES: self.packing.values(values[OUTCOMES])}
        return self.packing.values(values)

    def working(self, model: Any) -> Any:
        family = (self.packing.packed if self.packing else unnamed)(
            *without_membership(model).groups
        )
        return super().working(_with_family(model, family, None))

    def unshaped(self, fitted: Any, n_axes: int = 0) -> Any:
        fitted = self.trimmed(fitted, n_axes)
        (family,) = without_membership(fitted).groups
        family = self.packing.unpacked(family, n_axes + 1) if self.packing else family
        return _with_family(fitted, replace(family, columns=self.columns), self.frame)


def _with_family(model: M, family: Any, frame: Any) -> M:
    return replace(
        rebuilt(without_membership(model), model.weights, [family]),
        membership=model.membership,
        frame=frame,
    )
