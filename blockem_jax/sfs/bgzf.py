"""BGZF: a chain of small gzip members, any of which can be inflated alone."""

import array
import struct
import zlib
from concurrent.futures import Executor
from pathlib import Path
from typing import BinaryIO

import numpy as np

_HEADER = bytes.fromhex("1f8b08040000000000ff060042430200")
_FRAME_BYTES = 26
_MOST_PAYLOAD = 2**16
_FILL = 65280  # leaves room for data that does not compress
_GZIP = 31


class Bgzf:
    """Reads ranges of a file's inflated content."""

    def __init__(self, path: Path, pool: Executor) -> None:
        self.path, self._pool, size = path, pool, path.stat().st_size
        places, offsets = array.array("q", [0]), array.array("q", [0])
        with path.open("rb", buffering=0) as file:
            header = file.read(18)
            while places[-1] < size:
                if len(header) == 18 and (header[:4], header[12:14]) != (_HEADER[:4], b"BC"):
                    raise ValueError(f"{path} is damaged or not BGZF, at byte {places[-1]:,}.")
                length = int.from_bytes(header[16:], "little") + 1
                if length < _FRAME_BYTES or places[-1] + length > size:
                    raise ValueError(f"{path} is truncated: it ends within a compressed block.")
                file.seek(places[-1] + length - 4)
                tail = file.read(22)
                header, payload = tail[4:], int.from_bytes(tail[:4], "little")
                if payload > _MOST_PAYLOAD:
                    raise ValueError(f"{path} is damaged, at byte {places[-1]:,}.")
                places.append(places[-1] + length)
                offsets.append(offsets[-1] + payload)
        self.places, self.offsets = np.asarray(places), np.asarray(offsets)
        self.size = int(self.offsets[-1])
        self._inflated: dict[int, bytes] = {}

    def locate(self, virtual_offset: int) -> int | None:
        """The place in the inflated content that a virtual offset names, if it names one."""
        member = int(np.searchsorted(self.places, virtual_offset >> 16))
        if member == len(self.places) or self.places[member] != virtual_offset >> 16:
            return None
        return int(self.offsets[member]) + (virtual_offset & 0xFFFF)

    def read(self, start: int, end: int) -> memoryview:
        """Members that the last call inflated are reused, so ranges may overlap."""
        first = int(np.searchsorted(self.offsets, start, "right")) - 1
        wanted = range(first, min(int(np.searchsorted(self.offsets, end)), len(self.places) - 1))
        kept = self._inflated
        if fresh := [member for member in wanted if member not in kept]:
            with self.path.open("rb") as file:
                file.seek(base := self.places[fresh[0]])
                raw = memoryview(file.read(self.places[fresh[-1] + 1] - base))
            parts = (raw[self.places[n] - base : self.places[n + 1] - base] for n in fresh)
            spread = self._pool.map if len(fresh) > 2 else map
            kept = kept | dict(zip(fresh, spread(self._inflate, fresh, parts), strict=True))
        self._inflated = {member: kept[member] for member in wanted}
        skip = start - int(self.offsets[first])
        return memoryview(b"".join(kept[member] for member in wanted))[skip : skip + end - start]

    def _inflate(self, member: int, compressed: memoryview) -> bytes:
        inflater = zlib.decompressobj(_GZIP)
        try:
            payload = inflater.decompress(compressed, _MOST_PAYLOAD + 1)
        except zlib.error:
            payload = b""
        if not inflater.eof or len(payload) != self.offsets[member + 1] - self.offsets[member]:
            raise ValueError(
                f"{self.path} is damaged, in the block at byte {self.places[member]:,}."
            )
        return payload


def _member(payload: bytes) -> bytes:
    packed = zlib.compress(payload, 1, -zlib.MAX_WBITS)
    length = struct.pack("<H", len(packed) + _FRAME_BYTES - 1)
    return _HEADER + length + packed + struct.pack("<II", zlib.crc32(payload), len(payload))


def write(file: BinaryIO, content: bytes, pool: Executor) -> None:
    """Append whole members. Empty `content` gives the member that ends a file."""
    payloads = [content[at : at + _FILL] for at in range(0, len(content), _FILL)]
    file.writelines(pool.map(_member, payloads or [b""]))
