"""Scoring and sampling, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import blockem_jax as bem
from tests import support
from tests.support import KEY, assert_close, every_family


def random_model(family, dim, spread=2.0, seed=0):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(3, dim, dim)) / dim**0.5 / 2 + np.eye(dim)
    second = {
        bem.Gaussian: root @ root.transpose(0, 2, 1) + 0.1 * np.eye(dim),
        bem.DiagonalGaussian: rng.uniform(0.5, 2, (3, dim)),
        bem.SphericalGaussian: rng.uniform(0.5, 2, 3),
    }[family]
    return bem.Mixture([0.2, 0.3, 0.5], family(spread * rng.normal(size=(3, dim)), second))


@pytest.mark.parametrize(
    ("family", "dim"),
    [
        pytest.param(bem.Gaussian, 3, marks=pytest.mark.quick),
        (bem.Gaussian, 12),
        (bem.DiagonalGaussian, 12),
        (bem.SphericalGaussian, 3),
    ],
)
@pytest.mark.slow
def test_scores_and_one_update_match_scipy_on_both_kernels(family, dim):
    for spread in (2.0, 3000.0):  # far-apart clusters take the centred kernel
        model = random_model(family, dim, spread)
        x = np.asarray(model.sample(KEY, 5003))
        scores, shares = support.joint(model, x), support.posterior(model, x)
        assert_close(model.log_prob(x), logsumexp(scores, axis=1), 5e-5)
        assert_close(model.posterior(x), shares, 1e-4)
        np.testing.assert_array_equal(model.predict(x), scores.argmax(axis=1))
        statistics, objective = bem.e_step(model, x)
        assert_close(objective, support.objective(model, x), 1e-5)
        updated = bem.m_step(model, statistics, x)
        assert_close(support.parameters(updated), support.maximiser(shares, x, family), 2e-4)


@every_family
def test_one_component_scores_one_row(family):
    model = random_model(family, 3)
    row = np.float32([0.5, -1, 2])
    scores = jax.vmap(lambda component: component.log_prob(row))(model.components)
    assert_close(scores + jnp.log(model.weights), support.joint(model, row[None])[0], 1e-5)


@every_family
def test_samples_have_the_models_moments(family):
    model = random_model(family, 3, spread=100.0)
    x = model.sample(KEY, 60_000)
    moments = support.maximiser(support.posterior(model, x), x, family)
    assert_close(moments, support.parameters(model), 0.05)


@pytest.mark.slow
def test_a_tuple_of_families_scores_samples_and_fits():
    full, diagonal = (
        random_model(bem.Gaussian, 2, 20, 1),
        random_model(bem.DiagonalGaussian, 2, 20, 2),
    )
    model = bem.Mixture(np.arange(1, 7) / 21, (full.components, diagonal.components))
    x = np.asarray(model.sample(KEY, 8000))
    assert_close(model.posterior(x), support.posterior(model, x), 1e-3)
    result = bem.fit(model, x, bem.BlockEM(0.4))
    assert_close(result.model.weights, model.weights, 0.02)
    assert_close(result.objective, support.objective(result.model, x), 1e-5)
    assert result.objective > support.objective(model, x)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("spread", [2.0, 1e5])
def test_gradients_match_finite_differences(spread):
    model = random_model(bem.Gaussian, 2, spread)
    x = np.asarray(model.sample(KEY, 9000))
    slope = jax.jit(jax.grad(lambda model: model.log_prob(x).mean()))(model)
    step = 1e-4 * np.random.default_rng(0).normal(size=(3, 2))
    bend = 1e-4 * np.array([[1.0, 0.5], [0.5, -1.0]])

    def moved(sign):
        parts = bem.Gaussian(
            model.components.mean + sign * step,
            np.asarray(model.components.covariance) + sign * bend,
        )
        return support.objective(bem.Mixture(model.weights, parts), x)

    predicted = np.sum(slope.components.mean * step) + np.sum(
        np.asarray(slope.components.covariance) * bend
    )
    np.testing.assert_allclose(predicted, (moved(1) - moved(-1)) / 2, rtol=1e-4)


def test_models_pass_through_jit_and_vmap():
    models = [random_model(bem.Gaussian, 2, spread) for spread in (2.0, 5000.0)]
    x = np.asarray(models[0].sample(KEY, 2000))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    scores = jax.jit(jax.vmap(lambda model: model.log_prob(x)))(stacked)
    for model, row in zip(models, scores, strict=True):
        assert_close(row, logsumexp(support.joint(model, x), axis=1), 1e-4)
    with pytest.raises(ValueError, match="vmap"):
        stacked.log_prob(x)


def test_models_are_immutable():
    with pytest.raises(AttributeError):
        random_model(bem.Gaussian, 2).weights = jnp.ones(3)


@every_family
@pytest.mark.slow
def test_min_variance_holds_in_every_direction(family):
    x, _ = support.clusters([[0, 0], [9, 9]], 400, sd=0.01)
    x += np.random.default_rng(1).normal(size=(400, 1)).astype(np.float32) * 0.3
    parts = jax.tree.leaves(support.mixture(family, [[1, 0], [8, 9]]).components)
    result = bem.fit(bem.Mixture([0.5, 0.5], family(*parts, min_variance=0.125)), x)
    least = np.linalg.eigvalsh(support.covariances(result.model.components))[:, 0]
    np.testing.assert_allclose(least, 0.125, rtol=1e-4)
    assert result.collapsed.all()
    assert not result.spiked


@pytest.mark.parametrize("size", [3, 12])
def test_many_draws_are_distinct_and_have_each_components_covariance(size):
    matrices = np.arange(1, size + 1)[:, None, None] * np.array([[1, 0.6], [0.6, 2]])
    means = 100.0 * np.arange(size)[:, None] * np.ones(2)
    x = np.asarray(
        bem.Mixture(np.ones(size) / size, bem.Gaussian(means, matrices)).sample(KEY, 70_001)
    )
    assert x.shape == (70_001, 2)
    assert len(np.unique(x, axis=0)) > 69_900
    labels = np.round(x[:, 0] / 100)
    found = [np.cov(x[labels == label].T) for label in range(size)]
    np.testing.assert_allclose(found, matrices, rtol=0.12)
