"""Making `fit` run as scikit-learn's does: from the very start given, and over several calls."""

import hashlib
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from blockem_jax.data.rows import Rows
from blockem_jax.fitting.host import Journal, Progress
from blockem_jax.fitting.rounds import Run
from blockem_jax.fitting.task import Task
from blockem_jax.models.mixture.engine import MixtureEngine
from blockem_jax.models.mixture.model import Mixture
from blockem_jax.models.mixture.parameters import M
from blockem_jax.numerics.control import replace


class Start(Mixture):
    """Gaussians whose first E-step sees a constant column as they were given.

    `fit` would first shrink that column to a floor, far below the ridge that later rounds add.
    """

    @property
    def engine(self) -> MixtureEngine[Self]:
        return _Unshrunk(self)


class _Unshrunk(MixtureEngine[M]):
    def project(self, rows: Rows) -> M:
        (survey,) = rows.survey
        reach = jnp.maximum(survey.reach, jnp.finfo(rows.dtype).tiny)
        return super().project(replace(rows, survey=(replace(survey, reach=reach),)))


class Pause(Journal):
    """A checkpoint in memory, so that a solver and its stop rule outlast a call of `fit`."""

    def __init__(self, run: Run | None) -> None:
        self.run = run

    @property
    def rounds(self) -> int:
        return 0 if self.run is None else int(self.run.rounds)

    def resume(self, task: Task, fresh: Progress) -> Progress:
        return fresh if self.run is None else (jax.device_put(self.run), fresh[1])

    def record(self, progress: Progress, force: bool = False) -> None:
        self.run = progress[0]


def digest(*parts: object) -> bytes:
    """Of arrays by their contents, and of anything else by its `repr`."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(np.ascontiguousarray(part).data)
            part = part.shape, part.dtype
        total.update(repr(part).encode())
    return total.digest()
