"""Full EM and the generalized-EM contract."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

import blockem_jax as bem
from blockem_jax import Status, Verdict
from tests import support
from tests.support import TRIANGLE, assert_close, every_family, failing_fit, overlapping
from tests.toys import Saboteur


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(bem.Gaussian, "full", marks=pytest.mark.quick),
        (bem.DiagonalGaussian, "diag"),
        (bem.SphericalGaussian, "spherical"),
    ],
)
@pytest.mark.slow
def test_ten_rounds_match_scikit_learn(family, kind):
    start, x = overlapping(family, dtype=np.float64)
    parts = start.components
    reference = GaussianMixture(
        3,
        covariance_type=kind,
        reg_covar=0,
        tol=0,
        max_iter=10,
        weights_init=np.asarray(start.weights),
        means_init=np.asarray(parts.mean),
        precisions_init=np.linalg.inv(parts.covariance)
        if kind == "full"
        else 1 / np.asarray(parts.variance),
    )
    with warnings.catch_warnings(action="ignore"):
        reference.fit(x)
    result = bem.fit(start, x, bem.EM(), max_rounds=10, tol=None)
    assert result.rounds == 10
    assert result.status == Status.MAX_ROUNDS
    assert_close(
        result.model, (reference.weights_, reference.means_, reference.covariances_), 1e-10
    )
    assert_close(result.objective, reference.score(x), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [bem.EM(), bem.BlockEM(0.34), bem.Squarem(), bem.Auto()],
    ids=lambda s: type(s).__name__,
)
@given(
    seed=st.integers(0, 2**31),
    spread=st.sampled_from([0.5, 3, 30, 3000]),
    unit=st.sampled_from([1e-5, 1, 1e4]),
    rounded=st.booleans(),
)
def test_gated_objectives_never_fall(solver, seed, spread, unit, rounded):
    rng = np.random.default_rng(seed)
    x, _ = support.clusters(spread * rng.normal(size=(3, 2)), 3000, rng.uniform(0.2, 2), seed)
    x = np.float32(unit) * (np.round(x) if rounded else x)
    start = support.mixture(bem.Gaussian, x[rng.choice(3000, 3)], (unit * spread) ** 2)
    result = bem.fit(start, x, solver, max_rounds=40, tol=None)
    assert result.status == Status.MAX_ROUNDS
    objectives = np.asarray(result.history.objective, float)
    # A component across two far clusters is nearly flat, and float32 then scores it coarsely.
    coarseness = np.finfo(np.float32).eps * np.linalg.cond(result.model.components.covariance).max()
    assert np.all(np.diff(objectives) > -2e-4 - min(coarseness, 0.01))
    assert objectives[0] > support.objective(start, x)


@pytest.mark.parametrize("tol", [1e-3, 1e-5, 1e-7])
def test_tol_bounds_the_gain_still_to_come(tol):
    """At 1e-7 the gains are far below what a float32 objective can show."""
    start, x = overlapping()
    limit = support.objective(bem.fit(start, x, bem.EM(), max_rounds=1000, tol=None).model, x)
    result = bem.fit(start, x, bem.EM(), tol=tol)
    assert result.status == Status.CONVERGED
    assert limit - support.objective(result.model, x) < 2 * tol + 1e-7
    earlier = bem.fit(start, x, bem.EM(), max_rounds=int(result.rounds) // 2, tol=None)
    # The rule allows for a hidden slow direction, which may double the rounds but no more.
    assert limit - support.objective(earlier.model, x) > tol / 10


def test_an_exact_fixed_point_stops_at_once():
    _, x = overlapping()
    result = bem.fit(support.mixture(bem.Gaussian, [[1, 1]]), x, bem.EM())
    assert result.status == Status.CONVERGED
    assert result.rounds <= 3
    assert_close(support.parameters(result.model), support.maximiser(np.ones((len(x), 1)), x), 1e-5)


@every_family
def test_q_gain_is_the_expected_complete_data_gain(family):
    start, x = overlapping(family)
    other = support.mixture(family, TRIANGLE, 1.3, [0.2, 0.3, 0.5])
    rows = bem.prepare(start, x)
    statistics, _ = bem.e_step(start, rows)
    q = [np.sum(support.posterior(start, x) * support.joint(model, x)) for model in (start, other)]
    gain, own = jax.jit(
        lambda: (start.engine.q_gain(other, statistics, rows)[0], start.q(start, statistics, rows))
    )()
    assert_close((gain, own), (q[1] - q[0], q[0]), 1e-4)


@pytest.mark.parametrize(
    ("error", "verdict"), [(-1.0, Verdict.CANDIDATE_NOT_FINITE), (5.0, Verdict.Q_FELL)]
)
def test_a_failed_candidate_is_never_returned(error, verdict):
    _, x = overlapping()
    good = failing_fit(Saboteur.start(TRIANGLE + 1), x, bem.EM(), max_rounds=2, match="max_rounds")
    assert good.status == Status.MAX_ROUNDS
    result = failing_fit(Saboteur.start(TRIANGLE + 1, 2, error), x, bem.EM(), match=verdict.name)
    assert result.status == Status.NO_UPDATE
    assert result.history.verdict.tolist() == [Verdict.Q_CERTIFIED] * 2 + [verdict]
    np.testing.assert_array_equal(result.model.components.mean, good.model.components.mean)
    assert result.objective == good.objective


def test_a_q_that_lies_is_caught_by_the_objective():
    start = Saboteur.start(TRIANGLE + 1, 2, error=2.0, q_bias=100.0)
    result = failing_fit(start, overlapping()[1], bem.EM())
    assert result.status == Status.NO_UPDATE
    assert result.history.verdict[-1] == Verdict.OBJECTIVE_FELL


def test_a_model_whose_own_q_is_not_finite_says_so():
    result = failing_fit(Saboteur.start(TRIANGLE, own_q=0.0), overlapping()[1], bem.EM())
    assert result.status == Status.Q_NOT_FINITE
    assert_close(result.model.components.mean, TRIANGLE, 0)


def partway(model, statistics, rows, share):
    target = bem.m_step(model, statistics, rows)
    return jax.tree.map(lambda old, new: old + share * (new - old), model, target)


@pytest.mark.slow
def test_exact_mode_takes_the_best_candidate_and_generalized_the_first_that_rises():
    start, x = overlapping(bem.DiagonalGaussian, 400)

    def selector(*step):
        return [
            partway(*step, -0.2),
            partway(*step, 0.5),
            (partway(*step, 1.0), False),
            partway(*step, 0.9),
        ]

    for mode, share in (("exact", 0.9), ("generalized", 0.5)):
        result = bem.fit(start, x, bem.EM(mode, selector), max_rounds=1, tol=None)
        assert_close(result.model, partway(start, bem.e_step(start, x)[0], x, share), 1e-5)
    damped = bem.fit(start, x, bem.EM("generalized", selector))
    assert damped.status == Status.CONVERGED
    assert_close(damped.objective, bem.fit(start, x, bem.EM()).objective, 1e-5)


def with_weights(weights):
    return lambda model, statistics, rows: bem.Mixture(jnp.array(weights), model.components)


@pytest.mark.parametrize(
    ("selector", "verdict"),
    [
        (lambda model, statistics, rows: None, Verdict.UNAVAILABLE),
        (with_weights([0.5, 0.5, 0.0]), Verdict.INADMISSIBLE),  # loses latent support
        (with_weights([0.34, 0.34, 0.34]), Verdict.INADMISSIBLE),  # leaves the simplex
    ],
)
def test_selectors_that_offer_nothing_admissible(selector, verdict):
    start, x = overlapping(bem.DiagonalGaussian, 400)
    result = failing_fit(start, x, bem.EM("generalized", selector))
    assert result.status == Status.NO_UPDATE
    assert result.history.verdict.tolist() == [verdict]
    assert_close(result.model, start, 0)


def test_iterates_are_lazy_endless_and_begin_with_the_start():
    start, x = overlapping()
    models = list(itertools.islice(bem.iterates(start, x), 400))
    assert len(models) == 400
    assert_close(models[0], start, 0)
    assert_close(models[7], bem.fit(start, x, bem.EM(), max_rounds=7, tol=None).model, 0)


def test_iterates_end_with_the_status_of_a_failure():
    sequence = bem.iterates(Saboteur.start(TRIANGLE + 1, 2, -1.0), overlapping()[1])
    support.assert_finite([next(sequence) for _ in range(3)])
    with pytest.raises(StopIteration) as stop:
        next(sequence)
    assert stop.value.value == Status.NO_UPDATE


def test_masked_m_step():
    start, x = overlapping()
    weights, means, _ = support.maximiser(support.posterior(start, x), x)
    updated = bem.m_step(start, bem.e_step(start, x)[0], x, mask=[False, True, False])
    assert_close(
        updated.weights, np.array([1 - weights[1], 2 * weights[1], 1 - weights[1]]) / 2, 1e-5
    )
    assert_close(updated.components.mean[1], means[1], 1e-5)
    for new, old in zip(
        jax.tree.leaves(updated.components), jax.tree.leaves(start.components), strict=True
    ):
        np.testing.assert_array_equal(new[::2], old[::2])
