"""Many starts, fitted in batches."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_count, as_key, as_real
from blockem_jax.data.preparation.checking import cast, refuse_model
from blockem_jax.data.preparation.preparing import read_rows
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.sharded import Split
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.fitting.gradients import with_gradients
from blockem_jax.fitting.host import Callback, handed_over, host_loop, progress_bar
from blockem_jax.fitting.lanes import count_lanes, in_batches, keys_at, split_key
from blockem_jax.fitting.ranking import Marks, as_on_host, best, pick
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.rounds import begin, compiled_loop
from blockem_jax.fitting.starts import Starter
from blockem_jax.fitting.stopping import Change
from blockem_jax.fitting.task import (
    MAX_ROUNDS,
    PATIENCE,
    TOL,
    Task,
    leeway_for,
    read_task,
    refuse_host_options,
    require_model,
)
from blockem_jax.models.base import LatentModel
from blockem_jax.numerics.control import held_constant, is_traced, replace
from blockem_jax.programs.calls import program_with_static
from blockem_jax.programs.hosting import services_in
from blockem_jax.solvers.base import Solver
from blockem_jax.solvers.status import Status

MakeStart = Callable[[PRNGKeyArray], LatentModel]
RunBatch = Callable[[PRNGKeyArray, int], tuple[Result, Marks]]
RunAll = Callable[[PRNGKeyArray, int], tuple[Result, Marks | None]]


@under_any_mesh
def fit_restarts(
    family: Any,
    x: DataLike,
    n_components: int | Sequence[int] | None = None,
    *,
    n_restarts: int,
    key: PRNGKeyArray,
    solver: Solver | None = None,
    sample_weight: Numbers | None = None,
    labels: Numbers | None = None,
    max_rounds: int = MAX_ROUNDS,
    tol: float | Change | None = TOL,
    validation: DataLike | None = None,
    patience: int | None = PATIENCE,
    screen_rounds: int | None = None,
    keep_fraction: float = 0.25,
    callback: Callback | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    **init_options: Any,
) -> Result:
    """The `best` result of `n_restarts` fits to `x`, run in batches so that memory stays bounded.

        result = bem.fit_restarts(bem.Gaussian, x, 8, n_restarts=64, key=key)

    - `family`, `n_components` and any `init_options` go to `init`. In place of a family, give any
      traceable function from a key to a start.
    - `key`: restart i uses key i of `jax.random.split(key, n_restarts)`.
    - `screen_rounds`: every restart gets that many rounds, and only the best `keep_fraction` of
      them are fitted in full.
    - `mesh` spreads the restarts over its devices.
    - `solver`, `sample_weight`, `labels`, `max_rounds`, `tol`, `validation`, `patience`, `callback`
      and `progress` are as in `fit`.
    """
    began = time.perf_counter()
    keys = split_key(as_key(key), as_count(n_restarts, "n_restarts"))
    max_rounds = as_count(max_rounds, "max_rounds", least=0)
    chunk, keep = Chunk(x, sample_weight, labels), callback is not None or is_traced(keys)
    first, bound = keys_at(keys, 0), getattr(tol, "bound", tol)
    leeway = leeway_for(solver, validation, keys, patience, bound) if mesh is None else Leeway.NONE
    make_start, template, rows, form = _starts(
        family, chunk, n_components, init_options, first, keep, leeway
    )
    moving = read_task(template, Chunk(rows), solver, tol, validation, patience, keep, form=form)
    task = held_constant(moving.bare())
    n_kept = len(keys)
    if screen_rounds is not None:
        screen_rounds = min(as_count(screen_rounds, "screen_rounds"), max_rounds)
        n_kept = math.ceil(n_kept * as_real(keep_fraction, "keep_fraction", high=1, open_low=True))
    split = None if mesh is None else Split.over(mesh)
    singly = callback is not None or task.rules.eager or bool(services_in(task))
    if split is not None and (singly or not rows.source.is_local):
        raise ValueError(
            "A mesh spreads restarts over its devices, each with all the rows. That rules out "
            "streams, sharded rows, callbacks and timing."
        )
    lanes = 1 if singly else count_lanes(form.working(template), task, n_kept, split)
    traced = is_traced((keys, moving, template))

    def together(keys: PRNGKeyArray, n_rounds: int) -> tuple[Result, Marks]:
        starts = cast(held_constant(make_start(keys)), task.rows.dtype)
        result, marks = _fit_batch(task, starts, keys, n_rounds, max_rounds, split)
        return result if traced else as_on_host(result), marks

    def alone(keys: PRNGKeyArray, n_rounds: int) -> tuple[Result, Marks]:
        key = keys_at(keys, 0)
        run = begin(task, cast(make_start(key), task.rows.dtype), key)
        result = host_loop(moving, run, n_rounds, callback, False, began)
        return result, Marks.of(result)

    run_all: RunAll
    if traced:
        refuse_host_options(task, callback, progress)
        run_all = partial(_compiled_batches, together, lanes)
    else:
        run_all = partial(_host_batches, alone if lanes == 1 else together, lanes, progress)
    if screen_rounds is not None:
        # Survivors start over: that repeats a few rounds, but keeps no state for the others.
        result, marks = run_all(keys, screen_rounds)
        if marks is not None:
            result, _ = run_all(keys_at(keys, marks.order()[:n_kept]), max_rounds)
    else:
        result, _ = run_all(keys, max_rounds)
    if traced:
        return with_gradients(result, moving.bare(), template)
    if result.status == Status.INVALID_INPUT:
        refuse_model(form.restored(make_start(first)))
    return handed_over(result, moving, is_ranked=True)


def _starts(
    family: Any,
    chunk: Chunk,
    n_components: int | Sequence[int] | None,
    options: dict[str, Any],
    key: PRNGKeyArray,
    keep: bool,
    leeway: Leeway,
) -> tuple[MakeStart, Any, Rows, Form]:
    """The function from keys to starts, a model like them, the prepared data, and their form."""
    if callable(family) and not isinstance(family, type):
        if options:
            raise TypeError(
                f"Unexpected options {sorted(options)}: your function makes the starts."
            )
        first = require_model(family(key))
        rows = read_rows(first, chunk, keep=keep)

        def make_start(keys: PRNGKeyArray) -> LatentModel:
            return (jax.vmap(family) if keys.ndim else family)(keys)

        return make_start, first, rows, Form.of(first)
    starter = (
        family
        if isinstance(family, Starter)
        else Starter.of(family, chunk, n_components, keep, leeway, **options)
    )
    return starter.start, starter.template, starter.rows, starter.form


@program_with_static("capacity", "split", repeats="keys")
def _fit_batch(
    task: Task,
    starts: LatentModel,
    keys: PRNGKeyArray,
    n_rounds: ArrayLike,
    capacity: int,
    split: Split | None,
) -> tuple[Result, Marks]:
    lanes = jax.vmap(
        lambda start, key: compiled_loop(task, begin(task, start, key), n_rounds, capacity)
    )
    if split is None:
        results = lanes(starts, keys)
    else:
        results = split.everywhere(split.on_each(lanes, starts, keys))
    return pick(results), Marks.of(results)


def _compiled_batches(
    run_batch: RunBatch, lanes: int, keys: PRNGKeyArray, n_rounds: int
) -> tuple[Result, Marks]:
    batches = keys[in_batches(len(keys), lanes)]
    winners, marks = jax.lax.map(lambda keys: run_batch(keys, n_rounds), batches)
    return pick(winners), jax.tree.map(lambda leaf: leaf.ravel()[: len(keys)], marks)


def _host_batches(
    run_batch: RunBatch, lanes: int, progress: bool | None, keys: PRNGKeyArray, n_rounds: int
) -> tuple[Result, Marks | None]:
    """The best result, and every restart's marks unless the run was interrupted."""
    leader: list[Result] = []
    marks = []
    with progress_bar(progress, len(keys), "restart") as bar:
        try:
            for batch in in_batches(len(keys), lanes):
                result, batch_marks = run_batch(keys_at(keys, batch), n_rounds)
                leader = [best([*leader, result])]
                if result.status == Status.INTERRUPTED:
                    break
                marks.append(batch_marks)
                bar.update(min(lanes, len(keys) - bar.n))
            else:
                return leader[0], jax.tree.map(lambda *parts: np.hstack(parts)[: len(keys)], *marks)
        except KeyboardInterrupt:
            if not leader:
                raise
    return replace(leader[0], status=Status.INTERRUPTED), None
