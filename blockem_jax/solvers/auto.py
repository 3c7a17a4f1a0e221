"""The default solver."""

from typing import ClassVar

from jaxtyping import PRNGKeyArray, PyTree

from blockem_jax.data.rows import Rows
from blockem_jax.models.base import LatentModel, count_parameters
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace
from blockem_jax.solvers import hurrying, waves
from blockem_jax.solvers.base import (
    Ending,
    Report,
    Rules,
    Solver,
    State,
    exact_state,
    suits_pieces,
)
from blockem_jax.solvers.window import WindowEM

_COPIES_FOR_LEAPS = 150


class Auto(Solver):
    """The solver that `fit` uses unless told otherwise.

    It is plain EM until that slows down. Then, on large data, one round runs some window epochs,
    and after that each round adds a quasi-Newton leap to the EM step. On a large mixture, most
    rounds score each row only under the components that matter to it. The fit ends at a fixed point
    of full EM, with its exact objective. `history.receipt.method` says what each round ran.
    """

    _takes_lists: ClassVar[bool] = True

    def configure(self, model: LatentModel, rows: Rows) -> tuple[Solver, Rules]:
        if rows.source.is_endless:
            return WindowEM().configure(model, rows)
        if hurrying.suits_leaps(model):
            needed = _COPIES_FOR_LEAPS * count_parameters(model) * rows.dtype.itemsize
            hardware.require_memory(needed, "The default solver", "Use EM() or Squarem().")
        rejections = hurrying.LEAPS_REFUSED_IN_A_ROW + 1
        return self, Rules(rejections=rejections, piecewise=suits_pieces(model, rows))

    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        memory = hurrying.first_memory(model, rows, key)
        if self._takes_lists and waves.suits(model, rows):
            return waves.start(model, rows, memory)
        return replace(exact_state(model, rows), memory=memory)

    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        if isinstance(state.memory, waves.Wave):
            return waves.propose(state, rows)
        step = hurrying.next_step(state, rows)
        return replace(exact_state(step.model, rows), memory=step.memory), step.report

    def recover(self, state: State, refused: State) -> PyTree:
        if isinstance(state.memory, waves.Wave):
            return waves.recover(state, refused)
        return hurrying.recover(state.model, state.memory, refused.memory)

    def finish(self, ending: Ending, last: State, rows: Rows) -> Ending:
        return waves.finish(ending, last, rows) if isinstance(last.memory, waves.Wave) else ending


class DenseAuto(Auto):
    """For callers that compare objectives between rounds, which sparse rounds only bound."""

    _takes_lists: ClassVar[bool] = False
