"""Time every public operator and prox against the fastest peer, on small, medium and large inputs."""

import math
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.catalogue_operators import Call, CatalogueCase, generate_operator_cases, generate_scanner_cases
from benchmarks.catalogue_proxes import generate_cases_without_peers, generate_iterative_cases, generate_prox_cases
from benchmarks.harness import format_duration, measure_peak_megabytes, print_header, print_row, time_call

# The sizes are prime. The images are float32, and the volume is float64.
SHAPES = {"31 x 37": (31, 37), "509 x 521": (509, 521), "1601 x 1657": (1601, 1657), "61 x 67 x 71": (61, 67, 71)}


def _wait_until_idle() -> None:
    """Wait until the threads of the previous call have stopped busy-waiting."""
    for _ in range(100):
        start_cpu_time = time.process_time()
        time.sleep(0.005)
        if time.process_time() - start_cpu_time < 0.001:
            return


def _measure_call(call: Call, fastest_seconds: float = math.inf) -> tuple[float, np.ndarray]:
    """Return the median time of 3 to 201 calls after a warm-up call, and the flattened result.

    A call is not repeated if it takes over 0.25 s, or over both 5 ms and three times `fastest_seconds`.
    """
    _wait_until_idle()
    result = np.asarray(call()).ravel()
    first_seconds = time_call(call)[0]
    if first_seconds > 0.25 or first_seconds > max(3 * fastest_seconds, 0.005):
        return first_seconds, result
    return statistics.median(time_call(call)[0] for _ in range(min(201, max(3, int(0.03 / first_seconds))))), result


def _is_same_result(result: np.ndarray, peer_result: np.ndarray) -> bool:
    return result.shape == peer_result.shape and np.linalg.norm(result - peer_result) <= 1e-3 * np.linalg.norm(result)


def _compare_calls(resolvent_call: Call, peers: dict[str, Call]) -> str:
    """Return a table cell with Resolvent's time and, in bold, the fastest peer's time divided by it.

    An asterisk marks a peer whose result differs.
    """
    resolvent_seconds, result = _measure_call(resolvent_call)
    peer_seconds = math.inf
    fastest_peer = ""
    marker = ""
    for name, peer in peers.items():
        seconds, peer_result = _measure_call(peer, peer_seconds)
        if seconds < peer_seconds:
            peer_seconds = seconds
            fastest_peer = name
            marker = "" if _is_same_result(result, peer_result) else "\\*"
    if not peers:
        return format_duration(resolvent_seconds)
    if max(resolvent_seconds, peer_seconds) < 0.1:
        # The speed of a shared machine drifts, so both calls are measured twice more, alternately.
        timings = [
            (resolvent_seconds, peer_seconds),
            *((_measure_call(resolvent_call)[0], _measure_call(peers[fastest_peer])[0]) for _ in range(2)),
        ]
        resolvent_seconds, peer_seconds = map(statistics.median, zip(*timings))
    ratio = peer_seconds / resolvent_seconds
    decimals = 1 if ratio < 10 else 0
    return f"{format_duration(resolvent_seconds)} **{ratio:.{decimals}f}x** {fastest_peer}{marker}"


def _print_table(
    title: str, generate_cases: Callable[[np.ndarray], Iterator[CatalogueCase]], arguments: Namespace
) -> None:
    """Print one row per case. The last column is the peak memory increase on the largest input, over its size."""
    rng = np.random.default_rng(0)
    images = [rng.standard_normal(shape, float if len(shape) > 2 else np.float32) for shape in SHAPES.values()]
    print_header(title, *SHAPES, "memory")
    for cases in zip(*map(generate_cases, images), strict=True):
        if arguments.forms and not cases[0].name.startswith(tuple(arguments.forms)):
            continue
        calls_per_image = [case.prepare() for case in cases]
        cells = [_compare_calls(*calls) if calls else "" for calls in calls_per_image]
        image, (resolvent_call, _) = max(
            ((x, calls) for x, calls in zip(images, calls_per_image) if calls), key=lambda pair: pair[0].size
        )
        print_row(cases[0].name, *cells, f"{measure_peak_megabytes(resolvent_call) * 2**20 / image.nbytes:.1f}")


def benchmark_operators(arguments: Namespace) -> None:
    _print_table("operator", generate_operator_cases, arguments)


def benchmark_scanners(arguments: Namespace) -> None:
    _print_table("operator", generate_scanner_cases, arguments)


def benchmark_proxes(arguments: Namespace) -> None:
    _print_table("prox", generate_prox_cases, arguments)


def benchmark_proxes_without_peers(arguments: Namespace) -> None:
    _print_table("prox", generate_cases_without_peers, arguments)


def benchmark_iterative_proxes(arguments: Namespace) -> None:
    _print_table("prox", generate_iterative_cases, arguments)


SUITES = {
    "operators": benchmark_operators,
    "scanners": benchmark_scanners,
    "proxes": benchmark_proxes,
    "lone_proxes": benchmark_proxes_without_peers,
    "iterative_proxes": benchmark_iterative_proxes,
}
