"""Block EM's controllers, cost models, narrow scores and timings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax.solvers.block.costs import structural_costs
from blockem_jax.solvers.block.policies import Context
from tests import support
from tests.support import assert_close
from tests.test_block_em import GRID


def problem(n_rows=6000, dtype=np.float32):
    x, _ = support.clusters(
        GRID * np.where(np.arange(16) < 2, 1, 1.5)[:, None], n_rows, dtype=dtype
    )
    return support.mixture(
        bem.DiagonalGaussian, GRID * np.where(np.arange(16) < 2, 1, 1.5)[:, None] + 0.4, dtype=dtype
    ), x


@pytest.mark.parametrize("controller", [bem.Bandit, bem.DesignModel])
def test_controllers_learn_which_budget_pays(controller):
    context = Context(*jnp.array([16, 1e-3, 5, 1.0]))

    def play(policy, _):
        arm = policy.choose(context)
        return policy.learn(context, arm, jnp.array([0.3, 1.2, 0.6])[arm]), arm

    _, arms = jax.lax.scan(play, controller(), length=100)
    assert np.mean(arms[50:] == 1) > 0.8


def test_the_design_model_learns_a_budget_for_each_context():
    def play(policy, spread):
        context = Context(jnp.float32(16), jnp.float32(1e-3), jnp.float32(5), spread)
        arm = policy.choose(context)
        rewards = jnp.where(spread > 1, jnp.array([2, 1.2, 0.6]), jnp.array([0.4, 0.7, 1]))
        return policy.learn(context, arm, rewards[arm]), arm

    _, arms = jax.lax.scan(play, bem.DesignModel(), jnp.tile(jnp.array([0.1, 3.0]), 150))
    assert arms[-4:].tolist() == [2, 0, 2, 0]


@pytest.mark.slow
def test_a_controlled_fit_converges_and_warm_starts_the_next():
    (start, x), controller = problem(), bem.DesignModel
    first = bem.fit(start, x, bem.BlockEM(policy=controller()))
    assert first.objective > bem.fit(start, x, bem.EM()).objective - 2e-5
    assert len(set(first.history.receipt.budget_fraction.tolist())) > 1
    resumed = bem.fit(start, x, bem.BlockEM(policy=first.details), max_rounds=1, tol=None)
    # The first round is a refresh, which the controller did not choose and cannot learn from.
    assert_close(resumed.details, first.details, 0)
    assert not np.array_equal(jax.tree.leaves(first.details)[2], jax.tree.leaves(controller())[2])


@pytest.mark.slow
def test_both_cost_models_charge_more_for_full_covariances():
    rng = np.random.default_rng(0)
    groups = [support.mixture(f, rng.normal(size=(2, 40))).components for f in support.FAMILIES[:2]]
    start, x = bem.Mixture(np.full(4, 0.25), tuple(groups)), rng.normal(size=(20_000, 40))
    rows = bem.prepare(start, x)
    assert structural_costs(start).tolist() == [860, 860, 80, 80]
    measured = bem.BlockEM(cost_model="measured")
    costs = measured.configure(start, rows)[0].measured
    assert costs[0] == costs[1] > costs[2] == costs[3] > 0
    with pytest.raises(TypeError, match="host loop"):
        jax.jit(lambda: bem.fit(start, rows, measured))()


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_narrow_scores_differ_slightly_and_the_result_stays_wide():
    start, x = problem(dtype=np.float64)
    solver = bem.BlockEM(compute_dtype=jnp.float32)
    narrow = bem.fit(start, x, solver, max_rounds=12, tol=None)
    assert 1e-12 < abs(narrow.history.objective[-1] - narrow.objective) < 1e-4
    assert_close(narrow.objective, support.objective(narrow.model, x), 1e-10)


@pytest.mark.slow
def test_timed_rounds_give_the_same_fit_and_account_for_their_time():
    start, x = problem()
    plain, timed = (
        bem.fit(start, x, bem.BlockEM(timed=on), max_rounds=5, tol=None) for on in (False, True)
    )
    assert plain.history.receipt.timing is None
    assert_close(timed.model, plain.model, 1e-3)
    *phases, total = jax.tree.leaves(timed.history.receipt.timing)
    assert total.shape == (5,)
    assert np.all(np.array(phases) > 0)
    assert np.all(sum(phases) <= total)
    with pytest.raises(TypeError, match="host loop"):
        jax.jit(lambda x: bem.fit(start, x, bem.BlockEM(timed=True)))(x)
