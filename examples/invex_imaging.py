"""Invex penalties and robust losses against convex ones: filtering, compressed sensing, tomography and impulse noise.

Run it to print the tables and write invex_imaging.png. The weights are fixed round numbers, or automatic.
"""

import numpy as np
import scipy.ndimage
import skimage.data
import skimage.transform
from matplotlib.figure import Figure
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import resolvent as rv


def compute_multiscale_ssim(x, y):
    """Return the five-scale SSIM of Wang, Simoncelli and Bovik, for images with values in [0, 1]."""
    score = 1.0
    for scale, power in enumerate((0.0448, 0.2856, 0.3001, 0.2363, 0.1333)):
        moments = (scipy.ndimage.gaussian_filter(z, 1.5) for z in (x, y, x * x, y * y, x * y))
        mean_x, mean_y, mean_xx, mean_yy, mean_xy = moments
        covariance = mean_xy - mean_x * mean_y
        variance_sum = mean_xx - mean_x**2 + mean_yy - mean_y**2
        similarity = (2 * covariance + 0.03**2) / (variance_sum + 0.03**2)
        if scale == 4:
            similarity = similarity * (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
        score *= max(similarity.mean(), 0) ** power
        x, y = (skimage.transform.downscale_local_mean(z, 2) for z in (x, y))
    return score


def compare_denoising_priors(photo, rng):
    """Denoise `photo` with four TV priors. Return the ground truth and the images by name."""
    y = photo + 0.1 * rng.normal(size=photo.shape)
    priors = {
        "l1 TV": 0.08 * rv.TV(),
        "lp TV": 0.057 * rv.TV(profile=rv.Lp(p=0.85)),
        "invex TV": 0.044 * rv.TV(profile=rv.LogSum(delta=0.5)),
        "quasi-invex TV": 0.036 * rv.TV(profile=rv.LogSum(delta=0.5), isotropic=False),
    }
    print(f"{'filtering':16}   SSIM  MS-SSIM  ADMM steps  residual")
    images = {"noisy": y}
    for name, prior in priors.items():
        result = rv.solve(rv.SquaredL2(y) + prior, method="admm", tol=1e-4)
        images[name] = result.x
        ssim = structural_similarity(photo, result.x, data_range=1)
        multiscale = compute_multiscale_ssim(photo, result.x)
        print(f"{name:16} {ssim:.4f}   {multiscale:.4f}  {result.iterations:10}  {result.residual:8.1e}")
    return photo, images


def create_phantom(size):
    return skimage.transform.resize(skimage.data.shepp_logan_phantom(), (size, size), order=0, anti_aliasing=False)


def compare_reconstruction_priors(truth, operator, weight, rng):
    """Reconstruct `truth` from noisy outputs of `operator`. Return the ground truth and the images by name."""
    y = operator(truth)
    data_term = rv.SquaredL2(y + 0.002 * y.std() * rng.normal(size=y.shape)) @ operator + rv.NonNegative()
    priors = {"l1 TV": rv.TV(), "invex TV": 0.3 * rv.TV(profile=rv.LogSum(delta=0.2))}
    return truth, {name: rv.solve(data_term + weight * prior, tol=1e-3).x for name, prior in priors.items()}


def compare_losses(photo, rng):
    """Deblur `photo` under 10 % impulse noise with three losses. Return the ground truth and the images by name."""
    psf = rv.gaussian_psf(1.6)
    y = rv.Convolution(psf, photo.shape, boundary="reflect")(photo) + 0.01 * rng.normal(size=photo.shape)
    y = np.where(rng.random(y.shape) < 0.1, rng.integers(2, size=y.shape), y)
    return photo, {"blurred": y} | {loss: rv.deblur(y, psf, loss=loss).x for loss in ("gaussian", "l1", "cauchy")}


def main(output_path="invex_imaging.png", size=256):
    rng = np.random.default_rng(0)
    photo = skimage.data.camera()[64 : 64 + size, 140 : 140 + size] / 255
    phantom = create_phantom(size // 2)
    rows = {
        "filtering": compare_denoising_priors(photo, rng),
        "10 % impulses": compare_losses(photo, rng),
        "compressed sensing": compare_reconstruction_priors(
            phantom, rv.StructuredSensing(phantom.shape, 20 * len(phantom)), 1e-3, rng
        ),
        "9 views": compare_reconstruction_priors(phantom, rv.Radon(phantom.shape, np.arange(9) * np.pi / 9), 0.05, rng),
    }
    figure = Figure(figsize=(11, 7.2), layout="constrained")
    psnrs = {}
    grid = figure.subplots(3, 5, subplot_kw={"xticks": [], "yticks": []})
    free_axes = [*grid[0], *grid[1, :4], *grid[2, :4]]
    for title, (truth, images) in rows.items():
        for name, x in images.items():
            psnrs[title, name] = peak_signal_noise_ratio(truth, x, data_range=1)
            print(f"{title:20}{name:16}{psnrs[title, name]:6.2f} dB")
            axes = free_axes.pop(0)
            axes.imshow(x, cmap="gray", vmin=0, vmax=1)
            axes.set_title(f"{title}\n{name}, {psnrs[title, name]:.1f} dB", fontsize=9)
    for axes, truth in (grid[1, 4], photo), (grid[2, 4], phantom):
        axes.imshow(truth, cmap="gray", vmin=0, vmax=1)
        axes.set_title("truth", fontsize=9)
    figure.savefig(output_path, dpi=90)
    return psnrs


if __name__ == "__main__":
    main()
