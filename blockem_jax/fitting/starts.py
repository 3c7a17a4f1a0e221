"""`init`: a starting mixture, from the data alone or from given assignments."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from blockem_jax.data import arrays
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.rows import Rows, Summary
from blockem_jax.data.tiles import Tile
from blockem_jax.families.base import Family
from blockem_jax.families.gaussian.survey import overall_moments
from blockem_jax.families.kernel import Scores
from blockem_jax.fitting import kmeans
from blockem_jax.fitting.assignments import read_assignments, shares_from
from blockem_jax.models.mixture import Mixture
from blockem_jax.models.mixture_pass import sweep
from blockem_jax.models.mixture_weights import full_update
from blockem_jax.models.preparing import (
    already_prepared,
    place,
    refuse_model,
    refuse_rows,
    summarise,
)
from blockem_jax.numerics.control import choose, replace, take

_FEWEST_SAMPLE_ROWS = 8192
_SAMPLE_ROWS_PER_COMPONENT = 64
_TRIAL_ROUNDS = 3
# A column that a few centres explain this well is discrete, and has no residual to scale by.
_DISCRETE = 1e-6


def init(
    family: type[Family],
    x: Any,
    n_components: int,
    *,
    key: PRNGKeyArray | None = None,
    sample_weight: Any = None,
    method: Literal["kmeans", "random"] = "kmeans",
    labels: Any = None,
    responsibilities: Any = None,
    **options: Any,
) -> Mixture:
    """A starting mixture of `n_components` from `family`. Works under `jit` and `vmap`.

        start = bem.init(bem.Gaussian, x, 8, key=jax.random.key(0))

    - `method="kmeans"`: greedy k-means++ and a few Lloyd steps on a bounded sample, whatever the
      units of the columns.
    - `method="random"`: broad components at rows drawn at random.
    - `labels` (one integer a row) or `responsibilities` (rows by components): the M-step on those.

    Other keywords go to the family, such as a Gaussian's `min_variance`.
    """
    if method not in ("kmeans", "random"):
        raise ValueError(f"method must be 'kmeans' or 'random', not {method!r}.")
    n_components = as_count(n_components, "n_components")
    rows = rows_to_start(family, x, n_components, sample_weight)
    given = read_assignments(labels, responsibilities, len(rows), n_components, rows.dtype)
    options = {name: arrays.as_parameter(v, name) for name, v in options.items() if v is not None}
    model = _init(family, n_components, method, rows, as_key(key), given, options)
    refuse_model(model)
    return model


def rows_to_start(family: type[Family], x: Any, n_components: int, sample_weight: Any) -> Rows:
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError(f"family must be a class such as Gaussian, not {family!r}.")
    if isinstance(x, Rows):
        rows = already_prepared(x, sample_weight)
    else:
        given = family.read(x, "x")
        dtype = arrays.float_type(given)
        values = place(given, dtype, "x")
        weights = arrays.as_weights(sample_weight, len(values), dtype)
        rows = Rows(values, weights, _summarise(family.supports, values, weights, dtype))
        refuse_rows(family.supports, rows, given, "x")
        arrays.refuse_rounded_columns(given, dtype)
    if len(rows) < n_components:
        raise ValueError(
            f"x has {len(rows)} rows, fewer than n_components, {n_components}. "
            "Use more rows or fewer components."
        )
    return rows


_summarise = jax.jit(summarise, static_argnames=("supports", "dtype"))


@partial(jax.jit, static_argnames=("family", "size", "method"))
def _init(
    family: type[Family],
    size: int,
    method: str,
    rows: Rows,
    key: PRNGKeyArray,
    given: Array | None,
    options: dict[str, Array],
) -> Mixture:
    sample_key, centre_key = jax.random.split(key)
    sample = _sample(rows, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COMPONENT * size), sample_key)
    values, weights = sample.values, sample.dense_weights() / sample.summary.total_weight

    def broad(centres: Float[Array, "components dim"]) -> Mixture:
        even = jnp.full(size, 1 / size, rows.dtype)
        return Mixture(even, family.around(centres, sample, **options))

    if given is not None:
        model = broad(jnp.broadcast_to(sample.summary.stand_in[None], (size, values.shape[1])))
        # Each pass is centred on the means of the one before, which recovers their digits.
        return _refine(model, rows, given, np.ones(3, bool), soften=False)[0]
    if method == "random":
        index = jax.random.choice(centre_key, len(values), (size,), replace=False, p=weights)
        return broad(choose(weights[index] > 0, values[index], sample.summary.stand_in[None]))

    centre, variance = overall_moments(sample, full=False)
    centred = (values - centre[None]).T
    deviation = jnp.where(variance > 0, jnp.sqrt(variance), 1)
    if family.shares_units or len(centre) == 1:
        scalings = jnp.full_like(deviation, jnp.sqrt(jnp.mean(deviation**2)))[None]
    else:
        # The overall deviation shrinks exactly those columns in which clusters lie far apart.
        residual = kmeans.residual_deviation(centred / deviation[:, None], weights, size)
        scalings = jnp.stack([deviation, deviation * jnp.where(residual > _DISCRETE, residual, 1)])

    def trial(choice: tuple[Array, PRNGKeyArray]) -> tuple[Mixture, Array]:
        scaling, key = choice
        points = centred / scaling[:, None]
        centres = kmeans.kmeans(key, points, weights, size)
        model = broad(centre[None] + centres * scaling[None])
        from_labels = np.arange(_TRIAL_ROUNDS) == 0
        return _refine(model, sample, kmeans.nearest(centres, points), from_labels, soften=True)

    models, objectives = jax.lax.map(trial, (scalings, jax.random.split(centre_key, len(scalings))))
    return take(models, jnp.argmax(jnp.nan_to_num(objectives, nan=-jnp.inf)))


def _sample(rows: Rows, most: int, key: PRNGKeyArray) -> Rows:
    """All the rows if they are few; else one from each of `most` strata of equal weight."""
    if len(rows) <= most:
        if rows.weights is None:
            return rows
        return replace(
            rows, values=choose(rows.weights > 0, rows.values, rows.summary.stand_in[None])
        )
    strata = jnp.arange(most, dtype=rows.dtype)
    positions = (strata + jax.random.uniform(key, (most,), rows.dtype)) / most
    if rows.weights is None:
        index = jnp.minimum((positions * len(rows)).astype(jnp.int32), len(rows) - 1)
    else:
        index = kmeans.draw(rows.weights, positions)
    values = rows.values[index]
    return Rows(values, None, Summary.of(values, None, rows.dtype))


def _refine(
    model: Mixture, rows: Rows, given: Array, use_given: np.ndarray, soften: bool
) -> tuple[Mixture, Array]:
    """One EM round for each entry of `use_given`, on the `given` assignments where it holds."""
    rows = replace(rows, summary=replace(rows.summary, survey=model.survey(rows)))

    def em_round(model: Mixture, from_given: Array) -> tuple[Mixture, Array]:
        def assign(tile: Tile, shares: Scores) -> Scores:
            return jnp.where(
                from_given, shares_from(tile.beside, tile.weights, len(shares)), shares
            )

        seen, _ = sweep(model.weights, model.groups, rows, assign=assign, beside=given)
        statistics = seen.statistics
        if soften:
            softened = model.components.soften(statistics.groups[0], rows.summary.mean_weight)
            statistics = statistics._replace(groups=(softened,))
        # A component that got no rows keeps one row's weight, so that it can still gain some.
        weights = full_update(
            jnp.where(statistics.counts > 0, statistics.counts, rows.summary.lightest)
        )
        return replace(model.m_step(statistics, rows), weights=weights), seen.log_likelihood

    model, objectives = jax.lax.scan(em_round, model, jnp.asarray(use_given))
    return model, objectives[-1]
