"""Checks that need a process of their own, with several CPU devices. See test_sharding.py."""

import re
import sys
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType
from scipy.special import logsumexp

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4 if len(sys.argv) == 2 else 2)
if len(sys.argv) > 2:
    address = f"127.0.0.1:{sys.argv[3]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

import blockem_jax as bem  # noqa: E402
from blockem_jax.fitting import rounds, task  # noqa: E402
from blockem_jax.models.mixture import listing  # noqa: E402
from blockem_jax.solvers import waves  # noqa: E402
from tests import chains  # noqa: E402
from tests.support import (  # noqa: E402
    assert_close,
    joint,
    lattice,
    mixture,
    objective,
    overlapping,
    parameters,
    posterior,
    textbook_em,
)

MESH = jax.make_mesh((4,), ("rows",))
START, X = overlapping(bem.DiagonalGaussian, 9001)
FIVE = {"max_rounds": 5, "tol": None}
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("


def numbers_exchanged(solver, n_rows):
    rows = bem.prepare(START, np.resize(X, (n_rows, 2)), mesh=MESH)
    job = task.read_task(START, bem.Chunk(rows), solver, None).bare()
    run = jax.eval_shape(rounds.begin, job, START, jax.random.key(0))
    text = jax.jit(rounds.one_round).lower(job, run).compile().as_text()
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, text)))
    return sum(np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes)


def four_devices():
    wanted = bem.fit(START, X, bem.EM(), **FIVE)
    rows = bem.prepare(START, X, mesh=MESH)
    assert {shard.data.shape for shard in rows.values.addressable_shards} == {(2251, 2)}
    assert_close(bem.fit(START, rows, bem.EM(), **FIVE).model, wanted.model, 1e-5)
    assert_close(START.log_prob(rows), START.log_prob(X), 1e-5)

    even = jax.device_put(X[:9000], jax.NamedSharding(MESH, jax.P("rows")))
    start = bem.init(bem.DiagonalGaussian, even, 3)
    maximum = bem.fit(start, even).objective
    assert_close(maximum, bem.fit(START, X[:9000], bem.EM(), tol=1e-6).objective, 1e-5)
    for solver in (bem.BlockEM(0.34), bem.WindowEM()):
        result = bem.fit(START, rows, solver)
        assert result.status == bem.Status.CONVERGED
        assert_close(result.objective, maximum, 2e-4)
    for solver in (bem.EM(), bem.BlockEM(0.34), bem.WindowEM(8, 2)):
        assert 0 < numbers_exchanged(solver, 8001) == numbers_exchanged(solver, 40_001) < 2000

    options = {"n_restarts": 6, "key": jax.random.key(0), "solver": bem.EM(), "method": "random"}
    spread, plain = (
        bem.fit_restarts(bem.DiagonalGaussian, X[:900], 3, mesh=mesh, **options, **FIVE)
        for mesh in (MESH, None)
    )
    assert_close(spread.model, plain.model, 1e-4)


def short_lists():
    start, x = lattice(400_001)
    wanted = bem.fit(start, x)
    result = bem.fit(start, bem.prepare(start, x, mesh=MESH))
    assert result.status == bem.Status.CONVERGED
    assert np.mean(result.history.objective_exact) < 0.5
    assert_close(result.objective, wanted.objective, 1e-5)
    assert_close(result.model, wanted.model, 1e-2)


def neighbourhoods():
    listing.NEIGHBOURS, waves._NEIGHBOURHOODS_IN_A_MIXTURE, waves._RENEWAL_GAP = 48, 0, 2
    made = waves._make_neighbourhoods = mock.Mock(wraps=waves._make_neighbourhoods)
    narrowed = waves._narrowed = mock.Mock(wraps=waves._narrowed)
    start, x = lattice(400_001)
    result = bem.fit(start, bem.prepare(start, x, mesh=MESH))
    assert narrowed.call_count > made.call_count > 0  # so some lists were renewed in between
    assert_close(result.objective, bem.fit(start, x, bem.Squarem()).objective, 1e-5)


def sequences():
    lengths = [700, 3, 50, 1, 200, 90]
    data, start = chains.apart(chains.simulated(lengths), lengths), chains.chain()
    rows = bem.prepare(start, data, mesh=MESH)
    wanted, result = (bem.fit(start, own, bem.EM(), **FIVE) for own in (data, rows))
    assert_close((result.model, result.objective), (wanted.model, wanted.objective), 1e-4)
    assert_close(start.log_prob(rows), start.log_prob(data), 1e-5)
    assert start.predict(rows).tolist() == start.predict(data).tolist()


def under_a_mesh():
    x = X[:9000]
    wanted, scores = textbook_em(START, x, 5), logsumexp(joint(START, x), axis=1)
    labels = posterior(wanted, x).argmax(axis=1)
    for kind in (AxisType.Explicit, AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((4,), ("rows",), (kind,))):
            start = mixture(bem.DiagonalGaussian, START.components.mean, 2.0)
            for data in (x, jax.device_put(x, jax.P("rows"))):
                model = bem.fit(start, data, bem.EM(), **FIVE).model
                assert_close(parameters(model), parameters(wanted), 1e-5)
                # The results must suit the user's own operations under the mesh.
                total = (start.log_prob(data) + data[:, 0] * model.weights[0]).mean()
                assert_close(total, np.mean(scores + x[:, 0] * wanted.weights[0]), 1e-5)
                assert np.mean(np.asarray(model.predict(data)) != labels) < 1e-3
                assert objective(bem.init(bem.DiagonalGaussian, data, 3), x) > scores.mean()
            assert_close(jax.jit(bem.Mixture.log_prob)(start, x), scores, 1e-5)
            assert_close(start.log_prob(bem.Stream.of(x)), scores, 1e-5)
            drawn = np.asarray(model.sample(jax.random.key(0), 9000))
            assert_close(drawn.mean(axis=0), x.mean(axis=0), 0.05)
            shares = np.asarray(bem.condition(start, {0: 1.0}).weights)
            density = np.exp(-((1 - np.asarray(START.components.mean)[:, 0]) ** 2) / 4)
            assert_close(shares, density / density.sum(), 1e-5)
        assert_close(model.log_prob(x).mean(), objective(wanted, x), 1e-5)


def two_processes():
    rows = bem.prepare(START, X[:3000] if jax.process_index() else X[3000:], mesh=MESH)
    wanted = bem.fit(START, X, bem.EM(), **FIVE)
    assert_close(bem.fit(START, rows, bem.EM(), **FIVE).model, wanted.model, 1e-5)
    result = bem.fit(bem.init(bem.DiagonalGaussian, rows, 3), rows, bem.WindowEM())
    assert result.status == bem.Status.CONVERGED
    assert result.objective > wanted.objective


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
