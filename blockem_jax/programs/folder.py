"""The folder of kept programs. Whatever goes wrong in it must cost no more than a compilation."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

VARIABLE = "BLOCKEM_JAX_CACHE"
MOST_BYTES = 2**29
_SUFFIX = ".blockem-program"  # the folder may hold other files, which are never touched


def location() -> Path | None:
    """None if the user has turned it off, or the system cannot say who may write there."""
    chosen = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("blockem_jax", False)
    is_off = chosen.lower() in ("off", "0", "false", "no", "none") or os.name != "posix"
    return None if is_off else Path(os.path.expanduser(chosen))


def _require_private(status: os.stat_result) -> None:
    """An entry is code that this process will run."""
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError


def _seal(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def read(folder: Path, key: str) -> bytes | None:
    """What was written under `key`, if it is still whole."""
    path = folder / (key + _SUFFIX)
    try:
        _require_private(folder.stat())
        with path.open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            seal, contents = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return contents if seal == _seal(key, contents) else None


def write(folder: Path, key: str, contents: bytes) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _require_private(folder.stat())
        # With the suffix, a draft that a killed process leaves behind is cleared out in its turn.
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX) as draft:
            draft.write(_seal(key, contents) + contents)
            draft.flush()
            os.replace(draft.name, folder / (key + _SUFFIX))
            _trim(folder)


def _trim(folder: Path) -> None:
    entries = {path: path.stat() for path in folder.glob("*" + _SUFFIX)}
    total = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        total += entries[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
