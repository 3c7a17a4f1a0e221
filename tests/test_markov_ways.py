"""Hidden Markov models through the rest of the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import blockem_jax as bem
from tests.chains import MEANS, TRANSITION, apart, as_peer, chain, simulated
from tests.family_cases import CASES, Gumbel, gumbel_rows
from tests.support import KEY, assert_close, failing_fit

pytestmark = pytest.mark.slow
LENGTHS = np.random.default_rng(0).integers(5, 90, 60)
X = np.float32(simulated(LENGTHS))
DATA, START = apart(X, LENGTHS), chain(0.8 * MEANS, np.full((3, 3), 1 / 3))
PADDED = np.stack(
    [np.pad(own, ((0, 90 - len(own)), (0, 0)), constant_values=np.nan) for own in DATA]
)
CHAIN = bem.HiddenMarkov.of(bem.DiagonalGaussian)


@pytest.fixture(scope="module")
def wanted():
    return bem.fit(START, DATA, tol=1e-7)


def stream(**options):
    return bem.Stream(lambda: (DATA[n : n + 7] for n in range(0, 70, 7)), **options)  # one is empty


WAYS = {
    "Squarem": lambda: bem.fit(START, bem.Sequences(X, LENGTHS), bem.Squarem()),
    "padded": lambda: jax.jit(lambda own: bem.fit(START, own))(
        bem.Sequences(PADDED, LENGTHS, padded=True)
    ),
    "windows": lambda: bem.fit(START, DATA, bem.WindowEM(6, 6)),
    "named blocks": lambda: bem.fit(START, DATA, bem.WindowEM(window=4, blocks=np.arange(60) % 4)),
    "stream": lambda: bem.fit(bem.init(CHAIN, stream(), 3), stream()),
    "windows on a stream": lambda: bem.fit(START, stream(), bem.WindowEM(4, 4)),
    "restarts and moves": lambda: bem.fit_restarts(CHAIN, DATA, 3, n_restarts=3, moves=1),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_reaches_one_fit(way, wanted):
    result = WAYS[way]()
    assert result.status == bem.Status.CONVERGED
    assert_close(result.objective, wanted.objective, 1e-5)
    assert_close(len(X) * result.objective, as_peer(result.model).score(X, LENGTHS), 1e-6)


def test_a_stream_of_equal_lengths_whose_blocks_are_full_to_the_last_step():
    own = apart(np.float32(simulated([20] * 64)), [20] * 64)
    result = bem.fit(START, bem.Stream(lambda: iter([own[:30], own[30:]])), bem.WindowEM(4, 4))
    assert_close(result.objective, bem.fit(START, own).objective, 1e-5)


def test_an_endless_stream_of_sequences_nears_their_fit(wanted):
    rng = np.random.default_rng(1)

    def chunks():
        while True:
            yield [DATA[n] for n in rng.integers(0, 60, 100)]

    endless = bem.Stream(chunks, endless=True, epoch_rows=2**17)
    result = bem.fit(START, endless, bem.WindowEM(np.inf, 8), max_rounds=6, tol=None)
    assert_close(result.model.transition, wanted.model.transition, 0.015)  # 4 standard errors


def test_a_checkpoint_resumes_bit_for_bit(wanted, tmp_path):
    options = {"tol": 1e-7, "checkpoint": bem.Checkpoint(tmp_path / "fit")}
    failing_fit(START, DATA, max_rounds=3, match="MAX_ROUNDS", **options)
    assert_close(bem.fit(START, DATA, **options).model, wanted.model, 0)


def test_streams_and_padded_batches_are_scored(wanted):
    model = wanted.model
    assert_close(model.log_prob(stream()), model.log_prob(DATA), 1e-5)
    assert model.predict(stream()).tolist() == model.predict(DATA).tolist()
    padded = jax.jit(model.predict)(bem.Sequences(PADDED, LENGTHS, padded=True))
    assert padded[padded >= 0].tolist() == model.predict(DATA).tolist()
    with pytest.raises(ValueError, match="Slices would cut sequences"):
        bem.fit(model, bem.Stream.of(X))


def test_a_sweep_chooses_three_states_and_the_bootstrap_draws_sequences(wanted):
    found = bem.sweep(CHAIN, DATA, [1, 2, 3, 4], n_restarts=2, moves=0)
    assert found.table["n_parameters"] == [4, 11, 20, 31]
    assert_close(found.best.objective, wanted.objective, 1e-5)
    errors = bem.bootstrap(wanted.model, DATA, 40).standard_error().transition
    assert np.all(np.abs(wanted.model.transition - TRANSITION) < 3.5 * errors)
    assert np.all(errors < 0.03)
    with pytest.raises(ValueError, match="whole sequences"):
        bem.bootstrap(wanted.model, X)


def test_gradients_of_scores_and_through_a_fit(wanted):
    def total(means):
        emissions = bem.DiagonalGaussian(means, np.ones((3, 2)))
        return bem.HiddenMarkov(START.initial, TRANSITION, emissions).log_prob(DATA).sum()

    states = as_peer(chain()).predict_proba(X, LENGTHS)
    slopes = np.einsum("tk,tkd->kd", states, X[:, None] - MEANS)
    assert_close(jax.jit(jax.grad(total))(np.float32(MEANS)), slopes, 1e-3)

    def fitted(scale):
        data = bem.Sequences(scale * X, LENGTHS)
        return jnp.sum(bem.fit(wanted.model, data, bem.EM()).model.emissions.mean)

    value, slope = jax.jit(jax.value_and_grad(fitted))(1.0)
    assert_close(slope, value, 2e-3)


def test_tables_with_holes_left_to_right_printing_and_files(tmp_path):
    rng, states = np.random.default_rng(0), np.repeat([0, 1, 2], 10)
    tables = [
        pd.DataFrame(
            {
                "size": rng.normal(np.array([4, 0, 8])[states]),
                "mood": np.array(["a", "b", "c"])[states],
            }
        ).mask(rng.random((30, 2)) < 0.1)[: 15 + number]
        for number in range(16)
    ]
    pattern = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
    kind = bem.HiddenMarkov.of(bem.Product, initial=[1.0, 0, 0], transition=pattern)
    bem.save(tmp_path / "fit", bem.fit(bem.init(kind, tables, 3, missing=True), tables))
    result = bem.load(tmp_path / "fit")
    assert np.mean(result.model.predict(tables[-1]) == states) > 0.9
    assert "probabilities[mood, b]" in str(result)
    assert result.summary().tables["fit"]["steps"] == [sum(map(len, tables))]
    assert list(result.model.sample(KEY, [3, 4])[0].x) == ["size", "mood"]


def emissions_and_rows(name):
    if name == "Learned":
        return bem.Learned([Gumbel(jnp.float32(n), jnp.float32(0)) for n in (1, 4)]), gumbel_rows()
    return CASES[name].model().components, CASES[name].rows()


@pytest.mark.parametrize("name", ["Laplace", "LinearRegression", "StudentT", "Learned"])
def test_a_chain_without_memory_steps_as_a_mixture_of_its_emissions(name):
    family, x = emissions_and_rows(name)
    options = {"solver": bem.EM(), "max_rounds": 1, "tol": None}
    stepped = bem.fit(bem.HiddenMarkov([0.5, 0.5], np.full((2, 2), 0.5), family), x, **options)
    wanted = bem.fit(bem.Mixture([0.5, 0.5], family), x, **options)
    assert stepped.history.accepted.all()
    assert_close(stepped.model.emissions, wanted.model.components, 2e-4)
