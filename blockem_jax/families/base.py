"""What a mixture needs from its components."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import as_table
from blockem_jax.data.rows import Rows
from blockem_jax.families.kernel import Kernel, LinearKernel, PerComponent, RowKernel, Scores
from blockem_jax.numerics.elementary import weighted

# Maps a message to where it applies. The message may use {index}, the first such place.
Faults = dict[str, Bool[Array, "..."]]


class Evidence(NamedTuple):
    """What an E-step gives the M-step of a stack of components.

    `fold(f)` reads the rows again and adds up `f(values, responsibilities)` over tiles, with the
    responsibilities of that E-step. It serves families that have no finite statistics.
    """

    counts: PerComponent
    statistics: PyTree
    survey: PyTree
    fold: Callable[[Callable[[PyTree, Scores], PyTree]], PyTree]


class Family(eqx.Module):
    """A stack of K components: every array field has a leading axis K.

    A subclass needs `log_prob` and `m_step`, and `sufficient` if it has finite statistics:

        class Exponential(bem.Family):
            rate: jax.Array

            def log_prob(self, row):
                return jnp.sum(jnp.log(self.rate) - self.rate * row)

            def sufficient(self, row):
                return row

            def m_step(self, evidence):
                return Exponential(evidence.counts[:, None] / evidence.statistics)
    """

    # Whether the family measures all columns in one unit, so that a start should not rescale them.
    shares_units: ClassVar[bool] = False
    extrapolates: ClassVar[bool] = False

    @abc.abstractmethod
    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        """The log density of one row under one component, whose fields have no K axis."""

    @abc.abstractmethod
    def m_step(self, evidence: Evidence) -> Self:
        """Components whose Q is no lower. Those with next to no responsibility are ignored."""

    def sufficient(self, row: PyTree) -> PyTree:
        """One row's statistics for one component; their weighted sums reach `m_step`."""
        return None

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        """Each candidate component's log density, summed under the responsibilities."""
        kernel = candidate.kernel(jnp.zeros_like(evidence.counts))
        return evidence.fold(
            lambda values, shares: weighted(shares, kernel.scores(kernel.features(values))).sum(1)
        )

    def q_gain(self, candidate: Self, evidence: Evidence) -> tuple[PerComponent, PerComponent]:
        """Q(candidate) - Q(self), and the size of the terms that cancel in working it out."""
        own = self.q(self, evidence)
        return self.q(candidate, evidence) - own, jnp.abs(own) + evidence.counts

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
        """One row from each of the components `labels`."""
        raise TypeError(f"{type(self).__name__} cannot be sampled: give it a `sample` method.")

    # The pass

    def kernel(self, log_weights: PerComponent) -> Kernel:
        """A kernel that is accurate for any parameters."""
        return RowKernel(self, log_weights, type(self).log_prob, type(self).sufficient)

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> LinearKernel | None:
        """A faster kernel, used whenever it reports itself accurate."""
        return None

    def survey(self, rows: Rows | None) -> PyTree:
        """What the kernels and the M-step need to know of the data, measured once for a fit."""
        return None

    def project(self, survey: PyTree) -> Self:
        """The nearest components that respect the floors."""
        return self

    def informative(self, values: PyTree) -> PyTree:
        """`values` without any part that adds the same huge term to every component's score."""
        return values

    # Extrapolation: see the methods of the same names on `LatentModel`

    def whiten(self, change: Self) -> PyTree:
        return change

    def moved(self, change: Self, survey: PyTree) -> Self:
        return jax.tree.map(lambda a, b: a + b if eqx.is_inexact_array(a) else a, self, change)

    # Sizes

    @property
    def n_components(self) -> int:
        return jax.tree.leaves(self)[0].shape[0]

    @property
    def n_parameters(self) -> int:
        """Free parameters of one component."""
        return sum(leaf.size for leaf in jax.tree.leaves(self)) // self.n_components

    @property
    def least_rows(self) -> int:
        """The fewest distinct rows that determine a component."""
        return 2

    @property
    def has_statistics(self) -> bool:
        return type(self).sufficient is not Family.sufficient

    # Checks

    @classmethod
    def read(cls, data: Any, name: str) -> PyTree:
        """The user's data as arrays with one leading row axis."""
        return as_table(data, name)

    def check_shapes(self, values: PyTree) -> None:
        """Raise unless this is one stack of components that suits `values`, if those are given."""
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(self)]
        leading = {shape[:1] for shape in shapes}
        if len(leading) != 1 or leading == {()}:
            raise ValueError(
                f"Every field of {type(self).__name__} needs the same leading axis, one entry for "
                f"each component, but the shapes are {shapes}."
            )

    def faults(self) -> Faults:
        """Which components have invalid parameters."""
        return {}

    @classmethod
    def supports(cls, values: PyTree) -> PyTree:
        """For each cell, whether the family can score it."""
        return jax.tree.map(jnp.isfinite, values)

    def clusters(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Centres and spreads by column, for families to which rounded data would matter."""
        return None

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        """How many directions need a floor: in each component, and in the data as a whole."""
        return jnp.zeros(self.n_components, jnp.int32), jnp.int32(0)

    # Starts

    @classmethod
    def around(
        cls, centres: Float[Array, "components columns"], rows: Rows, **options: Any
    ) -> Self:
        """Broad components at the given places, from which `init` sets out."""
        raise TypeError(f"`init` cannot start {cls.__name__}: give it an `around` class method.")

    def soften(self, statistics: PyTree, row_weight: Float[Array, ""]) -> PyTree:
        """`statistics` with about one row of prior belief, so that no start is a spike."""
        return statistics
