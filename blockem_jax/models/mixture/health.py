"""Telling a component that a floor holds up from one that is a spike on a few rows."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from blockem_jax.data.fingerprints import row_hashes
from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import fold
from blockem_jax.families import protocols
from blockem_jax.families.base import SPARE_ROWS, Mask
from blockem_jax.families.kernel import Kernel
from blockem_jax.families.stacks import first_largest
from blockem_jax.models.base import Health, count_parameters
from blockem_jax.models.mixture.parameters import MixtureParameters
from blockem_jax.models.mixture.passes import (
    Effort,
    all_scores,
    pass_width,
    with_kernels,
)
from blockem_jax.models.mixture.update import Update
from blockem_jax.numerics.buckets import is_large
from blockem_jax.numerics.control import when
from blockem_jax.programs.calls import program, staged


def diagnose(update: Update) -> Health:
    collapsed, suspect, any_suspect = _floored(update)
    return Health(collapsed, when(any_suspect, lambda: _on_a_handful(update, suspect), any_suspect))


@staged()
def _floored(update: Update) -> tuple[Array, Array, Array]:
    """Which components need a floor, which in more directions than the data, and any of those."""
    directions = [
        protocols.floored_directions(group, update.evidence(number))
        for number, group in enumerate(update.model.groups)
    ]
    alive = update.statistics.counts >= update.rows.lightest / 2
    suspect = alive & jnp.concatenate([own > whole for own, whole in directions])
    return alive & jnp.concatenate([own > 0 for own, _ in directions]), suspect, jnp.any(suspect)


@program
def _on_a_handful(update: Update, suspect: Array) -> Array:
    """Whether any `suspect` component rests on a handful of distinct rows."""
    groups = update.model.groups
    sizes = [group.n_components for group in groups]
    handful = np.repeat([group.traits.least_rows + SPARE_ROWS for group in groups], sizes)
    buckets = 16 * int(handful.max())

    def run(kernels: list[Kernel]) -> Array:
        def occupancy(values: PyTree, weights: Array) -> Int[Array, "components buckets"]:
            cells = first_largest(all_scores(kernels, values)), row_hashes(values) % buckets
            table = jnp.zeros((len(handful), buckets), jnp.int32)
            return table.at[cells].max((weights > 0).astype(jnp.int32))

        return fold(occupancy, update.rows, pass_width(kernels, sizes)) > 0

    is_long = is_large(len(update.rows), count_parameters(update.model))
    effort = Effort.ROUGH if is_long else Effort.BRIEF
    occupied = with_kernels(update.model, update.rows, run, effort)
    return jnp.any(suspect & (jnp.sum(occupied, 1, jnp.int32) <= handful.astype(np.int32)))


def are_scarce(model: MixtureParameters, rows: Rows) -> Mask:
    """Components on so few rows that their likelihood says more of chance than of the data."""
    sizes = [group.n_components for group in model.groups]
    fewest = np.repeat([2 * group.traits.least_rows + SPARE_ROWS for group in model.groups], sizes)
    counts = model.weights * rows.total_weight / rows.lightest
    return (model.weights > 0) & (counts < fewest.astype(rows.dtype))
