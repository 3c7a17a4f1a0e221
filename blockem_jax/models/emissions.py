"""Latent models whose hidden state picks a component of any family."""

import abc
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, PyTree

from blockem_jax.data.arrays import AnyArray
from blockem_jax.data.preparation.schema import Faults, Schema
from blockem_jax.data.rows import Data, Rows
from blockem_jax.data.sources.unrolled import Unrolled, merged_axes
from blockem_jax.data.tables import Headed, read_arrays
from blockem_jax.data.tiles import fold
from blockem_jax.families import constraints, protocols
from blockem_jax.families.base import Evidence, Family, no_weights
from blockem_jax.families.kernel import Kernel, PerComponent, Scores
from blockem_jax.families.stacks import is_possible, scaled_by_root
from blockem_jax.models.base import Engine, Expectation, Health, LatentModel, Scalar
from blockem_jax.numerics.control import added, pad_axes, replace, take
from blockem_jax.numerics.elementary import weighted

M = TypeVar("M", bound="EmissionParameters")
PerRow = Float[Array, " tile"]
ByStep = Float[Array, "steps components"]


class EmissionStatistics(NamedTuple):
    counts: PerComponent
    emitted: PyTree
    hidden: PyTree


class EmissionParameters(LatentModel):
    """The M-step of any model whose hidden states emit from a family."""

    emissions: eqx.AbstractVar[Family]

    @abc.abstractmethod
    def update(self, statistics: PyTree) -> Self:
        """The M-step for all but the emissions, from the weighted sums of those `statistics`."""

    @abc.abstractmethod
    def hidden_q(self, statistics: PyTree) -> Scalar:
        """This model's expected log probability of the states, given those `statistics`."""

    def m_step(self, statistics: EmissionStatistics, rows: Rows) -> Self:
        return _stepped(self, statistics, rows, smooth=False)

    def q(self, candidate: Self, statistics: EmissionStatistics, rows: Rows) -> Scalar:
        own = constraints.q(self.emissions, candidate.emissions, _evidence(self, statistics, rows))
        return jnp.sum(own) + candidate.hidden_q(statistics.hidden)

    def log_prior(self) -> Scalar | float:
        return jnp.sum(self.emissions.log_prior()) if self.emissions.traits.has_prior else 0.0

    def faults(self) -> Faults:
        return constraints.faults(self.emissions)


class EmissionModel(EmissionParameters):
    """A model of hidden states, each of which emits from one component of any family.

    A subclass has a field `emissions`, and writes `infer`, `update` and `hidden_q` for its other
    fields. The family is scored, checked and fitted for it, with its prior, ties and floors.

    The data is a dictionary. Its "observed" entry is the family's data, with every array cut into
    leading axes (rows, steps). Any other entries are arrays with a leading row axis.
    """

    @abc.abstractmethod
    def infer(self, scores: ByStep, row: dict[str, PyTree]) -> tuple[ByStep, PyTree, Scalar]:
        """The E-step for one `row`, whose steps have the log densities `scores` in each state.

        Returns the probability of each state at each step, the statistics that `update` needs,
        and the row's log-likelihood.
        """

    def e_step(self, values: PyTree, weights: PerRow) -> tuple[EmissionStatistics, PerRow]:
        kernel, features, shares, hidden, log_likelihood = _inferred(self, values, weights)
        hidden = jax.tree.map(lambda own: weighted(pad_axes(weights, own), own).sum(0), hidden)
        counts, emitted = kernel.statistics(kernel.sums(features, shares))
        return EmissionStatistics(counts, emitted, hidden), log_likelihood

    def whiten(self, change: Self, rows: Rows) -> PyTree:
        even = no_weights(self.emissions) + 1 / self.emissions.n_components
        own = scaled_by_root(self.emissions.whiten(change.emissions, rows.survey), even)
        return replace(change, emissions=None), own

    def moved(self, change: Self, rows: Rows) -> Self:
        new = self.emissions.moved(change.emissions, rows.survey)
        return replace(added(self, change), emissions=constraints.constrained(self.emissions, new))

    @property
    def schema(self) -> Schema:
        return _Schema(self)

    @property
    def engine(self) -> Engine[Any]:
        return _Engine(self)


def _kernel(model: EmissionModel) -> Kernel:
    return protocols.kernel(model.emissions, no_weights(model.emissions))


def _n_steps(values: PyTree) -> int:
    return jax.tree.leaves(values["observed"])[0].shape[1]


def _inferred(
    model: EmissionModel, values: PyTree, weights: PerRow
) -> tuple[Kernel, PyTree, Scores, PyTree, PerRow]:
    kernel = _kernel(model)
    features = kernel.features(merged_axes(values["observed"]))
    scores = kernel.scores(features).T.reshape(len(weights), _n_steps(values), -1)
    scores = jnp.where(is_possible(scores), scores, -jnp.inf)
    states, hidden, log_likelihood = jax.vmap(model.infer)(scores, values)
    shares = merged_axes(weighted(weights[:, None, None], states)).T
    return kernel, features, shares, hidden, log_likelihood


def _evidence(model: Any, statistics: EmissionStatistics, rows: Rows) -> Evidence:
    read_again = partial(model.engine.read_again, rows)
    return Evidence(statistics.counts, statistics.emitted, rows.survey, read_again, rows.lightest)


def _stepped(model: M, statistics: EmissionStatistics, rows: Rows, smooth: bool) -> M:
    evidence = _evidence(model, statistics, rows)._replace(smooth=smooth)
    emissions = constraints.updated(model.emissions, evidence)
    return replace(model.update(statistics.hidden), emissions=emissions)


class EmissionEngine(Engine[M]):
    @abc.abstractmethod
    def read_again(self, rows: Rows, body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
        """As `Evidence.fold`."""

    def hidden_gain(self, candidate: M, statistics: PyTree) -> tuple[Scalar, Scalar]:
        """As `q_gain`, for all but the emissions."""
        old, new = (own.hidden_q(statistics) for own in (self.model, candidate))
        return new - old, jnp.abs(old)

    @property
    def ascends(self) -> bool:
        return self.model.emissions.traits.ascends

    @property
    def has_statistics(self) -> bool:
        return self.model.emissions.traits.has_statistics

    def project(self, rows: Rows) -> M:
        emissions = constraints.projected(self.model.emissions, rows.survey)
        return replace(self.model, emissions=emissions)

    def q_gain(self, candidate: M, statistics: PyTree, rows: Rows) -> tuple[Scalar, Scalar]:
        evidence = _evidence(self.model, statistics, rows)
        gain, size = constraints.gain(self.model.emissions, candidate.emissions, evidence)
        rise, terms = self.hidden_gain(candidate, statistics.hidden)
        return jnp.sum(gain) + rise, jnp.sum(size) + terms

    def smooth_step(self, statistics: PyTree, rows: Rows) -> M:
        return _stepped(self.model, statistics, rows, smooth=True)

    def window_step(self, statistics: PyTree, rows: Rows, share: Scalar, fallback: M) -> M:
        stepped = self.model.m_step(statistics, rows)
        seen = statistics.counts * share / rows.mean_weight
        emissions, _ = constraints.after_window(stepped.emissions, fallback.emissions, seen)
        return replace(stepped, emissions=emissions)


class _Engine(EmissionEngine[EmissionModel]):
    def _width(self, rows: Rows) -> int:
        shared, each = _kernel(self.model).width
        step = shared + self.model.emissions.n_components * (each + 2)
        return self.model.tile_width + _n_steps(rows.source.held.values) * step

    def expect(self, rows: Rows) -> Expectation:
        seen, family = super().expect(rows), self.model.emissions
        error = _kernel(self.model).rounding() + protocols.score_rounding(family, rows.survey)
        # The states add a rounding of their own at each step.
        emitted = jnp.sum(weighted(seen.statistics.counts, error + seen.rounding))
        return seen._replace(rounding=jax.lax.stop_gradient(emitted / rows.total_weight))

    def read_again(self, rows: Rows, body: Callable[[PyTree, Scores], PyTree]) -> PyTree:
        def of_tile(values: PyTree, weights: PerRow) -> PyTree:
            return body(merged_axes(values["observed"]), _inferred(self.model, values, weights)[2])

        return fold(of_tile, rows, 2 * self._width(rows))

    def health(self, statistics: PyTree, rows: Rows) -> Health:
        evidence = _evidence(self.model, statistics, rows)
        floored, _ = protocols.floored_directions(self.model.emissions, evidence)
        return Health(evidence.suffices & (floored > 0), jnp.array(False))


class _Schema(Schema[EmissionModel]):
    def read(self, data: object, name: str) -> PyTree:
        if not isinstance(data, Mapping) or "observed" not in data:
            raise TypeError(f"{name} must be a dictionary with the family's data as 'observed'.")
        cut = jax.tree.map(_as_array, data["observed"], is_leaf=lambda node: isinstance(node, list))
        shapes = [leaf.shape for leaf in jax.tree.leaves(cut)]
        if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2:
            raise ValueError(
                f"Every array in {name}['observed'] needs the same leading axes (rows, steps), "
                f"but the shapes are {shapes}."
            )

        def cut_again(part: Headed | AnyArray) -> AnyArray:
            values = part.values if isinstance(part, Headed) else part
            return values.reshape(*shapes[0][:2], *values.shape[1:])

        flat = protocols.read(self.model.emissions, merged_axes(cut), f"{name}['observed']")
        others = {key: own for key, own in data.items() if key != "observed"}
        return (others and read_arrays(others, name)) | {"observed": jax.tree.map(cut_again, flat)}

    def keeps_integers(self, path: KeyPath) -> bool:
        return path[0].key != "observed"

    def check_shapes(self, values: PyTree) -> None:
        flat = values and jax.eval_shape(merged_axes, values["observed"])
        protocols.check_shapes(self.model.emissions, flat)

    def supports(self, values: PyTree) -> PyTree:
        flat = protocols.accepts(self.model.emissions, merged_axes(values["observed"]))
        own = jax.tree.map(lambda ok, cells: ok.reshape(cells.shape), flat, values["observed"])
        return super().supports(values) | {"observed": own}

    def explain(self, path: KeyPath, column: int) -> tuple[Hashable, str]:
        if path[0].key != "observed":
            return super().explain(path, column)
        return protocols.explain(self.model.emissions, path[1:], column)

    def refuse_rounding(self, given: PyTree, dtype: np.dtype) -> None:
        protocols.refuse_rounding(
            self.model.emissions, given and merged_axes(given["observed"]), dtype
        )

    def survey(self, rows: Data | None) -> PyTree:
        if rows is not None:
            rows = rows.part("observed")
            rows = replace(rows, source=Unrolled.of(rows.source), stand_in=take(rows.stand_in, 0))
        return protocols.survey(self.model.emissions, rows)


def _as_array(leaf: object) -> AnyArray:
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
