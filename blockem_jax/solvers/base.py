"""What the loops need from a solver."""

import abc
import enum
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_key
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk
from blockem_jax.models.base import Expectation, LatentModel, Scalar
from blockem_jax.models.checking import cast
from blockem_jax.models.preparing import finished, read_rows
from blockem_jax.numerics.control import is_traced, when
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.programs import program

Flag = Bool[Array, ""]
Count = Int[Array, ""]

# A slow direction can hide under the gains of a fast one, so the stop rule allows for this many
# rounds of the latest gain. That costs a fast fit only a round or two.
SHORTEST_HORIZON = 300.0


class Proof(enum.IntEnum):
    """What a proposal must show to pass the gate, besides being finite."""

    Q_AND_OBJECTIVE = 0
    Q_OR_OBJECTIVE = 1
    OBJECTIVE = 2
    NOTHING = 3  # for steps that are not ascent steps


class State(eqx.Module):
    """What a solver carries from one round to the next."""

    model: Any
    statistics: PyTree
    objective: Scalar  # log-likelihood plus log prior, per unit of weight
    rounding: Scalar  # how far rounding alone may have moved the objective
    exact: Flag  # whether the statistics and objective come from a full pass under `model`
    memory: PyTree  # the solver's own

    @classmethod
    def of(cls, model: Any, expectation: Expectation, rows: Rows, memory: PyTree = None) -> "State":
        objective = expectation.objective(model, rows)
        rounding = 4 * (expectation.rounding + epsilon(objective) * jnp.abs(objective))
        return cls(model, expectation.statistics, objective, rounding, jnp.array(True), memory)


class Report(NamedTuple):
    """What a solver says of its proposal. Gains are per unit of weight."""

    proof: ArrayLike  # a `Proof`
    q_gain: Scalar  # NaN for a step that has none
    progress: Scalar  # the gain that the stop rule should follow
    progress_rounding: Scalar
    own_q_finite: ArrayLike = True
    available: ArrayLike = True
    completes_sweep: ArrayLike = True  # whether every block has had a turn since this last held
    least_horizon: ArrayLike = 1.0  # at least this many such gains are still to come
    receipt: PyTree = None  # goes into the history
    em_target: PyTree = None  # where plain EM would have gone, if the proposal may lie elsewhere


class Limits(NamedTuple):
    """How patient the gate and the stop rule should be."""

    rejections: ArrayLike = 0  # survived in a row
    stall_patience: ArrayLike = 1  # rounds in a row that must gain under `tol`
    accept_tolerance: ArrayLike = 0.0  # added to the slack for rounding


class Solver(eqx.Module):
    """Proposes the next model. `fit` adds the gate and the stop rule.

    state = solver.init(model, x)
    state, reports = jax.lax.scan(lambda s, _: solver.step(s, x), state, length=20)
    """

    # Whether every accepted state has an exact objective, so that none is needed at the end.
    always_exact: ClassVar[bool] = False

    @under_any_mesh
    def init(self, model: LatentModel, data: Any, key: PRNGKeyArray | None = None) -> State:
        """The state before the first round. For sample weights, pass `prepare`d data."""
        rows = read_rows(model, Chunk(data), keep=is_traced((self, key)))
        model, bare = cast(model, rows.dtype), rows.bare()
        return jax.block_until_ready(_start(self.calibrated(model, bare), model, bare, as_key(key)))

    @under_any_mesh
    def step(self, state: State, data: Any) -> tuple[State, Report]:
        """One round, as proposed: no gate has judged it."""
        rows = read_rows(state.model, Chunk(data), keep=is_traced((self, state)))
        outcome = (type(self).propose if self.is_eager else _propose)(self, state, rows.bare())
        return finished(outcome, outcome[0].model, rows)

    def calibrated(self, model: LatentModel, rows: Rows) -> "Solver":
        """The solver to use for this fit. It runs outside `jit`, so it may measure or refuse."""
        return self

    def reaches_fixed_point(self, model: LatentModel, rows: Rows) -> bool:
        """Whether a converged fit lies on a fixed point of full EM."""
        return True

    def allowed_gain(self, model: LatentModel, rows: Rows) -> float | None:
        """If the rounds can settle far from a fixed point: what a full EM step may still gain."""
        return None

    @property
    def is_eager(self) -> bool:
        """Whether rounds must run from Python, not as one compiled program."""
        return False

    @abc.abstractmethod
    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        """The first state, for a model that respects its constraints."""

    @abc.abstractmethod
    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        """The next state, should the gate accept it."""

    def recover(self, state: State, refused: State) -> State:
        """`state`, with whatever the solver has learnt from a refusal."""
        return state

    def details(self, state: State, rows: Rows) -> PyTree:
        """What the result should hold besides the model."""
        return None

    @property
    def has_details(self) -> bool:
        return type(self).details is not Solver.details

    @property
    def limits(self) -> Limits:
        return Limits()


def measure_q_gain(state: State, gain: Scalar, size: Scalar, rows: Rows, proof: Proof) -> Report:
    """The report of a step that changes Q by `gain`, out of cancelling terms of `size`."""
    model, total = state.model, rows.total_weight
    own_q_finite = when(
        ~jnp.isfinite(gain),
        lambda: jnp.isfinite(model.q(model, state.statistics, rows)),
        jnp.array(True),
    )
    return Report(proof, gain / total, gain / total, 4 * epsilon(size) * size / total, own_q_finite)


@program
def _start(solver: Solver, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
    return solver.start(model.project(rows), rows, key)


@program
def _propose(solver: Solver, state: State, rows: Rows) -> tuple[State, Report]:
    state, report = solver.propose(state, rows)
    return state, report._replace(em_target=None)  # a scan over steps would keep every one
