"""Squarem and the default solver."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import Method, Status, Verdict
from tests import support
from tests.support import TRIANGLE, assert_close, cpu_only, overlapping
from tests.toys import CensoredExponential, Saboteur, censored_lifetimes

accelerated = pytest.mark.parametrize("solver", [bem.Squarem(), None], ids=["Squarem", "default"])


def slow_problem(n_rows=3000):
    x, _ = support.clusters(0.7 * TRIANGLE, n_rows)
    return overlapping()[0], x


def rounds_to(result, objective):
    assert result.objective > objective
    return int(np.argmax(result.history.objective > objective)) + 1


@accelerated
@pytest.mark.slow
def test_reaches_a_fixed_point_of_em_in_far_fewer_rounds(solver):
    start, x = slow_problem()
    em, result = bem.fit(start, x, bem.EM()), bem.fit(start, x, solver)
    assert result.status == Status.CONVERGED
    assert rounds_to(result, em.objective - 1e-4) < rounds_to(em, em.objective - 1e-4) / 2
    assert_close(result.objective, support.objective(result.model, x), 1e-6)
    assert_close(
        support.parameters(result.model),
        support.maximiser(support.posterior(result.model, x), x),
        5e-4,
    )
    assert np.diff(result.history.objective).min() > -2e-6


@accelerated
@pytest.mark.slow
def test_leaps_do_not_depend_on_units(solver):
    start, x = slow_problem()
    units = np.float32([2**-12, 2**12])
    parts = bem.Gaussian(
        np.asarray(start.components.mean) * units,
        np.asarray(start.components.covariance) * np.outer(units, units),
    )
    plain, scaled = (
        bem.fit(*problem, solver, max_rounds=10, tol=None)
        for problem in ((start, x), (bem.Mixture(start.weights, parts), x * units))
    )
    assert_close(scaled.history.objective, plain.history.objective, 1e-4)


@accelerated
def test_every_iterate_is_a_valid_model_and_refused_leaps_change_nothing(solver):
    refused = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.standard_t(3, size=(3000, 2))
        start, seen = support.mixture(bem.Gaussian, 3 * rng.normal(size=(3, 2)), 0.1), []
        result = bem.fit(start, x, solver, callback=seen.append)
        assert result.status == Status.CONVERGED
        for before, now in zip(seen, seen[1:], strict=False):  # noqa: RUF007
            weights, _, covariances = support.parameters(now.model)
            assert weights.min() >= 0
            assert abs(weights.sum() - 1) < 1e-6
            assert np.linalg.eigvalsh(covariances).min() > 0
            if now.verdict == Verdict.OBJECTIVE_FELL:
                assert_close(now.model, before.model, 0)
                refused += 1
    assert refused


def test_squarem_speeds_up_a_users_model():
    data, rate = censored_lifetimes()
    em, fast = (
        bem.fit(CensoredExponential(1.0), data, solver, tol=1e-8)
        for solver in (bem.EM(), bem.Squarem())
    )
    np.testing.assert_allclose(fast.model.rate, rate, rtol=1e-4)
    assert 2 * fast.rounds < em.rounds


@accelerated
@pytest.mark.slow
def test_a_broken_m_step_is_still_reported(solver):
    result = support.failing_fit(Saboteur.start(TRIANGLE + 1, 3, 5.0), overlapping()[1], solver)
    assert result.status == Status.NO_UPDATE
    assert result.history.verdict[-1] == Verdict.Q_FELL


@pytest.mark.slow
def test_the_default_is_plain_em_where_that_is_fast():
    x, _ = support.clusters(5 * TRIANGLE, 3000)
    start = support.mixture(bem.Gaussian, 5 * TRIANGLE + 1)
    result, em = bem.fit(start, x), bem.fit(start, x, bem.EM())
    assert result.rounds <= em.rounds + 1
    assert_close(result.model, em.model, 1e-4)


@pytest.mark.slow
@cpu_only
def test_on_large_data_the_default_runs_window_epochs_also_under_vmap():
    x, _ = support.clusters([0, 2.5], 60_000)
    start = support.mixture(bem.DiagonalGaussian, [0.5, 1.5])
    result = bem.fit(start, x)
    methods, epochs = result.history.receipt.method.tolist(), result.history.receipt.epochs
    assert methods[0] == Method.EM
    assert methods.count(Method.WINDOW) == 1
    assert Method.QUASI_NEWTON in methods
    assert np.flatnonzero(epochs).tolist() == [methods.index(Method.WINDOW)]
    assert result.history.objective_exact.all()
    assert_close(np.ravel(result.model.components.mean), np.array([0, 2.5]), 0.03)
    lanes = jax.vmap(lambda x: bem.fit(start, x, max_rounds=100))(np.stack([x, x * 30]))
    assert (lanes.status == Status.CONVERGED).all()
    assert_close(lanes.objective[0], result.objective, 1e-5)
