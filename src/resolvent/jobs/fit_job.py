"""The job of `resolvent fit`: read a table, cross-validate a sparse model, and write its coefficients and path plot."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

from resolvent.backend.dask_executor import Client
from resolvent.backend.validation import require_magnitude
from resolvent.io.atomic import find_unused_path, require_writable, write_atomically
from resolvent.io.tables.formats import encode_csv, read_table
from resolvent.io.tables.table import Table
from resolvent.learn.base import FitWarning
from resolvent.learn.classification import SparseLogisticRegressionCV
from resolvent.learn.sparse import ElasticNetCV
from resolvent.report.path_figure import plot_regularisation_path

MODELS = "auto", "lasso", "elastic-net", "logistic"
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"
_MAX_CLASSES = 100
# The limit of scikit-learn's `random_state`.
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class FitRequest:
    """The arguments of `resolvent fit`."""

    source: Path
    target: str | None
    output: Path | None
    plot: Path | None
    model: str
    l1_ratio: float | None
    folds: int
    standardize: bool
    ignore: Sequence[str]
    decimal: str | None
    seed: int
    tol: float
    max_iter: int


@dataclass(frozen=True)
class FitSummary:
    """The fitted model, as the command prints it."""

    table: Table
    model: str
    alpha: float
    loss_name: str
    loss: float
    """The held-out loss at `alpha`, averaged over the folds."""
    columns: list[str]
    """The heading of each row of `coefs`, which is a column in the output."""
    coefs: np.ndarray
    """The coefficients in the file's units, of shape (len(columns), n_features)."""
    intercepts: np.ndarray
    importance: np.ndarray
    """The largest coefficient magnitude of each feature, in the units in which it was penalised."""
    failure: str | None
    """The convergence warning, if the fit issued one."""
    output: Path
    plot: Path


class _Model(NamedTuple):
    name: str
    estimator: Any
    y: np.ndarray
    """The targets for `estimator`: numbers, or class indices."""
    columns: list[str]


def _validate_options(request: FitRequest) -> None:
    if request.model not in MODELS:
        raise ValueError(f"--model must be one of {', '.join(MODELS)}, not {request.model!r}")
    if request.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be a point or a comma, not {request.decimal!r}")
    if not 0 <= request.seed <= _MAX_SEED:
        raise ValueError(f"--seed must be between 0 and {_MAX_SEED}, not {request.seed}")


def _resolve_output_paths(request: FitRequest) -> tuple[Path, Path]:
    """Return the paths of the coefficients and of the plot. A default name never overwrites a file."""
    output = request.output or find_unused_path(Path(f"{request.source.name.split('.')[0]}-coefficients.csv"))
    if output.suffix.lower() != ".csv":
        raise ValueError(f"--output must be a .csv file, not {output}")
    plot = request.plot or find_unused_path(output.with_name(f"{output.stem.replace('-coefficients', '')}-path.png"))
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, not {plot}")
    require_writable([output, plot], [request.source])
    return output, plot


def _format_class_label(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _resolve_l1_ratio(model_name: str, l1_ratio: float | None) -> float:
    if l1_ratio is None:
        return 0.5 if model_name == "elastic-net" else 1.0
    if model_name == "lasso" and l1_ratio != 1:
        raise ValueError(f"--l1-ratio {l1_ratio:g} needs --model elastic-net or logistic")
    if not 0 < l1_ratio <= 1:
        raise ValueError(f"--l1-ratio must be above 0 and at most 1, not {l1_ratio:g}")
    return l1_ratio


def _create_model(request: FitRequest, table: Table) -> _Model:
    """Select the model for the table's target, and check that the target can be split into the folds."""
    values, class_indices, counts = np.unique(table.y, return_inverse=True, return_counts=True)
    if len(table.y) < request.folds or len(values) < 2:
        raise ValueError(
            f"{request.source} has {len(table.y)} rows with {len(values)} different values of {table.target!r}; "
            f"{request.folds} folds need at least {request.folds} rows and two values"
        )
    is_text = table.y.dtype.kind == "U"
    if request.model != "auto":
        name = request.model
    elif is_text or len(values) == 2:
        name = "logistic"
    else:
        name = "lasso" if request.l1_ratio is None else "elastic-net"
    n_samples, n_features = table.X.shape
    options: dict[str, Any] = {
        "l1_ratio": _resolve_l1_ratio(name, request.l1_ratio),
        "tol": request.tol,
        "max_iter": request.max_iter,
        "eps": 1e-4 if n_samples > n_features else 1e-2,
    }
    if name != "logistic":
        if is_text:
            raise ValueError(
                f"{table.target!r} contains text, such as {str(values[0])!r}, which needs --model logistic"
            )
        folds = KFold(request.folds, shuffle=True, random_state=request.seed)
        return _Model(name, ElasticNetCV(cv=folds, **options), table.y, ["coefficient"])
    if len(values) > _MAX_CLASSES:
        raise ValueError(f"{table.target!r} has {len(values)} different values; the limit is {_MAX_CLASSES} classes")
    if counts.min() < request.folds:
        rarest_label = _format_class_label(values[counts.argmin()])
        raise ValueError(
            f"{table.target!r} is {rarest_label!r} in only {counts.min()} rows; each of {request.folds} folds needs one"
        )
    folds = StratifiedKFold(request.folds, shuffle=True, random_state=request.seed)
    # A binary model has coefficients only for its second class.
    predicted_values = values[1:] if len(values) == 2 else values
    columns = [f"coefficient for {_format_class_label(value)}" for value in predicted_values]
    return _Model(name, SparseLogisticRegressionCV(cv=folds, **options), class_indices, columns)


def _get_curve_names(feature_names: list[str], columns: list[str]) -> list[str]:
    if len(columns) == 1:
        return feature_names
    return [feature + column.removeprefix("coefficient") for column in columns for feature in feature_names]


def fit_file(request: FitRequest, client: Client = None) -> FitSummary:
    """Fit the model and write both outputs. With a Dask `client`, the folds run on its workers."""
    _validate_options(request)
    output, plot = _resolve_output_paths(request)
    table = read_table(request.source, request.target, request.ignore, request.decimal)
    model_name, estimator, y, columns = _create_model(request, table)
    X = table.X
    require_magnitude(max(X.max(), -X.min()), f"a value in {request.source}")
    scales = 1.0
    if request.standardize:
        scaler = StandardScaler(with_mean=False, copy=False)
        X = scaler.fit_transform(X)
        scales = scaler.scale_
    with warnings.catch_warnings(record=True, action="ignore") as fit_warnings:
        warnings.simplefilter("always", FitWarning)
        estimator.fit(X, y, client=client)
        path = estimator.path(X, y, estimator.alphas_, sparse=True)
    losses = estimator.loss_path_ if model_name == "logistic" else estimator.mse_path_
    loss_name = "log loss" if model_name == "logistic" else "squared error"
    coefs = np.atleast_2d(estimator.coef_ / scales)
    intercepts = np.atleast_1d(estimator.intercept_)

    feature_rows = ([feature, *row] for feature, row in zip(table.names, coefs.T.tolist()))
    csv_bytes = encode_csv([["feature", *columns], ["(intercept)", *intercepts.tolist()], *feature_rows])
    y_labels = "coefficient per standard deviation" if request.standardize else "coefficient", f"held-out {loss_name}"
    curve_names = _get_curve_names(table.names, columns)
    plot_bytes = plot_regularisation_path(
        path.alphas, path.coefs, curve_names, losses, estimator.alpha_, y_labels, plot.suffix[1:].lower()
    )
    write_atomically({output: lambda file: file.write(csv_bytes), plot: lambda file: file.write(plot_bytes)})
    return FitSummary(
        table=table,
        model=model_name,
        alpha=estimator.alpha_,
        loss_name=loss_name,
        loss=float(losses.mean(axis=1).min()),
        columns=columns,
        coefs=coefs,
        intercepts=intercepts,
        importance=abs(coefs * scales).max(axis=0),
        failure=str(fit_warnings[0].message) if fit_warnings else None,
        output=output,
        plot=plot,
    )
