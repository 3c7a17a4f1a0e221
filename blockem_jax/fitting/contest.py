"""Restarts in batches, and then moves that challenge the winner."""

import math
import time
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from blockem_jax.data.covariates import joined
from blockem_jax.data.options import as_count, as_key, as_real
from blockem_jax.data.preparation.checking import cast, refuse_model
from blockem_jax.data.preparation.preparing import read_rows
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.sharded import Split
from blockem_jax.data.streams import Chunk
from blockem_jax.fitting.chain_starts import ChainStarter, starter_for
from blockem_jax.fitting.gradients import with_gradients
from blockem_jax.fitting.host import handed_over, host_loop, progress_bar
from blockem_jax.fitting.lanes import count_lanes, in_batches, keys_at, split_key
from blockem_jax.fitting.moves.search import LEAST_GAIN, moved
from blockem_jax.fitting.ranking import Marks, best, pick
from blockem_jax.fitting.result import Result, as_on_host
from blockem_jax.fitting.rounds import begin, compiled_loop
from blockem_jax.fitting.starts import Starter, resident
from blockem_jax.fitting.task import (
    MAX_ROUNDS,
    Task,
    leeway_for,
    read_task,
    refuse_host_options,
    require_model,
)
from blockem_jax.models.base import LatentModel
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics.control import held_constant, is_traced, replace, when
from blockem_jax.programs.calls import program_with_static
from blockem_jax.programs.describing import is_own
from blockem_jax.programs.hosting import services_in
from blockem_jax.solvers.status import Status

MakeStart = Callable[[PRNGKeyArray, Any], LatentModel]
Turns = Int[Array | np.ndarray, " restarts"]

_MOVES = 16
# If this share of the restarts reach the best optimum, the problem is taken to be easy.
_AGREEING, _FEWEST_TO_AGREE = 0.75, 4


class Contest:
    """The arguments of `fit_restarts`, checked. Its models are in their working form."""

    def __init__(self, **given: Any) -> None:
        self.began, self.options = time.perf_counter(), types.SimpleNamespace(**given)
        own = self.options
        self.keys = keys = split_key(as_key(own.key), as_count(own.n_restarts, "n_restarts"))
        self.max_rounds = as_count(own.max_rounds, "max_rounds", least=0)
        self.moves = None if own.moves is None else as_count(own.moves, "moves", least=0)
        keep, bound = (
            own.callback is not None or is_traced(keys),
            getattr(own.tol, "bound", own.tol),
        )
        leeway = leeway_for(own.solver, own.validation, keys, own.patience, bound)
        self.make_start, self.template, rows, form, self.chains = _starts(
            own, keys, keep, leeway if own.mesh is None else Leeway.NONE
        )
        self.moving = read_task(
            self.template,
            Chunk(rows),
            own.solver,
            own.tol,
            own.validation,
            own.patience,
            keep,
            form=form,
        )
        self.task = task = held_constant(self.moving.bare())
        self.n_kept, self.screen_rounds = len(keys), None
        if own.screen_rounds is not None:
            self.screen_rounds = min(as_count(own.screen_rounds, "screen_rounds"), self.max_rounds)
            share = as_real(own.keep_fraction, "keep_fraction", high=1, open_low=True)
            self.n_kept = math.ceil(len(keys) * share)
        self.split = None if own.mesh is None else Split.over(own.mesh)
        singly = own.callback is not None or task.rules.eager or bool(services_in(task))
        if self.split is not None and (singly or not rows.source.is_local):
            raise ValueError(
                "A mesh spreads restarts over its devices, each with all the rows. That rules out "
                "streams, sharded rows, callbacks and timing."
            )
        self.working = form.working(cast(held_constant(self.template), rows.dtype))
        self.lanes = 1 if singly else count_lanes(self.working, task, self.n_kept, self.split)
        self.is_traced = is_traced((keys, self.moving, self.template))
        if self.is_traced:
            refuse_host_options(task, own.callback, own.progress)
        self.has_moves = isinstance(self.template, Mixture) or self.chains is not None
        if self.moves and not self.has_moves:
            kind = type(self.template).__name__
            raise TypeError(f"Only a Mixture has moves, or `HiddenMarkov.of`, not {kind}.")
        self.is_hard: Any = False

    def winner(self) -> Result:
        turns: Turns = np.arange(len(self.keys), dtype=np.int32)
        run_all = self._compiled_batches if self.is_traced else self._host_batches
        if self.screen_rounds is not None:
            # Survivors start over: that repeats a few rounds, but keeps no state for the others.
            result, marks = run_all(turns, self.screen_rounds)
            if marks is None:
                return result
            turns = marks.order()[: self.n_kept].astype(np.int32)
        result, marks = run_all(turns, self.max_rounds)
        if marks is None or not self.has_moves:
            return result
        xp = jnp if self.is_traced else np
        result = replace(result, gain_from_moves=xp.zeros((), self.task.rows.dtype))
        # A solver of the user's may keep constraints that moves know nothing of.
        if self.moves == 0 or (self.moves is None and not is_own(self.task.solver)):
            return result
        self.is_hard = self.moves is not None or ~_agree(marks, xp)
        return self.challenged(result, result.model, self.moves or _MOVES)

    def challenged(self, result: Result, seed: Any, patience: int) -> Result:
        """`result`, or a better fit that moves find from `seed`."""
        has_ended = (result.status == Status.CONVERGED) | (result.status == Status.SADDLE)
        # A user who allows few rounds wants no more work done.
        has_ended |= (result.status == Status.MAX_ROUNDS) & (self.max_rounds >= MAX_ROUNDS)
        if self.is_hard is False:
            return result
        try:
            return when(
                self.is_hard & has_ended, partial(self._moved, result, seed, patience), result
            )
        except KeyboardInterrupt:
            return replace(result, status=Status.INTERRUPTED)

    def _moved(self, result: Result, seed: Any, patience: int) -> Result:
        rows, turns = resident(self.task.rows), np.zeros(self.lanes, np.int32)
        key, is_sample = keys_at(self.keys, -1), len(rows) < len(self.task.rows)
        if self.chains is None:
            start, found = moved(seed, self.working, rows, key, patience, is_sample)
        else:
            start, found = self.chains.moved(seed, key, patience)

        def refitted() -> Result:
            # In every lane, so that the restarts' own program serves.
            rival, _ = self._fitted(
                lambda keys, _: _repeated(start, keys.shape), turns, self.max_rounds
            )
            mine, theirs = (
                r.objective if self.is_traced else np.asarray(r.objective) for r in (result, rival)
            )
            gain: Any = theirs - mine
            gain += result.gain_from_moves
            rival = replace(rival, gain_from_moves=gain)
            if not self.is_traced and rival.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            wins = (theirs > mine) & (rival.status != Status.STOPPED_EARLY)
            return when(wins, lambda: best([result, rival]), result)

        return when(found, refitted, result)

    def finished(self, result: Result) -> Result:
        """As the user gets it."""
        if self.is_traced:
            return with_gradients(result, self.moving.bare(), self.template)
        if result.status == Status.INVALID_INPUT:
            start = self.make_start(keys_at(self.keys, 0), np.int32(0))
            refuse_model(self.moving.form.restored(start))
        return handed_over(result, self.moving, is_ranked=True)

    def _fitted(self, make_start: MakeStart, turns: Turns, n_rounds: int) -> tuple[Result, Marks]:
        """The best of one batch, and the marks of all."""
        task, is_alone = self.task, self.lanes == 1 and not self.is_traced
        turns = turns[0] if is_alone else turns
        keys = keys_at(self.keys, turns)
        starts = cast(held_constant(make_start(keys, turns)), task.rows.dtype)
        if is_alone:
            run, callback = begin(task, starts, keys, is_one_of_many=True), self.options.callback
            result = host_loop(self.moving, run, n_rounds, callback, False, self.began)
            return result, Marks.of(result)
        result, marks = _fit_batch(task, starts, keys, n_rounds, self.max_rounds, self.split)
        return result if self.is_traced else as_on_host(result), marks

    def _compiled_batches(self, turns: Turns, n_rounds: int) -> tuple[Result, Marks]:
        batches = jnp.asarray(turns)[in_batches(len(turns), self.lanes)]
        winners, marks = jax.lax.map(
            lambda own: self._fitted(self.make_start, own, n_rounds), batches
        )
        return pick(winners), jax.tree.map(lambda leaf: leaf.ravel()[: len(turns)], marks)

    def _host_batches(self, turns: Turns, n_rounds: int) -> tuple[Result, Marks | None]:
        """The best result, and every restart's marks unless the run was interrupted."""
        leader: list[Result] = []
        marks = []
        with progress_bar(self.options.progress, len(turns), "restart") as bar:
            try:
                for batch in turns[in_batches(len(turns), self.lanes)]:
                    result, batch_marks = self._fitted(self.make_start, batch, n_rounds)
                    leader = [best([*leader, result])]
                    if result.status == Status.INTERRUPTED:
                        break
                    marks.append(batch_marks)
                    bar.update(min(self.lanes, len(turns) - bar.n))
                else:
                    return leader[0], jax.tree.map(
                        lambda *own: np.hstack(own)[: len(turns)], *marks
                    )
            except KeyboardInterrupt:
                if not leader:
                    raise
        return replace(leader[0], status=Status.INTERRUPTED), None


def _agree(marks: Marks, xp: Any) -> Any:
    merit = xp.where(marks.demerits == marks.demerits.min(), marks.merit, -np.inf)
    n_best = xp.sum(merit >= merit.max() - LEAST_GAIN)
    return n_best >= max(_FEWEST_TO_AGREE, math.ceil(_AGREEING * len(merit)))


def _repeated(model: Mixture, shape: tuple[int, ...]) -> Mixture:
    spread = jnp.broadcast_to if is_traced(model) else np.broadcast_to
    return jax.tree.map(lambda leaf: spread(leaf, shape + leaf.shape), model) if shape else model


def _starts(
    own: types.SimpleNamespace, keys: PRNGKeyArray, keep: bool, leeway: Leeway
) -> tuple[MakeStart, Any, Rows, Form, ChainStarter | None]:
    """The function from keys to starts, a model like them, the prepared data, their form, and
    what makes them if they are chains."""
    family, options, chunk = (
        own.family,
        own.init_options,
        Chunk(joined(own.x, own.covariates), own.sample_weight, own.labels),
    )
    if callable(family) and not isinstance(family, type):
        if options:
            raise TypeError(
                f"Unexpected options {sorted(options)}: your function makes the starts."
            )
        first = require_model(family(keys_at(keys, 0)))
        rows = read_rows(first, chunk, keep=keep)

        def make_start(keys: PRNGKeyArray, _turns: object) -> LatentModel:
            return (jax.vmap(family) if keys.ndim else family)(keys)

        return make_start, first, rows, Form.of(first), None
    starter = family
    if not isinstance(family, Starter | ChainStarter):
        starter = starter_for(family, chunk, own.n_components, keep, leeway, len(keys), **options)
    if len(keys) > 1 and starter.method == "kmeans" and "method" not in options:
        starter = starter._replace(method="mixed")
    chains = starter if isinstance(starter, ChainStarter) else None
    return starter.start, starter.template, starter.rows, starter.form, chains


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
