"""Reading of tables from CSV, libsvm and .npz files, and writing of CSV."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from resolvent.io.headers import read_npz_headers
from resolvent.io.images.image import wrap_read_errors
from resolvent.io.tables.delimited import read_delimited
from resolvent.io.tables.table import Table, find_column_index, normalise_column_name, open_bytes, require_table_size

_LIBSVM_LINE = re.compile(rb"\s*[-+.\deE]+\s+(qid:\d+\s+)?\d+:[-+.\w]+(\s|$)")
_ZIP_SIGNATURE = b"PK\x03\x04"
_FORMULA_PREFIXES = "=", "+", "-", "@"


def read_table(path: Path, target: str | None, ignored: Sequence[str] = (), decimal: str | None = None) -> Table:
    """Read a table, detecting its format from its content.

    `target` names the column to predict; it defaults to "y" in an .npz file, and libsvm files need none. `ignored`
    names columns to exclude. `decimal` is the decimal mark of delimited text, or None to detect it.
    """
    require_table_size(path, path.stat().st_size)
    try:
        with open_bytes(path) as file:
            first_lines = list(islice(file, 20))
        if not b"".join(first_lines).removeprefix(codecs.BOM_UTF8).strip():
            raise ValueError(f"{path} is empty")
        if first_lines[0].startswith(_ZIP_SIGNATURE):
            table = _read_npz(path, target or "y")
        elif any(map(_LIBSVM_LINE.match, first_lines)):
            table = _read_libsvm(path)
        else:
            return _require_features(read_delimited(path, target, ignored, decimal), path)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    if ignored:
        ignored_indices = [find_column_index(name, table.names, path) for name in ignored]
        feature_indices = np.setdiff1d(range(len(table.names)), ignored_indices)
        table.X = table.X[:, feature_indices]
        table.names = [table.names[index] for index in feature_indices]
    _require_finite(table, path)
    return _require_features(table, path)


def _require_features(table: Table, path: Path) -> Table:
    if not table.names:
        raise ValueError(f"{path} has no column to predict {table.target!r} from")
    return table


def _require_finite(table: Table, path: Path) -> None:
    X = table.X
    invalid_cells = []
    if isinstance(X, np.ndarray):
        invalid_cells = [(row, table.names[column]) for row, column in np.argwhere(~np.isfinite(X))[:1]]
    elif len(invalid_entries := np.flatnonzero(~np.isfinite(X.data))):
        coordinates = X.tocoo()
        invalid_cells = [(coordinates.row[invalid_entries[0]], table.names[coordinates.col[invalid_entries[0]]])]
    if table.y.dtype.kind == "f":
        invalid_cells += [(row, table.target) for row in np.flatnonzero(~np.isfinite(table.y))[:1]]
    if invalid_cells:
        row, column_name = invalid_cells[0]
        raise ValueError(f"{path}, row {row + 1}, column {column_name!r}: the value is missing or infinite")


def _read_libsvm(path: Path) -> Table:
    """Read libsvm text. Columns are named by their indices in the file, and indices that never occur are dropped."""
    import scipy.sparse
    from sklearn.datasets import load_svmlight_file

    with open_bytes(path) as file:
        file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        try:
            X, y = load_svmlight_file(file, zero_based=True)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{path} is not valid libsvm text: {error}") from None
    used_indices, columns = np.unique(X.indices, return_inverse=True)
    X = scipy.sparse.csr_array((X.data, columns, X.indptr), (len(y), len(used_indices)))
    return Table(X, y, [f"x{index}" for index in used_indices], "label")


def _read_npz(path: Path, target: str) -> Table:
    """Read the vector `target` and either one matrix, with optional `feature_names`, or one vector per column."""
    with wrap_read_errors(path, ".npz"):
        require_table_size(path, sum(header.nbytes for header in read_npz_headers(path).values()))
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    target = list(arrays)[find_column_index(target, list(arrays), path)]
    y = arrays.pop(target)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    name_keys = [key for key in arrays if normalise_column_name(key) == "feature_names"]
    stored_names = [arrays.pop(key).astype(str).tolist() for key in name_keys]
    matrix_keys = [key for key, array in arrays.items() if array.ndim == 2]
    matrix_keys = [key for key in matrix_keys if normalise_column_name(key) == "x"] or matrix_keys
    if len(matrix_keys) > 1 or y.ndim != 1 or y.dtype.kind not in "biufSU":
        raise ValueError(f"{path} must contain {target!r} as a vector, and one matrix X or a vector per column")
    features = {key: arrays[key] for key in matrix_keys or arrays}
    for key, array in features.items():
        if array.shape[:1] != y.shape or array.ndim > 2 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"{path}: {key!r} has dtype {array.dtype} and shape {array.shape}, expected {len(y)} rows of numbers"
            )
    X = np.column_stack([np.empty((len(y), 0)), *features.values()])
    if stored_names:
        names = stored_names[0]
    elif matrix_keys:
        names = [f"x{index + 1}" for index in range(X.shape[1])]
    else:
        names = list(features)
    if np.shape(names) != X.shape[1:]:
        raise ValueError(f"{path} has {np.size(names)} feature_names for {X.shape[1]} columns")
    return Table(X, y.astype(str) if y.dtype.kind in "SU" else y.astype(float), names, target)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode()
