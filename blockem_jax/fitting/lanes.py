"""Many fits at once: their keys, and how many go into a batch."""

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from blockem_jax.data.sources.padded import Padded
from blockem_jax.data.sources.sharded import Split
from blockem_jax.fitting.task import Task
from blockem_jax.models.base import LatentModel, count_parameters
from blockem_jax.numerics import buckets, hardware
from blockem_jax.numerics.control import is_traced, is_tracing
from blockem_jax.programs.calls import program_with_static

_FEWEST_KEYS = 256


def split_key(key: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """`jax.random.split`, which would compile for each count."""
    # With JAX's default generator, the first keys do not depend on how many follow.
    is_stable = jax.config.values["jax_threefry_partitionable"]
    is_stable &= jax.random.key_impl(key) == "threefry2x32"
    made = buckets.rounded_up(max(count, _FEWEST_KEYS)) if is_stable else count
    if is_traced(key) or is_tracing():
        return jax.random.split(key, count)
    return keys_at(_split(key, made), np.arange(count))


@program_with_static("count")
def _split(key: PRNGKeyArray, count: int) -> PRNGKeyArray:
    return jax.random.split(key, count)


def keys_at(keys: PRNGKeyArray, index: int | Array | np.ndarray) -> PRNGKeyArray:
    """`keys[index]`, which would compile for each shape."""
    if is_traced((keys, index)) or is_tracing():
        return keys[index]
    words = np.asarray(jax.random.key_data(keys))[np.asarray(index)]
    return jax.random.wrap_key_data(jax.device_put(words), impl=jax.random.key_impl(keys))


def count_lanes(model: LatentModel, task: Task, n_fits: int, split: Split | None = None) -> int:
    """How many fits to run at once, in batches of even size."""
    n_rows, size = len(task.rows), count_parameters(model)
    numbers = 3 * max(model.schema.n_labels, 1) * n_rows + 32 * size
    most = hardware.lanes_at_once(numbers * task.rows.dtype.itemsize)
    devices = 1 if split is None else split.n_shards
    each = -(-n_fits // devices)
    lanes = -(-each // -(-each // most))
    if isinstance(task.rows.source, Padded):
        lanes = buckets.for_lanes(lanes, n_rows, size)
    return devices * lanes


def in_batches(n_fits: int, lanes: int) -> Int[np.ndarray, "batches lanes"]:
    """The fits in each batch. The last repeats some, so that all have one shape."""
    return np.arange(-(-n_fits // lanes) * lanes).reshape(-1, lanes) % n_fits
