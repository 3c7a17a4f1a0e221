"""Models and families from outside the package, through the same interface."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import cauchy

import blockem_jax as bem
from tests.support import assert_close, failing_fit
from tests.toys import Cauchy, CensoredExponential, Coin, censored_lifetimes


@pytest.mark.parametrize("solver", [None, bem.WindowEM(8, 8)], ids=["default", "WindowEM"])
def test_a_model_that_is_no_mixture(solver):
    data, rate = censored_lifetimes()
    result = bem.fit(CensoredExponential(3.0), data, solver, tol=1e-8)
    assert result.status == bem.Status.CONVERGED
    np.testing.assert_allclose(result.model.rate, rate, rtol=1e-3)
    assert_close(
        result.model.log_prob(data), data["died"] * np.log(rate) - rate * data["time"], 1e-3
    )


def test_block_em_refuses_a_model_without_blocks():
    assert not bem.BlockEM.supports(CensoredExponential(1.0))
    with pytest.raises(TypeError, match="no such blocks"):
        bem.fit(CensoredExponential(1.0), censored_lifetimes()[0], bem.BlockEM())


@pytest.mark.parametrize(
    "solver", [bem.EM(), bem.BlockEM(0.5), bem.WindowEM(4, 4)], ids=lambda s: type(s).__name__
)
@pytest.mark.slow
def test_a_family_with_no_finite_statistics(solver):
    rng = np.random.default_rng(0)
    x = rng.standard_cauchy(6000) + np.where(rng.random(6000) < 0.3, -3.0, 2.0)

    def loss(p):
        return -np.mean(np.log(p[0] * cauchy.pdf(x, p[1]) + (1 - p[0]) * cauchy.pdf(x, p[2])))

    best = minimize(
        loss, [0.3, -3, 2], method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-10}
    )
    result = bem.fit(bem.Mixture([0.5, 0.5], Cauchy(jnp.array([[-1.0], [0.5]]))), x, solver)
    assert result.status == bem.Status.CONVERGED
    assert_close(
        [result.model.weights[0], *result.model.components.location[:, 0]], list(best.x), 0.01
    )
    np.testing.assert_allclose(result.objective, -best.fun, atol=3e-5)


def test_statistics_cannot_be_averaged_where_there_are_none():
    start = bem.Mixture([1.0], Cauchy(jnp.zeros((1, 1))))
    with pytest.raises(ValueError, match="average='parameters'"):
        bem.fit(start, np.arange(10.0), bem.WindowEM(average="statistics"))


@pytest.mark.parametrize(
    "solver", [bem.EM(), bem.BlockEM(0.5), bem.WindowEM(2, 2)], ids=lambda s: type(s).__name__
)
@pytest.mark.slow
def test_an_impossible_row_is_named_and_has_no_effect_at_weight_zero(solver):
    x = (np.random.default_rng(0).random((200, 4)) < np.repeat([0.2, 0.8], 100)[:, None]) * [
        1,
        1,
        1,
        0,
    ]
    x[17, 3] = 1
    start = bem.Mixture([0.5, 0.5], Coin(jnp.array([[0.3, 0.3, 0.3, 0], [0.6, 0.6, 0.6, 0]])))
    assert start.log_prob(x)[17] == -np.inf
    result = failing_fit(start, x, solver, sample_weight=np.ones(200), match="row 17")
    assert result.status == bem.Status.INVALID_MARGINAL
    assert_close(result.model, start, 0)

    weights = np.arange(200) != 17
    ignored = bem.fit(start, x, solver, sample_weight=weights)
    x[17] = 0
    assert ignored.status == bem.Status.CONVERGED
    assert_close(ignored.model, bem.fit(start, x, solver, sample_weight=weights).model, 0)


def test_a_family_with_its_own_constructor_can_be_started_and_frozen():
    class Own(Coin):
        def __init__(self, p):
            self.p = jnp.asarray(p)

        def m_step(self, evidence):
            return Own(super().m_step(evidence).p)

    x = np.arange(40) % 4 == 0
    assert_close(bem.init(Own([[0.5]]), x, 1).components.p[0, 0], 0.25, 1e-6)
    frozen = bem.Mixture([1.0], Own([[0.5]])).freeze("p")
    assert bem.fit(frozen, x, bem.EM()).model.components.p == 0.5
