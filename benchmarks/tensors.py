"""The time of CPU tensors relative to NumPy arrays, and the time and memory of gradients through a solve."""

import statistics
from functools import partial

import numpy as np

import resolvent as rv
from benchmarks.harness import (
    BenchmarkRunner,
    format_duration,
    measure_peak_megabytes,
    print_header,
    print_row,
    time_call,
)
from benchmarks.imaging import add_noise, load_photograph
from resolvent.imaging.phantom import ellipses, ring_of_coils


def _create_jobs(size):
    image = load_photograph("camera", size)
    rng = np.random.default_rng(0)
    psf = rv.gaussian_psf(1.6)
    y = add_noise(image, 0.05)
    known = rng.random(image.shape) > 0.5
    maps = ring_of_coils(size, 4)
    blurred = add_noise(rv.Convolution(psf, y.shape)(image), 0.01)
    radon = rv.Radon(y.shape, np.arange(45) * np.pi / 45)
    kspace_mask = known[0] | (abs(np.arange(size) - size // 2) < 8)
    matrix = rng.normal(size=(size, 4 * size))
    return {
        "denoise": (partial(rv.denoise, weight=0.05), y),
        "denoise, automatic weight": (rv.denoise, y),
        "deblur": (partial(rv.deblur, psf=psf, weight=1e-3, boundary="periodic"), blurred),
        "inpaint": (partial(rv.inpaint, known=known, weight=0.05), y),
        "upscale": (partial(rv.upscale, factor=2, weight=0.05), y[::2, ::2].copy()),
        "ct": (partial(rv.ct, angles=radon.angles, weight=size / 100), add_noise(radon(ellipses(size)), size / 400)),
        "mri": (partial(rv.mri, mask=kspace_mask, coils=maps, weight=0.02, prior="wavelet"), rv.Sense(maps)(y)),
        "lasso": (lambda y: rv.solve(rv.SquaredL2(y) @ matrix + size**0.5 * rv.L1()), rng.normal(size=size)),
        "Radon": (radon, y),
        "Wavelet": (rv.Wavelet(y.shape), y),
        "Gradient": (rv.Gradient(y.shape), y),
        "prox of L21": (rv.L21().prox, y),
    }


def _compare_tensor_with_numpy(run, array):
    """Return a table cell with the ratio of the median times, from alternating runs."""
    import torch

    calls = [partial(run, array), partial(run, torch.tensor(array))]
    seconds = []
    while len(seconds) < 6 or np.sum(seconds[1:]) < 0.3:
        seconds.append([time_call(call)[0] for call in calls])
    numpy_seconds, tensor_seconds = map(statistics.median, zip(*seconds[1:]))
    return f"{tensor_seconds / numpy_seconds:.2f} ({format_duration(numpy_seconds)})"


def benchmark_tensors(arguments):
    jobs = [_create_jobs(size) for size in arguments.sizes]
    print_header("job", *(f"{size}²" for size in arguments.sizes))
    for name in jobs[0]:
        print_row(name, *(_compare_tensor_with_numpy(*jobs_at_size[name]) for jobs_at_size in jobs))


def _measure_gradient(size, mode, tol):
    import torch

    image = torch.tensor(load_photograph("camera", size), dtype=torch.float32)
    deblur, y = _create_jobs(size)["deblur"]
    measured = {}

    def compute_loss(weight, **options):
        result = deblur(torch.tensor(y), weight=weight, **options)
        return result, ((result.x - image) ** 2).sum()

    def compute_gradient():
        weight = torch.tensor(1e-3, requires_grad=True)
        result, loss = compute_loss(weight, tol=tol, gradient=mode)
        measured["iterations"] = result.iterations
        measured["gradient"] = float(*torch.autograd.grad(loss, weight))

    upper_loss, lower_loss = (float(compute_loss(1e-3 + offset, tol=1e-7)[1]) for offset in (2e-5, -2e-5))
    compute_gradient()
    seconds, megabytes = time_call(partial(measure_peak_megabytes, compute_gradient))
    error = abs(measured["gradient"] * 4e-5 / (upper_loss - lower_loss) - 1)
    return measured["iterations"], format_duration(seconds), f"{megabytes:.0f} MB", f"{error:.1%}"


def benchmark_gradients(arguments):
    print_header("size", "gradient", "tol", "steps", "solve and backward", "memory", "off finite differences by")
    for size in arguments.sizes:
        for mode in "implicit", "unrolled":
            for tol in 1e-3, 1e-5:
                print_row(
                    f"{size}²",
                    mode,
                    f"{tol:.0e}",
                    *BenchmarkRunner(0).call_in_process(mode, _measure_gradient, size, mode, tol),
                )


SUITES = {"tensors": benchmark_tensors, "gradients": benchmark_gradients}
