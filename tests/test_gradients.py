"""Gradients through a fit, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import blockem_jax as bem
from tests.family_cases import Gumbel, gumbel_rows
from tests.support import KEY, TRIANGLE, clusters, overlapping, slow


def assert_matches_differences(function, inputs, tolerance=1e-4, step=1e-4, reference=None):
    function = jax.jit(function)
    gradients, function = jax.grad(function)(inputs), reference or function
    for name, value in inputs.items():
        direction = np.random.default_rng(0).normal(size=np.shape(value))
        up, down = (function(inputs | {name: value + h * direction}) for h in (step, -step))
        slope = np.sum(np.asarray(gradients[name]) * direction)
        assert slope != 0
        np.testing.assert_allclose(slope, (up - down) / (2 * step), rtol=tolerance, err_msg=name)


@pytest.mark.slow
def test_data_weights_priors_and_frozen_values(x64):
    x, _ = clusters(TRIANGLE, 300, dtype=np.float64)

    def summary(inputs):
        prior = bem.NormalInverseWishart(inputs["centre"], inputs["strength"], 3.0, 1.0)
        parts = bem.Gaussian(inputs["means"], np.tile(np.eye(2), (3, 1, 1)), prior=prior)
        start = bem.Mixture(np.ones(3) / 3, parts, prior=bem.Dirichlet(inputs["concentration"]))
        start = start.freeze("mean", components=[0])
        result = bem.fit(start, inputs["x"], bem.EM(), sample_weight=inputs["weights"], tol=1e-20)
        return result.model.log_prob(TRIANGLE + 0.5).sum() + result.objective

    inputs = {"x": x, "weights": np.ones(300), "means": TRIANGLE, "centre": np.ones(2)}
    assert_matches_differences(summary, inputs | {"strength": 0.5, "concentration": 3.0})


@pytest.mark.slow
def test_through_init_restarts_and_a_product_in_unlike_units(x64):
    x, labels = clusters([0, 3], 300, dtype=np.float64)
    counts = np.random.default_rng(0).poisson(2 + 2 * labels)

    def summary(inputs):
        families = {
            "x": bem.DiagonalGaussian,
            "counts": bem.Poisson.using(prior=bem.GammaPrior(inputs["shape"], 1.0)),
        }
        data = {"x": 1e6 * inputs["x"], "counts": counts}
        result = bem.fit_restarts(
            families, data, 2, n_restarts=2, key=KEY, solver=bem.EM(), tol=1e-20
        )
        parts = result.model.components
        return jnp.sum(parts["x"].variance / 1e12 + parts["counts"].rate ** 2)

    assert_matches_differences(summary, {"x": x, "shape": 2.0})


@pytest.mark.slow
def test_through_gradient_m_steps(x64):
    start = bem.Mixture([0.5, 0.5], bem.Learned([Gumbel(1.0, 0.5), Gumbel(4.0, 0.5)]))

    def scales(inputs):
        return bem.fit(start, inputs["x"], tol=1e-14).model.components.module.log_scale.sum()

    assert_matches_differences(scales, {"x": np.float64(gumbel_rows(300))}, 2e-3, 3e-3)


@pytest.mark.slow
def test_float32_under_vmap_and_nan_away_from_a_fixed_point():
    start, x = overlapping(bem.DiagonalGaussian, 600)

    def first_mean(shift, tol):
        return bem.fit(start, x + shift, bem.EM(), tol=tol).model.components.mean[0, 0]

    slopes = jax.jit(jax.vmap(jax.grad(first_mean), (None, 0)))(0.0, np.float32([1e-6, 0.1]))
    np.testing.assert_allclose(slopes[0], 1, atol=5e-3)
    assert np.isnan(slopes[1])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rounds():
    start, x = overlapping(bem.DiagonalGaussian, 600)

    def kept(max_rounds):
        def loss(x):
            return bem.fit(start, x, bem.EM(), max_rounds=max_rounds).model.weights[0]

        residuals = jax.eval_shape(lambda x: jax.vjp(loss, x)[1], x)
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert 0 < kept(30) == kept(10_000)


@pytest.mark.parametrize("tol", [None, slow(1e-9)])
def test_a_few_rounds_have_their_own_derivative(x64, tol):
    x = np.random.default_rng(0).normal([0, 1.5], size=(100, 2)).reshape(-1, 1)

    def by_hand(inputs):
        weights, mean, variance = np.full(2, 0.5), inputs["means"].T, np.ones(2)
        for _ in range(3):
            shares = weights * stats.norm.pdf(inputs["x"], mean, np.sqrt(variance))
            shares /= shares.sum(axis=1, keepdims=True)
            weights, mean = shares.mean(0), (shares * inputs["x"]).sum(0) / shares.sum(0)
            variance = (shares * (inputs["x"] - mean) ** 2).sum(0) / shares.sum(0)
        return weights[0] + variance[1]

    def loss(inputs):
        start = bem.Mixture([0.5, 0.5], bem.DiagonalGaussian(inputs["means"], np.ones((2, 1))))
        model = bem.fit(start, inputs["x"], bem.EM(), max_rounds=3, tol=tol).model
        return model.weights[0] + model.components.variance[1, 0]

    inputs = {"x": x, "means": np.array([[-1.0], [0.5]])}
    assert_matches_differences(loss, inputs, 1e-6, reference=by_hand)


def test_a_few_rounds_of_another_solver_are_refused_a_derivative():
    start, x = overlapping(bem.DiagonalGaussian, 60)
    with pytest.raises(TypeError, match=r"5 rounds.*solver=EM\(\)"):
        jax.eval_shape(jax.grad(lambda x: bem.fit(start, x, max_rounds=5).objective), x)


def test_a_median_has_no_gradient():
    start = bem.Mixture([1.0], bem.Laplace([[0.0]], [[1.0]]))
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda x: bem.fit(start, x).objective), np.ones(9, np.float32))


def test_zero_mass_contributes_zero_to_gradients():
    x = np.float32([[0, 1], [0, 0], [0, 1]])
    model = bem.Mixture([0.5, 0.5, 0], bem.Bernoulli([[0, 0.3], [0, 0.9], [0.5, 0.5]]))
    gradient = jax.grad(lambda model: model.log_prob(x).sum())(model)
    np.testing.assert_allclose(
        gradient.components.probability[:, 1], [5 / 12, 5 / 12, 0], atol=1e-5
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
