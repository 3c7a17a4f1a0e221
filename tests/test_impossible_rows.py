"""Rows to which a model gives no probability: a start leaves none, and scores mark them."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from tests.support import assert_close, failing_fit

N_ROWS, RARE = 200_000, 77_777


def once():
    """Two classes of rows, in which the last outcome of each part occurs only at row `RARE`."""
    rng = np.random.default_rng(0)
    group, rare = rng.integers(2, size=N_ROWS), np.arange(N_ROWS) == RARE
    return {
        "flag": np.c_[group, rare, ~rare],
        "count": np.c_[rng.poisson(1 + 5 * group), 3 * rare],
        "words": np.c_[1 + group, 2 - group, rare],
        "answer": np.where(rare, 2, group),
    }


PARTS = {
    "flag": bem.Bernoulli,
    "count": bem.Poisson,
    "words": bem.Multinomial,
    "answer": bem.Categorical,
}


@pytest.mark.parametrize(("method", "streamed"), [("kmeans", False), ("random", True)])
@pytest.mark.slow
def test_a_start_allows_an_outcome_that_its_sample_missed(method, streamed):
    data = once()
    data = bem.Stream.of(data) if streamed else data
    for seed in range(2):
        start = bem.init(PARTS, data, 2, key=jax.random.key(seed), method=method)
        flag, count, words, answer = jax.device_get(start.components.parts)
        chances = [
            flag.probability[:, 1],
            1 - flag.probability[:, 2],
            count.rate[:, 1],
            words.probabilities[:, 2],
            answer.probabilities[:, 0, 2],
        ]
        assert 0 < np.min(chances) <= np.max(chances) < 1e-3


NEVER_LAST = bem.Mixture([0.25, 0.75], bem.Bernoulli([[0.5, 0.0], [0.0, 0.0]]))
SEEN = np.c_[np.arange(40) % 4 == 0, np.zeros(40)]
UNSEEN = np.where(np.arange(40)[:, None] == 23, 1, SEEN)


@pytest.mark.quick
def test_an_impossible_row_has_no_posterior_and_no_label():
    x = [[0, 0], [0, 1], [1, 0]]
    shares = np.array([[1 / 7, 6 / 7], [np.nan, np.nan], [1, 0]])
    for data in (x, bem.Stream(lambda: [x])):
        assert_close(NEVER_LAST.posterior(data), shares, 1e-6)
        assert NEVER_LAST.predict(data).tolist() == [1, -1, 0]
        assert_close(np.exp(NEVER_LAST.log_prob(data)), np.array([0.875, 0, 0.125]), 1e-6)


def test_a_fit_names_the_impossible_row_of_its_data_or_its_validation():
    result = failing_fit(NEVER_LAST, UNSEEN, bem.EM(), validation=SEEN, match="is row 23")
    assert result.status == bem.Status.INVALID_MARGINAL
    with pytest.raises(ValueError, match=r"validation: Row 23 is impossible.*prior") as caught:
        bem.fit(NEVER_LAST, SEEN, bem.EM(), validation=UNSEEN)
    assert isinstance(caught.value.model, bem.Mixture)
    recorded = bem.fit(NEVER_LAST, SEEN, bem.EM(), validation=UNSEEN, patience=None)
    assert recorded.validation == -np.inf


@pytest.mark.slow
def test_a_sweep_names_the_held_out_row_that_no_size_allows():
    options = {"n_restarts": 1, "method": "random", "solver": bem.EM(), "validation": UNSEEN}
    with pytest.raises(ValueError, match=r"validation: Row 23 is impossible.*prior"):
        bem.sweep(bem.Bernoulli, SEEN, [1, 2], criterion="held_out", **options)
