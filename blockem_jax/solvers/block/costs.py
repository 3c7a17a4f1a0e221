"""What updating each block costs, and the stopwatch that measures it."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from blockem_jax.data.rows import Rows
from blockem_jax.families.kernel import PerComponent
from blockem_jax.models.base import Scalar
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.numerics.control import replace

T = TypeVar("T")

_PROBE_ROWS = 65_536
_PROBES = 5


def _for_each_block(model: Mixture, by_stack: list[float]) -> PerComponent:
    sizes = [group.n_components for group in model.groups]
    return jnp.asarray(np.repeat(by_stack, sizes), model.weights.dtype)


def structural_costs(model: Mixture) -> PerComponent:
    return _for_each_block(model, [group.traits.cost for group in model.groups])


@jax.jit
def _em_round(model: Mixture, rows: Rows) -> Mixture:
    return model.m_step(model.engine.expect(rows).statistics, rows)


def measured_costs(model: Mixture, rows: Rows) -> PerComponent:
    """Microseconds for each block's E-step and M-step, from timing each stack on some rows."""
    rows, costs = rows.thinned(_PROBE_ROWS), []
    for group, survey in zip(model.groups, rows.survey, strict=True):
        alone = Mixture(jnp.full(group.n_components, 1 / group.n_components, rows.dtype), group)
        own_rows = replace(rows.edited(labels=None), survey=(survey,))
        seconds = min(_timed(_em_round, alone, own_rows)[1] for _ in range(_PROBES))
        costs.append(1e6 * seconds / group.n_components)
    return _for_each_block(model, costs)


def _timed(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    began = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - began


_compiled = functools.cache(jax.jit)


class Stopwatch:
    """Runs the phases of a round. If it is on, each is its own program, and is waited for."""

    def __init__(self, on: bool) -> None:
        self.on = on
        self.began = time.perf_counter()
        self.seconds: dict[str, float] = {}

    def run(self, name: str, phase: Callable[..., T], *arguments: object) -> T:
        if not self.on:
            return phase(*arguments)
        outcome, self.seconds[name] = _timed(_compiled(phase), *arguments)
        return outcome

    def readings(self) -> dict[str, Scalar]:
        seconds = self.seconds | {"total": time.perf_counter() - self.began}
        return {f"{name}_seconds": jnp.float32(value) for name, value in seconds.items()}
