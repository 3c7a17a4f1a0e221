"""`init`, and choosing among restarts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import blockem_jax as bem
from blockem_jax import Status
from tests import support
from tests.support import KEY, assert_close, clusters, overlapping, same_partition

KEYS = jax.random.split(KEY, 16)


def test_labels_and_responsibilities_give_their_m_step():
    x, labels = clusters([[0, 0], [1e4, 1], [1e4, 2]], 3000, sd=0.1)
    weights = np.random.default_rng(0).uniform(0.5, 2, 3000)
    start = bem.init(bem.Gaussian, x, 3, labels=labels, sample_weight=weights)
    wanted = support.maximiser(np.eye(3)[labels] * weights[:, None], x)
    assert_close(support.parameters(start), wanted, 1e-5)
    shares = np.random.default_rng(1).dirichlet(np.ones(3), 3000)
    start = bem.init(bem.DiagonalGaussian, x, 3, responsibilities=shares)
    assert_close(
        support.parameters(start), support.maximiser(shares, x, bem.DiagonalGaussian), 1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1, 2, 3]}, "labels has 3 at row 3"),
        ({"labels": [0, 1]}, r"need \(4,\)"),
        ({"responsibilities": np.ones((4, 3))}, "add up to 1"),
        ({"method": "best"}, "'kmeans' or 'random'"),
    ],
)
def test_bad_assignments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bem.init(bem.Gaussian, np.arange(4.0), 3, **options)


def test_random_starts_sit_on_distinct_rows_of_positive_weight():
    _, x = overlapping(n_rows=400)
    weights = np.arange(400) % 100 == 0
    start = bem.init(bem.Gaussian, x, 4, key=KEY, method="random", sample_weight=weights)
    assert sorted(start.components.mean.tolist()) == sorted(x[weights].tolist())


@pytest.mark.slow
def test_large_sorted_weighted_data_is_sampled_evenly():
    x, labels = clusters(np.arange(6) * 12, 60_000)
    start = bem.init(bem.DiagonalGaussian, x, 5, key=KEY, sample_weight=labels)
    order = np.argsort(start.components.mean[:, 0])
    assert_close(start.components.mean[order, 0], np.arange(1, 6) * 12, 0.05)
    assert_close(start.weights[order], np.arange(1, 6) / 15, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "centres", "sd"),
    [
        (bem.Gaussian, [[-3, 0], [3, 0]], np.array([1, 1000])),
        (bem.DiagonalGaussian, [[0, 0], [8, 0], [16, 0], [24, 0]], 1.0),
    ],
    ids=["a loud noise column", "clusters along one column"],
)
def test_starts_find_groups_whatever_the_other_columns(family, centres, sd):
    x, labels = clusters(centres, 400, sd)
    found = jax.vmap(
        lambda key: bem.fit(bem.init(family, x, len(centres), key=key), x, bem.EM()).model.predict(
            x
        )
    )(KEYS)
    for guess in np.asarray(found):
        assert sum(np.bincount(guess[labels == k]).max() for k in range(len(centres))) >= 396
        assert len(set(guess)) == len(centres)


@pytest.mark.slow
def test_restarts_differ_from_each_other_and_repeat_exactly():
    x = np.random.default_rng(0).uniform(size=(400, 2))
    options = {"solver": bem.EM(), "max_rounds": 30, "tol": None}
    results = jax.vmap(
        lambda key: bem.fit(bem.init(bem.DiagonalGaussian, x, 5, key=key), x, **options)
    )(KEYS)
    assert len(set(results.objective.tolist())) == 16
    first, second = (
        bem.fit_restarts(
            bem.DiagonalGaussian, x, 5, n_restarts=16, key=KEY, method="kmeans", **options
        )
        for _ in range(2)
    )
    assert_close(first.model, second.model, 0)
    assert_close(first.model, bem.best(results).model, 1e-3)
    assert_close(first.objective, results.objective.max(), 1e-5)


@pytest.mark.slow
def test_the_best_healthy_restart_wins():
    x, _ = clusters([0, 5], 400)
    x[:4] = 12
    means = np.float32([[0, 5], [2, 12], [1, 4], [2.4, 2.4], [0, 5], [2.5, 2.5], [9, 9], [3, 3]])
    variances = np.ones((8, 2), np.float32)
    variances[1], variances[4] = [9, 1e-3], [-1, 1]
    x[4:40] = 12  # enough copies that the spike has the highest objective

    def run(mean, variance):
        start = bem.Mixture([0.5, 0.5], bem.DiagonalGaussian(mean[:, None], variance[:, None]))
        return bem.fit(start, x, bem.EM())

    results = jax.vmap(run)(means, variances)
    assert results.status[4] == Status.INVALID_INPUT
    assert np.nanargmax(results.objective) == 1
    assert results.spiked[1]
    healthy = np.flatnonzero(~np.asarray(results.spiked) & (np.arange(8) != 4))
    winner = healthy[np.argmax(results.objective[healthy])]
    for best in (bem.best(results), jax.jit(bem.best)(results)):
        assert best.status == Status.CONVERGED
        assert (best.objective, best.rounds) == (results.objective[winner], results.rounds[winner])
        assert_close(best.model.components.mean, results.model.components.mean[winner], 0)
        assert_close(
            best.history.objective[: best.rounds],
            results.history.objective[winner, : best.rounds],
            0,
        )
    only = [jax.tree.map(lambda leaf, lane=lane: leaf[lane], results) for lane in (4, 1)]
    assert bem.best(only) is only[1]
    assert bem.best(jax.vmap(run)(means, -variances * variances)).status == Status.INVALID_INPUT


@pytest.mark.slow
def test_a_column_that_is_constant_in_the_data_makes_no_spike():
    x, labels = clusters([[0, 0], [20, 0]], 400)
    x[:, 1], labels[:396] = 7, 0
    x[200:396, 0] -= 20  # leaves the second cluster four rows
    result = bem.fit(support.mixture(bem.Gaussian, [[0, 7], [20, 7]]), x, bem.EM())
    assert same_partition(result.model.predict(x), labels)
    assert result.collapsed.all()
    assert not result.spiked


@pytest.mark.slow
def test_restarts_from_a_users_function_in_batches_singly_and_under_jit():
    x, _ = clusters([0, 6, 12, 18], 40_000)

    def make_start(key):
        means = jax.random.uniform(key, (4, 1), minval=-10, maxval=30)
        return bem.Mixture(jnp.full(4, 0.25), bem.DiagonalGaussian(means, jnp.ones((4, 1))))

    def run(x, **options):
        return bem.fit_restarts(
            make_start,
            x,
            n_restarts=15,
            key=KEY,
            solver=bem.EM(),
            max_rounds=15,
            tol=None,
            **options,
        )

    wanted = max(
        bem.fit(make_start(key), x, bem.EM(), max_rounds=15, tol=None).objective
        for key in jax.random.split(KEY, 15)
    )
    rounds = []
    for result in (run(x), run(x, callback=rounds.append), jax.jit(run)(x)):
        assert_close(result.objective, wanted, 1e-5)
    assert sum(r.number == 1 for r in rounds) == 15


@pytest.mark.slow
def test_ratings_give_a_healthy_result_for_every_k():
    x = np.random.default_rng(0).integers(1, 6, (60, 3))
    results = [
        bem.fit_restarts(bem.DiagonalGaussian, x, k, n_restarts=8, key=KEY, solver=bem.EM())
        for k in (1, 10)
    ]
    for result in results:
        assert result.status == Status.CONVERGED
        support.assert_finite((result.model, result.objective))
    assert not results[0].spiked
    assert results[-1].spiked


@pytest.mark.slow
@pytest.mark.parametrize(("units", "flat_columns"), [([1e4, 1], 0), ([1, 1], 3)])
def test_thousands_of_clusters_are_found_whatever_the_units(units, flat_columns):
    """Only standard units suit the first, and only the columns as they are the second."""
    centres = 12.0 * np.argwhere(np.ones((35, 35)))
    x, truth = clusters(np.pad(centres, ((0, 0), (0, flat_columns))), 30_000)
    x[:, :2] *= units
    labels = bem.init(bem.DiagonalGaussian, x, len(centres)).predict(x)
    assert adjusted_rand_score(truth, labels) > 0.9
