"""TV denoising and deblurring of scikit-image's sample photographs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.fft
import scipy.signal
import skimage

import resolvent as rv
from benchmarks.harness import (
    BenchmarkRunner,
    Case,
    format_peer_cell,
    format_resolvent_cell,
    print_header,
    print_row,
    time_resolvent,
)
from benchmarks.imaging_peers import DEBLURRING_PEERS, DENOISING_PEERS
from resolvent.jobs.demo import create_camera_shake_psf

PHOTOGRAPHS = "camera", "astronaut", "immunohistochemistry", "brick", "moon", "gravel", "grass"
# Each case is (photograph, noise, weight). Large sizes run only the first cases, because the peers take minutes.
DENOISING_CASES = [
    ("camera", 0.1, 0.1),
    ("astronaut", 0.05, 0.04),
    ("immunohistochemistry", 0.2, 0.25),
    ("camera", 0.02, 0.01),
]
DEBLURRING_CASES = [
    ("camera", "gaussian", 0.01, 1e-3),
    ("astronaut", "shake", 0.01, 1e-3),
    ("brick", "gaussian", 0.03, 5e-3),
]


def load_photograph(name, size):
    """Return a greyscale image in [0, 1]. Above 512², it is a mosaic of photographs, to preserve fine detail."""

    def load_greyscale(name):
        image = getattr(skimage.data, name)()
        return skimage.color.rgb2gray(image) if image.ndim == 3 else image / 255

    if size <= 512:
        return skimage.transform.resize(load_greyscale(name), (size, size))
    first_index = PHOTOGRAPHS.index(name)
    count = -(-size // 512)
    tiles = [
        [load_greyscale(PHOTOGRAPHS[(first_index + i * count + j) % 7]) for j in range(count)] for i in range(count)
    ]
    return np.block(tiles)[:size, :size]


def add_noise(image, noise):
    return (image + noise * np.random.default_rng(0).standard_normal(image.shape)).astype(np.float32)


def compute_total_variation(x):
    return np.hypot(np.diff(x, axis=0, append=x[-1:]), np.diff(x, axis=1, append=x[:, -1:])).sum()


@dataclass
class Denoising(Case):
    y: np.ndarray
    weight: float
    tol = 1e-4

    def predict(self, x):
        return x

    def compute_objective(self, x):
        x = np.reshape(x, self.y.shape).astype(float)
        return np.sum((self.predict(x) - self.y) ** 2) / 2 + self.weight * compute_total_variation(x)

    def solve(self, **options):
        return rv.denoise(self.y, weight=self.weight, **options)


@dataclass
class Deblurring(Denoising):
    psf: np.ndarray

    @cached_property
    def frequency_response(self):
        padded = np.pad(self.psf, [(0, n - k) for n, k in zip(self.y.shape, self.psf.shape)])
        return scipy.fft.rfft2(np.roll(padded, [-(k // 2) for k in self.psf.shape], (0, 1)))

    def predict(self, x):
        return scipy.fft.irfft2(self.frequency_response * scipy.fft.rfft2(x), x.shape)

    def solve(self, **options):
        return rv.deblur(self.y, self.psf, weight=self.weight, boundary="periodic", nonnegative=False, **options)


@dataclass
class DefaultDeblurring(Deblurring):
    """Deblurring with the default options: unknown boundary and x ≥ 0."""

    def evaluate_result(self, result):
        # The objective depends on the padded image, and result.x is cropped.
        return result.objective

    def solve(self, **options):
        return rv.deblur(self.y, self.psf, weight=self.weight, **options)


def _select_cases(cases, size):
    return cases[: len(cases) if size <= 512 else 2 if size <= 1024 else 1]


def benchmark_denoising(arguments):
    runner = BenchmarkRunner(max_time_ratio=90)
    print_header("size", "image, noise, weight", "Resolvent", *(peer.name for peer in DENOISING_PEERS))
    for size in arguments.sizes:
        for name, noise, weight in _select_cases(DENOISING_CASES, size):
            _, resolvent_timing, peer_timings = runner.compare_with_peers(
                Denoising(add_noise(load_photograph(name, size), noise), weight), DENOISING_PEERS
            )
            print_row(
                f"{size}²",
                f"{name}, {noise}, {weight}",
                format_resolvent_cell(resolvent_timing),
                *(format_peer_cell(peer, resolvent_timing) for peer in peer_timings),
            )


def benchmark_deblurring(arguments):
    runner = BenchmarkRunner(max_time_ratio=55)
    print_header(
        "size",
        "image, blur, noise, weight",
        "Resolvent",
        *(peer.name for peer in DEBLURRING_PEERS),
        "defaults cost",
    )
    for size in arguments.sizes:
        for name, blur, noise, weight in _select_cases(DEBLURRING_CASES, size):
            image = load_photograph(name, size)
            psf = rv.gaussian_psf(1.6) if blur == "gaussian" else create_camera_shake_psf()
            case = Deblurring(add_noise(Deblurring(image, 0, psf).predict(image), noise), weight, psf)
            _, resolvent_timing, peer_timings = runner.compare_with_peers(
                case, DEBLURRING_PEERS[: 5 if size <= 512 else 3 if size <= 1024 else 1]
            )
            blurred = scipy.signal.fftconvolve(np.pad(image, len(psf) // 2, "reflect"), psf, "valid")
            default_case = DefaultDeblurring(add_noise(blurred, noise).clip(0), weight, psf)
            reference = runner.call_in_process("resolvent", Case.compute_reference, default_case)
            default_timing = runner.call_in_process("resolvent", time_resolvent, default_case, reference, {})
            cells = [
                *(format_peer_cell(peer, resolvent_timing) for peer in peer_timings),
                *["not run"] * (len(DEBLURRING_PEERS) - len(peer_timings)),
            ]
            default_cell = (
                f"{default_timing.seconds / resolvent_timing.seconds:.1f}x ({format_resolvent_cell(default_timing)})"
            )
            print_row(
                f"{size}²",
                f"{name}, {blur}, {noise}, {weight}",
                format_resolvent_cell(resolvent_timing),
                *cells,
                default_cell,
            )


SUITES = {"denoise": benchmark_denoising, "deblur": benchmark_deblurring}
