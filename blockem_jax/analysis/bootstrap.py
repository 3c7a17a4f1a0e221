"""Standard errors and intervals, by refitting under resampled weights."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.analysis.printing import named_numbers
from blockem_jax.analysis.weighting import Weighting, WeightKind
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.covariates import joined
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_count, as_key, as_real
from blockem_jax.data.preparation.checking import cast, is_sound, refuse_model
from blockem_jax.data.preparation.preparing import refuse_rounded_model
from blockem_jax.data.registry import saveable
from blockem_jax.data.rows import Rows
from blockem_jax.data.sequences import SEQUENCE, has_steps
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.data.writing import as_html, as_text
from blockem_jax.families.stacks import normalise, split
from blockem_jax.fitting.lanes import count_lanes, in_batches, keys_at, split_key
from blockem_jax.fitting.rounds import advance, begin
from blockem_jax.fitting.task import MAX_ROUNDS, TOL, Task, leeway_for, read_task
from blockem_jax.models.base import LatentModel
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import rebuilt
from blockem_jax.models.mixture.passes import all_scores, careful_kernels
from blockem_jax.numerics.control import is_traced, pad_axes, replace, take
from blockem_jax.numerics.products import inner_products
from blockem_jax.programs.calls import program, program_with_static
from blockem_jax.programs.staging import (
    Branch,
)
from blockem_jax.solvers.base import Solver
from blockem_jax.solvers.status import Status, has_failed, warn_caller

_ALIGNMENT_ROWS = 4096
_FEWEST_SEQUENCES = 5
# A replicate differs from the fit by about half a nat for each parameter, over all the rows.
_TOTAL_TOL = 0.01


@saveable
class Bootstrap(eqx.Module):
    """What `bootstrap` returns. Its summaries are model-shaped, and leave out failed refits.

    - `model`: the fit that was resampled.
    - `replicates`: the refits, as one model with a leading axis, and components in the same order.
    - `status`: the `Status` of each refit.
    """

    model: Any
    replicates: Any
    status: Int[Array, " replicates"]

    def _values(self, statistic: Callable[[Any], PyTree] | None) -> Any:
        return self.replicates if statistic is None else jax.vmap(statistic)(self.replicates)

    def standard_error(self, statistic: Callable[[Any], PyTree] | None = None) -> Any:
        """That of each parameter, or of `statistic`, a traceable function of the model."""
        return _summary(self._values(statistic), self.status, None)

    def interval(
        self, level: float = 0.95, statistic: Callable[[Any], PyTree] | None = None
    ) -> tuple[Any, Any]:
        """The low and the high end of the percentile interval that covers a share `level`.

        `statistic` is as in `standard_error`.
        """
        tail = (1 - as_real(level, "level", high=1, open_low=True)) / 2
        values = self._values(statistic)
        return _summary(values, self.status, tail), _summary(values, self.status, 1 - tail)

    def table(self, level: float = 0.95, prefix: str = "") -> dict[str, list[Any]]:
        """One row for each number in the model, with its interval at this `level`.

        It is a dictionary of columns, which any dataframe library takes. Only names that start
        with `prefix` are kept, so "membership" gives the effects of covariates.
        """
        models = jax.device_get((self.model, self.standard_error(), *self.interval(level)))
        names = ("parameter", "estimate", "standard_error", "low", "high")
        rows = [
            (cells[0][0], *(value for _, value in cells))
            for cells in zip(*map(named_numbers, models), strict=True)
            if cells[0][0].startswith(prefix)
        ]
        if not rows:
            raise ValueError(f"No parameter has a name that starts with {prefix!r}.")
        return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))

    def __repr__(self) -> str:
        return "Bootstrap(<traced>)" if is_traced(self) else as_text(self.table())

    def _repr_html_(self) -> str:
        return as_html(self.table())


@program
def _summary(values: PyTree, status: Array, quantile: float | None) -> Any:
    """That quantile over the replicates that did not fail, or else their standard deviation."""

    def of_leaf(leaf: Array) -> Array:
        if not eqx.is_inexact_array(leaf):
            return leaf[0]
        leaf = jnp.where(pad_axes(has_failed(status), leaf), jnp.nan, leaf)
        if quantile is None:
            return jnp.nanstd(leaf, axis=0, ddof=1)
        return jnp.nanquantile(leaf, quantile, axis=0)

    return jax.tree.map(of_leaf, values)


@under_any_mesh
def bootstrap(
    model: LatentModel,
    data: DataLike,
    n_replicates: int = 200,
    *,
    key: PRNGKeyArray | None = None,
    solver: Solver | None = None,
    sample_weight: Numbers | None = None,
    weight_kind: WeightKind | None = None,
    labels: Numbers | None = None,
    covariates: Any = None,
    max_rounds: int = MAX_ROUNDS,
) -> Bootstrap:
    """Refit a fitted `model` on `n_replicates` resamples of `data`, many at a time.

        low, high = bem.bootstrap(result.model, x).interval(0.95)

    - `key` draws the resamples. Without one they are always the same.
    - `weight_kind` says what `sample_weight` holds: "counts" of repeated rows, or "sampling"
      weights, which stay with their rows. Whole numbers are counts unless it says otherwise.
    - `solver`, `labels`, `covariates` and `max_rounds` are as in `fit`.
    """
    keys = split_key(as_key(key), as_count(n_replicates, "n_replicates", least=2))
    chunk = Chunk(joined(data, covariates), sample_weight, labels)
    leeway = leeway_for(solver, None, keys)
    given = read_task(model, chunk, solver, TOL, None, None, is_traced(keys), leeway)
    if not given.rows.source.is_resident or given.rules.eager:
        raise ValueError("bootstrap needs the rows in memory, and a solver that is not timed.")
    numbers = given.rows.source.held.values[SEQUENCE] if has_steps(given.rows.stand_in) else None
    if (
        numbers is not None
        and not is_traced(numbers)
        and (most := np.max(numbers)) < _FEWEST_SEQUENCES - 1
    ):
        raise ValueError(
            f"bootstrap draws whole sequences, and needs {_FEWEST_SEQUENCES} or more, not "
            f"{most + 1}. Cut long ones into parts."
        )
    refuse_rounded_model(model, given.rows)
    task, model = given.bare(), cast(model, given.rows.dtype)
    start = given.form.working(model)
    if not is_traced(sound := is_sound(start)) and not sound:
        refuse_model(model)
    weighting = Weighting.of(task.rows, weight_kind)
    task = task._replace(rows=replace(task.rows, valid=task.rows.valid & weighting.is_known))
    batches = [
        keys_at(keys, own) for own in in_batches(len(keys), count_lanes(start, task, len(keys)))
    ]
    max_rounds = as_count(max_rounds, "max_rounds")
    parts = [_refits(task, start, batch, max_rounds, weighting.are_counts) for batch in batches]
    join = jnp.concatenate if is_traced(parts) else np.concatenate
    replicates, status = jax.tree.map(lambda *own: jax.device_put(join(own)[: len(keys)]), *parts)
    if not is_traced(status) and (odd := np.sum(np.asarray(status) != Status.CONVERGED)):
        message = f"{odd} of {len(keys)} replicates did not converge. See the bootstrap's `status`."
        warn_caller(message)
    return Bootstrap(model, given.form.restored(replicates, 1), status)


@program_with_static("are_counts", repeats="keys")
def _refits(
    task: Task, model: LatentModel, keys: PRNGKeyArray, max_rounds: int, are_counts: bool
) -> tuple[Any, Array]:
    def refit(key: PRNGKeyArray) -> tuple[LatentModel, Array]:
        draw_key, fit_key = jax.random.split(key)
        rows = task.rows.edited(weights=_resampled(task.rows, draw_key, are_counts)).recounted()
        tol = jnp.minimum(TOL, _TOTAL_TOL * rows.mean_weight / rows.total_weight)
        own = task._replace(rows=rows, tol=tol)
        run, _ = advance(own, begin(own, model, fit_key), max_rounds, 1, int(Branch.ALL))
        return _aligned(run.state.model, model, task.rows), run.outcome

    return jax.vmap(refit)(keys)


def _resampled(rows: Rows, key: PRNGKeyArray, are_counts: bool) -> Float[Array, " rows"]:
    if has_steps(rows.stand_in):
        return _by_sequence(rows, key, are_counts)
    if rows.source.held.weights is not None and are_counts:
        return jax.random.poisson(key, rows.dense_weights()).astype(rows.dtype)
    return _times_drawn(rows, key, rows.source.n_given) * rows.dense_weights()


def _by_sequence(rows: Rows, key: PRNGKeyArray, are_counts: bool) -> Float[Array, " rows"]:
    numbers, weights = rows.values[SEQUENCE], rows.dense_weights()
    if rows.source.held.weights is not None and are_counts:
        means = jnp.zeros_like(weights).at[numbers].max(weights)
        return jax.random.poisson(key, means).astype(rows.dtype)[numbers] * jnp.sign(weights)
    return _times_drawn(rows, key, jnp.max(numbers) + 1)[numbers] * weights


def _times_drawn(rows: Rows, key: PRNGKeyArray, count: Any) -> Float[Array, " rows"]:
    """How often each of the numbers under `count` comes up in as many draws."""
    picks = jax.random.randint(key, (len(rows),), 0, count)
    picks = jnp.where(jnp.arange(len(rows), dtype=jnp.int32) < count, picks, len(rows))
    return jnp.zeros(len(rows), rows.dtype).at[picks].add(1, mode="drop")


def _aligned(model: Any, reference: LatentModel, rows: Rows) -> LatentModel:
    """`model`, with each stack in the order that shares most rows with `reference`."""
    from optax.assignment import hungarian_algorithm  # here, since optax is slow to load

    if not isinstance(reference, Mixture) or rows.labels is not None:
        return model
    some = rows.thinned(_ALIGNMENT_ROWS)

    def shares(mixture: Mixture) -> list[Array]:
        scores = all_scores(careful_kernels(mixture), some.values)
        return split(
            jnp.sqrt(jnp.nan_to_num(normalise(scores, some.dense_weights())[0])), mixture.groups
        )

    weights, groups = [], []
    parts = zip(
        model.groups,
        split(model.weights, model.groups),
        split(reference.weights, reference.groups),
        shares(reference),
        shares(model),
        strict=True,
    )
    for group, own, was, wanted, found in parts:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            # Spare components must stay where they are, even beside one that has lost its rows.
            alike = (was > 0)[:, None] == (was > 0)[None]
            costs = jnp.where(alike, -inner_products(wanted, found), 1)
            places, matches = hungarian_algorithm(costs)
        order = matches[jnp.argsort(places)]
        weights.append(own[order])
        groups.append(take(group, order))
    model = rebuilt(model, jnp.concatenate(weights), groups)
    return replace(model, membership=model.membership and model.membership.against_first())
