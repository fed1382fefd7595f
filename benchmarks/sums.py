"""General sums: the automatic plan against the peers, the named schemes, and itself without acceleration."""

import statistics
import warnings
from functools import partial

import numpy as np

from benchmarks.harness import (
    BenchmarkRunner,
    format_duration,
    format_peer_cell,
    format_resolvent_cell,
    measure_median_seconds,
    print_header,
    print_row,
    time_call,
    time_resolvent,
)
from benchmarks.sum_cases import FORMS, SumCase
from benchmarks.sum_peers import PEERS
from resolvent.planning.planner import SCHEMES
from resolvent.schemes.scheme import UnsuitableError


def _generate_cases(arguments):
    for form in FORMS:
        for is_large in False, True:
            if not arguments.forms or form in arguments.forms:
                yield f"{form.replace('_', ' ')}, {'large' if is_large else 'small'}", SumCase(form, is_large)


def _compute_reference_solution(case):
    x = case.solve(tol=case.tol / 30).x
    return np.concatenate([block.ravel() for block in x]) if isinstance(x, tuple) else x.ravel()


def benchmark_sums(arguments):
    runner = BenchmarkRunner(max_time_ratio=6)
    ratios = []
    print_header("problem", "Resolvent", "method", *(peer.name for peer in PEERS))
    for name, case in _generate_cases(arguments):
        case.solution = runner.call_in_process("resolvent", _compute_reference_solution, case)
        _, resolvent_timing, peer_timings = runner.compare_with_peers(
            case, PEERS, case.compute_objective(case.solution)
        )
        ratios.append(min(peer.seconds for peer in peer_timings) / resolvent_timing.seconds)
        print_row(
            name,
            format_resolvent_cell(resolvent_timing),
            resolvent_timing.setting,
            *(format_peer_cell(peer, resolvent_timing) for peer in peer_timings),
        )
    print(f"\nAgainst the faster peer: at least {statistics.geometric_mean(ratios):.1f}x in geometric mean.")


def _time_with_limit(case, time_limit, **options):
    """Return (median time, result), or None if the solve does not converge within about `time_limit` seconds."""
    run = partial(case.solve, tol=case.tol, **options)
    max_iter = 2
    while True:
        elapsed, result = time_call(partial(run, max_iter=max_iter))
        if result.converged:
            return measure_median_seconds(run, time_call(run)[0]), result
        if elapsed > time_limit or max_iter > 50_000:
            return None
        max_iter = int(max_iter * min(8, max(1.5, 1.2 * time_limit / elapsed)))


def benchmark_plans(arguments):
    warnings.simplefilter("ignore")
    print_header(
        "problem", "automatic plan", "best named scheme", "time ratio", "without acceleration: iterations, time"
    )
    iteration_ratios = []
    for name, case in _generate_cases(arguments):
        optimum = case.compute_objective(_compute_reference_solution(case))
        automatic = time_resolvent(case, optimum, {})
        scheme_seconds = {}
        for method in SCHEMES:
            time_limit = min([automatic.seconds, *scheme_seconds.values()])
            try:
                measurement = _time_with_limit(case, time_limit, method=method)
            except UnsuitableError:
                continue
            if measurement:
                scheme_seconds[method], result = measurement
                objective = case.evaluate_result(result)
                assert objective <= optimum * (1 + 10 * case.tol), f"{method} stopped early on {name}"
        cells = "slower", "under 1"
        if scheme_seconds:
            fastest_scheme = min(scheme_seconds, key=scheme_seconds.get)
            seconds = scheme_seconds[fastest_scheme]
            cells = f"{fastest_scheme}, {format_duration(seconds)}", f"{automatic.seconds / seconds:.2f}"
        unaccelerated_cell = "not used"
        unaccelerated_method = "forward-backward" if automatic.setting == "fista" else "auto"
        if "Acceleration" in case.solve(tol=case.tol).explain():
            seconds, result = _time_with_limit(case, 60, acceleration="none", method=unaccelerated_method)
            iteration_ratios.append(result.iterations / automatic.iterations)
            unaccelerated_cell = f"{iteration_ratios[-1]:.1f}x, {seconds / automatic.seconds:.1f}x"
        print_row(
            name,
            f"{automatic.setting}, {automatic.iterations} steps, {format_duration(automatic.seconds)}",
            *cells,
            unaccelerated_cell,
        )
    if iteration_ratios:
        print(
            f"\nAcceleration cuts the iterations {statistics.geometric_mean(iteration_ratios):.1f}x in geometric mean."
        )


SUITES = {"sums": benchmark_sums, "plans": benchmark_plans}
