"""Time every task with its default options, on small, medium and large inputs that were not used for tuning."""

from argparse import Namespace
from functools import partial

import numpy as np
import scipy.ndimage

import resolvent as rv
from benchmarks.harness import format_duration, measure_peak_megabytes, print_header, print_row, time_call

# Each value is (shape, dtype, channel_axis).
SCENES = {
    "31 x 37": ((31, 37), np.float32, None),
    "509 x 521": ((509, 521), np.float32, None),
    "1601 x 1657": ((1601, 1657), np.float32, None),
    "509 x 521 x 3, float64": ((509, 521, 3), np.float64, -1),
    "61 x 67 x 71": ((61, 67, 71), np.float32, None),
    "4000 x 6000 x 3": ((4000, 6000, 3), np.float32, -1),
}


def _create_image(shape: tuple[int, ...], dtype: type, channel_axis: int | None) -> np.ndarray:
    """Return a photograph, mirror-padded to `shape`. The planes of a volume are shifted crops of it."""
    import skimage.data

    photograph = (skimage.data.coffee() / 255).astype(dtype)
    photograph = photograph if channel_axis else photograph.mean(-1)
    if len(shape) == 3 and not channel_axis:
        return np.stack([photograph[200 + z :, 200:][: shape[1], : shape[2]] for z in range(shape[0])])
    pad_widths = [(0, max(target_size - size, 0)) for target_size, size in zip(shape, photograph.shape)]
    return np.pad(photograph, pad_widths, "symmetric")[-shape[0] :, -shape[1] :].copy()


def _create_tasks(x: np.ndarray, channel_axis: int | None) -> dict:
    """Return, for each task name, a function that simulates the measurements and returns the call to time."""
    rng = np.random.default_rng(1)
    options = {"channel_axis": channel_axis}
    spatial_ndim = x.ndim - bool(channel_axis)

    def add_noise(y: np.ndarray, noise_level: float) -> np.ndarray:
        return y + noise_level * rng.standard_normal(y.shape, np.float32)

    def simulate_blur() -> np.ndarray:
        return add_noise(scipy.ndimage.gaussian_filter(x, 1.3, axes=range(spatial_ndim)), 0.015)

    def prepare_ct() -> object:
        size = min(x.shape[-2:])
        angles = np.linspace(0, np.pi, size // 5, endpoint=False)
        square = x[..., :size, :size]
        disc = np.hypot(*np.ogrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]) < 0.95
        y = add_noise(rv.Radon(square.shape, angles)(square * disc), size / 500)
        return lambda: rv.ct(y, angles)

    def prepare_mri() -> object:
        lines = (rng.random(x.shape[1]) < 0.3) | (abs(np.arange(x.shape[1]) - x.shape[1] // 2) < x.shape[1] / 20)
        y = (rv.Fourier(x.shape)(add_noise(x, 0.01) + 1j * add_noise(0 * x, 0.01)) * lines).astype(np.complex64)
        return lambda: rv.mri(y)

    psf = rv.gaussian_psf(1.3, spatial_ndim)
    decimation = (slice(None, None, 2),) * spatial_ndim
    tasks = {
        "denoise": lambda: partial(rv.denoise, add_noise(x, 0.06), **options),
        "deblur": lambda: partial(rv.deblur, simulate_blur(), psf, **options),
        "learned": lambda: partial(rv.deblur, simulate_blur(), psf, prior="learned", **options),
        "inpaint": lambda: partial(rv.inpaint, x, rng.random(x.shape[:spatial_ndim]) < 0.6, **options),
        "upscale": lambda: partial(rv.upscale, simulate_blur()[decimation], 2, **options),
    }
    return tasks | ({} if channel_axis else {"ct": prepare_ct}) | ({"mri": prepare_mri} if x.ndim == 2 else {})


def benchmark_tasks(arguments: Namespace) -> None:
    """Time one run of each task, after a warm-up run. `--forms` selects tasks, and `--scenes` inputs by height."""
    print_header("scene", "task", "time", "steps", "per sample", "memory per sample")
    for name, (shape, dtype, channel_axis) in SCENES.items():
        if arguments.scenes and shape[0] not in arguments.scenes:
            continue
        x = _create_image(shape, dtype, channel_axis)
        warm_up_tasks = _create_tasks(x[tuple(slice(97) for _ in shape)].copy(), channel_axis)
        for task, prepare in _create_tasks(x, channel_axis).items():
            if arguments.forms and task not in arguments.forms:
                continue
            warm_up_tasks[task]()()
            call = prepare()
            measurement = []
            megabytes = measure_peak_megabytes(lambda: measurement.extend(time_call(call)))  # noqa: B023
            seconds, result = measurement
            steps = f"{result.iterations}" + ", not converged" * (not result.converged)
            print_row(
                name,
                task,
                format_duration(seconds),
                steps,
                f"{1e6 * seconds / x.size:.2g} µs",
                f"{2**20 * megabytes / x.size:.0f} B",
            )


SUITES = {"tasks": benchmark_tasks}
