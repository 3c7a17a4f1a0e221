"""Gradients through a fit that rests on a floor, against finite differences."""

import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from tests.support import clusters
from tests.test_gradients import assert_matches_differences

# Two clusters that are thin along a slanted direction, and broad across it.
ROWS = clusters([[0, 0], [9, 1]], 200, dtype=np.float64)[0] @ np.array([[2.0, 1.0], [0.2, -0.3]])
LABELS = np.arange(200) // 100


def fitted(family, x, **options):
    start = bem.init(family, x, 2, labels=LABELS, **options)
    return bem.fit(start, x, bem.EM(), tol=1e-20)


def summary(model, points):
    return model.log_prob(points).sum()


@pytest.mark.parametrize(
    ("family", "least", "options"),
    [
        (bem.Gaussian, 1.0, {}),
        (bem.Gaussian, 9.0, {}),
        (bem.Gaussian, 1.0, {"tied": True}),
        (bem.DiagonalGaussian, 2.0, {}),
        (bem.SphericalGaussian, 9.0, {}),
        (bem.StudentT, 1.0, {}),
    ],
    ids=["one direction", "both", "tied", "diagonal", "spherical", "StudentT"],
)
@pytest.mark.slow
def test_min_variance(x64, family, least, options):
    def score(inputs):
        result = fitted(family, inputs["x"], min_variance=inputs["least"], **options)
        return summary(result.model, ROWS[::40] + 0.5)

    assert np.all(fitted(family, ROWS, min_variance=least, **options).collapsed)
    assert_matches_differences(score, {"x": ROWS, "least": np.float64(least)})


@pytest.mark.slow
def test_a_column_that_is_the_sum_of_the_others(x64):
    def with_sum(x):
        return jnp.c_[x, x.sum(axis=1)]

    def score(inputs):
        covariance = fitted(bem.Gaussian, with_sum(inputs["x"])).model.components.covariance
        return jnp.sum(covariance**2)

    assert_matches_differences(score, {"x": ROWS})


@pytest.mark.slow
def test_a_component_on_copies_of_one_row(x64):
    def score(inputs):
        x = jnp.r_[inputs["x"], jnp.tile(inputs["point"], (100, 1))]
        return fitted(bem.DiagonalGaussian, x).objective

    assert_matches_differences(score, {"x": ROWS[:100], "point": np.array([30.0, -7.0])})
