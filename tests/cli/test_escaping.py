"""Names of files, columns and classes are escaped in every output."""

import csv
import json
import os
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

COLUMNS = ["=1+1", "+SUM(A1)", "-2+3", "@cell", '<b>"x"</b>&amp;', "$\\frac{$", "_hidden", "bell\x07", "温度"]


def test_column_and_class_names_are_escaped(run_command, rng):
    X = rng.normal(size=(60, len(COLUMNS)))
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        rows = ([*row, "=yes()" if row.sum() > 0 else "<no>"] for row in X)
        csv.writer(file).writerows([[*COLUMNS, "y"], *rows])
    status, stdout, _ = run_command("fit t.csv --target y -o c.csv --plot p.svg --folds 2 --json")
    assert status == 0
    assert set(json.loads(stdout)["coefficients"]) == set(COLUMNS)
    header, _, *rows = csv.reader(Path("c.csv").read_text("utf-8").splitlines())
    assert [row[0] for row in rows] == [f"'{name}" for name in COLUMNS[:4]] + COLUMNS[4:]
    assert header == ["feature", "coefficient for =yes()"]
    assert not any(item.tag.endswith("}b") for item in ElementTree.parse("p.svg").iter())


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids these names")
@pytest.mark.parametrize("name", ['<script>"&amp;', "{{ 7 * 7 }}[red]", os.fsdecode(b"latin\xe9")])
def test_file_names_are_escaped(run_command, rng, name):
    Path("in").mkdir()
    np.save(f"in/{name}.npy", rng.random((8, 8)))
    status, stdout, _ = run_command("denoise in -o out --report r.html")
    page = HTMLParser()
    tags = []
    texts = []
    page.handle_starttag = lambda tag, _: tags.append(tag)
    page.handle_data = texts.append
    page.feed(Path("r.html").read_text("utf-8"))
    assert status == 0
    assert Path(f"out/{name}.npy").exists()
    assert name[:5] in stdout
    assert "script" not in tags
    assert f"{name.encode(errors='replace').decode()}.npy, denoised" in texts


def test_labels_are_unicode_normalised(run_command, rng):
    labels = ["caf\u00e9", "cafe\u0301", "tea", "tea"] * 5
    Path("t.csv").write_text("x,y\n" + "".join(f"{rng.random() + (y == 'tea')},{y}\n" for y in labels), "utf-8")
    assert json.loads(run_command("fit t.csv --target y --folds 2 --json")[1])["columns"] == ["coefficient for tea"]


def test_quoted_angles_are_parsed(run_command, rng):
    np.save("s.npy", rng.random((4, 8)))
    Path("a.csv").write_text('"0"\n"45"\n"90"\n"135"\n')
    run_command("ct s.npy --angles a.csv -o a.npy --max-iter 5")
    run_command("ct s.npy --angles 0:180 -o b.npy --max-iter 5")
    assert np.load("a.npy") == pytest.approx(np.load("b.npy"))
