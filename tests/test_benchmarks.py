"""Check that the benchmarks import without their peer libraries, and offer the suites that the manual names."""

import ast
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in sorted(ROOT.glob("benchmarks/**/*.py"))
    if path.stem != "__init__"
}


@pytest.fixture(autouse=True)
def add_root_to_import_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.parametrize("module_name", MODULE_PATHS)
def test_module_imports(module_name):
    importlib.import_module(module_name)
    # Importing the module does not execute the imports inside its functions.
    for node in ast.walk(ast.parse(MODULE_PATHS[module_name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("resolvent", "benchmarks", "examples"):
            exec(ast.unparse(node), {})


def test_documented_suites_exist():
    page = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    documented_suites = set(re.findall(r'SUITE="?([a-z]\w*)', page))
    assert documented_suites
    assert documented_suites <= importlib.import_module("benchmarks.__main__").SUITES.keys()
