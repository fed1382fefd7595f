"""Randomised checks of linear operators and of maps against their declared properties."""

import math

from resolvent.backend.arrays import Shape, get_epsilon, sample_normal_like
from resolvent.backend.types import NumericArray
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.maps import Map
from resolvent.operators.function_operator import compute_adjoint_error
from resolvent.operators.linear import LinearOperator
from resolvent.testing.sampling import assert_law, sample_arrays

_POWER_ITERATIONS = 100


def check_adjoint(A: LinearOperator, like: NumericArray | None = None, seed: int = 0) -> None:
    """Check that an operator is linear and that ⟨A(x), y⟩ = ⟨x, A.H(y)⟩.

    Parameters
    ----------
    A : LinearOperator
        The operator to check.
    like : ndarray or torch.Tensor, optional
        Template for the library, device and dtype of the test inputs. Default: the type that `A` prefers.
    seed : int, default 0
        Seed of the random test inputs.

    Raises
    ------
    AssertionError
        If a law fails. The message names the law.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.testing.check_adjoint(rv.Gradient((4, 5)))
    """
    like = A.create_prototype() if like is None else like
    tol = 1e3 * get_epsilon(like)
    for x, y in sample_arrays(A.input_shape, like, seed, 2):
        assert_law(norm(A(2 * x - y) - 2 * A(x) + A(y)) <= tol * (norm(A(x)) + norm(A(y))), f"{A!r} is not linear")
    error = compute_adjoint_error(A, like)
    assert_law(error <= tol, f"the adjoint of {A!r} is wrong: the relative error is {error:.2g}")


def check_norm(A: LinearOperator, like: NumericArray | None = None, seed: int = 0) -> None:
    """Check the norm bound of an operator, and the structure that it declares.

    Power iteration must find no vector that `A` amplifies by more than `A.norm()`. The declared
    `min_singular_value_bound`, `gram_scale` and `frame_scale` are tested on a random vector.

    Parameters
    ----------
    A : LinearOperator
        The operator to check.
    like : ndarray or torch.Tensor, optional
        Template for the library, device and dtype of the test inputs. Default: the type that `A` prefers.
    seed : int, default 0
        Seed of the random test inputs.

    Raises
    ------
    AssertionError
        If a law fails. The message names the law.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.testing.check_norm(rv.Gradient((4, 5)))
    """
    like = A.create_prototype() if like is None else like
    tol = 1e3 * get_epsilon(like)
    x = sample_normal_like(A.input_shape, like, seed)
    y = sample_normal_like(A.output_shape, like, seed)
    min_norm = A.min_singular_value_bound * norm(x) * (1 - tol)
    assert_law(norm(A(x)) >= min_norm, f"{A!r} shrinks a vector below its min_singular_value_bound")
    for name, scale, vector, product in ("gram", A.gram_scale, x, A.H @ A), ("frame", A.frame_scale, y, A @ A.H):
        if scale:
            error = norm(product(vector) - scale * vector)
            assert_law(error <= tol * scale * norm(vector), f"{A!r} has a wrong {name}_scale")
    for _ in range(_POWER_ITERATIONS):
        x = A.H(A(x))
        x = x / (norm(x) or 1.0)
    bound = A.get_norm_bound(like).value
    gain = norm(A(x))
    assert_law(gain <= bound * (1 + tol), f"{A!r} amplifies a vector by {gain:.6g}, above its norm {bound:.6g}")


def check_operator(A: LinearOperator, like: NumericArray | None = None, seed: int = 0) -> None:
    """Run `check_adjoint` and `check_norm` on an operator.

    Parameters
    ----------
    A : LinearOperator
        The operator to check.
    like : ndarray or torch.Tensor, optional
        Template for the library, device and dtype of the test inputs. Default: the type that `A` prefers.
    seed : int, default 0
        Seed of the random test inputs.

    Raises
    ------
    AssertionError
        If a law fails. The message names the law.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.testing.check_operator(rv.Gradient((4, 5)))
    """
    check_adjoint(A, like, seed)
    check_norm(A, like, seed)


def check_map(T: Map, shape: Shape | int, like: NumericArray | None = None, seed: int = 0) -> None:
    """Check the Lipschitz, averagedness, cocoercivity and monotonicity properties of a map.

    They are tested in the map's metric, on random pairs of both nearby and distant points.

    Parameters
    ----------
    T : Map
        The map to check.
    shape : int or tuple of int
        Shape of the test inputs.
    like : ndarray or torch.Tensor, optional
        Template for the library, device and dtype of the test inputs. Default: NumPy float64.
    seed : int, default 0
        Seed of the random test inputs.

    Raises
    ------
    AssertionError
        If a law fails. The message names the law.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.testing.check_map(rv.Map(lambda x: x / 2, lipschitz=0.5), 3)
    """
    metric = T.metric or (lambda z: z)
    for x, direction in sample_arrays(shape, like, seed, 2):
        tol = math.sqrt(get_epsilon(x))
        for dx in direction, 1e-2 * direction:
            dy = T(x + dx) - T(x)
            dx_squared = dot(dx, metric(dx))
            dy_squared = dot(dy, metric(dy))
            if T.lipschitz:
                max_squared = T.lipschitz.value**2 * dx_squared * (1 + tol) + tol**2
                assert_law(dy_squared <= max_squared, "the Lipschitz constant is too small")
            if T.averaged:
                alpha = T.averaged.value
                residual_term = (1 / alpha - 1) * dot(dy - dx, metric(dy - dx))
                assert_law(dy_squared + residual_term <= dx_squared * (1 + tol), f"the map is not {alpha:.4g}-averaged")
            inner_product = dot(dx, metric(dy))
            if T.cocoercive and dy_squared:
                min_product = T.cocoercive.value * dy_squared - tol * math.sqrt(dx_squared * dy_squared)
                assert_law(inner_product >= min_product, "the cocoercivity is too large")
            if T.monotone:
                assert_law(inner_product >= -tol * math.sqrt(dx_squared * dy_squared), "the map is not monotone")
