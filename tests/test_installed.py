"""The package as users get it: built, installed elsewhere, and without its extras."""

import os
import subprocess
import sys

import pytest

from tests.saf_support import log_likelihoods, write
from tests.test_package import ROOT, examples

# A module that is None cannot be imported.
NO_EXTRAS = "import sys; sys.modules.update(sklearn=None, matplotlib=None, pandas=None)\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", folder, ROOT], check=True)
    return folder


def run(site, *command):
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_first_example_runs_and_missing_extras_are_named(site):
    script = (
        NO_EXTRAS + examples(ROOT / "README.md")[0] + "print(bem.__file__)\nimport blockem_jax.plot"
    )
    done = run(site, sys.executable, "-c", script)
    assert "CONVERGED" in done.stdout
    assert str(site) in done.stdout
    assert "blockem_jax[plot]" in done.stderr
    assert (
        "blockem_jax[sklearn]"
        in run(site, sys.executable, "-c", NO_EXTRAS + "import blockem_jax.sklearn").stderr
    )
    assert (site / "blockem_jax" / "py.typed").exists()


def test_the_command_runs(site):
    done = run(
        site,
        site / "bin" / "blockem-sfs",
        write(site / "a", log_likelihoods(90, 3)),
        "--solver",
        "em",
    )
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "#SHAPE=<3>")
