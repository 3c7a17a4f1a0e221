"""Keeping compiled programs for later processes, which then neither trace nor compile them."""

import contextlib
import copyreg
import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from blockem_jax.programs import environment, folder
from blockem_jax.programs.describing import ForeignError, described, parts

# Older versions log errors for each program that they load.
LOADS_QUIETLY = jax.__version_info__ >= (0, 11)


class Executable(NamedTuple):
    compiled: jax.stages.Compiled  # from arrays to a list of arrays
    outcome: PyTreeDef  # of that list
    lines: int  # of StableHLO


def kept(
    fixed: tuple[Any, ...], shapes: Sequence[jax.core.ShapedArray], build: Callable[[], Executable]
) -> Executable:
    """The program for arguments of these `shapes`, in a call of which the rest is `fixed`."""
    place = folder.location()
    # Loading has pitfalls of its own on each platform, and those of TPUs are not known.
    is_known = LOADS_QUIETLY and environment.device().platform in ("cpu", "gpu")
    if not (place and is_known and jax.process_count() == 1 and environment.IMPORTED_SOURCE):
        return build()
    try:
        types = [(shape.shape, str(shape.dtype), shape.weak_type) for shape in shapes]
        facts = described(fixed), types, environment.facts()
    except (ForeignError, jax.errors.JaxRuntimeError):  # the second if a device gives no account
        return build()
    key, known = hashlib.sha256(repr(facts).encode()).hexdigest(), list(parts(fixed))
    if (contents := folder.read(place, key)) is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return _loaded(contents, known)
    with _events() as events:
        executable = build()
    # A program that came out of JAX's own cache would be saved without its code.
    is_whole = "/jax/compilation_cache/cache_hits" not in events
    if is_whole and environment.source_digest() == environment.IMPORTED_SOURCE:
        with contextlib.suppress(ForeignError, ValueError, jax.errors.JaxRuntimeError):
            folder.write(place, key, _saved(executable, known))
    return executable


@contextlib.contextmanager
def _events() -> Iterator[set[str]]:
    events: set[str] = set()

    def note(event: str, **_: object) -> None:
        events.add(event)

    jax.monitoring.register_event_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(note)


def _saved(executable: Executable, known: list[Any]) -> bytes:
    """Column names and categories are written as their places among the `known` things."""
    places = {described(part): place for place, part in enumerate(known)}
    texts = {described(part) for part in parts(executable.outcome) if isinstance(part, str)}
    if not texts <= set(places):  # such as messages that quote those names
        raise ForeignError

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            with contextlib.suppress(ForeignError):
                return None if type(part) in (int, list) else places.get(described(part))
            return None

    outcome = io.BytesIO()
    Pickler(outcome).dump(executable.outcome)
    if (layout := _usual_layout()) is not None:
        copyreg.pickle(type(layout), lambda _: (_usual_layout, ()))
    code = serialize_executable.serialize(executable.compiled)
    return pickle.dumps((code, outcome.getvalue(), executable.lines))


def _usual_layout() -> object:
    """A singleton that pickle would copy. `scan` then refuses the program's results as carries."""
    return getattr(jax.core.ShapedArray((), np.float32), "layout", None)


def _loaded(contents: bytes, known: list[Any]) -> Executable:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return known[place]

    (code, inputs, outputs), outcome, lines = pickle.loads(contents)
    if jax.__version_info__ < (0, 12, 2) and b"lapack_" in code:
        _link_lapack()
    device = environment.device()
    compiled = serialize_executable.deserialize_and_load(
        code, inputs, outputs, device.client, [device]
    )
    return Executable(compiled, Unpickler(io.BytesIO(outcome)).load(), lines)


@functools.cache
def _link_lapack() -> None:
    """JAX does so only when it lowers such a call. Without this, a loaded one would crash."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))
