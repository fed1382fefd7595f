"""Default options on public data sets: accuracy tables, and the images of the manual's gallery."""

from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import scipy.ndimage
import skimage.data
import tifffile
from matplotlib.figure import Figure

import resolvent as rv
from benchmarks.harness import format_duration, print_header, print_row, time_call
from benchmarks.weights import compute_oracle_loss
from resolvent.imaging.ct.preprocessing import compute_line_integrals
from resolvent.imaging.phantom import SHEPP_LOGAN_ELLIPSES, ellipses, ring_of_coils
from resolvent.io.images.scans import read_exchange

GALLERY_DIRECTORY = Path(__file__).parents[1] / "docs" / "gallery"


def _draw_panels(name, panels, white_level, height=3.3):
    aspect = sum(image.shape[1] / image.shape[0] for image in panels.values())
    figure = Figure(figsize=((height - 0.3) * aspect, height), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items()):
        axes.imshow((image / white_level).clip(0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
    figure.savefig(GALLERY_DIRECTORY / f"{name}.jpg", dpi=110, pil_kwargs={"quality": 82})


def _format_decibels(peak, error):
    return f"{20 * np.log10(peak / np.sqrt(np.mean(error**2))):.1f} dB"


def _format_snr(x, truth):
    return _format_decibels(np.sqrt(np.mean(truth**2)), x - truth)


def _run_and_report(name, baseline, format_score, run):
    """Time `run`, print the scores of `baseline` and of the result, and return the result."""
    seconds, result = time_call(run)
    print_row(
        name,
        format_score(result.naive() if baseline is None else baseline),
        format_score(result.x),
        f"{result.weight:.3g}",
        format_duration(seconds),
    )
    return result


def _reconstruct_tooth(data_directory):
    scan = read_exchange(data_directory / "ct_tooth" / "tooth.h5", slice(1))
    counts = scan.data[0]
    flat = scan.flat[0]
    dark = scan.dark[0]
    angles = np.radians(scan.angles)
    line_integrals = compute_line_integrals(counts, flat, dark)[0]
    region_mask = np.hypot(*np.indices((640, 640)) - 319.5) < 290
    full = rv.Radon((640, 640), angles, center=296).fbp(line_integrals, "hann")
    sparse = rv.Radon((640, 640), angles[::4], center=296).fbp(line_integrals[::4], "hann")
    run = partial(rv.ct, counts[::4], angles[::4], flat=flat, dark=dark)
    result = _run_and_report(
        "tooth, 46 of 181 views: SNR", sparse, lambda x: _format_snr(x[region_mask], full[region_mask]), run
    )
    panels = {"back-projection, 181 views": full, "back-projection, 46 views": sparse, "rv.ct, 46 views": result.x}
    _draw_panels("ct", {title: image[195:485, 205:465] for title, image in panels.items()}, 0.009, 3.9)
    return result.center, rv.ct(counts, angles, flat=flat, dark=dark, weight=1, tol=1).center


def _reconstruct_brain(data_directory):
    kspace = np.load(data_directory / "mri_8coil" / "brain_kspace.npy")
    columns = np.zeros(180, bool)
    columns[::4] = columns[78:102] = True
    full, zero_filled = (np.linalg.norm(rv.Fourier(k.shape, (1, 2)).H(k), axis=0) for k in (kspace, kspace * columns))
    region_mask = scipy.ndimage.binary_fill_holes(full > full.max() / 10)
    results = [
        _run_and_report(
            f"brain, 35 % of k-space, {prior}: PSNR",
            zero_filled,
            lambda x: _format_decibels(full.max(), (abs(x) - full)[region_mask]),
            partial(rv.mri, kspace * columns, prior=prior),
        )
        for prior in ("tv", "wavelet")
    ]
    _draw_panels(
        "mri", {"all of k-space": full, "35 %, zero filling": zero_filled, "35 %, rv.mri": abs(results[0].x)}, 110, 3.9
    )


def _deconvolve_bars(data_directory):
    y, psf, truth = (
        tifffile.imread(data_directory / f"microscopy/bars/{name}.tif") for name in ("data", "kernel", "actual")
    )

    def scale_to_truth(x):
        return x * np.vdot(x, truth) / np.vdot(x, x)

    origins = {"as stored": None, "at its centroid": scipy.ndimage.center_of_mass(psf)}
    images = {"truth": truth, "measured": y}
    for name, origin in origins.items():
        run = partial(rv.deblur, y, psf, psf_origin=origin)
        images[f"PSF {name}"] = _run_and_report(
            f"bars, PSF {name}: SNR", y, lambda x: _format_snr(scale_to_truth(x), truth), run
        ).x
    _draw_panels(
        "bars", {title: image[:, 8:56, 32] / image[..., 32].max() for title, image in images.items()}, 1.0, 2.0
    )


def _draw_photographs():
    photo = skimage.data.astronaut()[16:256, 100:340].astype(np.float32) / 255
    known = np.random.default_rng(0).random((240, 240)) < 0.3
    downsampled = rv.Downsample(photo.shape, (3, 3, 1))(photo)
    panels = {
        "70 % missing": photo * known[..., None],
        "rv.inpaint": rv.inpaint(photo, known, channel_axis=-1).x,
        "80 x 80 pixels": downsampled.repeat(3, 0).repeat(3, 1),
        "rv.upscale, 3 times": rv.upscale(downsampled, 3, channel_axis=-1).x,
    }
    _draw_panels("photographs", panels, 1.0, 2.6)


def benchmark_measured_data(arguments):
    """Print the accuracy table, and redraw docs/gallery."""
    if arguments.data is None:
        raise SystemExit("this suite needs --data DIRECTORY, containing ct_tooth, mri_8coil and microscopy")
    GALLERY_DIRECTORY.mkdir(exist_ok=True)
    _draw_photographs()
    print_header("data", "plain inverse", "Resolvent", "weight", "time")
    centres = _reconstruct_tooth(arguments.data)
    _reconstruct_brain(arguments.data)
    _deconvolve_bars(arguments.data)
    print(f"\nThe tooth's axis: {centres[0]:.2f} from 46 views, {centres[1]:.2f} from all.")


def _create_trials(x, rng):
    """Return, by name, a task on simulated measurements of `x` and its ground truth."""

    def add_noise(y, noise_level):
        return (y + noise_level * rng.standard_normal(y.shape)).astype(np.float32)

    masked_image = x * ellipses(len(x), SHEPP_LOGAN_ELLIPSES[:1])
    psf = rv.gaussian_psf(1.2)
    columns = np.arange(len(x))
    sense = rv.Sense(ring_of_coils(len(x), 8), (columns % 3 == 0) | (abs(columns - len(x) // 2) < 10))
    radon = rv.Radon(x.shape, np.arange(45) * np.pi / 45)
    blur = rv.Convolution(psf, x.shape, "reflect")
    kspace = add_noise(sense(masked_image).real, 0.01) + 1j * add_noise(sense(masked_image).imag, 0.01)
    counts = rng.poisson(50 * blur(x).clip(0)).astype(np.float32)
    return {
        "inpaint, half missing, noise 0.03": (partial(rv.inpaint, add_noise(x, 0.03), rng.random(x.shape) < 0.5), x),
        "upscale x2, noise 0.02": (partial(rv.upscale, add_noise(rv.Downsample(x.shape, 2)(x), 0.02), 2), x),
        "deblur, Poisson, peak 50": (partial(rv.deblur, counts, psf, loss="poisson"), 50 * x),
        "deblur, wavelet, noise 0.02": (partial(rv.deblur, add_noise(blur(x), 0.02), psf, prior="wavelet"), x),
        "ct, 45 views, noise 0.5": (partial(rv.ct, add_noise(radon(masked_image), 0.5), radon.angles), masked_image),
        "mri, 8 coils, every third line": (partial(rv.mri, kspace * (sense(masked_image) != 0)), masked_image),
    }


def benchmark_task_weights(arguments):
    """Compare the automatic weight with the oracle weight, on a crop of every fourth BSD68 image."""
    if arguments.data is None:
        raise SystemExit("this suite needs --data DIRECTORY, containing the test images in bsd68")
    losses = {}
    for seed, path in enumerate(sorted(arguments.data.glob("bsd68/*.png"))[::4]):
        image = np.asarray(PIL.Image.open(path).convert("L"), np.float32)[80:240, 80:240] / 255
        for name, (task, truth) in _create_trials(image, np.random.default_rng(seed)).items():
            losses.setdefault(name, []).append(compute_oracle_loss(task, task(), truth))
    print_header("task", "mean loss", "worst loss")
    for name, values in losses.items():
        print_row(name, f"{np.mean(values):.2f} dB", f"{max(values):.2f} dB")


SUITES = {"measured": benchmark_measured_data, "task_weights": benchmark_task_weights}
