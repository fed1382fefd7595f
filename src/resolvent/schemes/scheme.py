"""The `Scheme` base class, and the `Problem` from which a scheme creates its iteration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from resolvent.backend.arrays import Array, cast, detach_array, is_complex, is_gradient_tracked, is_on_device, is_tensor
from resolvent.backend.vectors import dot, norm, sum_entries
from resolvent.fixedpoint.iteration import Assessment, Iteration
from resolvent.functions.function import Term
from resolvent.functions.prox_solvers.iterative_prox import InexactProx
from resolvent.functions.prox_solvers.objective import Objective
from resolvent.functions.prox_solvers.splitting import Splitting, as_function

# Up to this number of unknowns, Python overhead dominates the cost of a step.
SMALL_PROBLEM_SIZE = 5000
# If the norm or the variation of x0 is below this fraction of its distance to the solution, step sizes derived from
# x0 would be so small that the stopping rule could mistake them for convergence.
NEGLIGIBLE_START_RATIO = 1e-2
_MAX_SIZE_WITHOUT_OFFSET = 30
_OFFSET_SAMPLE_COUNT = 4000


class UnsuitableError(ValueError):
    """Raised when a method does not apply to a problem. The message names the term and the missing property.

    `solve` propagates it, and `compare` lists the method in `Comparison.refused`.

    Examples
    --------
    >>> import resolvent as rv
    >>> try:
    ...     rv.solve(rv.SquaredL2([3.0, 0.5]) + rv.L1(), method="gradient")
    ... except rv.UnsuitableError as error:
    ...     print("not differentiable" in str(error))
    True
    """


@dataclass
class Problem:
    """The problem min Σ fᵢ(Lᵢx) and its initial point, as `solve` passes them to `Scheme.create_iteration`.

    Parameters
    ----------
    terms : sequence of Term
        The named tuples (function, operator), that is (fᵢ, Lᵢ). `term.is_direct` is True if Lᵢ is the identity.
    x0 : ndarray or Tensor
        The initial point. It also defines the shape, array library and dtype of the unknown. Do not modify it.
    initial_distance : float, default 0.0
        The distance from a user-supplied `x0` to the initial point derived from the data, in the units of x.

    Attributes
    ----------
    objective : Objective
        `objective.assess(x)` returns an `Assessment` with the objective value and the constraint violation at x.
    is_convex : bool
        Whether every term is convex.
    size : int
        The number of unknowns.

    Examples
    --------
    >>> import resolvent as rv
    >>> class Inspect(rv.Scheme):
    ...     name = "inspect"
    ...     def create_iteration(self, problem):
    ...         print(len(problem.terms), problem.size, problem.is_convex)
    ...         return rv.FISTA().create_iteration(problem)
    >>> result = rv.solve(rv.SquaredL2([3.0, 0.5]) + rv.L1(), method=Inspect())
    2 2 True
    """

    terms: Sequence[Term]
    x0: Array
    initial_distance: float = 0.0

    def __post_init__(self) -> None:
        self.objective = Objective(self.terms)
        self.is_convex = all(term.function.convex for term in self.terms)
        self.size = math.prod(self.x0.shape)

    @cached_property
    def splitting(self) -> Splitting:
        """The sum as ℓ + g + Σ hᵢ∘Lᵢ: `smooth` (ℓ or None), `simple` (g or None) and the `composite` terms."""
        return Splitting.from_terms(self.terms)

    @cached_property
    def start_value(self) -> float:
        """The absolute value of the objective at `x0`."""
        return abs(self.objective.assess(self.x0).objective or 0.0)

    @cached_property
    def constant_offset(self) -> float:
        """The background level of `x0` if it dominates the variation, else 0. Step sizes are derived without it."""
        if self.size <= _MAX_SIZE_WITHOUT_OFFSET or is_complex(self.x0):
            return 0.0
        stride = (1 + self.size // _OFFSET_SAMPLE_COUNT) | 1
        sample = cast(detach_array(self.x0).reshape(-1)[::stride], double=True)
        mean = sum_entries(sample) / len(sample)
        std = norm(sample - mean) / math.sqrt(len(sample))
        # A nearly constant user-supplied x0 carries no information about the solution.
        is_informative = std * math.sqrt(self.size) >= NEGLIGIBLE_START_RATIO * self.initial_distance
        return mean - math.copysign(2 * std, mean) if is_informative and abs(mean) > 4 * std else 0.0

    @cached_property
    def centred_start_norm(self) -> float:
        """The norm of `x0` minus `constant_offset`."""
        return norm(self.x0 - self.constant_offset if self.constant_offset else self.x0)

    @property
    def is_unrolled(self) -> bool:
        """Whether autograd records the steps."""
        constants = (
            constant.original_value for term in self.terms for constant in as_function(term).collect_constants()
        )
        return is_tensor(self.x0) and any(map(is_gradient_tracked, (self.x0, *constants)))

    @property
    def can_capture_graph(self) -> bool:
        """Whether the steps run on a device and call no user code, which the replay of a CUDA graph would skip."""
        return (
            is_on_device(self.x0)
            and not self.is_unrolled
            and all(as_function(term).basis == "proved" for term in self.terms)
        )

    def reject_unrolling(self, method: str) -> None:
        """Raise `UnsuitableError` if autograd records the steps.

        Parameters
        ----------
        method : str
            The name of the method, for the error message.
        """
        if self.is_unrolled:
            raise UnsuitableError(f"{method} cannot be unrolled, as it solves inner problems. Use gradient='implicit'")

    def estimate_default_step(self) -> float:
        """Estimate a step size for methods that converge with any positive step.

        Returns
        -------
        float
            ‖x0‖²/|objective(x0)|, which has the units of a step size, or 1 if that ratio is zero or not finite.
        """
        value = self.start_value
        squared_norm = self.centred_start_norm**2
        if 0 < squared_norm < (NEGLIGIBLE_START_RATIO * self.initial_distance) ** 2:
            squared_norm = self.initial_distance**2
        return squared_norm / value if squared_norm and 0 < value < math.inf else 1.0

    def get_inner_duals(self, prox: InexactProx) -> list[tuple[Term, Array]]:
        """Return the dual variables of an iterative prox.

        Parameters
        ----------
        prox : InexactProx
            The prox of a sum of terms of this problem.

        Returns
        -------
        list of (Term, array)
            Each dual variable, paired by shape with the term that it dualises.
        """
        candidates = [term for term in self.splitting.composite if not (term.is_direct or term.function.has_grad)]
        pairs = []
        for dual in prox.duals:
            if term := next((term for term in candidates if term.operator.output_shape == tuple(dual.shape)), None):
                candidates.remove(term)
                pairs.append((term, dual))
        return pairs

    def has_sharp_gap(self, splitting: Splitting) -> bool:
        """Test whether the duality gap from strong convexity is tight enough to stop on.

        The gap overestimates the error by up to the condition number of the smooth part, so that number is limited.

        Parameters
        ----------
        splitting : Splitting
            The assignment of the terms that the method uses.

        Returns
        -------
        bool
            True if the problem is convex and the condition number is at most 1e7 (up to 5000 unknowns) or 100.
        """
        if splitting.smooth is None or not (splitting.modulus and self.is_convex):
            return False
        lipschitz = splitting.smooth.lipschitz(self.x0)
        min_inverse_condition = 1e-7 if self.size <= SMALL_PROBLEM_SIZE else 1e-2
        return lipschitz is not None and splitting.modulus >= min_inverse_condition * lipschitz.value

    def assess_primal_dual(
        self,
        x: Array,
        splitting: Splitting,
        subgradient_points: Sequence[Array],
        duals: Sequence[Array],
        steps: Sequence[float],
    ) -> Assessment:
        """Assess a primal iterate with the help of the dual variables of the composite terms.

        Parameters
        ----------
        x : array
            The primal iterate.
        splitting : Splitting
            The assignment of the terms that the method uses.
        subgradient_points : sequence of array
            For each composite term h∘L, the point at which its dual variable is a subgradient of h.
        duals : sequence of array
            For each composite term, the dual variable, of the output shape of L.
        steps : sequence of float
            For each composite term, the dual step size.

        Returns
        -------
        Assessment
            The objective at `x`, with `lower` if the duality gap is tight, and otherwise with the linearisation errors
            of the composite terms as `slack`.
        """
        assessment = self.objective.assess(x)
        if self.has_sharp_gap(splitting) and (splitting.simple is None or splitting.simple.has_prox):
            assessment.lower = splitting.compute_lower_bound(x, duals, steps)
            return assessment
        for (function, operator), point, dual in zip(splitting.composite, subgradient_points, duals):
            Lx = operator(x)
            linearised_value = function._value(point) + dot(dual, Lx - point)
            assessment.slack += abs(function.evaluate_at_projection(Lx)[0] - linearised_value)
        return assessment


class Scheme:
    """The base class of the methods that `solve` accepts as `method=`.

    A scheme holds the user's parameters, such as step sizes, and no state. A subclass sets `name` and implements
    `create_iteration`.

    Attributes
    ----------
    name : str
        The name of the method in error messages.

    Examples
    --------
    >>> import resolvent as rv
    >>> class HalfStep(rv.Scheme):
    ...     name = "half-step"
    ...     def create_iteration(self, problem):
    ...         nu = problem.splitting.smooth.lipschitz(problem.x0).value
    ...         return rv.ForwardBackward(0.5 / nu).create_iteration(problem)
    >>> rv.solve(rv.SquaredL2([3.0, 0.5]) + rv.L1(), method=HalfStep()).x.round(2)
    array([2., 0.])
    """

    name: ClassVar[str]

    def create_iteration(self, problem: Problem) -> Iteration:
        """Create the iteration that solves a problem. `solve` may call this several times.

        Parameters
        ----------
        problem : Problem
            The terms and the initial point.

        Returns
        -------
        Iteration
            A new iteration, bound to `problem`.

        Raises
        ------
        UnsuitableError
            If the method does not apply to `problem`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement create_iteration(problem)")

    def build_unsuitable_error(self, subject: object, reason: str, alternative: str = "auto") -> UnsuitableError:
        """Build the error with which `create_iteration` rejects a problem.

        Parameters
        ----------
        subject : object
            The unsupported term, or a description of it.
        reason : str
            The property that it lacks.
        alternative : str, default "auto"
            The name of the method to suggest.

        Returns
        -------
        UnsuitableError
            The error, for the caller to raise.
        """
        return UnsuitableError(f"{self.name} cannot take {subject}: {reason}. Use method={alternative!r}")

    def require_proxes(self, terms: Sequence[Term]) -> None:
        """Raise `UnsuitableError` unless the function of every term has a prox.

        Parameters
        ----------
        terms : sequence of Term
            The terms that the method uses through their proxes.
        """
        for term in terms:
            if not term.function.has_prox:
                alternative = "fista" if term.function.has_grad else "auto"
                raise self.build_unsuitable_error(repr(term), "it has no prox", alternative)
