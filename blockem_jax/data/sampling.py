"""A bounded sample of rows that pass by once."""

import jax
import numpy as np
from jaxtyping import PyTree

from blockem_jax.data.sources.base import Batch, count_rows
from blockem_jax.numerics.control import take

_SAMPLE_ROWS = 32_768
_SAMPLE_BYTES = 2**26
_RUNS = 16
# In standard errors. Runs of a shuffled stream all but never differ by this much.
_SORTED = 6


def row_bytes(batch: Batch) -> int:
    return sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(batch))


def _most_rows(batch: Batch) -> int:
    return int(np.clip(_SAMPLE_BYTES // row_bytes(batch), 256, _SAMPLE_ROWS))


def sampled(values: PyTree) -> PyTree:
    """A copy on the host of some of the rows, if there are any."""
    if values is None:
        return None
    n_rows, most = count_rows(values), _most_rows(Batch(values))
    index = np.random.default_rng(0).choice(n_rows, min(n_rows, most), replace=False)
    return take(jax.device_get(values), np.sort(index))


class Sample:
    """Priority sampling: the rows with the largest weight / uniform stand for all of them."""

    def __init__(self) -> None:
        self.rng, self.threshold, self.most = np.random.default_rng(0), 0.0, _SAMPLE_ROWS
        self.kept: list[tuple[Batch, np.ndarray]] = []
        self.n_kept = 0

    def add(self, batch: Batch) -> None:
        self.most = _most_rows(batch)
        weights = 1 if batch.weights is None else batch.weights
        priority = weights / (1 - self.rng.random(count_rows(batch)))
        self._raise_threshold(priority)
        (index,) = np.nonzero(priority > self.threshold)
        if len(index):
            self.kept.append((take(batch, index), priority[index]))
            self.n_kept += len(index)
        if self.n_kept > 2 * self.most:
            self._trim()

    def _raise_threshold(self, priority: np.ndarray) -> None:
        priority = priority[priority > self.threshold]
        if len(priority) > self.most:
            self.threshold = np.partition(priority, -self.most - 1)[-self.most - 1]

    def _trim(self) -> None:
        batch, priority = jax.tree.map(lambda *parts: np.concatenate(parts), *self.kept)
        self._raise_threshold(priority)
        self.kept = [take((batch, priority), priority > self.threshold)]
        self.n_kept = len(self.kept[0][1])

    def batch(self) -> Batch:
        """The rows kept, in their order."""
        self._trim()
        batch = self.kept[0][0]
        if batch.weights is None:
            return batch
        return batch._replace(weights=np.maximum(batch.weights, float(self.threshold)))


def is_trendless(sample: Batch) -> bool:
    """Whether early and late rows are alike in each column's level and spread."""
    length = count_rows(sample) // _RUNS
    for leaf in jax.tree.leaves(sample.values) if length else []:
        table = np.nan_to_num(leaf[: length * _RUNS].reshape(_RUNS, length, -1).astype(float))
        table -= table.mean(axis=(0, 1))
        for measure in (table, np.abs(table) - np.abs(table).mean(axis=(0, 1))):
            if np.any(np.abs(measure.mean(1)) > _SORTED * measure.std(axis=(0, 1)) / length**0.5):
                return False
    return True
