"""Rock, paper, scissors with uneven stakes: the optimal mixed strategies are a saddle point."""

import numpy as np

import resolvent as rv

# payoff[i, j] is what the column player pays the row player when they choose j and i.
payoff = np.array([[0.0, -1, 2], [1, 0, -3], [-2, 3, 0]])
result = rv.saddle_point(rv.Simplex(), payoff, rv.Simplex())
column_strategy, row_strategy = result.x
print(
    "column player:",
    column_strategy.round(4),
    " row player:",
    row_strategy.round(4),
    " value:",
    round(result.objective, 6),
)
print(result.explain())
