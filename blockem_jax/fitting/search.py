"""The search for a start: centres on a sample of the rows, then a few rounds from them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families import constraints, protocols
from blockem_jax.families.base import Points
from blockem_jax.families.stacks import split
from blockem_jax.families.survey import overall_moments
from blockem_jax.fitting import kmeans
from blockem_jax.models.base import count_parameters
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import rebuilt
from blockem_jax.models.mixture.passes import full_pass
from blockem_jax.models.mixture.update import Update
from blockem_jax.models.mixture.weights import full_update
from blockem_jax.numerics import buckets
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.products import product

_FEWEST_SAMPLE_ROWS = 8192
_SAMPLE_ROWS_PER_COMPONENT = 64
_TRIAL_ROUNDS = 3
# A column that a few centres explain this well is discrete, and has no residual to scale by.
_DISCRETE = 1e-6
# In nats a row. Trials this close have found one start, and rounding must not pick its labels.
_TIE = 1e-4


def search(template: Mixture, rows: Rows, given: Array | None, method: str, key: Array) -> Mixture:
    size, first, live = template.n_components, template.groups[0], template.weights > 0
    sample_key, centre_key = jax.random.split(key)
    sample = _sample(rows, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COMPONENT * size), sample_key)
    weights = sample.dense_weights() / sample.total_weight
    centre, variance = overall_moments(protocols.points(first, sample.values), weights, full=False)
    centred = jnp.nan_to_num(protocols.points(first, sample.values) - centre[None]).T

    def cover(model: Mixture) -> Mixture:
        return covering_more(model, template, sample) if len(sample) < len(rows) else model

    broad = partial(_around, template, sample)
    if method == "given":
        # Each pass is centred on the means of the one before, which recovers their digits.
        model = cover(broad(jnp.tile(centre, (size, 1))))
        return _refine(model, rows, rows.labels if given is None else given, np.ones(3, bool))[0]

    anchors = None if rows.labels is None else _label_means(template, rows, centre)
    if method == "random":
        index = jax.random.choice(centre_key, len(sample), (size,), replace=False, p=weights)
        centres = protocols.points(
            first, take(sample.values, jnp.where(weights[index] > 0, index, jnp.argmax(weights)))
        )
        centres = jnp.where(jnp.isnan(centres), centre[None], centres)
        centres = kmeans.anchored(centres, None if anchors is None else centre[None] + anchors)
        model = broad(centres)
        if not all(a is b for a, b in zip(*map(jax.tree.leaves, (model, template)), strict=True)):
            return cover(model)
        labels = kmeans.nearest(centres - centre[None], centred, live)
        return cover(_refine(model, sample, labels, np.ones(1, bool), pseudo_row=True)[0])

    def trial(choice: tuple[Array, PRNGKeyArray]) -> tuple[Mixture, Array]:
        scaling, key = choice
        points = centred / scaling[:, None]
        fixed = None if anchors is None else anchors / scaling[None]
        centres = kmeans.kmeans(key, points, weights, live, fixed)
        labels, from_labels = kmeans.nearest(centres, points, live), np.arange(_TRIAL_ROUNDS) == 0
        return _refine(
            broad(centre[None] + centres * scaling[None]),
            sample,
            labels,
            from_labels,
            pseudo_row=True,
        )

    scalings = _scalings(centred, variance, weights, live, first.traits.shares_units)
    models, objectives = jax.lax.map(trial, (scalings, jax.random.split(centre_key, len(scalings))))
    scores = jnp.nan_to_num(objectives / sample.total_weight, nan=-jnp.inf)
    model = cover(take(models, jnp.argmax(scores >= jnp.max(scores) - _TIE)))
    if rows.labels is None:
        return model
    return _refine(model, rows, rows.labels, np.ones(2, bool))[0]


def covering_more(model: Mixture, template: Mixture, sample: Rows) -> Mixture:
    """`model` with room for outcomes that the `sample` lacks: half a row of the even `template`."""
    share = jnp.full_like(model.weights, 0.5 / len(sample))
    parts = zip(model.groups, template.groups, split(share, model.groups), strict=True)
    return rebuilt(model, model.weights, [constraints.for_unseen_rows(*own) for own in parts])


def _scalings(centred: Array, variance: Array, weights: Array, live: Array, alike: bool) -> Array:
    deviation = jnp.where(variance > 0, jnp.sqrt(variance), 1)
    if alike or len(variance) == 1:
        return jnp.full_like(deviation, jnp.sqrt(jnp.mean(deviation**2)))[None]
    # The overall deviation shrinks exactly those columns in which clusters lie far apart.
    residual = kmeans.residual_deviation(centred / deviation[:, None], weights, live)
    return jnp.stack([deviation, deviation * jnp.where(residual > _DISCRETE, residual, 1)])


def _around(template: Mixture, sample: Rows, centres: Points) -> Mixture:
    """Each stack around its centres, which are `points` of the first stack's kind."""
    first, groups = template.groups[0], []
    for group, own in zip(template.groups, split(centres, template.groups), strict=True):
        if group is not first:
            rows = kmeans.nearest(jnp.nan_to_num(protocols.points(first, sample.values)), own.T)
            own = jnp.nan_to_num(take(protocols.points(group, sample.values), rows))
        groups.append(constraints.constrained(group, group.around(own, sample)))
    return rebuilt(template, template.weights, groups)


def _label_means(template: Mixture, rows: Rows, centre: Array) -> Points:
    """Where the rows of each known label lie, less `centre`; NaN for a label that has none."""

    def totals(tile: Tile) -> TileOutput:
        members = jax.nn.one_hot(tile.labels, template.n_components, dtype=rows.dtype, axis=0)
        members *= tile.weights[None]
        offsets = jnp.nan_to_num(protocols.points(template.groups[0], tile.values) - centre[None])
        return TileOutput((product("kt,tp->kp", members, offsets), jnp.sum(members, axis=1)))

    total, count = scan_tiles(totals, rows, len(centre) + template.n_components).total
    return total / count[:, None]


def _sample(rows: Rows, most: int, key: PRNGKeyArray) -> Rows:
    """All the rows if they are few; else one from each of `most` strata of equal weight."""
    if len(rows) <= buckets.edge(most):
        rows = rows.thinned(len(rows))
        if rows.weights is None:
            return rows
        stand_in = take(rows.stand_in, None)
        return rows.edited(values=choose(rows.weights > 0, rows.values, stand_in))
    strata = jnp.arange(most, dtype=rows.dtype)
    positions = (strata + jax.random.uniform(key, (most,), rows.dtype)) / most
    if rows.source.held.weights is None:
        count = jnp.asarray(rows.source.n_given, jnp.int32)
        index = jnp.minimum((positions * count.astype(rows.dtype)).astype(jnp.int32), count - 1)
    else:
        index = kmeans.draw(rows.dense_weights(), positions)
    return rows.gathered(index).edited(weights=None).recounted()


def _refine(
    model: Mixture, rows: Rows, given: Any, use_given: np.ndarray, pseudo_row: bool = False
) -> tuple[Mixture, Array]:
    """One EM round for each entry of `use_given`, on the `given` assignments where it holds.

    Those are labels, or rows of responsibilities, which then serve in every round.
    """
    shares = given if given.ndim == 2 else None
    # A few short passes gain less from a second kernel than it takes to compile.
    is_brief = not buckets.is_large(len(rows), count_parameters(model))

    def em_round(model: Mixture, from_given: Array) -> tuple[Mixture, Array]:
        own = rows
        if shares is None:
            own = rows.edited(labels=jnp.where(from_given, given, -1))
            if rows.labels is not None:
                own = rows.edited(labels=jnp.where(rows.labels < 0, own.labels, rows.labels))
        seen, _ = full_pass(model, own, given=shares, careful=is_brief)
        statistics = seen.statistics
        if pseudo_row:
            live = split(model.weights > 0, model.groups)
            widened = tuple(
                choose(is_live, protocols.with_pseudo_row(group, sums, rows.mean_weight), sums)
                for group, sums, is_live in zip(model.groups, statistics.groups, live, strict=True)
            )
            statistics = statistics._replace(groups=widened)
        # A component that got no rows keeps one row's weight, so that it can still gain some.
        counts = jnp.where(statistics.counts == 0, rows.lightest, statistics.counts)
        counts = jnp.where(model.weights > 0, counts, 0)
        weights = full_update(counts) + 0 * counts  # NaN assignments must show
        stepped = Update(model, statistics, own, given=shares).maximise()
        return replace(stepped, weights=weights), seen.log_likelihood

    model, objectives = jax.lax.scan(em_round, model, jnp.asarray(use_given))
    return model, objectives[-1]
