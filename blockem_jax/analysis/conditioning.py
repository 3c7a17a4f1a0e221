"""Gaussian mixtures given some of their columns."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blockem_jax.data.arrays import as_numbers, float_type, to_device
from blockem_jax.data.preparation.checking import refuse_model, refuse_rounded_clusters
from blockem_jax.families.gaussian import missing
from blockem_jax.families.gaussian.base import AbstractGaussian
from blockem_jax.families.gaussian.full import Gaussian
from blockem_jax.families.stacks import normalise
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics import linalg
from blockem_jax.programs.calls import program


def condition(model: Mixture, given: Mapping[Hashable, Any]) -> Mixture:
    """The Gaussian mixture `model` over its other columns, once some are known.

        bem.condition(model, {0: 1.5, 2: -0.3})

    `given` maps columns to one value each; use `vmap` for many. Columns go by number, or by name if
    the model was fitted to a table.
    """
    family = getattr(model, "components", None)
    if not isinstance(family, AbstractGaussian) or model.membership is not None:
        raise TypeError("condition needs a Mixture of one stack of Gaussians, without covariates.")
    refuse_model(model)
    dtype = float_type(family.mean)
    refuse_rounded_clusters(model, None, dtype)
    names, row = family.columns or (), {}
    for column, value in given.items():
        place: Any = names.index(column) if column in names else column
        if not isinstance(place, int | np.integer) or not -family.dim <= place < family.dim:
            raise ValueError(
                f"The model has no column {column!r}: {list(names or range(family.dim))}."
            )
        number = as_numbers(value, f"Column {column!r}")
        row[int(place) % family.dim] = to_device(number, dtype)
    if len(row) == family.dim:
        raise ValueError("Every column is given, so none is left. Use posterior for the weights.")
    return _conditioned(model, row)


@program
def _conditioned(model: Mixture, given: dict[int, Array]) -> Mixture:
    family = model.components
    row = jnp.full(family.dim, jnp.nan, family.mean.dtype)
    for place, value in given.items():
        row = row.at[place].set(value)
    rest = np.array([place for place in range(family.dim) if place not in given])
    density, offset, covariance = missing.condition(
        family.mean, family.covariance_matrix, row[:, None]
    )
    weights, _ = normalise(density + jnp.log(model.weights)[:, None])
    spread = getattr(family, family.spread_name)
    if isinstance(family, Gaussian):
        spread = linalg.symmetrise(jnp.moveaxis(covariance[..., 0], -1, 0)[:, rest][:, :, rest])
    elif spread.ndim == 2:
        spread = spread[:, rest]
    mean = (family.mean + offset[..., 0].T)[:, rest]
    columns = family.columns and [family.columns[place] for place in rest]
    return Mixture(
        weights[:, 0], (Gaussian if family.is_full else type(family))(mean, spread, columns=columns)
    )
