"""Table formats and their variants, through `resolvent fit`."""

import bz2
from pathlib import Path

import numpy as np
import pytest
from sample_tables import HEADER, ROWS, X, Y, format_table
from sklearn.datasets import dump_svmlight_file


def format_with_thousands(row):
    return [f"{float(cell):,}".translate(str.maketrans(",.", ".,")) for cell in row]


CSV_VARIANTS = {
    "semicolons, decimal commas": format_table(separator=";").replace(".", ","),
    "thousands": format_table(map(format_with_thousands, ROWS), separator=";"),
    "tabs": format_table(separator="\t"),
    "mark and CRLF": "\ufeff" + format_table(end="\r\n"),
    "titles": "Response,2024\nTrial results,,,,\n\n" + format_table(),
    "empty rows": format_table(end="\n,,,,\n\n"),
    "padding": format_table(separator=" , ", end=" ,\n"),
    "row labels": format_table([[str(index), *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
    "quotes": format_table([[f'"{cell.replace(".", ",")}"' for cell in row] for row in ROWS]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_identical_coefficients(variant, run_fit):
    assert run_fit(CSV_VARIANTS[variant])["coefficients"] == run_fit(format_table())["coefficients"]


def test_libsvm_and_npz_match_csv(run_fit):
    expected = pytest.approx(list(run_fit(format_table())["coefficients"].values()), rel=1e-4)
    with bz2.open("data.BZ2", "wb") as file:
        dump_svmlight_file(X, Y, file, zero_based=False)
    np.savez("matrix.npz", X=X, y=Y)
    np.savez("columns.npz", Y=Y, **{f"x{index + 1}": column for index, column in enumerate(X.T)})
    for name in "data.BZ2", "matrix.npz", "columns.npz":
        coefficients = run_fit(None, name, "")["coefficients"]
        assert list(coefficients)[:2] == ["x1", "x2"]
        assert list(coefficients.values()) == expected


def format_with_cell(row, column, cell):
    rows = [list(item) for item in ROWS]
    rows[row][column] = cell
    return format_table(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_with_cell(6, 1, ""), "line 8 (data row 7), column 'body mass': the value is missing"),
        ("Title\n\n" + format_with_cell(6, 0, "NA"), "line 10 (data row 7), column 'dose': the value is missing"),
        (format_with_cell(2, 0, "high"), "line 4 (data row 3), column 'dose': 'high' is not a finite number"),
        (format_with_cell(2, 4, "1.2.3"), "column 'Response': '1.2.3'"),
        (format_with_cell(2, 0, "inf"), "'inf' is not a finite number"),
        (format_with_cell(2, 0, "1,5"), "no name"),
        (format_table([["1,234", "5", "6", "7", str(index)] for index in range(9)], separator=";"), "--decimal"),
        (format_table(header=["a", "a", "b", "c", "response"]), "several columns named 'a'"),
        (format_table(header=list("abcde")), "no column named 'response'; it has 'a', 'b'"),
        (format_table(ROWS[:3]), "at least 5 rows"),
        (format_table([]), "no rows"),
        ("\n", "empty"),
        (",,,\n,,,\n", "no header"),
        ('a,response\n"1,2\n', "not a regular table"),
        ("response\n1\n2\n", "no header"),
        (format_table().encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04 cut short", "damaged"),
        ("1 1:2 2:nan\n-1 1:3\n", "row 1, column 'x2'"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_invalid_table_is_rejected_in_one_line_without_writing(content, message, run_fit):
    status, stderr = run_fit(content)
    assert status == 2
    assert message in stderr
    assert stderr.count("\n") == 1
    assert [path.name for path in Path().iterdir()] == ["data.csv"]
