"""A starting mixture, from the data alone or from given assignments."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from blockem_jax.data.arrays import Numbers, float_type
from blockem_jax.data.covariates import outcomes
from blockem_jax.data.labels import as_responsibilities
from blockem_jax.data.options import as_count
from blockem_jax.data.preparation.checking import cast, is_sound, refuse_model
from blockem_jax.data.preparation.preparing import given_data, read_shaped
from blockem_jax.data.preparation.schema import Form, Leeway
from blockem_jax.data.rows import Rows
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.data.streams import Chunk, as_stream
from blockem_jax.data.tables import collected
from blockem_jax.data.writing import kind_of
from blockem_jax.families import naming, protocols
from blockem_jax.families.base import FamilyLike
from blockem_jax.families.priors import Dirichlet
from blockem_jax.families.product import settled_for, template_for
from blockem_jax.fitting.search import covering_more, search
from blockem_jax.models.mixture.form import Widened, can_widen, resized
from blockem_jax.models.mixture.model import Mixture, with_membership
from blockem_jax.numerics.control import held_constant, is_traced, replace
from blockem_jax.programs.calls import program_with_static
from blockem_jax.programs.staging import (
    in_stages,
    with_only,
)
from blockem_jax.solvers.base import Flag

FIRST_TURN = np.int32(0)


def as_method(method: str) -> str:
    if method not in ("kmeans", "random"):
        raise ValueError(f"method must be 'kmeans' or 'random', not {method!r}.")
    return method


class Starter(NamedTuple):
    """Checked data, and the kind of mixture to start on it."""

    template: Mixture
    rows: Rows
    responsibilities: Array | None
    method: str
    form: Form  # that of the starts

    @classmethod
    def of(
        cls,
        family: FamilyLike,
        chunk: Chunk,
        n_components: int | Sequence[int] | None,
        keep: bool,
        leeway: Leeway,
        n_fits: int = 1,
        /,
        method: str = "kmeans",
        responsibilities: Numbers | None = None,
        weight_prior: Dirichlet | None = None,
        **options: Any,
    ) -> "Starter":
        method = as_method(method)
        if chunk.labels is not None and responsibilities is not None:
            raise ValueError("Give labels or responsibilities, not both.")
        options = {name: value for name, value in options.items() if value is not None}
        chunk = chunk._replace(data=collected(chunk.data))
        template = mixture_template(family, chunk.data, n_components, weight_prior, options)
        leeway = leeway if responsibilities is None else Leeway.NONE
        rows, form = read_shaped(template, chunk, leeway, keep=keep, n_fits=n_fits)
        return cls.on(template, rows, form, method, responsibilities)

    @classmethod
    def on(
        cls, template: Mixture, rows: Rows, form: Form, method: str, responsibilities: Any = None
    ) -> "Starter":
        """For rows that have been read."""
        if (n_rows := rows.source.n_given) < (size := template.n_components):
            raise ValueError(
                f"x has {n_rows} rows, fewer than n_components, {size}. "
                "Use more rows or fewer components."
            )
        if responsibilities is not None:
            responsibilities, method = as_responsibilities(responsibilities, rows, size), "given"
        elif (labels := rows.source.held.labels) is not None and not is_traced(labels):
            method = "given" if labels.min() >= 0 else method
        return cls(cast(template, rows.dtype), rows, responsibilities, method, form)

    @property
    def can_widen(self) -> bool:
        return can_widen(self.template)

    def narrowed(self, size: int, width: int) -> "Starter":
        """For the first `size` components of a single stack, padded to `width`."""
        even = np.full(size, 1 / size, self.rows.dtype)
        form = self.form if isinstance(self.form, Widened) else Widened(self.form.numbers, 0, 0)
        return self._replace(
            template=replace(resized(self.template, size), weights=even),
            form=dataclasses.replace(form, size=size, width=width),
        )

    def start(self, keys: PRNGKeyArray, turns: Any = FIRST_TURN) -> Mixture:
        """The start for a key, or for each of a row of them, in its working form."""
        rows = resident(self.rows)
        template, is_sample = self.form.working(self.template), len(rows) < len(self.rows)
        given = self.responsibilities
        model, sound = in_stages(_start, template, rows, given, keys, turns, self.method, is_sample)
        if not keys.ndim and not is_traced(sound) and not sound:
            refuse_model(self.form.restored(model))
        return model


def resident(rows: Rows) -> Rows:
    """For a search, which a stream's sample must serve."""
    rows = rows.bare()
    return (
        rows
        if rows.source.is_resident
        else rows.on(InMemory(rows.source.held, rows.dtype)).recounted()
    )


def mixture_template(
    family: Any,
    x: object,
    n_components: Any,
    prior: Dirichlet | None,
    options: Any,
) -> Mixture:
    x = given_data(x) if isinstance(x, Rows) else x
    stream = as_stream(x)
    whole = stream.peek() if stream else x
    data = outcomes(whole)
    is_several = isinstance(n_components, list | tuple)
    if is_several and not (isinstance(family, list | tuple) and len(family) == len(n_components)):
        raise ValueError(f"n_components is {n_components}, so family must be a list as long.")
    sizes = [as_count(n, "n_components") for n in (n_components if is_several else [n_components])]
    pairs = zip(family if is_several else [family], sizes, strict=True)
    groups = []
    for kind, size in pairs:
        kind = settled_for(kind, data)
        group = template_for(kind, data, size, options)
        if stream and group.traits.looks_at_values and not stream.endless:
            for later in stream.filled_data():
                group = protocols.covering(
                    group, template_for(kind, outcomes(later), size, options)
                )
        groups.append(group)
    even = np.full(sum(sizes), 1 / sum(sizes), float_type(*jax.tree.leaves(groups)))
    model = Mixture(even, groups if is_several else groups[0], prior=prior)
    read = {name for own in naming.leaf_families(groups[0]) for name in own.columns or ()}
    return with_membership(replace(model, frame=kind_of(data, read)), whole)


@program_with_static("method", "is_sample", "branches", repeats="keys")
def _start(
    template: Mixture,
    rows: Rows,
    given: Array | None,
    keys: Array,
    turns: Array,
    method: str,
    is_sample: bool,
    branches: int,
) -> tuple[tuple[Mixture, Flag], Array]:
    fixed, rows, given = held_constant((template, rows, given))

    def linked(found: Array, given: Array) -> Array:
        """Gradients reach the priors and floors that the template holds, but not the data."""
        if not eqx.is_inexact_array(found):
            return found
        found = found + (given - jax.lax.stop_gradient(given))
        return jnp.where(rows.valid, found, jnp.nan)

    def start(key: PRNGKeyArray, turn: Array) -> tuple[Mixture, Flag]:
        model = search(fixed, rows, given, method, key, turn)
        model = covering_more(model, fixed, rows) if is_sample else model
        model = jax.tree.map(linked, model, template)
        return model, is_sound(model)

    if keys.ndim:  # JAX cannot keep a stage's notes under `vmap`
        return rows.source.everywhere((jax.vmap(start)(keys, turns), jnp.int32(0)))
    return rows.source.everywhere(with_only(branches, lambda: start(keys, turns)))
