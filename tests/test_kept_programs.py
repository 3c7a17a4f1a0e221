"""Programs kept on disk. A stale one would be a wrong result, and a bad folder must be harmless."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import blockem_jax as bem
from blockem_jax.programs import environment, folder, keeping
from tests.support import compilations, joint, overlapping

pytestmark = pytest.mark.quick
keeps = pytest.mark.skipif(not keeping.LOADS_QUIETLY, reason="this JAX cannot load them quietly")
MODEL, X = overlapping(bem.DiagonalGaussian, 90)
ROOT = Path(__file__).parent.parent


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv(folder.VARIABLE, str(tmp_path / "kept"))
    monkeypatch.setattr("jax._src.compilation_cache.is_cache_used", lambda _: False)
    return tmp_path / "kept"


def compiles(model=MODEL, x=X):
    """Whether a process that had nothing in memory would compile to score, which must be right."""
    jax.clear_caches()
    with compilations() as names:
        scores = model.log_prob(x)
    np.testing.assert_allclose(scores, logsumexp(joint(model, x), axis=1), rtol=1e-5)
    return "jit(_score)" in names


def entries(place):
    return sorted(place.glob("*"))


@pytest.mark.skipif(keeping.LOADS_QUIETLY, reason="for versions that log errors as they load")
def test_nothing_is_kept_where_loading_would_be_noisy(place):
    assert compiles()
    assert not place.exists()


@keeps
def test_a_program_is_kept_privately_and_changes_no_setting(place):
    before = jax.config.values
    assert [compiles(), compiles(), compiles(x=X[:70] + 1)] == [True, False, False]
    assert [path.stat().st_mode & 0o077 for path in (place, *entries(place))] == [0, 0]
    assert jax.config.values == before


@keeps
def test_a_loaded_programs_results_have_the_usual_types(place):
    rows = bem.prepare(MODEL, X)
    jax.clear_caches()
    fresh = MODEL.log_prob(rows)
    jax.clear_caches()
    with compilations() as names:
        loaded = MODEL.log_prob(rows)
    assert not names
    assert jax.typeof(loaded) == jax.typeof(fresh)
    last, _ = jax.lax.scan(lambda *_: (fresh, None), loaded, length=1)
    np.testing.assert_array_equal(last, loaded)


@keeps
def test_another_structure_shape_type_or_setting_gets_its_own_program(place):
    compiles()
    tied = bem.DiagonalGaussian(MODEL.components.mean, [2.0, 2.0], tied=True)
    assert compiles(bem.Mixture(MODEL.weights, tied))
    assert compiles(x=np.tile(X, (4, 1)))
    with jax.enable_x64(True):
        assert compiles()
        assert compiles(x=np.float64(X))
    with jax.default_matmul_precision("highest"):
        assert compiles()
    assert not compiles()


@keeps
@pytest.mark.parametrize("library", ["jax", "jaxlib", "equinox", "numpy"])
def test_another_version_gets_its_own_program(place, monkeypatch, library):
    compiles()
    monkeypatch.setattr(sys.modules[library], "__version__", "99")
    monkeypatch.setattr(environment, "_fixed_facts", environment._fixed_facts.__wrapped__)
    assert compiles()


@keeps
def test_another_machine_gets_its_own_program(place, monkeypatch):
    class Other:
        def fingerprint(self):
            return 1

    compiles()
    monkeypatch.setattr(environment.xla_client, "get_topology_for_devices", lambda _: Other())
    assert compiles()


@keeps
def test_users_own_code_is_never_kept(place):
    def scores(shift):
        class Shifted(bem.Family):
            __module__ = "blockem_jax.families.rates"  # not even under a borrowed name
            __qualname__ = "Poisson"
            rate: jax.Array

            def log_prob(self, row):
                return shift + 0 * row[0]

            def m_step(self, evidence):
                return self

        return bem.Mixture([1.0], Shifted(np.ones(1, np.float32))).log_prob(X)[0]

    assert [scores(1.0), scores(2.0)] == [1, 2]
    assert not entries(place)


@keeps
def test_names_labels_and_values_are_not_stored(place):
    def stepped(words):
        jax.clear_caches()
        model = bem.Mixture([1.0], bem.Categorical([[[0.5, 0.5]]], [words], columns=["diagnosis"]))
        x = np.array([[words[0]], [words[1]], [words[1]], [words[1]]])
        return bem.m_step(model, bem.e_step(model, x)[0], x).components

    stepped(["measles", "mumps"])
    with compilations() as names:
        again = stepped(["measles", "mumps"])
    assert not names
    assert (again.categories, again.columns) == ((("measles", "mumps"),), ("diagnosis",))
    np.testing.assert_allclose(again.probabilities, [[[0.25, 0.75]]])
    assert stepped(["hay", "straw"]).categories == (("hay", "straw"),)
    stored = b"".join(path.read_bytes() for path in entries(place))
    assert not any(word in stored for word in (b"measles", b"mumps", b"diagnosis", b"straw"))


@keeps
def test_numbers_that_serve_as_categories_are_not_stored(place):
    for codes, n_kept in (([10115, 80331], 0), ([1, 2], 1)):
        model = bem.Mixture([1.0], bem.Categorical([[[0.25, 0.75]]], [codes]))
        np.testing.assert_allclose(np.exp(model.log_prob(np.array(codes))), [0.25, 0.75], 1e-6)
        assert len(entries(place)) == n_kept


@keeps
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + b[:98:-1]])
def test_a_damaged_entry_costs_one_compilation(place, damage):
    compiles()
    (path,) = entries(place)
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@keeps
def test_an_entry_under_another_ones_name_is_not_run(place):
    compiles()
    (first,) = entries(place)
    compiles(x=np.tile(X, (4, 1)))
    shutil.copy(*set(entries(place)) - {first}, first)
    assert compiles()


@keeps
def test_what_others_can_write_is_not_read(place, monkeypatch):
    compiles()
    for path, mode in ((place, 0o720), (place, 0o702), (*entries(place), 0o622)):
        path.chmod(mode)
        assert compiles()
        place.chmod(0o700)
    assert not compiles()
    monkeypatch.setattr(os, "geteuid", lambda: place.stat().st_uid + 1)
    assert compiles()


@keeps
@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
@pytest.mark.parametrize("step", [(tempfile, "NamedTemporaryFile"), (os, "replace")])
def test_a_disk_that_refuses_costs_a_compilation(place, monkeypatch, code, step):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(*step, refuse)
    assert compiles()
    assert not entries(place)


@keeps
def test_it_can_be_turned_off(place, monkeypatch):
    monkeypatch.chdir(place.parent)
    monkeypatch.setenv(folder.VARIABLE, "off")
    assert [compiles(), compiles()] == [True, True]
    assert not entries(place.parent)


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES", 2500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate("ba", 1):
        folder.write(tmp_path, key, bytes(1000))
        os.utime(next(tmp_path.glob(f"{key}.*")), (1e9 - age, 1e9 - age))
    assert folder.read(tmp_path, "a") == bytes(1000)
    folder.write(tmp_path, "c", bytes(1000))
    assert [path.stem for path in entries(tmp_path)] == ["a", "c", "notes"]


# Eight columns need LAPACK, which a loaded program must still find.
SCRIPT = """
import jax, numpy as np, blockem_jax as bem
names = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: names.append(name))
model = bem.Mixture([1.0], bem.Gaussian(np.zeros((1, 8)), np.eye(8)[None]))
score = np.asarray(model.log_prob(np.zeros((3, 8))))[0]
print(round(float(score), 3), any("backend_compile" in name for name in names))
"""
PEAK = round(-4 * np.log(2 * np.pi), 3)


def process(place, root=ROOT, **variables):
    variables = os.environ | {folder.VARIABLE: str(place)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=root, env=variables, **pipes)


def printed(*processes):
    answers = [own.communicate(timeout=200) for own in processes]
    assert [errors for _, errors in answers] == [""] * len(answers)
    return [output.strip() for output, _ in answers]


@keeps
def test_later_processes_load_quietly_unless_flags_or_source_differ(place, tmp_path):
    assert [text.split()[0] for text in printed(process(place), process(place))] == [str(PEAK)] * 2
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_prefer_vector_width=128"
    both = printed(process(place), process(place, XLA_FLAGS=flags))
    assert both == [f"{PEAK} False", f"{PEAK} True"]

    copy = shutil.copytree(ROOT / "blockem_jax", tmp_path / "copy" / "blockem_jax")
    terms = copy / "families" / "gaussian" / "terms.py"
    terms.write_text(terms.read_text().replace(" - HALF_LOG_TAU, axis", ", axis"))
    assert printed(process(place, copy.parent)) == ["0.0 True"]


@keeps
def test_source_that_changes_under_a_process_keeps_nothing(place, monkeypatch):
    monkeypatch.setattr(environment, "source_digest", lambda: "upgraded")
    assert compiles()
    assert not entries(place)


@keeps
def test_a_program_from_jaxs_own_cache_is_not_kept_without_its_code(place, tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for own in ("off", place, place):
        assert printed(process(own, **cache))[0].startswith(str(PEAK))
