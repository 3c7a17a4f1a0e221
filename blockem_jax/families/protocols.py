"""What a family may add to `Family`, in small protocols.

A family subclasses those that it needs. Each method has a function of the same name below, which
takes any family, and gives the protocol's default for one that does without.
"""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, Int, PyTree

from blockem_jax.data.rows import Data
from blockem_jax.data.tables import read_numbers
from blockem_jax.families.base import Evidence, Family, Gain, Points, column_label, no_weights
from blockem_jax.families.kernel import Kernel, PerComponent, RowKernel, Scores
from blockem_jax.numerics.control import replace
from blockem_jax.numerics.elementary import weighted

P = ParamSpec("P")
T = TypeVar("T")


class Tiled(Family):
    """Scores a whole tile of rows at once, and not row by row."""

    def kernel(self, log_weights: PerComponent) -> Kernel:
        """A kernel that is accurate for any parameters."""
        return RowKernel(self, log_weights)

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel | None:
        """A faster kernel, used whenever it reports itself accurate."""
        return None

    def scores(self, values: PyTree) -> Scores:
        kernel = self.kernel(no_weights(self))
        return kernel.scores(kernel.features(values))


class ExactGain(Family):
    """Works out a change in Q directly, which keeps digits that Q itself has lost."""

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        """Q(candidate) - Q(self), and the size of the terms that cancel in working it out."""
        if type(self).q is not Family.q:  # the default would read the rows twice, and cancel more
            own = self.q(self, evidence)
            return self.q(candidate, evidence) - own, jnp.abs(own) + evidence.counts

        def compare(values: PyTree, shares: Scores) -> Gain:
            old, new = (weighted(shares, side.scores(values)) for side in (self, candidate))
            return jnp.sum(new - old, axis=1), jnp.sum(old, axis=1)

        gain, own = evidence.fold(compare)
        if self.traits.has_prior:
            gain += candidate.log_prior() - self.log_prior()
        return gain, jnp.abs(own) + evidence.counts

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        return self.q_gain(candidate, evidence)[0]  # Q matters only up to a constant


class Floored(Family):
    """Measures the data, and keeps its parameters within the limits that follow from that."""

    def survey(self, rows: Data | None) -> PyTree:
        """What to measure once for a fit. Scoring has no `rows` to go by."""
        return None

    def project(self, survey: PyTree) -> Self:
        """The nearest components within the limits."""
        return self

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        """How many directions need a floor: in each component, and in the data as a whole."""
        return jnp.zeros(self.n_components, jnp.int32), jnp.int32(0)


class Rounded(Family):
    """Knows where the floating-point type is too coarse for it."""

    def score_rounding(self, survey: PyTree) -> PerComponent | float:
        """What a score can lose to rounding that the kernel cannot see."""
        return 0.0

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        """Raise if `dtype` is too coarse for some component, or the `given` rows around it."""

    def informative(self, values: PyTree) -> PyTree:
        """`values` without any part that adds the same huge term to every component's score."""
        return values


class Checked(Family):
    """Reads and checks the user's data in a way of its own."""

    def read(self, data: object, name: str) -> PyTree:
        """The data as arrays with one leading row axis, `Headed` if from a table."""
        return read_numbers(data, self.columns, name)

    def check_shapes(self, values: PyTree) -> None:
        """Raise unless this is one stack of components that suits `values`, if those are given."""
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(self)]
        leading = {shape[:1] for shape in shapes}
        if len(leading) != 1 or leading == {()}:
            raise ValueError(
                f"Every field of {type(self).__name__} needs the same leading axis, one entry for "
                f"each component, but the shapes are {shapes}."
            )
        if isinstance(self.ties, str) or not set(self.ties) <= set(vars(self)):
            raise ValueError(
                f"{type(self).__name__}.ties must be a tuple of its fields, not {self.ties!r}."
            )

    def accepts(self, values: PyTree) -> PyTree:
        """For each cell, whether the family can score it or leave it out as missing."""
        if not self.missing:
            return self.supports(values)
        return jax.tree.map(lambda ok, cell: ok | jnp.isnan(cell), self.supports(values), values)

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        """The name of a refused cell's column, and what belongs there."""
        rule = f"{type(self).__name__} takes values that its type can hold and score"
        return column_label(self, column), rule


class FromFewRows(Family):
    """Can be fitted soundly to a small part of the data: a start's sample, a chunk or a window."""

    def points(self, values: PyTree) -> Points:
        """Coordinates in which to cluster the rows. NaN stands for a missing one."""
        leaves = jax.tree.leaves(values)
        return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)

    def information(self, values: PyTree) -> Float[Array, " rows"] | float:
        """How much each row's point is worth, such as the number of counts behind it."""
        return 1.0

    def with_pseudo_row(self, statistics: PyTree, row_weight: Float[Array, ""]) -> PyTree:
        """`statistics` with about one row of prior belief, so that no start is a spike."""
        return statistics

    def for_unseen_rows(self, fallback: Self, share: PerComponent) -> Self:
        """Made ready for other rows, such as by moving a small `share` of the way to `fallback`."""
        return self

    def covering(self, other: Self) -> Self:
        """A template that suits the data of both. Only one that `looks_at_values` is asked."""
        return self


class Counted(Family):
    """Counts its free numbers in a way of its own."""

    def count_free(self, name: str, copies: Int[Array, ""]) -> Int[Array, ""]:
        """Those in the field `name`, of which a fit estimates that many `copies`."""
        size = self.parameter_counts[name]
        return size * (jnp.minimum(copies, 1) if name in self.ties else copies)


class HasParts(Family):
    """Made of other families, each with its own prior, ties and frozen parameters."""

    parts: tuple[Family, ...]

    @property
    @abc.abstractmethod
    def part_names(self) -> Sequence[str]: ...

    @property
    def stacks(self) -> Sequence[Family]:
        """The parts, each with a single leading axis."""
        return self.parts

    def from_stacks(self, stacks: Sequence[Family]) -> Self:
        return replace(self, parts=tuple(stacks))


def _for_any_family(
    protocol: type, default: Callable[Concatenate[Any, P], T]
) -> Callable[Concatenate[Family, P], T]:
    def call(family: Family, /, *arguments: P.args, **named: P.kwargs) -> T:
        own = getattr(type(family), default.__name__) if isinstance(family, protocol) else default
        return own(family, *arguments, **named)

    return call


kernel = _for_any_family(Tiled, Tiled.kernel)
fast_kernel = _for_any_family(Tiled, Tiled.fast_kernel)
q_gain = _for_any_family(ExactGain, ExactGain.q_gain)
survey = _for_any_family(Floored, Floored.survey)
project = _for_any_family(Floored, Floored.project)
floored_directions = _for_any_family(Floored, Floored.floored_directions)
score_rounding = _for_any_family(Rounded, Rounded.score_rounding)
refuse_rounding = _for_any_family(Rounded, Rounded.refuse_rounding)
informative = _for_any_family(Rounded, Rounded.informative)
read = _for_any_family(Checked, Checked.read)
check_shapes = _for_any_family(Checked, Checked.check_shapes)
accepts = _for_any_family(Checked, Checked.accepts)
explain = _for_any_family(Checked, Checked.explain)
points = _for_any_family(FromFewRows, FromFewRows.points)
information = _for_any_family(FromFewRows, FromFewRows.information)
with_pseudo_row = _for_any_family(FromFewRows, FromFewRows.with_pseudo_row)
for_unseen_rows = _for_any_family(FromFewRows, FromFewRows.for_unseen_rows)
count_free = _for_any_family(Counted, Counted.count_free)
covering = _for_any_family(FromFewRows, FromFewRows.covering)
