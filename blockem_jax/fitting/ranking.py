"""Choosing among results."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from blockem_jax.fitting.result import Result, as_on_host
from blockem_jax.numerics.control import is_traced, take
from blockem_jax.programs.calls import program
from blockem_jax.solvers.status import has_failed


class Marks(NamedTuple):
    """What results are ranked by."""

    demerits: Int[Array, "*results"]
    merit: Float[Array, "*results"]

    @classmethod
    def of(cls, result: Result) -> "Marks":
        score = result.objective if result.validation is None else result.validation
        status = np.int32(result.status) if isinstance(result.status, int) else result.status
        return _marks(status, result.spiked, score)

    def order(self) -> Int[Array, " results"]:
        """Best first; the earlier of two equals comes first."""
        return (jnp if is_traced(self) else np).lexsort((-self.merit, self.demerits))


@program
def _marks(status: Array, spiked: Array, score: Array) -> Marks:
    demerits = jnp.where(has_failed(status), 2, spiked.astype(jnp.int32))
    return Marks(demerits, jnp.where(jnp.isnan(score), -jnp.inf, score))


@program
def pick(results: Result) -> Result:
    return take(results, Marks.of(results).order()[0])


def best(results: Result | Sequence[Result]) -> Result:
    """The best of a batch or a list of `results`.

    Failed runs are dropped, and so are those with a spike on a handful of rows if any run has
    none. The highest validation score wins, or the highest objective if there is none. If every
    run failed, the one returned says why.
    """
    if not isinstance(results, Result):
        if not results:
            raise ValueError("best needs at least one result.")
        if len(results) == 1:
            return results[0]
        if len({result.validation is None for result in results}) > 1:
            raise ValueError("Only some results have a validation score, so they cannot be ranked.")
        marks = [Marks.of(result) for result in results]
        if not is_traced(marks):
            ranks = [(int(mark.demerits), -float(mark.merit)) for mark in marks]
            return results[ranks.index(min(ranks))]
        results = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    assert isinstance(results, Result)
    if jnp.ndim(results.objective) != 1:
        raise ValueError(
            "best needs results with one batch axis, as vmap over fit gives, but the objective "
            f"has shape {jnp.shape(results.objective)}."
        )
    winner = pick(results)
    return winner if is_traced(winner) else as_on_host(winner)
