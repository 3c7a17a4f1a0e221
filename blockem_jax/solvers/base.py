"""What a solver gives the loops that run it."""

import abc
import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_key
from blockem_jax.data.preparation.checking import cast
from blockem_jax.data.preparation.preparing import finished, read_rows
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.models.base import Expectation, LatentModel, Scalar, count_parameters
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.records import Record
from blockem_jax.programs.calls import program, staged
from blockem_jax.programs.staging import KERNELS, Branch, rarely

Flag = Bool[Array, ""]
Count = Int[Array, ""]

# A slow direction can hide under the gains of a fast one, so the stop rule allows for this many
# rounds of the latest gain. That costs a fast fit only a round or two.
SHORTEST_HORIZON = 300.0
_PIECEWISE_WORK = 2**26


class Proof(enum.IntEnum):
    """What a proposal must show to pass the gate, besides being finite.

    - `Q_AND_OBJECTIVE`: neither falls. For a plain EM step; a refusal ends the fit.
    - `Q_OR_OBJECTIVE`: Q does not fall, or else the objective does not.
    - `OBJECTIVE`: the objective does not fall. For a leap.
    - `NOTHING`: for steps that are not ascent steps; a refusal ends the fit.
    """

    Q_AND_OBJECTIVE = 0
    Q_OR_OBJECTIVE = 1
    OBJECTIVE = 2
    NOTHING = 3


def typical(rounding: Scalar) -> Scalar:
    """A state's `rounding` is a safe bound, and the usual error far smaller."""
    return rounding / 64


class State(Record):
    """What a solver carries from one round to the next. Make one with `State.at`.

    - `model`, and the `statistics` of the rows under it.
    - `objective`: log-likelihood plus log prior, per unit of weight.
    - `rounding`: how far rounding alone may have moved the objective.
    - `exact`: whether the statistics and objective come from a full pass under `model`.
    - `memory`: any pytree of the solver's own, with the same shapes in every round.
    """

    model: Any
    statistics: PyTree
    objective: Scalar
    rounding: Scalar
    exact: Flag
    memory: PyTree

    @staticmethod
    def at(model: LatentModel, rows: Rows, memory: PyTree = None) -> "State":
        """The state of `model`, from one pass over `rows`, with the solver's `memory`."""
        return state_from(model, model.engine.expect(rows), rows, memory)


def state_from(model: LatentModel, seen: Expectation, rows: Rows, memory: PyTree = None) -> State:
    objective = seen.objective(model, rows)
    rounding = 4 * (seen.rounding + epsilon(objective) * jnp.abs(objective))
    return State(model, seen.statistics, objective, rounding, jnp.array(True), memory)


class Report(NamedTuple):
    """What a solver says of its proposal. Begin with `Report.of`, and `_replace` what differs.

    - `proof`: the `Proof` by which the gate should judge it.
    - `q_gain`: the gain in Q for each unit of weight, or NaN for a step that has none.
    - `progress`, `progress_rounding`: the gain that the stop rule should follow, and its error.
    - `own_q_finite`: whether Q of the current model is finite.
    - `available`: whether there is a proposal at all.
    - `veto`: a `Verdict` by which the solver refuses what the gate would accept, or 0.
    - `completes_cycle`: whether every parameter has had a turn since this last held.
    - `least_horizon`: at least this many such gains are still to come.
    - `receipt`: any pytree, which goes into the history.
    - `em_target`: where plain EM would have gone, if the proposal may lie elsewhere.
    """

    proof: ArrayLike
    q_gain: Scalar
    progress: Scalar
    progress_rounding: Scalar
    own_q_finite: ArrayLike = True
    available: ArrayLike = True
    veto: ArrayLike = 0
    completes_cycle: ArrayLike = True
    least_horizon: ArrayLike = 1.0
    receipt: PyTree = None
    em_target: PyTree = None

    @staticmethod
    def of(candidate: LatentModel, state: State, rows: Rows) -> "Report":
        """The report of a plain EM step from `state` to `candidate`, on these `rows`."""
        gain, size = state.model.engine.q_gain(candidate, state.statistics, rows)
        return report_from(state, gain, size, rows)

    def for_leap(self, leapt: Flag, em_target: LatentModel) -> "Report":
        """This report of a step to `em_target`, if the proposal has `leapt` on from there.

        Q says nothing of a leap, so the exact objective decides.
        """
        proof = jnp.where(leapt, jnp.int32(Proof.OBJECTIVE), self.proof)
        q_gain = jnp.where(leapt, jnp.nan, self.q_gain)
        return self._replace(proof=proof, q_gain=q_gain, em_target=em_target)


def report_from(state: State, gain: Scalar, size: Scalar, rows: Rows) -> Report:
    """The report of a step that changes Q by `gain`, out of cancelling terms of `size`."""
    model, total = state.model, rows.total_weight
    own_q_finite = rarely(
        Branch.BAD_Q,
        ~jnp.isfinite(gain),
        lambda: jnp.isfinite(model.q(model, state.statistics, rows)),
        jnp.array(True),
    )
    rounding = 4 * epsilon(size) * size / total
    return Report(int(Proof.Q_AND_OBJECTIVE), gain / total, gain / total, rounding, own_q_finite)


class Rules(Record):
    """How the loops should treat a solver.

    - `rejections`: how many refused proposals in a row the fit survives.
    - `stall_patience`: how many rounds in a row must gain under `tol` before it converges.
    - `accept_tolerance`: by how much the objective may fall, beyond rounding.
    - `reaches_fixed_point`: whether a converged fit lies on a fixed point of full EM.
    - `always_exact`: whether the fit needs no last full pass to make its result `exact`.
    - `needs_passes`: whether it goes over the same rows again, as an endless stream cannot.
    - `eager`: whether rounds must run from Python, and not as one compiled program.
    - `piecewise`: whether `start` and `propose` do all their work in compiled functions. The host
      may then call them as they are, so that each of those compiles once, when first reached.
    """

    rejections: ArrayLike = 0
    stall_patience: ArrayLike = 1
    accept_tolerance: ArrayLike = 0.0
    reaches_fixed_point: bool = eqx.field(default=True, static=True)
    always_exact: bool = eqx.field(default=True, static=True)
    needs_passes: bool = eqx.field(default=True, static=True)
    eager: bool = eqx.field(default=False, static=True)
    piecewise: bool = eqx.field(default=False, static=True)


def suits_pieces(model: LatentModel, rows: Rows) -> bool:
    """Whether a round is long enough to bear a call from Python for each of its parts.

    An accelerator would stand idle between the calls.
    """
    is_long = len(rows) * count_parameters(model) > _PIECEWISE_WORK
    return is_long and rows.source.is_local and hardware.on_cpu()


class Ending(NamedTuple):
    """What a fit is about to return.

    - `state`: the exact state of its model.
    - `status`: its `Status`, as an integer array.
    - `tol`: the tolerance that it was given, or -inf for none.
    - `details`: any pytree, which becomes `result.details`.
    """

    state: State
    status: Count
    tol: ArrayLike
    details: PyTree = None


class Solver(eqx.Module):
    """Proposes the next model. `fit` adds the gate and the stop rule.

    A subclass needs `propose`, and may have `configure`, `start`, `recover` and `finish`. All but
    `configure` may be traced. With `init` and `step`, any solver also runs in a loop of your own:

        state = solver.init(model, x)
        state, reports = jax.lax.scan(lambda s, _: solver.step(s, x), state, length=20)
    """

    endless = False  # whether to take every `Stream` as endless

    def configure(self, model: LatentModel, rows: Rows) -> tuple["Solver", Rules]:
        """The solver with which to fit `model` to `rows`, and its rules. It may raise."""
        return self, Rules()

    def start(self, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
        """The first state of `model` on `rows`. `key` is for any random choices."""
        return exact_state(model, rows)

    @abc.abstractmethod
    def propose(self, state: State, rows: Rows) -> tuple[State, Report]:
        """The next `state` on these `rows`, should the gate accept it, and the report on it."""

    def recover(self, state: State, refused: State) -> PyTree:
        """The memory with which to go on from `state`, once the gate has `refused` a proposal."""
        return state.memory

    def finish(self, ending: Ending, last: State, rows: Rows) -> Ending:
        """`ending` after the solver's own final check of its `last` state on the `rows`."""
        return ending

    @under_any_mesh
    def init(self, model: LatentModel, data: DataLike, key: PRNGKeyArray | None = None) -> State:
        """The state of `model` before the first round. `data` and `key` are as in `fit`."""
        rows = read_rows(model, Chunk(data), keep=is_traced((self, key)))
        model, bare = cast(model, rows.dtype), rows.bare()
        solver, _ = self.configure(model, bare)
        if type(solver) is not type(self):
            raise TypeError(f"On this data, step with {type(solver).__name__}() instead.")
        return jax.block_until_ready(_start(solver, model, bare, as_key(key)))

    @under_any_mesh
    def step(self, state: State, data: DataLike) -> tuple[State, Report]:
        """One round from `state` on `data`: the proposed state and its report, with no gate."""
        rows = read_rows(state.model, Chunk(data), keep=is_traced((self, state)))
        outcome = self._step(state, rows.bare())
        return finished(outcome, outcome[0].model, rows)

    def _step(self, state: State, rows: Rows) -> tuple[State, Report]:
        return _propose(self, state, rows)


exact_state = staged(KERNELS)(State.at)


@program
def _start(solver: Solver, model: LatentModel, rows: Rows, key: PRNGKeyArray) -> State:
    return solver.start(model.engine.project(rows), rows, key)


@program
def _propose(solver: Solver, state: State, rows: Rows) -> tuple[State, Report]:
    state, report = solver.propose(state, rows)
    return state, report._replace(em_target=None)  # a scan over steps would keep every one
