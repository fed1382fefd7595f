"""Time every command except `fit` as a complete process, against a scikit-image script, and with a cold cache."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.io
import skimage.util

import resolvent
from benchmarks.command_jobs import JOBS
from benchmarks.harness import format_duration, print_header, print_row

# A process inherits the peak memory of its parent, so a small launcher starts each command. If the command starts
# several processes, the launcher reports the largest peak.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.run([sys.executable, *sys.argv[1:]]).returncode
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status)
"""
_FIRST_RUNS = [
    *(f"{task} 600 x 800 PNG" for task in ("deblur,", "inpaint,", "upscale, to")),
    *("denoise, 600 x 800 colour PNG", "ct, 255² from 180 views", "mri, 320², 8 coils", "demo"),
]


class ProcessMeasurement(NamedTuple):
    seconds: float
    megabytes: float
    lines: list[str]


def _run_python(python_arguments, directory, **environment):
    command = [sys.executable, "-c", _LAUNCHER, *python_arguments]
    process = subprocess.run(
        command, cwd=directory, env=os.environ | environment, check=True, capture_output=True, text=True
    )
    *lines, measurements = process.stdout.splitlines()
    return ProcessMeasurement(*map(float, measurements.split()), lines)


def _measure_median_run(python_arguments, directory):
    """Return the median of three runs, or a single run if it takes over 2 s."""
    first_run = _run_python(python_arguments, directory)
    if first_run.seconds > 2:
        return first_run
    return sorted([first_run, _run_python(python_arguments, directory), _run_python(python_arguments, directory)])[1]


def _format_psnr(job, directory):
    if job.truth is None:
        return ""
    x = skimage.util.img_as_float32(skimage.io.imread(directory / job.output))
    return f", {-10 * np.log10(np.mean(np.square(x - job.truth), dtype=float)):.1f} dB"


def _generate_selected_jobs(names, arguments):
    """Yield (name, job, directory) for each job whose name contains a value of `--forms`."""
    # Compile the bytecode, as pip does during installation.
    compileall.compile_dir(Path(resolvent.__file__).parent, quiet=2)
    for name in names:
        if any(form in name for form in arguments.forms or [""]):
            with tempfile.TemporaryDirectory() as directory:
                yield name, JOBS[name](Path(directory)), Path(directory)


def benchmark_commands(arguments):
    """The kernels must already be in the cache, from an earlier run."""
    print_header("command", "process", "of which solving", "scikit-image script", "its time over ours")
    for name, job, directory in _generate_selected_jobs(JOBS, arguments):
        is_solve = job.command.split()[0] not in ("train", "sparsify", "demo")
        resolvent_run = _measure_median_run(
            ["-m", "resolvent", *job.command.split(), *["--json"] * is_solve], directory
        )
        # A batch prints several lines, and has no total solve time because its solves overlap.
        solve_time = (
            format_duration(json.loads(resolvent_run.lines[0])["seconds"])
            if is_solve and len(resolvent_run.lines) == 1
            else ""
        )
        cells = [
            f"{format_duration(resolvent_run.seconds)}, {resolvent_run.megabytes:.0f} MB{_format_psnr(job, directory)}",
            solve_time,
            "",
            "",
        ]
        if job.script:
            peer_run = _measure_median_run(["-c", job.script], directory)
            cells[2] = f"{format_duration(peer_run.seconds)}, {peer_run.megabytes:.0f} MB{_format_psnr(job, directory)}"
            cells[3] = f"{peer_run.seconds / resolvent_run.seconds:.2g}x"
        print_row(name, *cells)


def benchmark_first_runs(arguments):
    print_header("process", "time")
    for name, job, directory in _generate_selected_jobs(_FIRST_RUNS, arguments):
        first_run = _run_python(["-m", "resolvent", *job.command.split()], directory, NUMBA_CACHE_DIR=str(directory))
        print_row(f"{name}, first run", format_duration(first_run.seconds))
    startup_commands = {"resolvent --help": ["-m", "resolvent", "--help"]}
    startup_commands |= {line: ["-c", line] for line in ("import resolvent", "import numpy, scipy.fft")}
    for name, python_arguments in startup_commands.items():
        print_row(
            f"`{name}`",
            format_duration(statistics.median(_run_python(python_arguments, ".").seconds for _ in range(5))),
        )


SUITES = {"commands": benchmark_commands, "first_runs": benchmark_first_runs}
