"""What can be checked for a GPU without one."""

import re

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.data.tiles import Layout
from blockem_jax.numerics import hardware, products
from blockem_jax.programs import calls
from blockem_jax.programs.staging import Branch, with_only
from tests.chains import MEANS, as_peer, chain, simulated
from tests.saved_models import every_part
from tests.support import KEY, finish, launch, mixture, slow


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


def table(*shape, n_rows=5_000_000):
    return jax.ShapeDtypeStruct((n_rows, *shape), np.float32)


def fits():
    columns = {name: table(1) for name in "cdefghijkn"} | {
        name: table(2) for name in ("a, b", "l", "m")
    }
    return {
        "start and default solver": (
            lambda x: bem.fit(bem.init(bem.Gaussian, x, 32, key=KEY), x),
            table(16),
        ),
        "every family": (lambda x: bem.fit(every_part(), x, bem.EM()), columns),
        "block EM with missing values": (
            lambda x: bem.fit(bem.init(bem.Gaussian, x, 16, missing=True), x, bem.BlockEM()),
            table(9),
        ),
        "spectrum": (
            lambda x: bem.fit(sfs.Spectrum.uniform((9, 7)), x, bem.WindowEM()),
            (table(9), table(7)),
        ),
    }


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("name", [name if "default" in name else slow(name) for name in fits()])
def test_every_product_states_its_precision_and_nothing_returns_to_the_host(name):
    fit, data = fits()[name]
    text = jax.jit(lambda x: fit(x).model).trace(data).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", text)


def predicates(jaxpr):
    """How many a GPU must copy to the host, at the least. A loop of known length needs none."""

    def of(equation):
        if equation.primitive.name in ("cond", "while"):
            return 1
        within = sum(predicates(own) for own in equation.params.values() if hasattr(own, "eqns"))
        return within * equation.params.get("length", 1)

    return sum(map(of, jaxpr.eqns))


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(
    ("solver", "direct", "traced"),
    [
        (bem.EM(), 0, 3),
        slow(bem.Auto(), 2, 5),
        slow(bem.BlockEM(), 5, 7),
        slow(bem.WindowEM(32, 4), 0, 65),
    ],
)
def test_a_round_waits_for_few_predicates(solver, direct, traced):
    model = mixture(bem.Gaussian, np.zeros((32, 4)))
    rows, state = (jax.eval_shape(call, model, table(4)) for call in (bem.prepare, solver.init))

    def count(branches):
        def one_round(state, rows):
            return with_only(branches, lambda: solver.propose(state, rows.bare())[0])

        return predicates(jax.make_jaxpr(one_round)(state, rows).jaxpr)

    assert (count(0), count(Branch.ALL)) == (direct, traced)


@pytest.mark.slow
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_its_one_branch_both_floors_and_fills_a_covariance():
    x = np.random.default_rng(0).normal(size=(600, 3)) * [1, 0.01, 1]
    x[:300, 2], x[300:, 0] = x[:300, 0], x[300:, 0] + 50
    means = [[0, 0, 0], [50, 0, 0]]
    start = bem.Mixture([0.5, 0.5], bem.Gaussian(means, [np.eye(3)] * 2, [0, 0.04, 0]))
    fit = jax.jit(lambda x: bem.fit(start, x, bem.EM(), max_rounds=2, tol=None).model)
    found = np.float64(fit(x).components.covariance)
    np.testing.assert_allclose(found[:, 1, 1], 0.04, rtol=1e-2)
    assert np.linalg.eigvalsh(found).min() > 0
    np.testing.assert_allclose(found[1, ::2, ::2], np.cov(x[300:, ::2].T, ddof=0), atol=1e-3)


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_tiles_are_few_and_large():
    model = mixture(bem.DiagonalGaussian, np.zeros((1024, 128)))
    rows = jax.eval_shape(bem.prepare, model, table(128, n_rows=1_000_000))
    runs, per_run, size = Layout.of(len(rows), (257 + 2 * 1024) * rows.dtype.itemsize)
    assert runs * per_run <= 10
    assert size >= 100_000


@pytest.mark.slow
def test_the_gpu_check_runs_in_its_small_mode():
    table = finish(launch("benchmarks.gpu_check", "--small"))
    assert table.count("| ok |") == 4
    assert all(stage in table for stage in ("same bits", "floor", "times ours"))


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("multiply", [products.linear_scores, products.inner_products])
def test_products_of_bfloat16_parts_and_their_gradients_keep_float32s_digits(multiply, monkeypatch):
    monkeypatch.setattr(hardware, "has_tensor_cores", lambda: True)
    rng, is_inner = np.random.default_rng(0), multiply is products.inner_products
    a, b = (
        np.float32(rng.lognormal(size=shape) * 10.0 ** rng.integers(-9, 9, (shape[0], 1)))
        for shape in ((97, 2051 if is_inner else 101), (101, 2051))
    )
    a *= rng.random(a.shape) < 4 / a.shape[1]  # short sums, whose own rounding hides nothing
    right = np.float64(b.T if is_inner else b)
    assert "bf16" in str(jax.make_jaxpr(multiply)(a, b))
    found, pull = jax.jit(lambda a: jax.vjp(lambda a: multiply(a, b), a))(a)
    # Tensor cores round each addition down, where a CPU rounds it to the nearest.
    rtol = 4e-7 if jax.default_backend() == "cpu" else 8e-7
    np.testing.assert_allclose(found, a @ right, rtol=rtol)
    weights = np.float32(rng.random(found.shape))
    np.testing.assert_allclose(pull(weights)[0], weights @ right.T, rtol=3e-6)


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_rounded_shares_leave_a_narrow_spread_its_digits(monkeypatch):
    monkeypatch.setattr(hardware, "has_tensor_cores", lambda: True)
    shares = np.random.default_rng(0).random((96, 3), np.float32)
    powers = np.float32([[30, 31, 32]]) ** (np.arange(96, dtype=np.float32)[:, None] % 3)
    count, first, second = np.float64(products.inner_products(shares, powers, True)).T[:3]
    wanted = [np.cov(powers[1], aweights=own, ddof=0) for own in shares]
    np.testing.assert_allclose(second / count - (first / count) ** 2, wanted, atol=4e-4)


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("length", [5, 2048, 3001])
def test_sums_along_a_tile_go_by_chunks(length):
    a, b = np.random.default_rng(0).random((2, 2, 3, length), np.float32)
    for subscripts, left, right in [("kit,kjt->kij", a, b), ("ti,tk...->k...", a[0].T, b.T)]:
        wanted = np.einsum(subscripts, np.float64(left), right)
        np.testing.assert_allclose(products.product(subscripts, left, right), wanted, rtol=2e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("stay", [0.8, 1 - 1e-5])
def test_short_strips_score_a_chain_as_hmmlearn_does(stay):
    transition = np.where(np.eye(3), stay, (1 - stay) / 2)
    model, x = chain(0.02 * MEANS, transition), np.float32(simulated([90_000]))
    np.testing.assert_allclose(model.log_prob(x), as_peer(model).score(x), rtol=1e-6)


@pytest.mark.quick
def test_this_jax_knows_the_options_for_gpus():
    assert jax.jit(lambda x: x + 1, compiler_options=calls._GPU_OPTIONS)(1) == 2
