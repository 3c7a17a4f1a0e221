"""mclust's fourteen covariance structures, and the test of K against one more."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris

import blockem_jax as bem
from tests import support
from tests.support import assert_close, assert_finite, clusters, compilations, same_partition

# mclust 6.1.1's `me` on iris, from the species: the log-likelihood and the number of parameters.
MCLUST = {
    **{"EII": (-401.802, 15), "VII": (-384.314, 17), "EEI": (-361.426, 18)},
    **{"VEI": (-339.469, 20), "EVI": (-340.086, 24), "VVI": (-306.860, 26)},
    **{"EEE": (-256.354, 24), "VEE": (-237.560, 26), "EVE": (-234.140, 30)},
    **{"VVE": (-215.241, 32), "EEV": (-214.850, 36), "VEV": (-186.073, 38)},
    **{"EVV": (-205.536, 42), "VVV": (-180.185, 44)},
}
IRIS, SPECIES = load_iris(return_X_y=True)


def fitted(structure, x=IRIS, labels=SPECIES, solver=None, **options):
    start = bem.init(bem.StructuredGaussian, x, 3, labels=labels, structure=structure, **options)
    return bem.fit(start, x, solver)


def letters_of(covariances):
    """Which of volume, shape and orientation the matrices have in common."""
    values, vectors = np.linalg.eigh(covariances)
    volumes = np.exp(np.log(values).mean(axis=1))
    scaled = covariances / volumes[:, None, None]
    axes = np.abs(vectors[0].T @ scaled @ vectors[0]) * (1 - np.eye(4))
    volume = "E" if np.ptp(volumes) < 1e-3 * volumes[0] else "V"
    if np.allclose(scaled, np.eye(4), atol=1e-3):
        return volume + "II"
    is_aligned = not np.any(covariances * (1 - np.eye(4)))
    shapes = np.diagonal(scaled, 0, 1, 2) if is_aligned else values / volumes[:, None]
    shape = "E" if np.ptp(np.log(shapes), axis=0).max() < 1e-3 else "V"
    return volume + shape + ("I" if is_aligned else "E" if axes.max() < 1e-3 else "V")


@pytest.mark.parametrize("structure", MCLUST)
def test_iris_matches_mclust(structure):
    result = fitted(structure)
    assert result.status == bem.Status.CONVERGED
    assert result.model.components.structure == structure
    assert letters_of(support.covariances(result.model.components)) == structure
    wanted, count = MCLUST[structure]
    assert result.model.n_parameters == count
    lead = 150 * support.objective(result.model, IRIS) - wanted
    # mclust stops short with VVE: the lines above show that the likelier model is one too.
    assert lead > 1 if structure == "VVE" else abs(lead) < 0.01


AWKWARD = {
    "a constant column": lambda x: np.c_[x[:, :3], np.full(150, 7.0)],
    "a column that is a sum": lambda x: np.c_[x[:, :3], x[:, :2].sum(axis=1)],
    "far from 0": lambda x: x + 1e4,
    "tiny units": lambda x: 1e-6 * x,
    "unlike units": lambda x: x * [1e-3, 1, 1e3, 1],
    "copies of one row": lambda x: np.r_[x[:100], np.tile(x[-1], (50, 1))],
    "whole numbers": np.round,
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.slow
def test_awkward_data_is_no_failure(name):
    x, labels = clusters(12 * np.eye(4)[:3], 150)
    x = np.float32(AWKWARD[name](np.float64(x)))
    for structure in MCLUST:
        result = fitted(structure, x, labels)
        assert result.status == bem.Status.CONVERGED, structure
        assert_finite((result.model, result.objective))
        if structure[1] != "I" or name != "unlike units":
            assert same_partition(result.model.predict(x), labels), structure
        if name == "copies of one row" and structure[0] == "V":
            assert result.collapsed[2], structure


@pytest.mark.slow
def test_one_sweep_ranks_them_all_and_compiles_once():
    options = {"n_restarts": 4, "moves": 0}
    bem.sweep(bem.StructuredGaussian.using(structure="EII"), IRIS, [1, 2, 3], **options)
    with compilations() as names:
        found = bem.sweep(bem.StructuredGaussian, IRIS, [1, 2, 3], **options)
    assert names == []
    assert len(found.results) == 42
    assert (found.model.components.structure, found.model.n_components) == ("VEV", 2)
    assert found.table["bic"][found.best_row] == pytest.approx(561.73, abs=0.02)  # as mclust finds


@pytest.mark.slow
def test_transforms_solvers_holes_and_files(tmp_path):
    starts = [
        bem.init(bem.StructuredGaussian, IRIS, 3, labels=SPECIES, structure=own)
        for own in ("VEI", "EVE", "VEV")
    ]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    results = jax.jit(jax.vmap(lambda start: bem.fit(start, IRIS)))(batch)
    assert_close(150 * results.objective, np.array([-339.469, -234.140, -186.073]), 1e-4)
    bem.save(tmp_path / "fit", results[2])
    assert bem.load(tmp_path / "fit").model.components.structure == "VEV"
    assert_close(150 * bem.fit(starts[2], IRIS, bem.Squarem()).objective, -186.073, 1e-4)
    windowed = bem.fit(starts[2], IRIS, bem.WindowEM(3, 3)).model
    assert letters_of(support.covariances(windowed.components)) == "VEV"
    holed = np.where(np.arange(600).reshape(150, 4) % 13, IRIS, np.nan)
    result = fitted("VEV", holed, missing=True)
    assert letters_of(support.covariances(result.model.components)) == "VEV"
    with pytest.raises(ValueError, match="structured"):
        bem.fit(starts[0], IRIS, bem.BlockEM())


def test_a_structure_must_be_named():
    with pytest.raises(TypeError, match="Name a structure"):
        bem.init(bem.StructuredGaussian, IRIS, 3)
    with pytest.raises(ValueError, match="one of EII, VII"):
        bem.init(bem.StructuredGaussian, IRIS, 3, structure="VIV")


@pytest.mark.slow
def test_the_ratio_test_finds_two_clusters_and_no_third(tmp_path):
    x, _ = clusters([0.0, 4.0], 200)
    x[::20] = np.nan
    one, two = (
        bem.likelihood_ratio_test(bem.DiagonalGaussian, x, k, 39, tied=True, missing=True)
        for k in (1, 2)
    )
    seen = x[~np.isnan(x)]
    gain = (
        2 * len(seen) * (support.objective(one.larger, seen) - support.objective(one.smaller, seen))
    )
    assert_close(one.statistic, gain, 1e-3)
    assert_close(one.smaller.components.mean[0, 0], seen.mean(), 1e-3)
    assert one.p_value == pytest.approx(1 / 40)
    assert two.p_value > 0.05
    # Under the null, the statistic is known to lie between chi-squares of 1 and 2 degrees.
    assert 0.6 < np.mean(one.replicates) < 3
    bem.save(tmp_path / "test", two)
    assert repr(bem.load(tmp_path / "test")).startswith("RatioTest(2 against 3 components")
