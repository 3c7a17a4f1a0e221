"""The sites that several populations share, in memory or as a stream."""

import collections
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from blockem_jax.data.disk import FilePath
from blockem_jax.data.options import as_count
from blockem_jax.data.streams import Chunk, Stream, spread_order
from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import replace
from blockem_jax.sfs.matching import Positions, Run, runs_in, shared_places
from blockem_jax.sfs.population import Population
from blockem_jax.sfs.records import Records
from blockem_jax.sfs.selection import Selection, read_region, read_sites
from blockem_jax.sfs.sites import Sites

# A slab is the sites that are read at once. A stream wants many, to mix the genome well.
_SLAB_BYTES = 2**18, 2**22
_SLABS, _FEWEST_SLAB_SITES = 2**14, 16
# Loading takes up to two copies, and the fit needs room too.
_SHARE_OF_MEMORY = 1 / 4
_MOST_THREADS = 8


class Slab(NamedTuple):
    first: int  # among all the shared sites
    runs: list[Run]


Stored = list[tuple[Positions, Records]]  # one run, in each population


class SiteStream(Stream):
    """Sites that stay in their files. It has the `shape`, `contigs` and length of `Sites`."""

    can_shuffle, endless = True, False

    def __init__(
        self, populations: list[Population], selections: list[Selection], slabs: list[Slab]
    ) -> None:
        self.populations, self.shape = populations, tuple(p.n_bins for p in populations)
        self._selections, self._slabs, self._walked = selections, slabs, False
        sizes = collections.Counter[str]()
        for run in (run for slab in slabs for run in slab.runs):
            sizes[run.contig] += run.n_shared
        self.contigs, self.contig_sizes = tuple(sizes), np.array(list(sizes.values()))
        self._numbers = {name: number for number, name in enumerate(sizes)}
        none = np.zeros(0, np.int32)
        self._blank = Sites((), none, none, none, none, self.contigs)

    def __len__(self) -> int:
        return int(self.contig_sizes.sum())

    def _fetch(self, slab: Slab) -> list[Stored]:
        """The part of reading that must go in order."""
        return [
            [
                (own.read_positions(run.contig, *span), own.read_records(run.contig, *span))
                for own, span in zip(self.populations, run.ranges, strict=True)
            ]
            for run in slab.runs
        ]

    def _expand(self, slab: Slab, stored: list[Stored]) -> Sites:
        parts = list(map(self._columns, slab.runs, stored))
        *tables, offset, contig, position = (
            own[0] if len(own) == 1 else np.concatenate(own) for own in zip(*parts, strict=True)
        )
        return replace(
            self._blank,  # a new one would go through all the names
            likelihoods=tuple(tables),
            offset=offset,
            contig=contig,
            position=position,
            number=slab.first + np.arange(len(offset)),
        )

    def _columns(self, run: Run, stored: Stored) -> list[np.ndarray]:
        wanted = [selection[run.contig] for selection in self._selections]
        places = [own[: run.n_shared] for own in shared_places([s[0] for s in stored], wanted)]
        position, tables, offsets = stored[0][0][places[0]], [], []
        for population, (_, records), kept in zip(self.populations, stored, places, strict=True):
            table, offset = records.likelihoods()
            if len(kept) < len(table):
                table, offset = table[kept], offset[kept]
            if (bad := np.isnan(offset)).any():
                raise ValueError(
                    f"{population.records.path} has no finite likelihood, or has NaN, at "
                    f"{run.contig}:{int(position[bad.argmax()]) + 1}. Leave that site out."
                )
            tables.append(table)
            offsets.append(offset)
        contig = np.full(run.n_shared, self._numbers[run.contig], np.int32)
        return [*tables, functools.reduce(np.add, offsets), contig, position]

    def chunks(self, shuffled: bool = False) -> Iterator[Chunk]:
        # Version 4 records can be found only once they have been walked in order.
        for number in spread_order(len(self._slabs), shuffled and self._walked):
            yield Chunk(self._expand(slab := self._slabs[number], self._fetch(slab)))
        self._walked = True

    def load(self, pool: ThreadPoolExecutor, threads: int) -> Sites:
        head = self._expand(self._slabs[0], self._fetch(self._slabs[0]))
        whole = jax.tree.map(lambda a: np.empty((len(self), *a.shape[1:]), a.dtype), head)

        def store(first: int, sites: Sites) -> None:
            for array, part in zip(*map(jax.tree.leaves, (whole, sites)), strict=True):
                array[first : first + len(part)] = part

        def fill(slab: Slab, stored: list[Stored]) -> None:
            store(slab.first, self._expand(slab, stored))

        store(0, head)
        filling = collections.deque[Future]()
        for slab in self._slabs[1:]:
            filling.append(pool.submit(fill, slab, self._fetch(slab)))
            if len(filling) >= threads:
                filling.popleft().result()
        for own in filling:
            own.result()
        return whole


def _length(run: Run) -> int:
    return max(end - first for first, end in run.ranges)


def _in_slabs(runs: Sequence[Run], most: int) -> Iterator[Slab]:
    """Short runs share a slab, since every chunk has a cost of its own."""
    slab, first, length = Slab(0, []), 0, 0
    for run in runs:
        if length and length + _length(run) > most:
            yield slab
            slab, length = Slab(first, []), 0
        slab.runs.append(run)
        first, length = first + run.n_shared, length + _length(run)
    yield slab


def _first_sites(runs: Iterator[Run], left: float) -> Iterator[Run]:
    while left > 0 and (run := next(runs, None)):
        yield run._replace(n_shared=int(min(run.n_shared, left)))
        left -= run.n_shared


def _why_none(populations: list[Population], has_contigs: bool, is_selected: bool) -> str:
    names = " and ".join(str(population.index) for population in populations)
    if is_selected:
        return f"None of the chosen sites is in {names}. Check the contigs' names and positions."
    if len(populations) == 1:
        return f"{names} has no sites."
    cause = "no position occurs in all of them" if has_contigs else "they have no contig in common"
    return f"No shared sites in {names}: {cause}."


def read_saf(
    *paths: FilePath,
    stream: bool | None = None,
    region: str | None = None,
    sites_file: FilePath | None = None,
    max_sites: int | None = None,
    threads: int | None = None,
) -> Sites | SiteStream:
    """The sites that occur in all the populations, in the order of the first.

    - `paths` name each population by any of its three files, in SAF version 3 or 4.
    - `stream` says whether to leave the sites on disk. By default they are loaded if they take
      under a quarter of the memory.
    - `region` keeps only "chr1", "chr1:100-200", "chr1:100-" or the like, counting from 1.
    - `sites_file` keeps only the sites that it lists, as ANGSD's `-sites` does.
    - `max_sites` keeps only that many, from the first.
    - `threads` is the most that read at once. By default it is one for each core, up to 8.
    """
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError("read_saf needs one path for each population, as separate arguments.")
    limit = np.inf if max_sites is None else as_count(max_sites, "max_sites")
    threads = min(_MOST_THREADS, os.cpu_count() or 1) if threads is None else threads
    pool = ThreadPoolExecutor(as_count(threads, "threads"))
    populations = [Population(path, pool) for path in paths]
    common = {n: None for n in populations[0].contigs if all(n in p.contigs for p in populations)}
    selections = [] if region is None else [read_region(region, common)]
    selections += [] if sites_file is None else [read_sites(sites_file)]
    names = [name for name in common if all(name in own for own in selections)]

    def matched(slab_bytes: int) -> SiteStream:
        most = max(_FEWEST_SLAB_SITES, slab_bytes // widest)
        runs = itertools.chain.from_iterable(
            runs_in(name, populations, [own[name] for own in selections], most) for name in names
        )
        if not (found := list(_first_sites(runs, limit))):
            raise ValueError(_why_none(populations, bool(common), bool(selections)))
        return SiteStream(populations, selections, list(_in_slabs(found, most)))

    widest = 4 * max(population.n_bins for population in populations)
    if not stream:
        sites = matched(_SLAB_BYTES[1])
        needed = 4 * len(sites) * (5 + sum(sites.shape))
        if stream is not None or needed <= _SHARE_OF_MEMORY * hardware.memory_bytes():
            hardware.require_memory(needed, f"Loading {len(sites):,} sites", "Use stream=True.")
            return sites.load(pool, threads)
    n_sites = min(limit, sum(populations[0].contigs[name].n_sites for name in names))
    return matched(int(np.clip(widest * n_sites // _SLABS, *_SLAB_BYTES)))
