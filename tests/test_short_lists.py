"""Sparse passes, and the default solver's waves of them on large mixtures."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, xlogy

import blockem_jax as bem
from blockem_jax.models.mixture import listing, sparse
from blockem_jax.numerics.control import replace
from blockem_jax.solvers import base, waves
from tests import support
from tests.family_cases import CASES
from tests.support import assert_close, compilations, lattice, mixture

pytestmark = support.cpu_only

N_ROWS = 20_000


@pytest.fixture(autouse=True)
def _on_less_data(monkeypatch):
    monkeypatch.setattr(waves, "_LEAST_WORK", 0)
    monkeypatch.setattr(waves, "_MOST_WORK", 0.4)  # for so few components
    monkeypatch.setattr(base, "_PIECEWISE_WORK", 0)


def sparse_rounds(model, rows, n_rounds, from_neighbours=False):
    """The lists, and for each round: its model, bound, objective, and sparse and dense counts."""

    @jax.jit
    def run(model, rows):
        def next_round(carried, _):
            model, lists = carried
            seen = sparse.sparse_pass(model, rows, lists)
            after = model.m_step(seen.statistics, rows)
            dense = model.engine.expect(rows)
            facts = model, seen.objective(model, rows), dense.objective(model, rows)
            counts = seen.statistics.counts, dense.statistics.counts
            if from_neighbours:
                lists = listing.narrowed(after, rows, sparse.following(near, first, after, rows))
                return (after, lists), (*facts, counts)
            return (after, sparse.following(lists, model, after, rows)), (*facts, counts)

        first, order = model, listing.by_likeness(model, rows)
        near = listing.make_neighbourhoods(model, rows, order) if from_neighbours else None
        lists = (
            listing.narrowed(model, rows, near) if near else listing.make_lists(model, rows, order)
        )
        return lists, jax.lax.scan(next_round, (model, lists), length=n_rounds + 1)[1]

    return jax.device_get(run(model, rows.bare()))


def test_rounds_are_neal_and_hintons_sparse_em(monkeypatch):
    monkeypatch.setattr(listing, "_MOST_GROUPS", 1)  # so that much is frozen
    model, x = lattice(3000, side=5, gap=2.0)
    weights = np.random.default_rng(0).integers(3, size=len(x))
    lists, (models, bounds, _, _) = sparse_rounds(
        model, bem.prepare(model, x, sample_weight=weights), 3
    )
    listed = np.zeros((len(x) + 1, 25), bool)
    members = lists.stacks[0].members.reshape(-1, 8)
    for tile, own in zip(lists.order.reshape(len(members), -1), members, strict=True):
        listed[tile[:, None], own] = True
    listed = listed[:-1] | (weights == 0)[:, None]
    frozen = np.where(listed, 0, support.posterior(model, x))
    assert 0.05 < np.average(frozen.sum(axis=1), weights=weights) < 0.5
    for number, bound in enumerate(bounds):
        assert_close(jax.tree.map(lambda leaf, n=number: leaf[n], models), model, 1e-4)
        joint = support.joint(model, x)
        free = np.where(listed, joint, -np.inf)
        free = np.exp(free - logsumexp(free, axis=1, keepdims=True))
        shares = frozen + free * (1 - frozen.sum(axis=1, keepdims=True))
        energy = np.sum(shares * joint - xlogy(shares, shares), axis=1)
        assert_close(bound, np.average(energy, weights=weights), 2e-6)
        mixing, means, matrices = support.maximiser(shares * weights[:, None], x)
        model = mixture(bem.DiagonalGaussian, means, np.diagonal(matrices, 0, 1, 2), mixing)


def _of_case(name):
    case = CASES[name]
    return bem.init(case.family, case.rows(), 12, **case.options), case.rows(), None


def _gaussian(family=bem.Gaussian, size=12, holes=False, labelled=False, **options):
    x, labels = CASES["Gaussian"].rows().copy(), None
    if holes:
        x[::3, 0] = np.nan
    if labelled:
        labels = np.where(np.arange(len(x)) % 7, -1, np.arange(len(x)) % 12)
    return bem.init(family, x, size, **options), x, labels


def _table():
    x = {"size": CASES["Gamma"].rows(), "answers": CASES["Categorical"].rows()}
    return bem.init({"size": bem.Gamma, "answers": bem.Categorical}, x, 12), x, None


# The first has no statistics. The second has rough scores, which are tested below.
UNLISTED = ("Laplace", "Poisson, large")
MODELS = {name: lambda name=name: _of_case(name) for name in CASES if name not in UNLISTED} | {
    "tied": lambda: _gaussian(tied=True),
    "holes": lambda: _gaussian(holes=True, missing=True),
    "labels": lambda: _gaussian(bem.SphericalGaussian, labelled=True),
    "priors": lambda: _gaussian(
        prior=bem.NormalInverseWishart(np.zeros(2), 1.0, 30.0, 9 * np.eye(2)),
        weight_prior=bem.Dirichlet(20.0),
    ),
    "two stacks": lambda: _gaussian([bem.StudentT, bem.DiagonalGaussian], [2, 11]),
    "table": _table,
    "low rank": lambda: _gaussian(bem.LowRankGaussian.using(rank=1)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_bound_touches_the_objective_and_rises_under_it(name, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_GROUPS", 1)
    monkeypatch.setattr(listing, "_GROUP", 3)
    model, x, labels = MODELS[name]()
    lists, (_, bounds, objectives, counts) = sparse_rounds(
        model, bem.prepare(model, x, labels=labels), 4
    )
    assert lists.frozen.counts.sum() > 0.005 * len(jax.tree.leaves(x)[0])
    assert_close(bounds[0], objectives[0], 1e-5)
    assert_close(counts[0][0], counts[1][0], 1e-3)
    assert np.all(np.diff(bounds) > 0)
    assert np.all(bounds[1:] < objectives[1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["labels", "two stacks", "holes"])
def test_lists_renewed_from_neighbourhoods_raise_the_bound_too(name, monkeypatch):
    for constant, value in {"_MOST_GROUPS": 1, "_GROUP": 2, "NEIGHBOURS": 5}.items():
        monkeypatch.setattr(listing, constant, value)
    model, x, labels = MODELS[name]()
    _, (_, bounds, objectives, counts) = sparse_rounds(
        model, bem.prepare(model, x, labels=labels), 4, from_neighbours=True
    )
    assert_close(bounds[0], objectives[0], 1e-5)
    assert_close(counts[0][0], counts[1][0], 1e-3)
    assert np.all(np.diff(bounds) > 0)
    assert np.all(bounds[1:] < objectives[1:])


@pytest.mark.slow
def test_the_default_with_neighbourhoods_ends_at_a_fixed_point_and_resumes(monkeypatch, tmp_path):
    monkeypatch.setattr(listing, "NEIGHBOURS", 48)
    monkeypatch.setattr(waves, "_NEIGHBOURHOODS_IN_A_MIXTURE", 0)
    monkeypatch.setattr(waves, "_WAVE_WORK", 10)
    honest, calls = waves._narrowed, []
    monkeypatch.setattr(waves, "_narrowed", lambda *given: calls.append(None) or honest(*given))
    start, x = lattice(N_ROWS)
    result = bem.fit(start, x)
    assert result.status == bem.Status.CONVERGED
    assert len(calls) > np.sum(result.history.objective_exact) + 2
    assert np.diff(result.history.objective).min() > -1e-5
    assert_close(result.objective, support.objective(result.model, x), 1e-6)
    assert_close(result.model, support.textbook_em(result.model, x, 1), 1e-3)
    checkpoint = bem.Checkpoint(tmp_path / "fit")
    bem.fit(start, x, max_rounds=10, tol=None, checkpoint=checkpoint)
    resumed = bem.fit(start, x, max_rounds=30, tol=None, checkpoint=checkpoint)
    assert_close(resumed.model, bem.fit(start, x, max_rounds=30, tol=None).model, 0)
    assert_close(jax.jit(bem.fit)(start, x).objective, result.objective, 1e-5)


@pytest.mark.quick
@pytest.mark.slow
def test_the_default_ends_at_a_fixed_point_of_full_em_with_few_full_passes():
    start, x = lattice(N_ROWS)
    jax.clear_caches()
    with compilations() as names:
        result = bem.fit(start, x)
    assert names.count("jit(make_lists)") == names.count("jit(_sparse_state)") == 1
    assert "jit(at)" not in names  # the dense pass
    assert result.status == bem.Status.CONVERGED
    assert np.mean(result.history.objective_exact) < 0.25
    assert np.diff(result.history.objective).min() > -1e-5
    assert_close(result.objective, support.objective(result.model, x), 1e-6)
    assert_close(result.model, support.textbook_em(result.model, x, 1), 1e-3)
    assert result.objective > bem.fit(start, x, bem.EM()).objective - 1e-5


@pytest.mark.slow
def test_a_fit_that_is_cut_short_has_an_exact_objective_and_resumes_bit_for_bit(tmp_path):
    start, x = lattice(N_ROWS)
    checkpoint = bem.Checkpoint(tmp_path / "fit")
    cut = bem.fit(start, x, max_rounds=4, tol=None, checkpoint=checkpoint)
    assert not cut.history.objective_exact[-1]
    assert_close(cut.objective, support.objective(cut.model, x), 1e-6)
    resumed = bem.fit(start, x, max_rounds=12, tol=None, checkpoint=checkpoint)
    assert_close(resumed.model, bem.fit(start, x, max_rounds=12, tol=None).model, 0)


@pytest.mark.slow
def test_rounding_never_fails_an_audit():
    start, x = lattice(N_ROWS, gap=3.0)
    result = bem.fit(start, x, max_rounds=400, tol=None)
    assert result.status == bem.Status.MAX_ROUNDS
    assert np.mean(result.history.objective_exact) < 0.5


@pytest.mark.slow
def test_a_checkpoint_without_its_own_lists_makes_them_anew():
    start, x = lattice(N_ROWS)
    solver = bem.Auto()
    later = solver.init(support.textbook_em(start, x, 2), x)
    state, _ = solver.step(replace(later, memory=solver.init(start, x).memory), x)
    assert state.exact
    assert_close(state.objective, support.objective(state.model, x), 1e-6)


@pytest.mark.slow
def test_a_few_rows_apart_keep_their_component():
    start, x = lattice(N_ROWS)
    x[:30] = support.clusters([[18.0, 44.0]], 30, sd=0.3)[0]
    start = mixture(bem.DiagonalGaussian, np.r_[[[18.0, 42.0]], start.components.mean[1:]])
    model = bem.fit(start, x, max_rounds=20, tol=None).model
    assert_close(model.weights[0] * N_ROWS, 30, 1e-2)
    assert_close(model.components.mean[0], x[:30].mean(axis=0), 1e-3)


def test_mass_that_is_spread_thinly_gets_dense_rounds():
    start, x = lattice(N_ROWS, gap=0.1)
    result = bem.fit(start, x, max_rounds=20, tol=None)
    assert result.history.objective_exact.all()
    assert_close(
        result.history.objective[0], support.objective(support.textbook_em(start, x, 1), x), 1e-6
    )


@pytest.mark.slow
def test_the_objective_is_exact_where_fast_scores_are_rough():
    rng = np.random.default_rng(0)
    rates = np.float32(1e5 + 15 * np.arange(100))[:, None]
    x = rng.poisson(rng.choice(rates, N_ROWS))
    start = bem.Mixture(np.full(100, 0.01, np.float32), bem.Poisson(rates))
    result = bem.fit(start, x, max_rounds=3, tol=None)
    model = jax.tree.map(np.float64, result.model)
    wanted = np.log(stats.poisson.pmf(x, model.components.rate.T) @ model.weights).mean()
    assert_close(result.objective, wanted, 1e-6)


def test_the_audit_catches_lists_that_overstate_the_bound(monkeypatch):
    honest = waves._following

    def inflated(*arguments):
        lists = honest(*arguments)
        return lists._replace(rest=lists.rest + 0.01 * N_ROWS)

    monkeypatch.setattr(waves, "_following", inflated)
    start, x = lattice(N_ROWS)
    result = support.failing_fit(start, x, match="AUDIT_FAILED")
    assert_close(result.model, start, 1e-6)
    assert_close(result.objective, support.objective(start, x), 1e-6)


def test_lists_of_the_wrong_components_are_made_anew(monkeypatch):
    honest, calls = waves._following, []

    def shuffled(*arguments):
        lists = honest(*arguments)
        calls.append(None)
        wrong = lists.stacks[0]._replace(members=(lists.stacks[0].members + 37) % 100)
        return lists._replace(stacks=(wrong,)) if len(calls) < 5 else lists

    start, x = lattice(N_ROWS)
    wanted = bem.fit(start, x)
    monkeypatch.setattr(waves, "_following", shuffled)
    result = bem.fit(start, x)
    assert result.status == bem.Status.CONVERGED
    assert_close(result.objective, wanted.objective, 1e-5)


@pytest.mark.slow
def test_the_compiled_loop_agrees_with_the_hosts():
    start, x = lattice(N_ROWS)
    starts = jax.tree.map(lambda *own: np.stack(own), start, support.textbook_em(start, x, 3))

    def fit(start):
        return bem.fit(start, x, max_rounds=12, tol=None)

    direct, batched = fit(start), jax.jit(jax.vmap(fit))(starts)
    assert_close(batched.history.objective[0], direct.history.objective, 1e-5)
    assert batched.history.objective_exact[0].tolist() == direct.history.objective_exact.tolist()


def test_a_family_whose_q_reads_the_rows_gets_dense_rounds():
    class Unit(bem.Family):
        mean: jax.Array

        def log_prob(self, row):
            return -((row - self.mean) ** 2).sum() / 2

        def sufficient(self, row):
            return row

        def m_step(self, evidence):
            return Unit(evidence.statistics / evidence.counts[:, None])

    start, x = lattice(N_ROWS)
    start = bem.Mixture(start.weights, Unit(start.components.mean))
    result = bem.fit(start, x, max_rounds=3, tol=None)
    assert result.history.accepted.all()
    assert result.history.objective_exact.all()
