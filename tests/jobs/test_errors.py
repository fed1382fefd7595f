"""Invalid input gives one line and status 2. A bug gives a traceback and status 1."""

from pathlib import Path

import numpy as np
import pytest

import resolvent as rv
from resolvent.jobs import imaging_job
from resolvent.jobs.errors import describe_input_error, is_input_error
from resolvent.jobs.option_parsing import parse_number_list

BUGS = {
    "TypeError": lambda *_: len(3),
    "ValueError": lambda *_: np.ones(2) + np.ones(3),
    "KeyError": lambda *_: {}["missing"],
    "AttributeError": lambda *_: None.shape,
}


def catch_exception(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    pytest.fail("no exception was raised")


def test_argument_checks_and_system_errors_are_input_errors():
    assert is_input_error(catch_exception(parse_number_list, "a", "spacing"))
    assert is_input_error(catch_exception(rv.solve, "not a function"))
    assert is_input_error(PermissionError("denied"))
    assert is_input_error(ModuleNotFoundError("torch"))


def test_wrong_call_inside_resolvent_is_not_an_input_error():
    error = catch_exception(parse_number_list, b"1,2", "spacing")
    assert isinstance(error, TypeError)
    assert not is_input_error(error)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory")])
def test_failed_allocation_is_an_input_error(error):
    assert is_input_error(error)
    assert "more memory" in describe_input_error(error)


def test_description_is_one_line_with_notes():
    error = ValueError("first\nsecond")
    error.add_note("a note")
    assert describe_input_error(error) == "first second a note"


@pytest.mark.parametrize("paths", ["a.npy -o out.npy", "a.npy b.npy -o out"], ids=["single", "batch"])
@pytest.mark.parametrize("exception_name", BUGS)
def test_bug_gives_traceback_and_status_1(run_command, rng, monkeypatch, paths, exception_name):
    np.save("a.npy", rng.random((8, 8)))
    np.save("b.npy", rng.random((8, 8)))
    monkeypatch.setattr(imaging_job, "convert_for_storage", BUGS[exception_name])
    status, stdout, stderr = run_command(f"denoise {paths} --weight 0.1 --json")
    assert (status, stdout) == (1, "")
    assert "Traceback (most recent call last)" in stderr
    assert stderr.splitlines()[-1].startswith(f"internal error: unexpected {exception_name}")
    assert "\nerror:" not in f"\n{stderr}"
    assert not [*Path().glob("out.npy"), *Path().glob("out/*")]


@pytest.mark.parametrize("paths", ["a.npy -o out.npy", "a.npy b.npy -o out"], ids=["single", "batch"])
def test_invalid_input_gives_one_line_and_status_2(run_command, rng, paths):
    np.save("a.npy", np.full((8, 8), np.inf))
    np.save("b.npy", rng.random((8, 8)))
    status, _, stderr = run_command(f"denoise {paths} --weight 0.1")
    assert status == 2
    assert stderr.startswith("error:")
    assert "infinity" in stderr
    assert stderr.count("\n") == 1
