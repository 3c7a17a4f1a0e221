"""Input that must be refused with its cause, and input that must simply work."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import blockem_jax as bem
from tests import support
from tests.support import KEY, assert_close, fit_from_scratch, mixture

X = np.round(support.clusters([20, 40], 400, sd=3)[0])
START = mixture(bem.DiagonalGaussian, [18, 45], 20.0)
WIDE = mixture(bem.Gaussian, [[0, 0], [1, 1]])
ENTRIES = {
    "init": lambda x: bem.init(bem.Gaussian, x, 2, key=KEY),
    "fit": lambda x: bem.fit(WIDE, x),
    "log_prob": WIDE.log_prob,
}


def with_cell(value):
    x = np.random.default_rng(0).normal(size=(400, 2))
    x[[12, 300], 1] = value
    return x


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((0, 2)), "0 rows"),
        (np.zeros((5, 2, 2)), r"\(5, 2, 2\)"),
        ([["a", "b"]] * 4, "real numbers"),
        (np.array([[1, "2"]] * 4, object), "real numbers"),
        (np.ones((4, 2), complex), "complex128"),
        (np.zeros((4, 2), "datetime64[s]"), "datetime64"),
        ([[1, 2], [3]], "rectangular"),
        (scipy.sparse.csr_array(np.eye(2)), "dense"),
        (np.ma.masked_equal(np.eye(2), 0), "masked"),
        (with_cell(np.nan), "nan at row 12, column 1"),
        (with_cell(-np.inf), "-inf at row 12, column 1"),
        (with_cell(1e30), r"1e\+30 at row 12, column 1.*rescale"),
        (with_cell(1e300), r"1e\+300 at row 12, column 1.*rescale"),
    ],
)
def test_bad_data(entry, x, message):
    if entry == "log_prob" and message.startswith("nan"):  # a hole, which scoring marginalises
        assert np.isfinite(ENTRIES[entry](x)).all()
        return
    with pytest.raises((TypeError, ValueError), match=message):
        ENTRIES[entry](x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bem.init(bem.Gaussian, X[:3], 5, key=KEY), "3 rows, fewer than n_components, 5"),
        (lambda: bem.fit(START, X[:1]), "1 rows, but this model needs at least 2"),
        (lambda: bem.init(bem.Gaussian, X, 0, key=KEY), "n_components is 0"),
        (lambda: bem.init("full", X, 2, key=KEY), "class such as Gaussian"),
        (lambda: bem.fit(WIDE, X), "1 columns .* the model has 2"),
        (lambda: WIDE.predict(np.zeros((4, 3))), "3 columns .* the model has 2"),
        (lambda: bem.Gaussian(np.zeros((2, 3)), np.ones((2, 3))), r"must have shape \(2, 3, 3\)"),
        (lambda: bem.fit(bem.Mixture([1.0], START.components), X), "there are 2 components"),
        (
            lambda: bem.fit(bem.Mixture([0.5, 0.5], bem.DiagonalGaussian([0, 1], [1, 1])), X),
            r"\(components, 1\)",
        ),
    ],
)
def test_bad_sizes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


BAD_WEIGHTS = [
    (np.where(np.arange(400) == 9, -1, 1), "-1.0 at row 9"),
    (np.where(np.arange(400) == 9, np.nan, 1), "nan at row 9"),
    (np.zeros(400), "adds up to 0"),
]
BAD_STARTS = [
    (mixture(bem.Gaussian, [[0, 0], [1, 1]], weights=[0.5, 0.6]), "do not add up to 1"),
    (mixture(bem.Gaussian, [[0, 0], [1, 1]], weights=[1.5, -0.5]), "component 1 is negative"),
    (mixture(bem.Gaussian, [[0, 0], [np.nan, 1]]), "mean is not finite at index 1"),
    (mixture(bem.Gaussian, [[0, 0], [1, 1]], 0.0), "variance of component 0 is not positive"),
    (
        bem.Mixture([0.5, 0.5], bem.Gaussian(np.eye(2), [np.eye(2), [[1, 2], [2, 1]]])),
        "1 is not positive definite",
    ),
    (
        bem.Mixture([0.5, 0.5], bem.Gaussian(np.eye(2), [np.eye(2), [[1, 0.5], [0, 1]]])),
        "1 is not symmetric",
    ),
]


@pytest.mark.parametrize(
    ("weights", "message"), [*BAD_WEIGHTS, (np.ones(7), r"\(7,\), but the data has 400")]
)
def test_bad_sample_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        bem.fit(START, X, sample_weight=weights)
    with pytest.raises(ValueError, match=message):
        bem.init(bem.DiagonalGaussian, X, 2, key=KEY, sample_weight=weights)


@pytest.mark.parametrize(("start", "message"), BAD_STARTS)
def test_bad_starts(start, message):
    for call in (lambda x: bem.fit(start, x, bem.EM()), start.predict):
        with pytest.raises(ValueError, match=message):
            call(with_cell(0))


def test_bad_values_under_a_transform_give_a_status_and_finite_parameters():
    run = jax.jit(
        lambda start, x, weights, tol: bem.fit(start, x, bem.EM(), sample_weight=weights, tol=tol)
    )
    x, ones = with_cell(0), np.ones(400)
    cases = [(WIDE, x, np.float64(weights), 1.0) for weights, _ in BAD_WEIGHTS]
    cases += [(start, x, ones, 1.0) for start, _ in BAD_STARTS]
    for case in [*cases, (WIDE, with_cell(np.nan), ones, 1.0), (WIDE, x, ones, -1.0)]:
        result = run(*case)
        assert result.status == bem.Status.INVALID_INPUT
        support.assert_finite(result.model)
    assert run(WIDE, x, ones, 1.0).status == bem.Status.CONVERGED
    labels = jax.jit(WIDE.predict)(with_cell(np.nan))
    assert np.flatnonzero(labels == -1).tolist() == [12, 300]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert",
    [
        *(
            lambda x, kind=kind: x.astype(kind)
            for kind in (np.uint8, np.int64, np.float16, ">f4", object)
        ),
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: x.tolist(),
        lambda x: x[:, 0],
        lambda x: np.asfortranarray(np.c_[x, x])[:, :1],
        read_only,
    ],
)
def test_every_form_of_the_same_numbers_gives_the_same_fit(convert):
    got, wanted = (fit_from_scratch(bem.DiagonalGaussian, x, 2).model for x in (convert(X), X))
    assert got.components.mean.dtype == np.float32
    assert_close(got, wanted, 0)


@pytest.mark.parametrize("kind", [np.float64, np.int64])
@pytest.mark.parametrize(
    "gap", [40, 1e7], ids=["narrow column", "narrow clusters in a wide column"]
)
def test_timestamps_are_never_fitted_after_rounding(kind, gap):
    x, _ = support.clusters([1.7e9, 1.7e9 + gap], 400, sd=5, dtype=kind)
    with pytest.raises(ValueError, match=r"Column 0 .*offset.*jax_enable_x64"):
        fit_from_scratch(bem.DiagonalGaussian, x, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_timestamps_fit_in_float64_and_float32_stays_float32():
    x, _ = support.clusters([1.7e9, 1.7e9 + 1e7], 400, sd=5, dtype=np.float64)
    variance = fit_from_scratch(bem.DiagonalGaussian, x, 2).model.components.variance
    assert_close(np.sort(variance[:, 0]), np.sort([x[:200].var(), x[200:].var()]), 1e-6)
    for solver in (None, bem.BlockEM(policy=bem.Bandit()), bem.WindowEM(4)):
        result = jax.eval_shape(lambda solver=solver: fit_from_scratch(bem.Gaussian, X, 2, solver))
        assert {leaf.dtype for leaf in jax.tree.leaves((result.model, result.objective))} == {
            np.dtype(np.float32)
        }


def test_harmless_rounding_is_accepted():
    x, _ = support.clusters([1e5, 1e5 + 20], 400, dtype=np.float64)
    assert_close(
        fit_from_scratch(bem.DiagonalGaussian, x, 2).model.components.variance,
        np.ones((2, 1)),
        0.15,
    )


def test_a_request_too_large_for_memory_is_refused_quickly():
    began = time.perf_counter()
    with pytest.raises(
        ValueError, match=r"100,000 columns needs about [\d,.]+ GiB.*DiagonalGaussian"
    ):
        bem.init(bem.Gaussian, np.zeros((10, 100_000), np.float32), 2, key=KEY)
    assert time.perf_counter() - began < 20
