"""windowEM: EM on one block at a time, smoothed by a rolling average."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.blocks import Blocks, DealtBlocks, ListedBlocks
from blockem_jax.data.options import as_count
from blockem_jax.data.rows import Rows
from blockem_jax.models.base import Expectation, LatentModel, Scalar
from blockem_jax.numerics.control import choose, put, replace, take, zeros_from
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.merging import scale
from blockem_jax.solvers.averaging import Population, mean_model, window_average
from blockem_jax.solvers.base import Proof, Report, Solver, State

_ROWS_PER_PARAMETER = 4
_FEWEST_BLOCK_ROWS = 256
_MOST_BLOCKS = 32
_BLOCKS_PER_WINDOW = 6


class Circle(NamedTuple):
    """The latest visit to each block."""

    weight: Float[Array, " blocks"]  # 0 until the block is visited
    statistics: PyTree
    estimates: Any  # each block's own maximiser; None when statistics are averaged
    windows: Any  # the rolling average just after each block


class Memory(NamedTuple):
    blocks: Blocks
    circle: Circle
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
    """

    n_blocks: int | None = eqx.field(static=True)
    window: int | None = eqx.field(static=True)
    average: str | None = eqx.field(static=True)
    estimate: str = eqx.field(static=True)
    shuffle: bool = eqx.field(static=True)
    blocks: ListedBlocks | None

    def __init__(
        self,
        n_blocks: int | None = None,
        window: int | None = None,
        *,
        average: Literal["statistics", "parameters"] | None = None,
        estimate: Literal["population", "window"] = "population",
        shuffle: bool = True,
        blocks: Any = None,
    ) -> None:
        if blocks is not None and n_blocks is not None:
            raise ValueError("Give n_blocks or blocks, not both.")
        self.blocks = None if blocks is None else ListedBlocks.labelled(blocks)
        n_blocks = n_blocks if self.blocks is None else len(self.blocks.edges) - 1
        self.n_blocks = None if n_blocks is None else as_count(n_blocks, "n_blocks")
        self.window = None if window is None else as_count(window, "window")
        if self.n_blocks and self.window and self.window > self.n_blocks:
            raise ValueError(f"window is {window}, but cannot exceed n_blocks, {n_blocks}.")
        if average not in (None, "statistics", "parameters"):
            raise ValueError(f"average must be 'statistics' or 'parameters', not {average!r}.")
        if estimate not in ("population", "window"):
            raise ValueError(f"estimate must be 'population' or 'window', not {estimate!r}.")
        self.average, self.estimate, self.shuffle = average, estimate, bool(shuffle)

    def sizes(self, model: LatentModel, n_rows: int) -> tuple[int, int]:
        """The number of blocks and the window, with defaults filled in."""
        block_rows = max(_FEWEST_BLOCK_ROWS, _ROWS_PER_PARAMETER * count_parameters(model))
        n_blocks = self.n_blocks or max(min(_MOST_BLOCKS, n_rows // block_rows), self.window or 1)
        if n_blocks > n_rows:
            raise ValueError(
                f"WindowEM needs {n_blocks} blocks, but the data has only {n_rows} rows. "
                "Use fewer blocks and a shorter window."
            )
        return n_blocks, self.window or max(min(2, n_blocks), n_blocks // _BLOCKS_PER_WINDOW)

    def reaches_fixed_point(self, model: LatentModel, rows: Rows) -> bool:
        n_blocks, window = self.sizes(model, len(rows))
        return window == n_blocks and self._averages_statistics(model)

    def _averages_statistics(self, model: LatentModel) -> bool:
        if self.average == "statistics" and not model.has_statistics:
            raise ValueError(
                "This model has no finite statistics to average. Use average='parameters'."
            )
        return self.average != "parameters" and model.has_statistics

    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        n_blocks, _ = self.sizes(model, len(rows))
        blocks: Blocks
        if self.blocks is not None:
            blocks = self.blocks.checked(len(rows))
        elif self.shuffle:
            blocks = DealtBlocks.of(len(rows), n_blocks, key)
        else:
            blocks = ListedBlocks.consecutive(len(rows), n_blocks)
        shapes = jax.eval_shape(model.e_step, take(rows.values, slice(1)), jnp.ones(1, rows.dtype))[
            0
        ]
        copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_blocks, *leaf.shape)), model)
        circle = Circle(
            weight=jnp.zeros(n_blocks, rows.dtype),
            statistics=zeros_from(shapes, n_blocks),
            estimates=None if self._averages_statistics(model) else copies,
            windows=copies,
        )
        # Scoring the start would cost as much as an epoch, so its objective stays unknown.
        unknown, zero = jnp.full((), jnp.nan, rows.dtype), jnp.zeros((), rows.dtype)
        memory = Memory(blocks, circle, model, model)
        return State(model, zeros_from(shapes), unknown, zero, jnp.array(False), memory)

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        memory, total = state.memory, rows.summary.total_weight
        n_blocks, window = self.sizes(state.model, len(rows))

        def visit(
            carried: tuple[Any, Circle], number: Int[Array, ""]
        ) -> tuple[tuple[Any, Circle], tuple[Scalar, Scalar]]:
            model, circle = carried
            weight, seen = memory.blocks.fold(
                lambda piece: (jnp.sum(piece.dense_weights()), _weighing_rounding(model, piece)),
                rows,
                number,
            )
            own = None
            if circle.estimates is not None:
                block = memory.blocks.block(rows, number)
                own = _step_on(model, seen.statistics, weight, block, memory.fallback)
            latest = Circle(weight, seen.statistics, own, None)
            visited = put(circle._replace(windows=None), number, latest)
            recent = take(visited, (number - jnp.arange(window, dtype=jnp.int32)) % n_blocks)
            if recent.estimates is None:
                mean = window_average(recent.statistics)
                model = _step_on(
                    model, mean, jnp.mean(recent.weight), rows, memory.fallback, window
                )
            else:
                model = mean_model(recent.estimates, recent.weight, model)
            circle = visited._replace(windows=put(circle.windows, number, model))
            return (model, circle), (seen.log_likelihood, seen.rounding)

        (current, circle), (log_likelihoods, roundings) = jax.lax.scan(
            visit, (memory.current, memory.circle), jnp.arange(n_blocks, dtype=jnp.int32)
        )
        statistics = scale(window_average(circle.statistics), float(n_blocks))
        if circle.estimates is None:
            population = fallback = current.m_step(statistics, rows)
        else:
            population = mean_model(circle.estimates, circle.weight, current)
            fallback = current.m_step(statistics, rows) if current.has_statistics else population
        running = Expectation(statistics, jnp.sum(log_likelihoods), jnp.sum(roundings) / total)
        model = population if self.estimate == "population" else current
        proposed = State.of(model, running, rows, Memory(memory.blocks, circle, current, fallback))
        change = jnp.abs(proposed.objective - state.objective)
        report = Report(
            proof=Proof.NOTHING,
            q_gain=jnp.full_like(total, jnp.nan),
            progress=jnp.where(jnp.isnan(change), jnp.inf, change),
            progress_rounding=proposed.rounding / 16,
        )
        return replace(proposed, exact=jnp.array(False)), report

    def details(self, state: State, rows: Rows) -> Population:
        circle = state.memory.circle
        estimates = circle.estimates
        if estimates is None:
            estimates = jax.lax.map(
                lambda block: _step_on(state.model, block[0], block[1], rows, state.model),
                (circle.statistics, circle.weight),
            )
        return Population(estimates, circle.windows)


def _weighing_rounding(model: LatentModel, rows: Rows) -> Expectation:
    """The E-step with its rounding as a weighted total, so that the whole of it can be merged."""
    seen = model.expect(rows)
    return seen._replace(rounding=seen.rounding * jnp.sum(rows.dense_weights()))


def count_parameters(model: LatentModel) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model))


def _step_on(
    model: LatentModel,
    statistics: PyTree,
    weight: Scalar,
    rows: Rows,
    fallback: LatentModel,
    n_blocks: int = 1,
) -> LatentModel:
    """The M-step on the mean statistics of `n_blocks` blocks, whose mean weight is `weight`."""
    total = rows.summary.total_weight
    if model.has_statistics:  # scaled to the whole data, so that a prior keeps its strength
        statistics, share = scale(statistics, safe_divide(total, weight)), n_blocks * weight / total
    else:
        share = jnp.ones_like(total)
    return choose(weight > 0, model.window_step(statistics, rows, share, fallback), model)
