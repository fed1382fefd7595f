"""Task specs, and the stages that solve them."""

import inspect
import pickle

import numpy as np
import pytest

import resolvent as rv
from resolvent.imaging.deblurring import DeblurSpec
from resolvent.imaging.registry import SPEC_TYPES_BY_FUNCTION
from resolvent.imaging.spec import SHARED_OPTION_NAMES, SolverOptions, TaskOptions
from resolvent.imaging.task import prepare_problem, select_parameters, solve_task
from resolvent.planning.solve import SolveOptions
from resolvent.planning.solver import Solver

SIGNAL = np.repeat([0.5, 1.5, 1.0], 30) + 0.1 * np.cos(np.arange(90.0) ** 2)
STOPPING_OPTIONS = {"tol", "max_iter", "certify"}


@pytest.mark.parametrize(("function", "spec_type"), SPEC_TYPES_BY_FUNCTION.items())
def test_signature_matches_the_spec(function, spec_type):
    parameters = inspect.signature(function).parameters
    positional_names = [name for name, parameter in parameters.items() if parameter.kind < parameter.KEYWORD_ONLY]
    task_names = {*spec_type.positional_names, *spec_type.keyword_names, *SHARED_OPTION_NAMES, *STOPPING_OPTIONS}
    assert spec_type.name == function.__name__
    assert positional_names == [spec_type.data_name, *spec_type.positional_names]
    assert set(parameters) == {spec_type.data_name, *task_names, "solver_options"}
    assert {name: parameters[name].default for name in SHARED_OPTION_NAMES} == vars(TaskOptions())
    if spec_type.partition:
        assert task_names <= set(inspect.signature(rv.distributed.tiled).parameters)


def test_every_option_of_solve_is_typed():
    assert SolverOptions.__optional_keys__ | STOPPING_OPTIONS == SolveOptions.__optional_keys__


def test_pickled_spec_gives_the_result_of_the_function():
    spec = pickle.loads(pickle.dumps(DeblurSpec(SIGNAL, {"psf": [1, 2, 1]})))
    expected = rv.deblur(SIGNAL, [1, 2, 1])
    assert np.array_equal(solve_task(spec).x, expected.x)
    assert select_parameters(prepare_problem(spec)).weight == expected.weight


def test_notes_and_cautions_are_plain_strings():
    result = rv.ct(np.zeros((12, 8)), np.arange(12) * np.pi / 12)
    assert isinstance(result, rv.CTResult)
    assert result.cautions
    assert result.notes[: len(result.cautions)] == result.cautions
    assert {type(note) for note in result.notes} == {str}


def test_certify_reaches_only_the_final_solve(monkeypatch):
    certify_values = []
    minimise = Solver.minimise_objective

    def record_certify(solver, function):
        certify_values.append(solver.certify)
        return minimise(solver, function)

    monkeypatch.setattr(Solver, "minimise_objective", record_certify)
    rv.denoise(SIGNAL, loss="cauchy", certify=True)
    assert len(certify_values) > 3
    assert certify_values.count(True) == 1
    assert certify_values[-1] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "wavelet, revision 1"}, "prior must be"),
        ({"prior": "wavelet", "spacing": 0}, "spacing must be positive"),
        ({"spacing": "a"}, "spacing must be positive"),
    ],
)
@pytest.mark.parametrize("is_tiled", [False, True])
def test_invalid_options_are_rejected(options, message, is_tiled):
    arguments = (rv.distributed.tiled, rv.denoise, SIGNAL) if is_tiled else (rv.denoise, SIGNAL)
    with pytest.raises(ValueError, match=message):
        arguments[0](*arguments[1:], **options)
