"""`tikhonov`: least squares with a quadratic penalty."""

import math
import warnings
from dataclasses import replace

from resolvent.backend.arrays import (
    Array,
    cast,
    convert_like,
    detach_array,
    is_double,
    is_gradient_tracked,
    is_tensor,
    max_abs,
)
from resolvent.backend.autograd import apply_linear, disable_gradients, make_gradient_carrier
from resolvent.backend.constant import Constant
from resolvent.backend.scalars import Scalar, as_weight
from resolvent.backend.types import ArrayLike, NumericArray
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.loop import warn_unless_converged
from resolvent.fixedpoint.result import ConvergenceWarning, Result
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.linalg.conjugate_gradients import solve_cg
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import OperatorLike
from resolvent.planning.ridge.iteration import round_run_to_float32, run_ridge
from resolvent.planning.ridge.spectrum import RULES, Rule
from resolvent.planning.ridge.systems import RidgeSystem, create_system
from resolvent.planning.variable_spec import VariableSpec


def select_weight(system: RidgeSystem, y: Array, rule: Rule, noise: float | None = None) -> float:
    """Apply `rule`, refining the spectrum until the weight is well above the smallest one that it resolves."""
    for spectrum in system.iterate_spectra(y):
        weight = spectrum.select_weight(rule, noise)
        if weight > 4 * spectrum.min_weight:
            break
    if noise is not None and rule == "discrepancy":
        mean_square = spectrum.compute_squared_residual(weight) / spectrum.measurement_count
        if mean_square > 1.01 * noise**2:
            raise ValueError(
                f"no weight fits the data to noise={noise:g}: "
                f"the closest fit leaves an RMS residual of {math.sqrt(mean_square):.3g}"
            )
    return weight


def _attach_gradient(solution: Array, operator: LinearOperator, y: Constant, weight: Scalar, max_iter: int) -> Array:
    """Return `solution` with its implicit derivative, which equals the derivative of one Newton step from it."""
    if not is_tensor(solution):
        solution = convert_like(solution, cast(weight, double=is_double(solution)))
    x = cast(solution, double=True)
    ridge = float(detach_array(weight))

    def solve_hessian(rhs: Array) -> Array:
        if not max_abs(rhs):
            return rhs
        result, iterations = solve_cg(lambda v: operator.normal(v) + ridge * v, rhs, 1e-10, max_iter)
        if iterations == max_iter:
            message = f"The gradient has not converged after {iterations} iterations."
            warnings.warn(message, ConvergenceWarning, stacklevel=1)
        return result

    residual = operator.adjoint(y.to_match(x) - operator(x)) - weight * x
    newton_step = apply_linear(solve_hessian, solve_hessian, make_gradient_carrier(residual))
    return solution + convert_like(newton_step, solution)


def tikhonov(
    A: OperatorLike,
    y: ArrayLike,
    weight: float | NumericArray | Rule = "gcv",
    *,
    noise: float | None = None,
    tol: float = 1e-10,
    max_iter: int = 20_000,
) -> Result:
    """Solve a least-squares problem with Tikhonov regularisation.

    Minimises ½‖Ax − y‖² + (weight/2)‖x‖²: by a division in a Fourier or cosine basis, a factorisation, or
    conjugate gradients, depending on the structure of A.

    Parameters
    ----------
    A : LinearOperator, array_like or sparse matrix
        The forward operator.
    y : array_like
        The measurements, with the output shape of `A`.
    weight : float or {"gcv", "l-curve", "discrepancy"}, default "gcv"
        The weight of the penalty, at least 0, or the rule that selects it: generalised cross-validation, the
        largest curvature of the L-curve, or the discrepancy principle. Weight 0 gives the minimum-norm
        least-squares solution. A scalar tensor can be differentiated.
    noise : float, optional
        Standard deviation of each measurement, in the units of `y`. Required for "discrepancy", and not
        accepted otherwise.
    tol : float, default 1e-10
        Tolerance on the relative objective error.
    max_iter : int, default 20000
        Maximum number of conjugate-gradient iterations.

    Returns
    -------
    Result
        ``result.x`` has the input shape of `A` and the precision and device of `y`. ``result.weight`` is the
        weight that was used.

    Raises
    ------
    ValueError
        If no weight reduces the RMS residual to `noise`.

    Warns
    -----
    ConvergenceWarning
        If the solver stops before it reaches `tol`.

    References
    ----------
    G. H. Golub, M. Heath and G. Wahba, "Generalized cross-validation as a method for choosing a good ridge
    parameter", Technometrics 21(2), 1979.

    Examples
    --------
    >>> tikhonov([[1.0, 0.0], [0.0, 2.0]], [2.0, 5.0], 1.0).x
    array([1., 2.])
    """
    loss = SquaredL2(y) @ A
    spec = VariableSpec.from_function(loss, None, 0.0, real=False)
    operator = loss.operators[0]
    measurements = loss.parts[0].data[0]
    if spec.is_tracked or is_gradient_tracked(weight):
        with disable_gradients():
            result = tikhonov(A, y, weight, noise=noise, tol=tol, max_iter=max_iter)
        tracked_weight = as_weight(weight, "weight") if is_tensor(weight) else result.weight
        return replace(result, x=_attach_gradient(result.x, operator, measurements, tracked_weight, max_iter))
    # The addition makes real data complex if the operator is.
    data = measurements.to_match(spec.compute_template) + 0 * spec.compute_template[0]
    system = create_system(operator, data)
    notes = [f"Problem: minimise ½‖Ax − y‖² + (weight/2)‖x‖² for A = {operator!r}.", f"Method: {system.description}."]
    if (weight == "discrepancy") != (noise is not None):
        raise ValueError(
            'weight="discrepancy" needs noise=, the standard deviation of the noise, and no other weight uses it; '
            f"got weight={weight!r} and noise={noise!r}"
        )
    if isinstance(weight, str):
        if weight not in RULES:
            raise ValueError(f"weight must be a number or one of {', '.join(RULES)}, got {weight!r}")
        rule = RULES[RULES.index(weight)]
        weight = select_weight(system, data, rule, noise and as_positive(noise, "noise"))
        notes.append(f"Weight: {weight:.4g}, by the {rule} rule.")
    weight = float(detach_array(as_weight(weight, "weight")))
    if is_double(spec.output_template):
        run = run_ridge(system, data, weight, tol, max_iter)
    else:
        # Half of the tolerance is reserved for the rounding error.
        run = run_ridge(system, data, weight, as_positive(tol, "tol", or_zero=True) / 2, max_iter)
        round_run_to_float32(run, system, data, weight, tol)
    run.iteration.basis = loss.basis
    run.last.x = spec.convert_to_output(run.last.x)
    return warn_unless_converged(replace(run.build_result("global minimum", notes), weight=weight))
