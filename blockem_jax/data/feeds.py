"""Feeding a stream to compiled code.

The fold over a stream is a loop whose body asks the host for the next piece. So every solver and
M-step reads a stream through the same code as rows in memory.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Int

from blockem_jax.data.pieces import Batch, joined, read_ahead, recut
from blockem_jax.data.rows import Rows, count_rows


class Cut(NamedTuple):
    """How an epoch is divided."""

    n_rows: int
    n_pieces: int
    shuffled: bool

    @property
    def capacity(self) -> int:
        return -(-self.n_rows // self.n_pieces)

    def sizes(self) -> Iterator[int]:
        edges = (n * self.n_rows // self.n_pieces for n in range(self.n_pieces + 1))
        return (end - first for first, end in itertools.pairwise(edges))


class Server:
    """The host's side of a feed. After an error it serves NaN, until `raise_error` is called."""

    def __init__(self, batches: Callable[[bool], Iterator[Batch]], endless: bool) -> None:
        self.batches, self.endless = batches, endless
        self.error: BaseException | None = None
        self.pieces: Iterator[tuple[Batch, np.int32]] = iter(())
        self.latest: tuple[Cut | None, int, Any] = (None, -1, None)

    def _epoch(self, cut: Cut) -> Iterator[tuple[Batch, np.int32]]:
        sizes = list(cut.sizes())
        # One more row is asked for, and must not come.
        wanted = itertools.cycle(sizes) if self.endless else [*sizes, 1]
        groups, seen = recut(self.batches(cut.shuffled), wanted), 0
        for size in itertools.cycle(sizes):
            parts = next(groups, [])
            found = sum(map(count_rows, parts))
            seen += found
            is_last = seen == cut.n_rows and not self.endless
            if found < size or (is_last and next(groups, None)):
                raise ValueError(self._mismatch(cut, "more" if found == size else f"{seen:,}"))
            yield joined(parts, cut.capacity), np.int32(size)
            if is_last:
                return

    def _mismatch(self, cut: Cut, count: str) -> str:
        if self.endless:
            return f"The endless stream ended after {count} rows. Leave out endless=True."
        return (
            f"The stream gave {cut.n_rows:,} rows in its first epoch, but {count} in a later one. "
            "Its function must start a new iterator over the same rows each time it is called."
        )

    def serve(self, cut: Cut, part: tuple[str, ...], blank: Any, number: int) -> Any:
        try:
            if self.error is None:
                batch, size = self._piece(cut, number)
                batch = batch._replace(values=reduce(operator.getitem, part, batch.values))
                return jax.tree.map(_packed, batch), size
        except BaseException as error:  # it cannot pass through compiled code
            self.error, self.latest = error, (None, -1, None)
        batch, _ = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), blank)
        return batch, np.int32(-1)

    def _piece(self, cut: Cut, number: int) -> Any:
        if self.latest[:2] != (cut, number) or (cut.n_pieces == 1 and not self.endless):
            carries_on = self.latest[0] == cut and self.endless
            if number == 0 and not carries_on:
                self.pieces = read_ahead(self._epoch(cut))
            self.latest = (cut, number, next(self.pieces))
        return self.latest[2]


def _packed(leaf: np.ndarray) -> np.ndarray:
    """64-bit numbers as pairs of words: the callback's thread may have x64 off, and round them."""
    return leaf[..., None].view(np.uint32) if leaf.dtype.itemsize == 8 else leaf


def _packed_shape(like: Array, n_rows: int) -> jax.ShapeDtypeStruct:
    none = _packed(np.zeros((0, *like.shape[1:]), like.dtype))
    return jax.ShapeDtypeStruct((n_rows, *none.shape[1:]), none.dtype)


def _unpacked(leaf: Array, like: Array) -> Array:
    return leaf if leaf.dtype == like.dtype else jax.lax.bitcast_convert_type(leaf, like.dtype)


_servers: dict[int, Server] = {}
_numbers = itertools.count()


def _serve(cut: Cut, part: tuple[str, ...], blank: Any, handle: Array, number: Array) -> Any:
    return _servers[int(handle)].serve(cut, part, blank, int(number))


class Feed(eqx.Module):
    """Stands for all the rows of a stream, in `Rows` that hold only a sample of them."""

    handle: Any  # an array, so that a new stream of the same size compiles nothing
    n_rows: int = eqx.field(static=True)
    piece_rows: int = eqx.field(static=True)
    weighted: bool = eqx.field(static=True)
    endless: bool = eqx.field(static=True)
    can_shuffle: bool = eqx.field(static=True)
    # Whether runs of rows look alike, once shuffled if possible.
    mixed: bool = eqx.field(static=True)
    part: tuple[str, ...] = eqx.field(static=True, default=())  # keys into the values

    @staticmethod
    def handle_for(server: Server) -> np.ndarray:
        handle = np.array(next(_numbers), np.int32)
        _servers[int(handle)] = server
        weakref.finalize(handle, _servers.pop, int(handle))
        return handle

    def cut(self, n_blocks: int = 1, shuffled: bool = False, whole_blocks: bool = False) -> Cut:
        each = 1 if whole_blocks else -(-self.n_rows // (n_blocks * self.piece_rows))
        return Cut(self.n_rows, n_blocks * each, shuffled and self.can_shuffle)

    def piece(self, rows: Rows, cut: Cut, number: Int[Array, ""]) -> Rows:
        """Piece `number` of an epoch. Pieces must be asked for in order, but may be repeated."""
        like = Batch(rows.values, rows.weights if self.weighted else None, rows.labels)
        shapes = (
            jax.tree.map(lambda leaf: _packed_shape(leaf, cut.capacity), like),
            jax.ShapeDtypeStruct((), jnp.int32),
        )
        serve = partial(_serve, cut, self.part, shapes)
        packed, size = io_callback(serve, shapes, self.handle, number, ordered=True)
        batch = jax.tree.map(_unpacked, packed, like)
        real = (jnp.arange(cut.capacity, dtype=jnp.int32) < size).astype(rows.dtype)
        weights = real if batch.weights is None else real * batch.weights
        return Rows(batch.values, jnp.where(size < 0, jnp.nan, weights), rows.summary, batch.labels)


def raise_source_error(outcome: Any, *sources: Rows | None, model: Any = None) -> Any:
    """`outcome`, unless a stream failed in making it. The error then carries `model`."""
    for rows in sources:
        if rows is None or rows.feed is None:
            continue
        jax.block_until_ready(outcome)
        jax.effects_barrier()
        server = _servers[int(rows.feed.handle)]
        error, server.error = server.error, None
        if error is not None:
            if model is not None:
                vars(error)["model"] = model
                error.add_note("The last good model of the fit is this error's `model`.")
            raise error
    return outcome
