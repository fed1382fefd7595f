"""The fixed-point map of a scheme, as a `Map` for analysis or for use in other iterations."""

from resolvent.backend.arrays import Array, cast, copy
from resolvent.backend.types import ArrayLike
from resolvent.fixedpoint.iteration import Iteration
from resolvent.fixedpoint.maps import Map
from resolvent.functions.function import Function
from resolvent.operators.selection import Layout
from resolvent.planning.planner import resolve_scheme
from resolvent.planning.variable_spec import VariableSpec, as_initial_point
from resolvent.schemes.scheme import Problem, Scheme


class SchemeMap(Map):
    """The map T of a scheme, acting on one vector that concatenates the arrays of the scheme's state.

    `as_map` creates it. It has all attributes and methods of `Map`, including `averaged` and `metric`.

    Parameters
    ----------
    iteration : Iteration
        The scheme, bound to a problem.
    spec : VariableSpec
        Shape and array type of the problem's unknown.

    Attributes
    ----------
    start : ndarray or torch.Tensor
        The scheme's initial state.
    layout : Layout
        Converts between the vector and the arrays of the state, with `split` and `join`.

    Examples
    --------
    >>> import resolvent as rv
    >>> T = rv.as_map(rv.SquaredL2([3.0, 0.5]) + rv.L1(), "douglas-rachford")
    >>> T.start.shape
    (2,)
    """

    def __init__(self, iteration: Iteration, spec: VariableSpec) -> None:
        state = iteration.create_initial_state()
        self._iteration = iteration
        self._spec = spec
        self.layout = Layout(tuple(tuple(array.shape) for array in state))
        self.start = self.layout.join(state)
        has_equal_weights = len(set(iteration.get_metric_weights() or [1.0])) == 1
        is_euclidean = has_equal_weights and (len(state) == 1 or not iteration.is_coupled)
        super().__init__(
            lambda z: self.layout.join(iteration.step_out_of_place(self.layout.split(z), False)[0]),
            averaged=iteration.averaged,
            metric=None if is_euclidean else lambda z: self.layout.join(iteration.apply_metric(self.layout.split(z))),
        )

    def read_out(self, z: Array) -> Array:
        """Return the estimate of the minimiser that one step from the state `z` produces.

        Parameters
        ----------
        z : ndarray or torch.Tensor
            State vector, of the shape of `start`.

        Returns
        -------
        ndarray or torch.Tensor
            The estimate, with the shape of the problem's unknown. It is a minimiser if `z` is a fixed point.
        """
        assessment = self._iteration.step_out_of_place(self.layout.split(z), True)[1]
        assert assessment is not None
        return self._spec.convert_to_output(copy(assessment.x))


def as_map(problem: Function, method: str | Scheme, x0: ArrayLike | None = None) -> SchemeMap:
    """Return the map T that `method` iterates on `problem`, with fixed step sizes and without relaxation.

    T is averaged in the norm √⟨z, metric(z)⟩, or in the Euclidean norm if `metric` is None. For Tseng and
    Combettes-Pesquet, the inequality holds only if one of its two points is a fixed point, which suffices for
    convergence.

    Parameters
    ----------
    problem : Function
        The objective.
    method : str or Scheme
        Name of a method, or a scheme object with explicit step sizes.
    x0 : array_like, optional
        Initial point. It is required if no term of `problem` determines the shape.

    Returns
    -------
    SchemeMap
        The map, with its initial state `start` and the method `read_out`, which extracts the solution from a state.

    Raises
    ------
    ValueError
        If `method` changes its step sizes during the run, so that there is no single map.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, "Convex Analysis and Monotone Operator Theory in Hilbert Spaces", second
    edition, Springer, 2017.

    Examples
    --------
    >>> import resolvent as rv
    >>> T = rv.as_map(rv.SquaredL2([3.0, 0.5]) + rv.L1(), "douglas-rachford")
    >>> abs(T.read_out(rv.fixed_point(T, T.start).x)).round(6)
    array([2., 0.])
    """
    x0 = as_initial_point(problem, x0)
    spec = VariableSpec.from_function(problem, x0, tol=0.0, real=False)
    iteration = resolve_scheme(method).create_iteration(
        Problem(spec.terms, cast(spec.get_initial_point(x0), double=True))
    )
    if not iteration.stationary or iteration.averaged is None or not iteration.create_initial_state():
        raise ValueError(f"{iteration.name} changes its step sizes on this problem, so it has no single map")
    return SchemeMap(iteration, spec)
