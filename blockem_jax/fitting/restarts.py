"""Many starts, and the choice among their results."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.rows import Rows
from blockem_jax.families.base import Family
from blockem_jax.fitting import fit as fitting
from blockem_jax.fitting.host import Callback, host_loop, progress_bar, warn_unless_converged
from blockem_jax.fitting.result import Result
from blockem_jax.fitting.rounds import begin
from blockem_jax.fitting.starts import init, rows_to_start
from blockem_jax.fitting.status import Status, has_failed
from blockem_jax.models.base import LatentModel
from blockem_jax.models.preparing import cast, refuse_model
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced, replace, take
from blockem_jax.solvers.base import Solver

MakeStart = Callable[[PRNGKeyArray], LatentModel]


def best(results: Result | Sequence[Result]) -> Result:
    """The best of a batch or a list of results.

    Failed runs are dropped, and so are those with a spike on a handful of rows if any run has
    none. The highest objective wins. If every run failed, the one returned says why.
    """
    if not isinstance(results, Result):
        if not results:
            raise ValueError("best needs at least one result.")
        marks = [(result.status, result.spiked, result.objective) for result in results]
        index = _winner(
            *(jnp.stack([jnp.asarray(v) for v in column]) for column in zip(*marks, strict=True))
        )
        if not is_traced(index):
            return results[int(index)]
        results = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    if jnp.ndim(results.objective) != 1:
        raise ValueError(
            "best needs results with one batch axis, as vmap over fit gives, but the objective "
            f"has shape {jnp.shape(results.objective)}."
        )
    winner = _pick(results)
    if is_traced(winner):
        return winner
    history = jax.tree.map(
        lambda leaf: jax.device_put(np.asarray(leaf)[: int(winner.rounds)]), winner.history
    )
    return replace(winner, status=Status(int(winner.status)), history=history)


@jax.jit
def _winner(status: Array, spiked: Array, objective: Array) -> Int[Array, ""]:
    demerits = jnp.where(has_failed(status), 2, spiked.astype(jnp.int32))
    least = jnp.finfo(objective.dtype).min
    merit = jnp.nan_to_num(objective, nan=least, neginf=least)
    return jnp.argmax(jnp.where(demerits == jnp.min(demerits), merit, -jnp.inf))


@jax.jit
def _pick(results: Result) -> Result:
    return take(results, _winner(results.status, results.spiked, results.objective))


def fit_restarts(
    family: type[Family] | MakeStart,
    x: Any,
    n_components: int | None = None,
    *,
    n_restarts: int,
    key: PRNGKeyArray,
    solver: Solver | None = None,
    sample_weight: Any = None,
    max_rounds: int = fitting.MAX_ROUNDS,
    tol: float | None = fitting.TOL,
    callback: Callback | None = None,
    progress: bool | None = None,
    **init_options: Any,
) -> Result:
    """The `best` of `n_restarts` fits, run in batches so that memory stays bounded.

        result = bem.fit_restarts(bem.Gaussian, x, 8, n_restarts=64, key=key)

    Restart i sets out from `init` with key i of `jax.random.split(key, n_restarts)`. In place of
    a family, give any traceable function from such a key to a start. The options are those of
    `fit` and `init`.
    """
    began = time.perf_counter()
    keys = jax.random.split(as_key(key), as_count(n_restarts, "n_restarts"))
    solver, bound = fitting.as_solver(solver), fitting.as_tol(tol)
    max_rounds = as_count(max_rounds, "max_rounds", least=0)
    make_start = _start_maker(family, x, n_components, sample_weight, init_options)
    template = jax.tree.map(
        lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(make_start, keys[0])
    )
    rows = fitting.rows_to_fit(template, x, sample_weight)
    lanes = 1 if callback is not None else _lanes(template, rows, len(keys))
    # The last batch repeats some keys, so that every batch has one shape.
    batches = keys[np.arange(-(-len(keys) // lanes) * lanes).reshape(-1, lanes) % len(keys)]

    def starts_for(keys: PRNGKeyArray) -> LatentModel:
        return cast(jax.vmap(make_start)(keys), rows.dtype)

    def best_of(keys: PRNGKeyArray) -> Result:
        return _best_of_batch(solver, starts_for(keys), rows, bound, keys, max_rounds)

    def alone(keys: PRNGKeyArray) -> Result:
        run = begin(solver, cast(make_start(keys[0]), rows.dtype), rows, bound, keys[0])
        return host_loop(solver, run, rows, max_rounds, callback, False, began)

    if is_traced((keys, rows, solver, bound)) or is_traced(starts_for(batches[0])):
        fitting.refuse_host_options(callback, progress)
        return _pick(jax.lax.map(best_of, batches))
    result = _host_restarts(
        alone if lanes == 1 else lambda keys: best(take(best_of(keys), None)), batches, progress
    )
    if result.status == Status.INVALID_INPUT:
        refuse_model(make_start(keys[0]))
    fitting.refuse_rounded_fit(result.model, x, rows)
    warn_unless_converged(result, rows, tol)
    return result


def _start_maker(
    family: Any, x: Any, n_components: int | None, sample_weight: Any, options: dict[str, Any]
) -> MakeStart:
    if isinstance(family, type) or not callable(family):
        size = as_count(n_components, "n_components")
        rows = rows_to_start(family, x, size, sample_weight)
        return lambda key: init(family, rows, size, key=key, **options)
    if options:
        raise TypeError(
            f"Unexpected options {sorted(options)}: your own function makes the starts."
        )
    return family


def _lanes(model: LatentModel, rows: Rows, n_restarts: int) -> int:
    """How many restarts to run at once, in batches of even size."""
    n_parameters = sum(np.size(leaf) for leaf in jax.tree.leaves(model))
    numbers = 3 * model.least_data * len(rows) + 16 * n_parameters
    most = hardware.lanes_at_once(numbers * rows.dtype.itemsize)
    return -(-n_restarts // -(-n_restarts // most))


@partial(jax.jit, static_argnames="max_rounds")
def _best_of_batch(
    solver: Solver, starts: LatentModel, rows: Rows, tol: Any, keys: PRNGKeyArray, max_rounds: int
) -> Result:
    def one(start: LatentModel, key: PRNGKeyArray) -> Result:
        return fitting.compiled_loop(solver, begin(solver, start, rows, tol, key), rows, max_rounds)

    return _pick(jax.vmap(one)(starts, keys))


def _host_restarts(
    run_batch: Callable[[PRNGKeyArray], Result], batches: PRNGKeyArray, progress: bool | None
) -> Result:
    leader: list[Result] = []
    with progress_bar(progress, batches.size, "restart") as bar:
        try:
            for keys in batches:
                result = run_batch(keys)
                leader = [best([*leader, result])]
                if result.status == Status.INTERRUPTED:
                    break
                bar.update(len(keys))
            else:
                return leader[0]
        except KeyboardInterrupt:
            if not leader:
                raise
    return replace(leader[0], status=Status.INTERRUPTED)
