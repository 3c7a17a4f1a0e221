"""Nothing that outlives a call shares memory with the caller."""

import jax
import numpy as np
import pandas as pd
import pytest

import blockem_jax as bem
from blockem_jax.data import arrays
from tests.support import assert_close, overlapping, parameters, textbook_em

START, X = overlapping(bem.DiagonalGaussian, 900)
ONES, HALVES = np.ones((2, 2)), np.full((2, 2), 0.5)
EYES = np.tile(np.eye(2), (2, 1, 1))


def lent(values, dtype=np.float32):
    """A copy at an address where a CPU device would use it as it lies."""
    values = np.asarray(values, dtype)
    raw = np.empty(values.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(dtype).reshape(values.shape)
    copy[...] = values
    return copy


def assert_owns(made, *given):
    before = jax.tree.map(np.array, made)
    for array in given:
        array += 1
    assert_close(made, before, 0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (bem.Gaussian, (ONES, EYES)),
        (bem.DiagonalGaussian, (ONES, ONES)),
        (bem.SphericalGaussian, (ONES, ONES[0])),
        (bem.StudentT, (ONES, EYES, 4 * ONES[0])),
        (bem.Laplace, (ONES, ONES)),
        (bem.Gamma, (ONES, ONES)),
        (bem.Poisson, (ONES,)),
        (bem.Exponential, (ONES,)),
        (bem.Bernoulli, (HALVES,)),
        (bem.Binomial, (HALVES,)),
        (bem.Multinomial, (HALVES,)),
        (bem.Categorical, (HALVES[:, None],)),
        (bem.LinearRegression, (ONES, ONES[0], ONES[0])),
        (bem.Dirichlet, (2 * ONES[0],)),
        (bem.Beta, (2 * ONES, 2 * ONES)),
        (bem.GammaPrior, (2 * ONES, ONES)),
        (bem.NormalInverseGamma, (ONES, ONES, 2 * ONES, ONES)),
        (bem.NormalInverseWishart, (ONES, ONES[0], 3 * ONES[0], EYES)),
        (lambda weights: bem.Mixture(weights, bem.Poisson(ONES)), (HALVES[0],)),
        (lambda floor: bem.DiagonalGaussian(ONES, ONES, min_variance=floor), (HALVES,)),
    ],
)
def test_a_constructor_copies_its_arrays(make, arguments):
    given = list(map(lent, arguments))
    assert_owns(make(*given), *given)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: pd.DataFrame(x, copy=False)])
def test_prepared_rows_are_a_copy(wrap):
    given = lent(X), lent(np.ones(900)), lent(np.zeros(900), np.int32)
    assert_owns(bem.prepare(START, wrap(given[0]), *given[1:]), *given)


@pytest.mark.parametrize(
    "laid_out",
    [lent, lambda x: lent(np.append(0, x))[1:].reshape(x.shape), np.asfortranarray, np.float64],
    ids=["aligned", "not aligned", "by columns", "float64"],
)
def test_large_rows_arrive_whole_however_they_lie(laid_out):
    x = np.resize(X, (140_000, 2))
    given = laid_out(x)
    assert_close(arrays.on_device(given), x, 0)
    rows = bem.prepare(START, given)
    assert_close(rows.values, x, 0)
    assert_owns(rows.values, given)


@pytest.mark.parametrize("dim", [4, 80_000])
def test_a_priors_copy_keeps_its_mask_and_is_refused(dim):
    shape = np.ma.masked_equal(np.arange(1.0, 2 * dim + 1).reshape(2, dim), 2)
    with pytest.raises(ValueError, match=r"GammaPrior\.shape has masked cells"):
        bem.Poisson(np.ones((2, dim)), prior=bem.GammaPrior(shape, 1.0))


def test_prepared_rows_keep_their_own_copy_of_what_was_rounded():
    x = lent(X, float)
    assert_owns(bem.prepare(START, x), x)


def test_a_loaded_model_is_apart_from_its_file(tmp_path):
    path = tmp_path / "model"
    bem.save(path, START)
    model = bem.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(model, START, 0)


def test_online_updates_may_refill_one_buffer():
    online, buffer = bem.OnlineEM(window=1), lent(X[:300])
    state, wanted = online.init(START, buffer), START
    chunks = np.random.default_rng(0).permutation(X).reshape(3, 300, 2)
    for chunk in chunks:
        buffer[:] = chunk
        state = online.update(state, buffer)
        buffer[:] = 1e3  # perhaps while the device is still at work
    for chunk in chunks:
        wanted = textbook_em(wanted, chunk, 1)
    assert_close(parameters(state.model), parameters(wanted), 1e-5)


def test_edits_between_rounds_do_not_reach_a_fit():
    wanted, x = parameters(textbook_em(START, X, 3)), lent(X)
    result = bem.fit(START, x, bem.EM(), max_rounds=3, tol=None, callback=lambda _: x.fill(7))
    assert_close(parameters(result.model), wanted, 1e-5)

    x = lent(X)
    models = bem.iterates(START, x)
    x.fill(7)
    assert_close(parameters([next(models) for _ in range(4)][-1]), wanted, 1e-5)
