"""Accuracy and time of the robust and invex functions."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import resolvent as rv
from benchmarks import regression_data
from benchmarks.harness import format_duration, measure_median_seconds, print_header, print_row, time_call


def _load_images(directory: Path, stride: int = 1) -> list[np.ndarray]:
    import skimage.io

    return [skimage.io.imread(path).astype(np.float32) / 255 for path in sorted(directory.glob("*.png"))[::stride]]


def _compute_psnr(x: np.ndarray, truth: np.ndarray) -> float:
    return -10 * np.log10(np.mean((x - truth) ** 2))


def benchmark_invex_tv(arguments: argparse.Namespace) -> None:
    """Denoise at noise level 0.1. Each weight maximises the SSIM on 20 training images."""
    from skimage.metrics import structural_similarity

    def compute_scores(prior: rv.Function, images: list[np.ndarray]) -> np.ndarray:
        rng = np.random.default_rng(0)
        solutions = (
            rv.solve(rv.SquaredL2(x + 0.1 * rng.standard_normal(x.shape, "f")) + prior, tol=1e-3).x for x in images
        )
        return np.array(
            [(structural_similarity(z, x, data_range=1), _compute_psnr(z, x)) for z, x in zip(solutions, images)]
        )

    priors = {
        "l1": rv.TV(),
        "invex, ln(1 + t/0.5)": 0.55 * rv.TV(profile=rv.LogSum(delta=0.5)),
        "quasi-invex, the same": 0.45 * rv.TV(profile=rv.LogSum(delta=0.5), isotropic=False),
        "lp, p = 0.85": 0.7 * rv.TV(profile=rv.Lp(p=0.85)),
    }
    training = _load_images(arguments.data / "train400", 20)
    test = _load_images(arguments.data / "bsd68")
    baseline_ssim = None
    print_header("total variation", "SSIM", "gain", "better on", "PSNR")
    for name, prior in priors.items():
        weight = max(
            (0.08 * 1.07 ** np.arange(-2, 4)).tolist(), key=lambda w: compute_scores(w * prior, training)[:, 0].mean()
        )
        ssim, psnr = compute_scores(weight * prior, test).T
        baseline_ssim = ssim if baseline_ssim is None else baseline_ssim
        print_row(
            name,
            f"{ssim.mean():.4f}",
            f"{(ssim - baseline_ssim).mean():+.4f}",
            f"{(ssim > baseline_ssim).sum()} of 68",
            f"{psnr.mean():.2f} dB",
        )


def benchmark_recovery(arguments: argparse.Namespace) -> None:
    """Find the measurement count at which half of 30 signals are recovered to 0.1 %.

    Each signal has 200 samples, of which 20 are nonzero and normally distributed.
    """
    warnings.simplefilter("ignore")

    def compute_recovery_rate(penalty: rv.Function, count: int) -> float:
        recovered_count = 0
        for seed in range(30):
            rng = np.random.default_rng([seed, count])
            A = rng.normal(size=(count, 200))
            x = np.pad(rng.normal(size=20), (0, 180))
            error = rv.solve(penalty + rv.AffineSet(A, A @ x), tol=1e-5).x - x
            recovered_count += np.linalg.norm(error) < 1e-3 * np.linalg.norm(x)
        return recovered_count / 30

    counts = np.arange(40, 81, 5)
    print_header("penalty", *map(str, counts), "half at")
    for name, penalty in {"l1": rv.L1(), "ln(1 + t/0.3)": rv.LogSum(delta=0.3)}.items():
        rates = [compute_recovery_rate(penalty, count) for count in counts]
        print_row(
            name, *(f"{rate:.0%}" for rate in rates), f"{np.interp(0.5, np.maximum.accumulate(rates), counts):.0f}"
        )


def benchmark_impulse_noise(arguments: argparse.Namespace) -> None:
    """Deblur every fourth BSD68 image with default options, at noise level 0.01 with 10 % salt-and-pepper noise."""
    losses = ("gaussian", "l1", "cauchy")
    rng = np.random.default_rng(0)
    print_header("blur", *losses, "gaussian, without impulses")
    for name in "gaussian_1_6", "levin09_1":
        psf = np.load(arguments.data / "blur_kernels" / f"{name}.npy")
        rows = []
        for x in _load_images(arguments.data / "bsd68", 4):
            blurred = rv.Convolution(psf, x.shape, boundary="reflect")(x) + 0.01 * rng.standard_normal(x.shape, "f")
            y = np.where(rng.random(x.shape) < 0.1, rng.integers(2, size=x.shape).astype("f"), blurred)
            rows.append(
                [
                    *(_compute_psnr(rv.deblur(y, psf, loss=loss).x, x) for loss in losses),
                    _compute_psnr(rv.deblur(blurred, psf).x, x),
                ]
            )
        print_row(name, *(f"{value:.2f} dB" for value in np.mean(rows, 0)))


def _measure_seconds(run: Callable[[], object]) -> float:
    run()
    return measure_median_seconds(run, time_call(run)[0])


def benchmark_invex_speed(arguments: argparse.Namespace) -> None:
    import pyproximal
    import skglm
    import skimage.data

    warnings.simplefilter("ignore")
    pairs = {
        "LogSum": (rv.LogSum(), pyproximal.Log1(1.0, 1.0)),
        "LogSum, as PyProximal's Log": (rv.LogSum(), pyproximal.Log(np.log(2), 1.0)),
        "Fractional": (rv.Fractional(), pyproximal.Geman(0.5, 1.0)),
        "SCAD": (rv.SCAD(), pyproximal.SCAD(1.0, 3.7)),
    }
    print_header("prox at step 0.8", "10,000 entries", "1,000,000 entries")
    for name, (function, peer_function) in pairs.items():
        cells = []
        for size in 10**4, 10**6:
            x = 2 * np.random.default_rng(0).normal(size=size)
            resolvent_seconds = _measure_seconds(lambda: function.prox(x, 0.8))  # noqa: B023
            peer_seconds = _measure_seconds(lambda: peer_function.prox(x, 0.8))  # noqa: B023
            differs = abs(function.prox(x, 0.8) - peer_function.prox(x, 0.8)).max() > 1e-6
            cells.append(
                f"{format_duration(resolvent_seconds)}, **{peer_seconds / resolvent_seconds:.1f}x**"
                + ", whose values differ" * int(differs)
            )
        print_row(name, *cells)

    print_header("MCP regression", *(f"alpha_max/{divisor}" for divisor in (5, 20, 100)))
    for name in "tiny", "leukemia", "correlated", "tall":
        X, y = regression_data.load_dataset(name, arguments.data, 1)
        cells = []
        for divisor in 5, 20, 100:
            alpha = abs(X.T @ (y - y.mean())).max() / len(y) / divisor
            models = (
                rv.learn.Lasso(alpha, penalty="mcp", tol=1e-8),
                skglm.MCPRegression(alpha, tol=1e-4 * alpha, max_iter=500),
            )
            resolvent_seconds, peer_seconds = (_measure_seconds(lambda: model.fit(X, y)) for model in models)  # noqa: B023
            objective, peer_objective = (
                ((y - m.predict(X)) ** 2).mean() / 2 + rv.MCP(threshold=alpha)(m.coef_) for m in models
            )
            cells.append(
                f"{format_duration(resolvent_seconds)}, **{peer_seconds / resolvent_seconds:.1f}x**, "
                f"objective {objective / peer_objective - 1:+.1%}"
            )
        print_row(name, *cells)

    y = skimage.data.camera().astype("f") / 255 + 0.1 * np.random.default_rng(0).standard_normal((512, 512), "f")
    print_header("ADMM step at 512²", "time", "against l1")
    l1_seconds = None
    for name, profile in {
        "l1": None,
        "LogSum": 0.5 * rv.LogSum(delta=0.5).profile,
        "LLp": 0.7 * rv.LLp().profile,
    }.items():
        problem = rv.SquaredL2(y) + 0.08 * rv.TV(profile=profile)
        step_seconds = _measure_seconds(lambda: rv.solve(problem, method="admm", x0=y, tol=0, max_iter=100)) / 100  # noqa: B023
        l1_seconds = l1_seconds or step_seconds
        print_row(name, format_duration(step_seconds), f"{step_seconds / l1_seconds:.1f}x")


SUITES = {
    "invex_tv": benchmark_invex_tv,
    "recovery": benchmark_recovery,
    "impulses": benchmark_impulse_noise,
    "invex_speed": benchmark_invex_speed,
}
