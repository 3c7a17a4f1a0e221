"""Spectra in the formats of winsfs, realSFS, dadi and NumPy."""

import io
import math
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from blockem_jax.data.arrays import Numbers
from blockem_jax.data.disk import FilePath, replacing
from blockem_jax.sfs.spectrum import fold_sides

FORMATS = ("winsfs", "realsfs", "dadi", "npy")


def _dadi(counts: np.ndarray, folded: bool, populations: Sequence[str]) -> str:
    if populations and len(populations) != counts.ndim:
        raise ValueError(f"A spectrum of shape {counts.shape} cannot have the names {populations}.")
    names = (re.sub(r'["\r\n]', "_", name) for name in populations)  # dadi cannot escape these
    mask = np.zeros(counts.shape, int)
    mask.flat[[0, -1]] = 1
    if folded:  # dadi shares the half-way cells evenly, and masks the emptied ones
        sides = fold_sides(counts.shape)
        counts, mask = (
            np.where(sides == 0, (counts + np.flip(counts)) / 2, counts),
            mask | (sides > 0),
        )
    lines = (
        [*counts.shape, "folded" if folded else "unfolded", *(f'"{own}"' for own in names)],
        [f"{count:.16g}" for count in counts.flat],
        mask.flat,
    )
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def format_spectra(
    spectra: Sequence[Any], format: str, folded: bool, populations: Sequence[str] = ()
) -> bytes:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {FORMATS}, not {format!r}.")
    stack = np.asarray(spectra, np.float64)
    if format == "npy":
        np.save(buffer := io.BytesIO(), stack[0] if len(stack) == 1 else stack)
        return buffer.getvalue()
    if format == "dadi":
        return "".join(_dadi(counts, folded, populations) for counts in stack).encode()
    header = f"#SHAPE=<{'/'.join(map(str, stack.shape[1:]))}>\n" if format == "winsfs" else ""
    end = "\n" if format == "winsfs" else " \n"
    return "".join(header + " ".join(f"{c:.6f}" for c in own.flat) + end for own in stack).encode()


def output_paths(path: FilePath, format: str, n_spectra: int) -> list[Path]:
    """dadi reads only the first spectrum of a file, so there each needs its own."""
    first, n_files = Path(path), n_spectra if format == "dadi" else 1
    return [first, *(first.with_stem(f"{first.stem}.{number}") for number in range(1, n_files))]


def write_spectra(
    path: FilePath,
    *spectra: Numbers,
    format: str = "winsfs",
    folded: bool = False,
    populations: Sequence[str] = (),
) -> None:
    """Write the arrays of counts `spectra` to `path`, one after another.

    `format` is "winsfs", "realsfs", "npy" or "dadi". In "npy", several get a leading axis. In
    "dadi", those after "a.fs" go to "a.1.fs", "a.2.fs" and so on. Only that format records whether
    they are `folded`, and the names of the `populations`.
    """
    paths = output_paths(path, format, len(spectra))
    parts = [spectra] if len(paths) == 1 else [(own,) for own in spectra]
    for own_path, part in zip(paths, parts, strict=True):
        with replacing(own_path) as file:
            file.write(format_spectra(part, format, folded, populations))


def read_spectra(path: FilePath, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """All the spectra in the file at `path`, in any format, along a leading axis.

    Each must have the `shape`, if that is given. Without it, a line of realSFS's format is taken
    for a spectrum of one population, and a NumPy array for a single spectrum.
    """
    content = Path(path).read_bytes()
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            stack = np.load(io.BytesIO(content), allow_pickle=False).astype(np.float64)
            stack = stack if shape is not None and stack.ndim > len(shape) else stack[None]
        else:
            stack = _parse(content.decode("utf-8-sig"), shape)
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not a winsfs, realSFS, dadi or .npy spectrum: {error}"
        ) from None
    if shape is not None and stack.shape[1:] != tuple(shape):
        raise ValueError(
            f"{path} has shape {stack.shape[1:]}, but the data has {tuple(shape)} bins."
        )
    if not (len(stack) and all(np.all(own >= 0) and 0 < own.sum() < np.inf for own in stack)):
        raise ValueError(f"{path} must hold finite counts of 0 or more, and not only zeros.")
    return stack


def read_spectrum(path: FilePath, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """The counts of the one spectrum in the file at `path`. `shape` is as in `read_spectra`."""
    if len(stack := read_spectra(path, shape)) > 1:
        raise ValueError(
            f"{path} holds {len(stack)} spectra, such as bootstrap replicates. Keep only the one "
            "that is wanted, or read all of them with read_spectra."
        )
    return stack[0]


def _parse(text: str, shape: Any) -> np.ndarray:
    lines = [_words(line) for line in text.splitlines() if line.strip()[:1] not in ("", "#")]
    if not lines:
        raise ValueError("it holds no numbers.")
    if header := re.search(r"#SHAPE=<([\d/]+)>", text):
        shape = tuple(map(int, header[1].split("/")))
    elif sizes := _dadi_shape(lines):
        shape, lines = sizes, [after for line, after in pairwise(lines) if line == lines[0]]
    numbers = np.array([word for line in lines for word in line], np.float64)
    if shape and (len(numbers) == math.prod(shape) or len(lines[0]) == math.prod(shape)):
        return numbers.reshape(-1, *shape)
    return numbers[None] if len(numbers) == len(lines) else np.array(lines, np.float64)


def _words(line: str) -> list[str]:
    """A decimal comma leaves a space within a word, which is then refused as no number."""
    return line.strip().rstrip(",").split(",") if "," in line and '"' not in line else line.split()


def _dadi_shape(lines: list[list[str]]) -> tuple[int, ...] | None:
    sizes = tuple(map(int, takewhile(str.isdecimal, lines[0])))
    fits = sizes and len(lines) > 1 and math.prod(sizes) == len(lines[1]) > len(sizes)
    return sizes if fits else None
