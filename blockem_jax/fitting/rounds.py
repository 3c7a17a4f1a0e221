"""A fit as pure functions: begin, any number of rounds, conclude. Both loops call these."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from blockem_jax.data.rows import Rows
from blockem_jax.fitting import gate, stopping
from blockem_jax.fitting.result import History, Result
from blockem_jax.fitting.status import Status, Verdict, is_accepted
from blockem_jax.models.base import LatentModel, Scalar
from blockem_jax.models.preparing import is_sound
from blockem_jax.numerics.control import choose, lane_max, put, replace, when
from blockem_jax.solvers.base import Flag, Solver, State


class Run(NamedTuple):
    """A fit under way. Its status is MAX_ROUNDS for as long as nothing has stopped it."""

    state: State
    audit: gate.Audit
    trend: stopping.Trend
    status: Int[Array, ""]
    rounds: Int[Array, ""]
    rejections: Int[Array, ""]
    tol: Scalar  # -inf never converges

    @property
    def going(self) -> Flag:
        return self.status == Status.MAX_ROUNDS


@jax.jit
def begin(solver: Solver, model: LatentModel, rows: Rows, tol: ArrayLike, key: PRNGKeyArray) -> Run:
    valid = rows.summary.valid & is_sound(model) & ~jnp.isnan(tol)
    state = solver.start(model.project(rows), rows, key)
    # Even a refused fit returns finite parameters.
    state = replace(state, model=choose(valid, state.model, jax.tree.map(jnp.nan_to_num, model)))
    status = gate.first_true(
        [
            (~valid, Status.INVALID_INPUT),
            (state.exact & ~jnp.isfinite(state.objective), Status.INVALID_MARGINAL),
        ],
        Status.MAX_ROUNDS,
    )
    zero, trend = jnp.int32(0), stopping.Trend.empty(state)
    return Run(state, gate.Audit.of(state), trend, status, zero, zero, jnp.asarray(tol, rows.dtype))


def one_round(solver: Solver, run: Run, rows: Rows) -> tuple[Run, History]:
    """Propose, gate, and apply the stop rule. A run that has stopped comes back unchanged."""
    limits = solver.limits
    proposed, report = solver.propose(run.state, rows)
    verdict, audit = gate.judge(run.state, proposed, report, run.audit, limits)
    accepted = is_accepted(verdict) & run.going
    state = choose(accepted, proposed, solver.recover(run.state, proposed))

    trend, converged = stopping.follow(run.trend, run.state, proposed, report, run.tol, limits)
    trend = choose(accepted, trend, run.trend)
    rejections = jnp.where(accepted, 0, run.rejections + 1)
    status = jnp.where(
        accepted & converged,
        int(Status.CONVERGED),
        gate.failure(verdict, report, rejections, limits),
    )
    entry = History(
        state.objective, state.exact, report.q_gain, trend.remaining, verdict, report.receipt
    )
    after = run._replace(audit=audit, status=status, rounds=run.rounds + 1, rejections=rejections)
    run = choose(run.going, after, run)._replace(state=state, trend=trend)
    return run, entry


@partial(jax.jit, static_argnames="capacity")
def advance(
    solver: Solver, run: Run, rows: Rows, n_rounds: ArrayLike, capacity: int
) -> tuple[Run, History]:
    """Up to `n_rounds` rounds, and a history with room for `capacity`."""
    # One trace of the round serves both the shapes and the loop.
    step = jax.jit(one_round)
    blank = jax.tree.map(_blank_entry, jax.eval_shape(step, solver, run, rows)[1])

    def unfinished(carried: tuple[Array, Run, History]) -> Flag:
        return (carried[0] < n_rounds) & lane_max(carried[1].going)

    def next_round(carried: tuple[Array, Run, History]) -> tuple[Array, Run, History]:
        done, run, history = carried
        after, entry = step(solver, run, rows)
        return done + 1, after, put(history, done, choose(run.going, entry, blank))

    history = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (capacity, *leaf.shape)), blank)
    if capacity == 0:
        return run, history
    return jax.lax.while_loop(unfinished, next_round, (jnp.int32(0), run, history))[1:]


def _blank_entry(shape: jax.ShapeDtypeStruct) -> Array:
    is_real = jnp.issubdtype(shape.dtype, jnp.floating)
    return jnp.full(shape.shape, jnp.nan if is_real else int(Verdict.NOT_RUN), shape.dtype)


@jax.jit
def _exact_state(model: LatentModel, rows: Rows) -> State:
    return State.of(model, model.expect(rows), rows)


@jax.jit
def _final_status(solver: Solver, run: Run, exact: State) -> Int[Array, ""]:
    return gate.first_true(
        [
            (run.status == Status.INVALID_INPUT, Status.INVALID_INPUT),
            (run.audit.fails(exact, solver.limits), Status.AUDIT_FAILED),
            (~jnp.isfinite(exact.objective), Status.INVALID_MARGINAL),
        ],
        run.status,
    )


@jax.jit
def _details(solver: Solver, state: State, rows: Rows) -> object:
    return solver.details(state, rows)


def conclude(solver: Solver, run: Run, rows: Rows, history: History) -> Result:
    """The result, with the exact objective of the model returned and the final audit.

    Not jitted as a whole: on the host, the rare branches then compile only when they are taken.
    """
    final, status = replace(run.state, memory=None), run.status
    if not solver.always_exact:
        final = when(~final.exact, lambda: _exact_state(run.state.model, rows), final)
        status = _final_status(solver, run, final)
        final = when(
            status == Status.AUDIT_FAILED, lambda: _exact_state(run.audit.model, rows), final
        )
    collapsed, spiked = final.model.health(final.statistics, rows)
    details = _details(solver, run.state, rows)
    return Result(
        final.model, status, final.objective, run.rounds, collapsed, spiked, history, details
    )
