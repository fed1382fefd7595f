"""Protection of a long run: a graceful stop on Ctrl-C, the best iterate so far, and periodic checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import ClassVar

from resolvent.backend.arrays import Array, copy
from resolvent.backend.signals import has_default_sigint_handler, override_sigint_handler
from resolvent.fixedpoint.iteration import Assessment
from resolvent.fixedpoint.result import Checkpoint

# Before this time, Ctrl-C raises KeyboardInterrupt. Such a short run has no result worth keeping, and is probably one
# of many in a loop that the user wants to stop.
_MIN_SECONDS_BEFORE_GRACEFUL_STOP = 0.1
# A second Ctrl-C within this time also raises KeyboardInterrupt, even if it arrives during a later run.
_REPEATED_SIGINT_SECONDS = 2.0

SaveCallback = Callable[[Checkpoint, Array, int], None]
"""Takes the iteration's state, the current solution, and the total number of steps of all methods."""


class RunMonitor:
    """Handles Ctrl-C for a run, tracks its best iterate, and calls `save_callback` every `save_interval` seconds."""

    _last_sigint_time: ClassVar[float] = -math.inf

    def __init__(self, save_callback: SaveCallback | None = None, save_interval: float = math.inf) -> None:
        self._save_callback = save_callback
        self._save_interval = save_interval
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time
        self.interrupted = False
        self._best: tuple[Assessment, float] | None = None

    @property
    def _has_just_started(self) -> bool:
        return time.monotonic() < self._start_time + _MIN_SECONDS_BEFORE_GRACEFUL_STOP

    def handle_sigint(self) -> AbstractContextManager:
        """Return a context in which Ctrl-C only sets `interrupted`. An aborted step would leave its buffers corrupt.

        A handler that the application has installed stays in place.
        """
        return override_sigint_handler(self._record_sigint) if has_default_sigint_handler() else nullcontext()

    def _record_sigint(self, *_: object) -> None:
        current_time = time.monotonic()
        is_repeated = current_time < RunMonitor._last_sigint_time + _REPEATED_SIGINT_SECONDS
        RunMonitor._last_sigint_time = current_time
        if self.interrupted or self._has_just_started or is_repeated:
            raise KeyboardInterrupt
        self.interrupted = True

    @property
    def is_save_due(self) -> bool:
        return self._save_callback is not None and time.monotonic() >= self._last_save_time + self._save_interval

    def save(self, state: Checkpoint, x: Array, total_steps: int) -> None:
        if self._save_callback:
            self._save_callback(state, x, total_steps)
            self._last_save_time = time.monotonic()

    def update_best_iterate(self, assessment: Assessment, error: float, is_watched: bool) -> None:
        """Store a copy of the assessed iterate if it is the best so far; most methods are not monotone.

        A run that has just started skips the copy, unless it `is_watched` by a callback, which may interrupt it.
        """
        if (is_watched or not self._has_just_started) and self.select_best_iterate(assessment, error)[0] is assessment:
            # `get_duals` reads the iteration's buffers, so it is invalid after the next step.
            self._best = replace(assessment, x=copy(assessment.x), get_duals=None), error

    def select_best_iterate(self, assessment: Assessment, error: float) -> tuple[Assessment, float]:
        """Return `assessment` and `error`, or the stored best pair if that is better."""
        if self._best is None:
            return assessment, error
        best, best_error = self._best
        if best.objective is None or assessment.objective is None:
            is_stored_better = best_error < error
        else:
            is_stored_better = best.objective < assessment.objective and best.infeasibility <= assessment.infeasibility
        return self._best if is_stored_better else (assessment, error)
