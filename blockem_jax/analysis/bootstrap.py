"""Standard errors and intervals, by refitting under resampled weights."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from blockem_jax.analysis.printing import as_text, named_numbers
from blockem_jax.data.options import as_count, as_key, as_real
from blockem_jax.data.rows import Rows, Summary
from blockem_jax.families.stacks import normalise, split
from blockem_jax.fitting.restarts import count_lanes, in_batches
from blockem_jax.fitting.rounds import advance, begin
from blockem_jax.fitting.status import ConvergenceWarning, Status, has_failed
from blockem_jax.fitting.task import MAX_ROUNDS, TOL, Task, read_task
from blockem_jax.models.base import LatentModel
from blockem_jax.models.checking import cast, refuse_model
from blockem_jax.models.mixture import Mixture
from blockem_jax.models.mixture_pass import all_scores, careful_kernels
from blockem_jax.numerics.control import choose, is_traced, pad_axes, replace, take
from blockem_jax.numerics.products import inner_products
from blockem_jax.solvers.base import Solver

_ALIGNMENT_ROWS = 4096
# A replicate differs from the fit by about half a nat for each parameter, over all the rows.
_TOTAL_TOL = 0.01


class Bootstrap(eqx.Module):
    """Refits of `model`. The summaries are model-shaped, and leave out those that failed."""

    model: Any
    replicates: Any  # with a leading axis, and components in the order of `model`'s
    status: Int[Array, " replicates"]

    def _values(self, statistic: Any) -> Any:
        return self.replicates if statistic is None else jax.vmap(statistic)(self.replicates)

    def standard_error(self, statistic: Any = None) -> Any:
        """Of each parameter, or of a traceable function of the model."""
        return _summary(self._values(statistic), self.status, None)

    def interval(self, level: float = 0.95, statistic: Any = None) -> tuple[Any, Any]:
        """The low and the high end of the percentile interval."""
        tail = (1 - as_real(level, "level", high=1, open_low=True)) / 2
        values = self._values(statistic)
        return _summary(values, self.status, tail), _summary(values, self.status, 1 - tail)

    def table(self, level: float = 0.95) -> dict[str, list[Any]]:
        """One row for each number in the model, as columns that a dataframe library takes."""
        models = jax.device_get((self.model, self.standard_error(), *self.interval(level)))
        names = ("parameter", "estimate", "standard_error", "low", "high")
        rows = [
            (cells[0][0], *(value for _, value in cells))
            for cells in zip(*map(named_numbers, models), strict=True)
        ]
        return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))

    def __repr__(self) -> str:
        return "Bootstrap(<traced>)" if is_traced(self) else as_text(self.table())


@jax.jit
def _summary(values: Any, status: Array, quantile: float | None) -> Any:
    """That quantile over the replicates that did not fail, or else their standard deviation."""

    def of_leaf(leaf: Array) -> Array:
        if not eqx.is_inexact_array(leaf):
            return leaf[0]
        leaf = jnp.where(pad_axes(has_failed(status), leaf), jnp.nan, leaf)
        if quantile is None:
            return jnp.nanstd(leaf, axis=0, ddof=1)
        return jnp.nanquantile(leaf, quantile, axis=0)

    return jax.tree.map(of_leaf, values)


def bootstrap(
    model: LatentModel,
    data: Any,
    n_replicates: int = 200,
    *,
    key: PRNGKeyArray | None = None,
    solver: Solver | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    max_rounds: int = MAX_ROUNDS,
) -> Bootstrap:
    """Refit a fitted `model` on `n_replicates` resamples of the rows, many at a time.

        low, high = bem.bootstrap(result.model, x).interval(0.95)

    Sample weights that are all whole numbers count as repeated rows. Others stay with their rows.
    """
    keys = jax.random.split(as_key(key), as_count(n_replicates, "n_replicates", least=2))
    task = read_task(model, data, solver, sample_weight, TOL, labels=labels)
    if task.rows.feed is not None or task.solver.is_eager:
        raise ValueError("bootstrap needs the rows in memory, and a solver that is not timed.")
    model = cast(model, task.rows.dtype)
    refuse_model(model)
    lanes = count_lanes(model, task, len(keys))
    batches = in_batches(keys, lanes)
    parts = [_refits(task, model, batch, as_count(max_rounds, "max_rounds")) for batch in batches]
    replicates, status = jax.tree.map(lambda *own: jnp.concatenate(own)[: len(keys)], *parts)
    if not is_traced(status) and (odd := int(jnp.sum(status != Status.CONVERGED))):
        message = f"{odd} of {len(keys)} replicates did not converge. See the bootstrap's `status`."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Bootstrap(model, replicates, status)


@jax.jit
def _refits(
    task: Task, model: LatentModel, keys: PRNGKeyArray, max_rounds: int
) -> tuple[Any, Array]:
    def refit(key: PRNGKeyArray) -> tuple[LatentModel, Array]:
        draw_key, fit_key = jax.random.split(key)
        rows, weights = task.rows, _resampled(task.rows, draw_key)
        summary = Summary.of(rows.values, weights, rows.dtype)
        summary = replace(
            summary, survey=rows.summary.survey, valid=summary.valid & rows.summary.valid
        )
        tol = jnp.minimum(TOL, _TOTAL_TOL * summary.mean_weight / summary.total_weight)
        own = task._replace(rows=replace(rows, weights=weights, summary=summary), tol=tol)
        run, _ = advance(own, begin(own, model, fit_key), max_rounds, 1)
        return _aligned(run.state.model, model, rows), run.status

    return jax.vmap(refit)(keys)


def _resampled(rows: Rows, key: PRNGKeyArray) -> Float[Array, " rows"]:
    picks = jax.random.randint(key, (len(rows),), 0, len(rows))
    counts = jnp.zeros(len(rows), rows.dtype).at[picks].add(1)
    if rows.weights is None:
        return counts
    repeats = jax.random.poisson(key, rows.weights).astype(rows.dtype)
    return choose(jnp.all(rows.weights == jnp.round(rows.weights)), repeats, counts * rows.weights)


def _aligned(model: Any, reference: LatentModel, rows: Rows) -> LatentModel:
    """`model`, with each stack in the order that shares most rows with `reference`."""
    from optax.assignment import hungarian_algorithm  # here, since optax is slow to load

    if not isinstance(reference, Mixture) or rows.labels is not None:
        return model
    some = rows.thinned(_ALIGNMENT_ROWS)

    def shares(mixture: Mixture) -> list[Array]:
        scores = all_scores(careful_kernels(mixture.weights, mixture.groups), some.values)
        return split(
            jnp.sqrt(jnp.nan_to_num(normalise(scores, some.dense_weights())[0])), mixture.groups
        )

    weights, groups = [], []
    parts = zip(
        model.groups,
        split(model.weights, model.groups),
        shares(reference),
        shares(model),
        strict=True,
    )
    for group, own, wanted, found in parts:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            places, matches = hungarian_algorithm(-inner_products(wanted, found))
        order = matches[jnp.argsort(places)]
        weights.append(own[order])
        groups.append(take(group, order))
    return model.rebuilt(jnp.concatenate(weights), groups)
