"""Finding the step to which each column was rounded, so that no density claims a finer detail."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from blockem_jax.data.rows import Data
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.data.tiles import fold
from blockem_jax.numerics.control import choose, replace
from blockem_jax.numerics.elementary import epsilon
from blockem_jax.numerics.merging import Statistics
from blockem_jax.numerics.records import Record

T = TypeVar("T")
Column = Float[Array, " dim"]
Known = tuple[Column, Column]  # a length and its error

# Even in float64, values have often been through float32, or been printed to seven digits.
_ERROR = 2 * float(np.finfo(np.float32).eps)
_FIRST_ROWS = 1024
# Any two values lie on a grid, and a few more may by chance.
_FEWEST_ROWS = 8
_MOST_PASSES, _EUCLID_STEPS = 24, 8
_MOST_UNTOLD = 0.02


class Grid(Record):
    step: Column | None  # 0 for a column that has none; None if no column has

    @classmethod
    def of(cls, rows: Data) -> "Grid":
        """A stream is judged by its sample."""
        rows = jax.lax.stop_gradient(rows)
        if not rows.source.is_resident:
            rows = rows.on(InMemory(rows.source.held, rows.dtype))
        some = rows.thinned(_FIRST_ROWS)
        values = jnp.where((some.dense_weights() > 0)[:, None], some.values, jnp.nan)
        values = jnp.concatenate([values, rows.stand_in[None]])
        off_centre = jnp.abs(values - jnp.nanmean(values, axis=0, keepdims=True))
        nearest = jnp.argmin(jnp.nan_to_num(off_centre, nan=jnp.inf), axis=0)
        anchor = jnp.take_along_axis(values, nearest[None], 0)[0]
        zero = jnp.zeros_like(anchor)
        guess = _settled(_Guess(anchor, zero + jnp.inf, zero, zero), some.recounted())
        # Most columns are ruled out by now. If all are, the other rows are never read.
        guess = guess if some is rows else _settled(guess, rows)
        enough = rows.total_weight >= _FEWEST_ROWS * jnp.minimum(rows.mean_weight, 1)
        return cls(jnp.where(enough & guess.is_open & jnp.isfinite(guess.step), guess.step, 0))

    @property
    def variance(self) -> Float[Array, "1 dim"] | None:
        """That of the error of rounding."""
        return None if self.step is None else self.step[None] ** 2 / 12

    @property
    def distance(self) -> Float[Array, "1 dim"] | float:
        """The mean size of that error."""
        return 0.0 if self.step is None else self.step[None] / 4

    def settled(self, is_blurred: Callable[[], bool], can_shed: bool) -> "Grid":
        """On the host. Steps that the dtype's own rounding has made are none of the data's.

        If it `can_shed` them, a grid without steps leaves programs no code for them.
        """
        if self.step is None:
            return self
        if not np.asarray(self.step).any():
            return Grid(None) if can_shed else self
        if not is_blurred():
            return self
        return Grid(None if can_shed else jax.device_put(np.zeros_like(self.step)))


def _is_grid(node: object) -> bool:
    return isinstance(node, Grid)


def without_grids(surveys: T) -> T:
    return jax.tree.map(lambda own: Grid(None) if _is_grid(own) else own, surveys, is_leaf=_is_grid)


def finest(surveys: T, earlier: T) -> T:
    """`surveys` with the finer step of each column, or none if it has had none."""

    def finer(own: PyTree, other: PyTree) -> PyTree:
        if not _is_grid(own) or own.step is None:
            return own
        return Grid(jnp.minimum(own.step, other.step))

    return jax.tree.map(finer, surveys, earlier, is_leaf=_is_grid)


class _Guess(NamedTuple):
    anchor: Column  # a value in the thick of the data
    step: Column  # infinite until a second value is seen
    doubt: Column  # the error of that step
    reach: Column  # as far from the anchor as it has been fitted

    @property
    def is_open(self) -> Bool[Array, " dim"]:
        return self.step > 8 * (self.doubt + 2 * _ERROR * jnp.abs(self.anchor))

    def miss(self, distance: Array) -> tuple[Array, Array]:
        """How far from the grid a value is, and how far rounding alone could put it."""
        like = jax.tree.map(lambda own: jnp.broadcast_to(own, distance.shape), self)
        count = jnp.round(distance / like.step)
        allowed = _ERROR * (2 * jnp.abs(like.anchor) + distance) + count * like.doubt
        return jnp.abs(distance - jnp.where(count > 0, count * like.step, 0)), allowed


class _Extremes(Statistics):
    """Distances from the anchor. A maximum of 0 means that there is none."""

    nearness: Column  # the inverse of the least that is off the grid
    farthest: Column  # at which the step is still known well enough to tell
    untold: Column  # the weight of the values beyond

    def merge(self, other: Self) -> Self:
        largest = jax.tree.map(jnp.maximum, self, other)
        return replace(largest, untold=self.untold + other.untold)

    def scale(self, factor: ArrayLike) -> Self:
        return self


def _common_step(old: Known, left_over: Known) -> Known:
    """The largest step that divides both, by Euclid's algorithm, as far as their errors allow."""

    def divided(_: int, pair: tuple[Known, Known]) -> tuple[Known, Known]:
        (large, large_doubt), (small, small_doubt) = pair
        count = jnp.round(large / small)
        rest, doubt = jnp.abs(large - count * small), large_doubt + count * small_doubt
        return choose(rest > doubt, (pair[1], (rest, doubt)), pair)

    _, found = jax.lax.fori_loop(0, _EUCLID_STEPS, divided, (old, left_over))
    count = jnp.round(old[0] / found[0])
    return choose(count * found[1] < found[0] / 2, (old[0] / count, old[1] / count), found)


def _settled(guess: _Guess, rows: Data) -> _Guess:
    """Each pass refines the step by the nearest value that is off the grid, until none is."""

    def improved(carried: tuple[_Guess, Array, Array]) -> tuple[_Guess, Array, Array]:
        guess, was_going, passes = carried

        def of_tile(values: Array, weights: Array) -> _Extremes:
            distance = jnp.abs(values - guess.anchor[None])
            miss, allowed = guess.miss(distance)
            tells = allowed < guess.step[None] / 4
            # On a grid, values repeat exactly. Ones that only come close are a narrow cluster.
            own = 4 * epsilon(values) * jnp.abs(guess.anchor)[None]
            allowed = jnp.where(distance < guess.step[None] / 2, own, allowed)
            nearness = jnp.where(tells & (miss > allowed), 1 / distance, 0)
            untold = jnp.sum(jnp.where(tells | jnp.isnan(values), 0, weights[:, None]), axis=0)
            return _Extremes(
                jnp.max(nearness, 0), jnp.max(jnp.where(tells, distance, 0), 0), untold
            )

        found = fold(of_tile, rows, 2 * rows.width)
        is_off, far = found.nearness > 0, found.farthest
        step, doubt = _common_step((guess.step, guess.doubt), guess.miss(1 / found.nearness))
        finer = _Guess(guess.anchor, step, doubt, jnp.zeros_like(step))
        count = jnp.round(far / guess.step)
        error = _ERROR * (2 * jnp.abs(guess.anchor) + far)
        sharper = _Guess(guess.anchor, far / count, error / count, far)
        going = was_going & (is_off | ((count > 0) & (far > guess.reach)))
        guess = choose(going, choose(is_off, finer, sharper), guess)
        # A few wild values may lie too far out to tell, but any step fits if most do.
        is_idle = was_going & ~going & (found.untold > _MOST_UNTOLD * rows.total_weight)
        guess = guess._replace(step=jnp.where(is_idle, 0, guess.step))
        return guess, going & guess.is_open, passes + 1

    first = guess, guess.is_open, jnp.int32(0)
    guess, going, _ = jax.lax.while_loop(
        lambda carried: jnp.any(carried[1]) & (carried[2] < _MOST_PASSES), improved, first
    )
    return guess._replace(step=jnp.where(going, 0, guess.step))
