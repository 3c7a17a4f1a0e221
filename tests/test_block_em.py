"""Block EM: its rounds against NumPy, and every way in which they can fail."""

import itertools

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import Safeguards, Schedule, Status, Verdict
from tests import support
from tests.support import assert_close, failing_fit
from tests.toys import Saboteur

GRID = np.array([[i, j] for i in range(4) for j in range(4)], float) * 7
GRID[1] = GRID[0] + [1.5, 0.5]  # one hard pair


def problem(dtype=np.float32, seed=0):
    x, _ = support.clusters(GRID, 6000, seed=seed, dtype=dtype)
    means = GRID + np.random.default_rng(seed).normal(size=GRID.shape) * 0.7
    return support.mixture(bem.Gaussian, means, 2.0, dtype=dtype), x


def run(solver, rounds, start=None, x=None):
    if start is None:
        start, x = problem()
    return bem.fit(start, x, solver, max_rounds=rounds, tol=None)


@pytest.mark.usefixtures("x64")
def test_full_budget_is_full_em():
    start, x = problem(np.float64)
    em = bem.fit(start, x, bem.EM())
    for solver in (bem.BlockEM(1), bem.BlockEM(0.1, full_tree_every_round=True)):
        block = bem.fit(start, x, solver)
        assert block.rounds == em.rounds
        assert_close(
            (block.model, block.history.objective), (em.model, em.history.objective), 1e-10
        )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("wave", [1, 3])
def test_each_round_is_the_textbook_step_on_its_blocks(wave):
    start, x = problem(np.float64)
    solver = bem.BlockEM(
        0.25, schedule=Schedule(schedule_wave_rounds=wave, full_refresh_interval=9)
    )
    history = run(solver, 14, start, x).history
    models = list(itertools.islice(bem.iterates(start, x, solver), 15))
    assert history.receipt.n_active.tolist() == [16] + [4] * 8 + [16] + [4] * 4
    for n, (old, new) in enumerate(itertools.pairwise(models)):
        active, shares = np.asarray(history.receipt.active[n]), support.posterior(old, x)
        wanted, got, before = support.maximiser(shares, x), *map(support.parameters, (new, old))
        assert_close([a[active] for a in got], [a[active] for a in wanted], 1e-8)
        for kept, was in zip(got[1:], before[1:], strict=True):
            np.testing.assert_array_equal(kept[~active], was[~active])
        scale = got[0][~active] / before[0][~active]
        assert_close((scale, got[0].sum()), (np.broadcast_to(scale[:1], scale.shape), 1), 1e-12)
        q_gain = np.sum(shares * (support.joint(new, x) - support.joint(old, x))) / len(x)
        assert_close(history.receipt.certified_q_gain[n], q_gain, 1e-9)
        assert_close(history.objective[n], support.objective(new, x), 1e-9)


@pytest.mark.slow
def test_reaches_ems_limit_with_less_work():
    start, x = problem()
    em, block = bem.fit(start, x, bem.EM()), bem.fit(start, x, bem.BlockEM())
    assert block.status == Status.CONVERGED
    assert block.objective > em.objective - 2e-5
    assert_close(block.objective, support.objective(block.model, x), 1e-5)
    reached = np.argmax(block.history.objective > em.objective - 1e-4) + 1
    em_reached = int(np.argmax(em.history.objective > em.objective - 1e-4)) + 1
    assert block.history.receipt.work.density_columns[:reached].sum() < 0.6 * 16 * em_reached


@pytest.mark.parametrize("fraction", [0.125, 0.25, 0.5])
@pytest.mark.slow
def test_work_follows_the_budget(fraction):
    schedule = Schedule(schedule_wave_rounds=2, full_refresh_interval=None)
    receipt = run(bem.BlockEM(fraction, schedule=schedule), 21).history.receipt
    columns = np.floor(receipt.work.density_columns[11:]) / 16
    assert columns.max() <= 2 * fraction
    assert columns.min() == fraction
    assert not receipt.failures["over_budget"].any()


@pytest.mark.parametrize("skip", [2, 9])
@pytest.mark.slow
def test_no_block_starves(skip):
    schedule = Schedule(max_skip_rounds=skip, full_refresh_interval=None, schedule_wave_rounds=50)
    active = np.asarray(run(bem.BlockEM(0.1, schedule=schedule), 45).history.receipt.active)
    assert max(np.diff(np.flatnonzero(np.r_[turns, True])).max() for turns in active.T) == skip + 1


@pytest.mark.slow
def test_audits_and_refreshes_keep_their_intervals():
    solver = bem.BlockEM(
        1 / 8,
        schedule=Schedule(full_refresh_interval=10),
        safeguards=Safeguards(objective_audit_interval=4),
    )
    history = run(solver, 21).history
    assert np.flatnonzero(history.receipt.full_refresh).tolist() == [0, 10, 20]
    assert np.flatnonzero(history.objective_exact).tolist() == [0, 4, 8, 9, 10, 14, 18, 19, 20]
    assert 0 < history.receipt.work.normalizer_audit_max_abs_error.max() < 1e-3


@pytest.mark.slow
def test_rows_whose_likelihood_moves_far_are_redone_in_log_space():
    start, x = problem()
    means = np.array(start.components.mean)
    x[:30], means[0] = x[:30] - 9, means[0] - 6
    start = support.mixture(bem.Gaussian, means, 30.0)
    solver = bem.BlockEM(
        0.125,
        schedule=Schedule(full_refresh_interval=None),
        safeguards=Safeguards(objective_audit_interval=None),
    )
    history = run(solver, 60, start, x).history
    work = history.receipt.work
    assert np.any((work.logspace_rows > 0) & work.incremental_normalizer)
    models = itertools.islice(bem.iterates(start, x, solver), 1, 61)
    assert_close(
        history.objective, np.array([support.objective(model, x) for model in models]), 1e-5
    )


def test_light_components_lie_dormant_until_a_refresh():
    schedule = Schedule(weight_tol=0.06, full_refresh_interval=5, max_skip_rounds=0)
    start, x = problem()
    x[-200:] = x[2000:2200]
    receipt = run(bem.BlockEM(0.5, schedule=schedule), 11, start, x).history.receipt
    assert np.flatnonzero(receipt.active[:, -1]).tolist() == [0, 5, 10]
    assert np.all((receipt.n_dormant > 0) == ~receipt.full_refresh)


def test_tied_scores_run_every_block():
    receipt = run(bem.BlockEM(0.125, schedule=Schedule(tie_tol=10.0)), 4).history.receipt
    assert receipt.degenerate_round.tolist() == [False, True, True, True]
    assert receipt.active.all()


def test_a_partial_update_stops_short_of_zeroing_a_weight():
    start, x = problem()
    start = support.mixture(bem.Gaussian, np.r_[GRID[:-1], [[1e3, 1e3]]])
    mask = np.arange(16) >= 14
    updated = bem.m_step(start, bem.e_step(start, x)[0], x, mask=mask)
    np.testing.assert_allclose(updated.weights[-1], np.finfo(np.float32).eps ** 0.5 / 16, rtol=1e-3)
    assert_close(updated.components.mean[-1], start.components.mean[-1], 0)


@pytest.mark.slow
def test_vanished_components_freeze_only_on_request():
    start, x = problem()
    x[-370:] = x[2000:2370]
    options = {"schedule": Schedule(max_skip_rounds=0)}
    freeze = bem.Freeze(weight_tol=0.01, weight_delta_tol=1e-4, freeze_patience=3)
    receipt = run(bem.BlockEM(0.5, freeze=freeze, **options), 40, start, x).history.receipt
    assert receipt.n_frozen[-1] == 1
    assert not receipt.active[receipt.n_frozen > 0, -1].any()
    assert run(bem.BlockEM(0.5, **options), 40, start, x).history.receipt.active[:, -1].all()


def sabotaged(*cues, guards=None, max_rounds=100, **named_cues):
    start = Saboteur.start(GRID + 0.5, *cues, **named_cues)
    solver = bem.BlockEM(0.25, schedule=Schedule(lookahead=False), safeguards=guards)
    return start, failing_fit(start, problem()[1], solver, max_rounds=max_rounds)


@pytest.mark.parametrize(
    ("error", "verdict"), [(3.0, Verdict.OBJECTIVE_FELL), (-1.0, Verdict.CANDIDATE_NOT_FINITE)]
)
@pytest.mark.slow
def test_rejections_restore_everything_then_escape_then_stop(error, verdict):
    _, good = sabotaged(max_rounds=1)
    _, result = sabotaged(1, error)
    assert result.status == Status.REJECTION_LIVELOCK
    assert result.history.verdict.tolist() == [Verdict.Q_CERTIFIED] + [verdict] * 4
    assert result.history.receipt.escape_attempted.tolist() == [False] * 4 + [True]
    # A rejection zeroes the scores, so other blocks get the next turn.
    assert result.history.receipt.active[1:4].sum(axis=0).max() == 1
    np.testing.assert_array_equal(result.model.components.mean, good.model.components.mean)
    assert result.objective == good.objective


@pytest.mark.slow
def test_an_escape_can_succeed():
    # One block always errs and tops the scores. Only the gains of a full round outweigh its loss.
    start = Saboteur.start(GRID + 0.5, 1, error=np.where(np.arange(16) == 5, 0.2, 0))
    _, x = problem()
    x[5 * 375 : 6 * 375] += np.float32(2)
    x[:750] = support.clusters([[1, 0], [2.5, 2]], 750)[0]
    schedule = Schedule(lookahead=False)
    solver = bem.BlockEM(
        1 / 16, schedule=schedule, safeguards=Safeguards(escape_after_rejections=1)
    )
    history = bem.fit(start, x, solver, max_rounds=3, tol=None).history
    assert history.accepted.tolist() == [True, False, True]
    assert history.receipt.escape_attempted.tolist() == [False, False, True]
    assert history.receipt.n_active.tolist() == [16, 1, 16]


def test_without_a_certificate_the_exact_objective_decides():
    _, result = sabotaged(q_bias=-100.0, max_rounds=6)
    assert set(result.history.verdict.tolist()) == {Verdict.OBJECTIVE_HELD}
    assert result.history.objective_exact.all()


@pytest.mark.parametrize("interval", [3, None])
def test_a_false_certificate_fails_the_audit(interval):
    _, good = sabotaged(max_rounds=1)
    guards = Safeguards(objective_audit_interval=interval)
    # The lie begins with the second update, so the first round is the last to pass an audit.
    start = Saboteur.start(GRID + 0.5, 1, error=0.3, q_bias=1.0)
    result = failing_fit(start, problem()[1], bem.BlockEM(0.25, safeguards=guards), max_rounds=5)
    assert result.status == Status.AUDIT_FAILED
    assert result.rounds == (5 if interval is None else 4)
    np.testing.assert_array_equal(result.model.components.mean, good.model.components.mean)
    assert_close(result.objective, good.objective, 1e-6)


def test_stall_patience_delays_convergence():
    start, x = problem()
    rounds = [
        bem.fit(
            start, x, bem.BlockEM(safeguards=Safeguards(stall_patience=patience)), tol=1e-3
        ).rounds
        for patience in (1, 300)
    ]
    assert rounds[0] < 300 <= rounds[1]


@pytest.mark.slow
def test_budgets_can_be_vmapped():
    start, x = Saboteur.start(GRID + 0.5), problem()[1]
    budgets = np.float32([0.125, 0.5])
    results = jax.vmap(lambda b: bem.fit(start, x, bem.BlockEM(b), max_rounds=8, tol=None))(budgets)
    for lane, budget in enumerate(budgets):
        alone = run(bem.BlockEM(budget), 8, start, x)
        np.testing.assert_array_equal(
            results.history.receipt.active[lane], alone.history.receipt.active
        )
        assert_close(results.objective[lane], alone.objective, 1e-5)
