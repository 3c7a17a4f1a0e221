"""Sample weights, and row counts at which sums and tiles go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from tests import support
from tests.support import KEY, assert_close, mixture, overlapping


@pytest.mark.slow
def test_integer_weights_are_repeated_rows():
    start, x = overlapping()
    weights = np.random.default_rng(0).integers(0, 4, len(x))
    repeated = bem.fit(start, np.repeat(x, weights, axis=0), bem.EM())
    for scale in (1, 1e-9, 1e9):
        weighted = bem.fit(start, x, bem.EM(), sample_weight=scale * weights)
        assert abs(weighted.rounds - repeated.rounds) <= 1
        assert_close(
            (weighted.model, weighted.objective), (repeated.model, repeated.objective), 1e-3
        )


@pytest.mark.slow
def test_rows_of_weight_zero_affect_nothing():
    _, x = overlapping()
    weights = np.arange(len(x)) % 3 > 0
    far = np.where(weights[:, None], x, np.float32(1e6))
    plain = support.fit_from_scratch(bem.Gaussian, x, 3, bem.EM(), sample_weight=weights)
    assert_close(
        support.fit_from_scratch(bem.Gaussian, far, 3, bem.EM(), sample_weight=weights).model,
        plain.model,
        0,
    )
    without = bem.init(bem.Gaussian, x[weights], 3, key=KEY)
    assert_close(bem.init(bem.Gaussian, far, 3, key=KEY, sample_weight=weights), without, 0.02)


@pytest.mark.slow
def test_repeating_the_data_does_not_change_the_rounds():
    start, x = overlapping(bem.DiagonalGaussian, 500)
    once, many = (bem.fit(start, rows, bem.EM()).rounds for rows in (x, np.tile(x, (200, 1))))
    assert abs(once - many) <= 2


@pytest.mark.slow
def test_two_to_the_twenty_five_rows():
    x, _ = support.clusters([0, 4], 2**10)
    start = mixture(bem.DiagonalGaussian, [1, 3])
    result = bem.fit(start, np.tile(x, (2**15, 1)), bem.EM(), max_rounds=1, tol=None)
    assert_close(
        support.parameters(result.model), support.maximiser(support.posterior(start, x), x), 1e-4
    )
    assert_close(result.objective, support.objective(result.model, x), 2e-6)


@pytest.mark.parametrize("n_rows", [1, 4095, 4097, 16_385, 32_769])
def test_awkward_row_counts(n_rows):
    start, x = overlapping(n_rows=n_rows)
    shares = support.posterior(start, x)
    statistics, objective = bem.e_step(start, x)
    moments = statistics.groups[0]
    _, means, covariances = support.maximiser(shares, x)
    assert_close(
        (statistics.counts, objective), (shares.sum(axis=0), support.objective(start, x)), 1e-5
    )
    # The variance of one row is lost in rounding, and is set on the wide side.
    assert_close(
        (moments.mean, moments.covariance), (means, covariances), 1e-4 if n_rows > 1 else 1e-3
    )


def test_unequal_chunks_merge_to_the_whole():
    start, x = overlapping()
    chunk = np.searchsorted([1, 30, 31, 700, 1500, 2990], np.arange(len(x)), side="right")
    masks = jnp.asarray(chunk[None] == np.arange(7)[:, None], jnp.float32)
    parts = jax.vmap(lambda mask: bem.e_step(start, x, sample_weight=mask)[0])(masks)
    updated = bem.m_step(start, bem.window_average(parts), x)
    assert_close(
        support.parameters(updated), support.maximiser(support.posterior(start, x), x), 1e-5
    )
