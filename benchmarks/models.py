"""Time to equal objective in CT, MRI, inpainting and upscaling."""

from dataclasses import dataclass

import numpy as np
import pywt
import scipy.fft

import resolvent as rv
from benchmarks import model_peers
from benchmarks.harness import (
    BenchmarkRunner,
    Case,
    format_peer_cell,
    format_resolvent_cell,
    print_header,
    print_row,
    time_peer,
)
from benchmarks.imaging import Deblurring, Denoising, add_noise, compute_total_variation, load_photograph
from benchmarks.projection import create_astra_projector
from resolvent.imaging.phantom import SHEPP_LOGAN_ELLIPSES, ellipses, ring_of_coils


@dataclass
class Tomography(Denoising):
    """CT with x ≥ 0. The two projectors define slightly different problems, so each library has its own objective."""

    angles: np.ndarray
    uses_astra: bool = False

    @property
    def projector(self):
        return rv.Radon((self.y.shape[1],) * 2, self.angles)

    def compute_objective(self, x):
        x = np.reshape(x, self.projector.input_shape).clip(0)
        predicted = (
            create_astra_projector(self.projector, "linear").FP(np.float32(x)) if self.uses_astra else self.projector(x)
        )
        data_term = np.sum((predicted - self.y.astype(float)) ** 2) / 2
        return data_term + self.weight * compute_total_variation(x.astype(float))

    def solve(self, **options):
        if not self.uses_astra:
            return rv.ct(self.y, self.angles, self.projector.center, wide=False, weight=self.weight, **options)
        # The peer's reference solution uses ASTRA's system matrix.
        import astra

        projector = self.projector
        astra_projector = create_astra_projector(projector, "linear")
        A = rv.as_operator(astra.matrix.get(astra.projector.matrix(astra_projector.proj_id)))
        reshaped_operator = rv.Operator(
            lambda x: A(x.ravel()).reshape(self.y.shape),
            lambda y: A.H(y.ravel()).reshape(projector.input_shape),
            projector.input_shape,
            self.y.shape,
        )
        problem = rv.SquaredL2(self.y) @ reshaped_operator + self.weight * rv.TV() + rv.NonNegative()
        return rv.solve(problem, x0=projector.fbp(self.y, "hann"), **options)


@dataclass
class WaveletMRI(Case):
    y: np.ndarray
    weight: float
    maps: np.ndarray
    mask: np.ndarray
    tol = 1e-4

    @property
    def levels(self):
        return len(self.mask).bit_length() - 2

    @property
    def weights(self):
        """The weight of each wavelet level, from the coarsest to the finest."""
        return [self.weight * 0.5 ** (level / 2) for level in reversed(range(self.levels))]

    def compute_objective(self, x):
        x = np.asarray(x, complex)
        axes = (1, 2)
        spectra = scipy.fft.fftshift(scipy.fft.fft2(scipy.fft.ifftshift(self.maps * x, axes), norm="ortho"), axes)
        details = pywt.wavedec2(x, "sym8", "periodization", self.levels)[1:]
        penalty = sum(weight * np.abs(level).sum() for weight, level in zip(self.weights, details))
        return np.sum(abs(self.mask * spectra - self.y) ** 2) / 2 + penalty

    def solve(self, **options):
        return rv.mri(self.y, self.mask, self.maps, prior="wavelet", weight=self.weight, **options)


@dataclass
class Inpainting(Denoising):
    known: np.ndarray

    def predict(self, x):
        return x * self.known

    def solve(self, **options):
        return rv.inpaint(self.y, self.known, weight=self.weight, **options)


@dataclass
class Upscaling(Case):
    y: np.ndarray
    weight: float
    psf: np.ndarray
    factor: int
    tol = 1e-4

    @property
    def blur(self):
        return Deblurring(np.empty([n * self.factor for n in self.y.shape]), 0, self.psf)

    def predict(self, x):
        return self.blur.predict(x)[:: self.factor, :: self.factor]

    def compute_objective(self, x):
        x = np.reshape(x, self.blur.y.shape).astype(float)
        return np.sum((self.predict(x) - self.y) ** 2) / 2 + self.weight * compute_total_variation(x)

    def solve(self, **options):
        options |= {"boundary": "periodic", "nonnegative": False}
        return rv.upscale(self.y, self.factor, self.psf, weight=self.weight, **options)


def _print_table(create_cases, peers, max_time_ratio, arguments):
    runner = BenchmarkRunner(max_time_ratio)
    print_header("size", "case", "Resolvent", *(peer.name for peer in peers))
    for size in (size for size in arguments.sizes if size <= 1024):
        for name, case in create_cases(size).items():
            if not arguments.forms or name.split()[0].rstrip(",") in arguments.forms:
                _, resolvent_timing, peer_timings = runner.compare_with_peers(case, peers)
                print_row(
                    f"{size}²",
                    name,
                    format_resolvent_cell(resolvent_timing),
                    *(format_peer_cell(peer, resolvent_timing) for peer in peer_timings),
                )


def benchmark_ct(arguments):
    runner = BenchmarkRunner(max_time_ratio=25)
    (peer,) = model_peers.CT_PEERS
    print_header("size", "case", "Resolvent", peer.name)
    for size in (size for size in arguments.sizes if size <= 512):
        images = {
            "head": ellipses(size),
            "camera": load_photograph("camera", size) * ellipses(size, SHEPP_LOGAN_ELLIPSES[:1]),
        }
        for (name, image), view_count, noise in zip(images.items(), (size // 8, size // 4), (0.5, 0.25)):
            if not arguments.forms or name in arguments.forms:
                angles = np.arange(view_count) * np.pi / view_count
                data = add_noise(rv.Radon(image.shape, angles)(image), noise), 6 * noise, angles
                _, resolvent_timing, _ = runner.compare_with_peers(Tomography(*data), [])
                peer_case = Tomography(*data, uses_astra=True)
                reference = runner.call_in_process(peer.name, Case.compute_reference, peer_case)
                time_limit = runner.max_time_ratio * resolvent_timing.seconds
                peer_timing = runner.call_in_process(peer.name, time_peer, peer_case, reference, peer, time_limit)
                print_row(
                    f"{size}²",
                    f"{name}, {view_count} views, noise {noise}",
                    format_resolvent_cell(resolvent_timing),
                    format_peer_cell(peer_timing, resolvent_timing),
                )


def benchmark_mri(arguments):
    def create_cases(size):
        maps = ring_of_coils(size, 8)
        rng = np.random.default_rng(0)
        radius = np.hypot(*np.indices((size, size)) - size // 2) / size
        masks = {
            "lines, every fourth": np.tile((np.arange(size) % 4 == 0) | (radius[size // 2] < 0.05), (size, 1)),
            "points, a fifth at random": rng.random((size, size)) < 0.06 / radius.clip(0.01),
        }
        kspace = rv.Sense(maps)(load_photograph("astronaut", size) * ellipses(size, SHEPP_LOGAN_ELLIPSES[:1]))
        kspace = add_noise(kspace.real, 0.007) + 1j * add_noise(kspace.imag[::-1], 0.007)[::-1]
        return {name: WaveletMRI(kspace * mask, 0.003, maps, mask) for name, mask in masks.items()}

    _print_table(create_cases, model_peers.MRI_PEERS, 8, arguments)


def benchmark_inpainting(arguments):
    def create_cases(size):
        scattered = np.random.default_rng(0).random((size, size)) < 0.4
        indices = np.arange(size)
        scratched = (np.add.outer(indices, 2 * indices) % 97 > 9) & (indices % 61 > 4)[:, None]
        return {
            "scattered, 60 % missing": Inpainting(
                add_noise(load_photograph("camera", size), 0.02) * scattered, 0.01, scattered
            ),
            "scratches": Inpainting(add_noise(load_photograph("astronaut", size), 0.05) * scratched, 0.03, scratched),
        }

    _print_table(create_cases, model_peers.INPAINTING_PEERS, 30, arguments)


def benchmark_upscaling(arguments):
    def create_case(name, size, factor, noise, weight):
        image = load_photograph(name, size)
        psf = rv.gaussian_psf(factor / 2)
        clean = Upscaling(image[::factor, ::factor], 0, psf, factor).predict(image)
        return Upscaling(add_noise(clean, noise), weight, psf, factor)

    def create_cases(size):
        return {
            "camera x2": create_case("camera", size, 2, 0.01, 1e-3),
            "astronaut x4": create_case("astronaut", size, 4, 0.01, 5e-4),
        }

    _print_table(create_cases, model_peers.UPSCALING_PEERS, 15, arguments)


SUITES = {"ct": benchmark_ct, "mri": benchmark_mri, "inpaint": benchmark_inpainting, "upscale": benchmark_upscaling}
