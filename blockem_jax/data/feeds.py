"""The host's side of a streamed fit: the pieces of one epoch after another."""

import itertools
import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from blockem_jax.data.pieces import Piece, recut
from blockem_jax.data.sources.base import Batch
from blockem_jax.data.streams import Stream
from blockem_jax.programs.hosting import Service


class Cut(NamedTuple):
    """How an epoch is divided."""

    n_rows: int
    n_pieces: int
    shuffled: bool
    unit: int  # every piece holds a multiple of this many rows

    @property
    def capacity(self) -> int:
        return self.unit * -(-self.n_rows // (self.unit * self.n_pieces))

    def sizes(self) -> Iterator[int]:
        units = self.n_rows // self.unit
        edges = (self.unit * (n * units // self.n_pieces) for n in range(self.n_pieces + 1))
        return (end - first for first, end in itertools.pairwise(edges))


class Reader(Protocol):
    """A stream as some model reads it."""

    stream: Stream

    def batches(self, shuffled: bool) -> Iterator[Batch]: ...

    def check(self, piece: Piece) -> None: ...


class Feed(Service):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader, self.endless = reader, reader.stream.endless
        self.pieces: Iterator[Piece] = iter(())
        self.asked: tuple[Cut | None, int] = (None, -1)
        self.latest: Piece | None = None
        self.coming: Piece | None = None

    def answer(self, topic: tuple[Cut, tuple[str, ...]], number: int) -> tuple[Batch, np.int32]:
        cut, keys = topic
        if self.asked != (cut, number) or (cut.n_pieces == 1 and not self.endless):
            if number == 0 and not (self.endless and self.asked[0] == cut):
                self.pieces, self.coming = self._epoch(cut), None
            self.look_ahead()
            self.latest, self.coming, self.asked = self.coming, None, (cut, number)
        assert self.latest is not None
        batch, count, _ = self.latest
        return batch._replace(values=reduce(operator.getitem, keys, batch.values)), np.int32(count)

    def look_ahead(self) -> None:
        # An error ends the iterator, so whatever is asked next must start another.
        asked, self.asked = self.asked, (None, -1)
        self.coming = self.coming or next(self.pieces, None)
        self.asked = asked

    def _epoch(self, cut: Cut) -> Iterator[Piece]:
        sizes = list(cut.sizes())
        # One more row is asked for, and must not come.
        wanted = itertools.cycle(sizes) if self.endless else [*sizes, 1]
        pieces, seen = recut(self.reader.batches(cut.shuffled), wanted, cut.capacity), 0
        for size in itertools.cycle(sizes) if self.endless else sizes:
            piece = next(pieces, None)
            seen += piece.count if piece else 0
            if piece is None or piece.count < size:
                raise ValueError(self._mismatch(cut, f"{seen:,}"))
            if seen == cut.n_rows and not self.endless and next(pieces, None):
                raise ValueError(self._mismatch(cut, "more"))
            self.reader.check(piece)
            yield piece

    def _mismatch(self, cut: Cut, count: str) -> str:
        if self.endless:
            return f"The endless stream ended after {count} rows. Leave out endless=True."
        return (
            f"The stream gave {cut.n_rows:,} rows in its first epoch, but {count} in a later one. "
            "Its function must start a new iterator over the same rows each time it is called."
        )
