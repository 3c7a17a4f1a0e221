"""Full covariances over so many columns that each scatter reads only its own rows."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from tests import support
from tests.support import assert_close, clusters, mixture, slow

DIM = 130


def problem(apart, n_rows=2100):
    """Rows sorted by cluster, so that a tile can have far more than its share of one."""
    centres = apart * np.random.default_rng(0).normal(size=(4, DIM))
    return mixture(bem.Gaussian, centres), clusters(centres, n_rows)[0]


@pytest.mark.parametrize("apart", [0.4, slow(0.05), slow(30.0), slow(3000.0)])
def test_a_round_is_the_textbooks(apart):
    start, x = problem(apart)
    result = bem.fit(start, x, bem.EM(), max_rounds=1, tol=None)
    wanted = support.maximiser(support.posterior(start, x), x)
    assert_close(support.parameters(result.model), wanted, 2e-5)
    assert_close(result.objective, support.objective(result.model, x), 2e-6)


@pytest.mark.slow
def test_a_fit_has_its_gradient():
    start, x = problem(1.0)

    def total(shift):
        return bem.fit(start, x + shift, bem.EM()).model.components.mean.mean()

    assert_close(jax.grad(total)(0.0), 1, 1e-3)
