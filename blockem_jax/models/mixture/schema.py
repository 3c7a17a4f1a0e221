"""How a mixture reads, checks and measures its data: as its families do."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from blockem_jax.data.covariates import COVARIATES, are_in
from blockem_jax.data.preparation.schema import Form, Leeway, Schema
from blockem_jax.data.rows import Data
from blockem_jax.families import protocols, stacks
from blockem_jax.models.mixture.form import Compact
from blockem_jax.models.mixture.new_rows import allowing_holes
from blockem_jax.models.mixture.parameters import MixtureParameters


class MixtureSchema(Schema[MixtureParameters]):
    def read(self, data: object, name: str) -> PyTree:
        if self.model.membership is None and are_in(data):
            raise TypeError(f"The model was fitted without covariates. Leave them out of {name}.")
        return protocols.read(stacks.reader(self.model.groups), data, name)

    def keeps_integers(self, path: KeyPath) -> bool:
        return False

    def may_be_missing(self, path: KeyPath) -> bool:
        return self.model.membership is None or path[0].key != COVARIATES

    def check_shapes(self, values: PyTree) -> None:
        for group in self.model.groups:
            protocols.check_shapes(group, values)
        shape, size = self.model.weights.shape, sum(g.n_components for g in self.model.groups)
        if shape != (size,) or size == 0:
            raise ValueError(
                f"weights has shape {shape}, and there are {size} components. "
                "A mixture needs at least one component, and one weight for each."
            )

    def supports(self, values: PyTree) -> PyTree:
        return stacks.accepts(self.model.groups, values)

    def with_holes(self) -> Any:
        return allowing_holes(self.model)

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        return protocols.explain(self.model.groups[0], path, column)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        for group in self.model.groups:
            protocols.refuse_rounding(group, given, dtype)

    def survey(self, rows: Data | None) -> tuple[PyTree, ...]:
        return tuple(protocols.survey(group, rows) for group in self.model.groups)

    def form(self, n_rows: int, leeway: Leeway, n_fits: int) -> Form:
        if len(self.model.groups) > 1 or Leeway.COLUMNS not in leeway:
            return super().form(n_rows, leeway, n_fits)
        return Compact.suiting(self.model, n_rows, leeway, n_fits)

    @property
    def n_labels(self) -> int:
        return self.model.n_components
