"""Time every estimator and the `fit` command with default options, on small, medium and large tables."""

import compileall
import functools
import math
import statistics
import subprocess
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import resolvent as rv
from benchmarks.estimator_peers import FITS, GROUP_SIZE, SEARCHES, compute_sample_losses
from benchmarks.harness import format_duration, print_header, print_row, time_call
from benchmarks.regression import time_in_subprocess

TABLES = {
    "61 x 11": (61, 11, np.ascontiguousarray),
    "1009 x 211": (1009, 211, np.ascontiguousarray),
    "1013 x 199, float32, Fortran": (1013, 199, partial(np.asfortranarray, dtype=np.float32)),
    "3181 x 661, Fortran": (3181, 661, np.asfortranarray),
    "101 x 1511": (101, 1511, np.ascontiguousarray),
    "2003 x 503, CSR": (2003, 503, scipy.sparse.csr_matrix),
}
# The scikit-learn counterpart of each estimator that is compared at default options, without matching accuracy.
DEFAULT_ONLY_PEERS = {"Ridge": "Ridge", "RidgeCV": "RidgeCV", "RobustRegression": "HuberRegressor"}
MODELS = *FITS, *(f"{model}CV" for model in SEARCHES), *DEFAULT_ONLY_PEERS
# The relative tolerances within which a peer must match Resolvent's objective and validation loss curve.
OBJECTIVE_RTOL = 1e-4
MCP_OBJECTIVE_RTOL = 1e-2
LOSS_CURVE_RTOL = 1e-2
Run = Callable[[], Any]


@functools.cache
def _create_table(name: str, seed: int) -> tuple[Any, np.ndarray]:
    """Return X and three targets, scaled so that the largest useful alpha is about 20 times the default.

    The columns of X have a common factor. In a CSR table, 2 % of the entries are nonzero.
    """
    n_samples, n_features, convert_layout = TABLES[name]
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_samples, n_features)) + 0.5 * rng.standard_normal((n_samples, 1))
    X *= 7 * (rng.random(X.shape) < 0.02) if "CSR" in name else 1
    truth = rng.standard_normal((n_features, 3)) * (rng.permutation(n_features) < 2 + n_features**0.5 / 2)[:, None]
    return convert_layout(X), 10 * (X @ truth + rng.standard_normal((n_samples, 3)))


def create_problem(model: str, table: str, seed: int) -> tuple[Any, np.ndarray]:
    X, Y = _create_table(table, seed)
    y = Y if model.startswith(("Multi", "Trace")) else np.sign(Y[:, 0]) if "Logistic" in model else Y[:, 0]
    return X, np.array(y, X.dtype)


def fit_resolvent(model: str, X: Any, y: np.ndarray) -> Any:
    if model.endswith("path"):
        return getattr(rv.learn, model)(X, y)
    options = {"groups": GROUP_SIZE} if model.startswith("Group") else {}
    return (rv.learn.Lasso(penalty="mcp") if model == "MCP" else getattr(rv.learn, model)(**options)).fit(X, y)


def _compute_penalty(model: str, w: np.ndarray, alpha: float) -> float:
    if model == "MCP":
        return np.where(abs(w) < 3 * alpha, alpha * abs(w) - w**2 / 6, 1.5 * alpha**2).sum()
    if model == "TraceNormRegression":
        return alpha * np.linalg.norm(w, "nuc")
    if model in ("GroupLasso", "MultiTaskLasso"):
        size = GROUP_SIZE if w.ndim == 1 else w.shape[1]
        return alpha * np.sqrt(np.bincount(np.arange(w.size) // size, w.ravel() ** 2)).sum()
    second_penalty = {"FusedLasso": abs(np.diff(w)).sum(), "ElasticNet": w @ w / 2, "enet_path": w @ w / 2}
    return alpha * (abs(w).sum() + second_penalty.get(model, abs(w).sum())) / 2


def _compute_objectives(model: str, X: Any, y: np.ndarray, alphas: Any, fits: list) -> np.ndarray:
    X = X.astype(float)
    loss_factor = (1 if "Logistic" in model else 0.5) / len(y)
    fits = [(np.array(w, float), b) for w, b in fits]
    return np.array(
        [
            loss_factor * compute_sample_losses(model, X @ w + b, y).sum() + _compute_penalty(model, w, a)
            for a, (w, b) in zip(alphas, fits)
        ]
    )


def _create_accuracy_check(model: str, X: Any, y: np.ndarray, fitted: Any) -> tuple[Any, Callable[[Any], bool]]:
    """Return the alphas of `fitted`, and a predicate that accepts a sufficiently accurate peer output."""
    if model.endswith("CV"):
        curve = (fitted.loss_path_ if "Logistic" in model else fitted.mse_path_).mean(1)
        return fitted.alphas_, lambda losses: np.allclose(losses, curve, LOSS_CURVE_RTOL, 0)
    if model.endswith("path"):
        alphas = fitted[0]
        fits = [(w, 0.0) for w in fitted[1].T]
    else:
        alphas = [fitted.alpha]
        fits = [(fitted.coef_.T.squeeze(), np.squeeze(fitted.intercept_))]
    # Solvers reach different stationary points of MCP, so its tolerance is larger.
    rtol = MCP_OBJECTIVE_RTOL if model == "MCP" else OBJECTIVE_RTOL
    max_objectives = _compute_objectives(model, X, y, alphas, fits) * (1 + rtol)
    return alphas, lambda fits: (_compute_objectives(model, X, y, alphas, fits) <= max_objectives).all()


def _measure_median(run: Run, first_seconds: float) -> float:
    """Return the median time of 3 to 21 runs. A run of more than 0.3 s is not repeated."""
    repeat_count = 0 if first_seconds > 0.3 else min(20, max(2, int(0.03 / first_seconds) // 2 * 2))
    return statistics.median([first_seconds, *(time_call(run)[0] for _ in range(repeat_count))])


def _crop_for_warm_up(X: Any, y: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return a small table with the memory layout of `X`, for compiling the kernels."""
    return (X[:60, :11] if scipy.sparse.issparse(X) else X[:60, :11].copy("K")), y[:60]


def _generate_peer_runs(
    model: str, X: Any, y: np.ndarray, fitted: Any
) -> Iterator[tuple[str, list[Run], Callable[[Any], bool]]]:
    """Yield (name, runs, is_accurate) for each peer that accepts `X`, with runs in order of decreasing tolerance."""
    if model in DEFAULT_ONLY_PEERS:
        from sklearn import linear_model

        yield (
            "scikit-learn",
            [lambda: getattr(linear_model, DEFAULT_ONLY_PEERS[model])().fit(X, y)],
            lambda fitted: True,
        )
        return
    alphas, is_accurate = _create_accuracy_check(model, X, y, fitted)
    base_model = model.removesuffix("CV")
    for name, peer in (FITS if base_model == model else SEARCHES)[base_model].items():
        # skglm receives float64, because each further dtype costs seconds of compilation.
        data = (X.astype(float), y.astype(float)) if name == "skglm" else (X, y)
        try:
            peer(base_model, *_crop_for_warm_up(*data), alphas[:2], 1e-2)
        except (TypeError, ValueError) as error:
            print(f"{name} refuses {model} on {type(X).__name__} of {X.dtype}: {error!s:.80}", file=sys.stderr)
            continue
        yield (
            name,
            [partial(peer, base_model, *data, alphas, 10.0**-exponent) for exponent in range(2, 11)],
            is_accurate,
        )


def _compare_with_peers(model: str, X: Any, y: np.ndarray) -> str:
    fit_resolvent(model, *_crop_for_warm_up(X, y))
    run = partial(fit_resolvent, model, X, y)
    seconds, fitted = time_call(run)
    seconds = _measure_median(run, seconds)
    time_limit = max(2.5 * seconds, min(10 * seconds, 0.2))
    fastest_peer = None
    with warnings.catch_warnings(action="ignore"):
        for name, runs, is_accurate in _generate_peer_runs(model, X, y, fitted):
            for peer_run in runs:
                if (peer_seconds := time_in_subprocess(peer_run, is_accurate, time_limit, _measure_median)) != math.inf:
                    break
            if peer_seconds and peer_seconds < time_limit:
                retime_peer = partial(time_in_subprocess, peer_run, is_accurate, time_limit, _measure_median)
                time_limit = peer_seconds
                fastest_peer = name
        # The machine's speed drifts, so short runs are measured twice more, and the minimum is reported.
        for _ in range(2 if fastest_peer and seconds < 0.05 else 0):
            seconds = min(seconds, time_in_subprocess(run, lambda _: True, 1, _measure_median))
            time_limit = min(time_limit, retime_peer() or time_limit)
    comparison = (
        f"**{time_limit / seconds:.1f}x** {fastest_peer}" if fastest_peer else f"over {time_limit / seconds:.2g}x"
    )
    return f"{format_duration(seconds)}, {comparison}"


def benchmark_estimators(arguments: Namespace, seed: int = 7) -> None:
    """`--forms` selects estimators by name, and `--scenes` selects tables by their number of samples."""
    tables = [name for name, (n_samples, *_) in TABLES.items() if n_samples in (arguments.scenes or [n_samples])]
    warnings.simplefilter("error", rv.ConvergenceWarning)
    print_header("estimator", *tables)
    for model in arguments.forms or MODELS:
        print_row(model, *(_compare_with_peers(model, *create_problem(model, table, seed)) for table in tables))


# The equivalent of `resolvent fit`, written with scikit-learn.
_SCRIPT = """
import sys, pandas
from matplotlib.figure import Figure
from sklearn.linear_model import LassoCV, lasso_path
from sklearn.model_selection import KFold
X = pandas.read_csv(sys.argv[1])
y = X.pop("y")
Z = (X - X.mean()) / X.std()
folds, eps = KFold(5, shuffle=True, random_state=0), 1e-4 if len(X) > X.shape[1] else 1e-2
model = LassoCV(cv=folds, eps=eps).fit(Z, y)
(model.coef_ / X.std()).to_csv("peer.csv")
figure = Figure(figsize=(8, 6.5), layout="constrained")
top, bottom = figure.subplots(2, sharex=True)
top.semilogx(model.alphas_, lasso_path(Z, y - y.mean(), alphas=model.alphas_)[1][:300].T)
bottom.semilogx(model.alphas_, model.mse_path_.mean(1))
figure.savefig("peer.png", dpi=120)
"""


def benchmark_fit_command(arguments: Namespace) -> None:
    """Time complete processes, from a CSV file to coefficients and a plot.

    Report the median of three runs, or a single run if it takes over 5 s.
    """
    import pandas as pd

    compileall.compile_dir(Path(rv.__file__).parent, quiet=1)
    print_header("table", "`resolvent fit`", "a script with pandas and scikit-learn", "ratio")
    commands = ["-m", "resolvent", "fit", "data.csv", "--target", "y"], ["-c", _SCRIPT, "data.csv"]
    for table in "61 x 11", "1009 x 211", "3181 x 661, Fortran", "101 x 1511":
        with tempfile.TemporaryDirectory() as directory:
            X, y = create_problem("Lasso", table, 7)
            pd.DataFrame(X).add_prefix("x").assign(y=y).round(5).to_csv(Path(directory, "data.csv"), index=False)
            options = {"cwd": directory, "check": True, "capture_output": True}
            runs = [partial(subprocess.run, [sys.executable, *command], **options) for command in commands]
            times = [[time_call(run)[0] for run in runs]]
            times += [[time_call(run)[0] for run in runs] for _ in range(2 * (max(times[0]) < 5))]
            resolvent_seconds, peer_seconds = np.median(times, 0)
        print_row(
            table.split(",")[0],
            format_duration(resolvent_seconds),
            format_duration(peer_seconds),
            f"**{peer_seconds / resolvent_seconds:.1f}x**",
        )


SUITES = {"estimators": benchmark_estimators, "fit_command": benchmark_fit_command}
