"""What the solvers need in time and memory as models and windows grow."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.numerics import hardware
from tests.support import mixture


def test_the_default_solver_keeps_no_extra_copies_of_a_huge_model():
    def copies(dim):
        model = jax.eval_shape(lambda: mixture(bem.Gaussian, np.zeros((2, dim))))
        rows = jax.ShapeDtypeStruct((3000, dim), np.float32)
        state = jax.eval_shape(bem.Auto().init, model, rows)
        return sum(leaf.size for leaf in jax.tree.leaves(state)) / (2 * dim**2)

    assert copies(1500) < 3
    assert copies(40) > 16


@pytest.mark.parametrize(
    ("solver", "match"), [(None, "The default solver"), (bem.WindowEM(500), "fewer blocks")]
)
def test_a_solver_that_cannot_fit_in_memory_is_refused(solver, match, monkeypatch):
    start, x = mixture(bem.DiagonalGaussian, np.zeros((50, 20))), np.zeros((500, 20), np.float32)
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 2**20)
    with pytest.raises(ValueError, match=match):
        bem.fit(start, x, solver)


@pytest.mark.slow
def test_a_window_epoch_takes_time_in_proportion_to_its_blocks():
    sites = np.random.default_rng(0).random((16_000, 21), np.float32)

    def seconds(n_blocks):
        ends, solver = [], bem.WindowEM(n_blocks, n_blocks // 3)
        start = sfs.Spectrum.uniform(21)
        bem.fit(start, sites, solver, max_rounds=6, tol=None, callback=ends.append)
        return np.diff([now.seconds for now in ends]).min()

    # Work for each block that grew with their number would make this about 256.
    assert seconds(16_000) / seconds(1000) < 50
