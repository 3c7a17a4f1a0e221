"""Checking data against a model: an error on the host, a flag under a JAX transform."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from blockem_jax.data import arrays
from blockem_jax.data.labels import with_labels
from blockem_jax.data.rows import Rows, Summary, count_rows
from blockem_jax.data.tiles import fold
from blockem_jax.families.base import Faults
from blockem_jax.numerics.control import is_traced, pad_axes, replace, when

if TYPE_CHECKING:
    from blockem_jax.models.base import LatentModel

Model = TypeVar("Model", bound="LatentModel")
T = TypeVar("T")

_MOST_ROWS = 2**31 - 2**24


def prepare(model: "LatentModel", data: Any, sample_weight: Any = None, labels: Any = None) -> Rows:
    """Check `data` once, and put it on the device with its weights and known labels.

    Every function that takes data also takes the result, and then skips these steps:

        rows = bem.prepare(model, x, sample_weight=weights)
        statistics, objective = bem.e_step(model, rows)
    """
    if isinstance(data, Rows):
        model.check_shapes(data.values)
        if sample_weight is not None or labels is not None:
            raise ValueError(
                "The data is already prepared. Give sample_weight and labels to `prepare`."
            )
        return data
    given = model.read(data, "data")
    model.check_shapes(given)
    dtype = _working_type(model, given)
    values = place(given, dtype, "data", model.keeps_integers)
    weights = arrays.as_weights(sample_weight, count_rows(values), dtype)
    rows = Rows(values, weights, _summarise(cast(model, dtype), values, weights, dtype))
    refuse_rows(model, rows, given, "data")
    if not model.keeps_integers:
        for table in jax.tree.leaves(given):
            arrays.refuse_rounded_columns(table, dtype)
    return rows if labels is None else with_labels(rows, labels, model.n_labels)


def place(given: PyTree, dtype: np.dtype, name: str, keep_integers: bool = False) -> PyTree:
    """The arrays on the device, once they are known to share a row axis."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(given)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            f"Every array in {name} needs the same number of rows on its first axis, but the "
            f"shapes are {shapes}."
        )
    if not 0 < shapes[0][0] <= _MOST_ROWS:
        raise ValueError(
            f"{name} has {shapes[0][0]} rows (shape {shapes[0]}). Give from 1 to {_MOST_ROWS:,}."
        )

    def convert(leaf: arrays.AnyArray) -> Array:
        if keep_integers and not jnp.issubdtype(leaf.dtype, jnp.floating):
            return arrays.integers_to_device(leaf, name)
        return arrays.to_device(leaf, dtype)

    return jax.tree.map(convert, given)


def cast(model: T, dtype: np.dtype) -> T:
    """The model with all its real parameters as arrays of `dtype`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float) or eqx.is_inexact_array(leaf):
            return arrays.to_device(leaf if eqx.is_array(leaf) else np.asarray(leaf), dtype)
        return leaf

    return jax.tree.map(convert, model)


def _working_type(model: "LatentModel", given: PyTree) -> np.dtype:
    parameters = [leaf for leaf in jax.tree.leaves(model) if eqx.is_array(leaf)]
    return arrays.float_type(*parameters, *jax.tree.leaves(given))


def _checked_summary(
    supports: Callable[[PyTree], PyTree], values: PyTree, weights: Array | None, dtype: np.dtype
) -> Summary:
    summary = Summary.of(values, weights, dtype)

    def count_bad(tile: PyTree, _: Array) -> Array:
        return (
            ~jnp.all(jnp.array([jnp.all(ok) for ok in jax.tree.leaves(supports(tile))]))
        ).astype(jnp.int32)

    rows = Rows(values, weights, summary)
    bad_tiles = fold(count_bad, rows, rows.width)
    return replace(summary, valid=summary.valid & (bad_tiles == 0))


@partial(jax.jit, static_argnames="dtype")
def _summarise(
    model: "LatentModel", values: PyTree, weights: Array | None, dtype: np.dtype
) -> Summary:
    summary = _checked_summary(model.supports, values, weights, dtype)
    return replace(summary, survey=model.survey(Rows(values, weights, summary)))


def refuse_rows(model: "LatentModel", rows: Rows, given: PyTree, name: str) -> None:
    """Raise if the rows are not valid, unless a transform hides that."""
    if is_traced(rows.summary.valid) or rows.summary.valid:
        return
    weights = np.asarray(rows.dense_weights())
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        row = bad.argmax()
        raise ValueError(
            f"sample_weight is {weights[row]} at row {row}. Weights must be finite and 0 or more."
        )
    if not 0 < rows.summary.total_weight < np.inf:
        raise ValueError(
            f"sample_weight adds up to {rows.summary.total_weight} in {rows.dtype}. Give some row "
            "a positive weight, and scale the weights so that their sum is finite."
        )
    cells = zip(
        jax.tree.leaves(model.supports(rows.values)), jax.tree.leaves_with_path(given), strict=True
    )
    for supported, (path, original) in cells:
        wrong = ~np.asarray(supported).reshape(len(rows), -1) & (weights > 0)[:, None]
        if wrong.any():
            row, column = np.unravel_index(wrong.argmax(), wrong.shape)
            value = np.ravel(original[row])[column]
            label, rule = model.explain(path, int(column))
            cure = f"{rule}, in {rows.dtype}."
            if not np.isfinite(value):
                cure = "Drop the row or fill in the value."
                if np.isnan(value) and not model.keeps_integers:
                    cure += " To marginalise it instead, give `init` or the family missing=True."
            where = f"{name}{jax.tree_util.keystr(path)}"
            raise ValueError(f"{where} has {value} at row {row}, column {label!r}. {cure}")


@jax.jit
def model_faults(model: "LatentModel") -> list[Faults]:
    """Everything that can be wrong with the parameters, the most basic first."""
    not_finite = {
        f"model{jax.tree_util.keystr(path)} is not finite at index {{index}}. "
        "Start from finite parameters, such as those that `init` gives.": ~jnp.isfinite(leaf)
        for path, leaf in jax.tree.leaves_with_path(model)
    }
    # JAX sorts a dictionary by key, so the order is kept in a list.
    return [{message: where} for message, where in (not_finite | model.faults()).items()]


def is_sound(model: "LatentModel") -> Bool[Array, ""]:
    return ~jnp.any(jnp.array([jnp.any(where) for where in jax.tree.leaves(model_faults(model))]))


def refuse_model(model: "LatentModel") -> None:
    """Raise for the first fault in the parameters, unless a transform hides them."""
    faults = model_faults(model)
    if is_traced(faults):
        return
    for fault in jax.device_get(faults):
        for message, where in fault.items():
            if where.any():
                raise ValueError(message.format(index=np.argwhere(np.atleast_1d(where))[0, 0]))


def score_rows(score: Callable[[Model, Rows], Array], model: Model, x: Any) -> Array:
    """`score` for each row of `x`. Under a transform, a bad row gives NaN, or -1 for a label."""
    given = x.values if isinstance(x, Rows) else model.read(x, "x")
    model.check_shapes(given)
    dtype = _working_type(model, given)
    model, values = cast(model, dtype), place(given, dtype, "x", model.keeps_integers)
    refuse_model(model)
    scores, summary = _score(score, model, values, dtype)
    refuse_rows(model, Rows(values, None, summary), given, "x")
    return scores


@partial(jax.jit, static_argnames=("score", "dtype"))
def _score(
    score: Callable[[Model, Rows], Array], model: Model, values: PyTree, dtype: np.dtype
) -> tuple[Array, Summary]:
    # The survey comes from the model alone, so that a row's score does not depend on the others.
    summary = _checked_summary(model.supports, values, None, dtype)
    scores = score(model, Rows(values, None, replace(summary, survey=model.survey(None))))

    def marked() -> Array:
        cells = jax.tree.leaves(model.supports(values))
        good = jnp.all(jnp.stack([ok.reshape(len(ok), -1).all(axis=1) for ok in cells]), axis=0)
        return jnp.where(pad_axes(good, scores), scores, jnp.nan if scores.dtype == dtype else -1)

    return when(~summary.valid, marked, scores), summary
