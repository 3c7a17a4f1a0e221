"""The finite mixture."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import as_parameter, owned
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.rows import Data, Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families import stacks
from blockem_jax.families.base import Family, Faults
from blockem_jax.families.discrete.multinomial import Multinomial
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.families.stacks import first_largest, normalise, split
from blockem_jax.families.submixture import Submixture
from blockem_jax.models import mixture_pass, mixture_weights
from blockem_jax.models.base import Expectation, Health, LatentModel, Scalar
from blockem_jax.models.checking import refuse_model
from blockem_jax.models.mixture_freezing import count_free, freeze
from blockem_jax.models.mixture_health import diagnose
from blockem_jax.models.mixture_pass import MixtureStatistics, all_scores
from blockem_jax.models.mixture_update import Update
from blockem_jax.models.scoring import score_rows
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import pad_axes, replace, take
from blockem_jax.numerics.elementary import epsilon, grown, safe_log, weighted

# Allows weights typed to four digits, such as three of 0.3333.
_WEIGHT_SUM_TOLERANCE = 1e-3
# Keeps the past steps of a vanishing component from dwarfing all others in `whiten`.
_NEGLIGIBLE_WEIGHT = 1e-6
# A window needs this many times the rows that determine a component, or its noise can lose it.
_WINDOW_MARGIN = 16
# An outcome that a window misses must stay possible in the next block.
_HEDGE_ROWS = 0.5
# The same on every platform, so that a key gives the same rows on all.
_DRAWS_AT_ONCE = 2**16


class Mixture(LatentModel):
    """A weighted mixture of components: one stacked family, or a tuple of families and mixtures.

        model = Mixture([0.3, 0.7], DiagonalGaussian([[0.0], [4.0]], [[1.0], [2.0]]))
        labels = model.predict(model.sample(jax.random.key(0), 100))

    `prior` is a `Dirichlet` on the weights.
    """

    weights: PerComponent
    components: Any
    prior: Dirichlet | None = eqx.field(repr=False)
    frozen: PerComponent | None = eqx.field(repr=False)  # 1 where a weight is
    keeps_integers: ClassVar[bool] = False

    def __init__(self, weights: Any, components: Any, *, prior: Dirichlet | None = None) -> None:
        self.weights, self.frozen = as_parameter(weights, "weights"), None
        is_several = isinstance(components, list | tuple)
        self.components = (
            tuple(map(_as_family, components)) if is_several else _as_family(components)
        )
        if not self.groups or not all(isinstance(group, Family) for group in self.groups):
            raise TypeError(
                "components must be a family such as Gaussian(mean, covariance), or a tuple of "
                f"families, not {components!r}."
            )
        self.components = jax.tree.map(owned, self.components)  # a user's family may hold NumPy's
        if prior is not None:
            prior = require_prior(prior, Dirichlet, "the weights")
            prior = prior.spread_evenly(self.weights.dtype, self.weights.shape)
        self.prior = prior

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

    def freeze(self, *names: str, components: Any = None) -> Self:
        """A copy in which a fit leaves the named parameters as they are, bit for bit.

            model.freeze("mean")               # of every component
            model.freeze("weights")
            model.freeze(components=[0, 2])    # all their parameters, but not their weights

        In a `Product`, "rate" is that of every part, and "visits.rate" or "visits" that of one.
        """
        return freeze(self, names, components)

    @property
    def n_parameters(self) -> Int[Array, ""]:
        """How many numbers a fit estimates. Frozen ones and components of weight 0 do not count."""
        return count_free(self)

    # Scoring

    def posterior(self, x: Any) -> Float[Array, "rows components"]:
        """The probability of each component, given each row; NaN for one that none can give."""
        return score_rows(Mixture._row_posteriors, self, x)

    def predict(self, x: Any) -> Int[Array, " rows"]:
        """The most probable component of each row; -1 for one that none can give."""
        return score_rows(Mixture._row_labels, self, x)

    def sample(self, key: PRNGKeyArray, n: int) -> PyTree:
        """`n` independent rows."""
        self.check_shapes(None)
        refuse_model(self)
        return _sample(self, as_key(key), as_count(n, "n", least=0))

    def row_log_probs(self, rows: Rows) -> Float[Array, " rows"]:
        return self._map_scores(rows, lambda scores: normalise(scores)[1], lambda values: values)

    def _row_posteriors(self, rows: Rows) -> Float[Array, "rows components"]:
        def posteriors(scores: Scores) -> Array:
            shares, normaliser = normalise(scores)
            return jnp.where(jnp.isneginf(normaliser)[None], jnp.nan, shares).T

        return self._map_scores(rows, posteriors, self._informative)

    def _row_labels(self, rows: Rows) -> Int[Array, " rows"]:
        def labels(scores: Scores) -> Array:
            return jnp.where(stacks.is_possible(jnp.max(scores, axis=0)), first_largest(scores), -1)

        return self._map_scores(rows, labels, self._informative)

    def _informative(self, values: PyTree) -> PyTree:
        return self.groups[0].informative(values) if len(self.groups) == 1 else values

    def _map_scores(
        self, rows: Rows, reduce: Callable[[Scores], Array], adjust: Callable[[PyTree], PyTree]
    ) -> Array:
        def run(kernels: list[Kernel]) -> Array:
            width = mixture_pass.pass_width(kernels, [group.n_components for group in self.groups])

            def body(tile: Tile) -> TileOutput:
                return TileOutput(
                    per_row=reduce(all_scores(kernels, adjust(tile.values), tile.labels))
                )

            return scan_tiles(body, rows, width).per_row

        return mixture_pass.with_kernels(self.weights, self.groups, rows, run)

    # What solvers use

    def e_step(
        self, values: PyTree, weights: Float[Array, " tile"]
    ) -> tuple[MixtureStatistics, Float[Array, " tile"]]:
        kernels = mixture_pass.careful_kernels(self.weights, self.groups)
        features = stacks.all_features(kernels, values)
        shares, normaliser = normalise(mixture_pass.scores_from(kernels, features), weights)
        sums = mixture_pass.tile_sums(kernels, self.groups, features, shares)
        return mixture_pass.collect(kernels, sums), normaliser

    def expect(self, rows: Rows) -> Expectation:
        return mixture_pass.sweep(self.weights, self.groups, rows)[0]

    def m_step(self, statistics: MixtureStatistics, rows: Rows) -> "Mixture":
        return Update(self, statistics, rows).maximise()

    def smooth_step(self, statistics: MixtureStatistics, rows: Rows) -> "Mixture":
        return Update(self, statistics, rows, smooth=True).maximise()

    @property
    def has_prior(self) -> bool:
        return self.prior is not None or any(group.has_prior for group in self.groups)

    def log_prior(self) -> Scalar:
        total = jnp.sum(weighted(mixture_weights.pseudo_counts(self), safe_log(self.weights)))
        for group, own in zip(self.groups, split(self.weights, self.groups), strict=True):
            if group.has_prior:
                total += jnp.sum(jnp.where(own > 0, group.log_prior(), 0))
        return total

    def q(self, candidate: Self, statistics: MixtureStatistics, rows: Rows) -> Scalar:
        update = Update(self, statistics, rows)
        pairs = enumerate(zip(self.groups, candidate.groups, strict=True))
        parts = jnp.concatenate([old.q(new, update.evidence(n)) for n, (old, new) in pairs])
        counts = statistics.counts + mixture_weights.pseudo_counts(self)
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
        rows_seen = split(statistics.counts * share / rows.mean_weight, self.groups)
        groups, scarce = [], []
        for group, backup, seen in zip(stepped.groups, fallback.groups, rows_seen, strict=True):
            scarce.append(seen < _WINDOW_MARGIN * group.least_rows)
            group = group.overlaid(group.hedged(backup, _HEDGE_ROWS / (1 + seen)))
            groups.append(backup.overlaid(group, ~scarce[-1]))
        return self._reweighted(
            jnp.where(jnp.concatenate(scarce), fallback.weights, stepped.weights), groups
        )

    def _reweighted(self, weights: PerComponent, groups: Sequence[Family]) -> Self:
        if self.frozen is None:
            return self.rebuilt(weights / jnp.sum(weights), groups)
        return self.rebuilt(
            mixture_weights.shared_out(self.weights, weights, self.frozen == 0), groups
        )

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        roots = split(jnp.sqrt(self.weights), self.groups)
        parts = zip(self.groups, change.groups, rows.survey, roots, strict=True)
        return change.weights / jnp.sqrt(jnp.maximum(self.weights, _NEGLIGIBLE_WEIGHT)), [
            jax.tree.map(
                lambda leaf, own=own: pad_axes(own, leaf) * leaf.astype(own.dtype),
                group.whiten(step, survey),
            )
            for group, step, survey, own in parts
        ]

    def moved(self, change: Self, rows: Rows) -> Self:
        # Components of under half a row are left alone, as the M-step leaves them.
        alive = self.weights * rows.total_weight >= rows.lightest / 2
        weights = jnp.where(alive, grown(self.weights, change.weights), self.weights)
        parts = zip(self.groups, change.groups, rows.survey, split(alive, self.groups), strict=True)
        groups = [
            group.overlaid(group.moved(step, survey), own) for group, step, survey, own in parts
        ]
        return self._reweighted(weights, groups)

    @property
    def extrapolates(self) -> bool:
        return all(group.extrapolates for group in self.groups)

    @property
    def ascends(self) -> bool:
        return all(group.ascends for group in self.groups)

    @property
    def has_statistics(self) -> bool:
        return all(group.has_statistics for group in self.groups)

    def survey(self, rows: Data | None) -> tuple[PyTree, ...]:
        return tuple(group.survey(rows) for group in self.groups)

    def project(self, rows: Rows) -> Self:
        pairs = zip(self.groups, rows.survey, strict=True)
        groups = [group.overlaid(group.project(survey)) for group, survey in pairs]
        is_off = jnp.abs(jnp.sum(self.weights) - 1) > 4 * epsilon(self.weights)
        normalised = self._reweighted(self.weights, groups).weights
        return self.rebuilt(jnp.where(is_off, normalised, self.weights), groups)

    def health(self, statistics: MixtureStatistics, rows: Rows) -> Health:
        return diagnose(Update(self, statistics, rows))

    # Checks

    def read(self, data: Any, name: str) -> PyTree:
        return stacks.reader(self.groups).read(data, name)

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
        faults |= {} if self.prior is None else self.prior.faults()
        for number, group in enumerate(self.groups):
            prefix = f"In components[{number}]: " if len(self.groups) > 1 else ""
            faults |= {prefix + message: where for message, where in group.faults().items()}
        return faults

    def supports(self, values: PyTree) -> PyTree:
        return stacks.accepts(self.groups, values)

    def explain(self, path: tuple[Any, ...], column: int) -> tuple[Any, str]:
        return self.groups[0].explain(path, column)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        for group in self.groups:
            group.refuse_rounding(given, dtype)

    @property
    def n_labels(self) -> int:
        return self.n_components

    @property
    def least_data(self) -> int:
        return self.n_components


@partial(jax.jit, static_argnames="n")
def _sample(model: Mixture, key: PRNGKeyArray, n: int) -> PyTree:
    n_batches = max(1, -(-n // _DRAWS_AT_ONCE))

    def batch(key: PRNGKeyArray) -> PyTree:
        label_key, key = jax.random.split(key)
        shape = (-(-n // n_batches),)
        labels = jax.random.choice(label_key, model.n_components, shape, p=model.weights)
        return stacks.sample(model.groups, key, labels.astype(jnp.int32))

    if n_batches == 1:
        return batch(key)
    together = hardware.tiles_at_once(_DRAWS_AT_ONCE)
    drawn = jax.lax.map(batch, jax.random.split(key, n_batches), batch_size=together)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], drawn)


def _as_family(component: Any) -> Any:
    """One mixture, or a batch of them, as a stack of components."""
    if not isinstance(component, Mixture):
        return component
    if component.frozen is not None and not np.all(np.asarray(component.frozen) > 0):
        raise ValueError("A mixture that serves as a component freezes all its weights, or none.")
    inner = take(component, None) if component.weights.ndim == 1 else component
    weights = Multinomial(inner.weights, prior=inner.prior)
    if inner.frozen is not None:
        weights = replace(weights, frozen={"probabilities": inner.frozen[:, 0]})
    return Submixture(weights, inner.groups)
