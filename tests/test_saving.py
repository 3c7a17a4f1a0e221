"""Saving, loading and resuming."""

import collections
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.numpy

import blockem_jax as bem
from blockem_jax import sfs
from blockem_jax.data.fingerprints import fingerprint
from blockem_jax.io import files, version_1
from tests import killable_fit
from tests.family_cases import Gumbel
from tests.saved_models import LABELS, every_label, every_part
from tests.support import (
    assert_close,
    failing_fit,
    launch,
    maximiser,
    overlapping,
    parameters,
    posterior,
    textbook_em,
)

FIXTURES = Path(__file__).parent / "fixtures"
START, X = overlapping(bem.DiagonalGaussian, 900)


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def like_start(**options):
    mean, variance = START.components.mean, START.components.variance
    return bem.Mixture(START.weights, bem.DiagonalGaussian(mean, variance, **options))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.safetensors"


@pytest.mark.quick
def test_every_built_in_part_comes_back_without_a_template(path):
    bem.save(path, every_part())
    assert_same(bem.load(path), every_part())
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("version", [1, 2])
def test_models_of_every_format_version_open(version):
    assert_same(bem.load(FIXTURES / f"model-v{version}.safetensors"), every_part())


def test_labels_of_version_2_open():
    assert_same(bem.load(FIXTURES / "labels-v2.safetensors"), every_label())


def test_version_1_categories_that_were_numpy_integers_open():
    model = bem.load(FIXTURES / "numpy-categories-v1.safetensors")
    assert repr(model.components.categories) == "((10, 20, 35),)"
    assert_close(model.log_prob([35, 10]), np.log([0.25 * 0.25 + 0.75 * 0.75, 0.21875]), 1e-6)


def test_version_1_results_open():
    results = bem.load(FIXTURES / "results-v1.safetensors")
    assert [result.status for result in results] == [bem.Status.CONVERGED] * 4
    for result in results:
        assert_close(result.model.log_prob(X).mean(), result.objective, 1e-5)
        assert len(result.history.objective) == result.rounds
    assert results[2].history.receipt.work.density_columns.max() >= 3
    assert results[3].details.spread.weights.min() > 0


def from_version_1(name, path):
    path.write_bytes((FIXTURES / f"checkpoint-{name}-v1.safetensors").read_bytes())
    return bem.Checkpoint(path)


@pytest.mark.parametrize("name", ["default", "WindowEM", "BlockEM"])
def test_version_1_checkpoints_resume(path, name):
    """Each was written by release 0.1.0, after four rounds."""
    solver, seen = getattr(bem, name, bem.Auto)(), []
    resumed = bem.fit(
        START,
        X,
        solver,
        checkpoint=from_version_1(name, path),
        callback=lambda now: seen.append(now.number),
    )
    assert seen[0] == 5
    assert_close(resumed.objective, bem.fit(START, X, solver).objective, 1e-4)


@pytest.mark.parametrize("name", ["default", "WindowEM", "BlockEM"])
def test_version_1_checkpoints_lose_nothing_that_a_fit_still_keeps(path, name, monkeypatch):
    def migrated(saved, fresh):
        leaves = real(saved, fresh)
        unused.extend(old for old, leaf in saved.items() if leaf not in leaves.values())
        return leaves

    real, unused = version_1.migrated, []
    monkeypatch.setattr(version_1, "migrated", migrated)
    bem.fit(START, X, getattr(bem, name, bem.Auto)(), checkpoint=from_version_1(name, path))
    derived = ("n_active", "measured_q_gain", "responsibility_columns", "stale")
    assert unused
    assert all(old.endswith(derived) if name == "BlockEM" else ".audit" in old for old in unused)


@pytest.mark.slow
def test_a_version_1_checkpoint_whose_rows_were_out_of_date_resumes(path):
    """Release 0.1.0 wrote it after three rounds, and its own fit went on to -5.567406."""
    rng, centres = np.random.default_rng(0), np.arange(16)[:, None] * np.array([[30.0, 0]])
    centres[1] = 2, 0
    x = np.float32(centres[rng.integers(16, size=20_000)] + rng.normal(size=(20_000, 2)))
    means = np.float32([[1, 0.1], [1.1, -0.1], *centres[2:] + 0.5])
    start = bem.Mixture(np.full(16, 1 / 16, "f4"), bem.DiagonalGaussian(means, np.ones_like(means)))
    seen, checkpoint = [], from_version_1("stale", path)
    options = {"max_rounds": 150, "tol": None, "checkpoint": checkpoint, "callback": seen.append}
    result = bem.fit(start, x, bem.BlockEM(0.15), **options)
    assert seen[0].number == 4
    assert_close(result.objective, -5.567406, 1e-5)


def test_a_converged_version_1_checkpoint_is_tested_again(path):
    """Its fit had `tol=1e-3`. The file knows too little of the data to be taken at its word."""
    checkpoint, seen = from_version_1("converged", path), []
    saved = bem.load(path)
    with pytest.raises(ValueError, match="another data"):
        bem.fit(START, X[::-1], bem.EM(), tol=1e-3, checkpoint=checkpoint)
    result = bem.fit(START, X, bem.EM(), tol=1e-3, checkpoint=checkpoint, callback=seen.append)
    assert result.status == bem.Status.CONVERGED
    assert_close(parameters(seen[0].model), parameters(textbook_em(saved, X, 1)), 1e-5)
    assert_same(bem.fit(START, X, bem.EM(), tol=1e-3, checkpoint=checkpoint).model, result.model)


def test_a_version_1_checkpoint_resumes_only_with_its_own_ties(path):
    tied = like_start(tied=True)
    for name, start in {"converged": tied, "tied": START}.items():
        checkpoint = from_version_1(name, path)
        with pytest.raises(ValueError, match="another kind of model"):
            bem.fit(start, X, bem.EM(), checkpoint=checkpoint)
    weights, means, matrices = maximiser(posterior(bem.load(path), X), X, bem.DiagonalGaussian)
    pooled = np.broadcast_to(np.average(matrices, axis=0, weights=weights), matrices.shape)
    result = bem.fit(tied, X, bem.EM(), checkpoint=checkpoint, max_rounds=5, tol=None)
    assert_close(parameters(result.model), (weights, means, pooled), 1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("kind", LABELS)
def test_categories_come_back_and_find_their_cells(path, kind):
    labels = LABELS[kind]
    bem.save(path, bem.Mixture([1.0], bem.Categorical([[[0.25, 0.75]]], [labels])))
    cells = labels[::-1] if hasattr(labels, "dtype") else np.array(labels[::-1], object)
    assert_close(bem.load(path).log_prob(cells), np.log([0.75, 0.25]), 1e-6)


def test_what_could_not_be_loaded_is_not_saved(path):
    odd = bem.Mixture([1.0], bem.Categorical([[[1.0]]], [[frozenset("ab")]]))
    for value in (
        odd,
        {frozenset("ab"): START},
        [START, bem.EM()],
        np.array(["a"]),
        np.ones(1) * 1j,
    ):
        with pytest.raises(TypeError, match=r"cannot hold|can be saved|real numbers"):
            bem.save(path, value)
    assert not path.exists()


def test_sweeps_and_bootstraps_come_back(path):
    results = bem.load(FIXTURES / "results-v1.safetensors")[:2]
    table = {"family": ["a", "b"], "bic": [np.inf, 1.5], "spiked": [True, False]}
    replicates = jax.tree.map(lambda *own: np.stack(own), *(own.model for own in results))
    errors = bem.Bootstrap(START, replicates, np.int32([own.status for own in results]))
    bem.save(path, {"sweep": bem.Sweep(table, results, "bic", 1), "errors": errors})
    loaded = bem.load(path)
    assert_same(vars(loaded["sweep"]), vars(bem.Sweep(table, results, "bic", 1)))
    assert_same(loaded["sweep"].model, results[1].model)
    assert_same(loaded["errors"], errors)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"F32"', b'"U32"'),
        (b'"shape":[3,2]', b'"shape":[2,3]'),
        (b'tied\\": false', b'tied\\": true '),
        (b'"blockem_jax":"2"', b'"blockem_jax":"1"'),
    ],
    ids=["type", "shape", "setting", "version"],
)
def test_an_edited_header_fails_the_checksum(path, old, new):
    bem.save(path, START)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match="damaged"):
        bem.load(path)


def test_float64_stays_whole_without_x64(path):
    with jax.enable_x64(True):
        bem.save(path, bem.Mixture([1.0], bem.Poisson([[np.pi]])))
    model = bem.load(path)
    assert model.components.rate[0, 0] == np.pi
    assert_close(model.log_prob([0])[0], -np.pi, 1e-6)


def test_your_own_parts_need_a_template(path):
    def own(shift):
        return bem.Mixture([0.5, 0.5], bem.Learned([Gumbel(shift, 0.0), Gumbel(1.0, shift)]))

    bem.save(path, own(3.0))
    with pytest.raises(ValueError, match="like="):
        bem.load(path)
    with pytest.raises(ValueError, match="differ in structure"):
        bem.load(path, like=START)
    assert eqx.tree_equal(bem.load(path, like=own(0.0)), own(3.0))


def test_a_saveable_class_needs_no_template_but_must_keep_its_fields(path):
    def define(*fields):
        return bem.saveable(collections.namedtuple("Gaussian", fields))

    own = define("size")
    bem.save(path, [own(3), START, every_part().components["a"]])
    mine, _, built_in = bem.load(path)
    assert (type(mine), mine.size, type(built_in)) == (own, 3, bem.Gaussian)
    define("length")
    with pytest.raises(ValueError, match=r"own Gaussian, with the fields \['size'\]"):
        bem.load(path)
    with pytest.raises(TypeError, match="named tuple, enum or dataclass"):
        bem.saveable(int)


def test_a_spectrum_loads_in_a_process_that_has_not_imported_it(path):
    bem.save(path, sfs.Spectrum.uniform(4))
    check = "import sys, blockem_jax as bem; assert bem.load(sys.argv[1]).shape == (4,)"
    subprocess.run([sys.executable, "-c", check, path], check=True)


def test_bad_files_are_named(path):
    bem.save(path, START)
    whole = path.read_bytes()
    version = b'"blockem_jax":"2"'
    for content, message in [
        (whole[:-3], "truncated"),
        (whole[:20], "truncated"),
        (b"", "truncated"),
        (whole[:-1] + b"\x01", "damaged"),
        (whole.replace(version, version.replace(b"2", b"3")), "Upgrade"),
        (pickle.dumps({"a": 1}), "not a blockem_jax file"),
        (safetensors.numpy.save({"a": np.ones(1)}), "not one that blockem_jax wrote"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            bem.load(path)
    files.write(path, json.loads('{"value": {"class": "Popen", "fields": {}}}'), {})
    with pytest.raises(ValueError, match="cannot read"):
        bem.load(path)


def test_a_write_that_fails_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("disk full")

    bem.save(path, START)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        bem.save(path, every_part())
    assert_same(bem.load(path), START)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("solver", [None, bem.WindowEM()], ids=["default", "WindowEM"])
def test_a_stopped_fit_resumes_exactly_and_other_fits_are_refused(path, solver):
    checkpoint, seen = bem.Checkpoint(path), []
    stopped = failing_fit(
        START, X, solver, checkpoint=checkpoint, callback=lambda now: now.number == 4
    )
    assert_same(bem.load(path), stopped.model)
    resumed = bem.fit(
        START, X, solver, checkpoint=checkpoint, callback=lambda now: seen.append(now.number)
    )
    assert seen[0] == 5
    assert_same(resumed, bem.fit(START, X, solver))
    bem.save(path.with_suffix(".result"), resumed)
    assert_same(bem.load(path.with_suffix(".result")), resumed)

    before = path.read_bytes()
    for name, call in {
        "start": (stopped.model, X, solver),
        "data": (START, X + 0.1, solver),
        "solver": (START, X, bem.EM()),
    }.items():
        with pytest.raises(ValueError, match=f"another {name}"):
            bem.fit(*call, checkpoint=checkpoint)
    assert path.read_bytes() == before


def test_a_checkpoint_knows_the_whole_model(path):
    options = {"checkpoint": bem.Checkpoint(path), "max_rounds": 2, "tol": None}
    bem.fit(START, X, bem.EM(), **options)
    for start in (like_start(tied=True), like_start(columns=["a", "b"])):
        with pytest.raises(ValueError, match="another kind of model"):
            bem.fit(start, X, bem.EM(), **options)


def test_a_checkpoint_knows_every_cell(path):
    options = {"checkpoint": bem.Checkpoint(path), "max_rounds": 2, "tol": None}
    bem.fit(START, X, bem.EM(), **options)
    nudged, swapped = X.copy(), X.copy()
    nudged[899, 1] = np.nextafter(X[899, 1], np.inf)
    swapped[[301, 302], 0] = X[[302, 301], 0]  # every column keeps its totals
    for x in (nudged, swapped):
        with pytest.raises(ValueError, match="another data"):
            bem.fit(START, x, bem.EM(), **options)
    result = bem.fit(START, X.tolist(), bem.EM(), **options | {"max_rounds": 3})
    assert_close(parameters(result.model), parameters(textbook_em(START, X, 3)), 1e-5)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_fingerprint_covers_each_weight_and_label(streamed):
    def of(*chunk):
        return fingerprint(
            bem.prepare(START, bem.Stream.of(*chunk)) if streamed else bem.prepare(START, *chunk)
        )

    weights, labels = 1 + np.arange(900) % 2, np.full(900, -1)
    labelled = np.where(np.arange(900) == 555, 2, labels)
    found = [of(X, weights, labels), of(X, weights[::-1], labels), of(X, weights, labelled)]
    assert len(set(found)) == 3
    assert of(np.float64(X), weights.tolist(), labels) == found[0]


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_unbroken_result(path):
    """The child writes after every round, so the kill most likely lands within a write."""
    with launch("tests.killable_fit", path) as child:
        while int(child.stdout.readline()) < 20:
            pass
        time.sleep(np.random.default_rng(0).uniform(0, 0.05))
        child.kill()
    seen = []
    resumed = killable_fit.run(bem.Checkpoint(path), callback=lambda now: seen.append(now.number))
    assert 20 < seen[0] < 300
    assert_same(resumed, killable_fit.run(None))
