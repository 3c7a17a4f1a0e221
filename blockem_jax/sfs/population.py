"""One population's three SAF files."""

import bisect
import os
import struct
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockem_jax.data.disk import FilePath
from blockem_jax.sfs.bgzf import Bgzf
from blockem_jax.sfs.records import Records

SUFFIXES = (".saf.idx", ".saf.pos.gz", ".saf.gz")
MAGIC = {3: b"safv3\0\0\0", 4: b"safv4\0\0\0"}
_MOST_BINS = 2**16
_WALK_BYTES = 2**22


def member_paths(path: FilePath) -> list[Path]:
    """The index, positions and likelihoods, from the name of any of them or their prefix."""
    name = os.fspath(path)
    prefix = next((name.removesuffix(s) for s in (*SUFFIXES, ".saf") if name.endswith(s)), name)
    return [Path(prefix + suffix) for suffix in SUFFIXES]


class Contig(NamedTuple):
    name: str
    n_sites: int
    positions_at: int  # in the inflated files
    records_at: int
    records_end: int


class Population:
    def __init__(self, path: FilePath, pool: Executor) -> None:
        paths = member_paths(path)
        for member in paths:
            if not member.is_file():
                raise FileNotFoundError(
                    f"{member} does not exist. A population needs its {', '.join(SUFFIXES)} files."
                )
        self.index = paths[0]
        entries = self._read_index()
        self.positions, self.records = Bgzf(paths[1], pool), Bgzf(paths[2], pool)
        for file in (self.positions, self.records):
            if file.size < 8 or bytes(file.read(0, 8)) != MAGIC[self.version]:
                raise self._mismatch(file, f"it does not begin as SAF version {self.version}")
        self.contigs = self._locate(entries)
        # Where records begin, by contig and site. Version 4 learns these as it goes.
        self._starts = {(name, 0): contig.records_at for name, contig in self.contigs.items()}
        self._walked = dict.fromkeys(self.contigs, 0)

    def _mismatch(self, file: Bgzf, detail: str) -> ValueError:
        return ValueError(
            f"{file.path} does not match {self.index}, or one is truncated: {detail}."
        )

    def _read_index(self) -> list[tuple[str, int, int, int]]:
        with self.index.open("rb") as file:
            head = file.read(16)
            versions = [version for version, magic in MAGIC.items() if head[:8] == magic]
            if not versions or len(head) < 16:
                raise ValueError(
                    f"{self.index} is truncated, or not a SAF index of version 3 or 4."
                )
            content = file.read()
        self.version, self.n_bins = versions[0], int.from_bytes(head[8:], "little") + 1
        if not 2 <= self.n_bins <= _MOST_BINS:
            raise ValueError(
                f"{self.index} claims {self.n_bins:,} bins; 2 to {_MOST_BINS:,} are read."
            )
        numbers, entries, at = struct.Struct(f"<{self.version}Q"), [], 0
        while at < len(content):
            name_end = at + 8 + int.from_bytes(content[at : at + 8], "little")
            if name_end + numbers.size > len(content):
                raise ValueError(f"{self.index} is truncated or damaged, at byte {16 + at}.")
            n_sites, *_, positions, records = numbers.unpack_from(content, name_end)
            entries.append((os.fsdecode(content[at + 8 : name_end]), n_sites, positions, records))
            at = name_end + numbers.size
        if len({entry[0] for entry in entries}) < len(entries):
            raise ValueError(f"{self.index} lists a contig twice.")
        return [entry for entry in entries if entry[1]]

    def _locate(self, entries: list[tuple[str, int, int, int]]) -> dict[str, Contig]:
        """The contigs, once they are known to account for every byte of both files."""
        spans = []
        for file, column in ((self.positions, 2), (self.records, 3)):
            starts = [file.locate(int(entry[column])) or 0 for entry in entries]
            edges = [*sorted(starts), file.size]
            if edges[0] != 8 or len(set(edges)) < len(edges) or edges[-1] < max(edges):
                raise self._mismatch(file, "the contigs do not begin where the index says")
            end_of = dict(zip(edges, edges[1:], strict=False))  # noqa: RUF007
            spans.append([(start, end_of[start]) for start in starts])
        least, most = (self.n_bins,) * 2 if self.version == 3 else (2, 2 + self.n_bins)
        contigs = {}
        for (name, n_sites, *_), positions, records in zip(entries, *spans, strict=True):
            if positions[1] - positions[0] != 4 * n_sites:
                raise self._mismatch(self.positions, f"{name} should have {n_sites:,} positions")
            words, odd = divmod(records[1] - records[0], 4)
            if odd or not least * n_sites <= words <= most * n_sites:
                raise self._mismatch(
                    self.records, f"{name} should have {n_sites:,} sites of {self.n_bins} bins"
                )
            contigs[name] = Contig(name, n_sites, positions[0], *records)
        return contigs

    def read_positions(self, name: str, first: int, end: int) -> np.ndarray:
        at = self.contigs[name].positions_at
        positions = np.frombuffer(self.positions.read(at + 4 * first, at + 4 * end), "<u4")
        if np.any(positions[1:] < positions[:-1]):
            raise ValueError(f"{self.positions.path} has positions out of order in {name}.")
        return positions

    def first_from(self, name: str, position: int) -> int:
        """The number of the contig's first site at or past that `position`."""
        return bisect.bisect_left(
            range(self.contigs[name].n_sites if position else 0),
            position,
            key=lambda site: self.read_positions(name, site, site + 1)[0],
        )

    def read_records(self, name: str, first: int, end: int) -> Records:
        """In version 4, a range that goes back must be one that was read before."""
        contig = self.contigs[name]
        if self.version == 3:
            at, size = contig.records_at, 4 * self.n_bins
            content = self.records.read(at + size * first, at + size * end)
            return Records(np.frombuffer(content, "<u4"), self.n_bins, None)
        # The index says only where a contig begins, and its records differ in length.
        while (reached := self._walked[name]) < first:
            self._read_bands(contig, reached, min(first, reached + _WALK_BYTES // 4 // self.n_bins))
        return self._read_bands(contig, first, end)

    def _read_bands(self, contig: Contig, first: int, end: int) -> Records:
        at, count = self._starts[contig.name, first], end - first
        furthest = min(contig.records_end, at + 4 * count * (2 + self.n_bins))
        content = self.records.read(at, self._starts.get((contig.name, end), furthest))
        words = np.frombuffer(content, "<u4")
        # No log-likelihood has the bits of a small integer, so the widths can be found all at
        # once. That they chain from one record to the next then proves them right.
        small = words - 1 < self.n_bins
        starts = np.flatnonzero(small[1:-1] & ~small[2:])[:count]
        lows, widths = words[starts].astype(np.int64), words[starts + 1]
        ends = np.r_[0, starts + 2 + widths]
        broken = (starts != ends[:-1]) | (lows + widths > self.n_bins) | (ends[1:] > len(words))
        if broken.any() or len(starts) < count:
            site = first + (int(broken.argmax()) if broken.any() else len(starts))
            position = int(self.read_positions(contig.name, site, site + 1)[0]) + 1
            raise self._mismatch(
                self.records, f"{contig.name}:{position} has no valid band of likelihoods"
            )
        self._starts[contig.name, end] = at + 4 * int(ends[-1])
        self._walked[contig.name] = max(self._walked[contig.name], end)
        if end == contig.n_sites and self._starts[contig.name, end] != contig.records_end:
            raise self._mismatch(
                self.records, f"{contig.name} has more than {contig.n_sites:,} sites"
            )
        return Records(words[: ends[-1]], self.n_bins, starts)
