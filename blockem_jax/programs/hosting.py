"""Letting compiled code ask the host for values, which the calling thread then supplies.

A source such as an SQLite connection works only in the thread that opened it, and Ctrl-C arrives
only in the main one. So the program moves to another thread, and the caller stays to answer it.
"""

import abc
import contextlib
import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, Int, PyTree

T = TypeVar("T")


class Service(abc.ABC):
    """The host's side of a `Line`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.queues: tuple[queue.SimpleQueue, queue.SimpleQueue] | None = None

    @abc.abstractmethod
    def answer(self, topic: Any, number: int) -> PyTree:
        """NumPy arrays of the shapes that were asked for."""

    @abc.abstractmethod
    def look_ahead(self) -> None:
        """Get the next answer ready, while the program works on the last."""


_services: dict[int, Service] = {}
_numbers = itertools.count()


class Line(eqx.Module):
    """Stands for a `Service` in a pytree, and keeps it alive."""

    handle: Any  # an array, so that another service compiles nothing

    @classmethod
    def to(cls, service: Service) -> "Line":
        handle = np.array(next(_numbers), np.int32)
        _services[int(handle)] = service
        weakref.finalize(handle, _services.pop, int(handle))
        return cls(handle)

    @property
    def service(self) -> Any:
        return _services[int(self.handle)]

    def ask(self, topic: Hashable, number: Int[Array, ""], shapes: PyTree) -> PyTree:
        """The service's answer, as arrays of these `shapes`. Questions keep their order."""
        leaves, structure = jax.tree.flatten(shapes)
        words = _ask.bind(
            jnp.asarray(self.handle), number, topic=topic, shapes=tuple(map(_word_shape, leaves))
        )
        return jax.tree.unflatten(structure, map(_from_words, words, leaves))


def services_in(tree: PyTree) -> list[Service]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Line)) if _services else []
    found = {int(node.handle): node.service for node in nodes if isinstance(node, Line)}
    return [found[handle] for handle in sorted(found)]


def attended(call: Callable[[], T], services: Sequence[Service]) -> T:
    """`call()`, with its questions answered in this thread. An error here abandons it."""
    questions: queue.SimpleQueue = queue.SimpleQueue()
    answers: queue.SimpleQueue = queue.SimpleQueue()
    x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    def work() -> Any:
        try:
            with jax.enable_x64(x64):  # the setting belongs to a thread
                return answers.get() and jax.block_until_ready(call())
        finally:
            questions.put(None)

    with contextlib.ExitStack() as stack:
        for service in services:
            stack.enter_context(service.lock)
            stack.callback(setattr, service, "queues", None)
            service.queues = questions, answers
        pool = stack.enter_context(ThreadPoolExecutor(1))
        try:
            outcome = pool.submit(work)
            answers.put(True)  # only now, so that Ctrl-C cannot leave it running unseen
            while (question := questions.get()) is not None:
                service, topic, number = question
                answers.put(service.answer(topic, number))
                service.look_ahead()
        finally:
            answers.put(None)
    return outcome.result()


def _reply(handle: Any, number: Any, *, topic: Hashable, shapes: Any) -> list[np.ndarray]:
    service = _services[int(handle)]
    if service.queues is None:  # the user's own program, which nobody attends
        answer = service.answer(topic, int(number))
    else:
        service.queues[0].put((service, topic, int(number)))
        if (answer := service.queues[1].get()) is None:
            raise RuntimeError("The caller has given up.")
    return [_as_words(np.asarray(leaf)) for leaf in jax.tree.leaves(answer)]


def _as_words(leaf: np.ndarray) -> np.ndarray:
    """64-bit numbers as pairs of words: the callback's thread may have x64 off, and round them."""
    return leaf[..., None].view(np.uint32) if leaf.dtype.itemsize == 8 else leaf


def _word_shape(shape: jax.ShapeDtypeStruct) -> jax.core.ShapedArray:
    if shape.dtype.itemsize == 8:
        return jax.core.ShapedArray((*shape.shape, 2), np.uint32)
    return jax.core.ShapedArray(shape.shape, shape.dtype)


def _from_words(words: Array, shape: jax.ShapeDtypeStruct) -> Array:
    return words if words.dtype == shape.dtype else jax.lax.bitcast_convert_type(words, shape.dtype)


@functools.cache
def _in_order() -> Any:
    """The effect that keeps host calls in order, which JAX does not export by name."""
    (effect,) = jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects
    return effect


def _lower(context: Any, *operands: Any, **parameters: Any) -> Any:
    results, token, _ = mlir.emit_python_callback(
        context,
        functools.partial(_reply, **parameters),
        context.tokens_in.get(_in_order()),
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=True,
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_in_order(): token})))
    return results


# `io_callback` lowers to the same call, but needs a CPU backend, which JAX_PLATFORMS=cuda omits.
_ask = Primitive("ask_host")
_ask.multiple_results = True
_ask.def_impl(_reply)
_ask.def_effectful_abstract_eval(lambda *_, topic, shapes: (shapes, {_in_order()}))
mlir.register_lowering(_ask, _lower, cacheable=False)
