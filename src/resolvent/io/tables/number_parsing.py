"""Parsing of numbers with a decimal point or comma and optional thousands separators."""

import re
from collections.abc import Iterable

import pandas as pd

MISSING_VALUE_MARKERS = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-", "."}
# The thousands separator that goes with each decimal mark. A space is accepted with both.
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_BOOLEAN_VALUES = {"true": "1", "false": "0"}


def _normalise_cell(cell: str) -> str:
    return re.sub(r"\s", " ", cell).strip().lower().replace("−", "-")


def _is_number(cell: str, decimal_mark: str) -> bool:
    ungrouped = rf"[+-]?(?:\d+[{decimal_mark}]?\d*|[{decimal_mark}]\d+)(?:e[+-]?\d+)?"
    grouped = rf"[+-]?[1-9]\d{{0,2}}(?:[{_THOUSANDS_SEPARATORS[decimal_mark]} ]\d{{3}})+(?:[{decimal_mark}]\d+)?"
    return bool(re.fullmatch(f"{ungrouped}|{grouped}", cell))


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark under which more cells are valid numbers, or None for a tie, as with "1,234"."""
    votes = sum(_is_number(cell, ".") - _is_number(cell, ",") for cell in map(_normalise_cell, cells))
    if not votes:
        return None
    return "." if votes > 0 else ","


def is_ambiguous(cell: str, marks: str) -> bool:
    """Return whether one of the characters in `marks` could be a decimal mark or a thousands separator in `cell`."""
    return bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}", _normalise_cell(cell)))


def parse_numbers(cells: pd.Series, decimal_mark: str) -> pd.Series:
    """Convert `cells` to floats, with NaN where a cell is not a number. "true" and "false" become 1 and 0."""

    def parse_cell(cell: object) -> float:
        if not isinstance(cell, str):
            return float(cell)  # type: ignore[arg-type]
        text = _normalise_cell(cell)
        text = _BOOLEAN_VALUES.get(text, text)
        if not _is_number(text, decimal_mark):
            return float("nan")
        return float(re.sub(f"[{_THOUSANDS_SEPARATORS[decimal_mark]} ]", "", text).replace(decimal_mark, "."))

    return cells.map({cell: parse_cell(cell) for cell in cells.unique()}).astype(float)
