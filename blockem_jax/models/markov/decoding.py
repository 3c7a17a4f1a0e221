"""The Viterbi path."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from blockem_jax.data.sources.base import count_rows
from blockem_jax.families.stacks import first_largest, is_possible
from blockem_jax.models.markov.messages import LIKELIEST, NEVER, passed_along
from blockem_jax.models.markov.smoothing import Walk


def likeliest_path(walk: Walk) -> Int[Array, " steps"]:
    """The state at each step, or -1 at one that no path can give."""
    size, strips = len(walk.initial), walk.strips
    every = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32)[:, None], (size, strips.n_strips))

    def next_slab(end: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        track, peaks = walk.track(LIKELIEST, walk.slab(own[0]), own[1])
        ahead = passed_along(LIKELIEST, False, track)

        def back(states: Array, step: PyTree) -> tuple[Array, Array]:
            """Each strip is traced back from every state, until its true last one is known."""
            before, resets = step
            # Before a sequence's first step lies the best end of another.
            ways = before[:, None] + jnp.where(resets[None, None], 0, track.matrix[:, :, None])
            sources = first_largest(ways.reshape(size, -1)).reshape(states.shape)
            return jnp.take_along_axis(sources, states, axis=0), states

        entries, paths = jax.lax.scan(back, every, (ahead.messages, track.resets), reverse=True)
        end = jnp.where(end < 0, jnp.argmax(ahead.last).astype(jnp.int32), end)
        end, ends = jax.lax.scan(lambda now, to: (to[now], now), end, entries.T, reverse=True)
        path = jnp.take_along_axis(paths, ends[None, None], axis=1)[:, 0]
        return end, jnp.where(is_possible(peaks) & (ahead.totals > NEVER / 2), path, -1)

    slabs = jnp.arange(strips.n_slabs, dtype=jnp.int32), walk.inputs(LIKELIEST)[0]
    paths = jax.lax.scan(next_slab, jnp.int32(-1), slabs, reverse=True)[1]
    return strips.in_order(paths, count_rows(walk.batch))
