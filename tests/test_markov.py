"""Hidden Markov models, against hmmlearn and the sum over all paths."""

import jax
import numpy as np
import pytest
from hmmlearn import hmm

import blockem_jax as bem
from blockem_jax.models.markov import strips
from tests import chains
from tests.chains import INITIAL, MEANS, TRANSITION, apart, as_peer, chain, enumerated, simulated
from tests.support import KEY, assert_close, slow

LENGTHS = [1, 700, 2, 40, 157]
EVEN = np.full((3, 3), 1 / 3)
RNG = np.random.default_rng(0)
STATES = chains.paths(LENGTHS)


def gaussian():
    peer = hmm.GaussianHMM(3, "full", covars_prior=0, covars_weight=0)
    peer.means_, peer.covars_ = 0.8 * MEANS, np.tile(2 * np.eye(2), (3, 1, 1))
    ours = bem.Gaussian(peer.means_, 2 * np.tile(np.eye(2), (3, 1, 1)))
    return (
        simulated(LENGTHS),
        peer,
        ours,
        lambda own: [(own.mean, peer.means_), (own.covariance, peer.covars_)],
    )


def categorical():
    peer = hmm.CategoricalHMM(3)
    peer.emissionprob_ = RNG.dirichlet(np.ones(4), 3)
    x = np.where(RNG.random(len(STATES)) < 0.7, STATES, RNG.integers(4, size=len(STATES)))[:, None]
    ours = bem.Categorical(peer.emissionprob_[:, None])
    return x, peer, ours, lambda own: [(own.probabilities[:, 0], peer.emissionprob_)]


def poisson():
    peer = hmm.PoissonHMM(3)
    peer.lambdas_ = 2 + MEANS
    x = RNG.poisson(1 + 3 * MEANS[STATES])
    return x, peer, bem.Poisson(peer.lambdas_), lambda own: [(own.rate, peer.lambdas_)]


def mixtures():
    """hmmlearn takes variances about the old means, so those stay as they are."""
    peer = hmm.GMMHMM(3, 2, params="stmw")
    peer.weights_, peer.covars_ = np.full((3, 2), 0.5), np.ones((3, 2, 2))
    peer.means_ = MEANS[:, None] + [[-0.5], [0.5]]
    inner = [
        bem.Mixture([0.5, 0.5], bem.DiagonalGaussian(own, np.ones((2, 2)))) for own in peer.means_
    ]
    ours = jax.tree.map(
        lambda *own: jax.numpy.stack(own), *(own.freeze("variance") for own in inner)
    )
    return (
        simulated(LENGTHS),
        peer,
        ours,
        lambda own: [(own.weights, peer.weights_), (own.components.mean, peer.means_)],
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("case", [gaussian, slow(categorical), slow(poisson), slow(mixtures)])
def test_ten_rounds_match_hmmlearn(case):
    x, peer, emissions, pairs = case()
    peer.init_params, peer.n_iter, peer.monitor_.tol = "", 10, -np.inf
    peer.startprob_, peer.transmat_ = INITIAL, (TRANSITION + EVEN) / 2
    start, data = bem.HiddenMarkov(INITIAL, peer.transmat_, emissions), apart(x, LENGTHS)
    model = bem.fit(start, data, bem.EM(), max_rounds=10, tol=None).model
    peer.fit(x, LENGTHS)
    assert_close((model.initial, model.transition), (peer.startprob_, peer.transmat_), 1e-8)
    for ours, theirs in pairs(model.emissions):
        assert_close(ours, theirs, 1e-8)
    assert_close(model.posterior(data), peer.predict_proba(x, LENGTHS), 1e-8)
    assert model.predict(data).tolist() == peer.predict(x, LENGTHS).tolist()
    assert_close(model.log_prob(data), np.array([peer.score(own) for own in data]), 1e-8)


LEFT_TO_RIGHT = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("transition", [TRANSITION, LEFT_TO_RIGHT, np.eye(3)])
def test_short_chains_with_holes_match_all_their_paths(transition):
    model, data = chain(transition=transition), apart(simulated([1, 7, 4]), [1, 7, 4])
    data[1][2], data[2][0, 1] = np.nan, np.nan
    totals, states, paths = zip(*(enumerated(model, own) for own in data), strict=True)
    assert_close(model.log_prob(data), np.array(totals), 1e-5)
    assert_close(model.posterior(data), np.concatenate(states), 1e-5)
    assert model.predict(data).tolist() == np.concatenate(paths).tolist()


def change_points(n_steps):
    """With an early run of steps that looks like the last state, by hundreds of nats."""
    x = RNG.normal(np.repeat([0.0, 3, 6], n_steps // 3))
    x[20:40] += 6
    rate = 3 / n_steps
    return chain([0, 3, 6], np.eye(3) + 10 * rate * (LEFT_TO_RIGHT - np.eye(3)), [1.0, 0, 0]), x


def sticky(n_steps):
    """Its steps say so little that it remembers for thousands."""
    return chain([0, 0.05, 0.1], 0.9997 * np.eye(3) + 1e-4), RNG.normal(size=n_steps)


def many_states(n_steps):
    transition = RNG.dirichlet(np.full(12, 0.3), 12)
    return chain(np.arange(12.0), transition, np.full(12, 1 / 12)), RNG.normal(6, 3, n_steps)


@pytest.mark.slow
@pytest.mark.parametrize("slab", [2**16, 2**12])
@pytest.mark.parametrize("case", [change_points, sticky, many_states])
def test_long_chains_are_right_in_float32(case, slab, monkeypatch):
    monkeypatch.setattr(strips, "_MOST_SLAB_NUMBERS", 0)
    monkeypatch.setattr(strips, "_FEWEST_SLAB_STEPS", slab)
    jax.clear_caches()
    model, x = case(15_000)
    peer, x = as_peer(model), np.float32(x)[:, None]
    assert_close(model.log_prob(x)[0], peer.score(x), 1e-6)
    assert_close(model.posterior(x), peer.predict_proba(x), 5e-4)
    assert np.mean(model.predict(x) != peer.predict(x)) < 1e-3
    stepped = bem.fit(model, x, bem.EM(), max_rounds=1, tol=None).model
    peer.n_iter = 1
    np.testing.assert_allclose(stepped.transition, peer.fit(x).transmat_, rtol=2e-3, atol=1e-7)


@pytest.mark.slow
def test_a_million_steps():
    model = chain()
    data, states = model.sample(KEY, 10**6)
    assert_close(
        np.histogram2d(states[:-1], states[1:], 3)[0] / np.bincount(states)[:, None],
        TRANSITION,
        5e-3,
    )
    result = bem.fit(chain(0.8 * MEANS, EVEN), data)
    assert result.status == bem.Status.CONVERGED
    assert_close(10**6 * result.objective, as_peer(result.model).score(np.asarray(data.x)), 1e-6)
    assert_close(
        (result.model.transition, result.model.emissions), (TRANSITION, model.emissions), 0.01
    )


@pytest.mark.slow
def test_zeros_priors_labels_frozen_parts_and_a_state_that_is_never_visited():
    x = simulated([6])
    labels, one_round = np.array([-1, 0, -1, -1, 2, -1]), {"max_rounds": 1, "tol": None}
    start = chain(transition=LEFT_TO_RIGHT)
    _, objective = bem.e_step(start, bem.prepare(start, [x], labels=[labels]))
    assert_close(6 * objective, enumerated(start, x, labels)[0], 1e-5)

    x = simulated(LENGTHS)
    data, peer = bem.Sequences(x, LENGTHS), as_peer(chain(transition=LEFT_TO_RIGHT))
    peer.transmat_prior, peer.params, peer.n_iter = 5.0, "tc", 1
    start = bem.HiddenMarkov(INITIAL, LEFT_TO_RIGHT, start.emissions, prior=bem.Dirichlet(5.0))
    model = bem.fit(start.freeze("initial", "mean"), data, bem.EM(), **one_round).model
    assert_close(model.transition, peer.fit(x, LENGTHS).transmat_, 1e-5)
    assert_close((model.initial, model.emissions.mean), (start.initial, start.emissions.mean), 0)
    assert model.n_parameters == 2 + 6
    assert not np.any(bem.fit(start, data).model.transition[LEFT_TO_RIGHT == 0])

    far = chain(np.r_[MEANS, [[500, 500]]], np.full((4, 4), 0.25), np.full(4, 0.25))
    result, wanted = bem.fit(far, data), bem.fit(chain(transition=EVEN), data)
    assert result.status == bem.Status.CONVERGED
    assert_close(result.objective, wanted.objective, 1e-5)


def test_bad_input_is_named_by_sequence_and_step():
    model = bem.HiddenMarkov([1.0, 0], np.eye(2), bem.Poisson([[0.0], [3.0]]))
    for data, message in (
        ([[0, 0], []], "Sequence 1 has 0 steps"),
        (bem.Sequences(np.zeros(5), [2, 2]), "adds up to 4, but the data has 5"),
        (bem.Sequences(np.zeros((2, 3)), [2, 4], padded=True), "Sequence 1 has length 4"),
        ([np.zeros((2, 1)), np.zeros((2, 2))], r"Sequence 1 has shape \(2, 2\)"),
        ([[0, 0], [0, 0, 0.5]], "0.5 at sequence 1, step 2, column 0"),
    ):
        with pytest.raises(ValueError, match=message):
            bem.fit(model, data)
    with pytest.raises(ValueError, match="transitions out of state 1"):
        bem.HiddenMarkov([1.0, 0], [[1, 0], [0.5, 0.6]], model.emissions).sample(KEY, 3)
    with pytest.raises(TypeError, match="HiddenMarkov has no such blocks"):
        bem.fit(model, [[0, 0]], bem.BlockEM())


@pytest.mark.slow
def test_an_impossible_step():
    model, data = (
        bem.HiddenMarkov([1.0, 0], np.eye(2), bem.Poisson([[0.0], [3.0]])),
        [[0, 0], [0, 0, 4, 0], [0]],
    )
    with pytest.warns(bem.ConvergenceWarning, match="INVALID_MARGINAL.*sequence 1, step 2"):
        bem.fit(model, data)
    assert model.log_prob(data).tolist() == [0, -np.inf, 0]
    assert model.predict(data).tolist() == [0, 0, -1, -1, -1, -1, 0]
    assert bem.fit(model, data, sample_weight=[1, 0, 1]).status == bem.Status.CONVERGED
