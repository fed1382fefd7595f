"""A small regression table with awkward column names."""

import numpy as np

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(40, 4)) * [1, 2000, 1, 1]).round(2)
Y = (3 * X[:, 0] - X[:, 1] / 1000 + 0.1 * RNG.normal(size=40) + 5).round(3)
HEADER = ["dose", "body mass", "=cost", "$a_{", "Response"]
ROWS = [[f"{value:g}" for value in row] for row in np.column_stack([X, Y])]


def format_table(rows=ROWS, header=HEADER, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in [header, *rows])
