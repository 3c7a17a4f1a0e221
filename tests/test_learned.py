"""Components fitted by gradient."""

import jax
import numpy as np
import optax
import pytest
from scipy import special, stats
from scipy.optimize import minimize

import blockem_jax as bem
from tests.family_cases import Gumbel, gumbel_rows
from tests.support import assert_close

X = gumbel_rows()
ADAM = optax.adam(0.05)


def start(optimiser=None, steps=3):
    return bem.Mixture(
        [0.5, 0.5], bem.Learned([Gumbel(1.0, 0.5), Gumbel(4.0, 0.5)], optimiser, steps)
    )


@pytest.fixture(scope="module")
def maximum():
    def loss(p):
        densities = stats.gumbel_r(p[1:3], np.exp(p[3:])).pdf(X[:, None])
        return -np.mean(np.log(densities @ special.softmax([p[0], 0])))

    return minimize(loss, [0, 0, 6, 0, 0])


@pytest.mark.parametrize(
    ("solver", "optimiser"),
    [(None, None), (None, ADAM), (bem.BlockEM(0.5), None), (bem.WindowEM(3, 3), None)],
    ids=["L-BFGS", "Adam", "BlockEM", "WindowEM"],
)
@pytest.mark.slow
def test_a_module_with_a_log_prob_reaches_the_maximum(maximum, solver, optimiser):
    result = bem.fit(start(optimiser), X, solver)
    module = result.model.components.module
    assert result.status == bem.Status.CONVERGED
    np.testing.assert_allclose(result.objective, -maximum.fun, atol=3e-5)
    assert_close(np.r_[module.location, module.log_scale], maximum.x[1:], 0.02)


@pytest.mark.slow
def test_steps_that_do_not_climb_are_undone_with_their_optimiser_state():
    wild = start(optax.adam(1e4), steps=2)
    result = bem.fit(wild, X, bem.EM(), max_rounds=3, tol=None)
    assert result.history.accepted.all()
    assert result.objective > wild.log_prob(X).mean() + 0.1
    # Thousands of times too long, its steps were undone often, yet it counts only those kept.
    assert np.all(result.model.components.optimiser_state[0].count <= 6)

    downhill = start(optax.chain(ADAM, optax.scale(-1.0)))
    stuck = bem.m_step(downhill, bem.e_step(downhill, X)[0], X)
    assert_close(stuck.components, downhill.components, 0)


@pytest.mark.slow
def test_frozen_fields_and_vmap():
    model = start().freeze("log_scale")
    shifts = np.float32([0, 1])
    results = jax.vmap(lambda shift: bem.fit(model, X + shift, max_rounds=200))(shifts)
    module = results.model.components.module
    assert np.all(results.converged)
    assert np.all(module.log_scale == 0.5)
    assert_close(module.location[1], module.location[0] + 1, 0.02)


def test_modules_without_a_density_are_refused():
    with pytest.raises(TypeError, match="log_prob"):
        bem.Learned([np.ones(2)])
