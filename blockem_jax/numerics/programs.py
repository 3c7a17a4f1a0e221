"""`jax.jit`, with a much quicker compilation for inputs so small that it is all their cost."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from blockem_jax.numerics import hardware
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
    def run(*arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        is_small = all(getattr(leaf, "size", 0) <= _MOST_QUICK_NUMBERS for leaf in leaves)
        # Only the outermost program may choose how it is compiled.
        is_outermost = is_small and not is_traced(leaves) and not is_tracing()
        return (quick if is_outermost and hardware.on_cpu() else usual)(*arguments)

    return run


def program_with_static(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: program(function, *names)
