"""Leaving rare branches out of a program until a call first wants one.

Such a program notes which missing branches it would have taken. Its results are then void, and the
caller asks for a program that has them. What is wanted follows from the data alone, so a call gives
the same bits whatever was compiled before.
"""

import contextlib
import contextvars
import enum
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from blockem_jax.numerics.control import lane_max, when
from blockem_jax.programs.describing import is_direct
from blockem_jax.programs.hosting import services_in

T = TypeVar("T")


class Branch(enum.IntFlag):
    """Checkpoints hold these numbers."""

    FLAT = 1  # a covariance with a direction too thin to hold
    BAD_Q = 2  # a gain in Q that is not finite
    CENTRED = 4  # the slower kernel, where the fast one would cancel
    DOUBLED = 8  # the fast kernel in float64, which only a staged program can have
    LOGS = 16  # a chain whose probabilities would underflow
    ALL = 31


M_STEPS = Branch.FLAT | Branch.BAD_Q
KERNELS = Branch.CENTRED | Branch.DOUBLED | Branch.LOGS


# The branches that the program being traced has, and where it notes others that it wants.
_stage: contextvars.ContextVar[tuple[int, Any] | None] = contextvars.ContextVar(
    "stage", default=None
)


# The branches that the fit under way has wanted so far, in a list so that calls can add to them.
_reached: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("reached", default=None)


def is_staging() -> bool:
    """If so, a trace refers to this program's notes, and `jit` must not keep it for another."""
    return _stage.get() is not None


def is_left_out(branch: Branch, wanted: Bool[ArrayLike, "..."]) -> bool:
    if (stage := _stage.get()) is None or branch & stage[0]:
        return False
    stage[1][...] |= jnp.where(lane_max(jnp.any(wanted)), jnp.int32(branch), jnp.int32(0))
    return True


def rarely(branch: Branch, flag: Bool[Array, "..."], work: Callable[[], T], otherwise: T) -> T:
    """`when(flag, work, otherwise)`, for a `branch` that most fits never take."""
    return otherwise if is_left_out(branch, flag) else when(flag, work, otherwise)


def with_only(branches: int, work: Callable[[], T]) -> tuple[T, Int[Array, ""]]:
    """`work()` traced with only these `branches`, and the others that it wanted."""
    if branches == Branch.ALL:  # within another stage, that one's notes still hold
        return work(), jnp.int32(0)
    notes = jax.new_ref(jnp.int32(0))
    token = _stage.set((branches, notes))
    try:
        return work(), notes[...]
    finally:
        _stage.reset(token)


def lowering(branches: Any) -> contextlib.AbstractContextManager[object]:
    """What was traced in float64 must be lowered with it too."""
    is_doubled = branches != Branch.ALL and branches & Branch.DOUBLED
    return jax.enable_x64(True) if is_doubled else contextlib.nullcontext()


def fewest_branches(arguments: PyTree) -> int:
    """None, if the host can see what a call wants, and can repeat it."""
    return 0 if is_direct(arguments) and not services_in(arguments) else int(Branch.ALL)


def in_stages(
    program: Callable[..., tuple[T, Array]], *arguments: object, may_lack: int = Branch.ALL
) -> T:
    """The result of a `program` that takes its branches last, and returns `with_only` of them."""
    reached, least = _reached.get() or [0], fewest_branches(arguments) | int(Branch.ALL ^ may_lack)
    while True:
        result, wanted = program(*arguments, branches := least | reached[0])
        if branches == Branch.ALL or not wanted:
            return result
        reached[0] |= int(wanted)


def remembering(branches: int, work: Callable[[], T]) -> tuple[T, int]:
    """`work()`, whose programs set out with these `branches`, and those that they end with."""
    token = _reached.set(reached := [branches])
    try:
        return work(), reached[0]
    finally:
        _reached.reset(token)
