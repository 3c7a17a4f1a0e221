"""Finding the sites that all populations share, from their positions alone."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from blockem_jax.sfs.population import Population
from blockem_jax.sfs.selection import Intervals

Positions = Int[np.ndarray, " sites"]


class Run(NamedTuple):
    """A stretch of one contig, over the same positions in all populations."""

    contig: str
    ranges: tuple[tuple[int, int], ...]  # of each population's sites in that contig
    n_shared: int


def shared_places(positions: Sequence[Positions], wanted: Sequence[Intervals]) -> list[Positions]:
    """Where each population has the `wanted` sites that all of them have."""
    places = [np.arange(len(positions[0]))] * len(positions)
    if not all(np.array_equal(positions[0], own) for own in positions[1:]):
        keys = list(map(_keys, positions))
        shared = functools.reduce(functools.partial(np.intersect1d, assume_unique=True), keys)
        places = [np.searchsorted(own, shared) for own in keys]
    for intervals in wanted:
        kept = intervals.hold(positions[0][places[0]])
        places = [own[kept] for own in places]
    return places


def _keys(positions: Positions) -> Positions:
    """A position that is repeated is matched first with first, and second with second."""
    keys = positions.astype(np.int64) << 24
    if np.all(positions[1:] != positions[:-1]):
        return keys
    return keys + np.arange(len(keys)) - np.searchsorted(positions, positions)


def runs_in(
    name: str, populations: Sequence[Population], wanted: Sequence[Intervals], most: int
) -> Iterator[Run]:
    """Those that hold a shared site, with up to `most` sites of each population."""
    sizes = [population.contigs[name].n_sites for population in populations]
    start = max((own.starts[0] for own in wanted), default=0)
    end = min((own.reaches[-1] for own in wanted), default=np.inf)
    firsts = [population.first_from(name, start) for population in populations]
    while all(first < size for first, size in zip(firsts, sizes, strict=True)):
        ahead = [
            population.read_positions(name, first, min(first + most + 1, size))
            for population, first, size in zip(populations, firsts, sizes, strict=True)
        ]
        limit = min([end, *(int(own[most]) for own in ahead if len(own) > most)])
        positions = [own[: np.searchsorted(own, limit)] for own in ahead]
        if limit < end and not any(map(len, positions)):
            raise ValueError(f"The position {name}:{limit + 1} is repeated over {most} times.")
        ends = [first + len(own) for first, own in zip(firsts, positions, strict=True)]
        if n_shared := len(shared_places(positions, wanted)[0]):
            yield Run(name, tuple(zip(firsts, ends, strict=True)), n_shared)
        firsts = sizes if limit == end else ends
