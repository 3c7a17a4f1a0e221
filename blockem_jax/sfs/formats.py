"""Spectra in the formats of winsfs, realSFS, dadi and NumPy."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.disk import FilePath, replacing
from blockem_jax.sfs.spectrum import fold_sides

FORMATS = ("winsfs", "realsfs", "dadi", "npy")


def _dadi(counts: np.ndarray, folded: bool) -> str:
    mask = np.zeros(counts.shape, int)
    mask.flat[[0, -1]] = 1
    if folded:  # dadi shares the half-way cells evenly, and masks the emptied ones
        sides = fold_sides(counts.shape)
        counts, mask = (
            np.where(sides == 0, (counts + np.flip(counts)) / 2, counts),
            mask | (sides > 0),
        )
    lines = (
        [*counts.shape, "folded" if folded else "unfolded"],
        [f"{count:.16g}" for count in counts.flat],
        mask.flat,
    )
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def format_spectra(spectra: Sequence[Any], format: str, folded: bool) -> bytes:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {FORMATS}, not {format!r}.")
    stack = np.asarray(spectra, np.float64)
    if format == "npy":
        np.save(buffer := io.BytesIO(), stack[0] if len(stack) == 1 else stack)
        return buffer.getvalue()
    if format == "dadi":
        return "".join(_dadi(counts, folded) for counts in stack).encode()
    header = f"#SHAPE=<{'/'.join(map(str, stack.shape[1:]))}>\n" if format == "winsfs" else ""
    end = "\n" if format == "winsfs" else " \n"
    return "".join(header + " ".join(f"{c:.6f}" for c in own.flat) + end for own in stack).encode()


def write_spectra(
    path: FilePath, *spectra: Numbers, format: str = "winsfs", folded: bool = False
) -> None:
    """Write the arrays of counts `spectra` to `path`, one after another.

    `format` is "winsfs", "realsfs", "dadi" or "npy", in which several get a leading axis. `folded`
    says whether they are, for the format that records it.
    """
    with replacing(path) as file:
        file.write(format_spectra(spectra, format, folded))


def read_spectrum(path: FilePath, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """The counts in the file at `path`, in any format. realSFS's needs `shape`, if not 1-D."""
    content = Path(path).read_bytes()
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            counts = np.load(io.BytesIO(content), allow_pickle=False).astype(np.float64)
        else:
            counts = _parse(content.decode("utf-8-sig"), shape)
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not one winsfs, realSFS, dadi or .npy spectrum: {error}"
        ) from None
    if shape is not None and counts.shape != tuple(shape):
        raise ValueError(f"{path} has shape {counts.shape}, but the data has {tuple(shape)} bins.")
    if not (np.all(counts >= 0) and 0 < counts.sum() < np.inf):
        raise ValueError(f"{path} must hold finite counts of 0 or more, and not only zeros.")
    return counts


def _parse(text: str, shape: Any) -> np.ndarray:
    lines = [line.split() for line in text.splitlines() if line.strip()[:1] not in ("", "#")]
    words = [word for line in lines for word in line]
    sizes = [int(word) for word in lines[0] if word.isdecimal()] if lines else []
    if header := re.search(r"#SHAPE=<([\d/]+)>", text):
        shape = tuple(map(int, header[1].split("/")))
    elif len(lines) in (2, 3) and sizes and math.prod(sizes) == len(lines[1]):
        shape, words = tuple(sizes), lines[1]
    return np.array(words, np.float64).reshape(shape or -1)
