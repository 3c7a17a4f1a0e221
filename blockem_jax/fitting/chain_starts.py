"""Starts and moves for hidden Markov models, by way of a mixture over their steps."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from blockem_jax.data import sequences
from blockem_jax.data.preparation.checking import cast, refuse_model
from blockem_jax.data.preparation.preparing import given_data, read_shaped
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.sequences import OBSERVED, STEP
from blockem_jax.data.streams import Chunk, Stream, as_stream
from blockem_jax.data.writing import kind_of
from blockem_jax.families import naming
from blockem_jax.families.stacks import normalise
from blockem_jax.fitting.moves.search import moved
from blockem_jax.fitting.starts import FIRST_TURN, Starter, as_method, mixture_template, resident
from blockem_jax.models.markov.engine import as_plain_rows
from blockem_jax.models.markov.model import Chain, HiddenMarkov, occupancy
from blockem_jax.models.mixture.form import Widened
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.passes import all_scores, careful_kernels
from blockem_jax.numerics.control import replace, take
from blockem_jax.numerics.elementary import safe_divide
from blockem_jax.numerics.products import product
from blockem_jax.programs.calls import program, program_with_static

# The chance of staying in a state, beyond its share. Restarts take these in turn.
_STICKINESS = np.array([0.5, 0.9, 0.0], np.float32)
_ORDERING_STEPS = 8192


@dataclasses.dataclass(frozen=True)
class _WithSpareStates(Form):
    """Nothing leads to a spare state, so it does no harm."""

    size: int
    width: int

    def working(self, model: Any) -> Any:
        spare = self.width - self.size
        own = jax.tree.map(np.asarray, model)
        transition = np.pad(own.transition, (0, spare))
        transition[self.size :, 0] = 1
        emissions = take(own.emissions, np.minimum(np.arange(self.width), self.size - 1))
        return replace(
            own, initial=np.pad(own.initial, (0, spare)), transition=transition, emissions=emissions
        )

    def unshaped(self, fitted: Any, n_axes: int = 0) -> Any:
        own = self.trimmed(fitted, n_axes)
        return replace(own, transition=own.transition[..., : self.size])

    def trimmed(self, by_component: PyTree, n_axes: int = 0) -> PyTree:
        return Widened(self.numbers, self.size, self.width).trimmed(by_component, n_axes)


class ChainStarter(NamedTuple):
    """As `Starter`."""

    template: HiddenMarkov
    rows: Rows
    method: str
    form: Form
    chain: Chain
    steps: Starter  # of a mixture of the emissions

    @classmethod
    def of(
        cls,
        chain: Chain,
        chunk: Chunk,
        size: Any,
        keep: bool,
        leeway: Leeway,
        n_fits: int = 1,
        /,
        **options: Any,
    ) -> "ChainStarter":
        method = as_method(options.pop("method", "kmeans"))
        options = {name: value for name, value in options.items() if value is not None}
        if refused := sorted({"responsibilities", "weight_prior"} & set(options)):
            raise TypeError(f"A HiddenMarkov takes no {refused[0]}.")
        if isinstance(size, list | tuple):
            raise TypeError(
                "A HiddenMarkov has emissions of one family. Give one number of states."
            )
        first = chunk.data[0] if isinstance(chunk.data, list) and chunk.data else chunk.data
        if not isinstance(chunk.data, Rows) and as_stream(chunk.data) is None:
            chunk = sequences.flattened(chunk)
        mixture = mixture_template(chain.family, _observed(chunk.data), size, None, options)
        names = {
            name for own in naming.leaf_families(mixture.components) for name in own.columns or ()
        }
        template = replace(_template(chain, mixture), frame=mixture.frame or kind_of(first, names))
        rows, form = read_shaped(template, chunk, leeway, keep=keep, n_fits=n_fits)
        refuse_model(template)
        steps = Starter.on(mixture, as_plain_rows(rows), Form.of(mixture), method)
        return cls(cast(template, rows.dtype), rows, steps.method, form, chain, steps)

    @property
    def can_widen(self) -> bool:
        is_free = self.chain.initial is None and self.chain.transition is None
        return is_free and self.chain.prior is None and not self.template.emissions.traits.has_prior

    def narrowed(self, size: int, width: int) -> "ChainStarter":
        steps = self.steps.narrowed(size, width)
        template = replace(_template(self.chain, steps.template), frame=self.template.frame)
        form = _WithSpareStates(self.form.numbers, size, width, leeway=self.form.leeway)
        return self._replace(
            template=cast(template, self.rows.dtype),
            form=form if width > size else self.form,
            steps=steps,
        )

    def start(self, keys: PRNGKeyArray, turns: Any = FIRST_TURN) -> HiddenMarkov:
        return self._around(self.steps._replace(method=self.method).start(keys, turns), turns)

    def _around(self, mixture: Mixture, turns: Any) -> HiddenMarkov:
        given = self.chain.initial is not None, self.chain.transition is not None
        return _chains(self.form.working(self.template), mixture, resident(self.rows), turns, given)

    def moved(
        self, model: HiddenMarkov, key: PRNGKeyArray, patience: ArrayLike
    ) -> tuple[HiddenMarkov, Array]:
        """A start whose emissions make a better mixture than `model`'s, and whether it is one."""
        steps = self.steps
        rows, template = resident(steps.rows), steps.form.working(steps.template)
        seed = replace(template, weights=_occupancy(model), components=model.emissions)
        mixture, found = moved(seed, template, rows, key, patience, len(rows) < len(steps.rows))
        return self._around(mixture, FIRST_TURN), found


_occupancy = program(occupancy)


def _observed(data: Any) -> Any:
    """The steps as plain rows."""
    data = given_data(data) if isinstance(data, Rows) else data
    if (stream := as_stream(data)) is None:
        return data[OBSERVED]
    return Stream(
        lambda: (sequences.flattened(chunk).data[OBSERVED] for chunk in stream.chunks()),
        endless=stream.endless,
    )


def _template(chain: Chain, mixture: Mixture) -> HiddenMarkov:
    size = mixture.n_components
    even = np.full((size, size), 1 / size, mixture.weights.dtype)
    initial = even[0] if chain.initial is None else chain.initial
    transition = even if chain.transition is None else chain.transition
    return HiddenMarkov(initial, transition, mixture.components, prior=chain.prior)


@program_with_static("given")
def _chains(
    template: HiddenMarkov, mixtures: Mixture, rows: Rows, turns: Array, given: tuple[bool, bool]
) -> HiddenMarkov:
    """A chain around each mixture. `given` says whether to keep the initial and the transitions."""

    def around(mixture: Mixture, turn: Array) -> HiddenMarkov:
        if any(given) and rows.labels is None:
            mixture = _in_order_of_appearance(mixture, rows)
        shares = mixture.weights
        stay = jnp.asarray(_STICKINESS, shares.dtype)[turn % len(_STICKINESS)] * jnp.sign(shares)
        transition = jnp.diag(stay) + (1 - stay)[:, None] * shares[None]
        return replace(
            template,
            initial=template.initial if given[0] else shares,
            transition=template.transition if given[1] else transition,
            emissions=mixture.components,
        )

    return (jax.vmap(around) if jnp.ndim(turns) else around)(mixtures, turns)


def _in_order_of_appearance(mixture: Mixture, rows: Rows) -> Mixture:
    """As a left-to-right model needs them."""
    some = rows.thinned(_ORDERING_STEPS)
    scores = all_scores(careful_kernels(mixture), some.values[OBSERVED])
    shares = jnp.nan_to_num(normalise(scores, some.dense_weights())[0])
    when = product("kt,t->k", shares, some.values[STEP].astype(shares.dtype))
    return take(mixture, jnp.argsort(safe_divide(when, jnp.sum(shares, axis=1))))


def starter_for(family: Any, *arguments: Any, **options: Any) -> Any:
    """A `Starter` or a `ChainStarter`, whichever suits the `family`."""
    return (ChainStarter if isinstance(family, Chain) else Starter).of(
        family, *arguments, **options
    )
