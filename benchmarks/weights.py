"""Compare the automatic weight with the oracle weight, which maximises the PSNR, on greyscale test images."""

import statistics
from functools import partial

import numpy as np
import PIL.Image
import scipy.optimize
import scipy.signal

import resolvent as rv
from benchmarks.harness import print_header, print_row, time_call
from resolvent.jobs.demo import create_camera_shake_psf


def _run_trial(image, psf, noise, seed):
    """Return the PSNR loss in dB, and the time as a multiple of one solve with a fixed weight."""
    blurred = image if psf is None else scipy.signal.fftconvolve(image, psf, "valid")
    margin = (len(image) - len(blurred)) // 2
    truth = image[margin : len(image) - margin, margin : image.shape[1] - margin]
    y = (blurred + noise * np.random.default_rng(seed).standard_normal(blurred.shape)).astype(np.float32)
    task = partial(rv.denoise, y) if psf is None else partial(rv.deblur, y, psf)
    automatic_seconds, result = time_call(task)
    loss = compute_oracle_loss(task, result, truth)
    fixed_weight_seconds, _ = time_call(partial(task, weight=result.weight))
    return loss, automatic_seconds / fixed_weight_seconds


def compute_oracle_loss(task, result, truth):
    """Return the PSNR that `result` loses against the oracle weight, in dB. A complex image counts as its modulus."""

    def compute_error_db(x):
        return 10 * np.log10(np.mean(((abs(x) if np.iscomplexobj(x) else x) - truth) ** 2))

    optimum = scipy.optimize.minimize_scalar(
        lambda exponent: compute_error_db(task(weight=result.weight * 2**exponent, tol=1e-3).x),
        bounds=(-3, 3),
        options={"xatol": 0.2},
    )
    return max(compute_error_db(result.x) - optimum.fun, 0.0)


def benchmark_weights(arguments):
    if arguments.data is None:
        raise SystemExit("this suite needs --data DIRECTORY, containing the test images in bsd68")
    images = [
        np.asarray(PIL.Image.open(path).convert("L")) / 255 for path in sorted(arguments.data.glob("bsd68/*.png"))
    ]
    print_header("blur", "noise", "mean loss", "worst loss", "median cost in single solves")
    for name, psfs in (
        ("none", [None]),
        ("Gaussian 1.6 and camera shake in turn", [rv.gaussian_psf(1.6), create_camera_shake_psf()]),
    ):
        for noise in 0.01, 0.03, 0.1:
            losses, costs = zip(*(_run_trial(x, psfs[i % len(psfs)], noise, i) for i, x in enumerate(images)))
            print_row(
                name,
                noise,
                f"{np.mean(losses):.2f} dB",
                f"{max(losses):.2f} dB",
                f"{statistics.median(costs):.1f}",
            )


SUITES = {"weights": benchmark_weights}
