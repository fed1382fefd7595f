"""The experiments of Ryu et al. (2019) on their data: Poisson denoising, single-photon imaging and undersampled MRI.

    python examples/photons_and_mri.py DATA/pnp_ryu2019

It prints the PSNR and the guarantee of each prior, and writes photons_and_mri.png. No parameter is set from the truth.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
import scipy.special
from matplotlib.figure import Figure
from PIL import Image

import resolvent as rv

PRIORS = "tv", "realsn", "certified", "learned"
JOTS_PER_AXIS = 8  # Each pixel has JOTS_PER_AXIS x JOTS_PER_AXIS binary sensors (jots).
GAIN = 1.0


class SinglePhoton(rv.Function):
    """The negative log-likelihood that `ones` of a pixel's sensors fire, each with probability 1 − exp(−GAIN·x)."""

    separable = real_only = True

    def __init__(self, ones):
        self.ones = ones
        self.zeros = JOTS_PER_AXIS**2 - ones
        self.shape = ones.shape

    def nearest(self, x):
        return np.maximum(x, 0)

    def _value(self, x):
        return float(np.sum(GAIN * self.zeros * x - scipy.special.xlogy(self.ones, -np.expm1(-GAIN * x))))

    def _prox(self, z, step):
        # The optimality condition is concave and increasing in x, so Newton's method converges monotonically from an
        # initial point below the root. The initial point is a Poisson prox.
        shifted = z - step * GAIN * (self.zeros + self.ones / 2)
        scaled_counts = step * self.ones
        x = np.maximum((shifted + np.sqrt(shifted**2 + 4 * scaled_counts)) / 2, 1e-12)
        for _ in range(4):
            odds = 1 / np.expm1(GAIN * x)
            derivative = x - z + step * GAIN * (self.zeros - self.ones * odds)
            x = np.maximum(x - derivative / (1 + scaled_counts * GAIN**2 * odds * (1 + odds)), 1e-12)
        return x


def denoise_poisson(counts, prior):
    return rv.denoise(counts, loss="poisson", prior=prior)


def reconstruct_single_photon(bits, prior):
    """Reconstruct with the exact likelihood, at the prior strength selected for denoising the pixelwise estimate."""
    ones = bits.reshape(len(bits) // JOTS_PER_AXIS, JOTS_PER_AXIS, -1, JOTS_PER_AXIS).sum((1, 3), dtype=np.float64)
    estimate = -np.log1p(-np.minimum(ones, JOTS_PER_AXIS**2 - 0.5) / JOTS_PER_AXIS**2) / GAIN
    tv_result = rv.denoise(estimate)
    variance = np.expm1(GAIN * estimate.mean()) / (JOTS_PER_AXIS * GAIN) ** 2
    if prior == "tv":
        return rv.solve(SinglePhoton(ones) + tv_result.weight / variance * rv.TV(), x0=tv_result.x, tol=1e-5)
    network = rv.nn.load_denoiser(prior)
    step = network.strength.compute_step(variance**0.5, tv_result.weight, 0.015)
    denoiser = rv.Denoiser(network, noise=network.strength.compute_noise_level(step, tv_result.weight))
    return rv.solve(
        SinglePhoton(ones), denoiser=denoiser, method=rv.ADMM(1 / (step * variance)), x0=tv_result.x, tol=5e-3
    )


def reconstruct_mri(image, mask, noise, prior):
    """Simulate and reconstruct k-space. `mask` and `noise` have frequency zero at [0, 0].

    `noise` is scaled for the unnormalised Fourier transform.
    """
    kspace = (rv.Fourier(image.shape)(image + 0j) + np.fft.fftshift(noise) / len(image)) * np.fft.fftshift(mask)
    return rv.mri(kspace.astype(np.complex64), prior=prior, real=True)


def load_experiments(directory):
    """Return, by name, the ground truth and a function from a prior to its result."""
    counts, photons = (
        scipy.io.loadmat(directory / f"{name}_demo.mat") for name in ("poisson", "single_photon_imaging")
    )
    cases = {
        "Poisson, peak 1": (counts["clean_scaled"], lambda prior: denoise_poisson(counts["noisy"], prior)),
        "single photon": (photons["im"], lambda prior: reconstruct_single_photon(photons["ob"], prior)),
    }
    noise = 3 * scipy.io.loadmat(directory / "noises.mat")["noises"]
    for organ in "Brain", "Bust":
        image = np.asarray(Image.open(directory / f"{organ}.jpg").convert("L")) / 255
        for kind in "Random", "Radial", "Cartesian":
            mask = scipy.io.loadmat(directory / f"Q_{kind}30.mat")["Q1"]
            cases[f"MRI, {organ.lower()}, {kind}"] = image, partial(reconstruct_mri, image, mask, noise)
    return cases


def main(cases, output_path="photons_and_mri.png"):
    figure = Figure(figsize=(12, 2.6 * min(len(cases), 3)), layout="constrained")
    table = {}
    rows = iter(figure.subplots(min(len(cases), 3), len(PRIORS) + 1, squeeze=False))
    for name, (truth, run) in cases.items():
        with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
            results = {prior: run(prior) for prior in PRIORS}
        table[name] = {prior: -10 * np.log10(np.mean((result.x - truth) ** 2)) for prior, result in results.items()}
        print(f"| {name} |", " | ".join(f"{table[name][p]:.2f}, {results[p].guarantee}" for p in PRIORS), "|")
        images = {f"{prior}, {table[name][prior]:.1f} dB": results[prior].x for prior in PRIORS} | {name: truth}
        for axes, (title, x) in zip(next(rows, ()), images.items()):
            axes.imshow(x, cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, size=9)
            axes.axis("off")
    figure.savefig(output_path, dpi=100)
    return table


if __name__ == "__main__":
    main(load_experiments(Path(sys.argv[1])))
