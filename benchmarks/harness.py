"""Measure the time and peak memory to reach an objective within `tol` of a reference value.

Resolvent receives only `tol`, and its time includes planning and stopping tests. A peer runs with its best setting and
the smallest iteration count that reaches the accuracy. Each library runs in a separate process, one at a time.
"""

import math
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


class Case:
    """A benchmark problem. It must be picklable, because it is sent to other processes."""

    name: str
    tol: float
    device = "cpu"

    def compute_objective(self, x: np.ndarray) -> float:
        """Return the objective at `x`, computed in float64 and independently of Resolvent."""
        raise NotImplementedError

    def solve(self, **options: Any) -> Any:
        """Run Resolvent's public call, from the data to the result."""
        raise NotImplementedError

    def evaluate_result(self, result: Any) -> float:
        """Return the objective of a Resolvent result."""
        return self.compute_objective(result.x)

    def compute_reference(self) -> float:
        """Return the reference objective, from a solve at a 30 times smaller tolerance."""
        return self.evaluate_result(self.solve(tol=self.tol / 30))


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[Any, Any], Callable[[int], Any]]
    """Maps (case, setting) to a function that runs a given number of iterations. Only that function is timed."""
    settings: Sequence[Any] = (None,)


@dataclass
class Timing:
    seconds: float
    reached: bool = True
    """Whether the accuracy was reached. If False, `seconds` is the time limit."""
    iterations: int = 0
    error: float = math.nan
    megabytes: float = math.nan
    setting: Any = None


def read_memory_megabytes(key: str) -> float:
    """Return the field `key` of /proc/self/status, such as "VmRSS", in MiB."""
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_peak_megabytes(run: Callable[[], Any]) -> float:
    """Return the peak increase of resident memory during `run()`, after trimming the heap (Linux only)."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline = read_memory_megabytes("VmRSS")
    run()
    return read_memory_megabytes("VmHWM") - baseline


def time_call(run: Callable[[], Any]) -> tuple[float, Any]:
    """Return the duration of `run()` in seconds, and its return value."""
    start_time = time.perf_counter()
    value = run()
    return time.perf_counter() - start_time, value


def measure_median_seconds(run: Callable[[], Any], first_seconds: float) -> float:
    """Return the median time of up to 15 runs, including a completed one that took `first_seconds`.

    Slower runs are repeated less often, and a run of more than 5 s is not repeated.
    """
    repeat_count = 0 if first_seconds > 5 else min(14, max(2, int(1 / first_seconds) // 2 * 2))
    return statistics.median([first_seconds, *(time_call(run)[0] for _ in range(repeat_count))])


def time_resolvent(case: Case, reference: float, options: dict[str, Any]) -> Timing:
    def run() -> Any:
        return case.solve(tol=case.tol, **options)

    result = run()  # Warm-up, which compiles the kernels.
    megabytes = measure_peak_megabytes(run)
    seconds = measure_median_seconds(run, time_call(run)[0])
    error = (case.evaluate_result(result) - reference) / abs(reference)
    return Timing(seconds, error <= case.tol, result.iterations, error, megabytes, result.method)


def time_peer(case: Case, reference: float, peer: Peer, time_limit: float) -> Timing:
    """Return the timing of the fastest setting of `peer`, within `time_limit` seconds.

    A setting is abandoned once it is slower than the fastest one so far.
    """

    def compute_error(x: Any) -> float:
        return abs(case.compute_objective(np.asarray(x)) / reference - 1)

    fastest = Timing(time_limit, reached=False)
    for setting in peer.settings:
        run = peer.prepare(case, setting)
        if run is None:
            continue
        run(2)
        long_seconds, short_seconds = (time_call(lambda: run(count))[0] for count in (12, 2))  # noqa: B023
        # The lower bound guards against timing noise: an estimate near zero would make the search run for hours.
        seconds_per_iteration = max((long_seconds - short_seconds) / 10, long_seconds / 50)
        timing = _find_min_iterations(run, compute_error, case.tol, seconds_per_iteration, fastest)
        if timing and (not fastest.reached or timing.seconds < fastest.seconds):
            fastest = timing
            timing.setting = setting
            fastest_run = run
    if fastest.reached:
        fastest.seconds = measure_median_seconds(lambda: fastest_run(fastest.iterations), fastest.seconds)
        fastest.megabytes = measure_peak_megabytes(lambda: fastest_run(min(fastest.iterations, 12)))
    return fastest


def _find_min_iterations(
    run: Callable[[int], Any],
    compute_error: Callable[[Any], float],
    tol: float,
    seconds_per_iteration: float,
    fastest: Timing,
) -> Timing | None:
    """Find the smallest iteration count whose error is at most `tol`, to within 6 %.

    The error is interpolated as a power of the count. Return None if `tol` is not reached in `fastest.seconds`.
    """
    max_count = max(2, int(fastest.seconds / seconds_per_iteration))
    last_failure = (1, 1.0)
    success = None
    count = max_count if fastest.reached else max(2, max_count // 8)
    while True:
        seconds, x = time_call(lambda: run(count))  # noqa: B023
        error = compute_error(x)
        if error <= tol:
            success = Timing(seconds, True, count, error)
        elif count >= max_count or not math.isfinite(error):
            return success
        else:
            previous_failure = last_failure
            last_failure = (count, error)
        if success and success.iterations <= max(1.06 * last_failure[0], last_failure[0] + 1):
            return success
        if success:
            n0, e0 = last_failure
            n1, e1 = success.iterations, max(success.error, tol / 30)
        else:
            n0, e0 = previous_failure
            n1, e1 = last_failure
        rate = max(math.log(e0 / e1) / math.log(n1 / n0), 1.0)
        predicted_count = n1 * math.exp(min(3.0, math.log(e1 / tol) / rate))
        if success:
            count = max(n0 + 1, round(min(max(predicted_count, 1.05 * n0), n1 / 1.05, n1 - 1)))
        else:
            count = min(max_count, math.ceil(max(1.05 * predicted_count, 1.2 * n1)))


_EXECUTORS: dict[str, ProcessPoolExecutor] = {}


def _call_without_warnings(function: Callable[..., Any], *arguments: Any) -> Any:
    warnings.simplefilter("ignore")
    return function(*arguments)


@dataclass
class BenchmarkRunner:
    max_time_ratio: float
    """A peer's time limit, as a multiple of Resolvent's time."""

    def call_in_process(self, process_name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` in the worker process named `process_name`, which is started on first use."""
        if process_name not in _EXECUTORS:
            _EXECUTORS[process_name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return _EXECUTORS[process_name].submit(_call_without_warnings, function, *arguments).result()

    def compare_with_peers(
        self, case: Case, peers: Sequence[Peer], reference: float | None = None
    ) -> tuple[float, Timing, list[Timing]]:
        """Return the reference objective, Resolvent's timing and the timing of each peer."""
        reference = reference or self.call_in_process("resolvent", Case.compute_reference, case)
        resolvent_timing = self.call_in_process("resolvent", time_resolvent, case, reference, {})
        time_limit = max(self.max_time_ratio * resolvent_timing.seconds, 0.3)
        peer_timings = [self.call_in_process(peer.name, time_peer, case, reference, peer, time_limit) for peer in peers]
        return reference, resolvent_timing, peer_timings


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_resolvent_cell(timing: Timing) -> str:
    suffix = "" if timing.reached else ", MISSED"
    return f"{format_duration(timing.seconds)}, {timing.megabytes:.0f} MB, error {timing.error:.0e}{suffix}"


def format_peer_cell(peer_timing: Timing, resolvent_timing: Timing) -> str:
    ratio = peer_timing.seconds / resolvent_timing.seconds
    ratio_text = f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x"
    if not peer_timing.reached:
        return f"over {ratio_text}"
    return f"**{ratio_text}** ({format_duration(peer_timing.seconds)}, {peer_timing.megabytes:.0f} MB)"
