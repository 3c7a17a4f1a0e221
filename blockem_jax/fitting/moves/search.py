"""The run of moves. Each is kept only if the objective rose.

Restarts must get every cluster right at once, where moves mend a few at a time. The idea is that of
Fritzke's breathing k-means (2020), and of split-and-merge EM (Ueda and others, 2000).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from blockem_jax.data.rows import Rows
from blockem_jax.families import protocols
from blockem_jax.families.survey import overall_moments
from blockem_jax.fitting.frames import Frame
from blockem_jax.fitting.moves.dropping import with_drops
from blockem_jax.fitting.moves.slots import Slots, settled
from blockem_jax.fitting.moves.splitting import planned_splits
from blockem_jax.fitting.rounds import Run, advance, begin
from blockem_jax.fitting.search import covering_more, refine, sample_of
from blockem_jax.fitting.task import Task
from blockem_jax.models.base import Scalar
from blockem_jax.models.mixture.health import are_scarce
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics.control import choose, lane_max, when
from blockem_jax.programs.calls import program_with_static
from blockem_jax.programs.staging import Branch
from blockem_jax.solvers.auto import DenseAuto
from blockem_jax.solvers.base import Count, Flag
from blockem_jax.solvers.status import has_failed

_FEWEST_SAMPLE_ROWS = 32_768
_SAMPLE_ROWS_PER_COMPONENT = 128
_COMPONENTS_PER_SPLIT, _FEWEST_SPLITS, _MOST_SPLITS = 4, 2, 12
_ROUNDS_AFTER_SPLITS, _ROUNDS_AFTER_DROPS = 6, 12
# A trial that comes this near the best, in nats a row, gets longer.
_CLOSE, _ROUNDS_IF_CLOSE = 3e-3, 40
_TOL = 5e-4
# In nats a row. Less may be no more than the same optimum, reached more closely.
LEAST_GAIN = 1e-4
# However well they go, there are at most this many times as many moves as may fail in a row.
_MOST_RUNS = 4


class _Progress(NamedTuple):
    step: Count  # 0 refits the start; then odd ones split, and even ones drop
    failures: Count  # in a row
    trial: Mixture
    best: Mixture
    objective: Scalar
    n_scarce: Count
    has_gained: Flag


@program_with_static("is_sample", repeats=_MOST_RUNS)
def moved(
    model: Mixture,
    template: Mixture,
    rows: Rows,
    key: PRNGKeyArray,
    patience: ArrayLike,
    is_sample: bool,
) -> tuple[Mixture, Flag]:
    """A start near a better optimum than `model`, and whether one was found on a sample of `rows`.

    It has the live components of `template`, of which `model` may have one more or one fewer. The
    search ends once `patience` moves in a row have failed.
    """
    most = max(_FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COMPONENT * model.n_components)
    sample_key, move_key = jax.random.split(key)
    sample = sample_of(rows, most, sample_key)
    found, has_gained = _search(model, template, sample, move_key, patience)
    is_part = is_sample or len(sample) < len(rows)
    return covering_more(found, template, sample) if is_part else found, has_gained


def _search(
    model: Mixture, template: Mixture, rows: Rows, key: PRNGKeyArray, patience: ArrayLike
) -> tuple[Mixture, Flag]:
    sizes = tuple(group.n_components for group in model.groups)
    n_spare = min(max(sum(sizes) // _COMPONENTS_PER_SPLIT, _FEWEST_SPLITS), _MOST_SPLITS)
    slots = Slots(sizes, n_spare)
    start, wanted = slots.widened(model), slots.widened(template).weights > 0
    if rows.labels is not None:
        rows = rows.edited(
            labels=jnp.where(rows.labels < 0, -1, jnp.asarray(slots.own)[rows.labels])
        )
    task = Task(*DenseAuto().configure(start, rows), rows, _TOL, None, False, None)
    plain, sphered = _standardised(model, rows)

    def next_step(now: _Progress) -> _Progress:
        is_splitting, own_key = now.step % 2 == 1, jax.random.fold_in(key, now.step)
        count_key, own_key = jax.random.split(own_key)

        def split() -> tuple[Mixture, Array]:
            count = jax.random.randint(count_key, (), 1, n_spare + 1, jnp.int32)
            is_aimed, points = now.failures % 3 < 2, choose(now.failures % 3 > 0, sphered, plain)
            return planned_splits(now.best, slots, rows, points, count, is_aimed, own_key)

        def dropped() -> Mixture:
            fewer = with_drops(trial, slots, rows, wanted)
            return choose(_is_full(fewer, wanted), settled(fewer, start, wanted), fewer)

        trial, labels = when(is_splitting, split, (now.trial, jnp.full(len(rows), -1, jnp.int32)))
        # A row of prior belief lets rows go where EM has made them all but impossible.
        trial, _ = refine(trial, rows, labels, np.ones(1, bool), pseudo_row=True)
        trial = when(~is_splitting, dropped, trial)
        trial = choose((now.step == 0) & _is_full(start, wanted), start, trial)
        n_rounds = jnp.where(is_splitting, _ROUNDS_AFTER_SPLITS, _ROUNDS_AFTER_DROPS)

        def spell(number: Array, run: Run) -> Run:
            is_close = ~is_splitting & (run.state.objective > now.objective - _CLOSE)
            length = jnp.where(number == 0, n_rounds, jnp.where(is_close, _ROUNDS_IF_CLOSE, 0))
            return advance(task, run, length, 1, int(Branch.ALL))[0]

        run = jax.lax.fori_loop(0, 2, spell, begin(task, trial, own_key))
        trial, objective = run.state.model, run.state.objective
        n_scarce = jnp.sum(are_scarce(trial, rows), dtype=jnp.int32)
        is_judged = ~is_splitting & (now.failures < patience)
        is_better = is_judged & _is_full(trial, wanted) & ~has_failed(run.outcome)
        is_better &= (objective > now.objective + LEAST_GAIN) & (n_scarce <= now.n_scarce)
        after = now._replace(step=now.step + 1, trial=trial)
        kept = after._replace(
            failures=0 * now.failures, best=trial, objective=objective, n_scarce=n_scarce
        )
        kept = kept._replace(has_gained=(now.step > 0) | ~_is_full(start, wanted))
        failed = (is_judged & (now.step > 0)).astype(jnp.int32)
        return choose(is_better, kept, after._replace(failures=now.failures + failed))

    def unfinished(now: _Progress) -> Flag:
        return lane_max((now.failures < patience) & (now.step <= 2 * _MOST_RUNS * patience))

    zero, worst = jnp.int32(0), jnp.full((), -jnp.inf, rows.dtype)
    first = _Progress(zero, zero, start, start, worst, zero + sum(sizes), jnp.array(False))
    last = jax.lax.while_loop(unfinished, next_step, first)
    return slots.narrowed(last.best), last.has_gained


def _is_full(wide: Mixture, wanted: Array) -> Flag:
    return jnp.sum(wide.weights > 0) == jnp.sum(wanted)


def _standardised(model: Mixture, rows: Rows) -> tuple[Array, Array]:
    """The rows as points, in units that no column's scale decides, and then also sphered."""
    family, weights = model.groups[0], rows.dense_weights()
    points = protocols.points(family, rows.values)
    centre, variance = overall_moments(points, weights, full=False)
    variance = 0 * variance + jnp.mean(variance) if family.traits.shares_units else variance
    frame, offsets = (
        Frame(jnp.sqrt(jnp.where(variance > 0, variance, 1))),
        jnp.nan_to_num(points - centre[None]),
    )
    return frame.into(offsets), frame.sphered(family, offsets, weights, True).into(offsets)
