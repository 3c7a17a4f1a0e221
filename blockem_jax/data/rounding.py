"""Refusing values, such as timestamps, whose structure the type of the fit would round away."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from blockem_jax.data.arrays import AnyArray
from blockem_jax.numerics.control import is_traced

# Rounding by this share of a standard deviation adds 0.1% to the variance.
HARMFUL = 0.03
# Differences this small, relative to the values, are float64's own rounding and not structure.
NOISE = 1e-13
_PROBE_ROWS = 2048


def can_round(table: Any, dtype: np.dtype) -> bool:
    """Whether converting an array to `dtype` can round it, and its values can be looked at."""
    if not hasattr(table, "dtype") or np.can_cast(table.dtype, dtype) or is_traced(table):
        return False
    return table.dtype.itemsize >= 4 and getattr(table, "is_fully_addressable", True)


def any_can_round(values: PyTree, dtype: np.dtype) -> bool:
    return not is_traced(values) and any(can_round(a, dtype) for a in jax.tree.leaves(values))


def error_in(values: Any, dtype: np.dtype) -> Any:
    values = np.asarray(values, np.float64)
    return values - values.astype(dtype)


def too_coarse(column: Hashable, level: float, spread: float, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"Column {column!r} of the data has values near {level:.6g} that vary by about "
        f"{spread:.3g}, but {dtype} only resolves steps of about "
        f"{abs(level) * np.finfo(dtype).eps:.3g} there. Subtract an offset from the column, or "
        "turn on float64 with jax.config.update('jax_enable_x64', True)."
    )


def refuse_widening(unrounded: PyTree, dtype: np.dtype, name: str) -> None:
    """Raise if rows that were prepared in `dtype` have lost digits that a wider type would keep."""
    tables = [table for table in jax.tree.leaves(unrounded) if can_round(table, dtype)]
    if any(np.any(np.abs(error_in(table, dtype)) > 0) for table in tables):
        raise ValueError(
            f"{name} was rounded to {dtype} when it was prepared, and this model works in float64. "
            "Prepare it again, with this model."
        )


def blurs_into_few(values: PyTree, dtype: np.dtype) -> bool:
    """Whether `dtype` turns some column's narrow clusters into a few repeated values."""
    for table in jax.tree.leaves(values):
        if can_round(table, dtype):
            probe = np.asarray(table[:: -(-len(table) // _PROBE_ROWS)], np.float64)
            ordered = np.sort(probe.reshape(-1, probe.shape[-1]), axis=0)
            gaps, sizes = np.diff(ordered, axis=0), np.abs(ordered[1:])
            real, near = gaps > NOISE * sizes, gaps < 8 * np.finfo(dtype).eps * sizes
            middling = ~near & (gaps < 128 * np.finfo(dtype).eps * sizes) & real
            if np.any((np.sum(real & near, 0) > np.sum(real & ~near, 0)) & ~middling.any(0)):
                return True
    return False


def refuse_columns(table: AnyArray, dtype: np.dtype, label: Callable[[int], Any]) -> None:
    """Raise if `dtype` is too coarse for the overall spread of a column."""
    if not can_round(table, dtype) or table.ndim != 2:
        return
    probe = np.asarray(table[:: -(-len(table) // _PROBE_ROWS)], np.float64)
    seen: dict[str, Any] = {"axis": 0, "keepdims": True, "where": ~np.isnan(probe)}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        refuse_clusters(table, dtype, np.mean(probe, **seen), np.std(probe, **seen), label, False)


def refuse_clusters(
    table: AnyArray | None,
    dtype: np.dtype,
    centres: Float[AnyArray, "clusters columns"],
    widths: Float[AnyArray, "clusters columns"],
    label: Callable[[int], Any],
    of_model: bool = True,
) -> None:
    """Raise if `dtype` is too coarse for the values around any of the `centres`.

    If those are a model's, it must also resolve them, and a lone value near one.
    """
    rounds_rows = can_round(table, dtype)
    if not rounds_rows and not can_round(centres, dtype):
        return
    centres, widths = np.asarray(centres, float), np.asarray(widths, float)
    steps = np.abs(centres) * np.finfo(dtype).eps
    for cluster, column in np.argwhere(steps > HARMFUL * widths):
        centre, width, step = (own[cluster, column] for own in (centres, widths, steps))
        near = np.array([centre]).astype(dtype).astype(float)
        if rounds_rows:
            values = np.asarray(table)[:, column].astype(float)
            near = values[np.abs(values - centre) <= 3 * width + step]
        if not len(near):
            continue
        spread, error = np.std(near - near[0]), error_in(near, dtype)
        blur = np.sqrt(np.mean((error - error_in(centre, dtype)) ** 2)) if of_model else error.std()
        if spread > NOISE * abs(centre):
            if blur > HARMFUL * spread:
                raise too_coarse(label(int(column)), centre, spread, dtype)
        # A component that has collapsed onto one value is as wide as a step, and scores it well.
        elif (
            of_model and blur > HARMFUL * width and (width < step or dtype.type(near[0]) != centre)
        ):
            raise too_coarse(label(int(column)), centre, width, dtype)


def refuse_lines(
    table: np.ndarray,
    dtype: np.dtype,
    coefficients: Float[np.ndarray, "lines predictors"],
    intercepts: Float[np.ndarray, " lines"],
    variances: Float[np.ndarray, " lines"],
    label: Callable[[int], Any],
) -> None:
    """Raise if offsets in the columns round away the residuals of the last from any line."""
    eps, probe = np.finfo(dtype).eps, np.nan_to_num(table[:: -(-len(table) // _PROBE_ROWS)])
    for slopes, intercept, variance in zip(coefficients, intercepts, variances, strict=True):
        line = np.append(-slopes, 1.0).astype(float)
        sizes = np.abs(line * probe.mean(axis=0))
        if (step := eps * sizes.sum()) <= HARMFUL * variance**0.5:
            continue
        near = probe[np.abs(probe @ line - intercept) <= 3 * variance**0.5 + step]
        if len(near) <= 2 * len(line):
            continue
        centred = near - near.mean(axis=0)
        refit = np.linalg.lstsq(centred[:, :-1], centred[:, -1], rcond=None)[0]
        spread = np.std(centred[:, -1] - centred[:, :-1] @ refit)
        # Residuals that centring would not save either belong to a line that is all but exact.
        curable = spread > eps * np.abs(line) @ centred.std(axis=0)
        if curable and np.std(error_in(near, dtype) @ line) > HARMFUL * spread:
            column = int(sizes.argmax())
            raise too_coarse(label(column), near[:, column].mean(), spread, dtype)
