"""The command that fits models to tables."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from resolvent.cli.exit_status import ExitStatus
from resolvent.cli.garbage_collection import suspend_garbage_collection
from resolvent.cli.scaling import MemoryLimit, Scheduler, Workers

if TYPE_CHECKING:
    from resolvent.jobs.fit_job import FitSummary

_MAX_PRINTED_FEATURES = 30


def fit(
    source: Annotated[
        Path, Argument(metavar="DATA", help="CSV, libsvm or .npz file. Text may be compressed as .gz or .bz2.")
    ],
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="Column to predict. Not needed for libsvm and .npz files.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="OUT.csv", help="File for the coefficients.  [default: DATA-coefficients.csv]"
        ),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="PNG, SVG or PDF file for the path plot.  [default: DATA-path.png]")
    ] = None,
    model: Annotated[
        str, Option(help="lasso, elastic-net or logistic. auto selects logistic if the target is text or binary.")
    ] = "auto",
    l1_ratio: Annotated[
        float | None, Option(help="Fraction of the penalty that is l1.  [default: 0.5 for elastic-net, otherwise 1]")
    ] = None,
    folds: Annotated[int, Option(min=2, help="Number of cross-validation folds.")] = 5,
    standardize: Annotated[bool, Option(help="Scale each column to unit variance before penalising.")] = True,
    ignore: Annotated[list[str] | None, Option(metavar="COLUMN", help="Column to exclude. May be repeated.")] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="Decimal mark.  [default: detected]")] = None,
    seed: Annotated[int, Option(min=0, help="Random seed for the assignment of rows to folds.")] = 0,
    tol: Annotated[float, Option(help="Tolerance on the relative objective error.")] = 1e-6,
    max_iter: Annotated[int, Option(help="Maximum number of iterations per alpha.")] = 1000,
    as_json: Annotated[bool, Option("--json", help="Print the summary and non-zero coefficients as JSON.")] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
) -> None:
    """Fit a sparse linear model to a table, and select its penalty by cross-validation."""
    with suspend_garbage_collection():
        from resolvent.distributed.cluster import connect_cluster
        from resolvent.jobs.fit_job import FitRequest, fit_file

    request = FitRequest(
        source=source,
        target=target,
        output=output,
        plot=plot,
        model=model.lower(),
        l1_ratio=l1_ratio,
        folds=folds,
        standardize=standardize,
        ignore=ignore or (),
        decimal=decimal,
        seed=seed,
        tol=tol,
        max_iter=max_iter,
    )
    with connect_cluster(workers, scheduler, memory_limit) as client:
        summary = fit_file(request, client)
    selected_indices = sorted(summary.importance.nonzero()[0].tolist(), key=lambda index: -summary.importance[index])
    print(_format_json(summary, selected_indices) if as_json else _format_text(summary, selected_indices))
    for note in summary.table.notes:
        print(f"note: {note}", file=sys.stderr)
    if summary.failure:
        print(f"warning: {summary.failure}", file=sys.stderr)
        raise typer.Exit(ExitStatus.NOT_CONVERGED)


def _format_json(summary: "FitSummary", selected_indices: list[int]) -> str:
    names = summary.table.names
    return json.dumps(
        {
            "model": summary.model,
            "target": summary.table.target,
            "alpha": summary.alpha,
            "held_out_loss": summary.loss,
            "columns": summary.columns,
            "intercept": summary.intercepts.squeeze().tolist(),
            "coefficients": {names[index]: summary.coefs[:, index].squeeze().tolist() for index in selected_indices},
            "converged": not summary.failure,
            "output": str(summary.output),
            "plot": str(summary.plot),
        }
    )


def _format_text(summary: "FitSummary", selected_indices: list[int]) -> str:
    from resolvent.io.tables.table import escape_unprintable

    table = summary.table
    rows = [("(intercept)", summary.intercepts)]
    rows += [(table.names[index], summary.coefs[:, index]) for index in selected_indices[:_MAX_PRINTED_FEATURES]]
    cells = [["feature", *summary.columns], *([name, *(f"{value:.6g}" for value in values)] for name, values in rows)]
    cells = [list(map(escape_unprintable, row)) for row in cells]
    name_width, *value_widths = (max(map(len, column)) for column in zip(*cells))
    lines = [
        f"{summary.model} for {table.target!r} on {len(table.y)} rows: alpha {summary.alpha:.4g}, "
        f"held-out {summary.loss_name} {summary.loss:.4g}, {len(selected_indices)} of {len(table.names)} features kept"
    ]
    lines += ["  ".join([name.ljust(name_width), *map(str.rjust, values, value_widths)]) for name, *values in cells]
    if len(selected_indices) > _MAX_PRINTED_FEATURES:
        lines.append(f"... and {len(selected_indices) - _MAX_PRINTED_FEATURES} more")
    lines.append(f"Wrote {summary.output} and {summary.plot}")
    return "\n".join(lines)


COMMANDS = (fit,)
