"""Sweeps, the bootstrap and conditioning."""

import jax
import numpy as np
import pytest
from scipy import stats

import blockem_jax as bem
from blockem_jax.analysis.bootstrap import _aligned
from tests import support
from tests.support import KEY, TRIANGLE, assert_close, clusters, mixture


@pytest.mark.slow
def test_a_sweep_finds_k_and_the_family_with_one_compilation_for_each_family():
    x, held_out = (clusters(2 * TRIANGLE, 300, seed=seed)[0] for seed in (0, 1))
    families = [bem.DiagonalGaussian, bem.SphericalGaussian.using(tied=True)]
    with support.compilations() as names:
        found = bem.sweep(
            families, x, range(1, 6), key=KEY, n_restarts=3, validation=held_out, solver=bem.EM()
        )
    assert names.count("jit(_fit_batch)") == 2
    assert found.table["family"][found.best_row] == "SphericalGaussian(tied)"
    assert found.model.components.mean.shape == (3, 2)
    for row, result in enumerate(found.results):
        size = row % 5 + 1
        count = 5 * size - 1 if row < 5 else 3 * size
        total, shares = 300 * support.objective(result.model, x), support.posterior(result.model, x)
        bic = count * np.log(300) - 2 * total
        wanted = [
            bic,
            2 * count - 2 * total,
            bic - 2 * np.log(shares.max(axis=1)).sum(),
            support.objective(result.model, held_out),
        ]
        assert_close(
            [found.table[name][row] for name in ("bic", "aic", "icl", "held_out")], wanted, 1e-4
        )
    assert repr(found).splitlines()[1 + found.best_row].startswith("*")


@pytest.mark.slow
def test_ratings_give_a_result_for_every_k_and_no_spike_wins():
    x = np.random.default_rng(0).integers(1, 6, 60)
    found = bem.sweep(bem.DiagonalGaussian, x, range(1, 11), n_restarts=4)
    assert found.table["n_components"] == list(range(1, 11))
    assert np.isfinite(found.table["bic"]).all()
    assert min(found.table["bic"]) < found.table["bic"][found.best_row]
    assert not found.best.collapsed.any()


@pytest.mark.slow
def test_bootstrap_errors_match_the_textbook_ones_for_clusters_that_lie_apart():
    x, _ = clusters([0, 20, 20, 20], 800)
    model = bem.fit(mixture(bem.DiagonalGaussian, [0, 20]), x, bem.EM()).model
    found = bem.bootstrap(model, x, 400, key=KEY, solver=bem.EM())
    errors = found.standard_error()
    np.testing.assert_allclose(errors.weights, (0.25 * 0.75 / 800) ** 0.5, rtol=0.12)
    np.testing.assert_allclose(errors.components.mean[:, 0], [200**-0.5, 600**-0.5], rtol=0.12)
    low, high = found.interval(0.9, lambda model: model.weights[0])
    assert_close([low, high], list(stats.binom(800, 0.25).ppf([0.05, 0.95]) / 800), 0.006)
    assert found.table()["parameter"][2] == "mean[0, 0]"

    counts = bem.bootstrap(model, x[::8], 400, sample_weight=np.full(100, 8), solver=bem.EM())
    np.testing.assert_allclose(counts.standard_error().weights, errors.weights, rtol=0.15)
    for weight, kind, n_rows in [(8.5, "counts", 850), (8, "sampling", 100)]:
        options = {"sample_weight": np.full(100, weight), "weight_kind": kind, "solver": bem.EM()}
        error = bem.bootstrap(model, x[::8], 400, **options).standard_error().weights
        np.testing.assert_allclose(error, (0.25 * 0.75 / n_rows) ** 0.5, rtol=0.12)


@pytest.mark.slow
def test_the_kind_of_the_weights_sets_the_rows_in_a_criterion():
    x, counts = clusters([0, 6], 60)[0], 1 + np.arange(60) % 4
    shares = counts / counts.sum()
    for weights, kind, n_rows in [
        (counts, None, 150),
        (counts / 4, "counts", 37.5),
        (counts, "sampling", 1 / np.sum(shares**2)),
        (shares, "sampling", 1 / np.sum(shares**2)),
    ]:
        options = {"sample_weight": weights, "weight_kind": kind, "solver": bem.EM()}
        found = bem.sweep(bem.DiagonalGaussian, x, [2], n_restarts=1, method="random", **options)
        total = n_rows * support.objective(found.model, x, counts)
        assert_close(found.table["bic"], [5 * np.log(n_rows) - 2 * total], 1e-5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("weights", "kind"),
    [
        (np.full(60, 1 / 60), None),
        (np.full(60, 1 / 60), "counts"),
        (np.r_[np.full(59, 30), 30.25], None),
    ],
    ids=["shares", "shares as counts", "one that is not whole"],
)
def test_weights_that_are_not_whole_counts_raise_the_question(weights, kind):
    x, options = clusters([0, 6], 60)[0], {"sample_weight": weights, "weight_kind": kind}
    with pytest.raises(ValueError, match=r"weight_kind='counts'.*weight_kind='sampling'"):
        bem.sweep(bem.DiagonalGaussian, x, [2], **options)
    with pytest.raises(ValueError, match=r"weight_kind='counts'.*weight_kind='sampling'"):
        bem.bootstrap(mixture(bem.DiagonalGaussian, [0, 6]), x, **options)


def test_replicates_are_put_in_the_order_of_the_fit():
    model, x = (
        mixture(bem.DiagonalGaussian, TRIANGLE, weights=[0.2, 0.3, 0.5]),
        clusters(TRIANGLE, 90)[0],
    )
    shuffled = jax.tree.map(lambda leaf: leaf[np.array([1, 2, 0])], model)
    assert_close(jax.jit(_aligned)(shuffled, model, bem.prepare(model, x)), model, 0)


@pytest.mark.parametrize("family", support.FAMILIES)
def test_conditioning_divides_the_joint_by_the_marginal_and_imputing_takes_its_mean(family):
    model = mixture(family, [[0, 0, 0], [2, 1, -1]], 1.5, [0.3, 0.7])
    if family is bem.Gaussian:
        model = bem.Mixture(
            model.weights, family(model.components.mean, model.components.covariance + 0.8)
        )
    given = bem.condition(model, {1: 0.4})
    means, matrices = model.components.mean[:, 1], support.covariances(model.components)
    marginal = np.log(
        np.asarray(model.weights) @ stats.norm(means, matrices[:, 1, 1] ** 0.5).pdf(0.4)
    )
    rest = np.array([[0.3, -1], [2, 0]])
    assert_close(
        given.log_prob(rest), model.log_prob(np.insert(rest, 1, 0.4, axis=1)) - marginal, 1e-5
    )
    filled = bem.impute(model, [[np.nan, 0.4, np.nan], [1, 2, 3]])
    mean = np.asarray(given.weights) @ np.asarray(given.components.mean)
    assert_close(filled, np.array([np.insert(mean, 1, 0.4), [1, 2, 3]]), 1e-5)
