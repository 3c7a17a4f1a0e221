"""Validation data, and dropping restarts early."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import Status
from tests import support
from tests.support import KEY, assert_close

# Many components on little data, so that the fit soon overfits.
TRAIN, HELD_OUT = np.random.default_rng(0).normal(size=(2, 150, 2)).astype(np.float32)
START = support.mixture(bem.DiagonalGaussian, TRAIN[:8], 4.0)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, bem.BlockEM(0.5)], ids=["default", "BlockEM"])
def test_early_stopping_returns_the_model_that_scored_best(solver):
    result = bem.fit(START, TRAIN, solver, validation=HELD_OUT, patience=4)
    scores = np.asarray(result.history.validation)[np.asarray(result.history.accepted)]
    assert result.status == Status.STOPPED_EARLY
    assert len(scores) == scores.argmax() + 1 + 4
    assert_close(result.validation, scores.max(), 1e-6)
    wanted = support.objective(result.model, TRAIN), support.objective(result.model, HELD_OUT)
    assert_close((result.objective, result.validation), wanted, 1e-5)
    assert result.validation > support.objective(bem.fit(START, TRAIN, solver).model, HELD_OUT)


@pytest.mark.slow
def test_validation_works_under_jit_with_weights_and_without_patience():
    weights = np.arange(150) % 3
    held_out = bem.prepare(START, HELD_OUT, weights)
    run = jax.jit(
        lambda patience: bem.fit(START, TRAIN, bem.EM(), validation=held_out, patience=patience)
    )
    assert run(3).status == Status.STOPPED_EARLY
    result = run(10**6)
    assert result.status == Status.CONVERGED
    assert_close(result.validation, support.objective(result.model, HELD_OUT, weights), 1e-5)


def test_bad_validation_data_is_named():
    with pytest.raises(ValueError, match=r"In validation: .*nan at row 0"):
        bem.fit(START, TRAIN, validation=np.full((5, 2), np.nan))


def make_start(key):
    means = jax.random.normal(key, (8, 2))
    return bem.Mixture(START.weights, bem.DiagonalGaussian(means, START.components.variance))


def each_restart(rounds, **options):
    def one(key):
        return bem.fit(make_start(key), TRAIN, bem.EM(), max_rounds=rounds, tol=None, **options)

    return jax.vmap(one)(jax.random.split(KEY, 12))


def restarts(x=TRAIN, **options):
    return bem.fit_restarts(
        make_start, x, n_restarts=12, key=KEY, solver=bem.EM(), max_rounds=25, tol=None, **options
    )


@pytest.mark.slow
def test_restarts_are_chosen_by_validation_score():
    options = {"validation": HELD_OUT, "patience": None}
    every = each_restart(25, **options)
    assert np.argmax(every.validation) != np.argmax(every.objective)
    assert_close(restarts(**options).validation, every.validation.max(), 1e-4)


@pytest.mark.slow
def test_screening_finishes_only_the_most_promising():
    kept = np.argsort(-each_restart(4).objective)[:3]
    wanted = each_restart(25).objective[kept].max()
    assert_close(restarts(screen_rounds=4).objective, wanted, 1e-4)
    assert_close(jax.jit(lambda x: restarts(x, screen_rounds=4))(TRAIN).objective, wanted, 1e-4)
    seen = []
    restarts(screen_rounds=4, callback=seen.append)
    assert len(seen) == 12 * 4 + 3 * 25
