"""Hidden Markov models, their data, and answers worked out without the library."""

import itertools

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import blockem_jax as bem

INITIAL = np.array([0.5, 0.3, 0.2])
TRANSITION = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.25, 0.05, 0.7]])
MEANS = np.array([[0.0, 0.0], [2.0, 1.0], [0.0, 3.0]])


def chain(means=MEANS, transition=TRANSITION, initial=INITIAL, **options):
    means = np.reshape(means, (len(means), -1))
    return bem.HiddenMarkov(
        initial, transition, bem.DiagonalGaussian(means, 1 + 0 * means, **options)
    )


def paths(lengths, seed=0):
    rng, states = np.random.default_rng(seed), []
    for length in lengths:
        states.append(rng.choice(3, p=INITIAL))
        for draw in rng.random(length - 1):
            states.append(np.searchsorted(np.cumsum(TRANSITION[states[-1]]), draw))
    return np.array(states)


def simulated(lengths, seed=0):
    """The steps, end to end."""
    states = paths(lengths, seed)
    return np.random.default_rng(seed).normal(MEANS[states])


def apart(x, lengths):
    return np.split(x, np.cumsum(lengths)[:-1])


def _logs(model, x):
    mean, variance = np.float64(model.emissions.mean), np.float64(model.emissions.variance)
    scores = np.nansum(stats.norm(mean, variance**0.5).logpdf(x.reshape(len(x), 1, -1)), axis=2)
    with np.errstate(divide="ignore"):
        return np.log(np.float64(model.initial)), np.log(np.float64(model.transition)), scores


def enumerated(model, x, labels=None):
    """From all paths: the log-likelihood, the posteriors and the likeliest path."""
    initial, transition, scores = _logs(model, x)
    every = np.array(list(itertools.product(range(len(initial)), repeat=len(x))))
    if labels is not None:
        every = every[np.all((labels < 0) | (every == labels), axis=1)]
    joint = initial[every[:, 0]] + transition[every[:, :-1], every[:, 1:]].sum(axis=1)
    joint += scores[np.arange(len(x)), every].sum(axis=1)
    total = logsumexp(joint)
    states = np.einsum("p,ptk->tk", np.exp(joint - total), np.eye(len(initial))[every])
    return total, states, every[joint.argmax()]


def as_peer(model):
    """hmmlearn's model, with logarithms and in float64."""
    from hmmlearn.hmm import GaussianHMM

    peer = GaussianHMM(model.n_components, init_params="", covars_prior=0, covars_weight=0)
    peer.startprob_, peer.transmat_ = (
        own / own.sum(axis=-1, keepdims=True)
        for own in map(np.float64, (model.initial, model.transition))
    )
    peer.means_, peer.covars_ = (
        np.float64(model.emissions.mean),
        np.float64(model.emissions.variance),
    )
    return peer
