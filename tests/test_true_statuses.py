"""CONVERGED means that `tol` holds, and that the start built in no saddle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import blockem_jax as bem
from benchmarks.problems import photo_patches
from blockem_jax import Status, sfs
from tests import support
from tests.support import TRIANGLE, assert_close, failing_fit, mixture, overlapping

START, X = overlapping(bem.DiagonalGaussian, 400)


def shallow_sites():
    """One or two reads at each site: the middle cell settles far more slowly than the others."""
    rng, rates = np.random.default_rng(4), np.array([0.01, 0.5, 0.99])
    depth = 1 + (rng.random(4000) < 0.02)
    seen = rng.binomial(depth, rates[rng.choice(3, 4000, p=[0.9, 0.02, 0.08])])[:, None]
    return np.float32(rates**seen * (1 - rates) ** (depth[:, None] - seen))


def highest_objective(likelihoods):
    distinct, counts = np.unique(np.float64(likelihoods), axis=0, return_counts=True)
    cells, shares = np.full(3, 1 / 3), counts / counts.sum()
    for _ in range(30_000):
        cells = cells * ((shares / (distinct @ cells)) @ distinct)
    return shares @ np.log(distinct @ cells)


@pytest.mark.parametrize(
    "solver",
    [None, bem.EM(), bem.Squarem(), bem.WindowEM(4, 4)],
    ids=["default", "EM", "Squarem", "WindowEM"],
)
@pytest.mark.slow
def test_tol_holds_when_a_fast_direction_hides_a_slow_one_or_the_start_has_zeros(solver):
    sites = shallow_sites()
    highest = highest_objective(sites)
    for cells in ([0.6, 0.25, 0.15], [0.9, 0.0, 0.1], [0.5, 0.5, 0.0], [0.0, 0.5, 0.5]):
        result = bem.fit(sfs.Spectrum(np.float32(cells)), sites, solver, max_rounds=20_000)
        reached = np.log(np.float64(sites) @ result.model.counts(1)).mean()
        assert result.status == Status.CONVERGED
        assert highest - reached < 1e-5


@pytest.mark.parametrize("solver", [bem.EM(), bem.BlockEM(0.4)], ids=["EM", "BlockEM"])
@pytest.mark.slow
def test_a_component_that_starts_with_next_to_no_weight_gets_its_turn(solver):
    pair = mixture(bem.DiagonalGaussian, TRIANGLE, weights=[0.5, 0.5, 0])
    settled = bem.fit(pair, X, bem.EM(), tol=1e-8)
    start = bem.Mixture(settled.model.weights.at[2].set(1e-20), settled.model.components)
    result = bem.fit(start, X, solver)
    assert result.status == Status.CONVERGED
    assert result.model.weights[2] > 0.1
    assert support.objective(result.model, X) > settled.objective + 0.01


def test_twins_end_at_a_saddle_and_say_so():
    twins = mixture(bem.DiagonalGaussian, [[1, 0], [1, 3], [1, 0]])
    result = failing_fit(twins, X, bem.EM(), match="same at the start")
    assert result.status == Status.SADDLE
    assert result.objective < bem.fit(START, X, bem.EM()).objective - 0.01


def test_near_twins_get_the_time_to_part():
    twins = mixture(bem.DiagonalGaussian, [[1, 0], [1, 3], [1.0001, 0]])
    result = bem.fit(twins, X, bem.EM(), tol=1e-3)
    assert result.status == Status.CONVERGED
    assert result.objective > bem.fit(START, X, bem.EM()).objective - 1e-3


@pytest.mark.slow
def test_twins_are_found_under_vmap_and_are_no_failure():
    twins = mixture(bem.DiagonalGaussian, [[1, 0], [1, 3], [1, 0]])
    starts = jax.tree.map(lambda *leaves: jnp.stack(leaves), twins, START)
    results = jax.vmap(lambda start: bem.fit(start, X, bem.EM(), max_rounds=500))(starts)
    assert results.status.tolist() == [Status.SADDLE, Status.CONVERGED]
    assert not bem.solvers.status.has_failed(results.status).any()


@pytest.mark.slow
def test_twins_are_found_across_stacks_and_within_a_component():
    one, counts = bem.Poisson([[3.0]]), np.repeat([0, 1, 2, 9, 10, 30], 20)
    inner = bem.Mixture([0.5, 0.5], bem.Poisson([[3.0], [3.0]]))
    for components in ((one, one), (inner, bem.Poisson([[25.0]]))):
        start = bem.Mixture([0.5, 0.5], components)
        assert failing_fit(start, counts, bem.EM()).status == Status.SADDLE


@pytest.mark.slow
def test_twins_are_no_saddle_if_labels_part_them_or_they_are_frozen_or_the_rows_are_alike():
    twins = mixture(bem.DiagonalGaussian, [[1, 0], [1, 3], [1, 0]])
    labels = np.r_[0, np.full(199, -1), 2, np.full(199, -1)]
    assert bem.fit(twins, X, bem.EM(), labels=labels).status == Status.CONVERGED
    assert bem.fit(twins.freeze(components=[0, 2]), X, bem.EM()).status == Status.CONVERGED
    two_points = np.float32([[1, 0], [1, 3]])[np.arange(400) % 2]
    assert bem.fit(twins, two_points, bem.EM()).status == Status.CONVERGED


@pytest.mark.slow
def test_a_window_on_a_stream_sorted_by_correlation_is_not_called_converged():
    """Every stretch has the same means and variances, so nothing shows a trend."""
    rng, slope = np.random.default_rng(0), np.repeat([0.95, -0.95], 3000)
    a, b = rng.normal(size=(2, 6000))
    x = np.float32(np.c_[a, slope * a + np.sqrt(1 - slope**2) * b])
    stream = bem.Stream(lambda: iter(np.split(x, 6)))
    start = bem.Mixture(
        [0.5, 0.5], bem.Gaussian(np.zeros((2, 2)), [[[1, r], [r, 1]] for r in (0.5, -0.5)])
    )
    result = failing_fit(start, stream, bem.WindowEM(), match="sorted")
    assert result.status == Status.NOT_STATIONARY
    assert result.objective < bem.fit(start, x, bem.EM()).objective - 1e-3


def test_exact_mode_keeps_the_current_model_over_a_worse_candidate():
    def worse(model, statistics, rows):
        return mixture(bem.DiagonalGaussian, TRIANGLE + 5)

    result = bem.fit(START, X, bem.EM("exact", worse))
    assert result.status == Status.CONVERGED
    assert_close(result.model, START, 0)
    assert failing_fit(START, X, bem.EM("generalized", worse)).status == Status.NO_UPDATE


@pytest.mark.slow
def test_block_rounds_with_a_prior_are_gated_on_the_log_posterior():
    start = bem.Mixture(START.weights, START.components, prior=bem.Dirichlet(9.0))
    seen = []
    result = bem.fit(start, X, bem.BlockEM(0.4), max_rounds=12, tol=None, callback=seen.append)
    assert not result.history.objective_exact.all()
    assert {now.verdict for now in seen} == {bem.Verdict.OBJECTIVE_HELD}
    posteriors = [
        support.objective(now.model, X) + 8 * np.log(now.model.weights).sum() / 400 for now in seen
    ]
    assert_close(result.history.objective, np.array(posteriors), 1e-5)


@pytest.mark.slow
def test_leaps_that_only_follow_rounding_end_the_fit():
    """The sky's patches are narrow and far from the centre, so their statistics are rough."""
    x = photo_patches(np.random.default_rng(0), side=4, count=3000)
    result = bem.fit(bem.init(bem.Gaussian, x, 4), x, max_rounds=400)
    assert result.status == Status.CONVERGED
    later = support.textbook_em(result.model, x, 200)
    assert support.objective(later, x) - support.objective(result.model, x) < 2e-5
