"""Everything but a call's arguments that could change its program."""

import functools
import hashlib
import importlib.metadata
import os
import sys
from pathlib import Path

import jax
from jax.extend import backend
from jaxlib import xla_client

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("jax", "jaxlib", "equinox", "numpy", "optax")


def source_digest() -> str | None:
    """Of this package as it is on disk now. None if it was shipped without its source."""
    try:
        sources = [
            (p.relative_to(_PACKAGE), p.read_bytes()) for p in sorted(_PACKAGE.rglob("*.py"))
        ]
    except OSError:
        return None
    total = hashlib.sha256()
    for path, text in sources:
        total.update(f"{path} {len(text)}".encode() + text)
    return total.hexdigest() if sources else None


# Taken now, since the files can change while the process runs.
IMPORTED_SOURCE = source_digest()


def _version(name: str) -> str:
    return getattr(sys.modules.get(name), "__version__", None) or importlib.metadata.version(name)


@functools.cache
def _fixed_facts() -> list[object]:
    """The flags are those that XLA has read, whatever the environment says by now."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    flags = backend.get_compile_options(1, 1).SerializeAsString()
    return [sys.version, list(map(_version, _LIBRARIES)), cores, flags]


def device() -> jax.Device:
    return backend.get_default_device()


def facts() -> list[object]:
    chosen = device()
    # As in JAX's own cache. It covers a CPU's instruction set, and a GPU's model.
    machine = xla_client.get_topology_for_devices([chosen]).fingerprint()
    return [
        IMPORTED_SOURCE,
        *_fixed_facts(),
        (chosen.id, chosen.device_kind, chosen.client.platform_version, machine),
        (jax.default_backend(), os.environ.get("LIBTPU_INIT_ARGS")),
        sorted(jax.config.values.items()),
    ]
