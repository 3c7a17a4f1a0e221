"""Models and results in safetensors files."""

import json
import os
import zlib
from typing import Any

import safetensors
import safetensors.numpy

from blockem_jax.data.disk import FilePath, replacing
from blockem_jax.fitting.result import Result
from blockem_jax.io import layout

FORMAT_VERSION = 1


def save(path: FilePath, value: Any) -> None:
    """Write a model or a result. The file is replaced whole, or left as it was.

    bem.save("fit.safetensors", result)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save takes the path first, then the value, but got a {type(path).__name__}."
        )
    arrays: layout.Arrays = {}
    write(path, {"value": layout.encode(value, arrays)}, arrays)


def load(path: FilePath, like: Any = None) -> Any:
    """What `save` wrote, or a checkpoint's latest model. No code in the file is ever run.

    A model with a family or class of your own needs `like`: any model built the same way.
    """
    contents, arrays = read(path)
    try:
        return layout.decode(
            contents["value"], arrays, like.model if isinstance(like, Result) else like
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} holds something that this version cannot read: {error!r}"
        ) from error


def _checksum(text: str, arrays: layout.Arrays) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return f"{total:08x}"


def write(path: FilePath, contents: Any, arrays: layout.Arrays) -> None:
    text = json.dumps(contents)
    header = {
        "blockem_jax": str(FORMAT_VERSION),
        "contents": text,
        "crc32": _checksum(text, arrays),
    }
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, header))


def read(path: FilePath) -> tuple[Any, layout.Arrays]:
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
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a blockem_jax file ({error}).") from error
    if _checksum(header.get("contents", ""), arrays) != header.get("crc32"):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents.")
    return json.loads(header["contents"]), arrays
