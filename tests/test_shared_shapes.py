"""Padding and packing: calls share programs, and give what the data's own shape gives."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockem_jax as bem
from blockem_jax.numerics import buckets
from blockem_jax.programs import calls
from blockem_jax.sklearn import GaussianMixture
from tests.family_cases import CASES
from tests.support import (
    KEY,
    TRIANGLE,
    assert_close,
    clusters,
    compilations,
    mixture,
    objective,
    overlapping,
    slow,
)

FEW = {"max_rounds": 4, "tol": None}


@given(st.integers(1, 10**7), st.integers(1, 10**5), st.integers(1, 10**7))
def test_buckets_waste_little_on_large_work_and_keep_every_edge(n_rows, numbers, limit):
    length = buckets.for_rows(n_rows, numbers)
    assert n_rows <= length <= max(256, 2 * n_rows)
    assert n_rows * numbers < 2**24 or length <= 1.05 * n_rows
    for edge in map(buckets.edge, (max(limit, 256), max(n_rows - 1, 256))):
        assert (n_rows > edge) == (length > edge)


@pytest.mark.parametrize("name", ["Poisson", *(slow(name) for name in CASES if name != "Poisson")])
def test_padding_changes_no_fit(name):
    model, x = CASES[name].model(), CASES[name].rows()
    padded, exact = (bem.fit(model, data, bem.EM(), **FEW) for data in (x, bem.prepare(model, x)))
    assert_close(
        (padded.model, padded.history.objective), (exact.model, exact.history.objective), 1e-4
    )
    assert padded.collapsed.shape == exact.collapsed.shape
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(padded.model))


@pytest.mark.parametrize(
    ("n_rows", "size", "options"),
    [
        (333, 5, {"tied": True}),
        (333, 3, {"method": "random"}),
        (9001, 3, {}),
        (333, 3, {"labels": np.r_[0, 1, 2, [-1] * 330], "sample_weight": np.arange(333) % 4}),
    ],
)
@pytest.mark.slow
def test_padding_changes_no_start(n_rows, size, options):
    x, _ = clusters(3 * TRIANGLE, n_rows)

    def start(key):
        return bem.init(bem.DiagonalGaussian, x, size, key=key, **options)

    assert_close(start(KEY), jax.jit(start)(KEY), 1e-4)


@pytest.mark.slow
def test_a_spare_component_does_not_hold_up_a_tied_variance():
    x, _ = clusters([0.0], 100, sd=0.01)
    far = bem.Mixture([1.0], bem.DiagonalGaussian([[1e6]], [[1e12]], tied=True))
    fitted = bem.fit(far, x, bem.EM(), **FEW).model.components
    np.testing.assert_allclose(fitted.variance, [[x.var()]], rtol=1e-3)


def test_callbacks_and_iterates_see_the_users_own_components():
    model, x = overlapping(bem.DiagonalGaussian, 333)
    seen = [list(zip(range(2), bem.iterates(model, x), strict=False))[1][1]]
    bem.fit(model, x, bem.EM(), callback=lambda now: seen.append(now.model), max_rounds=1, tol=None)
    assert [own.weights.shape for own in seen] == [(3,), (3,)]
    assert_close(*seen, 1e-6)


def test_users_own_code_sees_the_users_own_rows():
    model, x = overlapping(bem.DiagonalGaussian, 333)
    seen = set()

    def selector(model, statistics, rows):
        seen.add((len(rows), rows.weights, model.n_components))
        return model.m_step(statistics, rows)

    bem.fit(model, x, bem.EM(selector=selector), **FEW)
    assert seen == {(333, None, 3)}


def _fit_and_score(x, size):
    model = bem.fit(bem.init(bem.DiagonalGaussian, x, size), x, bem.EM(), **FEW).model
    assert model.posterior(x).shape == (len(x), size)
    np.testing.assert_allclose(np.mean(np.asarray(model.log_prob(x))), objective(model, x), 1e-5)


def _restarts(x, size):
    bem.fit_restarts(
        bem.DiagonalGaussian, x, size, n_restarts=size + 4, key=KEY, solver=bem.EM(), **FEW
    )


def _sweep(x, size):
    bem.sweep(bem.DiagonalGaussian, x, range(1, size + 1), n_restarts=2, solver=bem.EM(), **FEW)


def _bootstrap(x, size):
    model = mixture(bem.DiagonalGaussian, (9 * TRIANGLE)[:size])
    found = bem.bootstrap(model, x, size + 4, solver=bem.EM())
    assert found.replicates.weights.shape == (size + 4, size)


def _drop_in(x, size):
    GaussianMixture(size, covariance_type="diag", n_init=size, random_state=0).fit(x).predict(x)


@pytest.mark.parametrize(
    "call", [_fit_and_score, *map(slow, (_restarts, _sweep, _bootstrap, _drop_in))]
)
def test_other_counts_of_rows_components_and_restarts_compile_nothing(call):
    call(clusters(9 * TRIANGLE, 333)[0], 2)
    with compilations() as names:
        for n_rows, size in ((257, 3), (400, 1), (512, 3)):
            call(clusters(9 * TRIANGLE, n_rows)[0], size)
    assert not names


def survey(n_columns, n_rows=300):
    rng = np.random.default_rng(0)
    classes, words = rng.integers(2, size=n_rows), np.array(["no", "maybe", "yes"])
    table = {f"q{j}": words[rng.integers(2, size=n_rows) + classes] for j in range(n_columns)}
    return pd.DataFrame({"age": rng.normal(3 * classes), **table})


@pytest.fixture
def lines(monkeypatch):
    """The lines of StableHLO in each program that a direct call compiles."""
    found, compiled = [], calls._compiled

    def counted(call, *others):
        executable = compiled(call, *others)
        found.append((dict(call.static).get("work", call.function).__name__, executable.lines))
        return executable

    jax.clear_caches()
    monkeypatch.setattr(calls, "_compiled", counted)
    return found


@pytest.mark.slow
def test_many_like_columns_compile_like_two_and_keep_their_own_parts(lines):
    totals = []
    for table in (survey(2), survey(60)):
        lines.clear()
        model = bem.fit(bem.init(bem.Product, table, 1), table, bem.EM(), **FEW).model
        totals.append(sum(count for _, count in lines))
    assert 0 < totals[1] < 1.1 * totals[0]
    part = model.components["q41"]
    assert (part.columns, part.categories) == (("q41",), (("maybe", "no", "yes"),))
    shares = table["q41"].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(part.probabilities, [[shares]], rtol=1e-5)
    table.loc[7, "age"] = np.inf
    with pytest.raises(ValueError, match="row 7, column 'age'"):
        bem.fit(model, table)


@pytest.mark.slow
def test_packing_changes_no_fit_with_frozen_parts_validation_or_windows():
    table = survey(4).assign(visits=np.arange(300) % 5, calls=np.arange(300) % 7)
    parts = dict.fromkeys(("q0", "q1", "q2", "q3"), bem.Categorical)
    start = bem.init({"visits": bem.Poisson, **parts, "calls": bem.Poisson}, table, 2).freeze("q1")
    for solver in (bem.EM(), bem.WindowEM(2, 2)):
        packed, apart = (
            bem.fit(start, data, solver, validation=table[:50], **FEW)
            for data in (table, bem.prepare(start, table))
        )
        assert jax.tree.structure(packed) == jax.tree.structure(apart)
        assert_close(*((own.model, own.validation, own.details) for own in (packed, apart)), 1e-4)


@pytest.mark.parametrize(
    ("family", "most"),
    [pytest.param(bem.Gaussian, 11_000, marks=pytest.mark.quick), (bem.DiagonalGaussian, 8000)],
)
@pytest.mark.slow
def test_a_first_call_compiles_few_and_short_programs(lines, family, most):
    x, _ = clusters(3 * np.eye(4)[:3], 180)
    with compilations() as names:
        bem.fit(bem.init(family, x, 3), x).model.predict(x)
    wanted = ["_measure", "_start", "_begin", "advance", "_floored", "_score"]
    assert [name for name, _ in lines] == wanted
    assert len(names) == len(wanted)
    assert sum(count for _, count in lines) < most


def test_programs_in_memory_are_bounded(lines, monkeypatch):
    held = calls._executable.cache
    monkeypatch.setattr(held, "getsizeof", lambda _: held.maxsize // 2)
    model, x = overlapping(bem.DiagonalGaussian, 1000)
    for n_rows in (200, 200, 400, 800, 200):
        model.log_prob(x[:n_rows])
    assert (len(lines), len(held)) == (4, 2)


def test_a_first_fit_imports_only_what_it_needs():
    script = "import sys, blockem_jax as b; b.init, b.fit, b.Gaussian; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "blockem_jax.solvers.auto" in loaded
    unwanted = ("analysis", "io", "solvers.block", "families.learned", "families.regression")
    prefixes = (*(f"blockem_jax.{name}" for name in unwanted), "optax", "narwhals", "scipy.linalg")
    assert not [name for name in loaded if name.startswith(prefixes)]
