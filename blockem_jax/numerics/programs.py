"""`jax.jit` for the library's own programs.

Inputs so small that compiling is all their cost get a quicker compilation, and a program that
reads a stream is attended by the calling thread.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from blockem_jax.numerics import hardware, hosting
from blockem_jax.numerics.control import is_traced, is_tracing

# Up to this many numbers in any one argument, a CPU spends its time between operations.
_MOST_QUICK_NUMBERS = 2**11
_QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 10):
    _QUICK["xla_cpu_use_fusion_emitters"] = False


def program(function: Callable[..., Any], *static: str) -> Callable[..., Any]:
    usual = jax.jit(function, static_argnames=static)
    quick = jax.jit(function, static_argnames=static, compiler_options=_QUICK)

    @functools.wraps(function)
    def run(*arguments: object) -> Any:
        leaves = jax.tree.leaves(arguments)
        is_small = all(getattr(leaf, "size", 0) <= _MOST_QUICK_NUMBERS for leaf in leaves)
        if is_traced(leaves):
            return usual(*arguments)
        services = hosting.services_in(arguments)
        # Only the outermost program may choose how it is compiled and run.
        if not (is_small or services) or is_tracing():
            return usual(*arguments)
        chosen = quick if is_small and hardware.on_cpu() else usual
        if not services:
            return chosen(*arguments)
        # Traced here, since JAX's settings belong to this thread.
        compiled = chosen.lower(*arguments).compile()
        pairs = zip(inspect.signature(function).parameters, arguments, strict=False)
        values = [value for name, value in pairs if name not in static]
        return hosting.attended(lambda: compiled(*values), services)

    return run


def program_with_static(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: program(function, *names)
