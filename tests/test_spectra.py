"""Spectra against NumPy."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.sfs import reading
from tests.saf_support import N_SITES, em_rounds, joint, three_populations
from tests.support import assert_close, slow

FIVE = {"max_rounds": 5, "tol": None}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return three_populations(tmp_path_factory.mktemp("spectra"))


@pytest.mark.quick
@pytest.mark.parametrize("n_populations", [1, 2, 3])
def test_em_rounds_match_the_dense_calculation(paths, n_populations):
    sites = sfs.read_saf(*paths[:n_populations])
    start, whole = sfs.Spectrum.uniform(sites.shape), joint(sites.likelihoods)
    result = bem.fit(start, sites, bem.EM(), **FIVE)
    wanted = em_rounds(whole, start.probabilities, 5)
    np.testing.assert_allclose(result.model.probabilities, wanted, rtol=1e-4, atol=1e-15)
    assert_close(
        result.model.log_prob(sites), np.log(whole.reshape(N_SITES, -1) @ wanted.ravel()), 1e-5
    )


def test_folding_shares_mirror_cells_but_not_half_way_ones(paths):
    sites = sfs.read_saf(*paths[:2])
    whole, total = joint(sites.likelihoods), np.add.outer(np.arange(5), np.arange(7))
    folded = np.where(total < 5, whole + whole[:, ::-1, ::-1], np.where(total == 5, whole, 0))
    folded[:, 2, 3] *= 2
    start = sfs.Spectrum.uniform(sites.shape, folded=True)
    model = bem.fit(start, sites, bem.EM(), **FIVE).model
    np.testing.assert_allclose(
        model.probabilities, em_rounds(folded, start.probabilities, 5), rtol=1e-4
    )


@pytest.mark.slow
def test_a_streamed_window_fit_and_the_default_reach_the_maximum(paths, monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "_SLAB_BYTES", (1000, 1000))
    sites, start = sfs.read_saf(paths[1]), sfs.Spectrum.uniform(7)
    wanted = em_rounds(joint(sites.likelihoods), start.probabilities, 500)
    assert_close(bem.fit(start, sites, tol=1e-8).model.probabilities, wanted, 1e-4)
    result = bem.fit(start, sfs.read_saf(paths[1], stream=True), bem.WindowEM(20, 10))
    assert result.status == bem.Status.CONVERGED
    assert_close(result.model.probabilities, wanted, 2e-3)
    bem.save(tmp_path / "fit", result)
    assert_close(bem.load(tmp_path / "fit").model, result.model, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_each_bootstrap_replicate_is_the_fit_of_some_draw_of_contigs(paths, stream):
    sites, start = sfs.read_saf(paths[0], max_sites=4500), sfs.Spectrum.uniform(5)
    given = sfs.read_saf(paths[0], stream=stream, max_sites=4500)
    result = sfs.bootstrap(start, given, 6, solver=bem.EM(), **FIVE)
    draws = [np.array([a, b, 3 - a - b]) for a in range(4) for b in range(4 - a)]
    fits = np.array(
        [
            em_rounds(joint(sites.likelihoods), start.probabilities, 5, d[sites.contig])
            for d in draws
        ]
    )
    misses = np.abs(np.asarray(result.model.probabilities)[:, None] - fits).max(axis=2)
    assert misses.min(axis=1).max() < 1e-5
    assert len(set(misses.argmin(axis=1))) > 2
    totals = np.array(draws)[misses.argmin(axis=1)] @ [2000, 2000, 500]
    np.testing.assert_array_equal(result.details, totals)


def test_a_sites_posterior_is_its_likelihood_times_the_spectrum(paths):
    sites = sfs.read_saf(*paths[:2])[:300]
    cells = np.random.default_rng(0).dirichlet(np.ones(35)).reshape(5, 7)
    wanted = joint(sites.likelihoods) * cells
    wanted /= wanted.sum(axis=(1, 2), keepdims=True)
    assert_close(sfs.Spectrum(cells).posterior(sites), wanted, 1e-5)
    assert_close(sfs.Spectrum(cells).posterior(sites, population=1), wanted.sum(axis=1), 1e-5)
    with pytest.raises(ValueError, match="population must be 0 to 1"):
        sfs.Spectrum(cells).posterior(sites, 2)


def one_shallow_individual(n_sites=40_000):
    """EM all but empties one cell at first, and gains next to nothing until it has come back."""
    rng, rates = np.random.default_rng(4), np.array([0.002, 0.5, 0.998])
    depth = 1 + rng.poisson(0.2, (n_sites, 1))
    seen = rng.binomial(depth, rates[rng.choice(3, depth.shape, p=[0.985, 0.01, 0.005])])
    table = np.float32(rates**seen * (1 - rates) ** (depth - seen))
    rows, counts = np.unique(table, axis=0, return_counts=True)
    best = em_rounds(np.float64(rows), np.ones(3) / 3, 20_000, counts)
    return table, lambda model: counts @ np.log(rows @ best / (rows @ model.counts(1)))


@pytest.mark.parametrize(
    "solver", [None, slow(bem.EM()), slow(bem.Squarem())], ids=["default", "EM", "Squarem"]
)
def test_a_converged_spectrum_is_proved_to_be_near_the_maximum(solver):
    table, nats_short = one_shallow_individual()
    result = bem.fit(sfs.Spectrum.uniform(3), table, solver)
    assert result.converged
    assert nats_short(result.model) < 0.05
    for rounds in (3, 9, 20):
        early = bem.fit(sfs.Spectrum.uniform(3), table, solver, max_rounds=rounds, tol=None)
        cells = early.model.counts(1)
        bound = np.log(np.max(np.mean(table / (table @ cells)[:, None], axis=0)))
        assert early.history.remaining[-1] == pytest.approx(bound, abs=1e-6)


def test_an_early_stop_waits_for_a_cell_that_is_coming_back():
    table, _ = one_shallow_individual()
    result = bem.fit(sfs.Spectrum.uniform(3), table, tol=bem.Change(1 / len(table)))
    gains, cells = len(table) * np.asarray(result.history.gain), result.model.counts(1)
    assert np.any((gains[:-2] > 0) & (gains[:-2] < 1)), "the gains alone would have stopped it"
    assert np.max(np.mean(table / (table @ cells)[:, None], axis=0)) < 1.05


def test_windows_are_planned_only_where_each_sees_every_cell_often():
    def plan(n_sites, *shape):
        tables, blank = tuple(np.zeros((0, bins)) for bins in shape), np.empty(n_sites, bool)
        return sfs.plan(sfs.Sites(tables, blank, blank, blank, blank, ()))

    assert plan(25_000, 81, 21) == (bem.Auto(), bem.Change(4e-5))
    assert plan(10**7, 3) == (bem.Auto(), 1e-5)
    assert plan(10**7, 21, 21) == (bem.WindowEM(500, 100), 1e-6)
    assert plan(10**5, 21) == (bem.WindowEM(50, 10), 1e-5)


def test_bad_spectra_and_data_are_refused(paths):
    with pytest.raises(ValueError, match=r"shape \(4,\), but the data has \(5,\)"):
        bem.fit(sfs.Spectrum.uniform(4), sfs.read_saf(paths[0]))
    with pytest.raises(ValueError, match="not their logarithms"):
        sfs.Spectrum.uniform(2).log_prob([[0.0, -1.0]])
    with pytest.raises(ValueError, match="GiB"):
        sfs.Spectrum.uniform((999,) * 5)


@pytest.mark.slow
def test_windows_stop_alike_in_both_precisions_when_nearly_all_sites_are_in_one_bin():
    rng, shown = np.random.default_rng(0), 0.005 + 0.99 * np.arange(11) / 10
    depth = rng.poisson(10, 200_000)[:, None]
    derived = rng.binomial(depth, shown[rng.choice(11, depth.shape, p=[0.99] + [0.001] * 10)])
    x, fits = np.float32(shown**derived * (1 - shown) ** (depth - derived)), []
    for wide in (False, True):
        with jax.enable_x64(wide):
            result = bem.fit(sfs.Spectrum.uniform(11), x / x.max(1)[:, None], bem.WindowEM(50, 10))
            fits.append((int(result.rounds), result.model.counts(len(x))))
    assert abs(fits[0][0] - fits[1][0]) <= 1
    assert_close(fits[0][1], fits[1][1], 0.01)
