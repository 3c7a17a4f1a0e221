"""Each plot shows the numbers that it is given."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import plot
from tests.support import assert_close, overlapping

START, X = overlapping(bem.DiagonalGaussian, 900)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.slow
def test_objective_schedule_and_population():
    rounds = []
    result = bem.fit(START, X, bem.BlockEM(0.34), max_rounds=9, tol=None, callback=rounds.append)
    assert_close(plot.objective(result).lines[0].get_ydata(), result.history.objective, 0)
    timed = plot.objective({"block": rounds}).lines[0].get_xdata()
    assert list(timed) == [now.seconds for now in rounds]
    shown = plot.schedule(result).collections[0].get_array()
    np.testing.assert_array_equal(~shown.mask, result.history.receipt.active.T)
    with pytest.raises(ValueError, match="WindowEM"):
        plot.population(result)
    windowed = bem.fit(START, X, bem.WindowEM())
    assert_close(
        plot.population(windowed).lines[3].get_ydata(), windowed.details.estimates.weights[:, 1], 0
    )


def test_ellipses_lie_at_one_and_two_widths_and_curves_are_densities():
    ring = plot.density(START, X).lines[1].get_xydata() - np.asarray(START.components.mean[0])
    assert_close(np.linalg.norm(ring, axis=1), np.full(100, 2 * 2**0.5), 1e-5)
    grid, curve = plot.density(START, X, [1]).lines[-1].get_data()
    assert np.trapezoid(curve, grid) == pytest.approx(1, abs=0.02)
    counts = bem.Mixture([1.0], bem.Poisson([[2.0]]))
    assert_close(
        plot.density(counts, [0, 1, 2]).lines[-1].get_ydata(),
        np.exp(-2) * np.array([1, 2, 2]),
        1e-6,
    )


def test_sweep_and_spectrum():
    table = {
        "family": ["a"] * 3,
        "n_components": [1, 2, 3],
        "bic": [5.0, 4.0, -99.0],
        "spiked": [False, False, True],
    }
    lines = plot.sweep(bem.Sweep(table, [], "bic", 1)).lines
    np.testing.assert_array_equal(lines[0].get_ydata(), [5, 4, np.nan])
    assert lines[1].get_xydata().tolist() == [[2, 4]]
    cells = np.arange(1.0, 25).reshape(2, 3, 4)
    np.testing.assert_array_equal(
        plot.spectrum(cells, (2, 0)).images[0].get_array(), cells.sum(1).T
    )
    assert [bar.get_height() for bar in plot.spectrum(cells[0, 0]).patches] == [1, 2, 3, 4]
    assert plot.spectrum(cells[0, 0]).get_xlabel().startswith("derived")
    axes = plot.spectrum([[900, 20, 1e-6], [7, 3, 0], [2, 0, 0]])
    assert (axes.images[0].norm.vmin, axes.images[0].get_interpolation()) == (2, "nearest")
    assert axes.get_xlabel().startswith("minor")
