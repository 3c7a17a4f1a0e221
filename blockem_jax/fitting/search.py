"""The search for a start: centres on a sample of the rows, then a few rounds from them."""

import enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.base import TileOutput
from blockem_jax.data.tiles import Tile, scan_tiles
from blockem_jax.families import constraints, protocols
from blockem_jax.families.base import Points
from blockem_jax.families.stacks import split
from blockem_jax.families.survey import overall_moments
from blockem_jax.fitting import kmeans
from blockem_jax.fitting.frames import Frame, column_scalings, tightest, without_tails
from blockem_jax.models.base import count_parameters
from blockem_jax.models.mixture.health import are_scarce
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import rebuilt
from blockem_jax.models.mixture.passes import Effort, full_pass
from blockem_jax.models.mixture.update import Update
from blockem_jax.models.mixture.weights import full_update
from blockem_jax.numerics import buckets
from blockem_jax.numerics.control import choose, replace, take
from blockem_jax.numerics.products import product

_FEWEST_SAMPLE_ROWS, _AMPLE_SAMPLE_ROWS = 8192, 32768
_FEWEST_ROWS_PER_COMPONENT, _SAMPLE_ROWS_PER_COMPONENT = 16, 64
_TRIAL_ROUNDS = 3
# A trial takes time in the square of the components. With more, a pilot chooses the one to run.
_MOST_COMPONENTS_FOR_TRIALS = 1024
# In nats a row. Trials this close have found one start, and rounding must not pick its labels.
_TIE = 1e-4


class Kind(enum.IntEnum):
    """How a trial finds its centres. Most are k-means, each in its own units."""

    DEVIATION = 0
    RESIDUAL = 1
    RAW = 2
    RANDOM = 3  # broad components on rows drawn at random
    SPHERED = 4
    DEALT = 5  # rows dealt at random, from which EM itself parts the components


# Restarts take these in turn, so that they do not all fail in the same way.
MIXED = np.array([0, 3, 4, 2, 5, 1, 4, 5], np.int32)


def search(
    template: Mixture, rows: Rows, given: Array | None, method: str, key: Array, turn: Array
) -> Mixture:
    """`method` is one of `init`'s, "given", or "mixed" for the kind of start whose `turn` it is."""
    size, first, live = template.n_components, template.groups[0], template.weights > 0
    sample_key, centre_key = jax.random.split(key)
    sample = sample_of(rows, _sample_rows(template), sample_key)
    points = protocols.points(first, sample.values)
    weights = sample.dense_weights() * protocols.information(first, sample.values)
    # XLA would spend seconds on folding even weights into constants, and say so.
    weights = jax.lax.optimization_barrier(weights / jnp.sum(weights))
    inliers = without_tails(points, weights) if first.traits.heavy_tailed else points
    centre, variance = overall_moments(inliers, weights, full=False)
    centred = jnp.nan_to_num(inliers - centre[None]).T

    def cover(model: Mixture) -> Mixture:
        return covering_more(model, template, sample) if len(sample) < len(rows) else model

    broad = partial(_around, template, sample)
    if method == "given":
        # Each pass is centred on the means of the one before, which recovers their digits.
        model = cover(broad(jnp.tile(centre, (size, 1))))
        return refine(model, rows, rows.labels if given is None else given, np.ones(3, bool))[0]

    anchors = None if rows.labels is None else _label_means(template, rows, centre)

    def drawn(key: PRNGKeyArray) -> Points:
        index = jax.random.choice(key, len(sample), (size,), replace=False, p=weights)
        centres = inliers[jnp.where(weights[index] > 0, index, jnp.argmax(weights))]
        centres = jnp.where(jnp.isnan(centres), centre[None], centres)
        return kmeans.anchored(centres, None if anchors is None else centre[None] + anchors)

    def is_placed(model: Mixture) -> bool:
        """Whether the family has an `around`. If not, only labels can part its components."""
        return not all(
            a is b for a, b in zip(*map(jax.tree.leaves, (model, template)), strict=True)
        )

    if method == "random":
        model = broad(centres := drawn(centre_key))
        if is_placed(model):
            return cover(model)
        labels = kmeans.nearest(centres - centre[None], centred, live)
        return cover(refine(model, sample, labels, np.ones(1, bool), pseudo_row=True)[0])

    scalings = column_scalings(centred, variance, weights, live, first.traits.shares_units)
    if size > _MOST_COMPONENTS_FOR_TRIALS and method != "mixed" and len(scalings) > 1:
        scalings = tightest(scalings, centred, weights, live, centre_key)[None]

    def trial(choice: tuple[Array, PRNGKeyArray]) -> tuple[Mixture, Array]:
        kind, key = choice
        own = jnp.where(kind >= Kind.RANDOM, 0, jnp.minimum(kind, len(scalings) - 1))
        frame = Frame(scalings[own])
        if method == "mixed" and anchors is None:
            frame = frame.sphered(first, centred.T, weights, kind == Kind.SPHERED)
        scaled = frame.into(centred.T).T
        centres = kmeans.kmeans(
            key, scaled, weights, live, None if anchors is None else frame.into(anchors)
        )
        if method == "mixed":
            centres = choose(kind == Kind.RANDOM, frame.into(drawn(key) - centre[None]), centres)
        model, labels = (
            broad(centre[None] + frame.out_of(centres)),
            kmeans.nearest(centres, scaled, live),
        )
        if method == "mixed":
            dealt = jax.random.randint(key, labels.shape, 0, jnp.sum(live), labels.dtype)
            labels = jnp.where(kind == Kind.DEALT, dealt, labels)
        from_labels = jnp.asarray(np.arange(_TRIAL_ROUNDS) == 0)
        from_labels &= (kind != Kind.RANDOM) | (not is_placed(model))
        return refine(model, sample, labels, from_labels, pseudo_row=True)

    if method == "mixed":
        model, _ = trial((jnp.asarray(MIXED)[turn % len(MIXED)], centre_key))
    else:
        kinds = jnp.arange(len(scalings), dtype=jnp.int32)
        models, objectives = jax.lax.map(trial, (kinds, jax.random.split(centre_key, len(kinds))))
        scores = jnp.nan_to_num(objectives / sample.total_weight, nan=-jnp.inf)
        # Rescaling can give many stray rows a component each, which scores well only at first.
        scarce = jax.vmap(lambda own: jnp.sum(are_scarce(own, sample), dtype=jnp.int32))(models)
        scores = jnp.where(
            scarce > jnp.min(scarce) + 1 + jnp.sum(live, dtype=jnp.int32) // 20, -jnp.inf, scores
        )
        model = take(models, jnp.argmax(scores >= jnp.max(scores) - _TIE))
    if rows.labels is None:
        return cover(model)
    return refine(cover(model), rows, rows.labels, np.ones(2, bool))[0]


def _sample_rows(template: Mixture) -> int:
    size = template.n_components
    each = max(_FEWEST_ROWS_PER_COMPONENT, 2 * template.groups[0].traits.least_rows)
    most = max(_AMPLE_SAMPLE_ROWS, each * size)
    return max(_FEWEST_SAMPLE_ROWS, min(_SAMPLE_ROWS_PER_COMPONENT * size, most))


def covering_more(model: Mixture, template: Mixture, sample: Rows) -> Mixture:
    """`model` with room for outcomes that the `sample` lacks: half a row of the even `template`."""
    share = jnp.full_like(model.weights, 0.5 / len(sample))
    parts = zip(model.groups, template.groups, split(share, model.groups), strict=True)
    return rebuilt(model, model.weights, [constraints.for_unseen_rows(*own) for own in parts])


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


def sample_of(rows: Rows, most: int, key: PRNGKeyArray) -> Rows:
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


def refine(
    model: Mixture, rows: Rows, given: Any, use_given: ArrayLike, pseudo_row: bool = False
) -> tuple[Mixture, Array]:
    """One EM round for each entry of `use_given`, on the `given` assignments where it holds.

    Those are labels, or rows of responsibilities, which then serve in every round.
    """
    shares = given if given.ndim == 2 else None
    effort = Effort.USUAL if buckets.is_large(len(rows), count_parameters(model)) else Effort.BRIEF
    if pseudo_row and model.n_components > kmeans.MANY_CENTRES:
        effort = Effort.ROUGH

    def em_round(model: Mixture, from_given: Array) -> tuple[Mixture, Array]:
        own = rows
        if shares is None:
            own = rows.edited(labels=jnp.where(from_given, given, -1))
            if rows.labels is not None:
                own = rows.edited(labels=jnp.where(rows.labels < 0, own.labels, rows.labels))
        seen, _ = full_pass(model, own, given=shares, effort=effort)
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
