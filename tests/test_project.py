"""Properties of the whole project: syntax level, import graph, lock file, and public type annotations."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import grimp
import mypy.api
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_source_parses_as_python_3_12():
    """Some GPU machines still have Python 3.12."""
    paths = [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.pyi")]
    assert paths
    for path in paths:
        ast.parse(path.read_bytes(), filename=path, feature_version=(3, 12))


def test_modules_have_no_import_cycle():
    """Imports inside functions count; imports under ``if TYPE_CHECKING`` do not."""
    graph = grimp.build_graph("resolvent", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    # This raises CycleError, which lists the modules of one cycle.
    graphlib.TopologicalSorter(imports).prepare()


def test_lock_file_contains_no_url():
    assert "://" not in (ROOT / "requirements.lock").read_text(encoding="utf-8")


def read_locked_versions():
    """Return (name, version) for each line of requirements.lock. A name repeats if its version depends on a marker."""
    locked_versions = []
    for line in (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            requirement = Requirement(line)
            (specifier,) = requirement.specifier
            assert specifier.operator == "==", line
            locked_versions.append((canonicalize_name(requirement.name), specifier.version))
    return locked_versions


def test_lock_file_pins_every_dependency_within_its_declared_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional_dependencies = [line for lines in project["optional-dependencies"].values() for line in lines]
    locked_versions = read_locked_versions()
    for requirement in map(Requirement, project["dependencies"] + optional_dependencies):
        if requirement.name == project["name"]:
            continue
        versions = [version for name, version in locked_versions if name == canonicalize_name(requirement.name)]
        assert versions, f"{requirement.name} is not in requirements.lock; run `make lock`"
        for version in versions:
            assert version in requirement.specifier, f"requirements.lock has {version} for {requirement}"


INVALID_CALLS = {"invalid_deblur": 'rv.deblur("text", None)', "invalid_solve": 'rv.solve("text")'}


@pytest.fixture(scope="module")
def mypy_errors(tmp_path_factory):
    """The errors of one mypy run, as lists keyed by "readme_example" and by the names in `INVALID_CALLS`."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    sources = {name: f"import resolvent as rv\n\n{call}\n" for name, call in INVALID_CALLS.items()}
    sources["readme_example"] = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    assert "rv.solve(" in sources["readme_example"]
    directory = tmp_path_factory.mktemp("mypy")
    for name, source in sources.items():
        (directory / f"{name}.py").write_text(source, encoding="utf-8")
    # The project's own configuration, paths and cache spare mypy from analysing the library again.
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(ROOT)
        stdout, stderr, exit_status = mypy.api.run(["src", *(str(directory / f"{name}.py") for name in sources)])
    # Status 1 means type errors, and 2 that mypy could not run.
    assert exit_status in (0, 1), stdout + stderr
    return {name: re.findall(rf"{name}\.py:\d+: error: (.*)", stdout) for name in sources}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_mypy_rejects_a_string_as_data_or_problem(name, mypy_errors):
    assert any(re.match(r'Argument 1 .* "str".*\[arg-type\]', error) for error in mypy_errors[name]), mypy_errors[name]


def test_mypy_accepts_the_readme_example(mypy_errors):
    assert mypy_errors["readme_example"] == []
