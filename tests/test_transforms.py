"""The same fit under jit, vmap, scan and export, and what does not recompile."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import Status
from blockem_jax.numerics.products import inner_products
from tests import support
from tests.support import KEY, assert_close, compilations, overlapping, slow

START, X = overlapping(bem.DiagonalGaussian)
SOLVERS = [bem.EM(), bem.BlockEM(0.4), bem.WindowEM(6, 2), bem.Auto()]
every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: type(s).__name__)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_inner_products_have_numpys_values_and_gradients_in_any_lanes(axes):
    rng = np.random.default_rng(0)
    a, b, pull = (np.float32(rng.normal(size=(4, *own))) for own in ((3, 20), (7, 20), (3, 7)))
    given = [own if axis == 0 else own[0] for own, axis in zip((a, b), axes, strict=True)]
    found, back = jax.vjp(jax.vmap(inner_products, axes), *given)
    a, b = map(np.float64, given)
    np.testing.assert_allclose(found, a @ np.swapaxes(b, -1, -2), atol=1e-5)
    for slope, own, axis in zip(back(pull), (pull @ b, pull.swapaxes(1, 2) @ a), axes, strict=True):
        np.testing.assert_allclose(slope, own if axis == 0 else own.sum(0), atol=1e-5)


def test_compilations_are_seen():
    with compilations() as names:
        jax.jit(lambda x: x + 1)(X)
    assert names


@pytest.mark.parametrize(
    "solver", [*map(slow, SOLVERS[:-1]), SOLVERS[-1]], ids=lambda s: type(s).__name__
)
def test_lanes_under_jit_and_vmap_match_the_host_and_fail_alone(solver):
    data = np.stack([X, overlapping(seed=1)[1], X])
    data[2, 5, 1] = np.nan
    results = jax.jit(jax.vmap(lambda x: bem.fit(START, x, solver, max_rounds=400, tol=1e-4)))(data)
    assert (results.status == Status.CONVERGED).tolist() == [True, True, False]
    assert results.status[2] == Status.INVALID_INPUT
    support.assert_finite(results.model)
    for lane in range(2):
        host = bem.fit(START, data[lane], solver, tol=1e-4)
        got = jax.tree.map(lambda leaf, lane=lane: leaf[lane], results)
        assert got.rounds == host.rounds
        assert_close((got.model, got.objective), (host.model, host.objective), 1e-4)
        assert_close(got.history.objective[: host.rounds], host.history.objective, 1e-5)
        assert np.isnan(got.history.objective[host.rounds :]).all()


@pytest.mark.slow
def test_a_fit_can_be_the_body_of_a_scan():
    def refit(model, x):
        result = bem.fit(model, x, bem.EM(), max_rounds=5, tol=None)
        return result.model, result.objective

    data = np.stack([X, overlapping(seed=1)[1]])
    model, _ = jax.lax.scan(refit, START, data)
    assert_close(model, refit(refit(START, data[0])[0], data[1])[0], 1e-5)


@every_solver
@pytest.mark.slow
def test_a_scan_over_the_solvers_step_reproduces_fit(solver):
    state, _ = jax.lax.scan(lambda state, _: solver.step(state, X), solver.init(START, X), length=9)
    assert_close(state.model, bem.fit(START, X, solver, max_rounds=9, tol=None).model, 1e-5)


@pytest.mark.slow
def test_a_scan_over_e_and_m_steps_reproduces_fit_and_is_differentiable():
    def unrolled(weights):
        rows = bem.prepare(START, X, weights)

        def em_round(model, _):
            return bem.m_step(model, bem.e_step(model, rows)[0], rows), None

        return jax.lax.scan(em_round, START, length=4)[0]

    def one_mean(weights):
        model = unrolled(weights)
        return model.components.mean[0, 0], model

    weights, tilt = jnp.ones(len(X)), 0.01 * np.sign(X[:, 0])
    slope, model = jax.grad(one_mean, has_aux=True)(weights)
    ends = [
        bem.fit(START, X, bem.EM(), sample_weight=weights + s * tilt, max_rounds=4, tol=None).model
        for s in (0, 1, -1)
    ]
    assert_close(model, ends[0], 1e-5)
    difference = (ends[1].components.mean - ends[2].components.mean)[0, 0] / 2
    np.testing.assert_allclose(slope @ tilt, difference, rtol=0.01)


@pytest.mark.slow
def test_new_values_compile_nothing_on_the_host():
    def work(seed, tol, budget, rounds):
        x, key = overlapping(seed=seed)[1], jax.random.key(seed)
        start = bem.init(bem.DiagonalGaussian, x, 3, key=key)
        schedule = bem.Schedule(max_skip_rounds=seed + 2, full_refresh_interval=None if seed else 5)
        for solver in (None, bem.EM(), bem.BlockEM(budget, schedule=schedule), bem.WindowEM(6, 2)):
            bem.fit(start, x, solver, tol=tol, key=key, max_rounds=rounds).model.predict(x)
        bem.m_step(start, bem.e_step(start, x)[0], x, mask=np.arange(3) == seed)

    work(0, 1e-3, 0.4, 500)
    with compilations() as names:
        work(1, None, 1, 7)
        work(2, 1e-2, 0.7, 300)
    assert names == []


def test_new_values_retrace_nothing_under_jit():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def objective(start, x, solver, tol, key):
        return bem.fit(start, x, solver, tol=tol, key=key, max_rounds=20).objective

    other, x = support.mixture(bem.DiagonalGaussian, support.TRIANGLE), overlapping(seed=1)[1]
    first = objective(START, X, bem.BlockEM(0.4), 1e-3, KEY)
    assert objective(other, x, bem.BlockEM(1), 1e-6, jax.random.key(1)) != first


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, *SOLVERS[1:3]], ids=lambda s: type(s).__name__)
def test_a_whole_fit_lowers_for_accelerators(solver):
    def whole(key, x):
        result = bem.fit(bem.init(bem.Gaussian, x, 4, key=key), x, solver, max_rounds=50)
        return result.model.components.covariance, result.status, result.collapsed, result.spiked

    x = jax.ShapeDtypeStruct((200_000, 12), jnp.float32)
    text = jax.export.export(jax.jit(whole), platforms=["cuda", "tpu"])(KEY, x).mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("HIGHEST" in line or "algorithm" in line for line in products)


def temporary_mib(function, *shape):
    program = jax.jit(function).lower(jax.ShapeDtypeStruct(shape, jnp.float32)).compile()
    return program.memory_analysis().temp_size_in_bytes / 2**20


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators use far larger tiles")
def test_working_memory_follows_the_tile():
    model = support.mixture(bem.Gaussian, np.random.default_rng(0).normal(size=(64, 32)))
    assert temporary_mib(model.log_prob, 10**6, 32) < 32
    assert temporary_mib(lambda x: bem.e_step(model, x), 10**8, 32) < 32
    assert temporary_mib(lambda x: jax.grad(lambda m: m.log_prob(x).sum())(model), 10**6, 32) < 64


@pytest.mark.slow
def test_repeated_calls_outside_jit_compile_nothing():
    start, x = overlapping(bem.DiagonalGaussian, 300)
    replicates = bem.Bootstrap(
        start, jax.tree.map(lambda a: jnp.stack([a, a]), start), jnp.zeros(2, int)
    )

    def calls(shift):
        bem.condition(start, {0: shift})
        replicates.interval(shift)
        jax.grad(lambda x: bem.fit(start, x, bem.EM()).model.weights[0])(x + shift)

    calls(0.5)
    with compilations() as names:
        calls(0.75)
    assert names == []
