"""Rare branches are compiled only when wanted, and a fit that wants one midway is still right."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from tests.support import assert_close, clusters, compilations, mixture, overlapping, textbook_em

ROUNDS = {"max_rounds": 5, "tol": None}


def far_apart():
    """The start is broad enough for the fast kernel, and the fit soon too narrow for it."""
    x, _ = clusters([[-3000.0, 0.0], [3000.0, 0.0]], 1500)
    return mixture(bem.DiagonalGaussian, [[-2000.0, 0.0], [2000.0, 1.0]], 1e6), x


def collinear():
    x, _ = clusters([0.0, 9.0], 200)
    return mixture(bem.Gaussian, [[1.0, 2.0], [8.0, 16.0]]), np.c_[x, 2 * x]


@pytest.mark.slow
def test_only_the_data_that_needs_the_second_kernel_compiles_it():
    jax.clear_caches()
    start, x = far_apart()
    plain = overlapping(bem.DiagonalGaussian, len(x))
    for model, rows in (plain, (start, x)):
        with compilations() as names:
            result = bem.fit(model, rows, bem.EM(), **ROUNDS)
        assert names.count("jit(advance)") == 1
        assert result.history.accepted.tolist() == [True] * 5
        assert_close(result.model, textbook_em(model, rows, 5), 1e-3)


@pytest.mark.parametrize("problem", [far_apart, collinear])
@pytest.mark.slow
def test_the_bits_depend_on_neither_bursts_nor_a_pause(problem, tmp_path):
    start, x = problem()
    whole = bem.fit(start, x, bem.EM(), **ROUNDS)
    singly = bem.fit(start, x, bem.EM(), callback=lambda _: None, **ROUNDS)
    for n_rounds in range(1, 6):
        checkpoint = bem.Checkpoint(tmp_path / "fit")
        resumed = bem.fit(start, x, bem.EM(), max_rounds=n_rounds, tol=None, checkpoint=checkpoint)
    for other in (singly, resumed):
        assert_close(
            (other.model, other.history.objective), (whole.model, whole.history.objective), 0
        )


@pytest.mark.slow
def test_a_flat_covariance_is_repaired_as_in_the_compiled_loop():
    start, x = collinear()
    direct = bem.fit(start, x, bem.EM(), **ROUNDS)
    compiled = jax.jit(lambda x: bem.fit(start, x, bem.EM(), **ROUNDS))(x)
    assert direct.collapsed.tolist() == compiled.collapsed.tolist() == [True, True]
    assert_close(direct.model, compiled.model, 1e-4)
