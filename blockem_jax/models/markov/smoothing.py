"""The forward-backward pass, over emissions of any family."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from blockem_jax.data.sources.base import Batch, TileOutput, count_rows
from blockem_jax.data.sources.unrolled import merged_axes
from blockem_jax.families import protocols
from blockem_jax.families.base import Family, no_weights
from blockem_jax.families.kernel import Kernel, Scores
from blockem_jax.families.stacks import is_possible
from blockem_jax.models.markov.messages import (
    LOGS,
    SCALED,
    Algebra,
    ByStep,
    Passed,
    Track,
    passed_along,
    predicted,
)
from blockem_jax.models.markov.strips import Slab, Strips
from blockem_jax.models.mixture.passes import all_scores
from blockem_jax.numerics.control import lane_max
from blockem_jax.numerics.elementary import safe_divide, weighted
from blockem_jax.numerics.merging import merge_stacked
from blockem_jax.numerics.products import inner_products, product
from blockem_jax.programs.staging import Branch, is_left_out

# Runs a function on a list of the emissions' one kernel, whichever is best.
WithKernels = Callable[[Callable[[list[Kernel]], Any]], Any]
PerStep = Float[Array, "length strips"]

_NEGLIGIBLE_TRANSITION = 1e-12


class Visits(NamedTuple):
    """Expected counts."""

    first: Float[Array, " states"]
    moves: Float[Array, "states states"]


class Smoothed(NamedTuple):
    slab: Slab
    states: ByStep  # their probabilities, given whole sequences
    visits: Visits
    log_probs: PerStep  # of each step, given those before it


class Walk(NamedTuple):
    """One model's pass over the first `count` steps of a `batch`, which holds whole sequences."""

    initial: Float[Array, " states"]
    transition: Float[Array, "states states"]
    with_kernels: WithKernels
    strips: Strips
    batch: Batch
    count: Any
    stand_in: PyTree

    @classmethod
    def of(
        cls, model: Any, with_kernels: WithKernels, batch: Batch, count: Any, stand_in: PyTree
    ) -> "Walk":
        family: Family = model.emissions
        size, n_steps = family.n_components, count_rows(batch)
        shared, each = jax.eval_shape(protocols.kernel, family, no_weights(family)).width
        strips = Strips.of(n_steps, size, (shared + size * each) * model.initial.dtype.itemsize)
        count = n_steps if count is None else count
        return cls(model.initial, model.transition, with_kernels, strips, batch, count, stand_in)

    def slab(self, number: Array) -> Slab:
        return self.strips.slab(self.batch, self.count, number, self.stand_in, self.initial.dtype)

    def track(self, algebra: Algebra, slab: Slab, first: Array) -> tuple[Track, PerStep]:
        """The way forward, and each step's highest score, to which the others are relative."""

        def run(kernels: list[Kernel]) -> tuple[ByStep, PerStep]:
            def body(tile: Slab) -> tuple[None, tuple[ByStep, PerStep]]:
                scores = all_scores(kernels, *merged_axes((tile.values, tile.labels)))
                scores = scores.reshape(-1, *tile.weights.shape).swapaxes(0, 1)
                scores = jnp.where(tile.weights[:, None] > 0, scores, 0)
                peak = jax.lax.stop_gradient(jnp.max(scores, axis=1))
                relative = jnp.where(is_possible(scores), scores - peak[:, None], -jnp.inf)
                return None, (algebra.of_logs(relative), peak)

            return self.strips.scan(body, slab)[1]

        emitted, peaks = self.with_kernels(run)
        matrix, fresh = algebra.of(self.transition), algebra.of(self.initial)
        return Track(matrix, fresh, emitted, slab.firsts, first), peaks

    def inputs(self, algebra: Algebra) -> tuple[Float[Array, "slabs states"], Bool[Array, ""]]:
        """The message into each slab, and whether all were settled."""
        first = algebra.of(self.initial)
        if self.strips.n_slabs == 1:
            return first[None], jnp.array(True)

        def next_slab(message: Array, number: Array) -> tuple[Array, PyTree]:
            own = passed_along(algebra, False, self.track(algebra, self.slab(number), message)[0])
            return own.last, (own.last, own.is_settled)

        numbers = jnp.arange(self.strips.n_slabs - 1, dtype=jnp.int32)
        lasts, are_settled = jax.lax.scan(next_slab, first, numbers)[1]
        return jnp.concatenate([first[None], lasts]), jnp.all(are_settled)

    def fold(self, visit: Callable[[Smoothed], TileOutput]) -> TileOutput:
        """`visit` each slab. What it gives for each step has the axes (length, ..., strips)."""
        quick, is_right = self._fold(SCALED, visit)
        is_doubted = lane_max(~(is_right & _is_connected(self.transition)))
        if is_left_out(Branch.LOGS, is_doubted):
            return quick
        return jax.lax.cond(is_doubted, lambda: self._fold(LOGS, visit)[0], lambda: quick)

    def _fold(
        self, algebra: Algebra, visit: Callable[[Smoothed], TileOutput]
    ) -> tuple[TileOutput, Array]:
        ones = algebra.of(jnp.ones_like(self.initial))

        def next_slab(behind: Array, own: tuple[Array, Array]) -> tuple[Array, PyTree]:
            slab = self.slab(own[0])
            track, peaks = self.track(algebra, slab, own[1])
            ahead = passed_along(algebra, False, track)
            back = passed_along(
                algebra, True, Track(track.matrix.T, ones, track.emitted, slab.lasts, behind)
            )
            visits, states, overlaps = self._met(algebra, track, slab, ahead, back)
            log_probs = jnp.where(is_possible(peaks), peaks + algebra.logs(ahead.totals), -jnp.inf)
            # What underflows is lost, and counts only where the rest is nearly as small.
            least = jnp.minimum(overlaps, jnp.minimum(ahead.totals, back.totals))
            is_right = ~jnp.any((least < jnp.finfo(least.dtype).tiny ** 0.4) & (slab.weights > 0))
            output = visit(Smoothed(slab, states, visits, log_probs))
            return back.last, (output, is_right & ahead.is_settled & back.is_settled)

        inputs, is_settled = self.inputs(algebra)
        slabs = jnp.arange(self.strips.n_slabs, dtype=jnp.int32), inputs
        if self.strips.n_slabs > 1:
            next_slab = jax.checkpoint(next_slab, prevent_cse=False)
        (totals, per_step), are_right = jax.lax.scan(next_slab, ones, slabs, reverse=True)[1]
        per_step = self.strips.in_order(per_step, count_rows(self.batch))
        total = None if totals is None else merge_stacked(totals)
        return TileOutput(total, per_step), is_settled & jnp.all(are_right)

    def _met(
        self, algebra: Algebra, track: Track, slab: Slab, ahead: Passed, back: Passed
    ) -> tuple[Visits, ByStep, PerStep]:
        """Where the two messages meet: the counts, the states, and how much the two overlap."""

        def body(tile: PyTree) -> tuple[Visits, PyTree]:
            # Without the barriers, XLA would redo each transposition for every use of it.
            before, after = jax.lax.optimization_barrier(
                [own.swapaxes(0, 1).reshape(len(track.matrix), -1) for own in tile[:2]]
            )
            weights, firsts = (own.ravel() for own in tile[2:])
            both = algebra.times(predicted(algebra, track, before, firsts), after)
            states, overlap = jax.lax.optimization_barrier(algebra.normalised(both))
            moving = jnp.where(firsts, 0, weights)
            if algebra is SCALED:
                pulls = after * safe_divide(moving, overlap)[None]
                moves = track.matrix * inner_products(before, pulls)
            else:
                pairs = before[:, None] + track.matrix[:, :, None] + (after - overlap[None])[None]
                moves = product("ijt,t->ij", jnp.exp(jnp.minimum(pairs, 0)), moving)
                states = jnp.exp(states)
            visits = Visits(product("kt,t->k", states, weights - moving), moves)
            shape = tile[2].shape
            return visits, (states.reshape(-1, *shape).swapaxes(0, 1), overlap.reshape(shape))

        own = ahead.messages, back.messages, slab.weights, slab.firsts
        visits, (states, overlaps) = self.strips.scan(body, own)
        return visits, states, overlaps

    def total(self, body: Callable[[PyTree, Scores], PyTree], smoothed: Smoothed) -> PyTree:
        """`body(values, responsibilities)`, merged over a slab's tiles."""

        def of_tile(tile: PyTree) -> tuple[PyTree, None]:
            values, weights, states = tile
            shares = weighted(weights[:, None], states).swapaxes(0, 1)
            return body(merged_axes(values), shares.reshape(len(shares), -1)), None

        return self.strips.scan(of_tile, (*smoothed.slab[:2], smoothed.states))[0]


def _is_connected(transition: Float[Array, "states states"]) -> Bool[Array, ""]:
    """Whether, of any two states that can be entered, one leads to the other.

    If not, a path could underflow in both directions and leave no sign.
    """
    is_open = jax.lax.stop_gradient(transition) > _NEGLIGIBLE_TRANSITION
    reach = is_open | jnp.eye(len(is_open), dtype=bool)
    for _ in range((len(reach) - 1).bit_length()):
        reach = product("ij,jk->ik", *[reach.astype(jnp.float32)] * 2) > 0
    is_entered = jnp.any(is_open, axis=0)
    return jnp.all(reach | reach.T | ~(is_entered[:, None] & is_entered[None]))
