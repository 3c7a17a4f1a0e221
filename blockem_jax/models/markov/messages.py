"""Passing a message along a chain, in many strips at once.

The steps are cut into strips that run side by side. Each needs the message with which the one
before it ends. Most chains soon forget, so a short run-up gives that to rounding, and the strips'
own ends confirm it. If they do not, the strips run again from those ends. A chain that never
forgets is run from every state, and the outcomes are joined.
"""

import abc
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from blockem_jax.numerics import hardware
from blockem_jax.numerics.control import lane_max, when
from blockem_jax.numerics.elementary import epsilon, safe_divide, safe_log
from blockem_jax.numerics.products import product

Message = Float[Array, "states strips"]
ByStep = Float[Array, "length states strips"]
Marks = Bool[Array, "length strips"]

# Stands for the logarithm of 0, so that differences and sums stay finite.
NEVER = -1e30
_SHORTEST_RUN_UP = 48
_MOST_SCALED_RUNS = 16


class Algebra(abc.ABC):
    """How probabilities are held, and how the paths into a state are put together."""

    @abc.abstractmethod
    def of(self, probabilities: Array) -> Array: ...

    @abc.abstractmethod
    def of_logs(self, logs: Array) -> Array: ...

    @abc.abstractmethod
    def logs(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def times(self, a: Array, b: Array) -> Array: ...

    @abc.abstractmethod
    def carried(self, matrix: Float[Array, "states states"], message: Message) -> Message:
        """The message one step on. The `matrix` has the axes (from, to)."""

    @abc.abstractmethod
    def normalised(self, message: Message) -> tuple[Message, Float[Array, " strips"]]:
        """And what was divided out."""

    @abc.abstractmethod
    def agree(self, a: Message, b: Message) -> Array: ...


class Scaled(Algebra):
    """Plain probabilities: quick, but a state that falls out of their range is lost."""

    def of(self, probabilities: Array) -> Array:
        return probabilities

    def of_logs(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def logs(self, values: Array) -> Array:
        return safe_log(values)

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def carried(self, matrix: Array, message: Message) -> Message:
        return product("ji,is->js", matrix.T, message)

    def normalised(self, message: Message) -> tuple[Message, Array]:
        total = jnp.sum(message, axis=0)
        return message * safe_divide(jnp.ones_like(total), total)[None], total

    def agree(self, a: Message, b: Message) -> Array:
        return jnp.abs(a - b) <= 64 * epsilon(a) * a + 1e3 * float(jnp.finfo(a.dtype).tiny)


class Logs(Algebra):
    """Logarithms, which lose nothing."""

    def _total(self, logs: Array) -> Array:
        peak = jax.lax.stop_gradient(jnp.max(logs, axis=0))
        return peak + jnp.log(jnp.sum(jnp.exp(logs - peak[None]), axis=0))

    def of(self, probabilities: Array) -> Array:
        return self.of_logs(safe_log(probabilities))

    def of_logs(self, logs: Array) -> Array:
        return jnp.maximum(logs, NEVER)

    def logs(self, values: Array) -> Array:
        return jnp.where(values < NEVER / 2, -jnp.inf, values)

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def carried(self, matrix: Array, message: Message) -> Message:
        return self._total(matrix[:, :, None] + message[:, None])

    def normalised(self, message: Message) -> tuple[Message, Array]:
        total = self._total(message)
        return self.of_logs(message - total[None]), total

    def agree(self, a: Message, b: Message) -> Array:
        return jnp.abs(a - b) <= 64 * epsilon(a) * (1 + jnp.abs(a))


class Likeliest(Logs):
    """Only the best path into each state counts."""

    def _total(self, logs: Array) -> Array:
        return jnp.max(logs, axis=0)


SCALED, LOGS, LIKELIEST = Scaled(), Logs(), Likeliest()


class Track(NamedTuple):
    """What a message meets, in its algebra's terms."""

    matrix: Float[Array, "states states"]
    fresh: Float[Array, " states"]  # which takes the place of what is carried in, at a reset
    emitted: ByStep
    resets: Marks
    first: Float[Array, " states"]  # the message into the first step


class Passed(NamedTuple):
    messages: ByStep  # going forward, those into each step; going back, those out of it
    totals: Float[Array, "length strips"]  # what each step divided out
    last: Float[Array, " states"]
    is_settled: Bool[Array, ""]


def predicted(algebra: Algebra, track: Track, message: Message, resets: Array) -> Message:
    return jnp.where(resets[None], track.fresh[:, None], algebra.carried(track.matrix, message))


def _step(algebra: Algebra, track: Track, message: Message, own: PyTree) -> tuple[Message, Array]:
    emitted, resets = own
    return algebra.normalised(algebra.times(predicted(algebra, track, message, resets), emitted))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def passed_along(algebra: Algebra, backward: bool, track: Track) -> Passed:
    """The messages at every step."""
    length, size, n_strips = track.emitted.shape
    most_runs = min(n_strips, _MOST_SCALED_RUNS if algebra is SCALED else size + 2)

    def next_step(count: Array, sofar: tuple[Message, ByStep, Array]) -> tuple[Array, ...]:
        message, messages, totals = sofar
        place = length - 1 - count if backward else count
        own = (
            jax.lax.dynamic_index_in_dim(a, place, 0, False) for a in (track.emitted, track.resets)
        )
        after, total = _step(algebra, track, message, tuple(own))
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=place, axis=0)
        return after, put(messages, after if backward else message), put(totals, total)

    def next_run(sofar: PyTree) -> PyTree:
        number, inputs, passed = sofar
        if isinstance(algebra, Logs):
            inputs = when(number > most_runs, lambda: _joined(algebra, backward, track), inputs)
        before_run_up = max(length - max(_SHORTEST_RUN_UP, length // 8), 0)
        # In a loop of unknown length, an accelerator would wait for the host at every step.
        begin = jnp.where(number == 0, before_run_up, 0) if hardware.on_cpu() else 0
        ends, messages, totals = jax.lax.fori_loop(begin, length, next_step, (inputs, *passed[:2]))
        first = track.first[:, None]
        handed = jnp.concatenate(
            [ends[:, 1:], first] if backward else [first, ends[:, :-1]], axis=1
        )
        is_settled = (number > 0) & jnp.all(algebra.agree(handed, inputs)) | (number > most_runs)
        return (
            number + 1,
            handed,
            Passed(messages, totals, ends[:, 0 if backward else -1], is_settled),
        )

    def goes_on(sofar: PyTree) -> Array:
        return lane_max(~sofar[2].is_settled) & (sofar[0] <= most_runs + isinstance(algebra, Logs))

    blank = jnp.zeros_like(track.emitted)
    even = algebra.of(jnp.full((size, n_strips), 1 / size, blank.dtype))
    nothing = Passed(blank, blank[:, 0], track.first, jnp.array(False))
    return jax.lax.while_loop(goes_on, next_run, (jnp.int32(0), even, nothing))[2]


def _joined(algebra: Logs, backward: bool, track: Track) -> Message:
    """Each strip's true input, from where each state would take every strip."""
    size, n_strips = track.emitted.shape[1:]

    def from_state(certain: Float[Array, " states"]) -> tuple[Message, Array]:
        def next_step(sofar: tuple[Message, Array], own: PyTree) -> tuple[PyTree, None]:
            after, total = _step(algebra, track, sofar[0], own)
            return (after, sofar[1] + total), None

        first = (
            jnp.broadcast_to(certain[:, None], (size, n_strips)),
            jnp.zeros(n_strips, certain.dtype),
        )
        return jax.lax.scan(next_step, first, (track.emitted, track.resets), reverse=backward)[0]

    def next_strip(message: Array, strip: tuple[Array, Array]) -> tuple[Array, Array]:
        ends, totals = strip
        weighed = algebra.normalised((message + totals)[:, None])[0]
        return algebra.normalised(algebra.carried(ends, weighed))[0][:, 0], message

    ends, totals = jax.vmap(from_state)(algebra.of(jnp.eye(size, dtype=track.emitted.dtype)))
    strips = jnp.moveaxis(ends, -1, 0), totals.T
    return jax.lax.scan(next_strip, track.first, strips, reverse=backward)[1].T


@passed_along.defjvp
def _passed_change(algebra: Algebra, backward: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """Through one plain scan, since JAX cannot transpose the loops above."""

    def in_one_strip(track: Track) -> Passed:
        length, size, n_strips = track.emitted.shape

        def next_step(message: Message, own: PyTree) -> tuple[Message, PyTree]:
            after, total = _step(algebra, track, message, own)
            return after, (after if backward else message, total)

        steps = track.emitted.transpose(2, 0, 1).reshape(-1, size, 1), track.resets.T.reshape(-1, 1)
        last, (messages, totals) = jax.lax.scan(
            next_step, track.first[:, None], steps, reverse=backward
        )
        messages = messages.reshape(n_strips, length, size).transpose(1, 2, 0)
        return Passed(messages, totals.reshape(n_strips, length).T, last[:, 0], jnp.array(True))

    return jax.jvp(in_one_strip, primals, tangents)
