"""Plug-and-play over 1000 unaccelerated steps: the residual, the PSNR, and the proved and observed contraction.

    python examples/convergence_curves.py [DATA]

With DATA, it uses the first ten BSD68 images and cycles through the Levin kernels. Otherwise it uses a sample
photograph. It prints the results and writes convergence.png.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import skimage.data
from bsd68_table import NOISE, compute_psnr, load_greyscale, load_levin_kernels, simulate_observation
from matplotlib.figure import Figure

import resolvent as rv


def record_convergence(truth, kernel, seed, step_count):
    """Return ‖xₙ − xₙ₋₁‖/‖y‖ of the state and the PSNR at every step, and the PSNR with the default stopping rule."""
    y = simulate_observation(truth, kernel, seed)
    rows = []
    options = {"boundary": "periodic", "prior": "learned", "nonnegative": False}
    default_result = rv.deblur(y, kernel, noise=NOISE, **options)
    options |= {"weight": default_result.weight, "noise": default_result.noise, "acceleration": "none"}

    def record_step(snapshot):
        rows.append((snapshot.move, compute_psnr(snapshot.x, truth)))

    with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
        rv.deblur(y, kernel, tol=0, max_iter=step_count, callback=record_step, **options)
    residuals, psnrs = np.array(rows).T
    return residuals / np.linalg.norm(y), psnrs, compute_psnr(default_result.x, truth)


def measure_contraction(truth, step_count=12):
    """Denoise by forward-backward with "realsn". Return (step size, residuals, proved factor) for two step sizes."""
    network = rv.nn.load_denoiser("realsn")
    runs = []
    data_term = rv.SquaredL2(truth + 0.04 * np.random.default_rng(0).standard_normal(truth.shape))
    with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
        for step in 0.5, 1.4:
            residuals = []
            options = {
                "method": rv.ForwardBackward(step),
                "callback": lambda snapshot, residuals=residuals: residuals.append(snapshot.move),
            }
            rv.solve(data_term, denoiser=network.double(), tol=0, max_iter=step_count, **options)
            proved_factor = (1 + network.certificate.residual.value) * abs(1 - step)
            runs.append((step, np.array(residuals), proved_factor))
    return runs


def main(output_path="convergence.png", data_directory=None, step_count=1000):
    if data_directory:
        truths = [load_greyscale(path) for path in sorted((data_directory / "bsd68").iterdir())[:10]]
        kernels = load_levin_kernels(data_directory)
    else:
        truths = [skimage.data.camera()[60:156, 180:276].astype(np.float32) / 255]
        kernels = [rv.motion_psf(9, 20)]
    runs = [record_convergence(truth, kernels[index % 8], index, step_count) for index, truth in enumerate(truths)]
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    residual_axes, psnr_axes, contraction_axes = figure.subplots(1, 3)
    for residuals, psnrs, default_psnr in runs:
        residual_axes.loglog(np.arange(1, step_count + 1), residuals, linewidth=1)
        psnr_axes.semilogx(np.arange(1, step_count + 1), psnrs, linewidth=1)
        max_after_increase = max(residuals[1:][residuals[1:] > residuals[:-1]], default=0)
        print(
            f"residual {residuals[0]:.1e} to {residuals[-1]:.1e}, never rising above {max_after_increase:.1e};",
            f"PSNR at the defaults {default_psnr:.3f}, best {psnrs.max():.3f}, last {psnrs[-1]:.3f}",
        )
    contractions = measure_contraction(truths[0])
    for step, residuals, factor in contractions:
        (line,) = contraction_axes.semilogy(residuals / residuals[0], marker="o", label=f"step {step}")
        contraction_axes.semilogy(
            factor ** np.arange(len(residuals)), "--", color=line.get_color(), label=f"proved, {factor:.2f}"
        )
        print(
            f"step {step}: observed contraction at most {max(residuals[1:] / residuals[:-1]):.3f}, proved {factor:.3f}"
        )
    residual_axes.set(xlabel="step", title='"learned": residual over the data\'s norm')
    psnr_axes.set(xlabel="step", title='"learned": PSNR in dB')
    contraction_axes.set(xlabel="step", title='"realsn": residual and its proved bound')
    contraction_axes.legend()
    figure.savefig(output_path, dpi=90)
    return runs, contractions


if __name__ == "__main__":
    main(data_directory=Path(sys.argv[1]) if sys.argv[1:] else None)
