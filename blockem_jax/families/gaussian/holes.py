"""The fast kernel for full covariances with missing cells.

Given the rest of a row, its m missing cells have as their precision an m by m block of the whole
precision matrix. So the work follows the holes, and not the columns. To keep shapes fixed, rows are
sorted by their number of holes, and each batch gets only as many slots as its last row needs.
Inverting that block cancels where columns are nearly collinear.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.families.gaussian.missing import Columns, OfExpectedRows
from blockem_jax.families.gaussian.terms import Matrices, Values, cancellation_limit, score_error
from blockem_jax.families.kernel import ByColumn, PerComponent, Scores
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import choose, lane_max
from blockem_jax.numerics.elementary import HALF_LOG_TAU
from blockem_jax.numerics.products import product, sum_of_broadcast

T = TypeVar("T")
Offsets = Float[Array, "components dim tile"]
Blocks = Float[Array, "components slots slots tile"]
Slots = Float[Array, "slots dim tile"]  # 1 at the column of each of a row's holes

_BATCHES = 16
_SLOT_GROWTH = 3


class Sorted(NamedTuple):
    """A tile in batches, the rows with fewest holes first."""

    cells: Float[Array, "batches dim size"]
    order: Int[Array, "batches size"]  # the tile's length for padding
    places: Int[Array, " tile"]

    @classmethod
    def of(cls, values: Values) -> "Sorted":
        length = len(values)
        spare, numbers = -length % _BATCHES, jnp.arange(length, dtype=jnp.int32)
        holes = jnp.sum(jnp.isnan(values.T), axis=0, dtype=jnp.int32)
        order = jax.lax.sort(holes * length + numbers, is_stable=False) % length
        places = numbers.at[order].set(numbers + spare, unique_indices=True)
        order = jnp.pad(order, (spare, 0), constant_values=length).reshape(_BATCHES, -1)
        return cls(jnp.take(values, order, axis=0, mode="fill", fill_value=0).mT, order, places)

    def batched(self, shares: Scores) -> Float[Array, "batches components size"]:
        return jnp.take(shares.T, self.order, axis=0, mode="fill", fill_value=0).mT

    def restored(self, results: Float[Array, "batches n size"]) -> Float[Array, "n tile"]:
        return results.mT.reshape(-1, results.shape[1])[self.places].T

    def map(self, body: Callable[[Columns, Slots, PyTree], T], beside: PyTree = None) -> T:
        """`body(cells, slots, beside)` for each batch, stacked."""
        dim, counts = self.cells.shape[1], [1]
        while 3 * _SLOT_GROWTH * counts[-1] <= 2 * dim:
            counts.append(_SLOT_GROWTH * counts[-1])

        def of_batch(batch: tuple[Columns, PyTree]) -> T:
            cells, own = batch
            most = lane_max(jnp.sum(jnp.isnan(cells[:, -1]), dtype=jnp.int32))
            branches = [lambda n=n: body(cells, _slots(cells, n), own) for n in (*counts, dim)]
            return jax.lax.switch(jnp.sum(most > jnp.array(counts, jnp.int32)), branches)

        return jax.lax.map(of_batch, (self.cells, beside))


def _slots(cells: Columns, count: int) -> Slots:
    absent = jnp.isnan(cells).astype(cells.dtype)
    rank = absent * product("ij,jt->it", jnp.tri(len(cells), dtype=cells.dtype), absent)
    numbers = jnp.arange(1, count + 1, dtype=cells.dtype)
    return (rank[None] == numbers[:, None, None]).astype(cells.dtype)


class Conditioned(NamedTuple):
    """Each component, given the observed cells of each row."""

    offsets: Offsets  # of the expected row from the component's mean
    covariance: Blocks  # of the holes
    log_determinant: Scores  # of its inverse

    @classmethod
    def of(cls, precision: Matrices, offsets: Offsets, slots: Slots) -> "Conditioned":
        """`offsets` must be 0 in the holes."""
        size, dim, _ = slots.shape
        place = product("d,sdt->st", jnp.arange(1, dim + 1, dtype=slots.dtype), slots)
        # Spare slots get columns of their own, which are independent of all others.
        spare = dim + jnp.arange(size, dtype=jnp.int32)[:, None]
        place = jnp.where(place > 0, place.astype(jnp.int32) - 1, spare)
        table = jnp.pad(precision, ((0, 0), (0, size), (0, size))).at[:, spare, spare].set(1)
        index = place[:, None] * (dim + size) + place[None]
        blocks = jnp.take(table.reshape(len(table), -1), index, axis=1, mode="clip")
        covariance, log_determinant = _invert(blocks)
        pull = sum_of_broadcast(
            product("kij,kjt->kit", precision, offsets)[:, None] * slots[None], 2
        )
        shift = sum_of_broadcast(covariance * pull[:, :, None], 1)
        filled = offsets - sum_of_broadcast(shift[:, :, None] * slots[None], 1)
        return cls(filled, covariance, log_determinant)

    def hidden_scatter(self, slots: Slots, shares: Scores) -> Matrices:
        """The sum of the covariances of the holes, each in its own columns."""
        blocks = self.covariance * shares[:, None, None]
        spread = sum_of_broadcast(blocks[:, :, None] * slots[None, :, :, None], 1)
        return product("kjst,ist->kji", spread, slots.swapaxes(0, 1))


def _invert(blocks: Blocks) -> tuple[Blocks, Scores]:
    """Inverses and log determinants, by Gauss-Jordan elimination."""
    size = blocks.shape[1]
    if size == 1:
        return 1 / blocks, jnp.log(blocks[:, 0, 0])
    numbers = jnp.arange(size, dtype=jnp.int32)

    def eliminate(
        sofar: tuple[Blocks, Scores], number: Array
    ) -> tuple[tuple[Blocks, Scores], None]:
        blocks, total = sofar
        here, row = (numbers == number)[None, :, None], blocks[:, number]
        pivot = row[:, number]
        row = jnp.where(here, -1, row)
        kept = jnp.where(here[:, None] | here[:, :, None], 0, blocks)
        reduced = kept - (row / pivot[:, None])[:, None] * row[:, :, None]
        return (reduced, total + jnp.log(pivot)), None

    (reduced, total), _ = jax.lax.scan(
        eliminate, (blocks, jnp.zeros_like(blocks[:, 0, 0])), numbers
    )
    return -reduced, total


class FastMissing(OfExpectedRows):
    """Works in units of each component's deviations, where no precision overflows."""

    deviation: ByColumn
    whitener: Matrices  # of the correlations
    precision: Matrices
    accurate: Bool[Array, " components"]

    @classmethod
    def of(cls, mean: ByColumn, covariance: Matrices, log_weights: PerComponent) -> "FastMissing":
        deviation = jnp.sqrt(linalg.diagonal(covariance))
        _, whitener = linalg.factor(covariance / linalg.outer(deviation))
        accurate = jnp.all(jnp.sum(whitener**2, axis=1) <= cancellation_limit(mean), axis=1)
        # A component of weight 0 is scored even if doubtful, and must not give NaN.
        whitener = choose(accurate, whitener, linalg.diagonal_matrix(jnp.ones_like(mean)))
        precision = linalg.matmul(whitener.mT, whitener)
        return cls(mean, log_weights, deviation, whitener, precision, accurate)

    @property
    def width(self) -> tuple[int, int]:
        dim = self.mean.shape[-1]
        return 2 * dim, 2 + dim * (dim + 2) // _BATCHES

    def features(self, values: Values) -> Sorted:
        return Sorted.of(values)

    def _conditioned(self, cells: Columns, slots: Slots) -> Conditioned:
        offsets = jnp.where(jnp.isnan(cells)[None], 0, cells[None] - self.mean[..., None])
        return Conditioned.of(self.precision, offsets / self.deviation[..., None], slots)

    def scores(self, features: Sorted) -> Scores:
        peak = self.log_weights + jnp.sum(jnp.log(linalg.diagonal(self.whitener)), axis=1)
        by_column = -jnp.log(self.deviation) - HALF_LOG_TAU

        def of_batch(cells: Columns, slots: Slots, _: None) -> Scores:
            given = self._conditioned(cells, slots)
            # The expected row minimises this distance, so its own rounding hardly shows.
            distance = sum_of_broadcast(
                product("kij,kjt->kit", self.whitener, given.offsets) ** 2, 1
            )
            seen = product("kd,dt->kt", by_column, (~jnp.isnan(cells)).astype(cells.dtype))
            return peak[:, None] + seen - (distance + given.log_determinant) / 2

        return features.restored(features.map(of_batch))

    def expected_rows(self, features: Sorted, shares: Scores) -> Values:
        def of_batch(cells: Columns, slots: Slots, shares: Scores) -> Columns:
            offsets = self._conditioned(cells, slots).offsets * self.deviation[..., None]
            return jnp.sum(shares[:, None] * (self.mean[..., None] + offsets), axis=0)

        return features.restored(features.map(of_batch, features.batched(shares))).T

    def sums(self, features: Sorted, responsibilities: Scores) -> tuple[Array, Array, Array]:
        def of_batch(cells: Columns, slots: Slots, shares: Scores) -> tuple[Array, Array]:
            given = self._conditioned(cells, slots)
            offsets = given.offsets * self.deviation[..., None]
            hidden = given.hidden_scatter(slots, shares) * linalg.outer(self.deviation)
            return (
                product("kit,kt->ki", offsets, shares),
                product("kit,kjt->kij", offsets * shares[:, None], offsets) + hidden,
            )

        first, second = features.map(of_batch, features.batched(responsibilities))
        return responsibilities.sum(1), first.sum(0), linalg.symmetrise(second.sum(0))

    def rounding(self) -> PerComponent:
        conditioning = linalg.diagonal(self.precision)
        return score_error(self.mean, conditioning / self.deviation**2, conditioning)

    def doubtful(self) -> Bool[Array, " components"]:
        return ~self.accurate
