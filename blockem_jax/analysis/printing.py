"""Every number of a model, by name."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.families import naming
from blockem_jax.models.markov.model import HiddenMarkov
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import without_membership


def named_numbers(model: PyTree) -> Iterator[tuple[str, float]]:
    """Each parameter's entries, named by part, column and category where those have names."""
    stacks: list[tuple[str, Any, int]] = []
    if isinstance(model, HiddenMarkov):
        yield from _by_path({"initial": model.initial, "transition": model.transition})
        stacks = [("", model.emissions, 0)]
    elif isinstance(model, Mixture):
        yield from _by_path({"weights": model.weights})
        groups = without_membership(model).groups
        stacks = [(f"components[{n}]." * (len(groups) > 1), own, 0) for n, own in enumerate(groups)]
        # The first component's log odds are 0 by definition.
        stacks += [("membership.", model.membership, 1)] * (model.membership is not None)
    else:
        yield from _by_path(model)
    for prefix, family, first in stacks:
        for own in naming.parameters(family, prefix):
            for number in range(first, len(own.values)):
                for index, labels in own.entries():
                    yield own.title([number, *labels]), float(own.values[number, *index])


def _by_path(tree: PyTree) -> Iterator[tuple[str, float]]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        for index in np.ndindex(leaf.shape) if eqx.is_inexact_array(leaf) else ():
            yield name + str(list(index)) * bool(index), float(leaf[index])
