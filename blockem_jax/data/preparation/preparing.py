"""From the user's data to checked rows, wherever they are kept."""

import functools
from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from blockem_jax.data import arrays, rounding
from blockem_jax.data.arrays import Numbers
from blockem_jax.data.covariates import joined
from blockem_jax.data.meshes import under_any_mesh
from blockem_jax.data.preparation import checking
from blockem_jax.data.preparation.checking import cast, working_type
from blockem_jax.data.preparation.reading import Reading, read
from blockem_jax.data.preparation.schema import Form, Leeway, Model
from blockem_jax.data.preparation.shaping import shaped
from blockem_jax.data.preparation.streaming import Reader, count_stream, reader_of, require_host
from blockem_jax.data.rows import Data, Rows, measured
from blockem_jax.data.sampling import sampled
from blockem_jax.data.sequences import dealt_to_devices, has_steps
from blockem_jax.data.sources.base import Source, count_rows
from blockem_jax.data.sources.memory import InMemory
from blockem_jax.data.sources.sharded import Sharded, Split
from blockem_jax.data.streams import Chunk, DataLike, Stream, as_stream
from blockem_jax.numerics.control import is_traced, replace
from blockem_jax.programs.calls import program
from blockem_jax.programs.describing import is_direct

T = TypeVar("T")

_MOST_ROWS = 2**31 - 2**24


@under_any_mesh
def prepare(
    model: Model,
    data: DataLike,
    sample_weight: Numbers | None = None,
    labels: Numbers | None = None,
    *,
    covariates: Any = None,
    mesh: Mesh | None = None,
) -> Rows:
    """Check `data` once, and put a copy on the device with its weights and known labels.

    Every function that takes data also takes the result, and then skips these steps:

        rows = bem.prepare(model, x, sample_weight=weights)
        statistics, objective = bem.e_step(model, rows)

    - `model`: says which columns to read, and what they may hold. A model of another kind can use
      the result too: it finds its columns by name, and checks them for itself.
    - `data`: an array, a table, a dictionary or tuple of those, or a stream. A stream is read
      twice, and stays where it is.
    - `sample_weight`: one number, 0 or more, for each row.
    - `labels`: each row's known component, or -1.
    - `covariates`: as in `fit`, for a model that has a `Membership`.
    - `mesh`: divides the rows among its devices. Each process gives its own rows.
    """
    chunk = Chunk(joined(data, covariates), sample_weight, labels)
    return read_rows(model, chunk, mesh=mesh, keep=True)


def read_rows(
    model: Model,
    chunk: Chunk,
    *,
    mesh: Mesh | None = None,
    dtype: np.dtype | None = None,
    keep: bool = False,
) -> Rows:
    """As `read_shaped`, for a model that is to stay as it is."""
    return read_shaped(model, chunk, Leeway.NONE, mesh, dtype, keep)[0]


def read_shaped(
    model: Model,
    chunk: Chunk,
    leeway: Leeway,
    mesh: Mesh | None = None,
    dtype: np.dtype | None = None,
    keep: bool = False,
    n_fits: int = 1,
) -> tuple[Rows, Form]:
    """The one way in for data that is to be fitted, and the form that the model must take for it.

    `dtype` overrides the usual type. Unless asked to `keep` them, the rows may share the caller's
    memory. Whoever uses them must then return through `finished`.
    """
    if isinstance(rows := chunk.data, Rows):
        if chunk.sample_weight is not None or chunk.labels is not None or mesh is not None:
            raise ValueError(
                "The data is already prepared. Give sample_weight and labels to `prepare`."
            )
        if not rows.source.is_resident:
            require_host(model)
        if suits(model, rows, dtype):
            return rows, Form.of(model)
        if reader := reader_of(rows):
            chunk = Chunk(reader.stream)
    if (stream := as_stream(*chunk)) is not None and mesh is None:
        reader = Reader(model, stream, "data", dtype)
        data = count_stream(reader)
        checking.refuse_rounded_columns(model, reader.origin.unrounded, data.dtype)
        survey = _settled(_survey(reader.model, data), reader.origin.unrounded, data.dtype, False)
        rows = measured(data, survey, _structure(model))
        return replace(rows, origin=reader.origin), Form.of(model)
    if isinstance(chunk.data, Stream):
        raise ValueError("A Stream is fed to one device. Give a mesh arrays instead.")
    source, reading, form = placed(model, chunk, "data", leeway, mesh, dtype, keep, n_fits)
    working = form.working(cast(model, source.dtype))
    facts, survey = _measure(working, source, reading.labels_hold)
    if not is_traced(facts.valid) and not facts.valid:
        checking.refuse_rows(model, as_read(source, reading), reading.origin.unrounded, "data")
    unrounded = unrounded_rows(model, chunk.data, reading)
    checking.refuse_rounded_columns(model, unrounded, source.dtype)
    origin = replace(reading.origin, unrounded=sampled(unrounded) if keep else unrounded)
    data = replace(facts, source=source, origin=origin)
    survey = _settled(survey, unrounded, source.dtype, Leeway.COLUMNS in form.leeway)
    return measured(data, survey, _structure(working)), form


def _settled(survey: PyTree, unrounded: PyTree, dtype: np.dtype, can_shed: bool) -> PyTree:
    """Lets the parts of a survey check what they found, now that the host can see it."""

    def can_settle(part: object) -> bool:
        return hasattr(type(part), "settled")

    def settled(part: Any) -> Any:
        return part.settled(is_blurred, can_shed) if can_settle(part) else part

    is_blurred = functools.cache(lambda: rounding.blurs_into_few(unrounded, dtype))
    return survey if is_traced(survey) else jax.tree.map(settled, survey, is_leaf=can_settle)


def as_read(source: Source, reading: Reading) -> Source:
    """The rows of `source` in the user's own shape."""
    is_rearranged = source.is_local or has_steps(reading.batch.values)
    return InMemory(reading.batch, source.dtype) if is_rearranged else source


def placed(
    model: Model,
    chunk: Chunk,
    name: str,
    leeway: Leeway,
    mesh: Mesh | None = None,
    dtype: np.dtype | None = None,
    keep: bool = False,
    n_fits: int = 1,
) -> tuple[Source, Reading, Form]:
    """Unchecked rows on their devices."""
    if isinstance(rows := chunk.data, Rows):
        reading = read(model, Chunk(given_data(rows), rows.weights, rows.labels), name, dtype)
        if rows.origin and reading.dtype.itemsize > rows.dtype.itemsize:
            rounding.refuse_widening(rows.origin.unrounded, rows.dtype, name)
        source = replace(rows.source, held=reading.batch, dtype=reading.dtype)
        return source, reading, Form.of(model)
    reading = read(model, chunk, name, dtype)
    batch, dtype = reading.batch, reading.dtype
    if not 0 < count_rows(batch) <= _MOST_ROWS:
        shape = jax.tree.leaves(batch)[0].shape
        raise ValueError(
            f"{name} has {shape[0]} rows (shape {shape}). Give from 1 to {_MOST_ROWS:,}, or a "
            "Stream."
        )
    # Under vmap or grad, the device may still be at work when the call returns.
    if keep or is_traced((model, batch)):
        batch = jax.tree.map(arrays.owned, batch)
    if (split := Split.found_in(batch.values)) is not None:
        if has_steps(batch.values):
            raise ValueError("Sequences must lie whole on a device. Give `prepare` the mesh.")
        return Sharded(jax.device_put(batch, split.by_row), dtype, split), reading, Form.of(model)
    if mesh is not None:
        split = Split.over(mesh)
        if has_steps(batch.values):
            batch = dealt_to_devices(batch, dtype, split.n_shards)
        return Sharded.spread(batch, dtype, split), reading, Form.of(model)
    if leeway and is_direct(model, batch):
        source, form = shaped(model, batch, dtype, leeway, n_fits)
        return source, reading, form
    return InMemory(jax.tree.map(arrays.on_device, batch), dtype), reading, Form.of(model)


def given_data(rows: Rows) -> Any:
    """Prepared rows as the user gave them, in so far as they were read."""
    if reader := reader_of(rows):
        return reader.stream
    return rows.values if rows.origin is None else rows.origin.restored(rows.values)


def unrounded_rows(model: Model, data: object, reading: Reading) -> PyTree:
    """What there is of the rows from before they were rounded, as `model` reads them."""
    if not isinstance(data, Rows) or data.origin is None or data.origin.unrounded is None:
        given = reading.origin.unrounded
    elif is_traced(data.origin):
        return None
    else:
        sample = Chunk(data.origin.restored(data.origin.unrounded))
        given = read(model, sample, "data", reading.dtype).origin.unrounded
    return given if rounding.any_can_round(given, reading.dtype) else None


def refuse_rounded_model(model: Model, rows: Rows) -> None:
    """A column can be wide overall, yet too coarsely rounded for the clusters found in it."""
    origin = reader.origin if (reader := reader_of(rows)) else rows.origin
    checking.refuse_rounded_clusters(model, origin and origin.unrounded, rows.dtype)


def finished(outcome: T, model: Model, rows: Rows) -> T:
    """The end of a call that has used `model` on rows which it does not keep."""
    jax.block_until_ready(outcome)
    refuse_rounded_model(model, rows)
    return outcome


def suits(model: Model, rows: Rows, dtype: np.dtype | None = None) -> bool:
    """Whether `model` would have read, checked and measured these rows just as they are."""
    wanted = working_type(model, rows.stand_in) if dtype is None else dtype
    if rows.checked_for != _structure(model) or rows.dtype != wanted:
        return False
    model.schema.check_shapes(rows.source.held.values)
    return True


def _structure(model: Model) -> Hashable:
    """All that decides how a model reads, checks and measures rows. Its size does not."""
    leaves, structure = jax.tree.flatten(model)
    return structure, tuple(np.shape(leaf)[1:] for leaf in leaves)


@program
def _measure(model: Model, source: Source, labels_hold: Any) -> tuple[Data, PyTree]:
    data = checking.checked(model, source)
    facts = replace(data, source=None, valid=data.valid & labels_hold)  # returning rows copies them
    return source.everywhere((facts, model.schema.survey(data)))


@program
def _survey(model: Model, data: Data) -> PyTree:
    return model.schema.survey(data)
