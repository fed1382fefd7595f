"""The interface between a method and the loop: an initial state, a step, and an assessment of the iterate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from resolvent.backend.arrays import Array, copy
from resolvent.backend.scalars import Scalar
from resolvent.backend.vectors import add_scaled, dot
from resolvent.fixedpoint.bounds import Bound, Provenance

type State = tuple[Array, ...]
Acceleration = Literal["auto", "none", "inertia", "anderson"]


@dataclass
class Assessment:
    """The primal iterate of one step, and the measures of its accuracy.

    A minimisation method scales its metric so that ``residual**2`` has the units of the objective.

    Parameters
    ----------
    x : ndarray or torch.Tensor
        The current approximation of the solution.
    residual : float, default 0
        ‖Tz − z‖ for the state z, in the method's metric.
    size : float, default 0
        ‖z‖ in that metric.
    objective : float, optional
        The objective at `x`, without the constraints.
    slack : float, default 0
        The part of the objective error that is computed, as opposed to extrapolated from `residual`.
    lower : float, optional
        A proved lower bound on the optimum.
    infeasibility : float, default 0
        The largest relative distance from `x` to a constraint.
    acceleration_gain : float, default 1
        The number of unaccelerated steps that one step is worth.
    dimension : int, optional
        The dimension of the manifold on which `x` lies, for methods that identify one.
    get_duals : callable, optional
        Returns (term, v) pairs, where v approximates a subgradient of the term's function at Lx. It is valid until
        the next step or step-size update, and may leave out smooth terms and the term whose prox gives `x`.

    Examples
    --------
    >>> Assessment([1.0], residual=0.1, size=1.0).has_residual
    True
    """

    x: Array
    residual: float = 0.0
    size: float = 0.0
    objective: float | None = None
    slack: float = 0.0
    lower: float | None = None
    infeasibility: float = 0.0
    acceleration_gain: float = 1.0
    dimension: int | None = None
    get_duals: Callable[[], list[tuple[Any, Array]]] | None = field(default=None, repr=False, compare=False)

    @property
    def has_residual(self) -> bool:
        """False for a method that reports only a duality gap, as a fused step that overwrites its state does."""
        return self.lower is None or bool(self.size)


type Step = tuple[State, Assessment | None]


class Iteration:
    """A fixed-point map T on tuples of arrays, bound to one problem.

    A subclass sets `name` and writes `create_initial_state` and `step`. The loop adds stopping, history, callbacks,
    checkpoints, relaxation and acceleration. The attributes state what is known about T.

    Examples
    --------
    >>> import numpy as np
    >>> class Halving(Iteration):
    ...     name = "halving"
    ...
    ...     def create_initial_state(self):
    ...         return (np.ones(2),)
    ...
    ...     def step(self, z, assess):
    ...         return (z[0] / 2,), None
    >>> Halving().step(Halving().create_initial_state(), assess=False)
    ((array([0.5, 0.5]),), None)
    """

    name: str
    averaged: Bound | None = None
    """α in the scheme's metric; relaxation must stay below 1/α."""
    basis: Provenance = "proved"
    """How the premises of its convergence are known."""
    stationary = True
    """False if T changes at every step, which rules out relaxation and acceleration."""
    is_coupled = False
    """Whether the metric joins different arrays of the state."""
    overwrites_state = False
    """Whether `step` reuses the memory of its argument."""
    is_descent_step = False
    """Whether T is a forward-backward step of at most 1/ν, for which inertia needs no safeguard."""
    preferred_relaxation = 1.0
    preferred_acceleration: Acceleration = "none"
    acceleration_delay = 0
    """The number of steps before the preferred acceleration starts."""
    assessment_cost = 2.0
    """The cost of an assessment, in steps. The loop spaces its convergence checks by it; 0 checks every step."""
    first_check_step = 8
    tol = 0.0
    """The run's tolerance, from which an inexact step derives its own."""

    def create_initial_state(self) -> State:
        """Create the state from which a run starts.

        Returns
        -------
        tuple of arrays
            The state z.
        """
        raise NotImplementedError

    def step(self, z: State, assess: bool) -> Step:
        """Apply the map once.

        Parameters
        ----------
        z : tuple of arrays
            The state.
        assess : bool
            Whether the loop needs an assessment.

        Returns
        -------
        tuple
            The next state, and an `Assessment` or None.
        """
        raise NotImplementedError

    def step_with_relaxation(self, z: State, assess: bool, factor: float) -> Step:
        """Compute z + factor·(Tz − z). A scheme overrides this to fuse the relaxation with its step.

        Parameters
        ----------
        z : tuple of arrays
            The state.
        assess : bool
            Whether the loop needs an assessment.
        factor : float
            The relaxation factor.

        Returns
        -------
        tuple
            The next state, and an `Assessment` or None.
        """
        next_state, assessment = self.step_out_of_place(z, assess)
        return combine_states(1 - factor, z, factor, next_state), assessment

    def step_out_of_place(self, z: State, assess: bool) -> Step:
        """Take a step that leaves `z` unchanged.

        Parameters
        ----------
        z : tuple of arrays
            The state.
        assess : bool
            Whether the loop needs an assessment.

        Returns
        -------
        tuple
            The next state, and an `Assessment` or None.
        """
        return self.step(tuple(map(copy, z)) if self.overwrites_state else z, assess)

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        """Change the step sizes between two steps, at most finitely often in a run.

        Parameters
        ----------
        z : tuple of arrays
            The state.
        steps : int
            The number of steps taken.

        Returns
        -------
        tuple of arrays or None
            The equivalent state for the new map, or None if nothing changed.
        """
        return None

    @property
    def parameters(self) -> tuple[float, ...]:
        """The adapted step sizes. With the state, they suffice to resume a run."""
        return ()

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        """Set the step sizes to those of a run that is resumed.

        Parameters
        ----------
        parameters : tuple of float
            The value that the property `parameters` had at the end of that run.
        """

    def get_auxiliary_state(self) -> State | None:
        """Get the tensors that a step updates besides its state, which a CUDA graph must capture too.

        Returns
        -------
        tuple of tensors or None
            None if a step has other side effects as well.
        """
        return () if self.stationary else None

    def set_auxiliary_state(self, tensors: State) -> None:
        """Replace the tensors that a step updates besides its state.

        Parameters
        ----------
        tensors : tuple of tensors
            In the order of `get_auxiliary_state`.
        """

    def get_metric_weights(self) -> Sequence[float] | None:
        """Get the diagonal of the metric in which T is averaged.

        Returns
        -------
        sequence of float or None
            One weight per array of the state, or None for the Euclidean metric.
        """
        return None

    def apply_metric(self, z: State) -> State:
        """Apply the metric V in which T is averaged.

        Parameters
        ----------
        z : tuple of arrays
            The state.

        Returns
        -------
        tuple of arrays
            The product Vz.
        """
        return tuple(weight * x for weight, x in zip(self.get_metric_weights() or [1.0] * len(z), z))

    def describe(self) -> list[str]:
        """Describe the splitting and the step sizes.

        Returns
        -------
        list of str
            Sentences for `Result.explain`.
        """
        return []


class IterationWrapper(Iteration):
    """An iteration that delegates to `inner` whatever it does not override."""

    def __init__(self, inner: Iteration) -> None:
        self.inner = inner
        self.name = inner.name
        self.basis = inner.basis
        self.assessment_cost = inner.assessment_cost
        self.first_check_step = inner.first_check_step
        self.reset_history()

    def reset_history(self) -> None:
        """Discard what was stored from earlier steps."""

    def create_initial_state(self) -> State:
        return self.inner.create_initial_state()

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        adapted_state = self.inner.adapt_step_sizes(z, steps)
        if adapted_state is not None:
            self.reset_history()
        return adapted_state

    @property
    def parameters(self) -> tuple[float, ...]:
        return self.inner.parameters

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        self.inner.restore_parameters(parameters)

    def get_auxiliary_state(self) -> State | None:
        return None

    def get_metric_weights(self) -> Sequence[float] | None:
        return self.inner.get_metric_weights()


def combine_states(a: float, first: State, b: Scalar, second: State) -> State:
    return tuple(add_scaled(a, x, b, y) for x, y in zip(first, second))


def compute_state_dot(first: State, second: State, weights: Sequence[float] | None = None) -> float:
    return sum(w * dot(x, y) for w, x, y in zip(weights or [1.0] * len(first), first, second))


def compute_state_norm(z: State, weights: Sequence[float] | None = None) -> float:
    return math.sqrt(compute_state_dot(z, z, weights))
