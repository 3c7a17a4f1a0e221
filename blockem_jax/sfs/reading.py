"""The sites that several populations share, in memory or as a stream."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from blockem_jax.data.disk import FilePath
from blockem_jax.data.streams import Chunk, Stream, spread_order
from blockem_jax.numerics import hardware
from blockem_jax.sfs.population import Population
from blockem_jax.sfs.sites import Sites

# A slab is a run of sites that is read at once. A stream wants many, to mix the genome well.
_SLAB_BYTES = 2**18, 2**22
_SLABS = 2**14
# Loading takes up to two copies, and the fit needs room too.
_SHARE_OF_MEMORY = 1 / 4


class Slab(NamedTuple):
    contig: int
    ranges: tuple[tuple[int, int], ...]  # of each population's sites in that contig
    first: int  # among all the shared sites
    n_shared: int


class SiteStream(Stream):
    """Sites that stay in their files. It has the `shape`, `contigs` and length of `Sites`."""

    can_shuffle, endless = True, False

    def __init__(self, populations: list[Population], mixing: bool) -> None:
        self.populations, self.shape = populations, tuple(p.n_bins for p in populations)
        common = [n for n in populations[0].contigs if all(n in p.contigs for p in populations)]
        whole = 4 * max(self.shape) * sum(populations[0].contigs[name].n_sites for name in common)
        slab_bytes = int(np.clip(whole // _SLABS, *_SLAB_BYTES)) if mixing else _SLAB_BYTES[1]
        self.slabs: list[Slab] = []
        contigs: list[str] = []
        self._n_sites, self._walked = 0, False
        for name in common:
            slabs = self._cut(name, len(contigs), max(1, slab_bytes // (4 * max(self.shape))))
            if any(slab.n_shared for slab in slabs):
                contigs.append(name)
                self.slabs += slabs
        self.contigs = tuple(contigs)
        if not self.slabs:
            names = " and ".join(str(p.index) for p in populations)
            cause = (
                "no position occurs in all of them" if common else "they have no contig in common"
            )
            raise ValueError(
                f"No shared sites in {names}: {cause}."
                if len(populations) > 1
                else f"{names} has no sites."
            )

    def __len__(self) -> int:
        return self._n_sites

    def _cut(self, name: str, contig: int, most: int) -> list[Slab]:
        """Runs over the same positions in all populations, with up to `most` sites in each."""
        sizes = [population.contigs[name].n_sites for population in self.populations]
        firsts, slabs = [0] * len(sizes), []
        while all(first < size for first, size in zip(firsts, sizes, strict=True)):
            runs = []
            for population, first, size in zip(self.populations, firsts, sizes, strict=True):
                run = population.read_positions(name, max(first - 1, 0), min(first + most, size))
                if np.any(run[1:] <= run[:-1]):
                    raise ValueError(
                        f"{population.positions.path} has positions out of order in {name}."
                    )
                runs.append(run[bool(first) :])
            last = min(run[-1] for run in runs)
            runs = [run[: np.searchsorted(run, last, "right")] for run in runs]
            ends = [first + len(run) for first, run in zip(firsts, runs, strict=True)]
            n_shared = len(_shared(runs))
            slabs.append(
                Slab(contig, tuple(zip(firsts, ends, strict=True)), self._n_sites, n_shared)
            )
            firsts, self._n_sites = ends, self._n_sites + n_shared
        return slabs

    def _read(self, slab: Slab) -> Sites:
        name, pairs = (
            self.contigs[slab.contig],
            list(zip(self.populations, slab.ranges, strict=True)),
        )
        runs = [population.read_positions(name, *own) for population, own in pairs]
        shared, tables, offsets = _shared(runs), [], []
        for (population, own), run in zip(pairs, runs, strict=True):
            table, offset = population.read_likelihoods(name, *own)
            if len(run) > len(shared):
                places = np.searchsorted(run, shared)
                table, offset = table[places], offset[places]
            if (bad := np.isnan(offset)).any():
                raise ValueError(
                    f"{population.records.path} has no finite likelihood, or has NaN, at "
                    f"{name}:{int(shared[bad.argmax()]) + 1}. Filter that site out in ANGSD."
                )
            tables.append(table)
            offsets.append(offset)
        contig, number = (
            np.full(len(shared), slab.contig, np.int32),
            slab.first + np.arange(len(shared)),
        )
        return Sites(
            tuple(tables), functools.reduce(np.add, offsets), contig, shared, number, self.contigs
        )

    def chunks(self, shuffled: bool = False) -> Iterator[Chunk]:
        # Version 4 records can be found only once they have been walked in order.
        for number in spread_order(len(self.slabs), shuffled and self._walked):
            yield Chunk(self._read(self.slabs[number]))
        self._walked = True

    def load(self) -> Sites:
        whole = None
        for slab, chunk in zip(self.slabs, _read_ahead(self.chunks()), strict=True):
            if whole is None:
                whole = jax.tree.map(
                    lambda a: np.empty((len(self), *a.shape[1:]), a.dtype), chunk.data
                )
            for array, part in zip(
                jax.tree.leaves(whole), jax.tree.leaves(chunk.data), strict=True
            ):
                array[slab.first : slab.first + slab.n_shared] = part
        assert whole is not None
        return whole


def _read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """The same chunks, each made in another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield chunk


def _shared(runs: list[np.ndarray]) -> np.ndarray:
    def both(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a if np.array_equal(a, b) else np.intersect1d(a, b, assume_unique=True)

    return functools.reduce(both, runs)


def read_saf(*paths: FilePath, stream: bool | None = None) -> Sites | SiteStream:
    """The sites that occur in all the populations, in the order of the first.

    `paths` name each population by any of its three files, in SAF version 3 or 4. `stream` says
    whether to leave the sites on disk. By default they are loaded if they take under a quarter of
    the memory.
    """
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError("read_saf needs one path for each population, as separate arguments.")
    populations = [Population(path) for path in paths]
    fewest = min(sum(contig.n_sites for contig in p.contigs.values()) for p in populations)
    needed = 4 * fewest * (5 + sum(p.n_bins for p in populations))
    if stream is None:
        stream = needed > _SHARE_OF_MEMORY * hardware.memory_bytes()
    sites = SiteStream(populations, stream)
    if stream:
        return sites
    needed = needed * len(sites) // fewest
    hardware.require_memory(needed, f"Loading {len(sites):,} sites", "Use stream=True.")
    return sites.load()
