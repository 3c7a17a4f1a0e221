"""Columns on a grid get a floor from its step, and other columns get none."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from tests.support import assert_close, clusters, mixture

RNG = np.random.default_rng(0)


def columns(n_rows):
    """Each with its true step."""
    normal = RNG.normal(size=n_rows)
    rare = np.zeros(n_rows)
    rare[[1, -2]] = 93 / 255, 254 / 255
    return [
        (normal, 0),
        (1e4 + normal, 0),
        (np.exp(3 * normal), 0),
        (np.round(3 + normal), 1),
        (np.round(50 + 20 * normal, 1), 0.1),
        (np.round(normal, 3), 0.001),
        (RNG.integers(256, size=n_rows) / 255 - 0.31, 1 / 255),
        (np.round(np.round(240 + 60 * normal) / 60, 7), 1 / 60),
        (np.where(normal > 0, 0.87, -0.87), 1.74),
        (np.r_[np.round(2 * normal[1:]), 1e9], 1),
        (np.r_[np.round(2 * normal[1:]), np.pi], 0),
        (np.where(normal > 1, np.nan, 5e-9 * np.round(3 * normal)), 5e-9),
        (rare, 1 / 255),
        (np.full(n_rows, 7.0), 0),
    ]


def steps(x, **options):
    model = bem.DiagonalGaussian(np.zeros((1, x.shape[1])), np.ones((1, x.shape[1])), missing=True)
    return bem.prepare(bem.Mixture([1.0], model), x, **options).survey[0].grid.step


@pytest.mark.quick
@pytest.mark.parametrize("n_rows", [60, 30_000])
def test_steps_are_found_in_any_units_and_never_made_up(n_rows):
    values, wanted = zip(*columns(n_rows), strict=True)
    found = np.asarray(steps(np.float32(values).T))
    # One stray value may leave a grid so fine that it holds nothing up.
    assert found[10] < 0.01
    np.testing.assert_allclose(np.delete(found, 10), np.delete(wanted, 10), rtol=1e-3)


def test_rows_of_no_weight_and_too_few_rows_show_nothing():
    x = np.r_[0.123, np.arange(20) % 4][:, None]
    assert steps(x, sample_weight=np.arange(21) > 0) == 1
    assert steps(x[1:3]) == 0


def heaped():
    """Half the rows are exactly 4, and the others spread over whole numbers far away."""
    return np.float32(np.r_[np.full(100, 4), np.round(RNG.normal(30, 3, 100))])[:, None]


WIDTHS = {
    bem.Gaussian: lambda family: family.covariance,
    bem.DiagonalGaussian: lambda family: family.variance,
    bem.SphericalGaussian: lambda family: family.variance,
    bem.StudentT: lambda family: family.scale,
    bem.Laplace: lambda family: family.scale / 3,
    bem.Gamma: lambda family: family.shape / family.rate**2,
}


@pytest.mark.parametrize("family", WIDTHS)
@pytest.mark.slow
def test_a_heap_is_as_wide_as_rounding(family):
    x = heaped()
    result = bem.fit(bem.init(family, x, 2, labels=np.arange(200) // 100), x)
    assert result.converged
    np.testing.assert_allclose(WIDTHS[family](result.model.components).ravel()[0], 1 / 12, 0.01)


@pytest.mark.slow
def test_waits_of_zero_and_exact_lines_have_floors_too():
    waits = heaped() - 4
    found = bem.fit(bem.Mixture([0.5, 0.5], bem.Exponential([[90.0], [0.1]])), waits)
    assert found.converged
    np.testing.assert_allclose(found.model.components.rate[0], 4, 1e-5)
    line = np.c_[np.arange(50), 3 * np.arange(50) + 1]
    found = bem.fit(bem.init(bem.LinearRegression, line, 1), line).model.components
    assert_close((found.coefficients, found.variance), (np.array([[3]]), np.array([9 / 12])), 1e-4)


@pytest.mark.slow
def test_the_floor_holds_under_jit_on_streams_and_online_and_can_be_overridden():
    x, start = RNG.permutation(heaped()), mixture(bem.DiagonalGaussian, [4.0, 30.0])
    stream, online = bem.Stream(lambda: iter(np.split(x, 4))), bem.OnlineEM(4)
    state = online.init(start, x[:50])
    for chunk in (*np.split(x, 4), np.tile(np.float32([[4], [30]]), (25, 1))):
        state = online.update(state, chunk)
    fits = (
        jax.jit(lambda x: bem.fit(start, x, bem.EM()))(x),
        bem.fit(start, stream, bem.EM()),
        state,
    )
    for found in fits:
        np.testing.assert_allclose(found.model.components.variance[0], 1 / 12, 1e-5)
    for options, wanted in (
        ({"min_variance": 0}, 0),
        ({"min_variance": 0.01}, 0.01),
        ({"ridge": 1e-3}, 1e-3),
    ):
        own = bem.Mixture([0.5, 0.5], bem.DiagonalGaussian([[4.0], [30.0]], [[1.0]] * 2, **options))
        found = bem.fit(own, x, bem.EM()).model.components.variance[0]
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-9)


@pytest.mark.slow
def test_only_a_component_on_a_single_cell_is_collapsed():
    spread = np.round(RNG.normal(0, 2, (300, 2)))
    spread[:100, 0], spread[100:200] = 20, -20
    start = mixture(bem.DiagonalGaussian, [[20, 0], [-20, -20], [0, 0]])
    result = bem.fit(start, spread, bem.EM())
    np.testing.assert_allclose(result.model.components.variance[:2, 0], 1 / 12, 1e-5)
    assert result.collapsed.tolist() == [False, True, False]


@pytest.mark.slow
def test_a_grid_beside_collinear_columns_still_converges():
    x, labels = clusters([[0.0, 0.0], [6.0, 2.0]], 400)
    x = np.c_[x, x.sum(axis=1), np.where(labels == 0, 1, RNG.integers(5, size=400))]
    result = bem.fit(bem.init(bem.Gaussian, x, 2, labels=labels), x)
    assert result.converged
    np.testing.assert_allclose(result.model.components.covariance[0, 3, 3], 1 / 12, 1e-2)


def test_narrow_clusters_far_apart_are_no_grid():
    """Bursts a day apart, which float32 would turn into three evenly spaced values."""
    x, _ = clusters(1.7e9 + 86_400 * 128 * np.arange(3), 300, sd=5, dtype=np.float64)
    assert steps(x) == 0
    assert steps(np.float32(x - 1.7e9)) == 0
    with jax.enable_x64(True):
        assert steps(x) == 0
