"""Compare the estimators with skglm, celer and scikit-learn, at an objective within 1e-8 of the optimum."""

import argparse
import functools
import math
import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import regression_data
from benchmarks.harness import (
    BenchmarkRunner,
    format_duration,
    measure_median_seconds,
    print_header,
    print_row,
    time_call,
)

TOL = 1e-8
GROUP_SIZE = 5
MODELS = "lasso", "net", "group", "logistic"
DIVISORS = 10, 100, 1000, None
# A peer's time limit, as a multiple of Resolvent's time. It is lower for slow cases, and at most the time of the
# fastest peer so far.
MAX_TIME_RATIO = 6

Fits = list[tuple[np.ndarray, float]]
PrepareFit = Callable[..., Any]


@dataclass(frozen=True)
class RegressionCase:
    dataset: str
    model: str
    divisor: int | None
    """alpha = alpha_max / divisor. None selects a path of 100 alphas from alpha_max to alpha_max / 100."""
    data_directory: Path
    seed: int = 1

    @property
    def arrays(self) -> tuple[Any, np.ndarray]:
        X, y = regression_data.load_dataset(self.dataset, self.data_directory, self.seed)
        if self.model == "logistic":
            return X, np.where(y > 0, 1.0, -1.0)
        if self.model == "group" and X.shape[1] % GROUP_SIZE:
            X = X[:, : X.shape[1] // GROUP_SIZE * GROUP_SIZE]
        return X, y

    @property
    def fit_intercept(self) -> bool:
        """False for logistic regression and paths, where the peers omit or penalise the intercept."""
        return self.model != "logistic" and self.divisor is not None

    @property
    def l1_ratio(self) -> float:
        return 0.5 if self.model == "net" else 1.0

    def _compute_group_norms(self, w: np.ndarray) -> np.ndarray:
        return np.linalg.norm(w.reshape(-1, GROUP_SIZE), axis=1) if self.model == "group" else abs(w)

    @functools.cached_property
    def alphas(self) -> np.ndarray:
        X, y = self.arrays
        correlations = X.T @ (y / 2 if self.model == "logistic" else y - self.fit_intercept * y.mean()) / len(y)
        alpha_max = self._compute_group_norms(correlations).max() / self.l1_ratio
        return alpha_max * (np.geomspace(1, 1e-2, 100) if self.divisor is None else np.array([1 / self.divisor]))

    def compute_objectives(self, fits: Fits) -> np.ndarray:
        X, y = self.arrays
        values = []
        for alpha, (w, intercept) in zip(self.alphas, fits, strict=True):
            scores = X @ w + intercept
            loss = np.logaddexp(0, -y * scores).mean() if self.model == "logistic" else ((scores - y) ** 2).mean() / 2
            values.append(
                loss + alpha * (self.l1_ratio * self._compute_group_norms(w).sum() + (1 - self.l1_ratio) * (w @ w) / 2)
            )
        return np.array(values)


def _prepare_estimator(case: RegressionCase, model: Any, penalty: Callable[[float], dict]) -> Callable[[], Fits]:
    X, y = case.arrays

    def run() -> Fits:
        vars(model).pop("coef_", None)
        fits = []
        for alpha in case.alphas:
            vars(model).update(penalty(alpha), warm_start=bool(fits))
            model.fit(X, y)
            fits.append((np.array(model.coef_).ravel(), np.sum(model.intercept_)))
        return fits

    return run


def _prepare_path(path: Callable[[], np.ndarray]) -> Callable[[], Fits]:
    return lambda: [(w, 0.0) for w in path().T]


def prepare_resolvent(case: RegressionCase, tol: float) -> Callable[[], Fits]:
    from resolvent import learn

    estimator_classes = {"lasso": learn.Lasso, "net": learn.ElasticNet, "logistic": learn.SparseLogisticRegression}
    model = learn.GroupLasso(GROUP_SIZE) if case.model == "group" else estimator_classes[case.model]()
    model.set_params(tol=tol, fit_intercept=case.fit_intercept)
    if case.divisor:
        return _prepare_estimator(case, model, lambda alpha: {"alpha": alpha})
    X, y = case.arrays
    return _prepare_path(lambda: model.path(X, y, case.alphas).coefs.reshape(-1, 100))


def prepare_skglm(case: RegressionCase, tol: float) -> Callable[[], Fits]:
    import skglm

    estimator_classes = {"lasso": skglm.Lasso, "net": skglm.ElasticNet, "logistic": skglm.SparseLogisticRegression}
    model = skglm.GroupLasso(GROUP_SIZE) if case.model == "group" else estimator_classes[case.model]()
    # skglm's tolerance applies to the gradient.
    model.set_params(tol=tol * case.alphas[-1] * 100, fit_intercept=case.fit_intercept, max_iter=500)
    if case.divisor or not hasattr(model, "path"):
        return _prepare_estimator(case, model, lambda alpha: {"alpha": alpha})
    X, y = case.arrays
    return _prepare_path(lambda: model.path(X, y, case.alphas)[1])


def prepare_celer(case: RegressionCase, tol: float) -> Callable[[], Fits]:
    import celer

    X, y = case.arrays
    options = {"tol": tol, "max_iter": 500}
    if not case.divisor:
        problem = {"group": "grouplasso", "logistic": "logreg"}.get(case.model, "lasso")
        alphas = case.alphas * (len(y) if problem == "logreg" else 1)
        options |= {"groups": GROUP_SIZE, "l1_ratio": case.l1_ratio, "prune": 1, "use_PN": problem == "logreg"}
        return _prepare_path(lambda: celer.celer_path(X, y, problem, alphas=alphas, **options)[1])
    if case.model == "logistic":
        return _prepare_estimator(case, celer.LogisticRegression(**options), lambda alpha: {"C": 1 / (len(y) * alpha)})
    model = celer.GroupLasso(GROUP_SIZE, **options) if case.model == "group" else celer.ElasticNet(**options)
    return _prepare_estimator(case, model, lambda alpha: {"alpha": alpha, "l1_ratio": case.l1_ratio})


def prepare_scikit_learn(case: RegressionCase, tol: float) -> Callable[[], Fits] | None:
    from sklearn import linear_model

    X, y = case.arrays
    options = {"tol": tol, "max_iter": 10**6}
    if case.model == "group":
        return None
    if case.model == "logistic":
        model = linear_model.LogisticRegression(l1_ratio=1, solver="liblinear", fit_intercept=False, **options)
        return _prepare_estimator(case, model, lambda alpha: {"C": 1 / (len(y) * alpha)})
    options |= {"l1_ratio": case.l1_ratio, "precompute": isinstance(X, np.ndarray) and len(y) > X.shape[1]}
    if not case.divisor:
        return _prepare_path(lambda: linear_model.enet_path(X, y, alphas=case.alphas, **options)[1])
    return _prepare_estimator(case, linear_model.ElasticNet(**options), lambda alpha: {"alpha": alpha})


PEERS = {"scikit-learn": prepare_scikit_learn, "skglm": prepare_skglm, "celer": prepare_celer}


@functools.cache
def _compile_kernels(prepare_fit: PrepareFit, model: str, is_path: bool, is_dense: bool, data_directory: Path) -> None:
    for divisor in (None,) if is_path else (10, 100):
        case = RegressionCase("tiny" if is_dense else "tiny sparse", model, divisor, data_directory)
        prepare_fit(case, 1e-3)()


def _send_timing(
    pipe: Any, run: Callable[[], Any], is_accurate: Callable[[Any], bool], measure_median: Callable
) -> None:
    seconds, output = time_call(run)
    pipe.send(None)
    pipe.send(measure_median(run, seconds) if is_accurate(output) else math.inf)


def time_in_subprocess(
    run: Callable[[], Any],
    is_accurate: Callable[[Any], bool],
    time_limit: float,
    measure_median: Callable = measure_median_seconds,
) -> float | None:
    """Return the time of `run` in a forked process, or infinity if its output is not accurate.

    If the first run exceeds `time_limit` seconds, kill the process and return None.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=_send_timing, args=(sender, run, is_accurate, measure_median))
    child.start()
    sender.close()
    seconds = None
    if receiver.poll(1.2 * time_limit + 0.1):
        receiver.recv()  # Signals that the first run has finished.
        seconds = receiver.recv()
    child.kill()
    child.join()
    return seconds


def time_peer(peer: PrepareFit, case: RegressionCase, reference: np.ndarray, time_limit: float) -> float:
    """Return the time of `peer` at the largest tolerance, among powers of ten, that reaches the accuracy."""
    if peer(case, 1.0) is None:
        return math.inf
    _compile_kernels(
        peer, case.model, case.divisor is None, isinstance(case.arrays[0], np.ndarray), case.data_directory
    )
    fastest = math.inf
    exponent = 5
    has_missed = False
    while 1 < exponent < 14:
        seconds = time_in_subprocess(
            peer(case, 10.0**-exponent),
            lambda fits: (case.compute_objectives(fits) <= reference * (1 + TOL)).all(),
            time_limit,
        )
        if seconds == math.inf:
            if fastest < math.inf:
                break
            exponent += 1
            has_missed = True
        else:
            fastest = seconds or fastest
            if has_missed:
                break
            exponent -= 1 if seconds else 2
    return fastest


def time_resolvent(case: RegressionCase) -> tuple[np.ndarray, float]:
    """Return the reference objectives and the time. The reference is a gap-certified solve at a smaller tolerance."""
    warnings.simplefilter("error")
    _compile_kernels(
        prepare_resolvent, case.model, case.divisor is None, isinstance(case.arrays[0], np.ndarray), case.data_directory
    )
    run = prepare_resolvent(case, TOL)
    seconds, fits = time_call(run)
    values = case.compute_objectives(fits)
    if seconds > 5:
        # Skip the reference solve of a slow case. The slightly higher reference only favours the peers.
        return values, seconds
    reference = case.compute_objectives(prepare_resolvent(case, TOL / 10)())
    assert (values <= reference * (1 + TOL)).all()
    return reference, measure_median_seconds(run, time_call(run)[0])


def _select_divisors(arguments: argparse.Namespace) -> list[int | None]:
    return [divisor for divisor in DIVISORS if str(divisor or "path") in (arguments.forms or ())] or list(DIVISORS)


def _generate_cases(arguments: argparse.Namespace) -> Iterator[list[RegressionCase]]:
    forms = set(arguments.forms or ())
    for dataset in [name for name in regression_data.NAMES if name in forms] or regression_data.NAMES:
        for model in [name for name in MODELS if name in forms] or MODELS:
            yield [RegressionCase(dataset, model, divisor, arguments.data) for divisor in _select_divisors(arguments)]


def benchmark_regression(arguments: argparse.Namespace) -> None:
    """`--forms` selects data sets, models, and divisors or "path"."""
    runner = BenchmarkRunner(MAX_TIME_RATIO)
    ratios = []
    print_header(
        "data", "model", *(f"alpha_max/{divisor}" if divisor else "path" for divisor in _select_divisors(arguments))
    )
    for cases in _generate_cases(arguments):
        cells = []
        for case in cases:
            reference, seconds = runner.call_in_process("resolvent", time_resolvent, case)
            time_limit = seconds * (runner.max_time_ratio if seconds < 0.5 else 3 if seconds < 5 else 1.5)
            fastest_peer = None
            for name, peer in PEERS.items():
                peer_seconds = runner.call_in_process(name, time_peer, peer, case, reference, time_limit)
                if peer_seconds < time_limit:
                    time_limit = peer_seconds
                    fastest_peer = name
            ratios.append(time_limit / seconds)
            cells.append(
                f"{format_duration(seconds)}, "
                + (f"**{ratios[-1]:.1f}x** {fastest_peer}" if fastest_peer else f"over {ratios[-1]:.2g}x")
            )
        print_row(cases[0].dataset, cases[0].model, *cells)
    print(f"\nGeometric mean: at least {statistics.geometric_mean(ratios):.2f}x; least: {min(ratios):.2f}x.")


SUITES = {"regression": benchmark_regression}
