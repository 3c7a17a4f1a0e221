"""However the data arrives, the fit is that of its numbers, or an error says why not."""

import itertools

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import blockem_jax as bem
from blockem_jax.data import streams
from blockem_jax.numerics import hardware
from tests import support
from tests.support import KEY, assert_close, mixture, parameters, textbook_em

N_ROWS = 300
START, X = support.overlapping(bem.DiagonalGaussian, N_ROWS)
THREE = {"max_rounds": 3, "tol": None}
IN_MEMORY = {
    "NumPy": np.asarray,
    "float64 by columns": lambda x: np.asfortranarray(x, float),
    "JAX": jnp.asarray,
    "lists": np.ndarray.tolist,
    "pandas": lambda x: pd.DataFrame(named(x), index=np.arange(len(x))[::-1]),
    "Polars": lambda x: pl.DataFrame(named(x)),
    "lazy Polars": lambda x: pl.LazyFrame(named(x)),
    "Arrow": lambda x: pa.table(named(x)),
    "Arrow reader": lambda x: pa.table(named(x)).to_reader(70),
}


def named(x):
    return {"a": x[:, 0], "b": x[:, 1]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For files, which are streamed in several pieces however small they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "_CPU_PIECE_BYTES", 2**10)
        patch.setattr(hardware, "_ACCELERATOR_PIECE_BYTES", 2**10)
        patch.setattr(streams, "_LEAST_STREAMED_BYTES", 1)
        yield tmp_path_factory.mktemp("ways")


@st.composite
def problems(draw, weighted):
    """A start, rows and weights in some units, and where to cut the rows into chunks."""
    seed, unit = draw(st.integers(0, 2**16)), draw(st.sampled_from([1.0, 0.125, 64.0]))
    rng = np.random.default_rng(seed)
    x = rng.permutation(support.clusters(support.TRIANGLE, N_ROWS, seed=seed)[0])
    start = mixture(bem.DiagonalGaussian, unit * START.components.mean, 2 * unit**2)
    weights = np.float32(rng.lognormal(size=N_ROWS) * (rng.random(N_ROWS) > 0.2))
    cuts = sorted(draw(st.lists(st.integers(0, N_ROWS), max_size=6)))
    return start, unit * x, weights if weighted else None, cuts


def uneven(x, weights, cuts, convert):
    parts = [slice(*ends) for ends in itertools.pairwise([0, *cuts, len(x)])]
    return bem.Stream(
        lambda: (bem.Chunk(convert(x[s]), None if weights is None else weights[s]) for s in parts)
    )


def assert_fits(way, result, start, x, weights, held_weights):
    """`result` is of three rounds, with the same rows held out."""
    wanted = textbook_em(start, x, 3, weights)
    got = parameters(result.model), result.objective, result.validation
    scores = [support.objective(wanted, x, own) for own in (weights, held_weights)]
    unit = x.std()
    sizes = (1, unit, unit**2), 1, 1
    assert_close(
        {way: jax.tree.map(np.divide, got, sizes)},
        {way: jax.tree.map(np.divide, (parameters(wanted), *scores), sizes)},
        1e-5,
    )


def fitted(start, data, held_out, weights=None):
    options = {"sample_weight": weights, "validation": held_out, "patience": None}
    return bem.fit(start, data, bem.EM(), **options, **THREE)


jitted = jax.jit(fitted)


@pytest.mark.parametrize("weighted", [False, True])
@settings(max_examples=5)
@given(data=st.data())
@pytest.mark.slow
def test_every_way_in_gives_the_textbook_fit_and_scores(folder, weighted, data):
    start, x, weights, cuts = data.draw(problems(weighted))
    scores, online = logsumexp(support.joint(start, x), axis=1), bem.OnlineEM(window=1)
    first_round = parameters(textbook_em(start, x, 1, weights))

    def check(way, make, apart=weights, resident=True):
        """`make` gives the data, with `apart` for its weights unless it carries them."""
        held_out = make() if resident and apart is weights else x
        assert_fits(way, fitted(start, make(), held_out, apart), start, x, weights, None)
        assert_close({way: start.log_prob(make())}, {way: scores}, 1e-5)
        if resident:
            state = online.update(online.init(start, make()), make(), apart)
            assert_close({way: parameters(state.model)}, {way: first_round}, 1e-4)

    for way, convert in IN_MEMORY.items():
        check(way, lambda convert=convert: convert(x))
    check("prepared", lambda: bem.prepare(start, x, weights), None)

    stream = uneven(x, weights, cuts, np.asarray)
    check("stream", lambda: stream, None, resident=False)
    check("prepared stream", lambda: bem.prepare(start, stream), None, resident=False)
    tables = uneven(x, weights, cuts, IN_MEMORY["lazy Polars"])
    check("stream of tables", lambda: tables, None, resident=False)

    np.save(folder / "x.npy", x)
    check("memmap", lambda: np.load(folder / "x.npy", mmap_mode="r"), resident=False)
    with h5py.File(folder / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=x, chunks=(32, 2))
        check("HDF5", lambda: stored, resident=False)

    assert_fits("jit", jitted(start, x, x, weights), start, x, weights, None)
    bem.save(folder / "start", start)
    loaded = fitted(bem.load(folder / "start"), x, x, weights)
    assert_fits("loaded start", loaded, start, x, weights, None)


@pytest.mark.slow
def test_held_out_rows_may_be_a_stream_with_weights_of_its_own(folder):
    weights = np.float32(np.arange(N_ROWS) % 4)
    held_out = uneven(X, weights, [1, 1, 170], np.asarray)
    assert_fits("stream", fitted(START, X, held_out), START, X, None, weights)


# Tables that can be read only once

KINDS = np.where(X[:, 0] > 1.5, "high", "low")
CHANCES = np.float32([[[0.2, 0.8]], [[0.9, 0.1]], [[0.4, 0.6]]])
MIXED = bem.Mixture(
    START.weights,
    bem.Product(
        {
            ("a", "b"): START.components,
            "kind": bem.Categorical(CHANCES, [["high", "low"]]),
        }
    ),
)
MIXED_SCORES = logsumexp(
    support.joint(START, X) + np.log(CHANCES[:, 0, np.int32(KINDS == "low")].T), axis=1
)


def restless():
    """A lazy frame whose rows come in another order each time, and a list of those orders."""
    orders = []

    def rows():
        orders.append(np.random.default_rng(len(orders)).permutation(N_ROWS))
        return pl.DataFrame(named(X) | {"kind": KINDS})[orders[-1]]

    return pl.defer(rows, schema={"a": pl.Float32, "b": pl.Float32, "kind": pl.String}), orders


def test_the_parts_of_a_product_see_one_reading_of_a_lazy_frame_or_a_reader():
    frame, orders = restless()
    assert_close(MIXED.log_prob(frame), MIXED_SCORES[orders[0]], 1e-5)
    assert_close(MIXED.log_prob(bem.prepare(MIXED, frame)), MIXED_SCORES[orders[1]], 1e-5)
    assert_close(MIXED.log_prob(bem.Stream(lambda: [frame])), MIXED_SCORES[orders[2]], 1e-5)
    reader = pa.table(named(X) | {"kind": KINDS}).to_reader(70)
    assert_close(MIXED.log_prob(reader), MIXED_SCORES, 1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda frame: bem.init(bem.Product, frame, 3),
        lambda frame: bem.fit(MIXED, frame, bem.EM()),
        lambda frame: bem.fit_restarts(
            bem.Product, frame, 3, n_restarts=2, key=KEY, solver=bem.EM()
        ),
    ],
    ids=["init", "fit", "fit_restarts"],
)
@pytest.mark.slow
def test_a_lazy_frame_is_collected_once_in_a_call(call):
    frame, orders = restless()
    jax.eval_shape(lambda: call(frame))
    assert len(orders) == 1


# Rows prepared for another model


def by_name(*columns):
    components = START.components
    return bem.Mixture(
        START.weights, bem.DiagonalGaussian(components.mean, components.variance, columns=columns)
    )


@pytest.mark.quick
def test_rows_prepared_for_other_columns_are_read_by_name():
    frame, swapped = pd.DataFrame(named(X)), X[:, ::-1]
    rows = bem.prepare(by_name("b", "a"), frame)
    assert_close(rows.values, swapped, 0)
    streamed = bem.prepare(by_name("b", "a"), bem.Stream(lambda: [frame[:7], frame[7:]]))
    for data in (rows, streamed):
        model = by_name("a", "b")
        assert_close(model.log_prob(data), logsumexp(support.joint(START, X), axis=1), 1e-5)
        assert_close(bem.e_step(model, data)[1], support.objective(START, X), 1e-5)
        with pytest.raises(ValueError, match="no column 'c'"):
            bem.fit(by_name("a", "c"), data)


def test_rows_prepared_for_other_categories_keep_their_labels():
    chances = CHANCES[..., ::-1]
    parts = {"kind": bem.Categorical(chances, [["low", "high"]]), ("a", "b"): START.components}
    rows = bem.prepare(MIXED, pd.DataFrame(named(X) | {"kind": KINDS}))
    assert_close(bem.Mixture(START.weights, bem.Product(parts)).log_prob(rows), MIXED_SCORES, 1e-5)


def test_rows_prepared_for_another_family_are_checked_again():
    counts, rates = np.float32(np.arange(2 * N_ROWS).reshape(-1, 2) % 7), np.float32([[2, 3]])
    poisson = bem.Mixture([1.0], bem.Poisson(rates))
    wanted = stats.poisson(rates).logpmf(counts).sum(axis=1)
    assert_close(poisson.log_prob(bem.prepare(START, counts)), wanted, 1e-5)
    counts[41, 1] = 2.5
    for call in (poisson.log_prob, lambda rows: bem.fit(poisson, rows)):
        with pytest.raises(ValueError, match=r"2\.5 at row 41, column 1"):
            call(bem.prepare(START, counts))
    counts[41, 1] = np.nan
    lenient = bem.Mixture([1.0], bem.Poisson(rates, missing=True))
    with pytest.raises(ValueError, match="nan at row 41, column 1"):
        bem.fit(poisson, bem.prepare(lenient, counts))


# Values that float32 would round

# Three bursts of a few seconds. Only the first, at 0, is resolved by float32.
TIMES = np.c_[support.clusters([0, 1.6e9, 1.8e9], N_ROWS, sd=4, dtype=float)[0], X[:, 1]]
BURSTS = np.c_[[0, 1.6e9, 1.8e9], np.zeros(3)]
TOO_COARSE = r"Column 0 .*offset.*jax_enable_x64"


@pytest.mark.parametrize(
    "make",
    [
        lambda start: bem.prepare(start, TIMES),
        lambda start: bem.prepare(by_name("a", "b"), pd.DataFrame(named(TIMES))),
        lambda start: bem.prepare(start, TIMES.astype(np.int64)),
        lambda start: uneven(TIMES, None, [100, 200], np.asarray),
        lambda start: bem.prepare(start, uneven(TIMES, None, [100, 200], np.asarray)),
    ],
    ids=["prepared", "for another model", "integers", "late in a stream", "prepared stream"],
)
def test_timestamps_are_refused_by_every_way_in(make):
    broad, narrow = (mixture(bem.DiagonalGaussian, BURSTS, variance) for variance in (1e12, 16))
    data = make(broad)
    with pytest.raises(ValueError, match=TOO_COARSE):
        fitted(broad, data, X)
    with pytest.raises(ValueError, match=TOO_COARSE):
        narrow.log_prob(data)


def test_rows_that_were_rounded_when_prepared_are_not_taken_for_float64():
    rows = bem.prepare(mixture(bem.DiagonalGaussian, BURSTS, 1e12), TIMES)
    exact = bem.prepare(START, np.float64(X))
    with jax.enable_x64(True):
        model = mixture(bem.DiagonalGaussian, BURSTS, 16, dtype=float)
        with pytest.raises(ValueError, match=r"rounded to float32.*[Pp]repare"):
            model.log_prob(rows)
        assert bem.prepare(model, exact).dtype == np.float64


def test_a_float64_model_that_float32_would_blur_is_refused_without_x64(tmp_path):
    with jax.enable_x64(True):
        bem.save(tmp_path / "model", mixture(bem.DiagonalGaussian, BURSTS + 37, 16, dtype=float))
    model = bem.load(tmp_path / "model")
    for call in (
        lambda: model.log_prob(TIMES + 37),
        lambda: model.log_prob(np.float32(TIMES)),
        lambda: bem.condition(model, {0: 1.6e9 + 40}),
    ):
        with pytest.raises(ValueError, match=TOO_COARSE):
            call()
