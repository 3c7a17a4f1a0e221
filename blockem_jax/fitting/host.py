"""The host loop: warnings, the progress bar, callbacks and Ctrl-C."""

import abc
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from blockem_jax.data.arrays import all_on_device
from blockem_jax.data.preparation.preparing import finished
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.fitting.result import History, Result
from blockem_jax.fitting.rounds import Run, advance, conclude, is_piecewise, round_on_host
from blockem_jax.fitting.task import Task
from blockem_jax.fitting.validation import refuse_impossible
from blockem_jax.models.base import first_impossible
from blockem_jax.numerics import buckets, hardware
from blockem_jax.numerics.control import replace, take
from blockem_jax.programs.hosting import services_in
from blockem_jax.solvers.averaging import Population
from blockem_jax.solvers.status import RUNNING, Status, Verdict, warn_caller

# Quick rounds run in bursts, so that dispatch does not dominate and Ctrl-C still acts promptly.
_LONGEST_BURST = 64
_BURST_SECONDS = 0.1
_QUIET_SECONDS = 2.0


class Round(NamedTuple):
    """What a callback is told after each round.

    - `number`: that of the round, from 1.
    - `model`, `objective`: the latest that the gate has accepted.
    - `verdict`: what the gate made of this round.
    - `seconds`: since the fit began.
    """

    number: int
    model: Any
    objective: float
    verdict: Verdict
    seconds: float


Callback = Callable[[Round], Any]
Progress = tuple[Run, list[History]]


class Journal(abc.ABC):
    """Keeps a fit's progress beyond the life of its process."""

    def leeway(self) -> Leeway:
        """How far the fit may be reshaped, and still match what was kept."""
        return Leeway.ALL

    def adapted(self, task: Task) -> Task:
        """The task as the fit that was kept had it."""
        return task

    @abc.abstractmethod
    def resume(self, task: Task, fresh: Progress) -> Progress: ...

    @abc.abstractmethod
    def record(self, progress: Progress, force: bool = False) -> None: ...


def progress_bar(progress: bool | None, total: int, unit: str) -> tqdm:
    """By default, a bar only for long fits, and only where someone can be watching."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total,
        unit=unit,
        leave=False,
        disable=not (watched if progress is None else progress),
        delay=0 if progress else _QUIET_SECONDS,
    )


def burst(task: Task, run: Run, n_rounds: int) -> tuple[Run, History]:
    """Up to `n_rounds` rounds, with the history of those that ran, on the host."""
    if task.rules.eager or is_piecewise(task, run):
        after, entry = round_on_host(task, run)
        return after if n_rounds else run, take(take(jax.device_get(entry), None), slice(n_rounds))
    branches = int(run.branches)
    run, history = advance(task, run, n_rounds, _LONGEST_BURST, branches)
    if not hardware.on_cpu():  # one wait for them all, and not one each
        jax.copy_to_host_async((history, run.status, run.branches))
    history = jax.tree.map(np.asarray, history)
    if not (ran := np.count_nonzero(history.verdict)) and int(run.branches) != branches:
        return burst(task, run, n_rounds)
    return run, take(history, slice(ran))


def host_loop(
    task: Task,
    run: Run,
    max_rounds: int,
    callback: Callback | None,
    progress: bool | None,
    began: float,
    journal: Journal | None = None,
) -> Result:
    """The result is still in the task's working form, with its history on the host."""
    bare, shown, latest = task.bare(), task.form.restored, (run, list[History]())
    if journal is not None:
        latest = journal.resume(task, (run, [burst(bare, run, 0)[1]]))
    # Processes must agree, so they cannot go by a clock. A stream that fails would lose its burst.
    by_clock = jax.process_count() == 1 and not services_in(task)
    done, size, interrupted = int(latest[0].rounds), 1, False
    if by_clock and callback is None and buckets.is_small(len(task.rows), task.form.numbers):
        size = _LONGEST_BURST if task.form.leeway else 1
    with (
        carrying(lambda: shown(latest[0].state.model)),
        progress_bar(progress, max_rounds, "round") as bar,
    ):
        bar.update(done)
        try:
            while done < max_rounds and int(latest[0].status) == RUNNING and not interrupted:
                started = time.perf_counter()
                run, history = burst(bare, latest[0], min(size, max_rounds - done))
                # One name for both, so that Ctrl-C cannot land between their updates.
                latest = run, [*latest[1], history]
                now, ran = time.perf_counter(), len(history.verdict)
                done += ran
                objective = float(history.objective[-1])
                bar.set_postfix_str(f"objective {objective:.7g}", refresh=False)
                bar.update(ran)
                if journal is not None:
                    journal.record(latest)
                if callback is not None:
                    verdict = Verdict(int(history.verdict[-1]))
                    model = shown(run.state.model)
                    answer = callback(Round(done, model, objective, verdict, now - began))
                    interrupted = isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)
                elif by_clock:
                    size = int(np.clip(ran * _BURST_SECONDS / (now - started), 1, _LONGEST_BURST))
        except KeyboardInterrupt:
            interrupted = True
        finally:
            if journal is not None:
                journal.record(latest, force=True)
        run, pieces = latest
        pieces = pieces or [burst(bare, run, 0)[1]]
        history = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        if (status := int(run.status)) == RUNNING:
            status = Status.INTERRUPTED if interrupted else Status.MAX_ROUNDS
        code: Any = np.int32(status)
        result = conclude(bare, run, code, history)
    return replace(result, status=Status(int(result.status)))


@contextlib.contextmanager
def carrying(model: Callable[[], Any]) -> Iterator[None]:
    """Give any error the model so far, so that the fit is not lost."""
    try:
        yield
    except BaseException as error:
        vars(error)["model"] = model()
        error.add_note("The last good model of the fit is this error's `model`.")
        raise


def restored(result: Result, form: Form) -> Result:
    """`result` with its models as the user's kind again."""
    details = result.details
    if isinstance(details, Population):
        details = Population(form.restored(details.estimates, 1), form.restored(details.windows, 1))
    model, collapsed = form.unshaped(result.model), form.trimmed(result.collapsed)
    own = all_on_device(
        replace(result, model=model, collapsed=collapsed, details=details, status=None)
    )
    return replace(own, status=result.status)


def handed_over(result: Result, task: Task, is_ranked: bool = False) -> Result:
    """The end of a fit on the host. `is_ranked` says that it was chosen among others."""
    working, result = result, restored(result, task.form)
    finished(result, result.model, task.rows)
    if (held_out := task.held_out) is not None:
        with carrying(lambda: result.model):
            finished(result, result.model, held_out.rows)
            is_used = (is_ranked or held_out.decides) and np.isfinite(result.objective)
            if is_used and result.validation == -np.inf:
                refuse_impossible(working.model, held_out.rows)
    _warn_unless_converged(working, task)
    return result


def _warn_unless_converged(result: Result, task: Task) -> None:
    """With `tol=None` the user asked for every round, so using them all is no surprise."""
    status, rows = result.status, task.rows
    as_asked = status == Status.MAX_ROUNDS and task.tol == -np.inf
    if status in (Status.CONVERGED, Status.STOPPED_EARLY) or as_asked:
        return
    message = f"The fit stopped with {status} after {int(result.rounds)} rounds. {status.message}"
    if status == Status.INVALID_MARGINAL:
        if (row := first_impossible(result.model, rows)) is not None:
            message += f" The first such row is {row}."
    elif status == Status.NO_UPDATE:
        message += (
            f" The last verdict was {Verdict(int(result.history.verdict[int(result.rounds) - 1]))}."
        )
    warn_caller(message)
