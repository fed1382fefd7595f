"""Model selection and outputs of `resolvent fit`."""

import csv
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from sample_tables import ROWS, X, Y, format_table
from sklearn.linear_model import Lasso


def test_named_coefficients_and_plot_are_written(run_command):
    Path("data.csv").write_text(format_table())
    status, stdout, _ = run_command("fit data.csv --target Response")
    assert status == 0
    assert "body mass" in stdout
    assert "proved" not in stdout
    assert "certified" not in stdout
    alpha = json.loads(run_command("fit data.csv --target Response --json")[1])["alpha"]
    expected = Lasso(alpha, tol=1e-12).fit(X / X.std(0), Y)
    with open("data-coefficients.csv", newline="") as file:
        names, values = zip(*list(csv.reader(file))[1:])
    assert names == ("(intercept)", "dose", "body mass", "'=cost", "$a_{")
    assert list(map(float, values)) == pytest.approx([expected.intercept_, *expected.coef_ / X.std(0)], abs=1e-6)
    assert PIL.Image.open("data-path.png").width > 500
    assert Path("data-coefficients-2.csv").exists()


@pytest.mark.parametrize("labels", [("1", "2"), ("no", "Yes "), ("FALSE", "TRUE")])
def test_binary_target_selects_logistic_model(labels, run_fit):
    def rows(labels):
        return [[*row[:4], labels[int(y > 5)]] for row, y in zip(ROWS, Y)]

    fitted = run_fit(format_table(rows(labels)))
    assert fitted["model"] == "logistic"
    assert fitted["coefficients"]["dose"] > 0
    assert fitted["coefficients"] == run_fit(format_table(rows("01")))["coefficients"]


def test_multiclass_target_with_ignored_column(run_fit):
    rows = [[*row[:3], "text", "abc"[np.digitize(y, (3.5, 6))]] for row, y in zip(ROWS, Y)]
    fitted = run_fit(format_table(rows), options="--target response --ignore $a_{ --plot path.svg")
    assert fitted["columns"][2] == "coefficient for c"
    assert np.argmax(fitted["coefficients"]["dose"]) == 2


def test_input_is_never_overwritten_or_unpickled(run_fit):
    assert "also an input" in run_fit(format_table(), options="--target response -o data.csv")[1]
    np.savez("objects.npz", X=np.array([[{}]]), y=[1])
    assert "pickle" in run_fit(None, "objects.npz", "")[1]


def test_unconverged_fit_is_written_with_status_3(run_fit):
    status, stderr = run_fit(
        format_table([[*row[:4], "ab"[int(y > 5)]] for row, y in zip(ROWS, Y)]),
        options="--target response --max-iter 1",
    )
    assert status == 3
    assert "Not converged" in stderr
    assert Path("data-path.png").exists()
