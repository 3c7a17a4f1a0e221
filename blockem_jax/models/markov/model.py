"""The hidden Markov model."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data import sequences
from blockem_jax.data.arrays import Numbers, as_parameter
from blockem_jax.data.options import as_key
from blockem_jax.data.preparation.checking import refuse_model
from blockem_jax.data.preparation.schema import Faults, Schema
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.sequences import STEP, Sequences
from blockem_jax.data.sources.base import Batch, TileOutput
from blockem_jax.data.streams import DataLike
from blockem_jax.data.writing import FrameKind
from blockem_jax.families import constraints, naming, protocols, stacks
from blockem_jax.families.base import FamilyLike, no_weights
from blockem_jax.families.naming import Parameter
from blockem_jax.families.priors import Dirichlet, require_prior
from blockem_jax.models.base import Engine, Scalar
from blockem_jax.models.emissions import EmissionParameters, EmissionStatistics
from blockem_jax.models.markov import scoring
from blockem_jax.models.markov.engine import ChainEngine, ChainSchema, expected
from blockem_jax.models.markov.smoothing import Smoothed, Visits, Walk
from blockem_jax.models.mixture import showing
from blockem_jax.models.mixture.model import Mixture, as_users_table, unchecked_mixture
from blockem_jax.models.summary import Summary, by_component, criteria
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import moved_on_simplex, safe_log, weighted
from blockem_jax.numerics.products import product
from blockem_jax.numerics.special import best_rate
from blockem_jax.programs.calls import program

# Allows probabilities typed to four digits.
_SUM_TOLERANCE = 1e-3
# Keeps the past steps of a vanishing probability from dwarfing all others in `whiten`.
_NEGLIGIBLE = 1e-6
_OWN = ("initial", "transition")


class Chain(NamedTuple):
    """The kind of hidden Markov model that `init` should start."""

    family: FamilyLike
    initial: Any
    transition: Any
    prior: Dirichlet | None


@saveable
class HiddenMarkov(EmissionParameters):
    """A chain of hidden states, each of which emits from one component of any family.

        model = HiddenMarkov([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], Poisson([[1.0], [6.0]]))
        result = bem.fit(model, [first_sequence, second_sequence])

    - `initial`: the probability of each of K states at a sequence's first step.
    - `transition`: row i has the probability of each state after state i. A 0 stays 0.
    - `emissions`: a family that holds K components, or a batch of K mixtures.
    - `prior`: a `Dirichlet` on each row of transitions.

    Its data is a list of sequences, `Sequences`, or a single sequence.
    """

    initial: Float[Array, " states"]
    transition: Float[Array, "states states"]
    emissions: Any
    prior: Dirichlet | None = eqx.field(repr=False)
    frozen: tuple[str, ...] = eqx.field(static=True, repr=False)
    frame: FrameKind | None = eqx.field(static=True, repr=False)  # that it was started from

    def __init__(
        self,
        initial: Numbers,
        transition: Numbers,
        emissions: Any,
        *,
        prior: Dirichlet | None = None,
    ) -> None:
        self.initial = as_parameter(initial, "initial")
        self.transition = as_parameter(transition, "transition")
        if isinstance(emissions, list | tuple):
            raise TypeError("emissions must be one family that holds a component for each state.")
        self.emissions = Mixture(self.initial, emissions).components
        if prior is not None:
            prior = require_prior(prior, Dirichlet, "the transitions")
            prior = prior.spread_evenly(self.transition.dtype, self.transition.shape)
        self.prior, self.frozen, self.frame = prior, (), None

    @staticmethod
    def of(
        family: FamilyLike,
        *,
        initial: Numbers | None = None,
        transition: Numbers | None = None,
        prior: Dirichlet | None = None,
    ) -> Chain:
        """What `init`, `fit_restarts` and `sweep` take, for emissions of this `family`.

        Give an `initial` or a `transition` to start from, such as for their zeros. `prior` is that
        of the transitions.
        """
        return Chain(family, initial, transition, prior)

    @property
    def n_components(self) -> int:
        """K, the number of states."""
        return self.initial.shape[-1]

    @property
    def n_parameters(self) -> Int[Array, ""]:
        """How many numbers a fit estimates, without frozen ones or states that nothing leads to."""
        return _count_free(self)

    def freeze(self, *names: str, components: Numbers | None = None) -> Self:
        """A copy in which a fit leaves "initial", "transition" or other `names` as they are.

        `components` picks among the emissions, as in `Mixture.freeze`.
        """
        others, emissions = [name for name in names if name not in _OWN], self.emissions
        if others or components is not None or not names:
            emissions = _as_mixture(self).freeze(*others, components=components).components
        frozen = tuple(name for name in _OWN if name in (*names, *self.frozen))
        return replace(self, emissions=emissions, frozen=frozen)

    def log_prob(self, x: DataLike) -> Float[Array, " sequences"]:
        """The log-likelihood of each sequence of `x`."""
        return scoring.log_probs(self, x)

    def posterior(self, x: DataLike) -> Float[Array, "*steps states"]:
        """Each state's probability at each step of `x`; NaN in padding or an impossible sequence.

        Sequences follow one another on the first axis, unless they were given padded.
        """
        return scoring.posteriors(self, x)

    def predict(self, x: DataLike) -> Int[Array, "*steps"]:
        """The likeliest path of states through `x`, laid out as `posterior` is, with -1 for NaN."""
        return scoring.path(self, x)

    def sample(self, key: PRNGKeyArray, lengths: Any) -> tuple[Sequences, Int[Array, " steps"]]:
        """Sequences of one or more `lengths`, drawn with `key`, and the state at each step."""
        self.schema.check_shapes(None)
        refuse_model(self)
        lengths = np.atleast_1d(np.asarray(lengths))
        sequences.refuse_empty(lengths)
        is_first = np.zeros(int(lengths.sum()), bool)
        is_first[(np.cumsum(lengths) - lengths).astype(int)] = True
        x, states = _sample(self, as_key(key), is_first)
        return Sequences(as_users_table(_as_mixture(self), x), lengths), states

    def _tables(self, brief: bool) -> dict[str, Any]:
        chain = [
            Parameter("initial", np.asarray(self.initial), list),
            Parameter("after", np.asarray(self.transition).T, list),
        ]
        own = by_component(naming.parameters(self.emissions), brief=brief)
        return {
            "chance of each state": by_component(chain, brief=brief),
            showing.family_name(self.emissions): own,
        }

    def _can_show(self) -> bool:
        return showing.can_show(_as_mixture(self)) and eqx.is_array(self.transition)

    def __repr__(self) -> str:
        return repr(Summary(self._tables(True))) if self._can_show() else eqx.tree_pformat(self)

    def _repr_html_(self) -> str | None:
        return Summary(self._tables(True))._repr_html_() if self._can_show() else None

    def _summary(self, n_steps: float | None, log_likelihood: float | None) -> Summary:
        fit: dict[str, Any] = {"n_parameters": int(self.n_parameters)}
        if n_steps is not None and log_likelihood is not None:
            fit = {"steps": n_steps} | criteria(log_likelihood, fit["n_parameters"], n_steps)
        return Summary({"fit": {name: [own] for name, own in fit.items()}} | self._tables(False))

    def summary(self) -> Summary:
        """Every parameter by name, as a `Summary`. That of a `Result` has the fit criteria too."""
        return self._summary(None, None)

    # What solvers use

    def e_step(self, values: PyTree, weights: Array) -> tuple[EmissionStatistics, Array]:
        kernels = [protocols.kernel(self.emissions, no_weights(self.emissions))]
        walk = Walk.of(
            self, lambda run: run(kernels), Batch(values, weights), None, take(values, 0)
        )

        def of_slab(own: Smoothed) -> TileOutput:
            return TileOutput(expected(walk, own)[0], own.log_probs)

        return walk.fold(of_slab)

    def _pseudo_counts(self) -> Array | float:
        """What the prior adds. A transition that cannot happen gets nothing."""
        return (
            0.0
            if self.prior is None
            else jnp.where(self.transition > 0, self.prior.concentration - 1, 0)
        )

    def _counts(self, visits: Visits) -> dict[str, Array]:
        """What each field that is not frozen is fitted to."""
        own = dict(zip(_OWN, (visits.first, visits.moves + self._pseudo_counts()), strict=True))
        return {name: counts for name, counts in own.items() if name not in self.frozen}

    def update(self, statistics: Visits) -> Self:
        def fitted(name: str, counts: Array) -> Array:
            old = getattr(self, name)
            new = best_rate(counts, jnp.sum(counts, axis=-1, keepdims=True), old)
            # Only the user's zeros rule anything out, and never an underflow.
            return jnp.where((old > 0) & (new == 0), jnp.finfo(new.dtype).tiny, new)

        return replace(self, **{n: fitted(n, own) for n, own in self._counts(statistics).items()})

    def hidden_q(self, statistics: Visits) -> Scalar:
        counts = self._counts(statistics)
        parts = (jnp.sum(weighted(counts[name], safe_log(getattr(self, name)))) for name in counts)
        return sum(parts, jnp.zeros((), self.initial.dtype))

    def log_prior(self) -> Scalar | float:
        if self.prior is None:
            return super().log_prior()
        own = weighted(jnp.asarray(self._pseudo_counts()), safe_log(self.transition))
        return super().log_prior() + jnp.sum(own)

    def faults(self) -> Faults:
        def is_off(shares: Array) -> Array:
            return jnp.any(shares < 0, axis=-1) | (
                jnp.abs(jnp.sum(shares, axis=-1) - 1) > _SUM_TOLERANCE
            )

        cure = "must be 0 or more, and add up to 1."
        return (
            super().faults()
            | (self.prior.faults() if self.prior else {})
            | {
                f"The initial probabilities {cure}": is_off(self.initial),
                f"The transitions out of state {{index}}, in that row, {cure}": is_off(
                    self.transition
                ),
            }
        )

    @property
    def extrapolates(self) -> bool:
        return self.emissions.extrapolates

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        shares, steps = occupancy(self), rows.source.held.values[STEP]
        firsts = jnp.mean(steps == 0, dtype=shares.dtype)
        return (
            change.initial * jnp.sqrt(firsts / jnp.maximum(self.initial, _NEGLIGIBLE)),
            change.transition
            * jnp.sqrt(shares[:, None] / jnp.maximum(self.transition, _NEGLIGIBLE)),
            stacks.scaled_by_root(self.emissions.whiten(change.emissions, rows.survey), shares),
        )

    def moved(self, change: Self, rows: Rows) -> Self:
        new = self.emissions.moved(change.emissions, rows.survey)
        free = [name for name in _OWN if name not in self.frozen]
        own = {n: moved_on_simplex(getattr(self, n), getattr(change, n), -1) for n in free}
        return replace(self, emissions=constraints.constrained(self.emissions, new), **own)

    @property
    def schema(self) -> Schema:
        return ChainSchema(self)

    @property
    def engine(self) -> Engine[Any]:
        return ChainEngine(self)


def _as_mixture(model: HiddenMarkov) -> Mixture:
    return replace(unchecked_mixture(model.initial, model.emissions), frame=model.frame)


def live_states(model: HiddenMarkov) -> Array:
    return (model.initial > 0) | jnp.any(model.transition > 0, axis=0)


def occupancy(model: HiddenMarkov) -> Float[Array, " states"]:
    """About what share of the steps each state has, and never far under an even one."""
    live = live_states(model).astype(model.initial.dtype)
    even = live / jnp.sum(live)

    def doubled(_: int, sofar: tuple[Array, Array]) -> tuple[Array, Array]:
        shares, power = sofar
        return (shares + product("i,ij->j", shares, power)) / 2, product("ij,jk->ik", power, power)

    return 0.9 * jax.lax.fori_loop(0, 8, doubled, (even, model.transition))[0] + 0.1 * even


@program
def _count_free(model: HiddenMarkov) -> Int[Array, ""]:
    """Probabilities of 0 are given, and not estimated."""
    live = live_states(model)
    size = jnp.sum(live, dtype=jnp.int32)
    moves = jnp.sum((model.transition > 0) & live[:, None], dtype=jnp.int32) - size
    own = [
        count
        for name, count in zip(
            _OWN, (jnp.sum(model.initial > 0, dtype=jnp.int32) - 1, moves), strict=True
        )
        if name not in model.frozen
    ]
    return sum(own, constraints.count_free(model.emissions, live))


@program
def _sample(model: HiddenMarkov, key: PRNGKeyArray, is_first: Array) -> tuple[PyTree, Array]:
    state_key, key = jax.random.split(key)
    ends = jnp.cumsum(jnp.concatenate([model.transition, model.initial[None]]), axis=1)

    def next_state(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        own = ends[jnp.where(step[0], model.n_components, state)]
        return (jnp.sum(own <= step[1] * own[-1], dtype=jnp.int32),) * 2

    draws = jax.random.uniform(state_key, is_first.shape, ends.dtype)
    states = jax.lax.scan(next_state, jnp.int32(0), (is_first, draws))[1]
    return model.emissions.sample(key, states), states
