"""The site frequency spectrum as a latent model."""

import functools
import math
from collections.abc import Callable, Hashable, Sized
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, PyTree

from blockem_jax.data import arrays
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.preparation.schema import Faults, Schema
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import DataLike
from blockem_jax.data.tiles import map_rows
from blockem_jax.models.base import Engine, LatentModel, Scalar
from blockem_jax.models.scoring import score_rows
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import moved_on_simplex
from blockem_jax.numerics.products import add_rows, inner_products, linear_scores, product
from blockem_jax.numerics.special import rate_gain
from blockem_jax.programs.calls import program_with_static
from blockem_jax.sfs.sites import Sites

Cells = Float[Array, "*bins"]

# As in winsfs, every cell keeps this much, so that no site is impossible and cells can recover.
_LEAST = float(np.finfo(np.float64).eps)
# Keeps the past steps of a vanishing cell from dwarfing all others in `whiten`.
_NEGLIGIBLE = 1e-9
_COPIES_IN_A_FIT = 32


def fold_sides(shape: tuple[int, ...]) -> np.ndarray:
    """-1 for the cells that folding keeps, 1 for their mirror images, and 0 half-way."""
    return np.sign(2 * sum(np.indices(shape, sparse=True)) - sum(shape) + len(shape))


@program_with_static("folded")
def _as_shares(cells: Cells, folded: bool) -> Cells:
    if folded:
        sides = fold_sides(cells.shape)
        cells = jnp.where(sides < 0, cells + jnp.flip(cells), jnp.where(sides > 0, 0, cells))
    return cells / jnp.abs(jnp.sum(cells))


@saveable
class Spectrum(LatentModel):
    """The share of sites with each count of derived alleles, with one axis for each population.

    `probabilities` may be counts, and are scaled to add up to 1. If `folded`, mirror cells share
    one parameter, as in realSFS, and it is kept in the cell with fewer derived alleles.

    The data is what `read_saf` gives, or each population's (sites, bins) likelihoods.
    """

    probabilities: Cells
    folded: bool = eqx.field(static=True)

    def __init__(self, probabilities: Numbers, folded: bool = False) -> None:
        cells = arrays.as_parameter(probabilities, "probabilities")
        if cells.ndim == 0 or min(cells.shape) < 2:
            raise ValueError(
                f"A spectrum needs 2 or more bins for each population, not {cells.shape}."
            )
        self.probabilities, self.folded = _as_shares(cells, bool(folded)), bool(folded)

    @classmethod
    def uniform(cls, shape: int | tuple[int, ...], folded: bool = False) -> Self:
        """A flat start, with `shape` bins for the populations, and `folded` or not."""
        size = math.prod(np.atleast_1d(shape).tolist())
        hardware.require_memory(
            8 * _COPIES_IN_A_FIT * size, f"A spectrum of shape {shape}", "Use fewer populations."
        )
        return cls(np.ones(shape), folded)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of bins for each population."""
        return self.probabilities.shape

    def counts(self, n_sites: int) -> np.ndarray:
        """How many of `n_sites` sites to expect in each cell, in float64."""
        cells = np.asarray(self.probabilities, np.float64)
        return n_sites * (cells / cells.sum())

    def posterior(
        self, sites: DataLike, population: int | None = None
    ) -> Float[Array, "sites ..."]:
        """For each of the `sites`, the probability of each cell, given its likelihoods.

        With the number of a `population`, from 0, only that one's bins are kept, and the others
        are summed over. Under a folded spectrum, a cell stands for its mirror image too.
        """
        if population is not None and population not in range(len(self.shape)):
            raise ValueError(f"population must be 0 to {len(self.shape) - 1}, not {population!r}.")
        if population is None and isinstance(sites, Sized) and not isinstance(sites, tuple):
            hardware.require_memory(
                2 * len(sites) * self.probabilities.nbytes,
                f"The posterior of {len(sites):,} sites over {self.shape} bins",
                "Give population=, or fewer sites at a time.",
            )
        return score_rows(_posteriors(population), self, sites)

    def _floored(self) -> Cells:
        return self.probabilities + jax.lax.stop_gradient(
            jnp.maximum(_LEAST - self.probabilities, 0)
        )

    def _mirrored(self, cells: Cells) -> Cells:
        """Each cell plus the one that shares its parameter. The centre shares with itself."""
        sides, number = fold_sides(self.shape), np.arange(cells.size).reshape(self.shape)
        return cells + jnp.where((sides != 0) | (number == np.flip(number)), jnp.flip(cells), 0)

    def e_step(
        self, values: PyTree, weights: Float[Array, " tile"]
    ) -> tuple[Cells, Float[Array, " tile"]]:
        cells = self._floored()
        if self.folded:
            cells = jnp.where(fold_sides(self.shape) > 0, 0, cells)
        tables, offset = values
        pull, chance = _two_products(
            self._mirrored(cells) if self.folded else cells, tables, weights
        )
        # Rounding leaves the sum off 1 by more than a late epoch gains.
        largest = cells.ravel().at[jnp.argmax(cells)].add(-1)
        log_chance = jnp.log(chance) - jax.lax.stop_gradient(jnp.sum(largest))
        counts = cells * (self._mirrored(pull) if self.folded else pull)
        return counts, log_chance if offset is None else log_chance + offset

    @property
    def tile_width(self) -> int:
        return sum(self.shape) + 3 * self.probabilities.size // max(self.shape)

    def m_step(self, statistics: Cells, rows: Rows) -> Self:
        return replace(self, probabilities=statistics / jnp.sum(statistics))

    def q(self, candidate: Self, statistics: Cells, rows: Rows) -> Scalar:
        return jnp.sum(statistics * jnp.log(candidate._floored()))

    @property
    def extrapolates(self) -> bool:
        return True

    def whiten(self, change: Self, rows: Rows) -> Cells:
        return change.probabilities / jnp.sqrt(jnp.maximum(self.probabilities, _NEGLIGIBLE))

    def moved(self, change: Self, rows: Rows) -> Self:
        cells = moved_on_simplex(self.probabilities, change.probabilities, None)
        return replace(self, probabilities=cells)

    @property
    def schema(self) -> Schema:
        return _Schema(self)

    @property
    def engine(self) -> Engine:
        return _Engine(self)

    def faults(self) -> Faults:
        return {
            "The spectrum has a negative cell. Make them all 0 or more.": self.probabilities < 0
        }


class _Engine(Engine[Spectrum]):
    def q_gain(self, candidate: Spectrum, statistics: Cells, rows: Rows) -> tuple[Scalar, Scalar]:
        old, new = self.model._floored(), candidate._floored()
        gain, size = rate_gain(old, new, statistics, jnp.sum(statistics))
        return jnp.sum(gain), jnp.sum(size)

    def most_gain(self, statistics: Cells) -> Scalar:
        return most_gain(self.model, statistics)

    def n_weights(self) -> int:
        return self.model.probabilities.size


def most_gain(spectrum: Spectrum, statistics: Cells) -> Scalar:
    """In nats a site: the log of the most by which EM would multiply a cell (Lindsay, 1983)."""
    cells = spectrum._floored()
    return jnp.log(jnp.max(statistics / cells) * (jnp.sum(cells) / jnp.sum(statistics)))


@functools.cache  # so that each compiles once
def _posteriors(population: int | None) -> Callable[[Spectrum, Rows], Array]:
    def of_rows(spectrum: Spectrum, rows: Rows) -> Array:
        def of_site(values: PyTree) -> Array:
            counts, _ = spectrum.e_step(take(values, None), jnp.ones(1, rows.dtype))
            if population is None:
                return counts
            return jnp.sum(counts, [axis for axis in range(counts.ndim) if axis != population])

        return map_rows(jax.vmap(of_site), rows, 3 * spectrum.probabilities.size)

    return of_rows


class _Schema(Schema[Spectrum]):
    def read(self, data: Any, name: str) -> PyTree:
        if isinstance(data, Sites):
            return data.likelihoods, data.offset
        if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], tuple):
            return data  # as another spectrum read it
        is_several = isinstance(data, tuple | list) and all(np.ndim(own) == 2 for own in data)
        tables = data if is_several else [data]
        return tuple(arrays.as_matrix(table, name) for table in tables), None

    def check_shapes(self, values: PyTree) -> None:
        if (
            values is not None
            and (bins := tuple(t.shape[1] for t in values[0])) != self.model.shape
        ):
            raise ValueError(
                f"The spectrum has shape {self.model.shape}, but the data has {bins} bins."
            )

    def supports(self, values: PyTree) -> PyTree:
        def usable(table: Array) -> Array:
            return (table >= 0) & (table < jnp.inf) & jnp.any(table > 0, axis=1, keepdims=True)

        return tuple(map(usable, values[0])), jax.tree.map(jnp.isfinite, values[1])

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        return column, "A site needs likelihoods, not their logarithms, and one of them above 0"


def _two_products(
    cells: Cells, tables: tuple[Array, ...], weights: Float[Array, " tile"]
) -> tuple[Cells, Float[Array, " tile"]]:
    """The gradient of the weighted log-likelihood in the cells, and each site's likelihood."""
    if len(tables) == 1:
        table = jax.lax.optimization_barrier(tables[0])  # fused with its slicing, it is slow
        chance = product("tb,b->t", table, cells)
        return add_rows(weights / chance, table), chance
    # The population with most bins goes into the products, which keeps the joint rest narrow.
    axis = int(np.argmax(cells.shape))
    # With the sites last, products and sums vectorise however few the bins are.
    turned = jax.lax.optimization_barrier([table.T for table in tables])
    widest, (rest, *further) = turned[axis], turned[:axis] + turned[axis + 1 :]
    for table in further:
        rest = jax.lax.optimization_barrier(rest[:, None] * table[None]).reshape(-1, len(weights))
    matrix = jnp.moveaxis(cells, axis, 0)
    chance = jnp.sum(linear_scores(matrix.reshape(len(matrix), -1).T, widest) * rest, axis=0)
    pull = inner_products(widest, rest * (weights / chance)[None])
    return jnp.moveaxis(pull.reshape(matrix.shape), 0, axis), chance
