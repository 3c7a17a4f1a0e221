"""`fit` and `iterates`: checking the arguments, and choosing between the two loops."""

import math
import time
from collections.abc import Generator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from blockem_jax.data import arrays
from blockem_jax.data.options import as_count, as_key, as_real
from blockem_jax.data.rows import Rows
from blockem_jax.fitting.host import Callback, burst, host_loop, warn_unless_converged
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.rounds import Run, advance, begin, conclude
from blockem_jax.fitting.status import Status
from blockem_jax.models.base import LatentModel
from blockem_jax.models.preparing import cast, prepare, refuse_model
from blockem_jax.numerics.control import is_traced
from blockem_jax.solvers.base import Solver
from blockem_jax.solvers.em import EM

MAX_ROUNDS = 2000
TOL = 1e-5


def fit(
    model: LatentModel,
    data: Any,
    solver: Solver | None = None,
    *,
    sample_weight: Any = None,
    max_rounds: int = MAX_ROUNDS,
    tol: float | None = TOL,
    key: PRNGKeyArray | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> Result:
    """Fit `model` to `data`. It works the same under `jit`, `vmap` and `scan`.

        result = bem.fit(bem.init(bem.Gaussian, x, 8, key=key), x)

    - `tol` bounds the gain still to come, in nats a row. None runs all `max_rounds`.
    - `key` shuffles windowEM's blocks. Without one the fit is deterministic.
    - `callback(round)` is called after each round, and stops the fit by returning True.
    - `progress` forces the progress bar on or off.

    Outside a JAX transform, bad input raises, a fit that does not converge warns, and Ctrl-C
    returns the last good model. Inside one, the status alone says what happened.
    """
    began = time.perf_counter()
    solver, rows, run = set_out(model, data, solver, sample_weight, tol, key)
    max_rounds = as_count(max_rounds, "max_rounds", least=0)
    if is_traced((run, solver)):
        refuse_host_options(callback, progress)
        return compiled_loop(solver, run, rows, max_rounds)
    result = host_loop(solver, run, rows, max_rounds, callback, progress, began)
    refuse_rounded_fit(result.model, data, rows)
    warn_unless_converged(result, rows, tol)
    return result


def iterates(
    model: LatentModel,
    data: Any,
    solver: Solver | None = None,
    *,
    sample_weight: Any = None,
    key: PRNGKeyArray | None = None,
) -> Generator[Any, None, Status]:
    """The start, then each accepted model, lazily. The solver is `EM()` unless given.

    The sequence is endless unless the fit fails; the generator then returns the `Status`.
    """
    solver, rows, run = set_out(model, data, solver or EM(), sample_weight, None, key)
    if is_traced((run, solver)):
        raise TypeError("iterates runs on the host. Under a transform, scan over solver.step.")

    def generate(run: Run) -> Generator[Any, None, Status]:
        yield run.state.model
        while run.going:
            run, history = burst(solver, run, rows, 1)
            if history.accepted[0]:
                yield run.state.model
        return Status(int(run.status))

    return generate(run)


def set_out(
    model: LatentModel, data: Any, solver: Solver | None, sample_weight: Any, tol: Any, key: Any
) -> tuple[Solver, Rows, Run]:
    solver = as_solver(solver)
    rows = rows_to_fit(model, data, sample_weight)
    model = cast(model, rows.dtype)
    run = begin(solver, model, rows, as_tol(tol), as_key(key))
    if not is_traced(run.status) and int(run.status) == Status.INVALID_INPUT:
        refuse_model(model)
    return solver, rows, run


def as_solver(solver: Any) -> Solver:
    if solver is None:
        return EM()
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as EM() or BlockEM(), not {solver!r}.")
    return solver


def as_tol(tol: Any) -> Any:
    """-inf stands for no tolerance, and NaN for a traced one that is not valid."""
    if is_traced(tol):
        return jnp.where(tol < 0, jnp.nan, tol)
    return -math.inf if tol is None else as_real(tol, "tol")


def rows_to_fit(model: Any, data: Any, sample_weight: Any) -> Rows:
    if not isinstance(model, LatentModel):
        raise TypeError(
            f"model must be a Mixture or another LatentModel, not {type(model).__name__}. "
            "Make one with init(family, x, n_components, key=key)."
        )
    rows = prepare(model, data, sample_weight)
    if len(rows) < model.least_data:
        raise ValueError(
            f"The data has {len(rows)} rows, but this model needs at least {model.least_data}. "
            "Use more rows or fewer components."
        )
    return rows


def refuse_host_options(callback: Callback | None, progress: bool | None) -> None:
    if callback is not None or progress:
        raise TypeError(
            "callback and progress need the host loop. Call fit outside jit, vmap and scan, or "
            "read result.history afterwards."
        )


def refuse_rounded_fit(model: LatentModel, data: Any, rows: Rows) -> None:
    """A column can be wide overall, yet too coarsely rounded for the clusters found in it."""
    if isinstance(data, Rows | jax.Array) or not (clusters := model.clusters()):
        return
    given = model.read(data, "data")
    if arrays.loses_digits(given, rows.dtype):
        for centres, spreads in clusters:
            arrays.refuse_rounded_clusters(given, rows.dtype, centres, spreads)


def compiled_loop(solver: Solver, run: Run, rows: Rows, max_rounds: int) -> Result:
    run, history = advance(solver, run, rows, max_rounds, max_rounds)
    return conclude(solver, run, rows, history)
