"""The learned priors: time compared with the published method, and Jacobian norms in the runs of the PSNR table."""

import statistics
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

import resolvent as rv
from benchmarks.harness import (
    format_duration,
    measure_median_seconds,
    measure_peak_megabytes,
    print_header,
    print_row,
    time_call,
)

_PUBLISHED_STEPS = 300
_TIMED_STEPS = 5


def _load_cases(data_directory: Path) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return (truth, kernel, observation) for each BSD68 image, cycling through the kernels of the PSNR table."""
    from examples.bsd68_table import load_greyscale, load_levin_kernels, simulate_observation

    kernels = load_levin_kernels(data_directory)
    truths = map(load_greyscale, sorted((data_directory / "bsd68").iterdir()))
    return [(x, kernels[i % 8], simulate_observation(x, kernels[i % 8], (i % 8, i))) for i, x in enumerate(truths)]


def _estimate_published_seconds(y: np.ndarray) -> float:
    """Estimate the published method's network time from the median step, in the faster PyTorch memory format."""
    import torch

    layers = rv.nn.DnCNN(depth=20, leaky=True).residual.eval()
    x = torch.from_numpy(y)[None, None]
    step_seconds = []
    for layout in torch.contiguous_format, torch.channels_last:
        layers.to(memory_format=layout)
        with torch.inference_mode():
            step_seconds.append(statistics.median(time_call(lambda: layers(x))[0] for _ in range(_TIMED_STEPS)))
    return _PUBLISHED_STEPS * min(step_seconds)


def benchmark_learned_speed(arguments: Namespace) -> None:
    cases = _load_cases(arguments.data)[:8]
    published_seconds = _estimate_published_seconds(cases[0][2])
    print(f"\nThe published recipe takes {format_duration(published_seconds)}.")
    print_header("call, with the weight chosen from the data", "time", "steps", "memory", "against the recipe")
    calls = {
        '`"learned"`, periodic': {"prior": "learned", "boundary": "periodic", "noise": 0.01},
        '`"learned"`, all defaults': {"prior": "learned"},
        '`"certified"`, periodic': {"prior": "certified", "boundary": "periodic", "noise": 0.01},
    }
    for name, options in calls.items():
        runs = [lambda k=kernel, y=y, o=options: rv.deblur(y, k, **o) for _, kernel, y in cases]
        runs[0]()
        times, results = zip(*map(time_call, runs))
        seconds = statistics.median(times)
        steps = statistics.median(result.iterations for result in results)
        print_row(
            name,
            format_duration(seconds),
            f"{steps:.0f}",
            f"{measure_peak_megabytes(runs[0]):.0f} MB",
            f"{published_seconds / seconds:.0f}x",
        )
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray((255 * cases[0][2].clip(0, 1)).round().astype(np.uint8)).save(f"{directory}/in.png")
        np.save(f"{directory}/k.npy", cases[0][1])
        command_line = [
            sys.executable,
            "-m",
            "resolvent",
            "deblur",
            "in.png",
            "--psf",
            "k.npy",
            "--prior",
            "learned",
            "-o",
            "out.png",
        ]

        def run_command() -> None:
            subprocess.run(command_line, cwd=directory, check=True, capture_output=True)

        seconds = measure_median_seconds(run_command, time_call(run_command)[0])
        print_row(
            "`resolvent deblur --prior learned`",
            format_duration(seconds),
            "",
            "",
            f"{published_seconds / seconds:.0f}x",
        )


def benchmark_learned_jacobians(arguments: Namespace) -> None:
    """Estimate ‖∇(2J − I)‖ by 100 power iterations. The guided J is captured from the solve that restored the image."""
    import torch

    network = rv.nn.load_denoiser("learned")
    captured = {}
    create_guided = network.guided

    def capture_guided_denoiser(guide: torch.Tensor) -> object:
        captured["denoiser"] = create_guided(guide)

        def record_and_denoise(x: torch.Tensor) -> torch.Tensor:
            captured["last_input"] = x
            return captured["denoiser"](x)

        return record_and_denoise

    network.guided = capture_guided_denoiser
    norms = []
    for truth, kernel, y in _load_cases(arguments.data):
        x = rv.deblur(y, kernel, prior=network, boundary="periodic", noise=0.01).x
        # The solver passes a rescaled image to the network.
        image = torch.from_numpy(truth)[None, None]
        scaled = image * float(captured["denoiser"](captured["last_input"]).std() / x.std())
        points = (
            (network.precompute_forward(), image),
            (captured["denoiser"], scaled),
            (captured["denoiser"], captured["last_input"]),
        )
        norms.append(
            [rv.nn.jacobian_norm(rv.nn.reflection(J), point, 100, symmetric=True).item() for J, point in points]
        )
        print(len(norms), *(f"{norm:.5f}" for norm in norms[-1]), file=sys.stderr, flush=True)
    print_header("denoiser", "at", "largest norm")
    labels = ("plain", "the test images"), ("guided", "the test images"), ("guided", "the limits")
    for label, max_norm in zip(labels, np.max(norms, axis=0)):
        print_row(*label, f"{max_norm:.4f}")


SUITES = {"learned_speed": benchmark_learned_speed, "learned_jacobians": benchmark_learned_jacobians}
