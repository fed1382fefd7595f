"""The one loop: stopping, history, callbacks, progress and non-finite checks for every method."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from resolvent.backend.arrays import Array, convert_like, copy, max_abs
from resolvent.backend.cpu.buffer_pool import use_buffer_pool
from resolvent.backend.progress import show_convergence_progress
from resolvent.backend.types import NumericArray
from resolvent.backend.validation import as_count
from resolvent.fixedpoint.iteration import Assessment, Iteration, State
from resolvent.fixedpoint.result import Accuracy, Checkpoint, ConvergenceWarning, Guarantee, History, Kind, Result
from resolvent.fixedpoint.run_monitor import RunMonitor
from resolvent.fixedpoint.stopping import StoppingRule

Status = Literal["converged", "max_iter_reached", "diverged", "stopped", "stalled", "precision_limited", "interrupted"]
_CAUSES = {
    "max_iter_reached": "max_iter was reached",
    "stopped": "the callback stopped the run",
    "interrupted": "the run was interrupted (Ctrl-C), and x is the best result so far",
    "precision_limited": "single precision cannot represent the solution to this accuracy (pass float64 data)",
}


class CannotResumeError(ValueError):
    """A saved state does not match the method or the problem that should resume from it."""


@dataclass(frozen=True)
class Snapshot:
    """The argument of a callback, which is called after each step and stops the run by returning True.

    Parameters
    ----------
    iteration : int
        The number of steps taken.
    x : ndarray or torch.Tensor
        A copy of the current iterate; a tuple of arrays for several unknowns.
    objective : float or None
        The objective at `x`, if the method minimises one.
    residual : float
        The relative error that is compared with `tol`.
    move : float, default 0
        The fixed-point residual ‖Tz − z‖ of the method's state z, in the method's metric.

    Examples
    --------
    >>> import resolvent as rv
    >>> steps = []
    >>> _ = rv.solve(rv.SquaredL2([3.0]) + rv.L1(), callback=lambda snapshot: steps.append(snapshot.iteration))
    >>> steps
    [1]
    """

    iteration: int
    x: NumericArray
    objective: float | None
    residual: float
    move: float = 0.0


Callback = Callable[[Snapshot], bool | None]


@dataclass
class Run:
    """An iteration, its stopping rule and its progress."""

    iteration: Iteration
    rule: StoppingRule
    state: State
    last: Assessment
    """The latest finite assessment."""
    steps: int = 0
    error: float = math.inf
    status: Status = "max_iter_reached"
    history: History = field(default_factory=History)
    previous_steps: int = 0
    """The steps of the method from which this run took over."""
    start_time: float = field(default_factory=time.perf_counter)
    monitor: RunMonitor | None = None
    """Only the run that a user waits for has one; Ctrl-C ends the others by the usual exception."""

    @classmethod
    def create(cls, iteration: Iteration, rule: StoppingRule, x0: Array, resume: Checkpoint | None = None) -> "Run":
        state = iteration.create_initial_state()
        iteration.tol = rule.tol
        if resume is None:
            return cls(iteration, rule, state, Assessment(x0))
        if resume.method != iteration.name or [a.shape for a in resume.arrays] != [a.shape for a in state]:
            raise CannotResumeError(
                f"cannot resume: that result comes from {resume.method} on another problem or splitting than "
                f"this run of {iteration.name}; pass x0=result.x instead"
            )
        iteration.restore_parameters(resume.parameters)
        state = tuple(copy(convert_like(saved, initial)) for saved, initial in zip(resume.arrays, state))
        return cls(iteration, rule, state, Assessment(x0), resume.iterations)

    def take_steps(self, max_iter: int, callback: Callback | None = None, progress: bool = False) -> "Run":
        """Take up to `max_iter` more steps."""
        end = self.steps + as_count(max_iter, "max_iter")
        next_check_step = self.steps + self.iteration.first_check_step
        self.status = "max_iter_reached"
        monitor = self.monitor
        with (
            show_convergence_progress(self.iteration.name, self.rule.tol, progress) as show_progress,
            # Overflow is reported once, as divergence.
            np.errstate(all="ignore"),
            use_buffer_pool(),
            monitor.handle_sigint() if monitor else nullcontext(),
        ):
            while self.steps < end:
                self.steps += 1
                is_check_due = self.steps >= next_check_step or self.steps == end or self._is_interrupted
                is_save_due = monitor is not None and monitor.is_save_due
                self.state, assessment = self.iteration.step(
                    self.state, is_check_due or is_save_due or callback is not None
                )
                if assessment is not None:
                    error = self.rule.compute_error(self.steps, assessment)
                    if not _is_finite(assessment, error):
                        self.status = "diverged"
                        break
                    is_stop_requested = callback is not None and self._run_callback(callback, assessment, error)
                    if monitor and (is_check_due or callback):
                        monitor.update_best_iterate(assessment, error, is_watched=callback is not None)
                    # Only scheduled checks decide, so that a callback does not change the run.
                    if is_check_due or is_stop_requested:
                        self._record_check(assessment, error)
                        show_progress(self.total_steps, error)
                        if status := self._get_termination_status(is_stop_requested):
                            self.status = status
                            break
                        next_check_step = self._schedule_next_check()
                    if monitor and is_save_due:
                        monitor.save(self.checkpoint, assessment.x, self.total_steps)
                self.state = self.iteration.adapt_step_sizes(self.state, self.steps) or self.state
            if monitor and self.status == "interrupted":
                self.last, self.error = monitor.select_best_iterate(self.last, self.error)
            if monitor and self.status != "diverged":
                monitor.save(self.checkpoint, self.last.x, self.total_steps)
        return self

    @property
    def _is_interrupted(self) -> bool:
        return self.monitor is not None and self.monitor.interrupted

    def _run_callback(self, callback: Callback, assessment: Assessment, error: float) -> bool:
        try:
            return (
                callback(
                    Snapshot(self.total_steps, copy(assessment.x), assessment.objective, error, assessment.residual)
                )
                is True
            )
        except KeyboardInterrupt:
            if self.monitor is None or self.monitor.interrupted:
                raise
            self.monitor.interrupted = True
            return True

    def _get_termination_status(self, is_stop_requested: bool) -> Status | None:
        if self.error <= self.rule.tol:
            return "converged"
        if self._is_interrupted:
            return "interrupted"
        return "stopped" if is_stop_requested else "stalled" if self.rule.stall_reason else None

    def _record_check(self, assessment: Assessment, error: float) -> None:
        self.rule.record_assessment(self.steps, assessment)
        self.last = assessment
        # A rule that has just seen progress end may now accept its floor.
        self.error = self.rule.compute_error(self.steps, assessment) if self.rule.stall_reason else error
        self.history.iteration.append(self.total_steps)
        self.history.seconds.append(time.perf_counter() - self.start_time)
        self.history.objective.append(assessment.objective)
        self.history.residual.append(self.error)
        self.history.gap.append(self.rule.compute_gap(assessment))
        self.history.dimension.append(assessment.dimension)

    def _schedule_next_check(self) -> int:
        """Return the step at which the error should reach `tol` if it keeps its latest rate of decay."""
        steps = self.history.iteration
        errors = self.history.residual
        cost = self.iteration.assessment_cost
        if not cost:
            return self.steps + 1
        # Checks stay a small fraction of the work, but are frequent enough not to overrun a fast convergence.
        interval = min(self.steps, 3 * math.sqrt(cost * self.steps))
        if len(steps) > 1 and self.rule.tol > 0 and self.error < errors[-2] < math.inf:
            rate = math.log(errors[-2] / self.error) / (steps[-1] - steps[-2])
            # A slow decay is a power law, which flattens; a fast one is geometric, and the estimate tightens with it.
            safety_factor = 1.4 if self.error > errors[-2] / 30 else 0.9
            interval = min(interval, safety_factor * math.log(self.error / self.rule.tol) / rate)
        return self.steps + math.ceil(max(interval, cost, self.steps / 30))

    @property
    def total_steps(self) -> int:
        return self.previous_steps + self.steps

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.iteration.name, self.state, self.iteration.parameters, self.steps)

    def build_result(self, kind: Kind, notes: list[str]) -> Result:
        """Return the result of the run; `kind` is what convergence guarantees."""
        converged = self.status == "converged"
        gap = self.rule.compute_gap(self.last)
        accuracy: Accuracy = "estimated" if gap is None else "certified"
        return Result(
            x=self.last.x,
            converged=converged,
            iterations=self.total_steps,
            objective=self.last.objective,
            gap=gap,
            residual=self.error,
            method=self.iteration.name,
            guarantee=Guarantee(kind if converged else "none", self.iteration.basis, accuracy),
            history=self.history,
            state=self.checkpoint,
            outcome=self.describe_outcome(),
            notes=(*notes, *self.iteration.describe()),
            interrupted=self._is_interrupted,
        )

    def describe_outcome(self) -> str:
        if self.status == "diverged":
            return (
                f"Not converged: the iterates became NaN or infinite by step {self.total_steps}, and x is the last "
                "finite one. Check the constants and adjoints that you declared."
            )
        accuracy = f"{self.rule.describe_error(self.error, self.last)}; tol is {self.rule.tol:g}."
        if self.status == "converged":
            return f"Converged in {self.total_steps} iterations: {accuracy}"
        cause = _CAUSES.get(self.status) or self.rule.stall_reason
        return f"Not converged after {self.total_steps} iterations, as {cause}: {accuracy}"


def _is_finite(assessment: Assessment, error: float) -> bool:
    if math.isnan(error) or not math.isfinite(assessment.residual):
        return False
    return (assessment.objective is not None and math.isfinite(assessment.objective)) or math.isfinite(
        max_abs(assessment.x)
    )


_is_warning_suppressed = ContextVar("is_warning_suppressed", default=False)


@contextmanager
def suppress_convergence_warning() -> Iterator[None]:
    """Suppress the warning for a caller that reports `converged` itself. A filter would affect other threads too."""
    token = _is_warning_suppressed.set(True)
    try:
        yield
    finally:
        _is_warning_suppressed.reset(token)


def warn_unless_converged(result: Result) -> Result:
    if not (result.converged or _is_warning_suppressed.get()):
        # Point at the user's call, however deep inside the package the run was.
        warnings.warn(result.outcome, ConvergenceWarning, skip_file_prefixes=(str(Path(__file__).parents[1]),))
    return result
