"""The finite mixture."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import as_parameter
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.rows import Rows
from blockem_jax.data.tiles import map_rows
from blockem_jax.families.base import Family, Faults
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.models import mixture_pass
from blockem_jax.models.base import Expectation, Health, LatentModel, Scalar
from blockem_jax.models.mixture_health import diagnose
from blockem_jax.models.mixture_pass import MixtureStatistics, all_scores, normalise, split
from blockem_jax.models.mixture_update import Update
from blockem_jax.models.preparing import refuse_model, score_rows
from blockem_jax.numerics.control import choose, pad_axes, replace
from blockem_jax.numerics.elementary import epsilon, grown, safe_log, weighted

# Allows weights typed to four digits, such as three of 0.3333.
_WEIGHT_SUM_TOLERANCE = 1e-3
# Keeps the past steps of a vanishing component from dwarfing all others in `whiten`.
_NEGLIGIBLE_WEIGHT = 1e-6
# A window needs this many times the rows that determine a component, or its noise can lose it.
_WINDOW_MARGIN = 8


class Mixture(LatentModel):
    """A weighted mixture of components: one stacked family, or a tuple of them.

    model = Mixture([0.3, 0.7], DiagonalGaussian([[0.0], [4.0]], [[1.0], [2.0]]))
    labels = model.predict(model.sample(jax.random.key(0), 100))
    """

    weights: PerComponent
    components: Any
    keeps_integers: ClassVar[bool] = False

    def __init__(self, weights: Any, components: Family | Sequence[Family]) -> None:
        self.weights = as_parameter(weights, "weights")
        self.components = tuple(components) if isinstance(components, list | tuple) else components
        if not self.groups or not all(isinstance(group, Family) for group in self.groups):
            raise TypeError(
                "components must be a family such as Gaussian(mean, covariance), or a tuple of "
                f"families, not {components!r}."
            )

    @property
    def groups(self) -> tuple[Family, ...]:
        """The stacks of components, as a tuple even if there is one."""
        return self.components if isinstance(self.components, tuple) else (self.components,)

    @property
    def n_components(self) -> int:
        return self.weights.shape[-1]

    def rebuilt(self, weights: PerComponent, groups: Sequence[Family]) -> Self:
        components = tuple(groups) if isinstance(self.components, tuple) else groups[0]
        return replace(self, weights=weights, components=components)

    # Scoring

    def posterior(self, x: Any) -> Float[Array, "rows components"]:
        """The probability of each component, given each row."""
        return score_rows(Mixture._row_posteriors, self, x)

    def predict(self, x: Any) -> Int[Array, " rows"]:
        """The most probable component of each row."""
        return score_rows(Mixture._row_labels, self, x)

    def sample(self, key: PRNGKeyArray, n: int) -> PyTree:
        """`n` independent rows."""
        self.check_shapes(None)
        refuse_model(self)
        return _sample(self, as_key(key), as_count(n, "n", least=0))

    def row_log_probs(self, rows: Rows) -> Float[Array, " rows"]:
        return self._map_scores(rows, lambda scores: normalise(scores)[1], lambda values: values)

    def _row_posteriors(self, rows: Rows) -> Float[Array, "rows components"]:
        return self._map_scores(rows, lambda scores: normalise(scores)[0].T, self._informative)

    def _row_labels(self, rows: Rows) -> Int[Array, " rows"]:
        return self._map_scores(rows, first_largest, self._informative)

    def _informative(self, values: PyTree) -> PyTree:
        return self.groups[0].informative(values) if len(self.groups) == 1 else values

    def _map_scores(
        self, rows: Rows, reduce: Callable[[Scores], Array], adjust: Callable[[PyTree], PyTree]
    ) -> Array:
        def run(kernels: list[Kernel]) -> Array:
            width = mixture_pass.pass_width(kernels, [group.n_components for group in self.groups])
            return map_rows(lambda values: reduce(all_scores(kernels, adjust(values))), rows, width)

        return mixture_pass.with_kernels(self.weights, self.groups, rows, run)

    # What solvers use

    def e_step(
        self, values: PyTree, weights: Float[Array, " tile"]
    ) -> tuple[MixtureStatistics, Float[Array, " tile"]]:
        kernels = mixture_pass.careful_kernels(self.weights, self.groups)
        features = mixture_pass.all_features(kernels, values)
        shares, normaliser = normalise(mixture_pass.scores_from(kernels, features), weights)
        sums = mixture_pass.tile_sums(kernels, self.groups, features, shares)
        return mixture_pass.collect(kernels, sums), normaliser

    def expect(self, rows: Rows) -> Expectation:
        return mixture_pass.sweep(self.weights, self.groups, rows)[0]

    def m_step(self, statistics: MixtureStatistics, rows: Rows) -> "Mixture":
        return Update(self, statistics, rows).maximise()

    def q(self, candidate: Self, statistics: MixtureStatistics, rows: Rows) -> Scalar:
        update = Update(self, statistics, rows)
        pairs = enumerate(zip(self.groups, candidate.groups, strict=True))
        parts = jnp.concatenate([old.q(new, update.evidence(n)) for n, (old, new) in pairs])
        counts = statistics.counts
        return jnp.sum(
            jnp.where(counts > 0, parts, 0) + weighted(counts, safe_log(candidate.weights))
        )

    def q_gain(
        self, candidate: Self, statistics: MixtureStatistics, rows: Rows
    ) -> tuple[Scalar, Scalar]:
        return Update(self, statistics, rows).gains(candidate)[1:]

    def window_step(
        self, statistics: MixtureStatistics, rows: Rows, share: Scalar, fallback: Self
    ) -> Self:
        stepped = self.m_step(statistics, rows)
        rows_seen = split(statistics.counts * share / rows.summary.mean_weight, self.groups)
        scarce = [
            seen < _WINDOW_MARGIN * group.least_rows
            for seen, group in zip(rows_seen, self.groups, strict=True)
        ]
        weights = jnp.where(jnp.concatenate(scarce), fallback.weights, stepped.weights)
        groups = [
            choose(*entry) for entry in zip(scarce, fallback.groups, stepped.groups, strict=True)
        ]
        return self.rebuilt(weights / jnp.sum(weights), groups)

    def whiten(self, change: Self) -> PyTree:
        roots = jnp.sqrt(self.weights)
        parts = zip(self.groups, change.groups, split(roots, self.groups), strict=True)
        return change.weights / jnp.sqrt(jnp.maximum(self.weights, _NEGLIGIBLE_WEIGHT)), [
            jax.tree.map(
                lambda leaf, own=own: pad_axes(own, leaf) * leaf.astype(own.dtype),
                group.whiten(step),
            )
            for group, step, own in parts
        ]

    def moved(self, change: Self, rows: Rows) -> Self:
        # Components of under half a row are left alone, as the M-step leaves them.
        alive = self.weights * rows.summary.total_weight >= rows.summary.lightest / 2
        weights = jnp.where(alive, grown(self.weights, change.weights), self.weights)
        parts = zip(
            self.groups, change.groups, rows.summary.survey, split(alive, self.groups), strict=True
        )
        groups = [
            choose(own, group.moved(step, survey), group) for group, step, survey, own in parts
        ]
        return self.rebuilt(weights / jnp.sum(weights), groups)

    @property
    def extrapolates(self) -> bool:
        return all(group.extrapolates for group in self.groups)

    @property
    def has_statistics(self) -> bool:
        return all(group.has_statistics for group in self.groups)

    def survey(self, rows: Rows | None) -> tuple[PyTree, ...]:
        return tuple(group.survey(rows) for group in self.groups)

    def project(self, rows: Rows) -> Self:
        total = jnp.sum(self.weights)
        weights = self.weights / jnp.where(jnp.abs(total - 1) > 4 * epsilon(total), total, 1)
        pairs = zip(self.groups, rows.summary.survey, strict=True)
        return self.rebuilt(weights, [group.project(survey) for group, survey in pairs])

    def health(self, statistics: MixtureStatistics, rows: Rows) -> Health:
        return diagnose(Update(self, statistics, rows))

    # Checks

    def read(self, data: Any, name: str) -> PyTree:
        return self.groups[0].read(data, name)

    def check_shapes(self, values: PyTree) -> None:
        for group in self.groups:
            group.check_shapes(values)
        size = sum(group.n_components for group in self.groups)
        if self.weights.shape != (size,) or size == 0:
            raise ValueError(
                f"weights has shape {self.weights.shape}, and there are {size} components. "
                "A mixture needs at least one component, and one weight for each."
            )

    def faults(self) -> Faults:
        faults = {
            "The mixture weight of component {index} is negative. Weights must be 0 or more.": (
                self.weights < 0
            ),
            "The mixture weights do not add up to 1. Divide them by their sum.": (
                jnp.abs(jnp.sum(self.weights) - 1) > _WEIGHT_SUM_TOLERANCE
            ),
        }
        for number, group in enumerate(self.groups):
            prefix = f"In components[{number}]: " if len(self.groups) > 1 else ""
            faults |= {prefix + message: where for message, where in group.faults().items()}
        return faults

    def supports(self, values: PyTree) -> PyTree:
        verdicts = [group.supports(values) for group in self.groups]
        return jax.tree.map(lambda *cells: jnp.any(jnp.stack(cells), axis=0), *verdicts)

    def clusters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [found for group in self.groups if (found := group.clusters()) is not None]

    @property
    def least_data(self) -> int:
        return self.n_components


def first_largest(scores: Scores) -> Int[Array, " tile"]:
    """`argmax` over components, as two plain reductions, which vectorise far better."""
    index = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    is_peak = ~(scores < jnp.max(scores, axis=0)[None])
    return jnp.min(jnp.where(is_peak, index, len(scores)), axis=0)


@partial(jax.jit, static_argnames="n")
def _sample(model: Mixture, key: PRNGKeyArray, n: int) -> PyTree:
    label_key, *group_keys = jax.random.split(key, 1 + len(model.groups))
    labels = jax.random.choice(label_key, model.n_components, (n,), p=model.weights)
    drawn, first = None, 0
    for group, group_key in zip(model.groups, group_keys, strict=True):
        own = group.sample(group_key, jnp.clip(labels - first, 0, group.n_components - 1))
        drawn = own if drawn is None else choose(labels >= first, own, drawn)
        first += group.n_components
    return drawn
