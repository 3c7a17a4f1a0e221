"""windowEM: EM on one block at a time, smoothed by a rolling average."""

import math
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.options import as_count
from blockem_jax.data.rows import Rows
from blockem_jax.data.sampling import row_bytes
from blockem_jax.data.sequences import SEQUENCE, has_steps
from blockem_jax.data.sources.base import Blocks
from blockem_jax.data.sources.memory import ListedBlocks
from blockem_jax.models.base import Expectation, LatentModel, Scalar, count_parameters
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced, replace, take
from blockem_jax.numerics.merging import merge, merge_stacked, scale
from blockem_jax.numerics.sliding import sliding_scan
from blockem_jax.programs.calls import program
from blockem_jax.solvers.averaging import MeanModel, Population, window_average
from blockem_jax.solvers.base import (
    SHORTEST_HORIZON,
    Count,
    Ending,
    Proof,
    Report,
    Rules,
    Solver,
    State,
    state_from,
)
from blockem_jax.solvers.circle import (
    Circle,
    Terms,
    as_average,
    averages_statistics,
    rolling_average,
    step_on,
)
from blockem_jax.solvers.status import Status, first_true

_ROWS_PER_PARAMETER = 4
_FEWEST_BLOCK_ROWS = 256
_MOST_BLOCKS = 32
_BLOCKS_PER_WINDOW = 6
_COPIES_FOR_A_BLOCK = 10


class Memory(NamedTuple):
    blocks: Blocks
    circle: Circle
    windows: Any  # the rolling average just after each block
    log_likelihoods: Float[Array, " blocks"]  # at each block's last visit
    current: Any  # the rolling average, from which the next block's E-step sets out
    fallback: Any  # stands in for whatever a window sees too little of


class WindowEM(Solver):
    """windowEM. One round is an epoch: one visit to each of `n_blocks` blocks on a circle.

    Each visit runs an EM step on one block, from the mean of the last `window` steps. The rounds
    are not ascent steps, and with `window < n_blocks` they settle near EM's fixed point, not on it.

    - `average`: "statistics" weighs blocks by size; "parameters" averages the blocks' own
      maximisers, and is the default for models without finite statistics.
    - `estimate`: the mean over all blocks ("population") or over the last window ("window").
    - `blocks`: a label for each row, such as its chromosome, in place of `n_blocks`. Blocks are
      visited in the order of their labels, and may differ in size.
    - `shuffle`: whether to deal rows to blocks at random, rather than keep their order.

    `n_blocks=math.inf` takes a `Stream` as endless: no block ever comes round again.
    """

    n_blocks: int | None = eqx.field(static=True)
    window: int | None = eqx.field(static=True)
    average: str | None = eqx.field(static=True)
    estimate: str = eqx.field(static=True)
    shuffle: bool = eqx.field(static=True)
    blocks: ListedBlocks | None
    endless: bool = eqx.field(static=True)

    def __init__(
        self,
        n_blocks: float | None = None,
        window: int | None = None,
        *,
        average: Literal["statistics", "parameters"] | None = None,
        estimate: Literal["population", "window"] = "population",
        shuffle: bool = True,
        blocks: Numbers | None = None,
    ) -> None:
        if blocks is not None and n_blocks is not None:
            raise ValueError("Give n_blocks or blocks, not both.")
        self.endless = isinstance(n_blocks, float) and n_blocks == math.inf
        n_blocks = None if self.endless else n_blocks
        self.blocks = None if blocks is None else ListedBlocks.labelled(blocks)
        n_blocks = n_blocks if self.blocks is None else len(self.blocks.edges) - 1
        self.n_blocks = None if n_blocks is None else as_count(n_blocks, "n_blocks")
        self.window = None if window is None else as_count(window, "window")
        if self.n_blocks and self.window and self.window > self.n_blocks:
            raise ValueError(f"window is {window}, but cannot exceed n_blocks, {n_blocks}.")
        if estimate not in ("population", "window"):
            raise ValueError(f"estimate must be 'population' or 'window', not {estimate!r}.")
        self.average, self.estimate, self.shuffle = as_average(average), estimate, bool(shuffle)

    def _sizes(self, model: LatentModel, rows: Rows, n_parts: int | None = None) -> tuple[int, int]:
        """The number of blocks and the window, with defaults filled in."""
        n_rows, source = rows.total_rows, rows.source
        block_rows = max(_FEWEST_BLOCK_ROWS, _ROWS_PER_PARAMETER * count_parameters(model))
        most = _MOST_BLOCKS
        if (
            not source.is_resident and not model.engine.has_statistics
        ):  # a block is then held in memory
            most = max(most, n_rows // hardware.piece_rows(row_bytes(source.held)))
        n_parts = min(n_parts or n_rows, n_rows, source.most_blocks)
        most = min(most, n_parts)
        n_blocks = self.n_blocks or max(min(most, n_rows // block_rows), self.window or 1)
        if n_blocks > n_parts:
            parts = "runs of whole sequences" if has_steps(rows.stand_in) else "rows"
            raise ValueError(
                f"WindowEM needs {n_blocks} blocks, but the data has only {n_parts} {parts}. "
                "Use fewer blocks and a shorter window."
            )
        if not source.is_mixed:  # a shorter window would see only some clusters
            return n_blocks, self.window or n_blocks
        return n_blocks, self.window or max(min(2, n_blocks), n_blocks // _BLOCKS_PER_WINDOW)

    def _reaches_fixed_point(self, model: LatentModel, rows: Rows) -> bool:
        n_blocks, window = self._sizes(model, rows)
        comes_round = window == n_blocks and not rows.source.is_endless
        return comes_round and averages_statistics(model, self.average)

    def configure(self, model: LatentModel, rows: Rows) -> tuple[Solver, Rules]:
        if self.endless and not rows.source.is_endless:
            raise ValueError("n_blocks=inf needs an endless Stream. Give a number of blocks.")
        if self.blocks is not None and not rows.source.is_local:
            raise ValueError(
                "blocks needs the rows in memory on one device. Give n_blocks instead."
            )
        if has_steps(rows.stand_in) and rows.source.is_resident:
            self = self._over_sequences(model, rows)
        n_blocks, _ = self._sizes(model, rows)
        hardware.require_memory(
            _COPIES_FOR_A_BLOCK * n_blocks * count_parameters(model) * rows.dtype.itemsize,
            f"WindowEM with {n_blocks:,} blocks",
            "Use fewer blocks.",
        )
        reaches = self._reaches_fixed_point(model, rows)
        return self, Rules(reaches_fixed_point=reaches, always_exact=False, needs_passes=False)

    def _over_sequences(self, model: LatentModel, rows: Rows) -> "WindowEM":
        """With blocks of whole sequences, whose sizes the host must see."""
        if self.blocks is not None and self.blocks.are_whole:
            return self
        numbers = rows.source.held.values[SEQUENCE]
        if is_traced(numbers) or not rows.source.is_local:
            raise ValueError(
                "WindowEM needs sequences on one device, with lengths that no transform hides. "
                "Use the default solver."
            )
        numbers = np.asarray(numbers)
        order = np.arange(numbers.max() + 1)
        if self.blocks is None:
            order = np.random.default_rng(0).permutation(order) if self.shuffle else order
            sizes = np.diff(
                np.linspace(0, len(order), self._sizes(model, rows, len(order))[0] + 1).round()
            )
        else:
            given = self.blocks.checked(len(order))
            order, sizes = np.asarray(given.order), np.diff(np.asarray(given.edges))
        labels = np.repeat(np.arange(len(sizes)), sizes.astype(int))[np.argsort(order)]
        blocks = replace(ListedBlocks.labelled(labels[numbers]), are_whole=True)
        return replace(self, blocks=blocks, n_blocks=len(sizes))

    def _blocks(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> Blocks:
        if self.blocks is not None:
            return self.blocks.checked(len(rows))
        n_blocks, _ = self._sizes(model, rows)
        return rows.source.blocks(n_blocks, self.shuffle, not model.engine.has_statistics, key)

    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        n_blocks, _ = self._sizes(model, rows)
        circle = Circle.empty(model, rows, n_blocks, averages_statistics(model, self.average))
        windows = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_blocks, *leaf.shape)), model)
        # Scoring the start would cost as much as an epoch, so its objective stays unknown.
        unknown, zero = jnp.full((), jnp.nan, rows.dtype), jnp.zeros((), rows.dtype)
        memory = Memory(
            self._blocks(model, rows, key), circle, windows, unknown + circle.weight, model, model
        )
        return State(model, take(circle.statistics, 0), unknown, zero, jnp.array(False), memory)

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        memory, total = state.memory, rows.total_weight
        n_blocks, window = self._sizes(state.model, rows)

        def visit(
            model: LatentModel, number: Int[Array, ""], others: Terms
        ) -> tuple[Any, Terms, Any]:
            weight, seen = memory.blocks.fold(
                lambda piece: _weighed(model, rows.on(piece)),
                rows.source,
                number,
            )
            block = (
                rows
                if model.engine.has_statistics
                else rows.on(memory.blocks.block(rows.source, number))
            )
            entry = memory.circle.entry(model, seen.statistics, weight, block, memory.fallback)
            terms = merge(others, entry.terms)
            model = rolling_average(model, terms, window, block, memory.fallback)
            return model, entry.terms, (entry, model, seen.log_likelihood, seen.rounding)

        latest = take(memory.circle.terms, slice(-window, None))
        current, (circle, windows, log_likelihoods, roundings) = sliding_scan(
            visit, memory.current, latest, n_blocks
        )
        statistics = scale(window_average(circle.statistics), float(n_blocks))
        if circle.estimates is None:
            population = fallback = current.m_step(statistics, rows)
        else:
            population = merge_stacked(MeanModel(circle.weight, circle.estimates)).or_else(current)
            fallback = (
                current.m_step(statistics, rows) if current.engine.has_statistics else population
            )
        running = Expectation(statistics, jnp.sum(log_likelihoods), jnp.sum(roundings) / total)
        model = population if self.estimate == "population" else current
        proposed = state_from(
            model,
            running,
            rows,
            Memory(memory.blocks, circle, windows, log_likelihoods, current, fallback),
        )
        # Block by block, the change keeps digits that the two totals have lost.
        change = jnp.sum(log_likelihoods - memory.log_likelihoods)
        change = jnp.abs(change + (model.log_prior() - state.model.log_prior())) / total
        # Stopping is part of windowEM's smoothing, so float64 goes by the same gains as float32.
        single = 4 * float(jnp.finfo(jnp.float32).eps) * (1 + jnp.abs(proposed.objective))
        report = Report(
            proof=Proof.NOTHING,
            q_gain=jnp.full_like(total, jnp.nan),
            progress=jnp.where(jnp.isnan(change), jnp.inf, change),
            progress_rounding=jnp.maximum(proposed.rounding, single) / 16,
            least_horizon=SHORTEST_HORIZON if self._reaches_fixed_point(model, rows) else 1.0,
        )
        return replace(proposed, exact=jnp.array(False)), report

    def finish(self, ending: Ending, last: State, rows: Rows) -> Ending:
        dealt = self.shuffle and self.blocks is None and rows.source.can_shuffle
        if not dealt and not rows.source.is_endless:
            n_blocks, window = self._sizes(last.model, rows)
            # About twice what the noise of a window of random rows would leave.
            noise = count_parameters(last.model) * (n_blocks / window - 1) / rows.total_rows
            ending = ending._replace(status=_unless_astray(ending, last.objective, noise, rows))
        return ending._replace(details=_population(last, rows))


@program
def _unless_astray(ending: Ending, running: Scalar, noise: float, rows: Rows) -> Count:
    """Windows over sorted rows can settle where a step of full EM would still gain much."""
    exact = ending.state
    gain = Report.of(exact.model.m_step(exact.statistics, rows), exact, rows).q_gain
    # Windows that score their rows above the whole model have followed the order of the file.
    allowed = jnp.where(running > exact.objective, 0, noise) + 10 * ending.tol + exact.rounding
    astray = (ending.status == Status.CONVERGED) & (gain > allowed)
    return first_true([(astray, Status.NOT_STATIONARY)], ending.status)


@program
def _population(state: State, rows: Rows) -> Population:
    circle = state.memory.circle
    estimates = circle.estimates
    if estimates is None:
        estimates = jax.lax.map(
            lambda block: step_on(state.model, block[0], block[1], rows, state.model),
            (circle.statistics, circle.weight),
        )
    return Population(estimates, state.memory.windows)


def _weighed(model: LatentModel, rows: Rows) -> tuple[Scalar, Expectation]:
    """The weight, and the E-step with its rounding as a total, so that all of it can be merged."""
    weight, seen = jnp.sum(rows.dense_weights()), model.engine.expect(rows)
    return weight, seen._replace(rounding=seen.rounding * weight)
