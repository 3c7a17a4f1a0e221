"""The package's layering, and the examples in its manual."""

import ast
import enum
import graphlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import blockem_jax as bem
from blockem_jax import sfs
from tests.support import slow

ROOT = Path(__file__).parent.parent
LAYERS = [
    "numerics",
    "programs",
    "data",
    "families",
    "models",
    "solvers",
    "fitting",
    "analysis",
    "io",
    "sfs",
]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "blockem_jax").glob("**/*.py")
}


def test_imports_point_only_downwards():
    files = list((ROOT / "blockem_jax").glob("*/**/*.py"))
    assert files
    for file in files:
        own = LAYERS.index(file.relative_to(ROOT).parts[1])
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("blockem_jax."):
                assert LAYERS.index(node.module.split(".")[1]) <= own, file


def imported_by(file):
    """Every module of the package that `file` names, if only for types or inside a function."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, file
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def test_there_are_no_import_circles_even_within_folders():
    graph = {name: set(imported_by(file)) & set(MODULES) for name, file in MODULES.items()}
    assert "blockem_jax.families.protocols" in graph["blockem_jax.families.constraints"]
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the circle


def documented(thing):
    """Each public function or class, with the text that must name its arguments."""
    if not isinstance(thing, type):
        yield thing, thing.__doc__
        return
    if not issubclass(thing, enum.Enum | Warning | bem.Rows):
        yield thing, vars(thing).get("__doc__")
    for name, member in vars(thing).items():
        member = getattr(member, "fget", getattr(member, "__func__", member))
        is_new = not any(hasattr(base, name) for base in thing.__bases__)
        if inspect.isfunction(member) and is_new and not name.startswith("_"):
            yield member, member.__doc__


@pytest.mark.parametrize("module", [bem, sfs], ids=["blockem_jax", "sfs"])
def test_every_public_docstring_names_every_argument(module):
    lacking = {}
    for thing, text in (
        pair for name in module.__all__ for pair in documented(getattr(module, name))
    ):
        names = set(inspect.signature(thing).parameters) - {"self", "cls"}
        if absent := sorted(n for n in names if f"`{n}" not in (text or "")) if text else ["all"]:
            lacking[thing.__qualname__] = absent
    assert lacking == {}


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
LONG_PAGES = (
    "analysis",
    "coming-from",
    "constraints",
    "extending",
    "families",
    "fitting",
    "markov",
    "scale",
    "transforms",
)
PAGES = [
    slow(page) if page.suffix == ".ipynb" or page.stem in LONG_PAGES else page
    for page in FILES
    if examples(page)
]


@pytest.mark.filterwarnings("ignore:[1-5] of 100 replicates")  # as the first notebook says
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    names = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"):  # optax needs it
        exec("\n".join(examples(page)), names)
    plt.close("all")
    assert "bem" in names
