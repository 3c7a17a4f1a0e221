"""Spectra against NumPy, and the command."""

import jax
import numpy as np
import pytest

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.sfs import reading
from blockem_jax.sfs.command import main
from tests.saf_support import em_rounds, joint, log_likelihoods, write
from tests.support import assert_close

FIVE = {"max_rounds": 5, "tol": None}
N_SITES = 6000


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spectra")
    return [
        write(folder / f"p{n}", log_likelihoods(N_SITES, bins, n), 3 + n % 2)
        for n, bins in enumerate((5, 7, 3))
    ]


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
    sites, start = sfs.read_saf(paths[0]), sfs.Spectrum.uniform(5)
    result = sfs.bootstrap(start, sfs.read_saf(paths[0], stream=stream), 6, solver=bem.EM(), **FIVE)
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


def test_bad_spectra_and_data_are_refused(paths):
    with pytest.raises(ValueError, match=r"shape \(4,\), but the data has \(5,\)"):
        bem.fit(sfs.Spectrum.uniform(4), sfs.read_saf(paths[0]))
    with pytest.raises(ValueError, match="not their logarithms"):
        sfs.Spectrum.uniform(2).log_prob([[0.0, -1.0]])
    with pytest.raises(ValueError, match="GiB"):
        sfs.Spectrum.uniform((999,) * 5)


def test_the_command_writes_every_format_and_starts_from_each(paths, tmp_path, capfd):
    assert main([*paths[:2], "-B", "10", "-w", "5", "-v"]) == 0
    output, errors = capfd.readouterr()
    header, line = output.splitlines()
    counts = np.array(line.split(), float).reshape(5, 7)
    assert header == "#SHAPE=<5/7>"
    assert counts.sum() == pytest.approx(N_SITES, abs=1e-4)
    assert "Epoch 2" in errors
    assert "CONVERGED" in errors
    one_round = ["--solver", "em", "--max-epochs", "1"]
    wanted = N_SITES * em_rounds(joint(sfs.read_saf(*paths[:2]).likelihoods), counts, 1)
    for kind in ("winsfs", "realsfs", "dadi", "npy"):
        start, end = tmp_path / f"start.{kind}", tmp_path / f"end.{kind}"
        sfs.write_spectra(start, counts, format=kind)
        if kind != "npy":  # as an editor on Windows would save it
            start.write_bytes(b"\xef\xbb\xbf" + start.read_bytes().replace(b"\n", b"\r\n"))
        assert main([*paths[:2], *one_round, "-i", str(start), "-f", kind, "-o", str(end)]) == 0
        assert_close(sfs.read_spectrum(end, (5, 7)), wanted, 1e-4)
    assert (tmp_path / "end.dadi").read_text().splitlines()[::2] == [
        "5 7 unfolded",
        "1 " + "0 " * 33 + "1",
    ]
    assert_close(np.loadtxt(tmp_path / "end.realsfs"), np.load(tmp_path / "end.npy").ravel(), 1e-6)


@pytest.mark.slow
def test_the_command_folds_and_resamples(paths, capfd):
    options = [
        "--fold",
        "--bootstrap",
        "3",
        "--bootstrap-sites",
        "500",
        "-f",
        "realsfs",
        "-b",
        "600",
    ]
    assert main([paths[0], *options]) == 0
    spectra = np.loadtxt(capfd.readouterr().out.splitlines())
    assert spectra.shape == (4, 5)
    assert not spectra[:, 3:].any()
    assert 1 < spectra[1:, 0].std() < 100
    assert not jax.config.jax_enable_x64


def test_the_command_names_bad_input_and_prints_no_spectrum(paths, tmp_path, capfd):
    sfs.write_spectra(tmp_path / "short", np.ones(4))
    for arguments, cause in [
        ([str(tmp_path / "absent.saf.idx")], "absent.saf.idx does not exist"),
        ([paths[0], "-i", str(tmp_path / "short")], "short has shape (4,)"),
        ([paths[0], "-B", "5", "-w", "9"], "cannot exceed"),
    ]:
        assert main(arguments) == 1
        output, errors = capfd.readouterr()
        assert not output
        assert cause in errors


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
