"""Filling in missing cells."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from blockem_jax.data import covariates as covariate_data
from blockem_jax.data import tables, writing
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import DataLike
from blockem_jax.data.tiles import map_rows
from blockem_jax.families import naming
from blockem_jax.families.base import Family
from blockem_jax.families.discrete.binary import Bernoulli
from blockem_jax.families.discrete.categorical import Categorical
from blockem_jax.families.gamma import Gamma
from blockem_jax.families.gaussian.base import AbstractGaussian
from blockem_jax.families.gaussian.full import Gaussian
from blockem_jax.families.kernel import Kernel, Scores
from blockem_jax.families.laplace import Laplace
from blockem_jax.families.negative_binomial import NegativeBinomial
from blockem_jax.families.product import Product
from blockem_jax.families.rates import Exponential, Poisson
from blockem_jax.families.stacks import normalise
from blockem_jax.models.mixture.model import Mixture, as_users_table
from blockem_jax.models.mixture.new_rows import allowing_holes, for_any_rows
from blockem_jax.models.mixture.passes import all_scores, pass_width, with_kernels
from blockem_jax.models.scoring import score_rows
from blockem_jax.numerics.control import is_traced
from blockem_jax.numerics.products import product

# Each component's mean, and whether a cell must be whole.
_MEANS: dict[Any, tuple[Callable[[Any], Array], bool]] = {
    AbstractGaussian | Gamma: (lambda own: own.mean, False),
    Laplace: (lambda own: own.location, False),
    Exponential: (lambda own: 1 / own.rate, False),
    Poisson: (lambda own: own.rate, True),
    NegativeBinomial: (lambda own: own.mean, True),
    Bernoulli: (lambda own: own.probability, True),
}


def impute(model: Mixture, x: DataLike, *, covariates: Any = None) -> Any:
    """`x` with each missing cell filled in from the rest of its row, under the mixture `model`.

    A number gets its mean, rounded if it is a count, and a category the likeliest one. For
    regression, make the column to predict NaN. `covariates` is as in `fit`.

    A dataframe comes back with all its columns. For other data, the result is as from `sample`.
    """
    family = getattr(model, "components", None)
    parts = family.parts if isinstance(family, Product) else [family]
    if not any(isinstance(part, (Categorical, Product, *_MEANS)) for part in parts):
        raise TypeError(
            "impute needs a Mixture of one stack of a family that takes missing values, such as "
            "Gaussian or Categorical, alone or in a Product."
        )
    x, model = tables.collected(x), allowing_holes(model)

    def fill(data: object) -> PyTree:
        return score_rows(_imputed, model, data, Leeway.ROWS)

    values = for_any_rows(fill, model, covariate_data.joined(x, covariates))
    if model.frame is None or tables.column_names(x) is None or is_traced(values):
        return as_users_table(model, values)
    return writing.filled(x, naming.columns_of(model.components, values))


def _imputed(model: Mixture, rows: Rows) -> PyTree:
    def run(kernels: list[Kernel]) -> PyTree:
        def body(values: PyTree) -> PyTree:
            shares, normaliser = normalise(all_scores(kernels, values))
            shares = jnp.where(jnp.isneginf(normaliser)[None], jnp.nan, shares)
            filled = _filled(model.groups[0], kernels[0], values, shares)
            return filled if model.membership is None else filled[covariate_data.OUTCOMES]

        return map_rows(body, rows, pass_width(kernels, [model.n_components]))

    return with_kernels(model, rows, run)


def _filled(family: Family, kernel: Any, values: PyTree, shares: Scores) -> PyTree:
    if isinstance(family, Product):
        parts = zip(family.part_names, family.parts, kernel.kernels, strict=True)
        return {name: _filled(part, own, values[name], shares) for name, part, own in parts}
    if isinstance(family, Gaussian):
        expected = kernel.expected_rows(kernel.features(values), shares)
    elif isinstance(family, Categorical):
        expected = family._likeliest(shares)
    elif found := [own for kind, own in _MEANS.items() if isinstance(family, kind)]:
        expected = product("kt,kd->td", shares, found[0][0](family))
        expected = jnp.round(expected) if found[0][1] else expected
    else:
        return values
    return jax.lax.select(jnp.isnan(values), expected, values)
