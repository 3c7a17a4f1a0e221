"""Choosing sites by a region or a sites file, both written as for ANGSD."""

import array
import re
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blockem_jax.data.disk import FilePath

_BEYOND = 2**32  # every position
_NUMBER = r"\d[\d,]*"


class Intervals(NamedTuple):
    """Positions from 0, with each end left out. They are sorted by their starts."""

    starts: Int[np.ndarray, " intervals"]
    reaches: Int[np.ndarray, " intervals"]  # the furthest end of each and those before it

    @classmethod
    def of(cls, starts: Int[np.ndarray, " n"], ends: Int[np.ndarray, " n"]) -> "Intervals":
        order = np.argsort(starts, kind="stable")
        return cls(starts[order], np.maximum.accumulate(ends[order]))

    def hold(self, positions: Int[np.ndarray, " sites"]) -> Bool[np.ndarray, " sites"]:
        latest = np.searchsorted(self.starts, positions, "right") - 1
        return (latest >= 0) & (positions < self.reaches[latest])


# The intervals that are wanted on each contig.
Selection = dict[str, Intervals]


def read_region(region: str, contigs: Container[str]) -> Selection:
    """A name may itself hold a colon, so the `contigs` decide where it ends."""
    name, span = region.strip(), ""
    if name not in contigs and ":" in name:
        name, _, span = name.rpartition(":")
    if name not in contigs:
        raise ValueError(f"The region's contig, {name!r}, is not in every population's index.")
    if not (parts := re.fullmatch(rf"({_NUMBER})?(-)?({_NUMBER})?", span.replace(" ", ""))):
        raise ValueError(f"A region is written as chr1, chr1:100-200 or chr1:100-, not {region}.")
    first, last = (int(own.replace(",", "")) if own else None for own in parts.group(1, 3))
    last = last if parts[2] else first
    start, end = max((first or 0) - 1, 0), _BEYOND if last is None else min(last, _BEYOND)
    if start >= end:
        raise ValueError(f"The region {region} is empty. Its positions count from 1, and rise.")
    return {name: Intervals.of(np.array([start]), np.array([end]))}


def read_sites(path: FilePath) -> Selection:
    """Lines of a contig and a position, or a first and a last one. Alleles may follow."""
    if Path(path).suffix.lower() == ".bed":
        raise ValueError(
            f"{path} seems to be a BED file, whose starts count from 0. A sites file counts from "
            "1, as in ANGSD: add 1 to each start, and give the file another ending."
        )
    spans: dict[str, array.array] = defaultdict(lambda: array.array("q"))
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not (words := line.split()) or words[0].startswith("#"):
                continue
            ends = words[1:3] if len(words) == 3 else words[1:2]
            if not (
                ends and all(map(str.isdecimal, ends)) and 0 < int(ends[0]) <= int(ends[-1]) < 2**32
            ):
                raise ValueError(
                    f"Line {number} of {path} is {line.strip()[:60]!r}. It should be a contig and "
                    "a position, or a contig with a first and a last position, counting from 1."
                )
            spans[words[0]].extend((int(ends[0]) - 1, int(ends[-1])))
    return {name: Intervals.of(*np.reshape(own, (-1, 2)).T) for name, own in spans.items()}
