"""McLachlan's (1987) bootstrap test of K components against one more."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from blockem_jax.data.covariates import COVARIATES, OUTCOMES, joined
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.preparation.schema import Leeway
from blockem_jax.data.registry import saveable
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.families.base import FamilyLike
from blockem_jax.fitting.lanes import count_lanes, in_batches, keys_at, split_key
from blockem_jax.fitting.ranking import Marks
from blockem_jax.fitting.rounds import advance, begin, conclude
from blockem_jax.fitting.search import search
from blockem_jax.fitting.starts import Starter
from blockem_jax.fitting.task import MAX_ROUNDS, Task, leeway_for, read_task
from blockem_jax.models.markov.model import Chain
from blockem_jax.models.mixture.form import can_widen
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.sampling import draw
from blockem_jax.numerics.control import is_traced, replace, take
from blockem_jax.programs.calls import program_with_static
from blockem_jax.programs.staging import Branch

# In nats over all the rows, which is far finer than the statistic varies.
_TOTAL_TOL = 0.02


@saveable
class RatioTest(eqx.Module):
    """What `likelihood_ratio_test` returns.

    - `statistic`: twice the log-likelihood that one more component gains on the data.
    - `replicates`: the same on each data set that was drawn; NaN where its fits failed.
    - `smaller`, `larger`: the two fits to the data.
    """

    statistic: Float[Array, ""]
    replicates: Float[Array, " replicates"]
    smaller: Mixture
    larger: Mixture

    @property
    def p_value(self) -> Float[Array, ""]:
        """The chance of so large a statistic, were the smaller model true."""
        larger, usable = self.replicates >= self.statistic, ~jnp.isnan(self.replicates)
        above, total = (1 + jnp.sum(own, dtype=self.statistic.dtype) for own in (larger, usable))
        return jnp.where(jnp.isnan(self.statistic), jnp.nan, above / total)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.statistic):
            return "RatioTest(<traced or batched>)"
        return (
            f"RatioTest({self.smaller.n_components} against {self.larger.n_components} components: "
            f"statistic {float(self.statistic):.5g}, p = {float(self.p_value):.3g})"
        )


@under_any_mesh
def likelihood_ratio_test(
    family: FamilyLike,
    x: DataLike,
    n_components: int,
    n_replicates: int = 99,
    *,
    key: PRNGKeyArray | None = None,
    n_restarts: int = 8,
    covariates: Any = None,
    **options: Any,
) -> RatioTest:
    """Whether `x` needs more than `n_components` of `family`. Returns a `RatioTest`.

        bem.likelihood_ratio_test(bem.Gaussian, x, 2).p_value

    It draws `n_replicates` data sets from the smaller fit, with the holes and `covariates` of `x`.
    Both sizes are fitted to each of them just as to `x`, from `n_restarts` starts. `key` seeds the
    draws and starts, and `options` go to `init`.
    """
    size, n_restarts = as_count(n_components, "n_components"), as_count(n_restarts, "n_restarts")
    keys = split_key(as_key(key), 1 + as_count(n_replicates, "n_replicates"))
    leeway = leeway_for(None, None, keys) & ~Leeway.COMPONENTS
    if isinstance(family, Chain):
        raise TypeError("likelihood_ratio_test takes mixtures, and no HiddenMarkov. Use sweep.")
    chunk = Chunk(joined(x, covariates))
    starter = Starter.of(family, chunk, size + 1, is_traced(keys), leeway, **options)
    rows, form = starter.rows, starter.form
    is_plain = rows.source.held.weights is None and rows.source.held.labels is None
    if not (rows.source.is_resident and is_plain and can_widen(starter.template)):
        raise ValueError(
            "likelihood_ratio_test needs rows in memory, with neither weights nor labels, and a "
            "family with no prior on a tied parameter."
        )
    larger = form.working(starter.template)
    even = np.r_[np.full(size, 1 / size), 0].astype(rows.dtype)
    task = read_task(starter.template, Chunk(rows), None, 0.0, form=form).bare()
    lanes = max(1, count_lanes(larger, task, 2 * n_restarts * len(keys)) // (2 * n_restarts))

    def fitted(null: Mixture, is_drawn: bool, places: np.ndarray) -> tuple[Array, Mixture]:
        own = keys_at(keys, places)
        return _both_sizes(task, larger, even, null, is_drawn, own, n_restarts)

    # The data itself fills a batch, so that one program serves.
    statistic, models = _on_host(fitted(larger, False, np.zeros(lanes, int)))
    null, alternative = (take(models, (0, place)) for place in (0, 1))
    batches = 1 + in_batches(len(keys) - 1, lanes)
    drawn = _on_host([fitted(null, True, places)[0] for places in batches])
    join = jnp.concatenate if is_traced(drawn) else np.concatenate
    smaller = starter.narrowed(size, size + 1).form.restored(null)
    observed, replicates = jax.device_put((statistic[0], join(drawn)[: len(keys) - 1]))
    return RatioTest(observed, replicates, smaller, form.restored(jax.device_put(alternative)))


def _on_host(tree: Any) -> Any:
    return tree if is_traced(tree) else jax.device_get(tree)


@program_with_static("n_restarts", repeats=2**10)
def _both_sizes(
    task: Task,
    template: Mixture,
    fewer: Array,
    null: Mixture,
    is_drawn: Array,
    keys: PRNGKeyArray,
    n_restarts: int,
) -> tuple[Array, Mixture]:
    """For each key's data set, the statistic and the two fits. The weights `fewer` end in a 0."""
    given = task.rows.values

    def replicate(key: PRNGKeyArray) -> tuple[Array, Mixture]:
        draw_key, start_key = jax.random.split(key)
        covariates = None if null.membership is None else given[COVARIATES]
        drawn = draw(null, draw_key, len(task.rows), covariates)
        drawn = drawn if covariates is None else {OUTCOMES: drawn, COVARIATES: covariates}
        values = jax.tree.map(lambda a, b: jnp.where(is_drawn & ~jnp.isnan(a), b, a), given, drawn)
        data = task.rows.edited(values=values).recounted()
        rows = replace(data, survey=template.schema.survey(data))
        own = task._replace(rows=rows, tol=_TOTAL_TOL / rows.total_weight)

        def restart(weights: Array, key: PRNGKeyArray, turn: Array) -> tuple[Mixture, Marks]:
            start = search(replace(template, weights=weights), rows, None, "mixed", key, turn)
            run, history = advance(own, begin(own, start, key), MAX_ROUNDS, 1, int(Branch.ALL))
            result = conclude(own, run, run.outcome, history)
            return result.model, Marks.of(result)

        def best(weights: Array) -> tuple[Array, Mixture]:
            starts = (
                jax.random.split(start_key, n_restarts),
                jnp.arange(n_restarts, dtype=jnp.int32),
            )
            fits, marks = jax.vmap(restart, (None, 0, 0))(weights, *starts)
            model, (demerits, objective) = take((fits, marks), marks.order()[0])
            total = objective * rows.total_weight - model.log_prior()
            return jnp.where(demerits < 2, total, jnp.nan), model

        totals, models = jax.vmap(best)(jnp.stack([fewer, template.weights]))
        return 2 * jnp.maximum(totals[1] - totals[0], 0), models

    return jax.vmap(replicate)(keys)
