"""Gaussians over so many columns that a CPU gives them kernels of their own."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from tests import support
from tests.support import assert_close, clusters, mixture, slow

DIM = 75


def problem(apart, n_rows=2100, dim=DIM, family=bem.Gaussian):
    """Rows sorted by cluster, so that a tile can have far more than its share of one."""
    centres = apart * np.random.default_rng(0).normal(size=(4, dim))
    return mixture(family, centres), clusters(centres, n_rows)[0]


@pytest.mark.parametrize(
    ("apart", "dim"),
    [(0.4, DIM), slow(0.05, DIM), slow(30.0, DIM), slow(3000.0, DIM), slow(0.4, 140)],
)
def test_a_round_is_the_textbooks(apart, dim):
    start, x = problem(apart, dim=dim)
    result = bem.fit(start, x, bem.EM(), max_rounds=1, tol=None)
    wanted = support.maximiser(support.posterior(start, x), x)
    assert_close(support.parameters(result.model), wanted, 2e-5)
    assert_close(result.objective, support.objective(result.model, x), 2e-6)


@pytest.mark.parametrize(
    ("family", "apart", "n_rows"),
    [
        (bem.DiagonalGaussian, 0.2, 2100),
        slow(bem.SphericalGaussian, 0.2, 2100),
        slow(bem.DiagonalGaussian, 300.0, 40_000),  # in float64
    ],
)
def test_a_diagonal_round_is_the_textbooks(family, apart, n_rows):
    start, x = problem(apart, n_rows, family=family)
    result = bem.fit(start, x, bem.EM(), max_rounds=1, tol=None)
    wanted = support.maximiser(support.posterior(start, x), x, family)
    assert_close(support.parameters(result.model), wanted, 2e-5)
    assert_close(result.objective, support.objective(result.model, x), 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, bem.BlockEM(0.5), bem.WindowEM(4, 4)])
def test_every_solver_ends_at_a_fixed_point_of_diagonal_em(solver):
    start, x = problem(0.3, family=bem.DiagonalGaussian)
    fitted = bem.fit(start, x, solver, tol=1e-6).model
    assert_close(fitted, support.textbook_em(fitted, x, 1), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [bem.Gaussian, bem.DiagonalGaussian])
def test_a_fit_has_its_gradient(family):
    start, x = problem(1.0, family=family)

    def total(shift):
        return bem.fit(start, x + shift, bem.EM()).model.components.mean.mean()

    assert_close(jax.grad(total)(0.0), 1, 1e-3)


@pytest.mark.slow
def test_the_gradient_of_a_round_is_its_slope():
    start, x = problem(0.15)
    direction = np.random.default_rng(1).normal(size=x.shape)

    def ours(step):
        fitted = bem.fit(start, x + step * direction, bem.EM(), max_rounds=1, tol=None).model
        return fitted.components.covariance[0].trace()

    def textbook(step):
        moved = np.float64(x) + step * direction
        return np.trace(support.maximiser(support.posterior(start, moved), moved)[2][0])

    assert_close(jax.grad(ours)(0.0), (textbook(1e-5) - textbook(-1e-5)) / 2e-5, 1e-3)


@pytest.mark.slow
def test_lanes_with_unlike_amounts_of_work_each_get_their_own_round():
    sharp, x = problem(1.0)
    starts = [sharp, problem(0.01)[0]]
    lanes = jax.vmap(lambda start: bem.fit(start, x, bem.EM(), max_rounds=1, tol=None).model)(
        jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    )
    for number, start in enumerate(starts):
        own = jax.tree.map(lambda leaf, number=number: leaf[number], lanes)
        wanted = support.maximiser(support.posterior(start, x), x)
        assert_close(support.parameters(own), wanted, 1e-4)
