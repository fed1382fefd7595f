"""Scale-out on local clusters: agreement with one process, a volume larger than memory, and two-worker speed-up."""

import os
import statistics
import tempfile
import threading
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import scipy.ndimage
import skimage.data

import resolvent as rv
from benchmarks.harness import format_duration, print_header, print_row, read_memory_megabytes, time_call
from resolvent.backend.dask_executor import submit_job
from resolvent.imaging.phantom import ellipses


def _add_noise(x, noise_level, seed=0):
    return x.astype(np.float32) + noise_level * np.random.default_rng(seed).standard_normal(x.shape, np.float32)


def _create_mosaic(size):
    """Return a `size` x `size` mosaic of rotated copies of four photographs."""
    sources = skimage.data.camera(), skimage.data.astronaut().mean(-1), skimage.data.brick(), skimage.data.moon()
    count = -(-size // 512)
    cells = [[np.rot90(sources[(i + 2 * j + i * j // 3) % 4], i + j // 2) for j in range(count)] for i in range(count)]
    return np.block(cells)[:size, :size].astype(np.float32) / 255


def _create_blob_volume(shape):
    field = scipy.ndimage.gaussian_filter(np.random.default_rng(1).standard_normal(shape, np.float32), 5, mode="wrap")
    return np.digitize(field / field.std(), [-0.8, 0, 0.8]).astype(np.float32) / 3


def _create_phantom_volume(slice_count, size):
    """Return a stack of phantoms whose position and intensity vary with the slice index."""
    return np.stack([np.roll(ellipses(size), z // 2 - slice_count // 4, 0) * (1 - z / 100) for z in range(slice_count)])


def _compute_psnr(x, truth):
    return -10 * np.log10(np.mean(np.square(x - truth, dtype=float)))


def _kill_worker(client):
    import psutil

    psutil.Process(min(client.run(os.getpid).values())).kill()


def _generate_tiled_cases():
    """Yield (name, task, truth, task_arguments, options)."""
    image = _create_mosaic(1024)
    psf = rv.gaussian_psf(1.6)
    angles = np.arange(60) * np.pi / 60
    crop = image[256:768, 256:768]
    motion_psf = rv.motion_psf(15, 30)
    yield "denoise", rv.denoise, image, (_add_noise(image, 0.1),), {"tile": 256}
    yield "denoise wavelet", rv.denoise, crop, (_add_noise(crop, 0.1),), {"tile": 256, "prior": "wavelet"}
    yield "denoise wavelet large", rv.denoise, image, (_add_noise(image, 0.1),), {"tile": 512, "prior": "wavelet"}
    large = _create_mosaic(3072)
    yield "denoise sampled", rv.denoise, large, (_add_noise(large, 0.1),), {"tile": 768}
    blobs = _create_blob_volume((128,) * 3)
    yield "denoise volume", rv.denoise, blobs, (_add_noise(blobs, 0.15),), {"tile": 64}
    yield "deblur", rv.deblur, crop, (_add_noise(scipy.ndimage.convolve(crop, psf), 0.01), psf), {"tile": 256}
    blurred = scipy.ndimage.convolve(crop, motion_psf)
    yield "deblur motion", rv.deblur, crop, (_add_noise(blurred, 0.01), motion_psf), {"tile": 256}
    known = np.random.default_rng(0).random(crop.shape) < 0.5
    yield "inpaint", rv.inpaint, crop, (_add_noise(crop, 0.01), known), {"tile": 256}
    yield "upscale", rv.upscale, crop, (_add_noise(crop.reshape(256, 2, 256, 2).mean((1, 3)), 0.01), 2), {"tile": 128}
    volume = _create_phantom_volume(24, 96)
    yield "ct", rv.ct, volume, (_add_noise(rv.Radon(volume.shape, angles)(volume), 0.5), angles), {"tile": 8}


def _measure_border_jump(difference, tile):
    """Return the largest mean jump of `difference` (tiled minus untiled) across a tile border."""
    borders = [(axis, index) for axis, size in enumerate(tile) for index in range(size, difference.shape[axis], size)]
    return max(abs(difference.take(index, axis) - difference.take(index - 1, axis)).mean() for axis, index in borders)


def benchmark_tiles(arguments):
    print_header("task", "shape", "tiles", "untiled", "tiled − untiled", "largest difference", "step at a border")
    with rv.distributed.local_cluster(2, threads=1) as client:
        for name, task, truth, task_arguments, options in _generate_tiled_cases():
            if arguments.forms and name not in arguments.forms:
                continue
            tiled = rv.distributed.tiled(task, *task_arguments, client=client, **options)
            untiled = task(*task_arguments, **{key: value for key, value in options.items() if key != "tile"})
            tile = [
                size * output_size // input_size
                for size, output_size, input_size in zip(tiled.tile, truth.shape, task_arguments[0].shape)
            ]
            untiled_psnr = _compute_psnr(untiled.x, truth)
            difference = tiled.x - untiled.x
            psnr_cells = f"{untiled_psnr:.2f} dB", f"{_compute_psnr(tiled.x, truth) - untiled_psnr:+.3f} dB"
            difference_cells = f"{abs(difference).max():.0e}", f"{_measure_border_jump(difference, tile):.0e}"
            print_row(name, " x ".join(map(str, truth.shape)), tiled.tiles, *psnr_cells, *difference_cells)


def _create_regression_data(n_samples, n_features):
    X = np.random.default_rng(0).standard_normal((n_samples, n_features))
    X[:, 1:] += 0.6 * X[:, :-1]
    return X, _add_noise(X[:, :: n_features // 50].sum(1), 2.0).astype(float)


def benchmark_shards(arguments):
    image = ellipses(128)
    rng = np.random.default_rng(0)
    coils = np.exp(1j * np.arange(8)[:, None, None] * np.linspace(0, 1, 128)) * (1 + rng.random((8, 128, 1)) / 10)
    X, y = _create_regression_data(2000, 1000)

    def create_case(A, weight, dtype):
        measured = (A(image) + weight * rng.standard_normal(A.output_shape)).astype(dtype)
        return A, lambda B, **options: rv.solve(rv.SquaredL2(measured) @ B + weight * rv.TV(), tol=1e-4, **options).x

    cases = {
        "TV CT by views": create_case(rv.Radon(image.shape, np.arange(90) * np.pi / 90), 1.0, float),
        "TV CT by views, float32": create_case(rv.Radon(image.shape, np.arange(90) * np.pi / 90), 1.0, np.float32),
        "TV MRI by coils": create_case(
            rv.Sense(coils, rng.random((128, 1)) < 1.2 - abs(np.linspace(-1, 1, 128))[:, None]), 0.03, complex
        ),
        "lasso by samples": (X, lambda B, **options: rv.solve(rv.SquaredL2(y) @ B + 200 * rv.L1(), **options).x),
        "logistic estimator": (X, lambda B, **_: rv.learn.SparseLogisticRegression().fit(B, y > 0).coef_),
    }
    print_header("problem", "relative distance from one process", "with a worker killed at step 3")
    with rv.distributed.local_cluster(2, threads=1) as client:

        def kill_worker_at_step_3(snapshot):
            return _kill_worker(client) if snapshot.iteration == 3 else None

        for name, (A, solve) in cases.items():
            sharded = rv.distributed.shard(A, client)
            solutions = [solve(sharded)]
            if "estimator" not in name:
                solutions.append(solve(sharded, callback=kill_worker_at_step_3))
            expected = solve(A)
            print_row(name, *(f"{np.linalg.norm(x - expected) / np.linalg.norm(expected):.0e}" for x in solutions))
            client.wait_for_workers(2)


def benchmark_memory(arguments):
    """Denoise 3.2 GB of float32 on two workers of 400 MB each, and kill one worker during the run."""
    import zarr

    truth = _create_blob_volume((128,) * 3)
    shape = (768, 1024, 1024)
    memory_limit = 400e6
    print_header(
        "volume",
        "workers' limit",
        "tiles",
        "time",
        "peak of a worker",
        "workers lost",
        "noisy",
        "denoised",
        "worst block",
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        rv.distributed.local_cluster(2, threads=1, memory_limit=memory_limit) as client,
    ):
        source = Path(directory, "in.zarr")
        output = Path(directory, "out.zarr")
        volume = zarr.create_array(source, shape=shape, dtype="float32", chunks=(64,) * 3, compressors=None)
        blocks = [tuple(slice(128 * i, 128 * i + 128) for i in index) for index in np.ndindex(6, 8, 8)]
        for seed, block in enumerate(blocks):
            volume[block] = _add_noise(truth, 0.15, seed)

        def kill_worker_after_20_tiles():
            while len(list(Path(directory).glob("*.checkpoint/*.json"))) < 20:
                time.sleep(0.5)
            _kill_worker(client)

        threading.Thread(target=kill_worker_after_20_tiles, daemon=True).start()
        seconds, result = time_call(
            lambda: rv.distributed.tiled(rv.denoise, source, output=output, client=client, tol=1e-2)
        )
        worker_removals = [event for _, event in client.get_events("all") if event["action"] == "remove-worker"]
        block_psnrs = [_compute_psnr(np.asarray(result.x[block]), truth) for block in blocks]
        sizes = (
            f"{volume.nbytes / 1e9:.2f} GB",
            f"2 x {memory_limit / 1e6:.0f} MB",
            result.tiles,
            format_duration(seconds),
        )
        psnr_cells = (
            f"{psnr:.2f} dB"
            for psnr in (_compute_psnr(volume[blocks[0]], truth), np.mean(block_psnrs), min(block_psnrs))
        )
        print_row(
            *sizes,
            f"{max(client.run(read_memory_megabytes, 'VmHWM').values()) * 2**20 / 1e6:.0f} MB",
            len(worker_removals),
            *psnr_cells,
        )
        print(f"\n{result.explain()}\nPeak of the client: {read_memory_megabytes('VmHWM') * 2**20 / 1e6:.0f} MB")


def _prepare_deblurring(size, directory, **options):
    import zarr

    psf = rv.gaussian_psf(1.6)
    source = directory / f"{size}.zarr"
    zarr.create_array(
        source, data=_add_noise(scipy.ndimage.gaussian_filter(_create_mosaic(size), 1.6), 0.01), chunks=(256, 256)
    )
    return lambda client: rv.distributed.tiled(
        rv.deblur, source, psf, output=directory / "out.zarr", client=client, **options
    )


def _prepare_ct_slices(directory):
    angles = np.arange(180) * np.pi / 180
    volume = _create_phantom_volume(48, 192)
    y = _add_noise(rv.Radon(volume.shape, angles)(volume), 1.0)
    options = {"spacing": (np.inf, 1, 1), "weight": 20, "tile": 2}
    return lambda client: rv.distributed.tiled(rv.ct, y, angles, client=client, **options)


def _prepare_file_batch(directory):
    from resolvent.jobs.batch_runner import run_files
    from resolvent.jobs.imaging_job import ImagingJob

    input_directory = directory / "in"
    input_directory.mkdir()
    for index, crop in enumerate(_create_mosaic(1024).reshape(4, 256, 4, 256).swapaxes(1, 2).reshape(16, 256, 256)):
        np.save(input_directory / f"{index}.npy", _add_noise(scipy.ndimage.gaussian_filter(crop, 1.6), 0.01))
    job = ImagingJob("deblur", {"psf": "gaussian:1.6"})
    options = dict.fromkeys(("report", "suffix", "stack", "checkpoint"))
    return lambda client: list(
        run_files(job, [input_directory], directory / "out", cluster=nullcontext(client), **options)
    )


def _prepare_cross_validation(directory):
    X, y = _create_regression_data(800, 3000)
    return lambda client: rv.learn.LassoCV(cv=10).fit(X, y, client=client)


def _prepare_sparsification(directory):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(layer for _ in range(8) for layer in (torch.nn.Linear(96, 96), torch.nn.LayerNorm(96)))
    )
    batches = torch.randn(2048, 96).split(128)
    return lambda client: rv.nn.sparsify(model, batches, 0.8, method="convex", client=client)


def _prepare_sharded_views(directory):
    def create_projector():
        return rv.FanBeam((512, 512), np.arange(1440) * np.pi / 720, 900)

    y = _add_noise(create_projector()(ellipses(512).astype(np.float32)), 1.0)
    return lambda client: rv.solve(
        rv.SquaredL2(y) @ rv.distributed.shard(create_projector(), client) + 50 * rv.TV(), max_iter=30
    )


_SPEEDUP_CASES = {
    "tiles": lambda directory: _prepare_deblurring(2048, directory, tile=512, weight=1e-3),
    "tiles-auto": lambda directory: _prepare_deblurring(3072, directory, tile=768),
    "slices": _prepare_ct_slices,
    "files": _prepare_file_batch,
    "folds": _prepare_cross_validation,
    "layers": _prepare_sparsification,
    "views": _prepare_sharded_views,
}


def _load_kernels():
    """Import the modules and load the kernels, which each worker does only once."""
    rv.deblur(_add_noise(_create_mosaic(128), 0.01), rv.gaussian_psf(1.6))


def benchmark_speedup(arguments):
    """Report the median of three runs, or a single run if it takes over 15 s."""
    warnings.simplefilter("ignore", rv.ConvergenceWarning)
    print_header("work", "one worker", "two workers", "ratio")
    with (
        tempfile.TemporaryDirectory() as directory,
        rv.distributed.local_cluster(1, threads=1) as one_worker,
        rv.distributed.local_cluster(2, threads=1) as two_workers,
    ):
        one_worker.run(_load_kernels)
        two_workers.run(_load_kernels)
        _load_kernels()
        for name in arguments.forms or _SPEEDUP_CASES:
            run = _SPEEDUP_CASES[name](Path(directory))
            times = []
            while len(times) < 3 and not (times and times[0][0] > 15):
                times.append([time_call(lambda: run(client))[0] for client in (one_worker, two_workers)])  # noqa: B023
            one_worker_seconds, two_worker_seconds = map(statistics.median, zip(*times))
            print_row(
                name,
                format_duration(one_worker_seconds),
                format_duration(two_worker_seconds),
                f"{one_worker_seconds / two_worker_seconds:.2f}x",
            )


def benchmark_scaling_model(arguments):
    """Measure the constants of the scaling model, and evaluate it for TV CT at 2048² with 1800 fan-beam views."""
    import psutil

    def measure_seconds(run):
        return statistics.median(time_call(run)[0] for _ in range(3))

    warnings.simplefilter("ignore", rv.ConvergenceWarning)
    x = np.ones((2048, 2048), np.float32)
    angles = np.arange(1800) * np.pi / 900
    with rv.distributed.local_cluster(2, threads=1) as client:
        two_blocks, hundred_blocks = (rv.distributed.shard(np.ones((100, 1)), client, count) for count in (2, 100))
        latency = measure_seconds(lambda: two_blocks.H(two_blocks(np.ones(1))))
        hundred_block_seconds = measure_seconds(lambda: hundred_blocks.H(hundred_blocks(np.ones(1))))
        A = rv.distributed.shard(rv.Radon((512, 512), angles[:900]), client)
        initial_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        A.H(y := A(x[:512, :512]))
        bytes_sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - initial_bytes
        view_subset = rv.FanBeam(x.shape, angles[::50], 3600)
        projection_seconds = (
            50 * submit_job(client, lambda: measure_seconds(lambda: view_subset.H(view_subset(x)))).result()
        )
    # With three views, the time per iteration is that of the solver's serial part.
    three_views = rv.Radon(x.shape, angles[:900:300])
    problem = rv.SquaredL2(_add_noise(three_views(x), 100.0)) @ three_views + rv.TV()
    history = rv.solve(problem, tol=0, max_iter=24, acceleration="none").history
    serial_seconds = (history.seconds[-1] - history.seconds[0]) / (history.iteration[-1] - history.iteration[0])
    seconds_per_block = (hundred_block_seconds - latency) / 98
    image_bytes = x.nbytes
    sinogram_bytes = 4 * 1800 * 2048
    bytes_per_second = 1.25e9
    print(
        f"C {format_duration(projection_seconds)}, S {format_duration(serial_seconds)}, "
        f"L {format_duration(latency)}, τ {format_duration(seconds_per_block)}"
    )
    print(
        f"Loopback carried {bytes_sent / 1e6:.1f} MB, "
        f"with n = {2**20 / 1e6:.2f} MB, m = {y.nbytes / 1e6:.2f} MB and W = 2."
    )
    print_header("workers", "modelled iteration", "against one process")
    for worker_count in 2, 8, 16, 32, 64, 100:
        image_transfer_count = 2 * worker_count if worker_count <= 8 else 2 * (8 + -(-worker_count // 8)) + 1
        transfer_seconds = (image_transfer_count * image_bytes + 2 * sinogram_bytes) / bytes_per_second
        total_seconds = (
            projection_seconds / worker_count
            + serial_seconds
            + latency
            + seconds_per_block * worker_count
            + transfer_seconds
        )
        print_row(
            worker_count,
            format_duration(total_seconds),
            f"{(projection_seconds + serial_seconds) / total_seconds:.1f}x",
        )


SUITES = {
    "cluster_model": benchmark_scaling_model,
    "cluster_tiles": benchmark_tiles,
    "cluster_shards": benchmark_shards,
    "cluster_memory": benchmark_memory,
    "cluster_speed": benchmark_speedup,
}
