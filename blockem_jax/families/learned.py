"""Components that are any equinox module with a `log_prob`, fitted by gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import owned
from blockem_jax.data.options import as_count
from blockem_jax.data.tables import read_arrays
from blockem_jax.families.base import Evidence, Traits, numbers_by_field
from blockem_jax.families.kernel import PerComponent, Scores
from blockem_jax.families.protocols import Checked, FromFewRows
from blockem_jax.numerics.control import choose, lane_max, pad_axes, replace, take
from blockem_jax.numerics.elementary import epsilon, safe_divide

# Enough to shorten a step a billionfold.
_MOST_RETREATS = 15
_LBFGS_MEMORY = 6


class _Climb(NamedTuple):
    parameters: PyTree
    optimiser_state: PyTree
    loss: PerComponent
    gradient: PyTree
    pace: PerComponent  # the share of the optimiser's step to try
    steps_left: Int[Array, " components"]


class Learned(Checked, FromFewRows):
    """A family made of your own modules, each of which needs only `log_prob(row)`.

        Learned([MyDensity(key) for key in keys], optax.adam(0.01), steps=5)

    - `modules`: a list of them, or one whose arrays have a leading axis K. Their floating-point
      fields are the parameters, and should be unconstrained. They may also have `log_prior()` and
      `sample(key)`.
    - `optimiser`: from optax, by default L-BFGS.
    - `steps`: the most that an M-step takes. One that does not raise the weighted likelihood is
      undone, optimiser state and all, and tried again shorter.
    - `missing`: whether cells may be NaN, which `log_prob` must then handle.
    """

    parameters: PyTree
    buffers: PyTree
    optimiser_state: PyTree
    skeleton: PyTree = eqx.field(static=True)
    optimiser: Any = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def __init__(
        self, modules: Any, optimiser: Any = None, steps: int = 3, *, missing: bool = False
    ) -> None:
        if isinstance(modules, Sequence):
            modules = _stacked(modules)
        if not callable(getattr(modules, "log_prob", None)):
            raise TypeError(f"Learned needs modules with a log_prob method, not {modules!r}.")
        self.parameters, rest = eqx.partition(jax.tree.map(owned, modules), eqx.is_inexact_array)
        self.buffers, self.skeleton = eqx.partition(rest, eqx.is_array)
        leading = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(self.parameters)}
        if len(leading) != 1 or leading == {()}:
            raise ValueError(
                "Learned needs a list of modules that have floating-point arrays, or one module "
                "whose arrays all have a leading axis with one entry for each component."
            )
        self.optimiser, self.steps = optimiser, as_count(steps, "steps")
        self.optimiser_state = self._fresh_state(self.parameters)
        self._configure(missing=missing)

    @property
    def module(self) -> Any:
        """The components, as one module whose arrays have a leading axis K."""
        return eqx.combine(self.parameters, self.buffers, self.skeleton)

    @property
    def _optimiser(self) -> Any:
        import optax  # here, since it is slow to load

        return self.optimiser or optax.lbfgs(memory_size=_LBFGS_MEMORY, linesearch=None)

    def _fresh_state(self, parameters: PyTree) -> PyTree:
        return jax.vmap(self._optimiser.init)(parameters)

    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        density = self.module.log_prob(row)
        if jnp.ndim(density):
            raise ValueError(
                f"log_prob must give one number for a row, but gave shape {density.shape}. "
                "Add it up over the columns."
            )
        return density

    @property
    def _has_prior(self) -> bool:
        return hasattr(self.skeleton, "log_prior")

    def log_prior(self) -> PerComponent:
        return jax.vmap(lambda one: one.module.log_prior())(self)

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
        if not hasattr(self.skeleton, "sample"):
            raise TypeError("To be sampled, the modules need a `sample(key)` method.")

        def draw(row: tuple[PRNGKeyArray, Array]) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[row[1]], self).module.sample(row[0])

        return jax.lax.map(draw, (jax.random.split(key, len(labels)), labels), batch_size=1024)

    def _loss(self, parameters: PyTree, evidence: Evidence) -> tuple[PerComponent, PyTree]:
        """Minus Q for each row of responsibility, and its gradient."""

        def with_gradient(function: Callable[[PyTree], PyTree]) -> tuple[PerComponent, PyTree]:
            value, back = jax.vjp(lambda p: function(replace(self, parameters=p)), parameters)
            return value, back(jnp.ones_like(value))[0]

        def of_tile(values: PyTree, shares: Scores) -> tuple[PerComponent, PyTree]:
            totals = with_gradient(
                lambda family: jax.vmap(_total, (0, None, 0))(family, values, shares)
            )
            return choose(jnp.any(shares > 0, axis=1), totals, jax.tree.map(jnp.zeros_like, totals))

        totals = evidence.fold(of_tile)
        if self._has_prior:
            totals = jax.tree.map(jnp.add, totals, with_gradient(Learned.log_prior))
        rows = jnp.maximum(evidence.counts, evidence.row_weight)
        loss, gradient = jax.tree.map(lambda leaf: -leaf / pad_axes(rows, leaf), totals)
        return loss, self._only_free(gradient)

    def _only_free(self, step: PyTree) -> PyTree:
        def zeroed(name: str, mask: PerComponent) -> PyTree:
            field = getattr(step, name)
            return choose(mask > 0, jax.tree.map(jnp.zeros_like, field), field)

        return replace(step, **{n: zeroed(n, mask) for n, mask in (self.frozen or {}).items()})

    def m_step(self, evidence: Evidence) -> Self:
        loss, gradient = self._loss(self.parameters, evidence)
        if evidence.smooth:
            return replace(self, parameters=_plus(self.parameters, gradient, -jnp.ones_like(loss)))

        def attempt(carried: tuple[Array, _Climb]) -> tuple[Array, _Climb]:
            tries, now = carried
            step, state, slope = self._propose(now)
            expected = -now.pace * slope
            hopeful = (now.steps_left > 0) & (expected > epsilon(loss) * (1 + jnp.abs(now.loss)))
            trial = _plus(now.parameters, step, now.pace)
            tried, slopes = jax.lax.cond(
                lane_max(jnp.any(hopeful)),
                lambda: self._loss(trial, evidence),
                lambda: (now.loss, now.gradient),
            )
            better = hopeful & (tried < now.loss) & jnp.isfinite(_inner(slopes, slopes))
            onward = _Climb(
                trial, state, tried, slopes, jnp.minimum(2 * now.pace, 1), now.steps_left - 1
            )
            # The minimum of the parabola through what is known along the step.
            share = safe_divide(expected / 2, tried - now.loss + expected)
            back = now._replace(
                pace=now.pace * jnp.clip(jnp.nan_to_num(share), 0.1, 0.5),
                steps_left=jnp.where(hopeful, now.steps_left, 0),
            )
            return tries + 1, choose(better, onward, back)

        def unfinished(carried: tuple[Array, _Climb]) -> Array:
            tries, now = carried
            return (tries < self.steps + _MOST_RETREATS) & lane_max(jnp.any(now.steps_left > 0))

        steps = jnp.where(evidence.suffices | self._has_prior, jnp.int32(self.steps), 0)
        first = _Climb(self.parameters, self.optimiser_state, loss, gradient, 0 * loss + 1, steps)
        _, last = jax.lax.while_loop(unfinished, attempt, (jnp.int32(0), first))
        # A state that led nowhere would do so in every later round, and pass for convergence.
        stuck = (steps > 0) & (last.loss >= loss)
        state = choose(stuck, self._fresh_state(last.parameters), last.optimiser_state)
        return replace(self, parameters=last.parameters, optimiser_state=state)

    def _propose(self, now: _Climb) -> tuple[PyTree, PyTree, PerComponent]:
        """The optimiser's step, its state after that, and the slope of the loss along it."""

        def from_state(state: PyTree) -> tuple[PyTree, PyTree, PerComponent]:
            with jax.numpy_dtype_promotion("standard"):
                step, after = jax.vmap(self._optimiser.update)(now.gradient, state, now.parameters)
            after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)
            step = self._only_free(step)
            return step, after, _inner(step, now.gradient)

        usual = from_state(now.optimiser_state)
        # Momentum that points uphill, or has all but died, would pass for convergence.
        fresh = from_state(self._fresh_state(now.parameters))
        useful = -usual[2] > jnp.minimum(-fresh[2], epsilon(now.loss) * (1 + jnp.abs(now.loss)))
        return choose(useful & jnp.isfinite(usual[2]), usual, fresh)

    def for_unseen_rows(self, fallback: Self, share: PerComponent) -> Self:
        """L-BFGS would take the difference between two blocks' gradients for curvature."""
        if self.optimiser is not None:
            return self
        return replace(self, optimiser_state=self._fresh_state(self.parameters))

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        return change.parameters

    def moved(self, change: Self, survey: PyTree) -> Self:
        return replace(self, parameters=jax.tree.map(jnp.add, self.parameters, change.parameters))

    @property
    def parameter_counts(self) -> dict[str, int]:
        return numbers_by_field(self.parameters, self.n_components)

    @property
    def traits(self) -> Traits:
        own = super().traits
        cost = own.cost * 3 * (self.steps + 1)
        return own._replace(has_prior=self._has_prior, cost=cost, keeps_frozen=True)

    def read(self, data: object, name: str) -> PyTree:
        if not isinstance(data, dict | tuple):
            return super().read(data, name)
        return read_arrays(data, name)


def _total(component: Learned, values: PyTree, shares: Float[Array, " tile"]) -> Float[Array, ""]:
    # A row that the component all but rules out may overflow, and 0 times that gradient is NaN.
    values = choose(shares > 0, values, take(values, jnp.argmax(shares)[None]))
    return jnp.sum(shares * jax.vmap(component.log_prob)(values))


def _stacked(modules: Sequence[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        is_number = eqx.is_array(leaves[0]) or isinstance(leaves[0], float)
        return jnp.stack(leaves) if is_number else leaves[0]

    if not modules:
        raise ValueError("Learned needs at least one module.")
    return jax.tree.map(stack, *modules)


def _plus(parameters: PyTree, step: PyTree, share: PerComponent) -> PyTree:
    return jax.tree.map(lambda at, by: at + pad_axes(share, by) * by, parameters, step)


def _inner(a: PyTree, b: PyTree) -> PerComponent:
    parts = jax.tree.map(lambda x, y: jnp.sum((x * y).reshape(len(x), -1), axis=1), a, b)
    return jax.tree.reduce(jnp.add, parts)
