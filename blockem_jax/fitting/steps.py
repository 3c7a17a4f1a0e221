"""The E-step and the M-step as public pure functions."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.preparation.checking import cast, refuse_model
from blockem_jax.data.preparation.preparing import finished, read_shaped
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.families.constraints import are_separate
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.update import Update
from blockem_jax.numerics.control import is_traced, replace
from blockem_jax.programs.calls import program

Model = TypeVar("Model", bound=LatentModel)


@under_any_mesh
def e_step(
    model: LatentModel, data: DataLike, *, sample_weight: Numbers | None = None
) -> tuple[PyTree, Scalar]:
    """The expected statistics of `data` under `model`, and the objective that `fit` reports.

    `sample_weight` is as in `fit`.
    """
    rows, _ = read_shaped(model, Chunk(data, sample_weight), Leeway.ROWS)
    refuse_model(converted := cast(model, rows.dtype))
    return finished(_e_step(converted, rows.bare()), model, rows)


@under_any_mesh
def m_step(
    model: Model,
    statistics: PyTree,
    data: DataLike,
    *,
    mask: Numbers | None = None,
    sample_weight: Numbers | None = None,
) -> Model:
    """The model that maximises Q, given the `statistics` of `data` under `model`.

    The data sets the floors, and is read again only by families without finite statistics. With
    a `mask` of K booleans, only those components of a mixture change, and the other weights keep
    their ratios. `sample_weight` is as in `fit`.
    """
    keep = is_traced((statistics, mask))
    rows, _ = read_shaped(model, Chunk(data, sample_weight), Leeway.ROWS, keep=keep)
    if mask is not None:
        if not isinstance(model, Mixture):
            raise TypeError(f"Only a Mixture has blocks to mask, not {type(model).__name__}.")
        if not all(map(are_separate, model.groups)):
            raise ValueError(
                "Tied or structured components, and those with covariates, share parameters, so "
                "they cannot be updated apart. Leave out the mask."
            )
        mask = jnp.asarray(mask)
        if mask.shape != model.weights.shape or mask.dtype != bool:
            raise ValueError(
                f"mask must be {model.n_components} booleans, one for each component, but has "
                f"shape {mask.shape} and dtype {mask.dtype}."
            )
    stepped = _m_step(cast(model, rows.dtype), statistics, rows.bare(), mask)
    return finished(stepped, stepped, rows)


@program
def _e_step(model: LatentModel, rows: Rows) -> tuple[PyTree, Scalar]:
    expectation = model.engine.expect(rows)
    return expectation.statistics, expectation.objective(model, rows)


@program
def _m_step(model: Any, statistics: PyTree, rows: Rows, mask: Bool[Array, " blocks"] | None) -> Any:
    if mask is None:
        return model.m_step(statistics, rows)
    # Statistics may come from part of the data, or be averaged, so they set the total.
    return Update(
        model, statistics, replace(rows, total_weight=jnp.sum(statistics.counts)), mask
    ).maximise()
