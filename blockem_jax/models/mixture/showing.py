"""A mixture's parameters as tables."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from blockem_jax.families import naming
from blockem_jax.families.naming import Parameter
from blockem_jax.models.mixture.parameters import MixtureParameters, without_membership
from blockem_jax.models.summary import Summary, Table, by_component, criteria
from blockem_jax.numerics.control import is_traced


def can_show(model: MixtureParameters) -> bool:
    """Whether it is one model with values. Transforms also make trees of shapes, or of None."""
    is_plain = all(map(eqx.is_array, jax.tree.leaves(model))) and not is_traced(model)
    return is_plain and np.ndim(model.weights) == 1


def family_name(family: Any) -> str:
    kinds = dict.fromkeys(type(own).__name__ for own in naming.leaf_families(family))
    return " x ".join(kinds) + (f" {family.structure}" if hasattr(family, "letters") else "")


def _stacks(model: MixtureParameters) -> Iterator[tuple[str, int, list[Parameter]]]:
    """For each table: its title, its first component and its parameters."""
    first, groups = 0, without_membership(model).groups
    for number, group in enumerate(groups):
        weights = np.asarray(model.weights)[first : first + group.n_components]
        title = f"{number}: " * (len(groups) > 1) + family_name(group)
        yield title, first, [Parameter("weight", weights, list), *naming.parameters(group)]
        first += group.n_components
    if model.membership is not None:
        yield "log odds of each component", 0, list(naming.parameters(model.membership))[::-1]


def brief(model: MixtureParameters) -> Summary:
    return Summary({title: by_component(own, first, True) for title, first, own in _stacks(model)})


def summary(model: Any, n_rows: float | None, log_likelihood: float | None) -> Summary:
    if not can_show(model):
        raise TypeError("summary needs the values of one model, and not a batch or a traced one.")
    weights = np.asarray(model.weights, float)
    classes: Table = {"component": list(range(len(weights))), "weight": weights.tolist()}
    fit: dict[str, Any] = {"n_parameters": int(model.n_parameters)}
    if n_rows is not None and log_likelihood is not None:
        classes["rows"] = (n_rows * weights).tolist()
        fit = {"rows": n_rows} | criteria(log_likelihood, fit["n_parameters"], n_rows)
    tables = {"fit": {name: [value] for name, value in fit.items()}, "classes": classes}
    return Summary(
        tables | {title: by_component(own, first) for title, first, own in _stacks(model)}
    )
