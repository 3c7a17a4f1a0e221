"""The finite mixture."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers, as_parameter, owned
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.preparation.checking import refuse_model
from blockem_jax.data.preparation.schema import Faults, Schema
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import DataLike
from blockem_jax.families import constraints, stacks
from blockem_jax.families.base import Family
from blockem_jax.families.discrete.multinomial import Multinomial
from blockem_jax.families.kernel import Scores
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.families.stacks import first_largest, normalise, split
from blockem_jax.families.submixture import Submixture
from blockem_jax.models.base import Engine, Scalar
from blockem_jax.models.mixture import passes
from blockem_jax.models.mixture.engine import MixtureEngine
from blockem_jax.models.mixture.freezing import count_free, freeze
from blockem_jax.models.mixture.parameters import MixtureParameters, has_prior, rebuilt
from blockem_jax.models.mixture.passes import MixtureStatistics
from blockem_jax.models.mixture.schema import MixtureSchema
from blockem_jax.models.mixture.update import Update
from blockem_jax.models.mixture.weights import normalised, pseudo_counts
from blockem_jax.models.scoring import score_rows
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import grown, safe_log, weighted
from blockem_jax.programs.calls import program_with_static

# Allows weights typed to four digits, such as three of 0.3333.
_WEIGHT_SUM_TOLERANCE = 1e-3
# Keeps the past steps of a vanishing component from dwarfing all others in `whiten`.
_NEGLIGIBLE_WEIGHT = 1e-6
# The same on every platform, so that a key gives the same rows on all.
_DRAWS_AT_ONCE = 2**16


@saveable
class Mixture(MixtureParameters):
    """A weighted mixture of components: one stacked family, or a tuple of families and mixtures.

        model = Mixture([0.3, 0.7], DiagonalGaussian([[0.0], [4.0]], [[1.0], [2.0]]))
        labels = model.predict(model.sample(jax.random.key(0), 100))

    - `weights`: K numbers that add up to 1.
    - `components`: a family that holds K components, or several that hold K between them.
    - `prior`: a `Dirichlet` on the weights.
    """

    def __init__(
        self, weights: Numbers, components: Any, *, prior: Dirichlet | None = None
    ) -> None:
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

    def freeze(self, *names: str, components: Numbers | None = None) -> Self:
        """A copy in which a fit leaves the parameters `names` as they are, bit for bit.

            model.freeze("mean")               # of every component
            model.freeze("weights")
            model.freeze(components=[0, 2])    # all their parameters, but not their weights

        `components` holds numbers, or K booleans, and is all of them by default.
        In a `Product`, "rate" is that of every part, and "visits.rate" or "visits" that of one.
        """
        return freeze(self, names, components)

    @property
    def n_parameters(self) -> Int[Array, ""]:
        """How many numbers a fit estimates. Frozen ones and components of weight 0 do not count."""
        return count_free(self)

    # Scoring

    def posterior(self, x: DataLike) -> Float[Array, "rows components"]:
        """The probability of each component, given each row of `x`; NaN if none can give it."""
        return score_rows(_row_posteriors, self, x)

    def predict(self, x: DataLike) -> Int[Array, " rows"]:
        """The most probable component of each row of `x`; -1 for one that none can give."""
        return score_rows(_row_labels, self, x)

    def sample(self, key: PRNGKeyArray, n: int) -> PyTree:
        """`n` independent rows, drawn with `key`."""
        self.schema.check_shapes(None)
        refuse_model(self)
        return _sample(self, as_key(key), as_count(n, "n", least=0))

    # What solvers use

    def e_step(
        self, values: PyTree, weights: Float[Array, " tile"]
    ) -> tuple[MixtureStatistics, Float[Array, " tile"]]:
        kernels = passes.careful_kernels(self)
        features = stacks.all_features(kernels, values)
        shares, normaliser = normalise(passes.scores_from(kernels, features), weights)
        sums = passes.tile_sums(kernels, self.groups, features, shares)
        return passes.collect(kernels, sums), normaliser

    def m_step(self, statistics: MixtureStatistics, rows: Rows) -> Self:
        return Update(self, statistics, rows).maximise()

    def log_prior(self) -> Scalar:
        if not has_prior(self):
            return jnp.zeros((), self.weights.dtype)
        total = jnp.sum(weighted(pseudo_counts(self), safe_log(self.weights)))
        for group, own in zip(self.groups, split(self.weights, self.groups), strict=True):
            if group.traits.has_prior:
                total += jnp.sum(jnp.where(own > 0, group.log_prior(), 0))
        return total

    def q(self, candidate: Self, statistics: MixtureStatistics, rows: Rows) -> Scalar:
        update = Update(self, statistics, rows)
        pairs = enumerate(zip(self.groups, candidate.groups, strict=True))
        parts = jnp.concatenate([old.q(new, update.evidence(n)) for n, (old, new) in pairs])
        counts = statistics.counts + pseudo_counts(self)
        return jnp.sum(
            jnp.where(counts > 0, parts, 0) + weighted(counts, safe_log(candidate.weights))
        )

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        parts = zip(
            self.groups, change.groups, rows.survey, split(self.weights, self.groups), strict=True
        )
        return change.weights / jnp.sqrt(jnp.maximum(self.weights, _NEGLIGIBLE_WEIGHT)), [
            stacks.scaled_by_root(group.whiten(step, survey), own)
            for group, step, survey, own in parts
        ]

    def moved(self, change: Self, rows: Rows) -> Self:
        # Components of under half a row are left alone, as the M-step leaves them.
        alive = self.weights * rows.total_weight >= rows.lightest / 2
        weights = jnp.where(alive, grown(self.weights, change.weights), self.weights)
        parts = zip(self.groups, change.groups, rows.survey, split(alive, self.groups), strict=True)
        groups = [
            constraints.constrained(group, group.moved(step, survey), own)
            for group, step, survey, own in parts
        ]
        return rebuilt(self, normalised(self, weights), groups)

    @property
    def extrapolates(self) -> bool:
        return all(group.extrapolates for group in self.groups)

    @property
    def schema(self) -> Schema:
        return MixtureSchema(self)

    @property
    def engine(self) -> Engine[Self]:
        return MixtureEngine(self)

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
            faults |= {
                prefix + message: where for message, where in constraints.faults(group).items()
            }
        return faults


def _row_posteriors(model: Mixture, rows: Rows) -> Float[Array, "rows components"]:
    def posteriors(scores: Scores) -> Array:
        shares, normaliser = normalise(scores)
        return jnp.where(jnp.isneginf(normaliser)[None], jnp.nan, shares).T

    return passes.map_scores(model, rows, posteriors, relative=True)


def _row_labels(model: Mixture, rows: Rows) -> Int[Array, " rows"]:
    def labels(scores: Scores) -> Array:
        return jnp.where(stacks.is_possible(jnp.max(scores, axis=0)), first_largest(scores), -1)

    return passes.map_scores(model, rows, labels, relative=True)


@program_with_static("n", repeats="n")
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


def _as_family(component: object) -> Any:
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
