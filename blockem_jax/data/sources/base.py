"""The one interface to rows, wherever they are kept."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from blockem_jax.numerics.control import replace
from blockem_jax.numerics.records import Record

T = TypeVar("T")


class Batch(NamedTuple):
    """Rows as arrays with one leading axis."""

    values: PyTree
    weights: Any = None
    labels: Any = None  # each row's known component, or -1


class TileOutput(NamedTuple):
    total: PyTree = None  # merged over tiles
    per_row: PyTree = None  # joined along the leading axis


class Visit(Protocol):
    def __call__(self, batch: Batch, beside: PyTree, count: Any = None, /) -> TileOutput:
        """Work on a `batch`, of which only the first `count` rows matter if that is given."""


def count_rows(values: PyTree) -> int:
    return jax.tree.leaves(values)[0].shape[0]


class Source(Record):
    held: Batch  # the rows that are on a device: all of them, or a stream's sample
    dtype: np.dtype = eqx.field(static=True)  # the floating-point type of the fit

    # Whether all the rows are on devices, and whether on a single one.
    is_resident: ClassVar[bool] = True
    is_local: ClassVar[bool] = False

    @abc.abstractmethod
    def fold(self, visit: Visit, beside: PyTree) -> TileOutput:
        """`visit` each batch that lies on one device, with its part of the arrays `beside`."""

    @abc.abstractmethod
    def blocks(self, n_blocks: int, shuffle: bool, whole: bool, key: PRNGKeyArray) -> "Blocks":
        """A division into blocks. If `whole`, each must be available all at once."""

    @property
    def batch(self) -> Batch:
        """All the rows."""
        return self.held

    @property
    def n_rows(self) -> int:
        return count_rows(self.held)

    @property
    def n_given(self) -> Any:
        """The rows that are not there only to fill a shared shape. It may be traced."""
        return self.n_rows

    @property
    def most_blocks(self) -> int:
        return self.n_rows

    @property
    def is_endless(self) -> bool:
        return False

    @property
    def can_shuffle(self) -> bool:
        return True

    @property
    def is_mixed(self) -> bool:
        """Whether runs of rows look alike, once shuffled if they can be."""
        return True

    def everywhere(self, tree: T) -> T:
        """`tree` on every device that holds some of the rows."""
        return tree

    def part(self, name: str) -> Self:
        """The same rows, with only one entry of their dictionary of values."""
        return replace(self, held=self.held._replace(values=self.held.values[name]))


class Blocks(Record):
    @abc.abstractmethod
    def block(self, source: Source, number: Int[Array, ""]) -> Source:
        """One block, padded with rows of weight 0 to the length of the longest."""

    def fold(self, body: Callable[[Source], T], source: Source, number: Int[Array, ""]) -> T:
        """`body` merged over pieces that make up one block."""
        return body(self.block(source, number))
