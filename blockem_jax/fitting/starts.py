"""`init`: a starting mixture, from the data alone or from given assignments."""

from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from blockem_jax.data.arrays import float_type, to_device
from blockem_jax.data.labels import as_responsibilities
from blockem_jax.data.options import as_count, as_key
from blockem_jax.data.rows import Rows, Summary
from blockem_jax.data.streams import as_stream
from blockem_jax.families.product import template_for
from blockem_jax.fitting.search import search
from blockem_jax.models.checking import cast, refuse_model
from blockem_jax.models.mixture import Mixture
from blockem_jax.models.preparing import prepare
from blockem_jax.numerics.control import held_constant, is_traced, replace
from blockem_jax.numerics.programs import program


def init(
    family: Any,
    x: Any,
    n_components: int | Sequence[int],
    *,
    key: PRNGKeyArray | None = None,
    sample_weight: Any = None,
    method: Literal["kmeans", "random"] = "kmeans",
    labels: Any = None,
    responsibilities: Any = None,
    weight_prior: Any = None,
    **options: Any,
) -> Mixture:
    """A starting mixture of `n_components` from `family`. Works under `jit` and `vmap`.

        start = bem.init(bem.Gaussian, x, 8, key=jax.random.key(0))

    `family` is a class, `Family.using(...)`, an instance to refine, or a dictionary of those for a
    `Product`. A list of families goes with a list of how many components each gets.

    - `method="kmeans"`: greedy k-means++ and a few Lloyd steps on a bounded sample, whatever the
      units of the columns.
    - `method="random"`: broad components at rows drawn at random.
    - `labels` (one integer a row, or -1) or `responsibilities` (rows by components): the M-step on
      those.

    Other keywords go to the family, such as `missing`, `prior`, `tied` and `min_variance`.
    """
    return Starter.of(
        family,
        x,
        n_components,
        sample_weight,
        labels,
        method,
        responsibilities,
        weight_prior,
        **options,
    ).start(as_key(key))


class Starter(eqx.Module):
    """Checked data, and the kind of mixture to start on it."""

    template: Mixture
    rows: Rows
    responsibilities: Array | None
    method: str = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        family: Any,
        x: Any,
        n_components: Any,
        sample_weight: Any = None,
        labels: Any = None,
        method: str = "kmeans",
        responsibilities: Any = None,
        weight_prior: Any = None,
        **options: Any,
    ) -> "Starter":
        if method not in ("kmeans", "random"):
            raise ValueError(f"method must be 'kmeans' or 'random', not {method!r}.")
        if labels is not None and responsibilities is not None:
            raise ValueError("Give labels or responsibilities, not both.")
        options = {name: value for name, value in options.items() if value is not None}
        template = _template(family, x, n_components, weight_prior, options)
        rows, size = prepare(template, x, sample_weight, labels), template.n_components
        if len(rows) < size:
            raise ValueError(
                f"x has {len(rows)} rows, fewer than n_components, {size}. "
                "Use more rows or fewer components."
            )
        if responsibilities is not None:
            responsibilities, method = as_responsibilities(responsibilities, rows, size), "given"
        elif rows.labels is not None and not is_traced(rows.labels) and rows.labels.min() >= 0:
            method = "given"
        return cls(cast(template, rows.dtype), rows, responsibilities, method)

    def with_live(self, count: int) -> "Starter":
        """With weight 0 for all but the first `count` components, so that shapes stay the same."""
        weights = (np.arange(self.template.n_components) < count) / count
        return replace(
            self, template=replace(self.template, weights=to_device(weights, self.rows.dtype))
        )

    def start(self, key: PRNGKeyArray) -> Mixture:
        model = _start(replace(self, rows=_in_memory(self.rows)), key)
        refuse_model(model)
        return model


def _in_memory(rows: Rows) -> Rows:
    """A stream's sample stands for all of it."""
    if rows.feed is None:
        return rows
    summary = replace(Summary.of(rows.values, rows.weights, rows.dtype), survey=rows.summary.survey)
    return replace(rows, summary=summary, feed=None)


def _template(family: Any, x: Any, n_components: Any, prior: Any, options: Any) -> Mixture:
    stream = as_stream(x)
    data = x.values if isinstance(x, Rows) else stream.peek() if stream else x
    is_several = isinstance(n_components, list | tuple)
    if is_several and not (isinstance(family, list | tuple) and len(family) == len(n_components)):
        raise ValueError(f"n_components is {n_components}, so family must be a list as long.")
    sizes = [as_count(n, "n_components") for n in (n_components if is_several else [n_components])]
    pairs = zip(family if is_several else [family], sizes, strict=True)
    groups = []
    for kind, size in pairs:
        group = template_for(kind, data, size, options)
        if stream and group.looks_at_values and not stream.endless:
            for later in stream.filled_data():
                group = group.covering(template_for(kind, later, size, options))
        groups.append(group)
    even = np.full(sum(sizes), 1 / sum(sizes), float_type(*jax.tree.leaves(groups)))
    return Mixture(even, groups if is_several else groups[0], prior=prior)


@program
def _start(starter: Starter, key: PRNGKeyArray) -> Mixture:
    fixed = held_constant(starter)
    model = search(fixed.template, fixed.rows, fixed.responsibilities, fixed.method, key)

    def linked(found: Array, given: Array) -> Array:
        """Gradients reach the priors and floors that the template holds, but not the data."""
        if not eqx.is_inexact_array(found):
            return found
        found = found + (given - jax.lax.stop_gradient(given))
        return jnp.where(fixed.rows.summary.valid, found, jnp.nan)

    return fixed.rows.everywhere(jax.tree.map(linked, model, starter.template))
