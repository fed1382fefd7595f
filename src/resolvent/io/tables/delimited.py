"""Reading of CSV and other delimited text, with detection of the separator, header row and decimal mark."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from resolvent.io.tables.number_parsing import MISSING_VALUE_MARKERS, detect_decimal_mark, is_ambiguous, parse_numbers
from resolvent.io.tables.table import Table, find_column_index, normalise_column_name, open_bytes

_SEPARATORS = ",", ";", "\t", "|", " "
# The layout is detected from this many lines, and the decimal mark from at most this many of their cells.
_SAMPLE_LINE_COUNT = 100
_MAX_SAMPLE_CELLS = 20_000


@dataclass
class _Layout:
    separator: str
    names: list[str]
    header_line_count: int
    """The number of lines up to the end of the header, including any titles above it."""
    sample_rows: list[list[str]]
    """The cells of the first data rows."""


def _count_nonblank(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _detect_layout(lines: list[str], target: str) -> _Layout:
    """Find the separator and the header row.

    The header is the row with the most non-blank cells that contains `target`, under any separator. If no row contains
    `target`, it is the first row that is about as complete as the typical row.
    """
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        numbered_rows = [(reader.line_num, cells) for cells in reader]
        rows = [cells for _, cells in numbered_rows]
        lengths = Counter(len(cells) for cells in rows if _count_nonblank(cells))
        typical_length = lengths.most_common(1)[0][0] if lengths else 0
        for index, (line_number, cells) in enumerate(numbered_rows):
            nonblank_count = _count_nonblank(cells)
            has_typical_length = abs(len(cells) - typical_length) <= 1 + typical_length // 2
            if typical_length > 1 and nonblank_count > 1 and has_typical_length:
                has_target = normalise_column_name(target) in map(normalise_column_name, cells)
                completeness = nonblank_count if has_target else nonblank_count >= typical_length - 1
                rank = has_target, separator != " ", completeness, -index
                names = [" ".join(cell.split()) for cell in cells]
                candidates.append((rank, _Layout(separator, names, line_number, rows[index + 1 :])))
    if not candidates:
        raise ValueError("it has no header of two or more columns, separated by commas, semicolons or tabs")
    return max(candidates, key=lambda candidate: candidate[0])[1]


class _DelimitedReader:
    """A parsed file. It converts columns to arrays, and reports an invalid cell by line and column."""

    def __init__(self, path: Path, target: str, decimal: str | None) -> None:
        self.path = path
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
            layout = _detect_layout(list(islice(file, _SAMPLE_LINE_COUNT)), target)
            column_count = max([len(layout.names), *map(len, layout.sample_rows)])
            self.names = layout.names + [""] * (column_count - len(layout.names))
            self.target_index = find_column_index(target, self.names, path)
            self._header_line_count = layout.header_line_count
            sample = list(islice((cell for cells in layout.sample_rows for cell in cells), _MAX_SAMPLE_CELLS))
            self._decimal_mark = decimal or detect_decimal_mark(sample)
            # Where semicolons separate columns, a point may also be a thousands separator.
            self._ambiguous_marks = "" if self._decimal_mark else ",." if layout.separator == ";" else ","
            has_ambiguous_cell = self._ambiguous_marks and any(
                is_ambiguous(cell, self._ambiguous_marks) for cell in sample
            )
            file.seek(0)
            for _ in range(layout.header_line_count):
                file.readline()
            frame = pd.read_csv(
                file,
                sep=layout.separator,
                names=range(column_count),
                index_col=False,
                dtype=object if has_ambiguous_cell else None,
                decimal=self._decimal_mark or ".",
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        self.frame = frame.dropna(how="all")
        if self._ambiguous_marks and (text_columns := self.frame.select_dtypes(exclude=["number", "bool"])).size:
            # The sample was inconclusive, so use all cells that pandas could not parse.
            cells = pd.unique(text_columns.to_numpy().ravel())
            self._decimal_mark = detect_decimal_mark(cell for cell in cells if isinstance(cell, str))

    def _describe_cell(self, row: int, column: int) -> str:
        name = repr(self.names[column]) if self.names[column] else column + 1
        line_number = self._header_line_count + row + 1
        return f"{self.path}, line {line_number} (data row {self.frame.index.get_loc(row) + 1}), column {name}"

    def _require_no_missing_values(self, cells: pd.Series, column: int) -> None:
        for row, cell in cells.drop_duplicates().items():
            if pd.isna(cell) or normalise_column_name(str(cell)) in MISSING_VALUE_MARKERS:
                raise ValueError(
                    f"{self._describe_cell(row, column)}: the value is missing; fill it in or remove the row"
                )

    def _require_unambiguous(self, cells: pd.Series, column: int) -> None:
        for row, cell in cells.drop_duplicates().items():
            if isinstance(cell, str) and is_ambiguous(cell, self._ambiguous_marks):
                raise ValueError(
                    f"{self._describe_cell(row, column)}: the separator in {cell!r} may mark decimals or thousands; "
                    "pass --decimal . or ,"
                )

    def read_numeric_column(self, column: int) -> np.ndarray:
        """Return a column as finite floats."""
        cells = numbers = self.frame[column]
        if not pd.api.types.is_numeric_dtype(cells):
            numbers = parse_numbers(cells, self._decimal_mark or ".")
            if self._decimal_mark is None:
                self._require_unambiguous(cells, column)
        values = numbers.to_numpy(float)
        if not np.isfinite(values).all():
            invalid = cells[~np.isfinite(values)].head(1)
            self._require_no_missing_values(invalid, column)
            hint = "" if column == self.target_index else "; correct it, or exclude the column with --ignore"
            location = self._describe_cell(invalid.index[0], column)
            raise ValueError(f"{location}: {str(invalid.iloc[0])!r} is not a finite number{hint}")
        return values

    def read_target_column(self) -> np.ndarray:
        """Return numbers, or labels if most cells are text. Labels that differ only in case or spacing are merged."""
        cells = self.frame[self.target_index]
        if pd.api.types.is_numeric_dtype(cells) or 2 * cells.astype(str).str.match(r"\W*\d").sum() > len(cells):
            return self.read_numeric_column(self.target_index)
        self._require_no_missing_values(cells, self.target_index)
        return cells.astype(str).map(normalise_column_name).to_numpy(str)


def read_delimited(path: Path, target: str | None, ignored: Sequence[str], decimal: str | None) -> Table:
    """Read a delimited text file. The parameters are those of `read_table`."""
    if target is None:
        raise ValueError(f"specify the column of {path} to predict with --target COLUMN")
    try:
        reader = _DelimitedReader(path, target, decimal)
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is not a regular table (lines count from the header): {error}") from None
    frame = reader.frame
    names = reader.names
    if frame.empty:
        raise ValueError(f"{path} has a header but no rows")
    notes = []
    excluded = {reader.target_index, *(find_column_index(name, names, path) for name in ignored)}
    for index in (index for index, name in enumerate(names) if not name):
        if frame[index].notna().any():
            if index > 0 or not frame[index].is_unique:
                raise ValueError(f"{path}: column {index + 1} has values but no name; is a decimal comma unquoted?")
            notes.append("the first column has no name, so it was treated as row labels and excluded")
        excluded.add(index)
    feature_indices = [index for index in range(len(names)) if index not in excluded]
    feature_names = [names[index] for index in feature_indices]
    if duplicates := [name for name, count in Counter(feature_names).items() if count > 1]:
        raise ValueError(f"{path} has several columns named {duplicates[0]!r}; rename them")
    features = frame[feature_indices]
    X = features.to_numpy(float, copy=True) if all(map(pd.api.types.is_numeric_dtype, features.dtypes)) else None
    if X is None or not np.isfinite(X).all():
        X = np.transpose([reader.read_numeric_column(index) for index in feature_indices])
    return Table(X, reader.read_target_column(), feature_names, names[reader.target_index], notes)
