"""Saving, loading and resuming."""

import json
import os
import pickle
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.numpy

import blockem_jax as bem
from blockem_jax.io import files
from tests import killable_fit
from tests.family_cases import Gumbel
from tests.saved_models import every_part
from tests.support import assert_close, failing_fit, launch, overlapping

FIXTURES = Path(__file__).parent / "fixtures"
START, X = overlapping(bem.DiagonalGaussian, 900)


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.safetensors"


@pytest.mark.quick
def test_every_built_in_part_comes_back_without_a_template(path):
    bem.save(path, every_part())
    assert_same(bem.load(path), every_part())
    assert os.listdir(path.parent) == [path.name]


def test_version_1_files_open():
    assert_same(bem.load(FIXTURES / "model-v1.safetensors"), every_part())
    results = bem.load(FIXTURES / "results-v1.safetensors")
    assert [result.status for result in results] == [bem.Status.CONVERGED] * 4
    for result in results:
        assert_close(result.model.log_prob(X).mean(), result.objective, 1e-5)
        assert len(result.history.objective) == result.rounds
    assert results[2].history.receipt.work.density_columns.max() >= 3
    assert results[3].details.spread.weights.min() > 0


@pytest.mark.parametrize("name", ["default", "WindowEM", "BlockEM"])
def test_version_1_checkpoints_resume(path, name):
    """Each was written by release 0.1.0, after four rounds."""
    path.write_bytes((FIXTURES / f"checkpoint-{name}-v1.safetensors").read_bytes())
    solver, seen = getattr(bem, name, bem.Auto)(), []
    resumed = bem.fit(
        START,
        X,
        solver,
        checkpoint=bem.Checkpoint(path),
        callback=lambda now: seen.append(now.number),
    )
    assert seen[0] == 5
    assert_close(resumed.objective, bem.fit(START, X, solver).objective, 1e-4)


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
