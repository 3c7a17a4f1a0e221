"""Fits from data that is read in chunks."""

import itertools
import math
import signal
import sqlite3
import threading
from contextlib import closing

import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from jax._src import xla_bridge
from jax.experimental import io_callback
from scipy.special import logsumexp

import blockem_jax as bem
from blockem_jax.data import streams
from blockem_jax.numerics import hardware
from blockem_jax.programs import hosting
from tests.support import (
    KEY,
    TRIANGLE,
    assert_close,
    clusters,
    compilations,
    failing_fit,
    joint,
    objective,
    overlapping,
    parameters,
    slow,
    textbook_em,
)

START, SORTED = overlapping(bem.DiagonalGaussian, 60_000)
X = np.random.default_rng(0).permutation(SORTED)
TEN = {"max_rounds": 10, "tol": None}


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(hardware, "_CPU_PIECE_BYTES", 2**16)
    monkeypatch.setattr(hardware, "_ACCELERATOR_PIECE_BYTES", 2**16)
    monkeypatch.setattr(streams, "_LEAST_STREAMED_BYTES", 2**16)


@pytest.fixture(scope="module")
def in_memory():
    return bem.fit(START, X, bem.EM(), **TEN)


@pytest.fixture(scope="module")
def maximum():
    return bem.fit(START, X, bem.EM(), tol=1e-7).objective


def ragged(x, seed=0):
    cuts = np.sort(np.r_[0, np.random.default_rng(seed).integers(len(x), size=30)])
    return bem.Stream(lambda: iter(np.split(x, cuts)))


def stored(kind, x, folder):
    if kind == "memmap":
        np.save(folder / "x.npy", x)
        return np.load(folder / "x.npy", mmap_mode="r")
    if kind == "hdf5":
        return h5py.File(folder / "x.h5", "w").create_dataset("x", data=x, chunks=(100, 2))
    if kind == "zarr":
        return zarr.create_array(folder / "x.zarr", data=x, chunks=(5000, 2))
    if kind == "parquet":
        pq.write_table(pa.table({"a": x[:, 0], "b": x[:, 1]}), folder / "x.parquet")
        return bem.Stream(lambda: pq.ParquetFile(folder / "x.parquet").iter_batches(7000))
    return bem.Stream(lambda: (jax.numpy.asarray(part) + 0 for part in np.split(x, 6)))


@pytest.mark.parametrize("kind", ["memmap", *map(slow, ["hdf5", "zarr", "parquet", "jax"])])
def test_every_source_gives_the_fit_and_scores_of_memory(kind, tmp_path, in_memory):
    source = stored(kind, X, tmp_path)
    assert not bem.prepare(START, source).source.is_resident
    result = bem.fit(START, source, bem.EM(), **TEN)
    assert_close(
        (result.model, result.history.objective),
        (in_memory.model, in_memory.history.objective),
        1e-5,
    )
    assert_close(START.log_prob(source), START.log_prob(X), 1e-5)


def test_other_chunk_sizes_compile_nothing(in_memory):
    bem.fit(START, ragged(X), bem.EM(), **TEN)
    with compilations() as names:
        model = bem.fit(START, ragged(X, 1), bem.EM(), **TEN).model
    assert not names
    assert_close(model, in_memory.model, 1e-5)


def test_a_stream_of_an_array_is_not_scored_as_one_row():
    assert_close(START.log_prob(bem.Stream.of(X)), logsumexp(joint(START, X), axis=1), 1e-5)


def assert_streams(stream):
    """That `stream`, whose rows are those of `X`, is fitted and scored as they are."""
    result = bem.fit(START, stream, bem.EM(), max_rounds=2, tol=None)
    assert_close(parameters(result.model), parameters(textbook_em(START, X, 2)), 1e-5)
    assert_close(START.log_prob(stream), logsumexp(joint(START, X), axis=1), 1e-5)


@pytest.mark.parametrize("size", [3000, 20_000], ids=["smaller than a piece", "larger"])
def test_a_source_may_refill_one_buffer(size):
    buffer = np.empty((size, 2), np.float32)

    def refilling():
        for chunk in X.reshape(-1, size, 2):
            buffer[:] = chunk
            yield buffer
        buffer[:] = np.nan

    assert_streams(bem.Stream(refilling))


def test_a_source_is_read_in_the_thread_that_opened_it():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table chunks (cells blob)")
        database.executemany("insert into chunks values (?)", zip(map(bytes, np.split(X, 12))))

        def read():
            for (cells,) in database.execute("select cells from chunks order by rowid"):
                yield np.frombuffer(cells, np.float32).reshape(-1, 2)

        assert_streams(bem.Stream(read))


@pytest.mark.quick
def test_a_stream_needs_no_cpu_backend(monkeypatch):
    """As under JAX_PLATFORMS=cuda, where JAX's own callbacks fail."""
    real = xla_bridge.local_devices

    def local_devices(process_index=None, backend=None, host_id=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return real(process_index, backend, host_id)

    for module in (xla_bridge, jax):
        monkeypatch.setattr(module, "local_devices", local_devices)
    with pytest.raises(RuntimeError, match="local CPU device"):
        io_callback(lambda: None, None)
    assert_streams(ragged(X))


@pytest.mark.parametrize("piece", [1, 4, 8], ids=["first", "middle", "last"])
def test_ctrl_c_while_the_program_takes_a_piece_returns_the_last_model(piece, monkeypatch):
    """The signal is sent from within the compiled program, in the third round."""
    rounds, pieces, as_words = [], itertools.count(1), hosting._as_words

    def interrupting(leaf):
        if len(rounds) == 2 and leaf.ndim == 2 and next(pieces) == piece:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return as_words(leaf)

    monkeypatch.setattr(hosting, "_as_words", interrupting)
    rows = bem.prepare(START, ragged(X))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        result = failing_fit(START, rows, bem.EM(), callback=rounds.append, **TEN)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert result.status == bem.Status.INTERRUPTED
    assert_close(parameters(result.model), parameters(textbook_em(START, X, 2)), 1e-5)
    assert_streams(rows)


@pytest.mark.slow
def test_weights_labels_and_a_family_that_rereads():
    rng = np.random.default_rng(0)
    x, weights, labels = X[:9000], rng.integers(3, size=9000), rng.choice([-1] * 99 + [0], 9000)
    weights[:5000] = 0
    start = bem.Mixture(START.weights, bem.Laplace(START.components.mean, np.ones((3, 2))))
    parts = [np.split(own, [10, 4000]) for own in (x, weights, labels)]
    stream = bem.Stream(lambda: map(bem.Chunk, *parts))
    wanted = bem.fit(
        start, x, bem.EM(), sample_weight=weights, labels=labels, max_rounds=3, tol=None
    )
    assert_close(bem.fit(start, stream, bem.EM(), max_rounds=3, tol=None).model, wanted.model, 1e-4)
    windowed = bem.fit(start, stream, bem.WindowEM(4, 4), max_rounds=3, tol=None)
    assert windowed.objective > wanted.objective - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [None, bem.Squarem(), bem.WindowEM()], ids=lambda s: type(s).__name__
)
@pytest.mark.parametrize("kind", ["memmap", "stream"])
def test_a_sorted_file_gives_a_good_start_and_fit(kind, solver, tmp_path, maximum):
    source = ragged(SORTED) if kind == "stream" else stored(kind, SORTED, tmp_path)
    start = bem.init(bem.DiagonalGaussian, source, 3, key=KEY)
    assert objective(start, X) > maximum - 0.02
    result = bem.fit(start, source, solver)
    assert result.status == bem.Status.CONVERGED
    assert result.objective > maximum - 1e-4


@pytest.mark.slow
def test_a_short_window_on_a_sorted_stream_says_that_it_went_astray(maximum):
    result = failing_fit(START, ragged(SORTED), bem.WindowEM(30, 2), match="sorted")
    assert result.status == bem.Status.NOT_STATIONARY
    assert result.objective < maximum - 1e-3


@pytest.mark.slow
def test_an_endless_stream_is_read_on_and_on():
    seeds = itertools.count()

    def forever():
        return (
            np.random.default_rng(n).permutation(clusters(TRIANGLE, 999, seed=n)[0]) for n in seeds
        )

    start = bem.init(bem.DiagonalGaussian, bem.Stream(forever, endless=True, epoch_rows=20_000), 3)
    stream = bem.Stream(forever, epoch_rows=20_000)
    result = bem.fit(start, stream, bem.WindowEM(math.inf, 4), **TEN)
    assert_close(np.sort(result.model.components.mean, axis=0), np.sort(TRIANGLE, axis=0), 0.06)
    assert 200 < next(seeds) < 400
    with pytest.raises(ValueError, match="whole passes"):
        bem.fit(start, bem.Stream(forever, endless=True, epoch_rows=20_000), bem.EM())


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [(1, -0.5, r"sample_weight is -0\.5 at row"), (1, np.inf, "is inf"), (0, np.nan, "has nan")],
)
def test_every_chunk_of_an_endless_stream_is_checked(part, value, message):
    numbers = itertools.count()

    def forever():
        for number in numbers:
            chunk = bem.Chunk(X[:500].copy(), np.ones(500))
            if number == 40:
                chunk[part][123] = value
            yield chunk

    stream = bem.Stream(forever, endless=True, epoch_rows=2000)
    with pytest.raises(ValueError, match=message) as caught:
        bem.fit(START, stream, bem.WindowEM(2, 2), max_rounds=20, tol=None)
    assert objective(caught.value.model, X[:500]) > objective(START, X[:500])


@pytest.mark.parametrize("error", [OSError("disk gone"), KeyboardInterrupt()], ids=repr)
def test_a_failing_source_leaves_the_last_good_model(error):
    epochs = itertools.count()

    def failing():
        yield X[:30_000]
        if next(epochs) == 6:  # two to prepare, one to score the start, and three rounds
            raise error
        yield X[30_000:]

    if isinstance(error, OSError):
        with pytest.raises(OSError, match="disk gone") as caught:
            bem.fit(START, bem.Stream(failing), bem.EM())
        model = caught.value.model
        assert_close(model, bem.fit(START, X, bem.EM(), max_rounds=3, tol=None).model, 1e-5)
    else:
        result = failing_fit(START, bem.Stream(failing), bem.EM())
        assert result.status == bem.Status.INTERRUPTED
        assert result.objective > objective(START, X)


def test_bad_streams_are_named():
    once = iter(np.split(X, 4))
    with pytest.raises(ValueError, match="60,000 rows in its first epoch, but 0 in a later"):
        bem.fit(START, bem.Stream(lambda: once))
    growing = itertools.count(3)
    with pytest.raises(ValueError, match="but more in a later"):
        bem.fit(START, bem.Stream(lambda: [X[:20_000]] * next(growing)))
    with pytest.raises(TypeError, match=r"Stream\(lambda"):
        bem.Stream(once)
    with pytest.raises(ValueError, match="gave no rows"):
        bem.fit(START, bem.Stream(list))
    with pytest.raises(ValueError, match="starts at row 60,000"):
        bem.fit(START, bem.Stream(lambda: [X, X[:, :1]]))
    holed = np.where(np.arange(60_000)[:, None] == 41_234, np.nan, X)
    with pytest.raises(ValueError, match="nan at row 41234, column 0"):
        bem.fit(START, ragged(holed))
    with pytest.raises(ValueError, match="a stream does not allow"):
        bem.fit(START, ragged(X), bem.BlockEM())
    with pytest.raises(TypeError, match="needs the host loop"):
        jax.jit(lambda start: bem.fit(start, ragged(X)))(START)


@pytest.mark.slow
def test_online_updates_in_a_scan_are_an_epoch_of_window_em_and_skip_bad_chunks():
    online, chunks = bem.OnlineEM(window=3), X.reshape(30, 2000, 2)
    holed = np.insert(chunks, 7, np.nan, axis=0)
    state, _ = jax.lax.scan(
        lambda state, chunk: (online.update(state, chunk), None),
        online.init(START, chunks[0]),
        holed,
    )
    solver = bem.WindowEM(30, 3, shuffle=False, estimate="window")
    assert_close(state.model, bem.fit(START, X, solver, max_rounds=1, tol=None).model, 1e-4)
    assert (state.updates, state.skipped) == (30, 1)
    with pytest.raises(ValueError, match="nan at row 0"):
        online.update(state, holed[7])


@pytest.mark.slow
def test_a_stream_of_tables_sorted_by_category():
    table = pa.table({"x": SORTED[::100, 0], "kind": np.repeat(["c", "a", "b"], 200)})
    stream = bem.Stream(lambda: table.to_batches(90))
    start = bem.init(bem.Product, stream, 3)
    assert start.components["kind"].categories == (("a", "b", "c"),)
    assert_close(
        bem.fit(start, stream, bem.EM(), **TEN).model,
        bem.fit(start, table, bem.EM(), **TEN).model,
        1e-4,
    )


@pytest.mark.slow
def test_float64_reaches_the_threads_that_read(x64):
    x = np.float64(X) + 1e-9
    streamed, wanted = (bem.fit(START, data, bem.EM(), **TEN).model for data in (ragged(x), x))
    assert_close(streamed, wanted, 1e-12)
