"""`jax.jit` for the library's own functions.

Under a transform a program is plain `jax.jit`. Called directly, it is looked for in memory, which
holds a bounded amount of code, and then on disk, and is only then compiled.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import cachetools
import cachetools.keys
import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.tree_util import PyTreeDef

from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import is_traced, is_tracing
from blockem_jax.programs import hosting, keeping
from blockem_jax.programs.keeping import Executable
from blockem_jax.programs.staging import Branch, in_stages, is_staging, lowering, with_only

F = TypeVar("F", bound=Callable[..., Any])

# For tiny inputs compiling is all the cost, and small ones gain nothing from the longest effort.
_MOST_TINY_ROWS, _MOST_TINY_NUMBERS, _MOST_SMALL_NUMBERS = 2**9, 2**13, 2**16
# Every five lines take about one memory map, of which Linux allows a process 65,530.
_MOST_HELD_LINES = 100_000
# XLA would choose among kernels by timing them, and two processes would then round differently.
_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Call(NamedTuple):
    """All that the arguments of a call contribute to its program."""

    function: Callable[..., Any]
    static: tuple[tuple[str, Hashable], ...]
    structure: PyTreeDef  # of the other arguments, by name
    shapes: tuple[jax.core.ShapedArray, ...]
    places: tuple[jax.sharding.Sharding, ...]  # of the arrays that are committed to some


def program(
    function: Callable[..., Any], *static: str, repeats: str | int = 1
) -> Callable[..., Any]:
    """`repeats` multiplies the work. It may name a static count, or an array whose size it is."""
    nested = jax.jit(function, static_argnames=static)
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def run(*arguments: object) -> Any:
        if is_staging():
            return function(*arguments)
        named = dict(zip(names, arguments, strict=False))
        times = named[repeats] if isinstance(repeats, str) else repeats
        fixed = tuple((name, named.pop(name)) for name in static)
        leaves, structure = jax.tree.flatten(named)
        # Only the outermost program may choose how it is compiled and run.
        if is_tracing() or is_traced(leaves) or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return nested(*arguments)
        shapes, places = zip(*map(_shape_and_place, leaves), strict=True)
        services = hosting.services_in(arguments)
        call = Call(function, fixed, structure, shapes, places)
        compiled, outcome, _ = _executable(call, leaves, getattr(times, "size", times), services)
        if services:
            return outcome.unflatten(hosting.attended(lambda: compiled(*leaves), services))
        return outcome.unflatten(compiled(*leaves))

    return run


def program_with_static(
    *names: str, repeats: str | int = 1
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: program(function, *names, repeats=repeats)


def staged(may_lack: int = Branch.ALL) -> Callable[[F], F]:
    """Makes a `program` that is compiled without those rare branches until a call wants them."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def run(*arguments: object) -> Any:
            if is_staging():
                return function(*arguments)
            return in_stages(functools.partial(_stage, function), arguments, may_lack=may_lack)

        return run

    return decorate


@program_with_static("work", "branches")
def _stage(work: Callable[..., Any], arguments: tuple[Any, ...], branches: int) -> Any:
    return with_only(branches, lambda: work(*arguments))


def _shape_and_place(leaf: Any) -> tuple[Any, Any]:
    if hasattr(leaf, "committed"):
        return leaf.aval, leaf.sharding if leaf.committed else None
    if isinstance(leaf, np.ndarray | np.generic):  # for which `typeof` is slow
        return _array_type(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), None
    return jax.typeof(leaf), None


_array_type = functools.lru_cache(256)(jax.core.ShapedArray)


def _with_settings(call: Call, *_: object) -> Hashable:
    mesh = jax.sharding.get_abstract_mesh()
    return cachetools.keys.hashkey(call, mesh, *jax.config.values.values())


@cachetools.cached(
    cachetools.LRUCache(_MOST_HELD_LINES, lambda own: min(own.lines + 20, _MOST_HELD_LINES // 4)),
    _with_settings,
    threading.Lock(),
)
def _executable(call: Call, leaves: Sequence[Any], repeats: int, services: object) -> Executable:
    build = functools.partial(_compiled, call, leaves, options := _options(call, repeats))
    nodes = jax.tree.leaves(
        call.structure.unflatten(leaves), lambda own: hasattr(own, "holds_data")
    )
    is_placed = any(call.places) or not jax.sharding.get_abstract_mesh().empty
    if services or is_placed or any(getattr(node, "holds_data", False) for node in nodes):
        return build()
    return keeping.kept(
        (call.function, call.static, call.structure, *options.items()), call.shapes, build
    )


register_backend_cache(_executable, "blockem_jax")  # so that `jax.clear_caches` reaches it


def _options(call: Call, repeats: int) -> dict[str, Any]:
    chosen = os.environ.get("XLA_FLAGS", "")
    if not hardware.on_cpu():
        wanted = _GPU_OPTIONS if jax.default_backend() == "gpu" else {}
        return {name: value for name, value in wanted.items() if name not in chosen}
    numbers = repeats * max(shape.size for shape in call.shapes)
    if "xla_backend_optimization_level" in chosen or numbers > _MOST_SMALL_NUMBERS:
        return {}
    rows = repeats * max(max(shape.shape, default=1) for shape in call.shapes)
    if rows > _MOST_TINY_ROWS or numbers > _MOST_TINY_NUMBERS:
        return {"xla_backend_optimization_level": 1}
    emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 10) else {}
    return {"xla_backend_optimization_level": 0} | emitters


def _compiled(call: Call, leaves: Sequence[Any], options: dict[str, Any]) -> Executable:
    """As a function of bare arrays, which holds no names from the user's data."""
    outcomes = []

    def flat(*leaves: Any) -> list[Any]:
        results, outcome = jax.tree.flatten(
            call.function(**dict(call.static), **call.structure.unflatten(leaves))
        )
        outcomes.append(outcome)
        return results

    flat.__name__ = getattr(dict(call.static).get("work"), "__name__", call.function.__name__)
    traced = jax.jit(flat).trace(*leaves)
    with lowering(dict(call.static).get("branches", Branch.ALL)):
        lowered = traced.lower()
    lines = lowered.as_text().count("\n")
    return Executable(lowered.compile(options), outcomes[0], lines)
