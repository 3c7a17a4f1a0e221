"""Writing SAF files, for simulated data."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from blockem_jax.data.disk import FilePath, replacing
from blockem_jax.sfs import bgzf
from blockem_jax.sfs.population import MAGIC, member_paths


def write_saf(path: FilePath, runs: Iterable[tuple[str, Any, Any]], version: int = 4) -> None:
    """Write a population's three files. `path` names any of them, or their prefix.

    Each of the `runs` is a contig's name, positions from 0 in order, and their (sites, bins) log
    likelihoods. A contig may come in several consecutive runs. `version` is 3, or 4 to leave out
    the -inf at each end of a site.
    """
    if version not in MAGIC:
        raise ValueError(f"version must be 3 or 4, not {version!r}.")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        index, positions_file, records = (
            stack.enter_context(replacing(p)) for p in member_paths(path)
        )
        for file in (positions_file, records):
            bgzf.write(file, MAGIC[version], pool)
        entries, n_bins = {}, None
        for name, own in itertools.groupby(
            (run for run in runs if len(run[1])), lambda run: run[0]
        ):
            if name in entries:
                raise ValueError(f"The runs of contig {name} must follow one another.")
            offsets, n_sites, n_values, last = (
                (positions_file.tell() << 16, records.tell() << 16),
                0,
                0,
                0,
            )
            for _, positions, logs in own:
                positions, logs = np.asarray(positions), np.asarray(logs, "<f4")
                n_bins = n_bins or logs.shape[-1]
                if logs.shape != (len(positions), n_bins):
                    raise ValueError(
                        f"{name} needs {len(positions)} rows of {n_bins} bins, not {logs.shape}."
                    )
                if (
                    np.any(np.diff(positions.astype(np.int64), prepend=last) < 0)
                    or positions[-1] >= 2**31
                ):
                    raise ValueError(
                        f"The positions in {name} must be in order, from 0 to under 2**31."
                    )
                words = logs.ravel() if version == 3 else _banded(logs)
                bgzf.write(positions_file, positions.astype("<i4").tobytes(), pool)
                bgzf.write(records, words.tobytes(), pool)
                n_sites, n_values, last = (
                    n_sites + len(logs),
                    n_values + len(words) - 2 * len(logs),
                    positions[-1],
                )
            entries[name] = (n_sites, *[n_values] * (version == 4), *offsets)
        if n_bins is None:
            raise ValueError("There are no sites to write.")
        for file in (positions_file, records):
            bgzf.write(file, b"", pool)
        index.write(MAGIC[version] + struct.pack("<Q", n_bins - 1))
        for name, numbers in entries.items():
            text = os.fsencode(name)
            index.write(struct.pack(f"<Q{len(text)}s{version}Q", len(text), text, *numbers))


def _banded(logs: np.ndarray) -> np.ndarray:
    stored, bins = ~np.isneginf(logs), np.arange(logs.shape[1])
    low, end = stored.argmax(axis=1), len(bins) - stored[:, ::-1].argmax(axis=1)
    words = np.column_stack([low.astype("<u4"), (end - low).astype("<u4"), logs.view("<u4")])
    in_band = (bins >= low[:, None]) & (bins < end[:, None])
    return words[np.pad(in_band, ((0, 0), (2, 0)), constant_values=True)]
