"""A fit as pure functions: begin, any number of rounds, conclude. Both loops call these."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from blockem_jax.data.preparation.checking import is_sound
from blockem_jax.data.rows import Rows
from blockem_jax.fitting import certificates, gate, stopping, twins
from blockem_jax.fitting.result import History, Result
from blockem_jax.fitting.task import Task
from blockem_jax.fitting.validation import HeldOut, Watch
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.numerics.control import choose, lane_max, put, replace, when
from blockem_jax.programs.calls import program, program_with_static
from blockem_jax.programs.describing import is_direct
from blockem_jax.programs.staging import Branch, in_stages, remembering, with_only
from blockem_jax.solvers.base import Count, Ending, Flag, Report, State, exact_state
from blockem_jax.solvers.status import RUNNING, Status, Verdict, first_true, is_accepted

T = TypeVar("T")


class Run(NamedTuple):
    """A fit under way."""

    state: State
    trend: stopping.Trend
    watch: Watch | None
    status: Int[Array, ""]
    rounds: Int[Array, ""]
    rejections: Int[Array, ""]
    twins: twins.Twins  # in the start
    has_twins: Flag
    branches: Int[Array, ""]  # the rare ones that its rounds are compiled with

    @property
    def going(self) -> Flag:
        return self.status == RUNNING

    @property
    def outcome(self) -> Int[Array, ""]:
        """Its status, if there are no more rounds."""
        return first_true([(self.going, Status.MAX_ROUNDS)], self.status)


def is_piecewise(task: Task, *others: object) -> bool:
    """Whether the host calls the solver itself, which then runs a program for each part."""
    return task.rules.piecewise and is_direct(task, *others)


def begin(task: Task, model: LatentModel, key: PRNGKeyArray, is_one_of_many: bool = False) -> Run:
    if is_piecewise(task, model, key):
        return _in_pieces(0, lambda: (_first_run(task, model, key, 0), None))[0]
    if is_one_of_many:  # some one of them is likely to want each rare branch
        return _begin(task, model, key, int(Branch.ALL))[0]
    return in_stages(_begin, task, model, key)


def round_on_host(task: Task, run: Run) -> tuple[Run, History]:
    return _in_pieces(int(run.branches), partial(one_round, task, run))


def _in_pieces(branches: int, work: Callable[[], tuple[Run, T]]) -> tuple[Run, T]:
    (run, other), reached = remembering(branches, work)
    if reached != branches:
        run = run._replace(branches=jax.device_put(np.int32(reached)))
    return run, other


@program_with_static("branches")
def _begin(task: Task, model: LatentModel, key: PRNGKeyArray, branches: int) -> tuple[Run, Array]:
    return with_only(branches, lambda: _first_run(task, model, key, branches))


def _first_run(task: Task, model: LatentModel, key: PRNGKeyArray, branches: int) -> Run:
    state = task.solver.start(_projected(model, task.rows), task.rows, key)
    return _run_from(task, model, state, branches)


@program
def _projected(model: LatentModel, rows: Rows) -> LatentModel:
    return model.engine.project(rows)


@program
def _run_from(task: Task, model: LatentModel, state: State, branches: int) -> Run:
    rows, held_out = task.rows, task.held_out
    valid = rows.valid & is_sound(model) & ~jnp.isnan(task.tol)
    watch = None
    if held_out is not None:
        valid, watch = valid & held_out.rows.valid, Watch.of(state, held_out)
    # Even a refused fit returns finite parameters.
    state = replace(state, model=choose(valid, state.model, jax.tree.map(jnp.nan_to_num, model)))
    status = first_true(
        [
            (~valid, Status.INVALID_INPUT),
            (state.exact & ~jnp.isfinite(state.objective), Status.INVALID_MARGINAL),
        ],
        RUNNING,
    )
    zero, trend = jnp.int32(0), stopping.Trend.empty(state)
    return Run(
        state, trend, watch, status, zero, zero, *twins.find(state.model, rows), zero + branches
    )


def one_round(task: Task, run: Run) -> tuple[Run, History]:
    """Propose, gate, and apply the stop rules. A run that has stopped keeps its model."""
    proposed, report = task.solver.propose(run.state, task.rows)
    return _settle(task, run, proposed, report)


@program
def _settle(task: Task, run: Run, proposed: State, report: Report) -> tuple[Run, History]:
    rules = task.rules
    verdict = gate.judge(run.state, proposed, report, rules)
    accepted = is_accepted(verdict) & run.going
    recovered = replace(run.state, memory=task.solver.recover(run.state, proposed))
    state = choose(accepted, proposed, recovered)
    rejections = jnp.where(accepted, 0, run.rejections + 1)

    tol = jnp.asarray(task.tol, task.rows.dtype)
    trend, converged = stopping.follow(run.trend, run.state, proposed, report, tol, rules)
    converged = jnp.where(task.by_change, jnp.abs(run.trend.change) < tol, converged)
    if task.bound is not None:
        trend, converged = certificates.certified(trend, converged, proposed, task.bound)
    watch, overfits, unscorable = run.watch, jnp.array(False), jnp.array(False)
    if watch is not None and task.held_out is not None:
        watch, overfits = watch.after(state, task.held_out)
        # A row that the first round rules out is one that the data does, so no later round helps.
        unscorable = (run.rounds == 0) & jnp.isneginf(watch.latest_score) & task.held_out.decides
    trend, watch = choose(accepted, (trend, watch), (run.trend, run.watch))
    status = first_true(
        [
            (accepted & unscorable, Status.INVALID_MARGINAL),
            (accepted & converged, Status.CONVERGED),
            (accepted & overfits, Status.STOPPED_EARLY),
        ],
        gate.failure(verdict, report, rejections, rules),
    )
    entry = History(
        objective=state.objective,
        gain=state.objective - run.state.objective,
        objective_exact=state.exact,
        q_gain=report.q_gain,
        remaining=trend.remaining,
        verdict=verdict,
        validation=None if watch is None else watch.latest_score,
        receipt=report.receipt,
    )
    after = run._replace(status=status, rounds=run.rounds + 1, rejections=rejections)
    return choose(run.going, after, run)._replace(state=state, trend=trend, watch=watch), entry


@program_with_static("capacity", "branches")
def advance(
    task: Task, run: Run, n_rounds: ArrayLike, capacity: int, branches: int
) -> tuple[Run, History]:
    """Up to `n_rounds` rounds, and a history with room for `capacity`.

    It stops before a round that wants more `branches`, which it adds to those of the run.
    """

    @jax.jit  # one trace then serves both the shapes and the loop
    def step(task: Task, run: Run) -> tuple[tuple[Run, History], Array]:
        return with_only(branches, lambda: one_round(task, run))

    blank = jax.tree.map(_blank_entry, jax.eval_shape(step, task, run)[0][1])

    def unfinished(carried: tuple[Array, Run, History]) -> Flag:
        done, run, _ = carried
        return (done < n_rounds) & lane_max(run.going & (run.branches | branches == branches))

    def next_round(carried: tuple[Array, Run, History]) -> tuple[Array, Run, History]:
        done, run, history = carried
        (after, entry), wanted = step(task, run)
        if branches != Branch.ALL:
            after = choose(wanted == 0, after, run._replace(branches=run.branches | wanted))
        return done + 1, after, put(history, done, choose(run.going & (wanted == 0), entry, blank))

    history = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (capacity, *leaf.shape)), blank)
    if capacity == 0:
        return run, history
    return jax.lax.while_loop(unfinished, next_round, (jnp.int32(0), run, history))[1:]


def _blank_entry(shape: jax.ShapeDtypeStruct) -> Array:
    is_real = jnp.issubdtype(shape.dtype, jnp.floating)
    return jnp.full(shape.shape, jnp.nan if is_real else int(Verdict.NOT_RUN), shape.dtype)


@program
def _unless_impossible(status: Count, objective: Scalar) -> Count:
    impossible = (status != Status.INVALID_INPUT) & ~jnp.isfinite(objective)
    return first_true([(impossible, Status.INVALID_MARGINAL)], status)


@program
def _unless_saddle(task: Task, run: Run, status: Int[Array, ""]) -> Int[Array, ""]:
    stuck = (status == Status.CONVERGED) & twins.remain(run.twins, run.state.model, task.rows)
    return first_true([(stuck & ~jnp.asarray(task.by_change), Status.SADDLE)], status)


_held_out_score = program(HeldOut.score)


def conclude(task: Task, run: Run, status: Count, history: History) -> Result:
    """The result, with the exact objective of the model returned and the solver's final check.

    Not jitted as a whole: on the host, the rare branches then compile only when they are taken.
    """
    rows, last = task.rows, replace(run.state, memory=None)
    if run.watch is not None:
        last = choose(status == Status.STOPPED_EARLY, run.watch.best, last)
    if not task.rules.always_exact:
        last = when(~last.exact, partial(exact_state, last.model, rows), last)
        status = _unless_impossible(status, last.objective)
    final, status, _, details = task.solver.finish(Ending(last, status, task.tol), run.state, rows)
    if run.twins:
        status = when(run.has_twins, partial(_unless_saddle, task, run, status), status)
    collapsed, spiked = final.model.engine.health(final.statistics, rows)
    return Result(
        model=final.model,
        status=status,
        objective=final.objective,
        rounds=run.rounds,
        collapsed=collapsed,
        spiked=spiked,
        validation=None if task.held_out is None else _held_out_score(task.held_out, final.model),
        history=history,
        details=details,
        total_weight=rows.total_weight,
    )


def compiled_loop(task: Task, run: Run, n_rounds: ArrayLike, capacity: int) -> Result:
    """The loop for use under a JAX transform."""
    run, history = advance(task, run, n_rounds, capacity, int(Branch.ALL))
    return conclude(task, run, run.outcome, history)
