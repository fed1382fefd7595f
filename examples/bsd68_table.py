"""Deblurring BSD68 under the eight kernels of Levin et al., in the protocol of Pesquet et al. (2021).

    python examples/bsd68_table.py DATA [--methods TV learned] [--images 68] [--dncnn FILE] [--tune]

The blur is circular, the noise level is 0.01, and the PSNR excludes a border of 6 pixels. DATA must contain bsd68/ and
blur_kernels/. `--tune` prints the sweep that determined WEIGHT_FACTORS, on 16 images of bsds_train_color/ that no
network was trained on. The method BM3D requires the package `bm3d`. To train the DnCNN for `--dncnn`, run:

    resolvent train DATA/train400 -o FILE --method plain --depth 7 --width 32
"""

import argparse
import functools
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import resolvent as rv

NOISE = 0.01
BORDER = 6
# The weight of each method, as a multiple of the TV weight that is selected from the observation.
WEIGHT_FACTORS = {
    "wavelet": 2.55,
    "TV": 1.1,
    "realSN": 1.1,
    "DnCNN": 0.7,
    "BM3D": 1.0,
    "certified": 1.0,
    "learned": 1.0,
}
# These methods have no convergence guarantee and reach their best PSNR early, so they stop after a fixed count.
FIXED_ITERATION_COUNTS = {"realSN": 8, "DnCNN": 8, "BM3D": 8}


def load_greyscale(path):
    return np.asarray(Image.open(path).convert("L"), np.float32) / 255


def load_levin_kernels(data_directory):
    return [np.load(data_directory / "blur_kernels" / f"levin09_{kernel_index}.npy") for kernel_index in range(1, 9)]


def simulate_observation(truth, kernel, seed, noise=NOISE):
    """Return `truth` after circular convolution with `kernel`, plus Gaussian noise of standard deviation `noise`."""
    blurred = rv.Convolution(kernel.reshape(kernel.shape + (1,) * (truth.ndim - 2)), truth.shape, "periodic")(truth)
    return blurred + noise * np.random.default_rng(seed).standard_normal(truth.shape, np.float32)


def compute_psnr(x, truth):
    """Return the PSNR in dB for a peak value of 1, excluding BORDER pixels on each side."""
    return float(-10 * np.log10(np.mean((x - truth)[BORDER:-BORDER, BORDER:-BORDER] ** 2)))


load_cached_denoiser = functools.cache(rv.nn.load_denoiser)


def get_prior(method, dncnn_path):
    """Return the `prior` argument of `rv.deblur` for a method name."""
    if method == "BM3D":
        import bm3d

        return lambda x, sigma: bm3d.bm3d(x, sigma)
    if method in ("wavelet", "TV"):
        return method.lower()
    return load_cached_denoiser(dncnn_path if method == "DnCNN" else method.lower())


def score_methods(truth, kernel, seed, methods, dncnn_path=None, scale=1.0):
    """Return the PSNR of the observation and of each method. `scale` multiplies every weight."""
    y = simulate_observation(truth, kernel, seed)
    psnrs = {"observation": compute_psnr(y, truth)}
    options = {"boundary": "periodic", "noise": NOISE}
    with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
        tv_result = rv.deblur(y, kernel, max_iter=1, **options)
        for method in methods:
            method_options = options | {
                "prior": get_prior(method, dncnn_path),
                "weight": scale * WEIGHT_FACTORS[method] * tv_result.weight,
                "noise": tv_result.noise,
            }
            if method in FIXED_ITERATION_COUNTS:
                method_options |= {"max_iter": FIXED_ITERATION_COUNTS[method], "nonnegative": False}
            result = rv.deblur(y, kernel, **method_options)
            assert result.converged or method in FIXED_ITERATION_COUNTS, result.outcome
            psnrs[method] = compute_psnr(result.x, truth)
    return psnrs


def compute_table(truths, kernels, methods, dncnn_path=None):
    """Return, for each method, the mean PSNR under each kernel."""
    cells = [
        [score_methods(truth, kernel, (kernel_index, index), methods, dncnn_path) for index, truth in enumerate(truths)]
        for kernel_index, kernel in enumerate(kernels)
    ]
    return {name: [np.mean([cell[name] for cell in column]) for column in cells] for name in cells[0][0]}


def print_weight_sweep(data_directory, methods, dncnn_path):
    """Print the mean PSNR of each method at 0.8, 1 and 1.25 times its weight."""
    truths = map(load_greyscale, sorted((data_directory / "bsds_train_color").iterdir())[-16:])
    kernels = load_levin_kernels(data_directory)
    cases = [(truth, kernels[index % 8], index) for index, truth in enumerate(truths)]
    for scale in 0.8, 1.0, 1.25:
        cells = [score_methods(*case, methods, dncnn_path, scale) for case in cases]
        print(f"x {scale}:", {name: round(float(np.mean([cell[name] for cell in cells])), 3) for name in methods})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--methods", nargs="+", choices=WEIGHT_FACTORS, default=["wavelet", "TV", "realSN", "certified", "learned"]
    )
    parser.add_argument("--images", type=int, default=68, help="the number of images to use, in file name order")
    parser.add_argument("--kernels", default="abcdefgh")
    parser.add_argument("--dncnn", type=Path)
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    if arguments.tune:
        print_weight_sweep(arguments.data, arguments.methods, arguments.dncnn)
    else:
        images = [load_greyscale(path) for path in sorted((arguments.data / "bsd68").iterdir())[: arguments.images]]
        selected_kernels = [
            kernel
            for letter, kernel in zip("abcdefgh", load_levin_kernels(arguments.data))
            if letter in arguments.kernels
        ]
        for name, row in compute_table(images, selected_kernels, arguments.methods, arguments.dncnn).items():
            print(f"| {name} |", " | ".join(f"{value:.2f}" for value in [*row, np.mean(row)]), "|")
