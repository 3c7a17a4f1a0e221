"""How a hidden Markov model reads its data, and the steps that solvers take with it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, PyTree

from blockem_jax.data import sequences
from blockem_jax.data.preparation.schema import Schema
from blockem_jax.data.rows import Data, Rows
from blockem_jax.data.sequences import OBSERVED, SEQUENCE, STEP
from blockem_jax.data.sources.base import Batch, TileOutput
from blockem_jax.data.streams import Chunk
from blockem_jax.families import protocols
from blockem_jax.families.base import no_weights
from blockem_jax.families.kernel import Kernel, Scores
from blockem_jax.models.base import Expectation, Health, Scalar
from blockem_jax.models.emissions import EmissionEngine, EmissionStatistics
from blockem_jax.models.markov.smoothing import Smoothed, Walk
from blockem_jax.models.mixture.model import unchecked_mixture
from blockem_jax.models.mixture.new_rows import allowing_holes
from blockem_jax.models.mixture.passes import MixtureStatistics, with_kernels
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import epsilon, safe_divide, weighted
from blockem_jax.numerics.special import rate_gain

# A transition that a window misses must stay possible in the next block.
_UNSEEN_MOVES = 0.5


class ChainSchema(Schema[Any]):
    def arranged(self, chunk: Chunk) -> Chunk:
        return sequences.flattened(chunk)

    def read(self, data: Any, name: str) -> PyTree:
        return data | {OBSERVED: protocols.read(self.model.emissions, data[OBSERVED], name)}

    def keeps_integers(self, path: KeyPath) -> bool:
        return path[0].key != OBSERVED

    def check_shapes(self, values: PyTree) -> None:
        model = self.model
        protocols.check_shapes(model.emissions, values and values[OBSERVED])
        size = model.emissions.n_components
        if (model.initial.shape, model.transition.shape) != ((size,), (size, size)):
            raise ValueError(
                f"With {size} emissions, initial needs the shape ({size},) and transition "
                f"({size}, {size}), not {model.initial.shape} and {model.transition.shape}."
            )

    def supports(self, values: PyTree) -> PyTree:
        own = protocols.accepts(self.model.emissions, values[OBSERVED])
        return super().supports(values) | {OBSERVED: own}

    def with_holes(self) -> Any:
        own = allowing_holes(unchecked_mixture(self.model.initial, self.model.emissions))
        return replace(self.model, emissions=own.components)

    def place(self, values: PyTree, row: int, first: int = 0) -> str:
        sequence, step = (int(np.asarray(values[key])[row]) for key in (SEQUENCE, STEP))
        return f"sequence {sequence}, step {step}"

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        return protocols.explain(self.model.emissions, path[1:], column)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        protocols.refuse_rounding(self.model.emissions, given and given[OBSERVED], dtype)

    def survey(self, rows: Data | None) -> PyTree:
        return protocols.survey(self.model.emissions, None if rows is None else rows.part(OBSERVED))

    @property
    def n_labels(self) -> int:
        return self.model.emissions.n_components


def as_plain_rows(rows: Rows) -> Rows:
    """The steps, as a mixture of the emissions takes them."""
    return replace(rows.bare().part(OBSERVED), survey=(rows.survey,))


def each_batch(model: Any, rows: Rows, visit: Callable[[Walk], TileOutput]) -> TileOutput:
    def of_batch(batch: Batch, _beside: None, count: Any = None, /) -> TileOutput:
        # Within `shard_map`, JAX 0.9 cannot use an array that is only closed over.
        own, survey, stand_in = jax.tree.map(jnp.copy, (model, rows.survey, rows.stand_in))
        even = unchecked_mixture(1 + no_weights(own.emissions), own.emissions)
        kernels = partial(with_kernels, even, as_plain_rows(replace(rows, survey=survey)))
        return visit(Walk.of(own, kernels, batch, count, stand_in))

    return rows.source.fold(of_batch, None)


def expected(walk: Walk, smoothed: Smoothed) -> tuple[EmissionStatistics, Scalar]:
    """A slab's statistics, and the total rounding of its scores."""

    def run(kernels: list[Kernel]) -> tuple[EmissionStatistics, Scalar]:
        (own,) = kernels
        sums = walk.total(lambda values, shares: own.sums(own.features(values), shares), smoothed)
        counts, emitted = own.statistics(sums)
        error = jnp.sum(weighted(counts, jnp.asarray(own.rounding(), counts.dtype)))
        return EmissionStatistics(counts, emitted, smoothed.visits), error

    return walk.with_kernels(run)


def chain_totals(model: Any, rows: Rows) -> tuple[Scalar, Scalar]:
    """The log-likelihood, and the total surprise at each step's likeliest state."""

    def of_slab(own: Smoothed) -> TileOutput:
        parts = own.log_probs, -jnp.log(jnp.max(own.states, axis=1))
        return TileOutput(tuple(jnp.sum(weighted(own.slab.weights, part)) for part in parts))

    return each_batch(model, rows, lambda walk: walk.fold(of_slab)).total


class ChainEngine(EmissionEngine[Any]):
    def project(self, rows: Rows) -> Any:
        def on_simplex(shares: Array) -> Array:
            total = jnp.sum(shares, axis=-1, keepdims=True)
            return shares / jnp.where(jnp.abs(total - 1) > 4 * epsilon(total), total, 1)

        model = super().project(rows)
        return replace(
            model, initial=on_simplex(model.initial), transition=on_simplex(model.transition)
        )

    def expect(self, rows: Rows) -> Expectation:
        def of_slab(walk: Walk, own: Smoothed) -> TileOutput:
            by_strip = jnp.sum(weighted(own.slab.weights, own.log_probs), axis=1)
            return TileOutput((*expected(walk, own), jnp.sum(by_strip)))

        output = each_batch(self.model, rows, lambda walk: walk.fold(partial(of_slab, walk)))
        statistics, error, total = output.total
        unseen = protocols.score_rounding(self.model.emissions, rows.survey) + 4 * epsilon(total)
        error += jnp.sum(weighted(statistics.counts, jnp.asarray(unseen, total.dtype)))
        rounding = safe_divide(error, jnp.sum(statistics.counts))
        return Expectation(statistics, total, jax.lax.stop_gradient(rounding))

    def row_log_probs(self, rows: Rows) -> Float[Array, " steps"]:
        def visit(walk: Walk) -> TileOutput:
            return walk.fold(lambda own: TileOutput(per_row=own.log_probs))

        return each_batch(self.model, rows, visit).per_row

    def read_again(self, rows: Rows, body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
        def visit(walk: Walk) -> TileOutput:
            return walk.fold(lambda own: TileOutput(walk.total(body, own)))

        return each_batch(self.model, rows, visit).total

    def hidden_gain(self, candidate: Any, statistics: PyTree) -> tuple[Scalar, Scalar]:
        model, gain, size = self.model, 0.0, 0.0
        for name, counts in model._counts(statistics).items():
            total = jnp.sum(counts, axis=-1, keepdims=True)
            own = rate_gain(getattr(model, name), getattr(candidate, name), counts, total)
            gain, size = gain + jnp.sum(own[0]), size + jnp.sum(own[1])  # type: ignore[assignment]
        return jnp.asarray(gain, model.initial.dtype), jnp.asarray(size, model.initial.dtype)

    def window_step(self, statistics: PyTree, rows: Rows, share: Scalar, fallback: Any) -> Any:
        stepped, changes = super().window_step(statistics, rows, share, fallback), {}
        for name, counts in self.model._counts(statistics.hidden).items():
            seen = jnp.sum(counts, axis=-1, keepdims=True) * share / rows.mean_weight
            own = getattr(stepped, name)
            changes[name] = own + _UNSEEN_MOVES / (1 + seen) * (getattr(fallback, name) - own)
        return replace(stepped, **changes)

    def health(self, statistics: PyTree, rows: Rows) -> Health:
        mixture = unchecked_mixture(statistics.counts, self.model.emissions)
        own = MixtureStatistics(statistics.counts, (statistics.emitted,))
        return mixture.engine.health(own, as_plain_rows(rows))
