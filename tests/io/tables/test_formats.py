"""The table readers and the CSV writer, called directly."""

import gzip

import numpy as np
import pandas as pd
import pytest

from resolvent.io.tables.formats import encode_csv, read_table
from resolvent.io.tables.number_parsing import detect_decimal_mark, parse_numbers


@pytest.mark.parametrize(("cells", "expected"), [(["1,5"], ","), (["1,234.5"], "."), (["1,234", "7", "text"], None)])
def test_decimal_mark_detection(cells, expected):
    assert detect_decimal_mark(cells) == expected


def test_numbers_with_separators_signs_and_booleans():
    values = parse_numbers(pd.Series(["1.234,5", "1 000", "−2", "TRUE", "high"]), ",")
    np.testing.assert_array_equal(values, [1234.5, 1000, -2, 1, np.nan])


def test_compressed_csv_with_title_labels_and_ignored_column(tmp_path):
    path = tmp_path / "t.csv.gz"
    path.write_bytes(gzip.compress(b"Trial\nid;Dose;Outcome\na;1,5;Yes\nb;2;yes \nc;3;no\n"))
    table = read_table(path, "outcome", ["ID"])
    assert (table.names, table.target) == (["Dose"], "Outcome")
    assert table.X.tolist() == [[1.5], [2], [3]]
    assert table.y.tolist() == ["yes", "yes", "no"]


def test_libsvm_drops_unused_indices(tmp_path):
    (tmp_path / "t.txt").write_text("1 2:5 900:6\n-1 900:7\n")
    table = read_table(tmp_path / "t.txt", None)
    assert table.names == ["x2", "x900"]
    assert table.X.toarray().tolist() == [[5, 6], [0, 7]]


def test_npz_with_feature_names(tmp_path):
    np.savez(tmp_path / "t.npz", X=np.eye(2), y=[[1], [2]], feature_names=["a", "b"])
    table = read_table(tmp_path / "t.npz", None, ["a"])
    assert table.names == ["b"]
    assert table.X.tolist() == [[0], [1]]
    assert table.y.tolist() == [1, 2]


def test_csv_output_escapes_formulas_but_not_numbers():
    assert encode_csv([["=1+1", -2.5, "a,b"]]) == b'\'=1+1,-2.5,"a,b"\r\n'
