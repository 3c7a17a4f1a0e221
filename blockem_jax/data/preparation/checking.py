"""Checking data against a model: an error on the host, a flag under a JAX transform."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from blockem_jax.data import arrays, covariates, rounding
from blockem_jax.data.preparation.schema import Faults, Model
from blockem_jax.data.rows import Data
from blockem_jax.data.sequences import has_steps
from blockem_jax.data.sources.base import Source
from blockem_jax.data.tiles import fold
from blockem_jax.numerics.control import held_constant, is_traced, replace
from blockem_jax.programs.calls import program

T = TypeVar("T")


def refuse_rounded_columns(model: Model, unrounded: PyTree, dtype: np.dtype) -> None:
    for path, table in jax.tree.leaves_with_path(unrounded):
        if jnp.issubdtype(table.dtype, jnp.floating) or not model.schema.keeps_integers(path):
            rounding.refuse_columns(table, dtype, lambda n, at=path: model.schema.explain(at, n)[0])  # type: ignore[misc]


def refuse_rounded_clusters(model: Model, unrounded: PyTree, dtype: np.dtype) -> None:
    """Raise if `dtype` cannot resolve the model's components, or the rows around them."""
    if not is_traced((model, unrounded)) and rounding.any_can_round((model, unrounded), dtype):
        model.schema.refuse_rounding(unrounded, dtype)


def cast(model: T, dtype: np.dtype) -> T:
    """The model with all its real parameters as arrays of `dtype`."""

    def convert(leaf: PyTree) -> Any:
        if isinstance(leaf, float) or eqx.is_inexact_array(leaf):
            return arrays.to_device(leaf if eqx.is_array(leaf) else np.asarray(leaf), dtype)
        return arrays.owned(leaf)

    return jax.tree.map(convert, model)


def working_type(model: Model, given: PyTree) -> np.dtype:
    parameters = [leaf for leaf in jax.tree.leaves(model) if eqx.is_array(leaf)]
    return arrays.float_type(*parameters, *jax.tree.leaves(given))


def checked(model: Model, source: Source) -> Data:
    """The rows with their totals, and whether they and their weights are `valid`."""
    data = Data.of(source)

    def count_bad(tile: PyTree, _: Array) -> Array:
        good = [jnp.all(ok) for ok in jax.tree.leaves(model.schema.supports(tile))]
        return (~jnp.all(jnp.array(good))).astype(jnp.int32)

    return replace(data, valid=data.valid & (fold(count_bad, data, data.width) == 0))


@program
def is_valid(model: Model, source: Source) -> Bool[Array, ""]:
    return checked(model, source).valid


def refuse_total(total: Any, dtype: np.dtype) -> None:
    if not 0 < total <= np.finfo(dtype).max:
        raise ValueError(
            f"sample_weight adds up to {total} in {dtype}. Give some row a positive weight, and "
            "scale the weights so that their sum is finite."
        )


def refuse_rows(model: Model, source: Source, given: PyTree, name: str, first: int = 0) -> None:
    """Say why rows, which are numbered from `first`, are not valid."""
    rows, dtype = held_constant(source.batch), source.dtype
    if not source.is_local and jax.process_count() > 1:
        raise ValueError(
            f"{name} or its weights are not valid in some process. Call `prepare` without the mesh "
            "on each process's own rows, for an error that names the cell."
        )
    weights = np.ones(source.n_rows) if rows.weights is None else np.asarray(rows.weights)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        row = bad.argmax()
        place = model.schema.place(rows.values, int(row), first)
        raise ValueError(
            f"sample_weight is {weights[row]} at {place}. Weights must be finite and 0 or more."
        )
    refuse_total(weights.sum(dtype=float), dtype)
    cells = zip(
        jax.tree.leaves(model.schema.supports(rows.values)),
        jax.tree.leaves_with_path(given),
        strict=True,
    )
    for supported, (path, original) in cells:
        wrong = ~np.asarray(supported).reshape(len(weights), -1) & (weights > 0)[:, None]
        if wrong.any():
            row, column = np.unravel_index(wrong.argmax(), wrong.shape)
            place = model.schema.place(rows.values, int(row), first)
            value = np.ravel(np.asarray(held_constant(original))[row])[column]
            if supported.ndim > 2:  # a sequence, whose columns are on the last axis
                step, column = np.divmod(column, supported.shape[-1])
                place += f", step {step}"
            label, rule = model.schema.explain(path, int(column))
            cure = f"{rule}, in {dtype}."
            if not np.isfinite(value):
                cure = "Drop the row or fill in the value."
                if np.isnan(value) and model.schema.may_be_missing(path):
                    cure += " To marginalise it instead, give `init` or the family missing=True."
            where = _as_written(name, given, path)
            raise ValueError(f"{where} has {value} at {place}, column {label!r}. {cure}")


def _as_written(name: str, given: PyTree, path: tuple[Any, ...]) -> str:
    """The user's name for an array, without the key that reading put before it."""
    if (has_covariates := covariates.are_in(given)) and path[0].key == covariates.COVARIATES:
        name = covariates.COVARIATES
    return name + jax.tree_util.keystr(path[has_steps(given) or has_covariates :])


@program
def model_faults(model: Model) -> list[Faults]:
    """Everything that can be wrong with the parameters, the most basic first."""
    not_finite = {
        f"model{jax.tree_util.keystr(path)} is not finite at index {{index}}. "
        "Start from finite parameters, such as those that `init` gives.": ~jnp.isfinite(leaf)
        for path, leaf in jax.tree.leaves_with_path(model)
    }
    # JAX sorts a dictionary by key, so the order is kept in a list.
    return [{message: where} for message, where in (not_finite | model.faults()).items()]


@program
def is_sound(model: Model) -> Bool[Array, ""]:
    return ~jnp.any(jnp.array([jnp.any(where) for where in jax.tree.leaves(model_faults(model))]))


def refuse_model(model: Model) -> None:
    """Raise for the first fault in the parameters, unless a transform hides them."""
    sound = is_sound(model)
    if is_traced(sound) or sound:
        return
    for fault in jax.device_get(model_faults(model)):
        for message, where in fault.items():
            if where.any():
                raise ValueError(message.format(index=np.argwhere(np.atleast_1d(where))[0, 0]))
