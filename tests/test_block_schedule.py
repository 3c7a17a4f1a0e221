"""The masked selection against the rule written as a plain loop."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from blockem_jax.solvers.block.schedule import greedy

SIZE = 9
jitted = jax.jit(greedy)


def blocks_of(elements):
    return st.lists(elements, min_size=SIZE, max_size=SIZE).map(np.array)


@settings(max_examples=300)
@given(
    scores=blocks_of(st.integers(0, 4)),
    costs=blocks_of(st.sampled_from([1, 2, 7])),
    kinds=blocks_of(st.sampled_from(["out", "in", "in", "in", "in", "starved"])),
    budget=st.integers(0, 25),
)
def test_greedy_selection(scores, costs, kinds, budget):
    eligible, forced = kinds != "out", kinds == "starved"
    ranked = sorted(np.flatnonzero(eligible), key=lambda k: (-scores[k], k))
    chosen = set(np.flatnonzero(forced))
    for block in ranked:
        if block not in chosen and costs[[*chosen, block]].sum() <= budget:
            chosen.add(block)
    got = jitted(np.float32(scores), np.float32(costs), eligible, forced, np.float32(budget))
    assert set(np.flatnonzero(got)) == (chosen or set(ranked[:1]))
