"""Checkpoint files, resumption after a crash, and SIGINT during a run."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import resolvent as rv
from resolvent.fixedpoint import run_monitor
from resolvent.io.records import read_record, write_record
from resolvent.planning import checkpointing

# A checkpoint of `build_problem()` at step 30, written by an earlier release.
STORED_CHECKPOINT = Path(__file__).parent / "stored" / "version1.npz"
IMAGE = np.kron(np.arange(9.0).reshape(3, 3) % 4, np.ones((4, 4))) + 0.3 * np.cos(np.arange(144.0) ** 2).reshape(12, 12)


def build_problem(y=IMAGE, weight=0.2):
    return rv.SquaredL2(y) @ rv.Convolution(np.ones((3, 3)) / 9, y.shape) + weight * rv.TV()


def read_header(path):
    with np.load(path, allow_pickle=False) as file:
        return json.loads(file["header"].tobytes())


class SimulatedCrashError(Exception):
    pass


def make_step_callback(step, action):
    return lambda snapshot: action() if snapshot.iteration == step else None


def raise_crash():
    raise SimulatedCrashError


def raise_sigint():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def checkpoint_copy(tmp_path):
    return Path(shutil.copy(STORED_CHECKPOINT, tmp_path))


@pytest.fixture
def enable_graceful_stop(monkeypatch):
    """Make SIGINT stop a run gracefully however short the run is, and however recent the previous SIGINT."""
    monkeypatch.setattr(run_monitor, "_MIN_SECONDS_BEFORE_GRACEFUL_STOP", 0.0)
    monkeypatch.setattr(run_monitor.RunMonitor, "_last_sigint_time", -np.inf)


@pytest.mark.parametrize("method", ["auto", "chambolle-pock", "condat-vu", "admm"])
def test_crashed_run_resumes_from_the_last_step(method, tmp_path):
    options = {"method": method, "checkpoint": tmp_path / "run.npz", "tol": 1e-7}
    with pytest.raises(SimulatedCrashError):
        rv.solve(build_problem(), checkpoint_every=0, callback=make_step_callback(21, raise_crash), **options)
    assert read_header(options["checkpoint"])["iterations"] == 20
    snapshots = []
    resumed = rv.solve(build_problem(), callback=snapshots.append, **options)
    assert snapshots[0].iteration == 21
    assert "Resumed at step 20" in resumed.explain()
    assert resumed.objective == pytest.approx(rv.solve(build_problem(), tol=1e-9).objective, rel=2e-7)
    assert [path.name for path in tmp_path.iterdir()] == ["run.npz"]


def test_checkpointing_does_not_change_the_result(tmp_path):
    expected = rv.solve(build_problem())
    result = rv.solve(build_problem(), checkpoint=tmp_path / "run.npz", checkpoint_every=0.01)
    assert result.iterations == expected.iterations
    assert np.array_equal(result.x, expected.x)


def test_version_1_checkpoint_resumes(checkpoint_copy):
    snapshots = []
    result = rv.solve(build_problem(), checkpoint=checkpoint_copy, callback=snapshots.append)
    assert "step 30 of the checkpoint" in result.explain()
    assert snapshots[0].objective < 1.05 * read_header(STORED_CHECKPOINT)["objective"]
    assert result.objective == pytest.approx(rv.solve(build_problem()).objective, rel=2e-6)


def test_state_of_another_method_gives_only_the_initial_point(checkpoint_copy):
    result = rv.solve(build_problem(), checkpoint=checkpoint_copy, method="condat-vu")
    assert "with another method" in result.notes[-1]


def test_state_of_another_version_gives_only_the_initial_point(checkpoint_copy, monkeypatch):
    monkeypatch.setattr(checkpointing, "_STATE_VERSION", 99)
    result = rv.solve(build_problem(), checkpoint=checkpoint_copy)
    assert "with another method" in result.notes[-1]


@pytest.mark.parametrize(
    "other_problem",
    [build_problem(IMAGE.T), build_problem(weight=0.21), build_problem(IMAGE[1:])],
    ids=["data", "weight", "shape"],
)
def test_checkpoint_of_another_problem_is_rejected_and_preserved(other_problem, checkpoint_copy):
    with pytest.raises(ValueError, match="other data"):
        rv.solve(other_problem, checkpoint=checkpoint_copy)
    assert checkpoint_copy.read_bytes() == STORED_CHECKPOINT.read_bytes()


def test_unreadable_files_are_rejected_and_preserved(tmp_path):
    header, arrays = read_record(STORED_CHECKPOINT, checkpointing._FORMAT_NAME, 1)
    write_record(tmp_path / "newer.npz", checkpointing._FORMAT_NAME, 2, header | {"version": 2}, arrays)
    np.savez(tmp_path / "data.npz", y=IMAGE)
    np.savez(tmp_path / "pickled.npz", header=np.array([{}], object))
    (tmp_path / "truncated.npz").write_bytes(STORED_CHECKPOINT.read_bytes()[:2000])
    expected_messages = {"newer": "later release", "data": "another kind", "pickled": "pickle", "truncated": "zip"}
    for name, message in expected_messages.items():
        path = tmp_path / f"{name}.npz"
        original_content = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            rv.solve(build_problem(), checkpoint=path)
        assert path.read_bytes() == original_content


def test_missing_directory_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        rv.solve(build_problem(), checkpoint=tmp_path / "missing" / "run.npz")


def test_failed_write_preserves_the_checkpoint_and_the_run_continues(checkpoint_copy, monkeypatch):
    def write_to_full_disk(file, **arrays):
        file.write(b"partial")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", write_to_full_disk)
    with pytest.warns(UserWarning, match="could not be written"):
        assert rv.solve(build_problem(), checkpoint=checkpoint_copy).converged
    assert checkpoint_copy.read_bytes() == STORED_CHECKPOINT.read_bytes()
    assert list(checkpoint_copy.parent.iterdir()) == [checkpoint_copy]


def assert_resumes(problem, path, **options):
    with pytest.warns(rv.ConvergenceWarning):
        rv.solve(problem, checkpoint=path, max_iter=3, **options)
    resumed = rv.solve(problem, checkpoint=path, **options)
    assert "Resumed" in resumed.explain()
    assert resumed.objective == pytest.approx(rv.solve(problem, **options).objective, rel=3e-6)


def test_several_unknowns_resume(tmp_path, rng):
    low_rank, sparse = rv.unknowns((6, 6), (6, 6))
    data_term = rv.SquaredL2(rng.normal(size=(6, 6))) @ (low_rank + sparse)
    assert_resumes(data_term + rv.Nuclear() @ low_rank + 0.4 * rv.L1() @ sparse, tmp_path / "run")


def test_real_unknown_with_complex_data_resumes(tmp_path):
    F = rv.Fourier(IMAGE.shape)
    assert_resumes(rv.SquaredL2(F(IMAGE)) @ F + rv.TV() + rv.NonNegative(), tmp_path / "run", real=True)


def test_imaging_task_resumes_without_selecting_the_weight_again(tmp_path, photograph, rng, monkeypatch):
    y = (photograph + rng.normal(0, 0.05, photograph.shape)).astype(np.float32)
    path = tmp_path / "run.npz"
    with pytest.warns(rv.ConvergenceWarning):
        partial_result = rv.denoise(y, checkpoint=path, max_iter=5)
    with pytest.raises(ValueError, match="other data"):
        rv.denoise(y, checkpoint=path, noise=0.1)
    monkeypatch.setattr("resolvent.imaging.task.select_weight", None)
    resumed = rv.denoise(y, checkpoint=path)
    assert resumed.weight == partial_result.weight
    assert resumed.noise == partial_result.noise
    assert resumed.history.iteration[0] > 5


def test_sigint_returns_the_best_iterate_and_warns(enable_graceful_stop, tmp_path):
    problem = build_problem()
    path = tmp_path / "run.npz"
    options = {"method": rv.ChambollePock(), "acceleration": "none"}
    objectives = []
    with pytest.warns(rv.ConvergenceWarning):
        rv.solve(problem, max_iter=300, callback=lambda snapshot: objectives.append(snapshot.objective), **options)
    # Interrupt at the first step whose iterate is not the best so far.
    step = next(index + 1 for index in range(1, len(objectives)) if objectives[index] > min(objectives[:index]))
    with pytest.warns(rv.ConvergenceWarning, match="interrupted .* best result so far"):
        result = rv.solve(problem, callback=make_step_callback(step, raise_sigint), checkpoint=path, **options)
    assert result.interrupted
    assert not result.converged
    assert result.guarantee.kind == "none"
    assert result.objective == min(objectives[: result.iterations])
    assert result.objective == pytest.approx(problem(result.x))
    assert read_header(path)["iterations"] == result.iterations
    assert result.iterations <= step + 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def make_interrupting_map(signal_count):
    """Return a contraction that raises SIGINT `signal_count` times during its fifth call."""
    call_count = 0

    def apply_map(x):
        nonlocal call_count
        call_count += 1
        if call_count == 5:
            for _ in range(signal_count):
                raise_sigint()
        return 0.99 * x + 1

    return rv.Map(apply_map, lipschitz=0.99)


def test_one_sigint_completes_the_step_and_two_abort_it(enable_graceful_stop):
    with pytest.warns(rv.ConvergenceWarning, match="interrupted"):
        assert rv.fixed_point(make_interrupting_map(1), [0.0]).iterations in (5, 6)
    with pytest.raises(KeyboardInterrupt):
        rv.fixed_point(make_interrupting_map(2), [0.0])


def test_sigint_in_a_short_run_raises_keyboard_interrupt(monkeypatch):
    """Otherwise Ctrl-C could not end a loop over many short runs."""
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with pytest.raises(KeyboardInterrupt):
        rv.fixed_point(lambda x: raise_sigint(), [0.0])
