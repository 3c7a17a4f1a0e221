"""The fast kernel for full covariances over many columns.

There the pairwise products of a tile no longer fit in cache, and nearly every row belongs to one
component. So plain products whiten the rows, and each scatter reads only its component's rows.
"""

import itertools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from blockem_jax.families.gaussian.centred import CentredFull
from blockem_jax.families.gaussian.moments import Moments
from blockem_jax.families.gaussian.terms import Matrices, Values, cancellation_limit, log_peak
from blockem_jax.families.kernel import ByColumn, PerComponent, Scores
from blockem_jax.numerics import linalg
from blockem_jax.numerics.control import lane_max, replace, take, zeros_from
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.products import product

# A step of a scatter reads this many rows, and a product whitens this many.
_ROWS_IN_A_STEP, _ROWS_IN_A_PIECE = 128, 256
# The whitener is triangular, so a band of its rows needs only the columns up to its end.
_BAND, _MOST_BANDS = 32, 4
_RUN = 32


class _Sums(NamedTuple):
    """About each component's mean."""

    weight: PerComponent
    first: ByColumn
    second: Matrices


class WideFull(CentredFull):
    centre: Float[Array, " dim"]  # the only field without a component axis

    def part(self, index: Array) -> Self:
        return replace(take(replace(self, centre=None), index), centre=self.centre)

    @property
    def width(self) -> tuple[int, int]:
        return 2 * self.mean.shape[-1], 3

    def features(self, values: Values) -> Values:
        return values

    def scores(self, features: Values) -> Scores:
        size, dim = self.mean.shape
        ends = np.linspace(0, dim, 1 + np.clip(dim // _BAND, 1, _MOST_BANDS), dtype=int)
        means = linalg.matvec(self.whitener, self.mean - self.centre[None])
        bands = [
            (self.whitener[:, first:end, :end].reshape(-1, end), means[:, first:end, None])
            for first, end in itertools.pairwise(ends)
        ]

        def distances(offsets: Values) -> Scores:
            total = jnp.zeros((size, len(offsets)), offsets.dtype)
            for band, mean in bands:
                whitened = product("ij,tj->it", band, offsets[:, : band.shape[1]])
                whitened = jax.lax.optimization_barrier(whitened)  # fused, it runs slower
                total += jnp.sum((whitened.reshape(size, -1, len(offsets)) - mean) ** 2, axis=1)
            return total

        n_rows, length = len(features), min(len(features), _ROWS_IN_A_PIECE)
        offsets = jnp.pad(features - self.centre[None], ((0, -n_rows % length), (0, 0)))
        pieces = jax.lax.map(distances, offsets.reshape(-1, length, dim))
        joined = pieces.swapaxes(0, 1).reshape(size, -1)[:, :n_rows]
        peak = self.log_weights + log_peak(linalg.diagonal(self.whitener))
        return peak[:, None] - joined / 2

    def sums(self, features: Values, responsibilities: Scores) -> PyTree:
        return _sparse_sums(self.mean, features, responsibilities)

    def statistics(self, sums: PyTree) -> tuple[PerComponent, Moments]:
        moments = Moments.from_sums(sums.weight, sums.first, linalg.symmetrise(sums.second))
        return moments.count, moments.guarded(moments.mean**2).shifted(self.mean)

    @property
    def _cancellation(self) -> ByColumn:
        """How many of its own widths each mean lies from the centre. It counts only once."""
        return linalg.matvec(jnp.abs(self.whitener), jnp.abs(self.mean - self.centre[None]))

    def rounding(self) -> PerComponent:
        extra = epsilon(self.mean) * jnp.sum(jax.lax.stop_gradient(self._cancellation), axis=1)
        return super().rounding() + extra

    def doubtful(self) -> Bool[Array, " components"]:
        return ~jnp.all(self._cancellation <= cancellation_limit(self.mean), axis=1)


def _sums_of_one(
    mean: Float[Array, " dim"], values: Values, shares: Float[Array, " tile"]
) -> _Sums:
    offsets = values - mean[None]
    weighted = offsets * shares[:, None]
    second = product("ti,tj->ij", weighted, offsets)
    return _Sums(jnp.sum(shares), jnp.sum(weighted, axis=0), second)


def _running_count(flags: Bool[Array, "components tile"]) -> Int[Array, "components tile"]:
    """`cumsum`, of which a CPU does the short runs faster as a product."""
    size, n_rows = flags.shape
    runs = jnp.pad(flags, ((0, 0), (0, -n_rows % _RUN))).reshape(-1, _RUN).astype(jnp.float32)
    within = product("rt,ut->ru", runs, jnp.tri(_RUN, dtype=runs.dtype)).reshape(size, -1, _RUN)
    before = jnp.cumsum(within[..., -1], axis=1) - within[..., -1]
    return (within + before[..., None]).astype(jnp.int32).reshape(size, -1)[:, :n_rows]


@jax.custom_jvp
def _sparse_sums(mean: ByColumn, values: Values, shares: Scores) -> _Sums:
    """Each step takes the next rows that count for one component."""
    n_rows = len(values)
    length = min(n_rows, _ROWS_IN_A_STEP)
    # All that lie under this add up to less than the rounding of the others.
    least = epsilon(shares) / n_rows * jnp.sum(shares, axis=1, keepdims=True)
    ranks = _running_count(~(shares <= least))
    steps = -(-ranks[:, -1] // length)
    ends = jnp.cumsum(steps)

    def next_step(step: Array, total: _Sums) -> _Sums:
        own = jnp.minimum(jnp.sum(ends <= step, dtype=jnp.int32), len(mean) - 1)
        wanted = (step - ends[own] + steps[own]) * length + jnp.arange(length, dtype=jnp.int32)
        index = jnp.searchsorted(ranks[own], wanted, side="right", method="scan_unrolled")
        index = jax.lax.optimization_barrier(index)  # or each column would search again
        part = _sums_of_one(
            mean[own],
            jnp.take(values, index, axis=0, mode="clip"),
            jnp.take(shares[own], index, mode="fill", fill_value=0),
        )
        return jax.tree.map(
            lambda sums, more: jax.lax.dynamic_update_index_in_dim(sums, sums[own] + more, own, 0),
            total,
            part,
        )

    blank = zeros_from(jax.eval_shape(_sums_of_one, mean[0], values, shares[0]), len(mean))
    return jax.lax.fori_loop(0, lane_max(ends[-1]), next_step, blank)


@_sparse_sums.defjvp
def _dense_change(primals: tuple, tangents: tuple) -> tuple[_Sums, _Sums]:
    """A loop of unknown length cannot be run backwards."""
    _, change = jax.jvp(jax.vmap(_sums_of_one, (0, None, 0)), primals, tangents)
    return _sparse_sums(*primals), change
