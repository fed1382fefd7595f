"""The ADMM step, its assessment, and the adaptation of the penalties."""

import math
from functools import partial

from resolvent.backend.arrays import Array, copy, get_epsilon
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import add_scaled, dot
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step, compute_state_norm
from resolvent.functions.calculus.sums import sum_functions
from resolvent.functions.function import Term
from resolvent.functions.prox_solvers.splitting import Splitting, as_function
from resolvent.linalg.cholesky import FactorisedLeastSquares
from resolvent.schemes.admm.formulation import Formulation
from resolvent.schemes.admm.splits import Split
from resolvent.schemes.residual_balancing import (
    PenaltyBalancer,
    compute_initial_penalties,
    compute_offset_sketch,
    compute_sketch,
)
from resolvent.schemes.scheme import Problem


class ADMMIteration(Iteration):
    """ADMM as Douglas-Rachford on the dual problem. `penalty=None` adapts one penalty γ per split.

    The state has one array s = y + multiplier/γ per split, followed by the memory of a linearised x-step.
    """

    name = "admm"
    averaged: Bound | None = Bound(0.5)
    overwrites_state = True
    assessment_cost = 3.0
    first_check_step = 10

    def __init__(self, problem: Problem, formulation: Formulation, penalty: float | None = None) -> None:
        self._problem = problem
        self.formulation = formulation
        self.basis = formulation.system.basis
        self._splits = [Split(term, formulation.x0) for term in formulation.splits]
        self._quadratic = sum_functions([as_function(problem.terms[index]) for index in formulation.quadratic_indices])
        self._balancer: PenaltyBalancer | None = None
        if penalty is None and len(formulation.quadratic_indices) == len(problem.terms):
            # For pure least squares the first x-step is the solution, and later steps are iterative refinement.
            scale = sum(
                quadratic.weight * quadratic.operator.get_norm_bound(formulation.x0).value ** 2
                for quadratic in formulation.system.fixed
            )
            self._penalties = [get_epsilon(formulation.x0) ** 0.9 * (scale or 1.0)]
        elif penalty is None:
            self._penalties = compute_initial_penalties(formulation.splits, formulation.x0, problem)
            origins = [compute_offset_sketch(problem, formulation.x0, term.operator) for term in formulation.splits]
            self._balancer = PenaltyBalancer(
                formulation.splits, self._penalties, origins, not formulation.system.is_exact
            )
            self.preferred_relaxation = 1.8
        else:
            self._penalties = [as_positive(penalty, "penalty")] * len(formulation.splits)
        formulation.system.set_weights(self._penalties)
        self._splitting = Splitting(self._quadratic, None, formulation.splits)
        self._has_gap = formulation.window is None and problem.has_sharp_gap(self._splitting)

    def create_initial_state(self) -> State:
        return (
            *(copy(split.operator(self.formulation.x0)) for split in self._splits),
            *self.formulation.system.create_memory(self.formulation.x0),
        )

    def step(self, z: State, assess: bool) -> Step:
        return self.step_with_relaxation(z, assess, 1.0)

    def step_with_relaxation(self, z: State, assess: bool, factor: float) -> Step:
        reflections = self._compute_reflections(z)
        x, outputs, memory, squared_displacement = self.formulation.system.step(
            reflections, z[len(reflections) :], factor, assess
        )
        assessment = self._assess_step(z, reflections, x, outputs) if assess else None
        if assessment and memory:
            assessment.residual = math.sqrt(assessment.residual**2 + squared_displacement)
        # s ← s + factor·(Lx − y), where y = (s + r)/2 for the reflection r.
        updated = [
            split.combine_with_output(1 - factor / 2, s, -factor / 2, r, factor, x, outputs.get(index))
            for index, (split, s, r) in enumerate(zip(self._splits, z, reflections))
        ]
        next_state = (*updated, *memory)
        if assessment:
            assessment.get_duals = partial(self._compute_duals, next_state, self._penalties, x)
        return next_state, assessment

    def _compute_duals(self, z: State, penalties: list[float], x: Array) -> list[tuple[Term, Array]]:
        """Return the multipliers that `z` holds, and the gradients of the quadratic terms at the x-step's `x`."""
        formulation = self.formulation
        x = formulation.crop_to_window(x)
        quadratic_terms = [self._problem.terms[index] for index in formulation.quadratic_indices]
        duals = [(term, term.function._grad(term.operator(x))) for term in quadratic_terms]
        for index, (term, s, penalty) in enumerate(zip(formulation.splits, z, penalties)):
            dual = add_scaled(penalty, s, -penalty, term.function._prox(s, 1 / penalty))
            if index in formulation.split_sources:
                source, window = formulation.split_sources[index]
                duals.append((source, copy(dual[window])))
            else:
                duals.append((term, formulation.crop_to_window(dual) if term.is_direct else dual))
        return duals

    def _assess_step(self, z: State, reflections: list[Array], x: Array, outputs: dict[int, Array]) -> Assessment:
        """Compare the objective with the Lagrangian at `x`, in which each h is linearised at its y.

        `outputs` maps the index of a split to Lx, where the x-step has computed that.
        """
        lagrangian = squared_residual = 0.0
        duals = []
        solution = x
        # The x-step's gradient along x. It is zero in exact arithmetic, and exposes an ill-conditioned factorisation.
        is_factorised = isinstance(self.formulation.system, FactorisedLeastSquares)
        stationarity_error = dot(self._quadratic._grad(x), x) if is_factorised and self._quadratic else 0.0
        for index, (split, s, r, penalty) in enumerate(zip(self._splits, z, reflections, self._penalties)):
            # One array holds y and then Lx − y, because these arrays set the peak memory of a run with a gradient.
            y = add_scaled(0.5, s, 0.5, r)
            Lx = outputs.get(index)
            lagrangian += split.function._value(y)
            if Lx is None and is_factorised:
                Lx = split.operator(x)
            residual = split.combine_with_output(-1, y, 0, r, 1, x, Lx)
            lagrangian += penalty / 2 * (dot(s, residual) - dot(r, residual))
            squared_residual += penalty * dot(residual, residual)
            if is_factorised or self._has_gap:
                duals.append(add_scaled(penalty / 2, s, -penalty / 2, r))
            if is_factorised:
                stationarity_error += dot(duals[-1] + penalty * residual, Lx)
            if index == self.formulation.output_split_index:
                # A prox output has the exact zeros and bounds that x only approaches.
                solution = split.function._prox(add_scaled(1, residual, 1, s, reuse=True), 1 / penalty)
            del y, residual
        assessment = self._problem.objective.assess(self.formulation.crop_to_window(solution))
        assessment.residual = math.sqrt(squared_residual)
        assessment.size = compute_state_norm(z, self.get_metric_weights())
        if self._has_gap:
            assessment.lower = self._splitting.compute_lower_bound(x, duals, self._penalties)
        elif self._quadratic and solution is not x:
            lagrangian += self._quadratic._value(self.formulation.crop_to_window(x))
        else:
            lagrangian += sum(self._problem.objective.values[index] for index in self.formulation.quadratic_indices)
        assessment.slack = abs((assessment.objective or 0.0) - lagrangian) + abs(stationarity_error)
        return assessment

    def _compute_reflections(self, z: State) -> list[Array]:
        return [split.reflect(s, penalty) for split, s, penalty in zip(self._splits, z, self._penalties)]

    def _propose_penalties(self, z: State, steps: int) -> list[float] | None:
        if not (self._balancer and self._balancer.is_due(steps)):
            return None
        sketches = zip(map(compute_sketch, z), map(compute_sketch, self._compute_reflections(z)), self._penalties)
        pairs = [((s + r) / 2, penalty * (s - r) / 2) for s, r, penalty in sketches]
        return self._balancer.propose_penalties(self._penalties, pairs)

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        penalties = self._propose_penalties(z, steps)
        if penalties is None:
            return None
        # The new state has the same y and the same multiplier.
        reflections = self._compute_reflections(z)
        ratios = [old / new for old, new in zip(self._penalties, penalties)]
        self.restore_parameters(tuple(penalties))
        rescaled = (
            add_scaled((1 + ratio) / 2, s, (1 - ratio) / 2, r, reuse=True)
            for s, r, ratio in zip(z, reflections, ratios)
        )
        return (*rescaled, *z[len(ratios) :])

    @property
    def parameters(self) -> tuple[float, ...]:
        return tuple(self._penalties)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        if self._balancer:
            self._penalties = list(parameters)
            self.formulation.system.set_weights(self._penalties)

    def get_metric_weights(self) -> list[float]:
        return [*self._penalties, *self.formulation.system.get_memory_weights()]

    def describe(self) -> list[str]:
        quadratic = f", and includes {self._quadratic!r}" if self._quadratic else ""
        splits = "; ".join(
            f"{term!r} with penalty {p:.3g}" for term, p in zip(self.formulation.splits, self._penalties)
        )
        exactness = "exact, by " if self.formulation.system.is_exact else ""
        return [
            f"Splitting: the x-step is {exactness}{self.formulation.system.description}{quadratic}.",
            f"Split terms, with {'adaptive' if self._balancer else 'fixed'} penalties: {splits}.",
        ]
