"""Compare Newton's method with Resolvent's FISTA on the published experiments."""

import argparse
import statistics

import resolvent as rv
from benchmarks.harness import format_duration, measure_median_seconds, print_header, print_row, time_call
from examples.newton import create_sparse_logistic_problem, create_trace_norm_problem


def benchmark_newton(arguments: argparse.Namespace) -> None:
    print_header("experiment, 7 draws", "Newton", "FISTA", "ratio of medians", "least and largest ratio")
    for name, create_problem in {
        "sparse logistic": create_sparse_logistic_problem,
        "trace norm": create_trace_norm_problem,
    }.items():
        times = {"newton": [], "fista": []}
        for seed in range(100, 107):
            problem = create_problem(seed)
            for method, seconds in times.items():

                def run_solver(problem=problem, method=method):
                    assert rv.solve(problem, method=method, tol=1e-10, max_iter=10**6).converged

                run_solver()
                seconds.append(measure_median_seconds(run_solver, time_call(run_solver)[0]))
        newton_seconds, fista_seconds = map(statistics.median, times.values())
        ratios = [b / a for a, b in zip(*times.values())]
        cells = (
            format_duration(newton_seconds),
            format_duration(fista_seconds),
            f"**{fista_seconds / newton_seconds:.0f}x**",
            f"{min(ratios):.1f}x, {max(ratios):.0f}x",
        )
        print_row(name, *cells)


SUITES = {"newton": benchmark_newton}
