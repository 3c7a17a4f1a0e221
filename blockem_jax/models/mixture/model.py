"""The finite mixture."""

from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import Numbers, as_parameter, owned, to_device
from blockem_jax.data.covariates import COVARIATES, are_in, joined
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.preparation.checking import refuse_model
from blockem_jax.data.preparation.schema import Faults, Schema
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import DataLike
from blockem_jax.data.tables import collected
from blockem_jax.data.writing import as_dataframe
from blockem_jax.families import constraints, naming, stacks
from blockem_jax.families.base import Family
from blockem_jax.families.discrete.multinomial import Multinomial
from blockem_jax.families.kernel import Scores
from blockem_jax.families.membership import Membership
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.families.stacks import first_largest, normalise, split
from blockem_jax.families.submixture import Submixture
from blockem_jax.models.base import Engine, Scalar, row_log_probs
from blockem_jax.models.mixture import passes, sampling, showing
from blockem_jax.models.mixture.engine import MixtureEngine
from blockem_jax.models.mixture.freezing import count_free, freeze
from blockem_jax.models.mixture.new_rows import for_any_rows
from blockem_jax.models.mixture.parameters import (
    MixtureParameters,
    has_prior,
    rebuilt,
    without_membership,
)
from blockem_jax.models.mixture.passes import MixtureStatistics
from blockem_jax.models.mixture.schema import MixtureSchema
from blockem_jax.models.mixture.update import Update
from blockem_jax.models.mixture.weights import normalised, pseudo_counts
from blockem_jax.models.scoring import score_rows
from blockem_jax.models.summary import Summary
from blockem_jax.numerics.control import is_traced, replace, take
from blockem_jax.numerics.elementary import grown, safe_log, weighted

# Allows weights typed to four digits, such as three of 0.3333.
_WEIGHT_SUM_TOLERANCE = 1e-3
# Keeps the past steps of a vanishing component from dwarfing all others in `whiten`.
_NEGLIGIBLE_WEIGHT = 1e-6


@saveable
class Mixture(MixtureParameters):
    """A weighted mixture of components: one stacked family, or a tuple of families and mixtures.

        model = Mixture([0.3, 0.7], DiagonalGaussian([[0.0], [4.0]], [[1.0], [2.0]]))
        labels = model.predict(model.sample(jax.random.key(0), 100))

    - `weights`: K numbers that add up to 1.
    - `components`: a family that holds K components, or several that hold K between them.
    - `prior`: a `Dirichlet` on the weights.
    - `membership`: a `Membership`, which makes each row's weights depend on its covariates.
      `weights` then holds the components' shares of all the rows.
    """

    def __init__(
        self,
        weights: Numbers,
        components: Any,
        *,
        prior: Dirichlet | None = None,
        membership: Membership | None = None,
    ) -> None:
        self.weights, self.frozen = as_parameter(weights, "weights"), None
        self.membership, self.frame = None, None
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
        if membership is not None:
            _refuse_membership(self, membership)
            self.membership = membership

    def __repr__(self) -> str:
        return repr(showing.brief(self)) if showing.can_show(self) else eqx.tree_pformat(self)

    def _repr_html_(self) -> str | None:
        return showing.brief(self)._repr_html_() if showing.can_show(self) else None

    _can_show, _summary = showing.can_show, showing.summary

    def summary(self, x: DataLike | None = None, *, covariates: Any = None) -> Summary:
        """Every parameter by name, as a `Summary`.

        Given the data `x` and any `covariates`, it has the class sizes and fit criteria too.
        """
        if x is None:
            return showing.summary(self, None, None)
        scores = np.asarray(self.log_prob(x, covariates=covariates), float)
        return showing.summary(self, float(scores.size), float(scores.sum()))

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

    def log_prob(self, x: DataLike, *, covariates: Any = None) -> Float[Array, " rows"]:
        """The log-likelihood of each row of `x`, given any `covariates`.

        Here and in `posterior` and `predict`, `x` may be a single row. Outside a JAX transform,
        missing cells are marginalised if the family can do that.
        """
        return _scored(row_log_probs, self, x, covariates)

    def posterior(self, x: DataLike, *, covariates: Any = None) -> Float[Array, "rows components"]:
        """Each component's probability, given each row of `x` and any `covariates`.

        It is NaN for a row that none can give.
        """
        return _scored(_row_posteriors, self, x, covariates)

    def predict(self, x: DataLike, *, covariates: Any = None) -> Int[Array, " rows"]:
        """The likeliest component of each row of `x`, given any `covariates`; -1 if impossible."""
        return _scored(_row_labels, self, x, covariates)

    def weights_given(self, covariates: DataLike) -> Float[Array, "rows components"]:
        """The mixing weights of rows that have these `covariates`."""
        return sampling.membership_weights(self, _read_covariates(self, covariates))

    def sample(self, key: PRNGKeyArray, n: int | None = None, *, covariates: Any = None) -> Any:
        """`n` independent rows drawn with `key`, or one for each row of `covariates`.

        They are the kind of dataframe that the model was started from, if any, and else arrays.
        """
        self.schema.check_shapes(None)
        refuse_model(self)
        if self.membership is not None or covariates is not None:
            covariates = _read_covariates(self, covariates)
            if n not in (None, len(covariates)):
                raise ValueError(f"n is {n}, but covariates has {len(covariates)} rows.")
            n = len(covariates)
        drawn = sampling.draw(self, as_key(key), as_count(n, "n", least=0), covariates)
        return as_users_table(self, drawn)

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


def unchecked_mixture(weights: Array, components: Family) -> Mixture:
    """At no cost, for other models to borrow its passes. The weights need not add up to 1."""
    own = Mixture.__new__(Mixture)
    vars(own).update(dict.fromkeys(("prior", "frozen", "membership", "frame")))
    return replace(own, weights=weights, components=components)


def _scored(score: Any, model: Mixture, x: object, covariates: Any) -> Any:
    return for_any_rows(partial(score_rows, score, model), model, joined(x, covariates))


def as_users_table(model: Mixture, values: PyTree) -> Any:
    """Rows as the kind of dataframe that `model` was started from, if they can be."""
    if model.frame is None or is_traced(values):
        return values
    try:
        columns = list(naming.columns_of(stacks.reader(without_membership(model).groups), values))
    except LookupError:
        return values
    return as_dataframe(columns, model.frame)


def _refuse_membership(model: Mixture, membership: object) -> None:
    if not isinstance(membership, Membership):
        raise TypeError(f"membership must be a Membership, not {membership!r}.")
    if isinstance(model.components, tuple) or model.prior is not None or model.frozen is not None:
        raise ValueError(
            "Covariates need components of one family, and weights that are not frozen and have "
            "no prior."
        )


def with_membership(model: Any, data: Any) -> Any:
    """`model`, ready for any covariates in `data`. A new `Membership` keeps its weights."""
    if not isinstance(model, Mixture) or model.membership is not None or not are_in(data):
        return model
    membership = Membership.template(data[COVARIATES], model.n_components)
    _refuse_membership(model, membership)
    weights = model.weights if is_traced(model) else np.asarray(model.weights)
    xp = weights.__array_namespace__()
    return replace(
        model, membership=replace(membership, intercept=xp.log(xp.where(weights > 0, weights, 1)))
    )


def _read_covariates(model: Mixture, covariates: object) -> Float[Array, "rows terms"]:
    if model.membership is None or covariates is None:
        raise TypeError("Give covariates if the model was fitted with them, and only then.")
    table = to_device(
        model.membership.read(collected(covariates), "covariates"), model.weights.dtype
    )
    model.membership.check_shapes(table)
    if not is_traced(table) and len(bad := np.argwhere(~np.isfinite(table))):
        row, label = bad[0, 0], model.membership.label(bad[0, 1])
        raise ValueError(f"covariates is not finite at row {row}, column {label!r}.")
    return table


def _as_family(component: object) -> Any:
    """One mixture, or a batch of them, as a stack of components."""
    if not isinstance(component, Mixture):
        return component
    if component.membership is not None:
        raise ValueError("A mixture that serves as a component cannot have covariates.")
    if component.frozen is not None and not np.all(np.asarray(component.frozen) > 0):
        raise ValueError("A mixture that serves as a component freezes all its weights, or none.")
    inner = take(component, None) if component.weights.ndim == 1 else component
    weights = Multinomial(inner.weights, prior=inner.prior)
    if inner.frozen is not None:
        weights = replace(weights, frozen={"probabilities": inner.frozen[:, 0]})
    return Submixture(weights, inner.groups)
