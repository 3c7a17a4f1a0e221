"""Models and results in safetensors files."""

import json
import os
import zlib
from typing import Any

import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from blockem_jax.analysis.bootstrap import Bootstrap
from blockem_jax.analysis.sweeps import Sweep
from blockem_jax.data.disk import FilePath, replacing
from blockem_jax.fitting.result import Result
from blockem_jax.io import layout

FORMAT_VERSION = 2


def save(path: FilePath, value: object) -> None:
    """Write `value` to `path`, which is replaced whole or left as it was.

        bem.save("fit.safetensors", result)

    `value` is a model, result, sweep or bootstrap, or lists and dictionaries of them.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save takes the path first, then the value, but got a {type(path).__name__}."
        )
    arrays: layout.Arrays = {}
    write(path, {"value": layout.encode(value, arrays)}, arrays)


def load(path: FilePath, like: PyTree | None = None) -> Any:
    """What `save` wrote to `path`, or a checkpoint's latest model. No code in the file is run.

    A model with a class of your own that is not `saveable` needs `like`: one built the same way.
    """
    contents, arrays, _ = read(path)
    like = like.model if isinstance(like, Result | Sweep | Bootstrap) else like
    try:
        return layout.decode(contents["value"], arrays, like)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} holds something that this version cannot read: {error!r}"
        ) from error


def _checksum(text: str, arrays: layout.Arrays, version: int) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        array = arrays[name]
        if version > 1:
            total = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.tobytes(), total)
    return f"{total:08x}"


def write(path: FilePath, contents: Any, arrays: layout.Arrays) -> None:
    text = json.dumps(contents)
    header = {
        "blockem_jax": str(FORMAT_VERSION),
        "contents": text,
        "crc32": _checksum(text, arrays, FORMAT_VERSION),
    }
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, header))


def read(path: FilePath) -> tuple[Any, layout.Arrays, int]:
    """The contents, the arrays and the format version."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            version = header.get("blockem_jax", "")
            if not version.isdecimal():
                raise ValueError(
                    f"{path} is a safetensors file, but not one that blockem_jax wrote."
                )
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade blockem_jax."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:  # or has a type that NumPy lacks
        raise ValueError(f"{path} is truncated, or is not a blockem_jax file ({error}).") from error
    if _checksum(header.get("contents", ""), arrays, int(version)) != header.get("crc32"):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents.")
    return json.loads(header["contents"]), arrays, int(version)
