"""What a family of distributions must give, and what its M-step is given."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, Union

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from blockem_jax.data.arrays import float_type
from blockem_jax.data.preparation.schema import Faults
from blockem_jax.data.rows import Rows
from blockem_jax.data.tables import Names, column_names, read_numbers
from blockem_jax.families.kernel import PerComponent, RowKernel, Scores
from blockem_jax.numerics.control import added
from blockem_jax.numerics.elementary import weighted

Mask = Bool[Array, " components"]
Points = Float[Array, "rows coordinates"]
# A change in Q, and the size of the terms that cancel in working it out.
Gain = tuple[PerComponent, PerComponent]
Columns = Iterable[Hashable] | None

# A handful is this many distinct rows beyond the fewest that determine a component.
SPARE_ROWS = 3
SETTINGS = ("prior", "frozen", "missing", "columns")


class Evidence(NamedTuple):
    """What an E-step gives a family's `m_step` and `q`.

    - `counts`: each component's total responsibility.
    - `statistics`: the sums of `sufficient` over the rows, weighted by the responsibilities.
    - `survey`: what a built-in family measured in the data before the first round.
    - `fold`: `fold(f)` reads the rows again, and adds up `f(values, responsibilities)` over tiles.
      The responsibilities are those of the same E-step, with shape (components, rows).
    - `row_weight`: the weight of the lightest row.
    - `smooth`: if set, the step is for a gradient, and any differentiable one will do that has
      the M-step's fixed points.
    """

    counts: PerComponent
    statistics: PyTree
    survey: PyTree
    fold: Callable[[Callable[[PyTree, Scores], PyTree]], PyTree]
    row_weight: Float[Array, ""]
    smooth: bool = False

    @property
    def suffices(self) -> Mask:
        """Which components have half a row or more. The others see only far-off tails."""
        return self.counts >= self.row_weight / 2


class Recipe(NamedTuple):
    """A family, with the options that `init` should give it."""

    family: type["Family"]
    options: dict[str, Any]


# What `init` takes as a family. A dictionary or tuple stands for a `Product`.
FamilyLike = Union[
    type["Family"], "Family", Recipe, Mapping[Any, "FamilyLike"], Sequence["FamilyLike"]
]


class Traits(NamedTuple):
    """The fixed facts about a family by which solvers and starts plan."""

    has_statistics: bool  # if not, its M-step reads the rows again
    has_prior: bool
    cost: int  # the relative work of one component's round
    least_rows: int = 2  # the fewest distinct rows that determine a component
    ascends: bool = True  # whether the M-step never lowers the objective
    shares_units: bool = False  # between columns, so that a start should not rescale them
    looks_at_values: bool = False  # whether `template` goes by more than the data's shape
    by_column: bool = False  # whether each column is a model of its own, with its own parameters
    options: tuple[str, ...] = ()  # its array fields that, like `prior`, are no parameters
    careful_is_slow: bool = False  # whether it goes cell by cell without its fast kernel
    heavy_tailed: bool = False  # so that a start should not give a far row a component of its own
    q_reads_rows: bool = False  # so that it cannot be had for some of the statistics alone
    is_coupled: bool = False  # whether its M-step takes all components at once, even empty ones
    doubles: bool = False  # whether its fast kernel is worth running in float64
    keeps_frozen: bool = False  # whether it never moves frozen parameters, so none are put back


class Family(eqx.Module):
    """A stack of K distributions of one kind. Every array field has a leading axis K.

    A subclass needs `log_prob` and `m_step`. If it has finite statistics it also defines
    `sufficient(row)`, which returns those of one row for one component:

        class Rayleigh(bem.Family):
            variance: jax.Array

            def log_prob(self, row):
                return jnp.sum(jnp.log(row / self.variance) - row**2 / self.variance / 2)

            def sufficient(self, row):
                return row**2 / 2

            def m_step(self, evidence):
                return Rayleigh(evidence.statistics / evidence.counts[:, None])

    Every family takes these keywords:

    - `prior`: any pytree with a leading axis K, for `log_prior` to read.
    - `missing`: whether cells may be NaN, which `log_prob` and `sufficient` must then handle.
    - `columns`: the names by which to find the columns in a table.
    - `frozen`: set by `Mixture.freeze`. For each frozen field, it is 1 for those components.
    """

    prior: PyTree = eqx.field(default=None, kw_only=True, repr=False)
    # Not boolean, since `jax.grad` refuses models that hold those.
    frozen: dict[str, PerComponent] | None = eqx.field(default=None, kw_only=True, repr=False)
    missing: bool = eqx.field(default=False, kw_only=True, static=True, repr=False)
    columns: Names | None = eqx.field(default=None, kw_only=True, static=True, repr=False)

    sufficient: ClassVar[Any] = None

    def _configure(
        self, prior: PyTree = None, missing: bool = False, columns: Columns = None
    ) -> None:
        self.prior, self.frozen, self.missing = prior, None, bool(missing)
        self.columns = None if columns is None else tuple(columns)

    @abc.abstractmethod
    def log_prob(self, row: PyTree) -> Float[Array, ""]:
        """The log density of one `row` under one component, whose fields have no K axis."""

    @abc.abstractmethod
    def m_step(self, evidence: Evidence) -> Self:
        """Components whose Q is no lower, given the `evidence`.

        Frozen parameters are put back afterwards, and so are components with next to no rows.
        """

    def q(self, candidate: Self, evidence: Evidence) -> PerComponent:
        """Q of each component of `candidate` under the `evidence`, up to a constant.

        By default this reads the rows again.
        """
        total = evidence.fold(
            lambda values, shares: weighted(shares, candidate.scores(values)).sum(1)
        )
        return total + candidate.log_prior() if self.traits.has_prior else total

    def log_prior(self) -> PerComponent:
        """Each component's log prior density, up to a constant. Needed if there is a `prior`."""
        raise TypeError(f"{type(self).__name__} has a prior, so it needs a `log_prior` method.")

    def sample(self, key: PRNGKeyArray, labels: Int[Array, " rows"]) -> PyTree:
        """One row from each of the components `labels`, drawn with `key`."""
        raise TypeError(f"{type(self).__name__} cannot be sampled: give it a `sample` method.")

    @property
    def ties(self) -> tuple[str, ...]:
        """The fields that all components share. Each is held as K copies, and counted once."""
        return ()

    def faults(self) -> Faults:
        """Maps each error message to where, among the components, the parameters deserve it."""
        return {}

    def supports(self, values: PyTree) -> PyTree:
        """For each cell of `values`, whether the family can score it."""
        return jax.tree.map(jnp.isfinite, values)

    @classmethod
    def template(cls, data: object, size: int, **options: Any) -> Self:
        """Any `size` valid components that suit `data`, with the `options` given to `init`."""
        raise TypeError(
            f"`init` cannot size {cls.__name__} from the data. Give it an instance that holds "
            "n_components components, in place of the class."
        )

    def around(self, centres: Points, rows: Rows) -> Self:
        """Broad components, one at each of the `centres` that `init` found in some `rows`."""
        return self

    @property
    def extrapolates(self) -> bool:
        """Whether `whiten` and `moved` can be trusted, so that the default solver may use them."""
        return False

    def whiten(self, change: Self, survey: PyTree) -> PyTree:
        """A small `change` of the parameters, in units that make all of them comparable.

        For each component, half its squared norm should be about the KL divergence that it causes
        for one row. `survey` is as in `Evidence`.
        """
        return change

    def moved(self, change: Self, survey: PyTree) -> Self:
        """These components plus `change`, bent if need be so as to stay valid.

        `survey` is as in `Evidence`.
        """
        return added(self, change)

    @classmethod
    def using(cls, **options: Any) -> Recipe:
        """This family with `options` for `init`, such as `Gaussian.using(tied=True)`."""
        return Recipe(cls, options)

    def scores(self, values: PyTree) -> Scores:
        """The log density of each row of `values` under each component, as (components, rows)."""
        return RowKernel(self, no_weights(self)).scores(values)

    @property
    def n_components(self) -> int:
        """K."""
        return jax.tree.leaves(self)[0].shape[0]

    @property
    def parameter_counts(self) -> dict[str, int]:
        """The free numbers in each field of one component. By default, all its real numbers."""
        return numbers_by_field(self, self.n_components)

    @property
    def traits(self) -> Traits:
        """The fixed facts by which solvers and starts plan."""
        cost = max(1, sum(self.parameter_counts.values()))
        has_statistics, has_prior = self.sufficient is not None, self.prior is not None
        return Traits(has_statistics, has_prior, cost, q_reads_rows=type(self).q is Family.q)


def no_weights(family: Family) -> PerComponent:
    """Log weights that add nothing to a score."""
    return jnp.zeros(family.n_components, float_type(*jax.tree.leaves(family)))


def column_label(family: Family, column: int) -> Hashable:
    return column if family.columns is None else family.columns[column]


def numbers_by_field(stack: eqx.Module, n_components: int) -> dict[str, int]:
    sizes = {
        field.name: sum(
            leaf.size // n_components
            for leaf in jax.tree.leaves(getattr(stack, field.name))
            if eqx.is_inexact_array(leaf)
        )
        for field in dataclasses.fields(stack)
    }
    return {name: size for name, size in sizes.items() if size and name not in SETTINGS}


def ones_for(data: object, size: int) -> tuple[np.ndarray, Names | None]:
    """A parameter of ones with an entry for each column of `data`, and the columns' names."""
    table = read_numbers(data, None, "x").values
    return np.ones((size, table.shape[1]), float_type(table)), column_names(data)
