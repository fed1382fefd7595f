"""Each rule of the planner is the first to apply to some sum, and its plan solves that sum."""

import numpy as np
import pytest
import scipy.sparse

import resolvent as rv
from resolvent.planning.selection.plan import PlanRequest
from resolvent.planning.selection.rules import RULES
from resolvent.planning.variable_spec import VariableSpec
from resolvent.schemes.scheme import Problem

rng = np.random.default_rng(0)
WIDE = rng.normal(size=(10, 20))
Y = rng.normal(size=10)
IMAGE = rng.random((50, 50))
SIGNAL = rng.random(6000)
SPARSE = scipy.sparse.eye_array(6000) + scipy.sparse.random_array((6000, 6000), density=2e-4, rng=0) / 4


class Quartic(rv.Function):
    def _value(self, x):
        return float(np.sum(x**4))

    def _grad(self, x):
        return 4 * x**3


CASES = {
    "nonconvex": (rv.SquaredL2(Y) @ WIDE + rv.MCP(), 1e-4, "fista"),
    "sparse regression": (rv.SquaredL2(Y) @ WIDE + rv.L1(), 1e-6, "newton"),
    "basis pursuit": (rv.L1() + rv.L2Ball(0, Y) @ WIDE, 1e-6, "multipliers"),
    "low rank": (rv.SquaredL2(IMAGE[:10, :3]) @ WIDE[:, :5] + 0.1 * rv.Nuclear(), 1e-9, "newton"),
    "gradient only": (rv.SquaredL2(Y) + Quartic(), 1e-6, "fista"),
    "one prox": (rv.SquaredL2(Y) + rv.TV(), 1e-6, "dual-forward-backward"),
    "fused denoising": (rv.SquaredL2(IMAGE) + 0.1 * rv.TV(), 1e-4, "chambolle-pock"),
    "two proxes": (rv.L1(Y) + rv.L2Ball(1.0), 1e-6, "douglas-rachford"),
    "fused total variation": (rv.L1(IMAGE) + 0.5 * rv.TV(), 1e-3, "fused-chambolle-pock"),
    "nonsmooth image": (rv.Pinball(IMAGE, 0.3) + 0.2 * rv.TV(), 1e-3, "chambolle-pock"),
    "transforms": (rv.SquaredL2(IMAGE) @ rv.Convolution(np.ones((3, 3)) / 9, (50, 50)) + 0.01 * rv.TV(), 1e-3, "admm"),
    "factorisation": (rv.L1(Y) @ WIDE + rv.L1(), 1e-6, "admm"),
    "small transforms": (
        rv.SquaredL2(IMAGE[:8, :8]) @ rv.Convolution(np.ones((3, 3)) / 9, (8, 8)) + 0.01 * rv.TV(),
        1e-3,
        "admm",
    ),
    "strongly convex": (rv.L1(SIGNAL) @ SPARSE + rv.SquaredL2(), 1e-3, "chambolle-pock"),
    "smooth plus prox": (rv.Huber(SIGNAL) @ SPARSE + 0.1 * rv.L1(), 1e-3, "fista"),
    "general": (rv.L1(SIGNAL) @ SPARSE + 2 * rv.L1(), 1e-3, "chambolle-pock"),
}


@pytest.mark.parametrize("name", [rule.name for rule in RULES])
def test_rule_is_the_first_to_apply(name, monkeypatch):
    function, tol, method = CASES[name]
    if name == "small transforms":
        # This rule applies only where no factorisation is available.
        monkeypatch.setattr("resolvent.planning.selection.rules.build_factorised_formulation", lambda problem: None)
    spec = VariableSpec.from_function(function, None, tol, real=False)
    request = PlanRequest(Problem(spec.terms, spec.get_initial_point(None)), tol)
    assert next(rule.name for rule in RULES if rule.try_plan(request)) == name
    result = rv.solve(function, tol=tol)
    assert result.converged
    assert result.state.method == method
