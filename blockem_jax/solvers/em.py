"""Full generalized EM."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from blockem_jax.data.preparation.checking import cast, is_sound
from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import all_finite, choose, take
from blockem_jax.programs.calls import staged
from blockem_jax.programs.staging import M_STEPS
from blockem_jax.solvers.base import Flag, Report, Rules, Solver, State, exact_state, suits_pieces

Selector = Callable[[Any, PyTree, Rows], Any]


class EM(Solver):
    """One textbook iteration a round: an M-step, then one pass that scores it.

    A `selector(model, statistics, rows)` replaces the model's own M-step. It returns a
    candidate, a pair `(candidate, available)`, a list of either, or None for "unavailable".
    With the `mode` "exact" the highest Q wins, among the candidates and the current model. With
    "generalized" the first whose Q is no lower than the current model's is taken. If none
    is available and admissible, or none qualifies, the fit stops with `NO_UPDATE`.
    """

    mode: str = eqx.field(static=True)
    selector: Selector | None

    def __init__(
        self, mode: Literal["exact", "generalized"] = "exact", selector: Selector | None = None
    ) -> None:
        if mode not in ("exact", "generalized"):
            raise ValueError(f"mode must be 'exact' or 'generalized', not {mode!r}.")
        if selector is not None and not callable(selector):
            raise TypeError(f"selector must be a function, not {selector!r}.")
        is_plain = selector is not None and jax.tree_util.all_leaves([selector])
        self.mode = mode
        self.selector = jax.tree_util.Partial(selector) if selector and is_plain else selector

    def configure(self, model: LatentModel, rows: Rows) -> tuple[Solver, Rules]:
        return self, Rules(piecewise=self.selector is None and suits_pieces(model, rows))

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        if self.selector is None:
            candidate, report = plain_step(state, rows)
        else:
            candidate, report = self._select(self.selector, state, rows)
        return exact_state(candidate, rows), report

    def _select(self, selector: Selector, state: State, rows: Rows) -> tuple[Any, Report]:
        answer = selector(state.model, state.statistics, rows)
        answers = (answer or [None]) if isinstance(answer, list) else [answer]
        judged = []
        for candidate, available in (_read_offer(one, state.model, rows) for one in answers):
            report = Report.of(candidate, state, rows)._replace(available=available)
            # Off the parameter space Q means nothing, however high it comes out.
            outside = all_finite(candidate) & ~is_sound(candidate)
            judged.append(
                (candidate, report._replace(q_gain=jnp.where(outside, -jnp.inf, report.q_gain)))
            )
        candidates, reports = jax.tree.map(lambda *leaves: jnp.stack(leaves), *judged)
        admissible = reports.available & jnp.isfinite(reports.q_gain)
        rank = jnp.where(admissible, reports.q_gain, -jnp.inf)
        chosen = jnp.where(jnp.any(admissible), jnp.argmax(rank), jnp.argmax(reports.available))
        if self.mode == "generalized":
            rises = rank >= -reports.progress_rounding
            chosen = choose(jnp.any(rises), jnp.argmax(rises), chosen)
            return take((candidates, reports), chosen)
        staying = state.model, Report.of(state.model, state, rows)._replace(available=True)
        all_worse = jnp.any(admissible) & (rank[chosen] < 0)
        return choose(all_worse, staying, take((candidates, reports), chosen))


@staged(M_STEPS)
def plain_step(state: State, rows: Rows) -> tuple[LatentModel, Report]:
    candidate = state.model.m_step(state.statistics, rows)
    return candidate, Report.of(candidate, state, rows)


def _read_offer(offer: object, model: LatentModel, rows: Rows) -> tuple[LatentModel, Flag]:
    if offer is None:
        return model, jnp.array(False)
    candidate, available = offer if isinstance(offer, tuple) else (offer, True)

    def layout(tree: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if layout(candidate) != layout(model):
        raise TypeError(
            "The selector must return a model with the structure and shapes of the one it was "
            f"given, {model}, but returned {candidate}."
        )
    flag: Array = jnp.asarray(available, bool)
    return cast(candidate, rows.dtype), flag
