"""The spectral constants of M = KH + κI, which determine whether a mismatched iteration converges."""

import math
from functools import cached_property

from resolvent.backend.arrays import Array, cast, sample_normal_like
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite, as_positive
from resolvent.backend.vectors import add_scaled, norm
from resolvent.linalg.conjugate_gradients import solve_cg
from resolvent.mismatch.spectra import bound_spectrum
from resolvent.operators.function_operator import require_true_adjoints
from resolvent.operators.linear import LinearOperator, as_back_projector
from resolvent.operators.matrix import OperatorLike, as_operator

# An unusual seed: if a user's H came from the same seed, the start vector would equal a row of H, and Lanczos iteration
# would miss its null space.
_SEED = 0x9E3779B97F4A7C15
# The relative tolerance of the linear solves in `cocoercivity`.
_CG_RTOL = 1e-7


class _InaccurateSolveError(Exception):
    """A linear solve missed its tolerance, so using it would overestimate the cocoercivity."""


class Monotonicity:
    """Conservative estimates of the constants of M + kappa, whose symmetric part is S and whose skew part is A."""

    basis = "estimated"

    def __init__(self, M: LinearOperator, kappa: float, like: Array) -> None:
        self._M = M
        self.kappa = kappa
        self._start = sample_normal_like(M.input_shape, cast(like, double=True), _SEED)
        lowest, highest = bound_spectrum(lambda x: self._apply_part(x, 1), self._start)
        self.lambda_min = lowest + kappa
        self.lambda_max = highest + kappa
        self.least_kappa = max(0.0, -1.001 * lowest)
        """The smallest kappa for which convergence is guaranteed. Convergence is slow just above it."""

    def _apply_part(self, x: Array, sign: int) -> Array:
        """Apply the symmetric part of M if `sign` is 1, or its skew part if `sign` is -1."""
        return add_scaled(0.5, self._M(x), sign / 2, self._M.adjoint(x))

    def _apply_symmetric(self, x: Array) -> Array:
        return add_scaled(1, self._apply_part(x, 1), self.kappa, x, reuse=True)

    @property
    def converges(self) -> bool:
        """Whether `lambda_min` is positive, so that some step size converges."""
        return self.lambda_min > 0

    @cached_property
    def skew_norm(self) -> float:
        """The norm of the skew part A."""
        return math.sqrt(
            bound_spectrum(lambda x: -self._apply_part(self._apply_part(x, -1), -1), self._start, 1e-4, False)[1]
        )

    @property
    def lipschitz(self) -> float:
        """An upper bound on ‖M + kappa‖."""
        return max(self.lambda_max, -self.lambda_min) + self.skew_norm

    @property
    def quick_cocoercivity(self) -> float:
        """A lower bound on `cocoercivity` that needs no linear solves."""
        return 1 / (self.lambda_max + self.skew_norm**2 / self.lambda_min) if self.converges else 0.0

    @cached_property
    def cocoercivity(self) -> float:
        """The cocoercivity constant ``β = 1 / ‖S + A* S⁻¹ A‖``, or zero if `lambda_min` is not positive."""
        if not self.converges or self.quick_cocoercivity * self.lambda_max > 1 - 1e-4:
            return self.quick_cocoercivity

        def apply_cocoercivity_operator(x: Array) -> Array:
            skew_product = self._apply_part(x, -1)
            solution = solve_cg(self._apply_symmetric, skew_product, _CG_RTOL, max_iter)[0]
            if norm(self._apply_symmetric(solution) - skew_product) > 100 * _CG_RTOL * norm(skew_product):
                raise _InaccurateSolveError
            return self._apply_symmetric(x) - self._apply_part(solution, -1)

        # Twice the iteration count that the condition number implies in exact arithmetic.
        max_iter = math.ceil(math.log(2 / _CG_RTOL) * math.sqrt(self.lambda_max / self.lambda_min))
        try:
            return max(
                1 / bound_spectrum(apply_cocoercivity_operator, self._start, 1e-4, False)[1], self.quick_cocoercivity
            )
        except _InaccurateSolveError:
            return self.quick_cocoercivity

    @property
    def step_range(self) -> tuple[float, float]:
        """The open interval (0, 2β) of the steps for which forward-backward converges."""
        return 0.0, 2 * self.cocoercivity

    def __repr__(self) -> str:
        eigenvalues = f"lambda_min={self.lambda_min:.6g}, lambda_max={self.lambda_max:.6g}"
        conclusion = f"steps below {self.step_range[1]:.6g} converge" if self.converges else "no step is safe"
        return f"{type(self).__name__}({eigenvalues}, least_kappa={self.least_kappa:.6g}; {conclusion}; {self.basis})"


class Analysis(Monotonicity):
    """The convergence analysis that `analyze` returns.

    S and A denote the symmetric and skew parts of ``K H + kappa``. All values are conservative estimates.

    Parameters
    ----------
    H : LinearOperator
        Forward operator.
    K : LinearOperator
        Back-projector.
    kappa : float
        Weight of the ridge term ``kappa * rv.SquaredL2()``.

    Attributes
    ----------
    lambda_min : float
        Lower bound on the smallest eigenvalue of S.
    lambda_max : float
        Upper bound on the largest eigenvalue of S.
    converges : bool
        Whether `lambda_min` is positive.
    least_kappa : float
        Smallest `kappa` for which `converges` is True.
    cocoercivity : float
        ``β = 1 / ‖S + A* S⁻¹ A‖``, or 0 if `converges` is False. It is computed on first use.
    step_range : tuple of float
        The open interval (0, 2β) of convergent steps.
    basis : str
        Always "estimated", because the eigenvalues come from Lanczos iteration.

    Examples
    --------
    >>> round(analyze([[2.0]], [[1.0]]).lambda_max, 3)
    2.0
    """

    def __init__(self, H: LinearOperator, K: LinearOperator, kappa: float) -> None:
        self._H = H
        self._K = K
        M = K @ H
        require_true_adjoints(M.walk(), M.create_prototype())
        super().__init__(M, kappa, M.create_prototype())

    def error_bound(self, minimiser: ArrayLike, z: ArrayLike, mu: float = 0.0) -> float:
        """Bound the distance between the fixed point and the true minimiser x̂.

        Parameters
        ----------
        minimiser : array_like
            The true minimiser x̂, with the input shape of H.
        z : array_like
            The data, with the output shape of H.
        mu : float, default 0.0
            Strong convexity modulus of the penalty g.

        Returns
        -------
        float
            ``‖(H* − K)(H x̂ − z)‖ / (mu + lambda_min)``, or infinity if the denominator is not positive.
        """
        data_residual = self._H(cast(as_finite(minimiser, "minimiser"), double=True)) - as_finite(z, "z")
        modulus = as_positive(mu, "mu", or_zero=True) + self.lambda_min
        return norm(self._H.adjoint(data_residual) - self._K(data_residual)) / modulus if modulus > 0 else math.inf


def analyze(H: OperatorLike, K: OperatorLike, kappa: float = 0.0) -> Analysis:
    """Test whether forward-backward converges with an unmatched back-projector.

    The iteration is ``x ← prox(x − step·(K(Hx − z) + kappa·x))``. The analysis uses only products with `H`, `K` and
    their true adjoints.

    Parameters
    ----------
    H : LinearOperator or matrix
        Forward operator.
    K : LinearOperator or matrix
        Back-projector, with the shapes of the adjoint of `H`.
    kappa : float, default 0.0
        Non-negative weight of the ridge term ``kappa * rv.SquaredL2()``.

    Returns
    -------
    Analysis
        The fields `lambda_min`, `lambda_max`, `converges`, `least_kappa`, `cocoercivity` and `step_range`.

    References
    ----------
    E. Chouzenoux, J.-C. Pesquet, C. Riddell, M. Savanier and Y. Trousset, "Convergence of proximal gradient algorithm
    in the presence of adjoint mismatch", Inverse Problems 37(6), 2021.

    Examples
    --------
    >>> report = analyze([[1.0]], [[-0.5]], kappa=0.25)
    >>> report.converges, round(report.least_kappa, 2)
    (False, 0.5)
    """
    H = as_operator(H)
    return Analysis(H, as_back_projector(K, H), as_positive(kappa, "kappa", or_zero=True))
