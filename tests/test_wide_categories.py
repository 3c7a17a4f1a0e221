"""Categorical columns with too many categories for a feature each."""

import math
import re

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import blockem_jax as bem
from blockem_jax.families.discrete.lookup import LookupKernel
from tests.support import KEY, assert_close

RNG = np.random.default_rng(0)
# Labels that are neither in order nor their own places.
LABELS = [RNG.permutation(100) * 3 - 50, np.array([1, 0]), np.array([9, 2, 4])]
TABLE = np.zeros((3, 3, 100), np.float32)
for column, own in enumerate(LABELS):
    TABLE[:, column, : len(own)] = RNG.dirichlet(np.full(len(own), 3), 3)
TABLE[0, 2, :3] = 0.5, 0, 0.5
PLACES = np.transpose([RNG.integers(len(own), size=500) for own in LABELS])
X = np.transpose([own[places] for own, places in zip(LABELS, PLACES.T, strict=True)])
HOLES = RNG.random(X.shape) < 0.2
HOLED = np.where(HOLES, np.nan, X)
START = bem.Mixture([0.2, 0.3, 0.5], bem.Categorical(TABLE, LABELS, missing=True))


def joint(model):
    cells = np.asarray(model.components.probabilities, float)[:, np.arange(3), PLACES]
    with np.errstate(divide="ignore"):
        return np.log(model.weights) + np.log(np.where(HOLES, 1, cells)).sum(axis=-1).T


def maximiser(model):
    shares = softmax(joint(model), axis=1)
    seen = (PLACES[..., None] == np.arange(100)) & ~HOLES[..., None]
    counts = np.einsum("nk,ndc->kdc", shares, seen)
    return shares.mean(axis=0), counts / counts.sum(axis=-1, keepdims=True)


@pytest.mark.quick
def test_scores_and_a_round_are_those_of_numpy_with_missing_cells():
    assert isinstance(START.components.kernel(START.weights), LookupKernel)
    assert_close(START.log_prob(HOLED), logsumexp(joint(START), axis=1), 1e-5)
    model = bem.m_step(START, bem.e_step(START, HOLED)[0], HOLED)
    assert_close((model.weights, model.components.probabilities), maximiser(START), 1e-6)


@pytest.mark.slow
def test_block_em_updates_some_components_as_numpy_does():
    rounds = []
    bem.fit(START, HOLED, bem.BlockEM(0.34), max_rounds=8, tol=None, callback=rounds.append)
    before, n_moved = START, []
    for now in rounds:
        old, new = (np.asarray(own.components.probabilities) for own in (before, now.model))
        moved = np.abs(new - old).max(axis=(1, 2)) > 1e-6
        assert_close(new[moved], maximiser(before)[1][moved], 1e-5)
        assert_close(now.objective, logsumexp(joint(now.model), axis=1).mean(), 1e-5)
        before, n_moved = now.model, [*n_moved, moved.sum()]
    assert 0 < min(n_moved) < 3


@pytest.mark.parametrize("cell", [-49, 1000, -np.inf])
def test_a_cell_that_is_no_category_is_named(cell):
    x = HOLED.copy()
    x[321, 0] = cell
    with pytest.raises(ValueError, match="at row 321, column 0"):
        START.log_prob(x)


def test_samples_have_the_models_frequencies():
    drawn = np.asarray(START.sample(KEY, 50_000))
    first, last = (drawn[:, n, None] == LABELS[n] for n in (0, 2))
    counts = first.T.astype(float) @ last
    chances = np.einsum("k,ka,kb->ab", np.float64(START.weights), TABLE[:, 0], TABLE[:, 2, :3])
    assert counts.sum() == 50_000
    assert stats.chisquare(counts.ravel(), 50_000 * chances.ravel() / chances.sum()).pvalue > 1e-3


def test_no_array_has_a_cell_for_each_row_and_category():
    sizes, n_rows = [4000] + [3] * 19, 8000
    family = bem.Categorical.using(categories=list(map(range, sizes)), missing=True)

    def everything(x):
        model = bem.fit(bem.init(family, x, 2, key=KEY), x, bem.BlockEM()).model
        return model.posterior(x), model.sample(KEY, n_rows)

    text = str(jax.make_jaxpr(everything)(np.zeros((n_rows, len(sizes)), np.float32)))
    shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"\w\[([\d,]+)\]", text)}
    assert (2, 20, 4000) in shapes
    # Room for a few hundred numbers a row, where a feature for each category needs 4,057.
    assert max(map(math.prod, shapes)) < 300 * n_rows


@pytest.mark.parametrize(
    "make",
    [
        lambda: bem.init(bem.Categorical, X, 2, n_categories=10**18),
        lambda: bem.init(bem.Categorical, X, 2, categories=range(10_001)),
        lambda: bem.init(bem.Categorical, np.arange(10_001), 2),
        lambda: bem.init(bem.Categorical, bem.Stream(lambda: np.arange(12_000).reshape(2, -1)), 2),
        lambda: bem.Categorical(np.full((1, 1, 10_001), 1 / 10_001)),
    ],
    ids=["n_categories", "categories", "found", "found in a stream", "constructor"],
)
def test_the_limit_on_categories_holds_however_they_are_given(make):
    with pytest.raises(ValueError, match="takes from 1 to 10,000"):
        make()


def test_a_padded_table_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="own parts of a Product"):
        bem.init(bem.Categorical, np.zeros((1, 50)), 10**7, n_categories=10_000)
