"""A `Membership` and the components that it weighs, as the one stack that solvers see."""

from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from blockem_jax.data import tables
from blockem_jax.data.covariates import COVARIATES, OUTCOMES
from blockem_jax.data.rows import Rows
from blockem_jax.families import protocols
from blockem_jax.families.base import Family, Points, Traits
from blockem_jax.families.kernel import Kernel, PerComponent
from blockem_jax.families.membership import Membership
from blockem_jax.families.product import Product
from blockem_jax.families.product_kernel import ProductKernel
from blockem_jax.numerics.control import replace


class WithMembership(Product):
    """Each row's own log weight takes the place of the mixture's in its score."""

    @classmethod
    def of(cls, family: Family, membership: Membership) -> Self:
        """Without `__init__`, which is too slow for something that is made at every use."""
        own = cls.__new__(cls)
        vars(own).update(parts=(family, membership), keys=(OUTCOMES, COVARIATES))
        vars(own).update(prior=None, frozen=None, missing=False, columns=None)
        return own

    @property
    def traits(self) -> Traits:
        return super().traits._replace(shares_units=self.parts[0].traits.shares_units)

    def read(self, data: object, name: str) -> PyTree:
        given: Any = data
        if not isinstance(data, Mapping) or set(data) != set(self.keys):
            if self.parts[1].columns is None or (table := tables.as_table(data)) is None:
                raise TypeError(
                    f"The model's weights depend on covariates, which {name} lacks. Give "
                    f"covariates=, or make it a dictionary with {OUTCOMES!r} and {COVARIATES!r}."
                )
            given = dict.fromkeys(self.keys, table)
        pairs = zip(self.part_names, self.parts, strict=True)
        return {key: protocols.read(part, given[key], name) for key, part in pairs}

    def _with_membership(self, inner: Kernel, log_weights: PerComponent) -> Kernel:
        kernels = inner, protocols.kernel(self.parts[1], log_weights)
        return ProductKernel(kernels, jnp.zeros_like(log_weights), tuple(self.part_names))

    def kernel(self, log_weights: PerComponent) -> Kernel:
        return self._with_membership(
            protocols.kernel(self.parts[0], _presence(log_weights)), log_weights
        )

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel | None:
        inner = protocols.fast_kernel(self.parts[0], _presence(log_weights), survey[0])
        return inner and self._with_membership(inner, log_weights)

    def points(self, values: PyTree) -> Points:
        return protocols.points(self.parts[0], values[OUTCOMES])

    def information(self, values: PyTree) -> Array | float:
        return protocols.information(self.parts[0], values[OUTCOMES])

    def around(self, centres: Points, rows: Rows) -> Self:
        family = self.parts[0].around(centres, self._rows(rows)[0])
        return replace(self, parts=(family, self.parts[1]))


def _presence(log_weights: PerComponent) -> PerComponent:
    return jnp.where(jnp.isneginf(log_weights), log_weights, 0)
