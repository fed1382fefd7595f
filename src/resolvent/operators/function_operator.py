"""An operator defined by user-supplied forward and adjoint functions."""

from collections.abc import Callable, Iterable

from resolvent.backend.arrays import Array, Shape, convert_like, get_epsilon, is_complex, sample_normal_like
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_float, as_positive, as_shape
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.bounds import declare_bound
from resolvent.operators.linear import LinearOperator

_RESULT_LABELS = {name: f"the result of the {name} function" for name in ("forward", "adjoint")}


class Operator(LinearOperator):
    """A linear operator defined by two functions.

    `solve` tests once that the functions are adjoint to each other.

    Parameters
    ----------
    forward : callable
        Maps an array of shape `input_shape` to one of shape `output_shape`. It must not modify its argument.
    adjoint : callable
        Adjoint of `forward`. It must not modify its argument.
    input_shape : int or tuple of int
        Shape of the argument of `forward`.
    output_shape : int or tuple of int
        Shape of the result of `forward`.
    norm : float, optional
        Declared upper bound on the operator norm. Default: estimated by Lanczos iteration.
    like : array_like, optional
        Array with the library, device and dtype that the functions require, if the problem's data does not determine
        them.

    Examples
    --------
    >>> import numpy as np
    >>> cumulative_sum = Operator(np.cumsum, lambda y: np.cumsum(y[::-1])[::-1], 3, 3)
    >>> cumulative_sum([1.0, 2.0, 3.0])
    array([1., 3., 6.])
    """

    own_basis = "declared"

    def __init__(
        self,
        forward: Callable[[Array], Array],
        adjoint: Callable[[Array], Array],
        input_shape: Shape | int,
        output_shape: Shape | int,
        *,
        norm: float | None = None,
        like: ArrayLike | None = None,
    ) -> None:
        if not (callable(forward) and callable(adjoint)):
            raise TypeError(
                "rv.Operator requires two functions, forward and adjoint, "
                f"got {type(forward).__name__} and {type(adjoint).__name__}"
            )
        self._functions = {"forward": forward, "adjoint": adjoint}
        self.input_shape = as_shape(input_shape, "input_shape")
        self.output_shape = as_shape(output_shape, "output_shape")
        self.exact_norm = declare_bound(None if norm is None else as_positive(norm, "norm"))
        if like is not None:
            self.input_template = as_float(like, "like")
            self._makes_complex = is_complex(self.input_template)
        self._is_adjoint_verified = False

    def _call_function(self, name: str, x: Array, shape: Shape) -> Array:
        output = as_float(self._functions[name](x), _RESULT_LABELS[name])
        if output.shape != shape:
            raise ValueError(f"the {name} function returned shape {tuple(output.shape)}, expected {shape}")
        return convert_like(output, x)

    def _forward(self, x: Array) -> Array:
        return self._call_function("forward", x, self.output_shape)

    def _adjoint(self, y: Array) -> Array:
        return self._call_function("adjoint", y, self.input_shape)

    def require_true_adjoint(self, like: Array) -> None:
        """Run the dot-product test, unless it has already passed.

        Parameters
        ----------
        like : ndarray or torch.Tensor
            Array that selects the library, device and dtype of the test vectors.

        Raises
        ------
        ValueError
            If the two functions are not adjoint.
        """
        if self._is_adjoint_verified:
            return
        error = compute_adjoint_error(self, like)
        # The functions may compute in single precision regardless of the input dtype.
        if not error <= max(1e-4, 1e3 * get_epsilon(like)):
            raise ValueError(
                f"the two functions of rv.Operator are not adjoint: ⟨Ax, y⟩ and ⟨x, A*y⟩ have a relative difference "
                f"of {error:.2g}, so no method would find the minimiser. If the mismatch is intended, define H and K "
                "as operators with their true adjoints, and solve with H.with_adjoint(K)"
            )
        self._is_adjoint_verified = True


def require_true_adjoints(nodes: Iterable[LinearOperator], like: Array) -> None:
    """Run the dot-product test on every user-defined `Operator` among `nodes`."""
    for node in nodes:
        if isinstance(node, Operator):
            node.require_true_adjoint(like)


def compute_adjoint_error(operator: LinearOperator, like: Array) -> float:
    """Return the relative difference between ``⟨A x, y⟩`` and ``⟨x, A* y⟩`` for seeded random arrays."""
    x = sample_normal_like(operator.input_shape, like)
    Ax = operator(x)
    noise = sample_normal_like(operator.output_shape, Ax, seed=1)
    # The component Ax detects a wrong scale or shift at any size; the noise detects errors outside the range of A.
    y = Ax + (norm(Ax) or 1.0) / norm(noise) * noise
    return abs(dot(Ax, y) - dot(x, operator.adjoint(y))) / (dot(Ax, Ax) or 1.0)
