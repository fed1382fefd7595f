"""The top-level solve, which returns its best iterate on Ctrl-C and is saved to and resumed from `checkpoint`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resolvent.backend.arrays import Array, to_numpy
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.loop import CannotResumeError
from resolvent.fixedpoint.result import Checkpoint, Guarantee, History, Result
from resolvent.fixedpoint.run_monitor import RunMonitor
from resolvent.functions.function import Function
from resolvent.functions.prox_solvers.objective import Objective
from resolvent.io.atomic import require_writable
from resolvent.planning.variable_spec import VariableSpec, as_initial_point

if TYPE_CHECKING:
    from resolvent.planning.solver import Solver

_FORMAT_NAME = "resolvent.solve.checkpoint"
_FORMAT_VERSION = 1
# Increment this when a scheme's state or parameters change meaning. Older checkpoints then restart from their x.
_STATE_VERSION = 1
# A checkpoint belongs to a problem if the objective at its x agrees with the stored value to this relative tolerance.
_OBJECTIVE_RTOL = 1e-4


def solve_with_checkpointing(solver: "Solver", function: Function, task: Mapping[str, Any] | None = None) -> Result:
    """Minimise `function` with Ctrl-C handling, and with checkpoints if `solver.checkpoint` is set.

    `task` is metadata to store in the checkpoint, which `read_task_metadata` returns to a later call.
    """
    if solver.checkpoint is None or not isinstance(function, Function):
        return replace(solver, monitor=RunMonitor()).minimise_objective(function)
    file = _CheckpointFile(solver, function, task)
    save_interval = as_positive(solver.checkpoint_every, "checkpoint_every", or_zero=True)
    solver = replace(solver, monitor=RunMonitor(file.save_state, save_interval))
    return file.resume_solve(solver) if file.path.exists() else solver.minimise_objective(function)


def read_task_metadata(solver: "Solver") -> dict[str, Any]:
    """Return the task metadata stored in `solver.checkpoint`, or an empty dict if there is no such file."""
    from resolvent.io.records import read_record

    if solver.checkpoint is None:
        return {}
    path = Path(solver.checkpoint)
    require_writable([path], [])
    return read_record(path, _FORMAT_NAME, _FORMAT_VERSION, load_arrays=False)[0]["task"] if path.exists() else {}


class _CheckpointFile:
    """The file at `solver.checkpoint`, for the problem `function`."""

    def __init__(self, solver: "Solver", function: Function, task: Mapping[str, Any] | None) -> None:
        self.path = Path(solver.checkpoint or "")
        self._solver = solver
        self._function = function
        self._task = task
        require_writable([self.path], [])
        if solver.resume is not None and self.path.exists():
            raise ValueError(
                f"both resume= and the existing checkpoint {self.path} provide an initial state; pass only one"
            )

    def _compute_fingerprint(self, x: Array) -> tuple[float, float]:
        """Return the objective at `x`, and the absolute tolerance for comparing it.

        The value identifies a problem independently of the release and the device.
        """
        x0 = x if self._solver.x0 is None else as_initial_point(self._function, self._solver.x0)
        spec = VariableSpec.from_function(self._function, x0, 0.0, self._solver.real, allow_unmatched=True)
        objective = Objective(spec.terms).assess(spec.get_initial_point(x)).objective or 0.0
        floor = spec.compute_objective_floor()
        return objective, floor if floor < math.inf else 0.0

    def save_state(self, state: Checkpoint, x: Array, total_steps: int) -> None:
        from resolvent.io.records import write_record

        header = {
            "states": _STATE_VERSION,
            "objective": self._compute_fingerprint(x)[0],
            "method": state.method,
            "parameters": state.parameters,
            "steps": state.iterations,
            "iterations": total_steps,
            "task": self._task or {},
        }
        arrays = {"x": to_numpy(x)} | {f"state{index}": to_numpy(array) for index, array in enumerate(state.arrays)}
        try:
            write_record(self.path, _FORMAT_NAME, _FORMAT_VERSION, header, arrays)
        except OSError as error:
            # A failed save must not abort the run that it protects.
            warnings.warn(f"the checkpoint {self.path} could not be written: {error}", stacklevel=2)

    def _describe_mismatch(self, x: Array, stored_objective: float) -> str | None:
        """Return why the stored `x` and objective do not belong to this problem, or None if they do."""
        x0 = as_initial_point(self._function, self._solver.x0)
        expected_shape = self._function.shape or tuple((x if x0 is None else x0).shape)
        if tuple(x.shape) != expected_shape:
            return f"the stored x has shape {tuple(x.shape)}, expected {expected_shape}"
        objective, abs_tol = self._compute_fingerprint(x)
        if math.isclose(objective, stored_objective, rel_tol=_OBJECTIVE_RTOL, abs_tol=abs_tol):
            return None
        return (
            f"the objective at the stored x is {objective:.6g}, expected {stored_objective:.6g} "
            f"(relative tolerance {_OBJECTIVE_RTOL:g})"
        )

    def resume_solve(self, solver: "Solver") -> Result:
        """Continue from the stored state, or restart from the stored x if the state does not fit the method."""
        from resolvent.io.records import read_record

        header, arrays = read_record(self.path, _FORMAT_NAME, _FORMAT_VERSION)
        x = arrays.pop("x")
        if mismatch := self._describe_mismatch(x, header["objective"]):
            raise ValueError(
                f"the checkpoint {self.path} was written for other data or another objective: {mismatch}. "
                "Delete the file or pass a different checkpoint path"
            )
        state_arrays = tuple(arrays[f"state{index}"] for index in range(len(arrays)))
        previous_result = Result(
            x=x,
            converged=False,
            iterations=header["iterations"],
            objective=header["objective"],
            gap=None,
            residual=math.inf,
            method=header["method"],
            guarantee=Guarantee("none", "proved"),
            history=History(),
            state=Checkpoint(header["method"], state_arrays, tuple(header["parameters"]), header["steps"]),
            outcome="",
        )
        try:
            if header["states"] != _STATE_VERSION:
                raise CannotResumeError
            result = replace(solver, resume=previous_result).minimise_objective(self._function)
            action = "Resumed"
        except CannotResumeError:
            result = replace(solver, x0=x).minimise_objective(self._function)
            action = "Restarted with another method from the x saved"
        note = f"{action} at step {header['iterations']} of the checkpoint {self.path}."
        return replace(result, notes=(*result.notes, note))
