"""Randomised checks that a `Function` is consistent with its definition and its declared properties."""

import math

from resolvent.backend.arrays import Array, Shape, get_epsilon
from resolvent.backend.types import NumericArray
from resolvent.backend.vectors import dot, norm
from resolvent.functions.function import Function
from resolvent.testing.sampling import assert_law, sample_arrays

_STEP_SIZES = 0.05, 1.0, 7.0


def check_prox(f: Function, shape: Shape | int | None = None, like: NumericArray | None = None, seed: int = 0) -> None:
    """Check the optimality condition of the prox of a convex function.

    For p = prox(x, step), the vector g = (x − p)/step must be a subgradient at p, so f(q) ≥ f(p) + ⟨g, q − p⟩. The
    inequality is tested at points q both near to p and far from it.

    Parameters
    ----------
    f : Function
        The function to check.
    shape : int or tuple of int, optional
        Shape of the test inputs. It is required if `f` accepts any shape. Default: `f.shape`.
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
    >>> rv.testing.check_prox(rv.L1(), 5)
    """
    for x, other in sample_arrays(shape or f.shape, like, seed, 2):
        tol = math.sqrt(get_epsilon(x)) if f.has_prox else 1e-3
        for step in _STEP_SIZES:
            p: Array = f.prox(x, step)
            value = f(p)
            subgradient = (x - p) / step
            assert_law(math.isfinite(value), f"the prox of {f!r} leaves its domain")
            message = f"the prox of {f!r} does not minimise, at step {step}"
            slack = tol * (abs(value) + norm(x) * (norm(subgradient) + tol * norm(x) / step))
            for q in f.prox(other, step), f.prox(x + 1e-2 * other, step), f.prox(x - 1e-2 * other, step):
                assert_law(f(q) >= value + dot(subgradient, q - p) - slack, message)
            # A prox that consistently moves too little or too far is detected only along the direction x − p.
            slack = tol * (abs(value) + norm(x) * norm(subgradient))
            for q in p + 1e-2 * (x - p), p - 1e-2 * (x - p), p + 1e-2 * other:
                assert_law(f(q) >= value + dot(subgradient, q - p) - slack, message)


def check_moreau(
    f: Function, shape: Shape | int | None = None, like: NumericArray | None = None, seed: int = 0
) -> None:
    """Check Moreau's identity and the Fenchel-Young equality for a convex function and its conjugate.

    Let p be the prox of f at x, and v the prox of the conjugate at x/step with step 1/step. Then x = p + step·v must
    hold. If the conjugate's value has a closed form, it must equal ⟨p, v⟩ − f(p) at v.

    Parameters
    ----------
    f : Function
        The function to check.
    shape : int or tuple of int, optional
        Shape of the test inputs. It is required if `f` accepts any shape. Default: `f.shape`.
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
    >>> rv.testing.check_moreau(rv.L1(), 5)
    """
    conjugate = f.conjugate()
    for (x,) in sample_arrays(shape or f.shape, like, seed, 1):
        tol = math.sqrt(get_epsilon(x))
        for step in _STEP_SIZES:
            p = f.prox(x, step)
            v = conjugate.prox(x / step, 1 / step)
            assert_law(norm(p + step * v - x) <= tol * norm(x), f"Moreau's identity fails for {f!r}")
            try:
                value, distance = conjugate.evaluate_at_projection(v)
            except TypeError:
                # The conjugate's value has no closed form.
                continue
            assert_law(distance <= tol * norm(x) / step, f"a subgradient of {f!r} lies outside its conjugate's domain")
            scale = abs(value) + norm(x) ** 2 / step
            assert_law(abs(f(p) + value - dot(p, v)) <= tol * scale, f"the conjugate of {f!r} has a wrong value")


def _move_into_domain(f: Function, x: Array) -> Array:
    return f.prox(x, 1.0) if f.nearest(x) is not None else x


def check_gradient(
    f: Function, shape: Shape | int | None = None, like: NumericArray | None = None, seed: int = 0
) -> None:
    """Check the gradient of a function against central finite differences.

    Parameters
    ----------
    f : Function
        The function to check.
    shape : int or tuple of int, optional
        Shape of the test inputs. It is required if `f` accepts any shape. Default: `f.shape`.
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
    >>> rv.testing.check_gradient(rv.SquaredL2(), 5)
    """
    for pair in sample_arrays(shape or f.shape, like, seed, 2):
        start, end = (_move_into_domain(f, point) for point in pair)
        x = (start + end) / 2
        direction = end - start
        h = get_epsilon(start) ** 0.4
        gradient = f.grad(x)
        difference = (f(x + h * direction) - f(x - h * direction)) / (2 * h)
        slack = 100 * h * norm(gradient) * norm(direction) + 100 * get_epsilon(x) * abs(f(x)) / h
        assert_law(
            abs(dot(gradient, direction) - difference) <= slack,
            f"the gradient of {f!r} differs from its finite differences",
        )


def check_constants(
    f: Function, shape: Shape | int | None = None, like: NumericArray | None = None, seed: int = 0
) -> None:
    """Check the properties that a function declares.

    These are `convex`, `strong_convexity`, the Lipschitz constant of the gradient, `sign_symmetric` and `separable`.

    Parameters
    ----------
    f : Function
        The function to check.
    shape : int or tuple of int, optional
        Shape of the test inputs. It is required if `f` accepts any shape. Default: `f.shape`.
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
    >>> rv.testing.check_constants(rv.SquaredL2(), 5)
    """
    lipschitz = f.lipschitz(like) if f.has_grad else None
    for x, y in sample_arrays(shape or f.shape, like, seed, 2):
        tol = math.sqrt(get_epsilon(x))
        mask = y.real > 0
        if f.sign_symmetric and f.has_prox:
            signs = 1 - 2 * mask + 0 * x.real
            assert_law(norm(f.prox(signs * x) - signs * f.prox(x)) <= tol * norm(x), f"{f!r} is not sign_symmetric")
        if f.separable and f.has_prox:
            mixed = x + (y - x) * mask
            assert_law(norm((f.prox(mixed) - f.prox(y)) * mask) <= tol * norm(y), f"{f!r} is not separable")
        x, y = _move_into_domain(f, x), _move_into_domain(f, y)
        midpoint_bound = (f(x) + f(y)) / 2 - f.strong_convexity * norm(x - y) ** 2 / 8
        if f.convex and math.isfinite(midpoint_bound):
            slack = tol * (abs(f(x)) + abs(f(y)) + tol)
            assert_law(f((x + y) / 2) <= midpoint_bound + slack, f"{f!r} is less convex than it states")
        if lipschitz:
            for other in y, x + 1e-2 * (y - x):
                max_change = lipschitz.value * norm(x - other) * (1 + tol) + tol**2
                assert_law(norm(f.grad(x) - f.grad(other)) <= max_change, f"{f!r} is less smooth than it states")


def check_function(
    f: Function, shape: Shape | int | None = None, like: NumericArray | None = None, seed: int = 0
) -> None:
    """Run every check that applies to a function.

    `check_constants` always runs, `check_gradient` if `f` has a gradient, and `check_prox` and `check_moreau` if `f`
    is convex and has a direct prox.

    Parameters
    ----------
    f : Function
        The function to check.
    shape : int or tuple of int, optional
        Shape of the test inputs. It is required if `f` accepts any shape. Default: `f.shape`.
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
    >>> rv.testing.check_function(rv.L1(), 5)
    """
    check_constants(f, shape, like, seed)
    if f.has_grad:
        check_gradient(f, shape, like, seed)
    if f.has_prox and f.convex:
        check_prox(f, shape, like, seed)
        check_moreau(f, shape, like, seed)
