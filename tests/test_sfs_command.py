"""The `blockem-sfs` command, and the files that it reads and writes."""

import time
from pathlib import Path

import jax
import numpy as np
import pytest

from blockem_jax import sfs
from blockem_jax.sfs import command
from blockem_jax.sfs.command import main
from tests.saf_support import N_SITES, em_rounds, joint, three_populations
from tests.support import assert_close

ONE_ROUND = ["--solver", "em", "--max-epochs", "1"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return three_populations(tmp_path_factory.mktemp("command"))


def test_the_command_writes_every_format_and_starts_from_each(paths, tmp_path, capfd):
    assert main([*paths[:2], "-B", "10", "-w", "5", "-v"]) == 0
    output, errors = capfd.readouterr()
    header, line = output.splitlines()
    counts = np.array(line.split(), float).reshape(5, 7)
    assert header == "#SHAPE=<5/7>"
    assert counts.sum() == pytest.approx(N_SITES, abs=1e-4)
    assert "Epoch 2" in errors
    assert "CONVERGED" in errors
    wanted = N_SITES * em_rounds(joint(sfs.read_saf(*paths[:2]).likelihoods), counts, 1)
    for kind in ("winsfs", "realsfs", "dadi", "npy"):
        start, end = tmp_path / f"start.{kind}", tmp_path / f"end.{kind}"
        sfs.write_spectra(start, counts, format=kind)
        if kind != "npy":  # as an editor on Windows would save it
            start.write_bytes(b"\xef\xbb\xbf" + start.read_bytes().replace(b"\n", b"\r\n"))
        assert main([*paths[:2], *ONE_ROUND, "-i", str(start), "-f", kind, "-o", str(end)]) == 0
        assert_close(sfs.read_spectrum(end, (5, 7)), wanted, 1e-4)
    assert (tmp_path / "end.dadi").read_text().splitlines()[::2] == [
        '5 7 unfolded "p0" "p1"',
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
        ([paths[0], "-r", "chrX:1-5"], "'chrX', is not in every"),
        ([paths[0], "-r", "chr1:9000-"], "None of the chosen sites"),
        ([paths[0], "-r", "chr1:9-3"], "is empty"),
    ]:
        assert main(arguments) == 1
        output, errors = capfd.readouterr()
        assert not output
        assert cause in errors


def test_realsfs_spellings_choose_the_same_sites(paths, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "9")  # so that it is put back
    (listed := tmp_path / "sites").write_text("chr2 1 3001\n")
    flags = ["-r", "chr2:1001-", "-sites", str(listed), "-nSites", "700", "-P", "1", "-fold", "0"]
    assert main([paths[0], *flags, "--solver", "em", "-maxIter", "1", "-o", "-"]) == 0
    output, errors = capfd.readouterr()
    whole = joint(sfs.read_saf(paths[0])[2500:3200].likelihoods)
    assert_close(np.loadtxt(output.splitlines()), 700 * em_rounds(whole, np.ones(5), 1), 1e-5)
    assert "The estimate is the maximum" in errors
    assert not Path("-").exists()


@pytest.mark.slow
def test_a_window_longer_than_the_blocks_is_one_of_all(paths, capfd):
    assert main([*paths[:2], "-B", "5", "-w", "900"]) == 0
    assert "5 blocks and a window of 5" in capfd.readouterr().err


@pytest.mark.slow
def test_each_dadi_replicate_has_a_file_and_its_own_total(paths, tmp_path):
    options = ["-nSites", "4500", "--bootstrap", "6", "-f", "dadi", "-o", str(tmp_path / "a.fs")]
    assert main([paths[0], *options]) == 0
    totals = {path.name: round(sfs.read_spectrum(path).sum()) for path in tmp_path.iterdir()}
    assert totals.pop("a.fs") == 4500
    assert sorted(totals) == [f"a.{number}.fs" for number in range(1, 7)]
    assert {4500} < set(totals.values()) <= {1500, 3000, 4500, 6000}


def test_options_that_would_lose_data_are_refused_before_the_fit(paths, tmp_path, capfd):
    (tmp_path / "link").symlink_to(paths[0].replace(".idx", ".gz"))
    for arguments, cause in [
        (["-o", paths[0]], "one of the inputs"),
        (["-o", str(tmp_path / "link")], "one of the inputs"),
        (["-o", paths[1]], "name of a SAF file"),
        (["-o", str(tmp_path / "absent" / "a")], "takes no new file"),
        (["-f", "dadi", "--bootstrap", "2"], "need --output"),
        (["-bootstrap", "2"], "no exact match"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main([paths[0], *arguments])
        assert cause in capfd.readouterr().err
    assert len(sfs.read_saf(paths[0])) == N_SITES


def test_a_redirected_run_shows_that_it_is_alive(paths, capfd, monkeypatch):
    def slowly(*_, **__):
        time.sleep(0.3)
        raise OSError("the disk has gone")

    monkeypatch.setattr(command, "_QUIET_SECONDS", 0.02)
    monkeypatch.setattr(sfs, "read_saf", slowly)
    assert main([paths[0]]) == 1
    assert "Still reading, after 0 s" in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["winsfs", "realsfs", "npy", "dadi"])
def test_a_file_of_replicates_is_read_whole_or_refused(tmp_path, kind):
    path, spectra = tmp_path / "all", np.arange(1.0, 19).reshape(3, 2, 3)
    sfs.write_spectra(path, *spectra, format=kind)
    if kind == "dadi":  # as version 0.1.0 wrote them
        path.write_text("".join(Path(f"{path}{end}").read_text() for end in ("", ".1", ".2")))
    np.testing.assert_array_equal(sfs.read_spectra(path, (2, 3)), spectra)
    for shape in [(2, 3)] + [None] * (kind != "npy"):
        with pytest.raises(ValueError, match="holds 3 spectra"):
            sfs.read_spectrum(path, shape)


def test_a_start_may_be_typed_in_many_ways(tmp_path):
    path = tmp_path / "start"
    for text in ["9,2.5,1,0", "9, 2.5, 1, 0,\n", "9\n2.5\n1\n0\n", "9\t2.5\r\n1\t0\r\n\r\n"]:
        path.write_text(text)
        np.testing.assert_array_equal(sfs.read_spectrum(path, (2, 2)), [[9, 2.5], [1, 0]])
    path.write_text("9,5 2,5")
    with pytest.raises(ValueError, match="5 2"):
        sfs.read_spectrum(path)
