"""A random ReLU layer on correlated inputs, with its inclusion constraints implemented independently of Resolvent."""

import numpy as np

import resolvent as rv

BATCH_COUNT = 8


class LayerProblem:
    def __init__(self, unit_count, input_count, sample_count):
        rng = np.random.default_rng(0)
        mixing = rng.normal(size=(input_count, input_count)) / np.sqrt(np.arange(1, input_count + 1))[:, None]
        self.inputs = np.maximum(rng.normal(size=(sample_count, input_count)) @ mixing, 0)
        self.weight = rng.laplace(size=(unit_count, input_count)) / np.sqrt(input_count)
        self.bias = rng.normal(size=unit_count)
        self.outputs = np.maximum(self.inputs @ self.weight.T + self.bias, 0)
        self.eta = 0.05 * self.outputs.var(0).sum()

    def compute_max_error(self, weight, bias):
        """Return the largest error of any mini-batch, in units of η."""
        a = self.inputs @ weight.T + bias
        y = self.outputs
        squares = np.where(y > 0, a - y, np.maximum(a, 0)) ** 2
        return squares.sum(1).reshape(BATCH_COUNT, -1).mean(1).max() / self.eta

    def solve(self, method):
        options = {"eta": self.eta, "batch_size": len(self.inputs) // BATCH_COUNT, "method": method}
        return rv.nn.sparsify_layer(self.weight, self.bias, self.inputs, "relu", **options)[:2]

    def solve_with_cvxpy(self, solver):
        import cvxpy as cp

        weight = cp.Variable(self.weight.shape)
        bias = cp.Variable((1, len(self.bias)))
        constraints = []
        for x, y in zip(np.split(self.inputs, BATCH_COUNT), np.split(self.outputs, BATCH_COUNT)):
            slack = cp.multiply(y == 0, cp.Variable(y.shape, nonneg=True))
            residual = x @ weight.T + np.ones((len(x), 1)) @ bias + slack - y
            constraints.append(cp.norm(residual, "fro") <= np.sqrt(len(x) * self.eta))
        tolerances = {"eps": 1e-3} if solver == "SCS" else {"tol_gap_rel": 1e-2, "tol_feas": 1e-3}
        cp.Problem(cp.Minimize(cp.sum(cp.abs(weight))), constraints).solve(solver, **tolerances)
        return weight.value, bias.value[0]
