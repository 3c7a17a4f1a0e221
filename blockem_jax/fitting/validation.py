"""Early stopping on held-out data."""

from typing import NamedTuple, NoReturn

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from blockem_jax.data.options import NEVER
from blockem_jax.data.preparation.preparing import read_shaped
from blockem_jax.data.preparation.schema import Form
from blockem_jax.data.rows import Rows
from blockem_jax.data.streams import Chunk, DataLike
from blockem_jax.models.base import LatentModel, Scalar, first_impossible
from blockem_jax.numerics.control import choose, is_traced, replace
from blockem_jax.solvers.base import Flag, State


def read_validation(
    model: LatentModel, validation: DataLike, rows: Rows, form: Form, keep: bool = False
) -> Rows:
    """Held-out data, to go with the training `rows` and their `form`."""
    try:
        keep = keep or is_traced(rows)
        held, _ = read_shaped(model, Chunk(validation), form.leeway, dtype=rows.dtype, keep=keep)
        # A model without names of its own takes columns by position.
        for own, other in zip(
            *(r.origin.headers if r.origin else () for r in (held, rows)), strict=False
        ):
            if own and other and own.names and other.names and own.names != other.names:
                raise ValueError(
                    f"Its columns are {list(own.names)}, and the data's {list(other.names)}. Give "
                    "both the same columns, in the same order."
                )
    except (TypeError, ValueError) as error:
        raise type(error)(f"In validation: {error}") from None
    return held


def refuse_impossible(model: LatentModel, held: Rows) -> NoReturn:
    """For a score of -inf, by which no model can be chosen."""
    row = first_impossible(model, held)
    raise ValueError(
        f"In validation: {'Some row' if row is None else row.capitalize()} is impossible under the "
        "fitted model, most likely for a value that no training row has. Give the family a "
        "prior, such as Beta(2, 2) or Dirichlet(2), or move that row to the training data."
    )


class HeldOut(NamedTuple):
    rows: Rows
    patience: ArrayLike

    @property
    def decides(self) -> Flag:
        """Whether the scores can stop the fit, or are only recorded."""
        return jnp.asarray(self.patience) < NEVER

    def score(self, model: LatentModel) -> Scalar:
        """The log-likelihood per unit of weight. Nothing uses the statistics, so none are made."""
        return model.engine.expect(self.rows).log_likelihood / self.rows.total_weight


class Watch(NamedTuple):
    """The state that has scored best on the held-out rows so far."""

    best: State
    best_score: Scalar
    latest_score: Scalar
    rounds_since: Int[Array, ""]

    @classmethod
    def of(cls, state: State, held_out: HeldOut) -> "Watch":
        score = held_out.score(state.model)
        return cls(replace(state, memory=None), score, score, jnp.int32(0))

    def after(self, state: State, held_out: HeldOut) -> tuple["Watch", Flag]:
        """The watch after an accepted round, and whether patience has run out."""
        now = Watch.of(state, held_out)
        stale = self._replace(latest_score=now.latest_score, rounds_since=self.rounds_since + 1)
        watch = choose(now.best_score > self.best_score, now, stale)
        return watch, watch.rounds_since >= held_out.patience
