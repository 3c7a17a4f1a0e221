"""Data that strains float32, under default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import Status
from tests import support
from tests.support import (
    KEY,
    assert_close,
    assert_finite,
    clusters,
    every_family,
    fit_from_scratch,
    mixture,
    same_partition,
    scale_free_families,
)

# Most tests share this shape, so that they share compiled programs. It is past the size at which
# the fast kernels come into play.
ROWS = 2000
BLOBS, LABELS = clusters([[0, 0], [9, 5]], ROWS)
SOLVERS = (None, bem.BlockEM(0.5), bem.WindowEM())
CASES = [(family, None) for family in support.FAMILIES] + [(bem.Gaussian, s) for s in SOLVERS[1:]]
every_case = pytest.mark.parametrize(
    ("family", "solver"),
    [CASES[0], *(support.slow(*case) for case in CASES[1:])],
    ids=[f"{f.__name__}-{type(s).__name__}" for f, s in CASES],
)


@every_case
@pytest.mark.parametrize(("centres", "sd"), [([0, 1e4], 0.1), support.slow([1e5, 1e5 + 20], 1.0)])
def test_narrow_clusters_far_from_the_origin(family, solver, centres, sd):
    x, labels = clusters(np.c_[centres, centres], ROWS, sd)
    result = fit_from_scratch(family, x, 2, solver)
    assert result.status == Status.CONVERGED
    assert not result.collapsed.any()
    order = np.argsort(result.model.components.mean[:, 0])
    wanted = support.maximiser(np.eye(2)[labels], x, family)[2]
    assert_close(support.covariances(result.model.components)[order] / sd**2, wanted / sd**2, 1e-3)


@every_case
def test_a_start_far_from_the_data(family, solver):
    x = BLOBS + np.float32(1e5)
    result = bem.fit(mixture(family, [[0, 0], [0, 0]], weights=[1, 0]), x, solver)
    assert result.status == Status.CONVERGED
    assert_close(
        support.covariances(result.model.components)[:1],
        support.maximiser(np.ones((ROWS, 1)), x, family)[2],
        2e-3,
    )


@scale_free_families
@pytest.mark.parametrize("units", [1e-6, 1e6, [1e-6, 1e6]])
def test_units_do_not_matter(family, units):
    units = np.broadcast_to(np.float32(units), 2)
    plain, scaled = (fit_from_scratch(family, x, 2).model for x in (BLOBS, BLOBS * units))
    np.testing.assert_array_equal(scaled.predict(BLOBS * units), plain.predict(BLOBS))
    weights, means, covariances = support.parameters(scaled)
    assert_close(
        (weights, means / units, covariances / np.outer(units, units)),
        support.parameters(plain),
        1e-4,
    )


@pytest.mark.slow
def test_more_columns_than_a_component_has_rows():
    x = np.random.default_rng(0).normal(size=(200, 80))
    result = fit_from_scratch(bem.Gaussian, x, 5)
    assert result.status == Status.CONVERGED
    assert_finite(
        (result.model, result.objective, np.linalg.cholesky(result.model.components.covariance))
    )
    np.testing.assert_array_equal(result.collapsed, result.model.weights * 200 < 80.5)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: type(s).__name__)
@pytest.mark.slow
def test_a_column_that_is_the_sum_of_two_others_changes_nothing(solver):
    x, _ = clusters([[0, 0], [3, 1]], ROWS)
    x[: ROWS // 2] *= np.float32(0.4)
    x = 100 * x
    start = bem.init(bem.Gaussian, np.c_[x, x.sum(axis=1)], 2, key=KEY)
    result = bem.fit(start, np.c_[x, x.sum(axis=1)], solver)
    assert result.status == Status.CONVERGED
    assert result.collapsed.all()
    assert not result.spiked
    weights, means, covariances = support.parameters(result.model)
    assert_finite(np.linalg.cholesky(np.float32(covariances)))
    marginal = bem.Mixture(weights, bem.Gaussian(means[:, :2], covariances[:, :2, :2]))
    assert support.objective(marginal, x) > fit_from_scratch(bem.Gaussian, x, 2).objective - 2e-4


@every_case
@pytest.mark.parametrize("value", [10, 0])
def test_exact_copies_take_a_flagged_component(family, solver, value):
    x = np.random.default_rng(0).normal(value - 10, size=(ROWS, 2)).astype(np.float32)
    x[:200] = value
    result = fit_from_scratch(family, x, 2, solver)
    assert result.status == Status.CONVERGED
    spike = np.argmin(result.model.weights)
    assert_close(
        (result.model.weights[spike], result.model.components.mean[spike]),
        (0.1, np.full(2, value)),
        1e-6,
    )
    assert np.flatnonzero(result.collapsed).tolist() == [spike]
    assert result.spiked


@scale_free_families
@pytest.mark.parametrize("constant", [0, 0.1, 1e6])
@pytest.mark.slow
def test_a_constant_column_changes_no_label(family, constant):
    x, _ = clusters([[0, 0], [3, 1]], ROWS)
    wanted = fit_from_scratch(family, x, 2).model.predict(x)
    result = fit_from_scratch(family, np.c_[x, np.full(ROWS, constant)], 2)
    assert result.status == Status.CONVERGED
    for later in (constant, constant + 5):
        labels = result.model.predict(np.c_[x, np.full(ROWS, later)])
        assert max(np.mean(labels == wanted), np.mean(labels != wanted)) > 0.998


@every_case
def test_identical_rows(family, solver):
    result = fit_from_scratch(family, np.full((ROWS, 2), [3.5, 0]), 2, solver)
    assert result.status == Status.CONVERGED
    assert_finite((result.model, result.objective))
    assert_close(result.model.components.mean, np.full((2, 2), [3.5, 0]), 0)


@pytest.mark.slow
@every_family
def test_fewer_distinct_rows_than_components(family):
    x = np.tile([[0, 0], [1, 5], [7, 2]], (50, 1))
    result = fit_from_scratch(family, x, 5)
    assert result.status == Status.CONVERGED
    assert_finite((result.model, result.objective))
    assert same_partition(result.model.predict(x), np.tile([0, 1, 2], 50))


@every_case
def test_a_warm_start_keeps_a_component_whose_cluster_is_missing(family, solver):
    start = mixture(family, [[0, 0], [9, 5]])
    result = bem.fit(start, clusters([[0, 0]], ROWS, sd=0.9)[0], solver)
    assert result.status == Status.CONVERGED
    assert result.model.weights[1] < 1e-3
    assert_close(
        [a[1] for a in support.parameters(result.model)[1:]],
        [a[1] for a in support.parameters(start)[1:]],
        0,
    )


@every_case
def test_zero_weight_stays_zero(family, solver):
    result = bem.fit(mixture(family, [[4, 2], [9, 5]], weights=[1, 0]), BLOBS, solver)
    assert result.status == Status.CONVERGED
    assert result.model.weights.tolist() == [1, 0]
    assert not result.collapsed.any()


@pytest.mark.slow
def test_zero_weight_contributes_nothing_to_gradients():
    with_empty = mixture(bem.Gaussian, [[0, 0], [9, 5], [4, 4]], weights=[0.5, 0.5, 0])
    slope = jax.grad(lambda model: model.log_prob(BLOBS).mean())
    got, wanted = slope(with_empty), slope(mixture(bem.Gaussian, [[0, 0], [9, 5]]))
    assert_close(jax.tree.map(lambda leaf: leaf[:2], got), wanted, 1e-5)
    assert all(not leaf[2].any() for leaf in jax.tree.leaves(got))


@every_case
@pytest.mark.parametrize("distance", [1e3, 1e8])
def test_one_wild_point(family, solver, distance):
    x = BLOBS.copy()
    x[7] = distance
    result = fit_from_scratch(family, x, 2, solver)
    assert result.status == Status.CONVERGED
    assert_finite((result.model, result.objective))
    assert_close(result.model.posterior(x).sum(axis=1), np.ones(ROWS), 1e-5)


@pytest.mark.slow
@scale_free_families
def test_five_hundred_columns(family):
    x, labels = clusters([np.zeros(500), np.ones(500)], 1200)
    result = bem.fit(mixture(family, [np.full(500, 0.2), np.full(500, 0.7)]), x, bem.EM())
    assert result.status == Status.CONVERGED
    assert_close(result.objective, support.objective(result.model, x), 1e-4)
    assert_close(result.model.posterior(x).sum(axis=1), np.ones(1200), 1e-5)
    assert same_partition(result.model.predict(x), labels)


def test_a_row_too_far_out_to_score_is_impossible():
    model = mixture(bem.Gaussian, [[0, 0], [1e-9, 0]], 1e-18)
    x = BLOBS * np.float32(1e-9)
    x[3] = [1e14, -1e14]
    assert model.log_prob(x)[3] == -jnp.inf
