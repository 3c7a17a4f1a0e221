"""The package's layering, and the examples in its manual."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import blockem_jax as bem
from tests.support import slow

ROOT = Path(__file__).parent.parent
LAYERS = ["numerics", "data", "families", "models", "solvers", "fitting", "analysis", "io", "sfs"]


def test_imports_point_only_downwards():
    files = list((ROOT / "blockem_jax").glob("*/**/*.py"))
    assert files
    for file in files:
        own = LAYERS.index(file.relative_to(ROOT).parts[1])
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("blockem_jax."):
                assert LAYERS.index(node.module.split(".")[1]) <= own, file


def test_importing_loads_no_extras_and_starts_no_backend():
    check = (
        "import sys, jax._src.xla_bridge as bridge, blockem_jax;"
        "assert not {'sklearn', 'matplotlib', 'pandas'} & set(sys.modules);"
        "assert not bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", check], check=True, cwd=ROOT)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in bem.__all__ if f"`{name}`" not in reference] == []


def examples(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


FILES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]
PAGES = [
    slow(page) if page.suffix == ".ipynb" or page.stem == "analysis" else page
    for page in FILES
    if examples(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    names = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"):  # optax needs it
        exec("\n".join(examples(page)), names)
    plt.close("all")
    assert "bem" in names
