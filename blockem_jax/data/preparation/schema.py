"""What preparing data needs from a model."""

import dataclasses
import enum
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Bool, PyTree

from blockem_jax.data.arrays import all_on_device
from blockem_jax.data.rows import Data
from blockem_jax.data.streams import Chunk
from blockem_jax.data.tables import read_arrays

M = TypeVar("M", covariant=True)

# Maps a message to where it applies. The message may use {index}, the first such place.
Faults = dict[str, Bool[Array, "..."]]


class Leeway(enum.Flag):
    """How a call may reshape its model and rows. Checkpoints hold these numbers."""

    NONE = 0
    COLUMNS = 1  # like ones may be joined
    ROWS = 2  # spare ones may be added
    COMPONENTS = 4
    ALL = 7


@dataclasses.dataclass(frozen=True)
class Form:
    """How a model and its rows are reshaped for the programs of one call. By default, not."""

    numbers: int  # in the working model
    leeway: Leeway = dataclasses.field(default=Leeway.NONE, kw_only=True)

    def values(self, values: PyTree) -> PyTree:
        return values

    def working(self, model: Any) -> Any:
        return model

    def unshaped(self, fitted: Any, n_axes: int = 0) -> Any:
        """A working model as the user's kind again. It may have `n_axes` leading axes."""
        return fitted

    def restored(self, fitted: Any, n_axes: int = 0) -> Any:
        """The same, with every array back on the device."""
        own = self.unshaped(fitted, n_axes)
        return own if own is fitted else all_on_device(own)

    def trimmed(self, by_component: PyTree, n_axes: int = 0) -> PyTree:
        """Arrays without the entries of any spare components."""
        return by_component

    @staticmethod
    def of(model: Any, leeway: Leeway = Leeway.NONE) -> "Form":
        return Form(sum(np.size(leaf) for leaf in jax.tree.leaves(model)), leeway=leeway)


@dataclasses.dataclass(frozen=True)
class Schema(Generic[M]):
    """How a model reads, checks and measures its data. By default it takes any finite arrays."""

    model: M

    def arranged(self, chunk: Chunk) -> Chunk:
        """The user's data, weights and labels, with one entry for each row."""
        return chunk

    def read(self, data: object, name: str) -> PyTree:
        """The user's data as arrays with one leading row axis."""
        return read_arrays(data, name)

    def keeps_integers(self, path: KeyPath) -> bool:
        """Whether integers in that part of the data stay so, rather than taking the fit's type."""
        return True

    def may_be_missing(self, path: KeyPath) -> bool:
        """Whether a family reads that part of the data, and so might marginalise its holes."""
        return not self.keeps_integers(path)

    def check_shapes(self, values: PyTree) -> None:
        """Raise if the shapes of the model, or of `values` unless that is None, are wrong."""

    def supports(self, values: PyTree) -> PyTree:
        """For each cell, whether the model can score it."""
        return jax.tree.map(jnp.isfinite, values)

    def with_holes(self) -> Any:
        """The model, ready to marginalise missing cells in so far as it can."""
        return self.model

    def place(self, values: PyTree, row: int, first: int = 0) -> str:
        """In the user's terms, that row of `values`, whose rows are numbered from `first`."""
        return f"row {first + row}"

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        """The name of a refused cell's column, and what belongs there."""
        return column, f"{type(self.model).__name__} cannot score that"

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        """Raise if `dtype` is too coarse for the structure that the model has found."""

    def survey(self, rows: Data | None) -> PyTree:
        """Anything to measure once for a fit; it comes back as `rows.survey`."""
        return None

    def form(self, n_rows: int, leeway: Leeway, n_fits: int) -> Form:
        """The form in which to score that many rows, or fit them `n_fits` times, directly."""
        return Form.of(self.model, leeway)

    @property
    def n_labels(self) -> int:
        """How many values a row's known label can take."""
        return 0


class Model(Protocol):
    """A pytree of parameters, as far as its data is concerned."""

    @property
    def schema(self) -> Schema: ...

    def faults(self) -> Faults: ...
