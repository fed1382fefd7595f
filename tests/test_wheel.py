"""The wheel, installed read-only outside the checkout, with only its declared dependencies on the import path."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import PIL.Image
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
COMPILATION_NOTICE = "Compiling kernels for this machine"
KERNEL_ARGUMENTS = ["-c", "import resolvent as rv; print(rv.TV1D().prox([0.0, 3.0], 1.0))"]
KERNEL_OUTPUT = "[1. 2.]\n"
# The root user bypasses file permissions unless the process drops the CAP_DAC_OVERRIDE capability.
COMMAND_PREFIX = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
PRINT_NN_IMPORT_ERRORS = """
from resolvent import nn

for name in nn.__all__:
    try:
        getattr(nn, name)
    except ImportError as error:
        print(error)
"""


def create_dependency_links(distribution, extras, directory, visited):
    """Create symbolic links in `directory` to the transitive requirements of `distribution` with `extras`."""
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        is_required = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        key = (requirement.name, *requirement.extras)
        if is_required and key not in visited:
            visited.add(key)
            dependency = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in dependency.files} - {"..", *os.listdir(directory)}:
                (directory / name).symlink_to(dependency.locate_file(name))
            create_dependency_links(dependency, requirement.extras, directory, visited)


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", directory, ROOT], check=True)
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    yield directory
    subprocess.run(["chmod", "-R", "u+w", directory], check=True)


@pytest.fixture
def run_python(install_directory, tmp_path):
    """A function that runs Python in `tmp_path`, with the installed wheel and the dependencies of `extras`."""

    def run_isolated_python(*arguments, extras=(), home=tmp_path):
        dependency_directory = tmp_path / "-".join(["dependencies", *extras])
        dependency_directory.mkdir(exist_ok=True)
        (distribution,) = metadata.distributions(path=[str(install_directory)])
        create_dependency_links(distribution, extras, dependency_directory, set())
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
        environment["HOME"] = str(home)
        environment["PYTHONPATH"] = f"{install_directory}{os.pathsep}{dependency_directory}"
        command = [*COMMAND_PREFIX, sys.executable, "-S", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run_isolated_python


def test_kernels_are_compiled_once_with_a_notice(run_python, install_directory):
    first_run = run_python(*KERNEL_ARGUMENTS)
    assert first_run.stdout == KERNEL_OUTPUT, first_run.stderr
    assert first_run.stderr == f"{COMPILATION_NOTICE}; later runs load them from disk.\n"
    second_run = run_python(*KERNEL_ARGUMENTS)
    assert second_run.stdout == KERNEL_OUTPUT, second_run.stderr
    assert not second_run.stderr
    assert not list(install_directory.rglob("__pycache__"))


def test_kernels_run_without_a_writable_cache(run_python, install_directory):
    process = run_python(*KERNEL_ARGUMENTS, home=install_directory)
    assert process.stdout == KERNEL_OUTPUT
    assert COMPILATION_NOTICE in process.stderr
    assert "NUMBA_CACHE_DIR" in process.stderr


def test_demo_writes_a_report(run_python, install_directory, tmp_path):
    process = run_python(install_directory / "bin" / "resolvent", "demo")
    assert process.returncode == 0, process.stderr
    assert COMPILATION_NOTICE in process.stderr
    assert (tmp_path / "demo" / "report.html").read_text(encoding="utf-8").count('class="converged"') == 3


def test_learned_prior_works_with_the_torch_extra_and_names_it_otherwise(run_python, tmp_path, photograph):
    PIL.Image.fromarray((255 * photograph[:20, :20]).astype("uint8")).save(tmp_path / "in.png")
    arguments = ["-m", "resolvent", "denoise", "in.png", "-o", "out.png", "--prior", "learned", "--weight", "5"]
    without_torch = run_python(*arguments)
    assert without_torch.returncode == 2
    assert "pip install 'resolvent[torch]'" in without_torch.stderr
    with_torch = run_python(*arguments, extras=["torch"])
    assert with_torch.returncode == 0, with_torch.stderr
    assert (tmp_path / "out.png").exists()


def test_nn_exports_name_the_missing_torch_extra(run_python):
    messages = run_python("-c", PRINT_NN_IMPORT_ERRORS).stdout.splitlines()
    assert set(messages) == {"torch is required; run: pip install 'resolvent[torch]'"}


def test_wheel_contains_every_source_file(install_directory):
    assert list_files(install_directory / "resolvent") == list_files(ROOT / "src" / "resolvent")
