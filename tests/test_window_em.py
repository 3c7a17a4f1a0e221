"""windowEM against its definition, written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax.data.sources.memory import DealtBlocks
from tests import support
from tests.support import KEY, TRIANGLE, assert_close, failing_fit, overlapping
from tests.toys import Saboteur


def reference(start, blocks, window, epochs, average):
    """The per-block estimates, the last window's mean and the mean over all blocks."""

    def mean(steps):
        if average == "statistics":
            return support.maximiser(*map(np.concatenate, zip(*steps, strict=True)))
        estimates = zip(*(support.maximiser(*step) for step in steps), strict=True)
        sizes = [len(x) for _, x in steps]
        return tuple(np.average(part, axis=0, weights=sizes) for part in estimates)

    model, steps = start, []
    for x in blocks * epochs:
        steps.append((support.posterior(model, x), x))
        weights, means, covariances = mean(steps[-window:])
        model = bem.Mixture(weights, bem.Gaussian(means, covariances))
    last = steps[-len(blocks) :]
    estimates = [
        np.stack(part) for part in zip(*(support.maximiser(*s) for s in last), strict=True)
    ]
    return estimates, model, mean(last)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("average", "estimate", "window"),
    [
        ("statistics", "population", 3),
        support.slow("statistics", "window", 1),
        support.slow("parameters", "population", 2),
    ],
)
def test_epochs_follow_the_definition(average, estimate, window):
    start, x = overlapping(n_rows=1003, dtype=np.float64)
    x = np.random.default_rng(0).permutation(x)
    blocks = np.split(x, np.arange(1, 5) * 1003 // 5)
    solver = bem.WindowEM(5, window, average=average, estimate=estimate, shuffle=False)
    result = bem.fit(start, x, solver, max_rounds=3, tol=None)
    estimates, last_window, population = reference(start, blocks, window, 3, average)
    assert_close(result.model, population if estimate == "population" else last_window, 1e-9)
    assert_close(result.details.estimates, estimates, 1e-9)
    assert_close(result.details.spread, [part.std(axis=0) for part in estimates], 1e-9)
    assert_close(jax.tree.map(lambda leaf: leaf[-1], result.details.windows), last_window, 1e-9)
    assert_close(result.objective, support.objective(result.model, x), 1e-10)
    assert not result.history.objective_exact.any()


@pytest.mark.slow
def test_a_full_window_reaches_ems_fixed_point():
    start, x = overlapping()
    weights = np.random.default_rng(0).integers(0, 4, len(x))
    result = bem.fit(start, x, bem.WindowEM(7, 7), sample_weight=weights, tol=1e-9)
    assert result.status == bem.Status.CONVERGED
    fixed = support.maximiser(support.posterior(result.model, x) * weights[:, None], x)
    assert_close(support.parameters(result.model), fixed, 5e-5)
    assert_close(
        result.model, bem.fit(start, x, bem.EM(), sample_weight=weights, tol=1e-9).model, 2e-3
    )


@pytest.mark.slow
def test_sorted_rows_in_tiny_blocks_lose_no_component():
    x, _ = support.clusters([[0, 0], [6, 0], [0, 6], [6, 6]], 1600)
    x[:380] = x[400:780] + np.float32(0.01)  # leaves the first cluster 20 rows
    start = support.mixture(bem.Gaussian, [[1, 1], [5, 1], [1, 5], [5, 5]], 2.0)
    em = bem.fit(start, x, bem.EM())
    for solver in (bem.WindowEM(100), bem.WindowEM(100, 4), bem.WindowEM(100, 100, shuffle=False)):
        result = bem.fit(start, x, solver)
        assert_close(result.model.weights, em.model.weights, 0.01)
        assert result.objective > em.objective - 0.02
        assert not result.collapsed.any()


def test_dealt_blocks_hold_every_row_once_and_break_up_periodic_files():
    rows = bem.prepare(support.mixture(bem.Gaussian, [0]), np.arange(1003))
    blocks = DealtBlocks.of(1003, 10, KEY)
    dealt = [rows.on(blocks.block(rows.source, jnp.int32(n))) for n in range(10)]
    held = [np.ravel(block.values)[np.asarray(block.weights) > 0] for block in dealt]
    assert sorted(np.concatenate(held)) == list(range(1003))
    assert all(0.3 < np.mean(values % 2) < 0.7 for values in held)


@pytest.mark.slow
def test_the_key_sets_the_shuffle():
    start, x = overlapping()
    plain, again, other = (
        bem.fit(start, x, bem.WindowEM(), key=key).model.components.mean
        for key in (None, None, jax.random.key(1))
    )
    assert np.array_equal(plain, again)
    assert not np.array_equal(plain, other)


def test_window_average_merges_statistics_with_different_centres():
    start, x = overlapping()
    parts = [bem.e_step(start, part)[0] for part in np.split(x, 3)]
    mean = bem.window_average(jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts))
    shares = support.posterior(start, x)
    assert_close(mean.counts, shares.sum(axis=0) / 3, 1e-5)
    assert_close(support.parameters(bem.m_step(start, mean, x)), support.maximiser(shares, x), 1e-5)


def test_a_non_finite_epoch_stops_the_fit():
    _, x = overlapping()
    result = failing_fit(Saboteur.start(TRIANGLE + 1, 6, -1.0), x, bem.WindowEM(4, 2))
    assert result.status == bem.Status.NO_UPDATE
    assert result.history.accepted.tolist() == [True, False]
    support.assert_finite((result.model.components.mean, result.objective))


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_unequal_blocks_given_by_label():
    start, x = overlapping(n_rows=3003, dtype=np.float64)
    labels = np.random.default_rng(0).choice(["a", "b", "c", "d"], 3003, p=[0.1, 0.7, 0.1, 0.1])
    result = bem.fit(start, x, bem.WindowEM(window=2, blocks=labels), max_rounds=2, tol=None)
    _, _, wanted = reference(start, [x[labels == name] for name in "abcd"], 2, 2, "statistics")
    assert_close(result.model, wanted, 1e-9)
    with pytest.raises(ValueError, match="3003 labels, but the data has 1000"):
        bem.fit(start, x[:1000], bem.WindowEM(blocks=labels))


@pytest.mark.slow
def test_longer_windows_spread_less():
    start, x = overlapping()
    short, long = (
        bem.fit(start, x, bem.WindowEM(7, w)).details.window_spread.weights for w in (1, 5)
    )
    assert np.all(long < short / 2)
