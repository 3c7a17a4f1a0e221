"""Block EM's rounds on short lists."""

import itertools

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax.models.mixture import sparse
from tests import support
from tests.support import assert_close, lattice, mixture

pytestmark = support.cpu_only

N_ROWS, N_ROUNDS = 20_000, 25


@pytest.fixture(autouse=True)
def _with_fewer_components(monkeypatch):
    monkeypatch.setattr("blockem_jax.models.mixture.lists._FEWEST_COMPONENTS", 64)


def two_hard_pairs(dtype=np.float32):
    """62 clusters that lie apart, two of which have a second close by."""
    rng = np.random.default_rng(0)
    centres = 12.0 * np.indices((8, 8)).reshape(2, -1).T
    centres[:2] = centres[-2:] + np.array([[1.5, 0.0]])
    x, _ = support.clusters(np.r_[centres, centres[:2]], N_ROWS, dtype=dtype)
    means = centres + 0.4 * rng.normal(size=centres.shape)
    return mixture(bem.DiagonalGaussian, means, dtype=dtype), rng.permutation(x)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_rounds_climb_a_lower_bound_and_leave_inactive_components_as_they_were():
    start, x = two_hard_pairs(np.float64)
    options = {"max_rounds": N_ROUNDS, "tol": None}
    some = bem.fit(start, x, bem.BlockEM(), **options)
    every = bem.fit(start, x, bem.BlockEM(schedule=bem.Schedule(restrict_rows=False)), **options)
    receipt, dense = some.history.receipt, every.history.receipt
    assert receipt.work.restricted_rows.sum() > 20
    assert not dense.work.restricted_rows.any()
    assert receipt.work.density_columns[3:].sum() < dense.work.density_columns[3:].sum()
    assert_close(some.objective, every.objective, 1e-5)
    models = list(itertools.islice(bem.iterates(start, x, bem.BlockEM()), N_ROUNDS + 1))
    gaps = np.array([support.objective(model, x) for model in models[1:]]) - some.history.objective
    assert -1e-7 < gaps.min() <= gaps.max() < 1e-4
    for (old, new), active in zip(itertools.pairwise(models), receipt.active, strict=True):
        assert np.array_equal(old.components.mean[~active], new.components.mean[~active])


@pytest.mark.slow
@pytest.mark.parametrize("problem", [two_hard_pairs, lambda: lattice(N_ROWS, 8)])
def test_it_ends_where_full_em_does_with_few_full_passes(problem):
    start, x = problem()
    result = bem.fit(start, x, bem.BlockEM())
    assert result.status == bem.Status.CONVERGED
    assert np.mean(result.history.objective_exact) < 0.2
    assert_close(result.objective, support.objective(result.model, x), 1e-6)
    assert support.objective(support.textbook_em(result.model, x, 10), x) < result.objective + 1e-5


@pytest.mark.slow
def test_thin_mass_and_a_full_budget_get_rounds_of_full_em():
    for (start, x), solver in (
        (lattice(N_ROWS, 8, gap=0.1), bem.BlockEM()),
        (two_hard_pairs(), bem.BlockEM(1.0)),
    ):
        result = bem.fit(start, x, solver, max_rounds=5, tol=None)
        assert not result.history.receipt.work.restricted_rows.any()
    assert_close(result.model, support.textbook_em(start, x, 5), 1e-3)


@pytest.mark.slow
def test_the_audit_catches_wrong_statistics(monkeypatch):
    honest = sparse.sparse_pass

    def inflated(*arguments):
        seen = honest(*arguments)
        return seen._replace(statistics=jax.tree.map(lambda leaf: 1.01 * leaf, seen.statistics))

    jax.clear_caches()
    monkeypatch.setattr(sparse, "sparse_pass", inflated)
    start, x = two_hard_pairs()
    result = support.failing_fit(start, x, bem.BlockEM(), match="AUDIT_FAILED")
    jax.clear_caches()
    assert_close(result.objective, support.objective(result.model, x), 1e-6)
    assert result.objective > support.objective(start, x)
