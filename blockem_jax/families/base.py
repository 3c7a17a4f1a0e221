"""What a mixture needs from its components."""

import abc
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import float_type
from blockem_jax.data.rows import Data, Rows
from blockem_jax.data.tables import Names, column_names, read_numbers
from blockem_jax.families.kernel import Kernel, PerComponent, RowKernel, Scores
from blockem_jax.numerics.control import choose, pad_axes, replace
from blockem_jax.numerics.elementary import weighted

# Maps a message to where it applies. The message may use {index}, the first such place.
Faults = dict[str, Bool[Array, "..."]]
Mask = Bool[Array, " components"]
Points = Float[Array, "rows coordinates"]
Gain = tuple[PerComponent, PerComponent]

_SETTINGS = ("prior", "frozen", "missing", "columns")


class Evidence(NamedTuple):
    """What an E-step gives the M-step of a stack of components.

    `fold(f)` reads the rows again and adds up `f(values, responsibilities)` over tiles, with the
    responsibilities of that E-step. It serves families that have no finite statistics.
    """

    counts: PerComponent
    statistics: PyTree
    survey: PyTree
    fold: Callable[[Callable[[PyTree, Scores], PyTree]], PyTree]
    row_weight: Float[Array, ""]  # of the lightest row
    # If set, any differentiable step will do that has the M-step's fixed points.
    smooth: bool = False

    @property
    def suffices(self) -> Mask:
        """Under half a row, the statistics are those of a few far-off tails."""
        return self.counts >= self.row_weight / 2


class Recipe(NamedTuple):
    """A family, with the options that `init` should give it."""

    family: type["Family"]
    options: dict[str, Any]


class Family(eqx.Module):
    """A stack of K components: every array field has a leading axis K.

    A subclass needs `log_prob` and `m_step`, and `sufficient` if it has finite statistics:

        class Rayleigh(bem.Family):
            variance: jax.Array

            def log_prob(self, row):
                return jnp.sum(jnp.log(row / self.variance) - row**2 / self.variance / 2)

            def sufficient(self, row):
                return row**2 / 2

            def m_step(self, evidence):
                return Rayleigh(evidence.statistics / evidence.counts[:, None])
    """

    prior: Any = eqx.field(default=None, kw_only=True, repr=False)
    # 1 where a parameter is frozen. Not boolean, since `jax.grad` refuses models that hold those.
    frozen: dict[str, PerComponent] | None = eqx.field(default=None, kw_only=True, repr=False)
    missing: bool = eqx.field(default=False, kw_only=True, static=True, repr=False)
    columns: Names | None = eqx.field(default=None, kw_only=True, static=True, repr=False)

    # Whether the family measures all columns in one unit, so that a start should not rescale them.
    shares_units: ClassVar[bool] = False
    support: ClassVar[str] = "values that its type can hold and score"

    def _configure(self, prior: Any = None, missing: bool = False, columns: Any = None) -> None:
        self.prior, self.frozen, self.missing = prior, None, bool(missing)
        self.columns = None if columns is None else tuple(columns)

    @abc.abstractmethod
    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        """The log density of one row under one component, whose fields have no K axis."""

    @abc.abstractmethod
    def m_step(self, evidence: Evidence) -> Self:
        """Components whose Q is no lower. Those with next to no responsibility are ignored."""

    def sufficient(self, row: PyTree) -> PyTree:
        """One row's statistics for one component; their weighted sums reach `m_step`."""
        return None

    def log_prior(self) -> PerComponent:
        """Each component's log prior density, up to a constant. Used only if it `has_prior`."""
        raise TypeError(f"{type(self).__name__} has a prior, so it needs a `log_prior` method.")

    def scores(self, values: PyTree) -> Scores:
        """The log density of every row of a tile under every component."""
        kernel = self.kernel(jnp.zeros(self.n_components, float_type(*jax.tree.leaves(self))))
        return kernel.scores(kernel.features(values))

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        """Each candidate's log density summed under the responsibilities, plus its log prior."""
        total = evidence.fold(
            lambda values, shares: weighted(shares, candidate.scores(values)).sum(1)
        )
        return total + candidate.log_prior() if self.has_prior else total

    def q_gain(self, candidate: Self, evidence: Evidence) -> Gain:
        """Q(candidate) - Q(self), and the size of the terms that cancel in working it out."""
        if type(self).q is not Family.q:
            own = self.q(self, evidence)
            return self.q(candidate, evidence) - own, jnp.abs(own) + evidence.counts

        def compare(values: PyTree, shares: Scores) -> Gain:
            old, new = (weighted(shares, side.scores(values)) for side in (self, candidate))
            return jnp.sum(new - old, axis=1), jnp.sum(old, axis=1)

        gain, own = evidence.fold(compare)
        if self.has_prior:
            gain += candidate.log_prior() - self.log_prior()
        return gain, jnp.abs(own) + evidence.counts

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
        """One row from each of the components `labels`."""
        raise TypeError(f"{type(self).__name__} cannot be sampled: give it a `sample` method.")

    # Updates that keep to the constraints

    def updated(self, evidence: Evidence) -> Self:
        return self.overlaid(self.m_step(evidence), evidence.suffices | self.has_prior)

    def gain(self, candidate: Self, evidence: Evidence) -> Gain:
        counted = (evidence.counts > 0) | self.has_prior
        return choose(counted, self.q_gain(candidate, evidence), (0 * evidence.counts,) * 2)

    def overlaid(self, new: Self, taken: Mask | bool = True) -> Self:
        """`new` for the components `taken`, but for their frozen parameters; else this."""
        fields = {name: value for name, value in vars(new).items() if name not in _SETTINGS}
        new = replace(self, **fields)
        new = new if taken is True else choose(jnp.asarray(taken), new, self)
        restored = {
            name: choose(mask > 0, getattr(self, name), getattr(new, name))
            for name, mask in (self.frozen or {}).items()
            if hasattr(self, name)
        }
        return replace(new, **restored)

    def hedged(self, fallback: Self, share: PerComponent) -> Self:
        """Moved a small `share` of the way to `fallback`, if a window could rule out rows."""
        return self

    def freezing(self, names: Collection[str], mask: PerComponent) -> Self:
        frozen, shape = dict(self.frozen or {}), self.stack_shape
        mask = jnp.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - 1)), shape)
        for name in set(names) & set(self.parameter_counts):
            own = jnp.full_like(mask, jnp.max(mask)) if name in self.ties else mask
            frozen[name] = jnp.maximum(frozen.get(name, 0), own)
        return replace(self, frozen=frozen or None)

    def unless_frozen(self, name: str, new: Array) -> Array:
        if self.frozen is None or name not in self.frozen:
            return new
        return jnp.where(pad_axes(self.frozen[name], new) > 0, getattr(self, name), new)

    # The pass

    def kernel(self, log_weights: PerComponent) -> Kernel:
        """A kernel that is accurate for any parameters."""
        return RowKernel(self, log_weights)

    def fast_kernel(self, log_weights: PerComponent, survey: PyTree) -> Kernel | None:
        """A faster kernel, used whenever it reports itself accurate."""
        return None

    def statistics_from(self, sums: PyTree) -> PyTree:
        """Statistics that can be merged, from sums of `sufficient` that use the parameters."""
        return sums

    def survey(self, rows: Data | None) -> PyTree:
        """What the kernels and the M-step need to know of the data, measured once for a fit."""
        return None

    def coarseness(self, survey: PyTree) -> PerComponent | float:
        """What a score can lose to rounding that the kernel cannot see."""
        return 0.0

    def project(self, survey: PyTree) -> Self:
        """The nearest components that respect the floors."""
        return self

    def informative(self, values: PyTree) -> PyTree:
        """`values` without any part that adds the same huge term to every component's score."""
        return values

    # Extrapolation: see the methods of the same names on `LatentModel`

    @property
    def extrapolates(self) -> bool:
        return False

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        return change

    def moved(self, change: Self, survey: PyTree) -> Self:
        return jax.tree.map(lambda a, b: a + b if eqx.is_inexact_array(a) else a, self, change)

    # Sizes and kinds

    @property
    def n_components(self) -> int:
        return jax.tree.leaves(self)[0].shape[0]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (self.n_components,)

    @property
    def parameter_counts(self) -> dict[str, int]:
        """The free numbers in each parameter of one component."""
        return numbers_by_field(self, self.n_components)

    def count_free(self, live: Mask) -> Int[Array, ""]:
        """The parameters that a fit estimates in the `live` components."""
        total = jnp.int32(0)
        for name, size in self.parameter_counts.items():
            free = live & ((self.frozen or {}).get(name, 0) == 0)
            copies = jnp.sum(free, dtype=jnp.int32)
            total += size * (jnp.minimum(copies, 1) if name in self.ties else copies)
        return total

    @property
    def cost(self) -> int:
        """The relative work of one component's round."""
        return max(1, sum(self.parameter_counts.values()))

    @property
    def least_rows(self) -> int:
        """The fewest distinct rows that determine a component."""
        return 2

    @property
    def has_statistics(self) -> bool:
        return type(self).sufficient is not Family.sufficient

    @property
    def has_prior(self) -> bool:
        return self.prior is not None

    @property
    def ascends(self) -> bool:
        """Whether the M-step never lowers the objective."""
        return True

    @property
    def ties(self) -> tuple[str, ...]:
        """The parameters that all components share."""
        return ()

    # Checks

    def read(self, data: Any, name: str) -> PyTree:
        """The user's data as arrays with one leading row axis, `Headed` if from a table."""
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

    def faults(self) -> Faults:
        """Which components have invalid parameters."""
        return self.prior.faults() if hasattr(self.prior, "faults") else {}

    def supports(self, values: PyTree) -> PyTree:
        """For each cell, whether the family can score it."""
        return jax.tree.map(jnp.isfinite, values)

    def accepts(self, values: PyTree) -> PyTree:
        if not self.missing:
            return self.supports(values)
        return jax.tree.map(lambda ok, cell: ok | jnp.isnan(cell), self.supports(values), values)

    def explain(self, path: tuple[Any, ...], column: int) -> tuple[Any, str]:
        """The name of a refused cell's column, and what belongs there."""
        return self.label(column), f"{type(self).__name__} takes {self.support}"

    def label(self, column: int) -> Any:
        return column if self.columns is None else self.columns[column]

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        """Raise if `dtype` is too coarse for some component, or the `given` rows around it."""

    def floored_directions(self, evidence: Evidence) -> tuple[Int[Array, " components"], Array]:
        """How many directions need a floor: in each component, and in the data as a whole."""
        return jnp.zeros(self.n_components, jnp.int32), jnp.int32(0)

    # Starts

    @classmethod
    def using(cls, **options: Any) -> Recipe:
        """This family with options for `init`, such as `Gaussian.using(tied=True)`."""
        return Recipe(cls, options)

    @classmethod
    def template(cls, data: Any, size: int, **options: Any) -> Self:
        """Any `size` valid components that suit `data`."""
        raise TypeError(
            f"`init` cannot size {cls.__name__} from the data. Give it an instance that holds "
            "n_components components, in place of the class."
        )

    def covering(self, other: Self) -> Self:
        """A template that suits the data of both. Only one that `looks_at_values` is asked."""
        return self

    @property
    def looks_at_values(self) -> bool:
        """Whether `template` goes by the data's values, and not only its shape."""
        return False

    def points(self, values: PyTree) -> Points:
        """Coordinates in which to cluster the rows. NaN stands for a missing one."""
        leaves = jax.tree.leaves(values)
        return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)

    def around(self, centres: Points, rows: Rows) -> Self:
        """Broad components at the given `points`, from which `init` sets out."""
        return self

    def soften(self, statistics: PyTree, row_weight: Float[Array, ""]) -> PyTree:
        """`statistics` with about one row of prior belief, so that no start is a spike."""
        return statistics


def numbers_by_field(stack: Any, n_components: int) -> dict[str, int]:
    sizes = {
        field.name: sum(
            leaf.size // n_components
            for leaf in jax.tree.leaves(getattr(stack, field.name))
            if eqx.is_inexact_array(leaf)
        )
        for field in dataclasses.fields(stack)
    }
    return {name: size for name, size in sizes.items() if size and name not in _SETTINGS}


def ones_for(data: Any, size: int) -> tuple[np.ndarray, Names | None]:
    """A parameter of ones with an entry for each column of `data`, and the columns' names."""
    table = read_numbers(data, None, "x").values
    return np.ones((size, table.shape[1]), float_type(table)), column_names(data)
