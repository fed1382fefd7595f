"""Newton steps on identified manifolds against proximal gradient and FISTA (Bareilles, Iutzeler and Malick, 2020).

Run it to print the results and write newton.png.
"""

import warnings

import numpy as np
import scipy.optimize
import scipy.special
from matplotlib.figure import Figure

import resolvent as rv


class Parabola(rv.Manifold):
    """The curve x₂ = x₁², at the point with first coordinate `x1`."""

    def __init__(self, x1):
        self.point = np.array([x1, x1**2])
        self.dimension = 1
        self._squared_speed = 1 + 4 * x1**2
        self._tangent = np.array([1, 2 * x1]) / np.sqrt(self._squared_speed)

    def project(self, v):
        return self._tangent * (self._tangent @ v)

    def curvature(self, v, gradient):
        return 2 * (gradient[1] - 2 * self.point[0] * gradient[0]) / self._squared_speed**2 * v

    def retract(self, point):
        return np.array([point[0], point[0] ** 2])


class SmoothRegion(rv.Manifold):
    """The region on one side of the parabola, where the function equals sign·(x₁² − x₂)."""

    def __init__(self, point, sign):
        super().__init__(point)
        self._sign = sign
        self.slope = sign * np.array([2 * point[0], -1])

    def curvature(self, v, gradient):
        return np.array([2 * self._sign * v[0], 0])


class ParabolaResidual(rv.Function):
    """The function |x₁² − x₂|."""

    convex = False
    weak_convexity = 2.0
    shape = (2,)

    def _value(self, x):
        return abs(x[0] ** 2 - x[1])

    def _prox(self, x, step):
        return self.identify(x, step).point

    def identify(self, x, step):
        """Return the manifold that contains the prox of `x`.

        The prox is `compute_candidate(s)` for a multiplier s in [−1, 1]: s = ±1 off the parabola, and the root of
        `compute_residual` on it.
        """

        def compute_candidate(s):
            return np.array([x[0] / (1 + 2 * step * s), x[1] + step * s])

        def compute_residual(s):
            return compute_candidate(s)[0] ** 2 - compute_candidate(s)[1]

        for sign in 1, -1:
            if sign * compute_residual(sign) >= 0:
                return SmoothRegion(compute_candidate(sign), sign)
        return Parabola(compute_candidate(scipy.optimize.brentq(compute_residual, -1, 1, xtol=1e-15))[0])


def create_two_variable_problem():
    return rv.SquaredL2(weights=[4.0, 2.0]) + ParabolaResidual()


def create_sparse_logistic_problem(seed=0):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(400, 4000))
    truth = rng.normal(size=4000) * (rng.random(4000) < 0.5)
    labels = np.where(rng.random(400) < (1 + scipy.special.expit(A @ truth)) / 2, 1, -1)
    return 1 / 400 * rv.Logistic(labels) @ A + 0.01 * rv.L1()


def create_trace_norm_problem(seed=0):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(60, 120))
    left, singular_values, right = np.linalg.svd(rng.normal(size=(10, 12)))
    y = A @ ((left[:, :2] * singular_values[:2]) @ right[:2]).ravel() + 1e-4 * rng.normal(size=60)
    operator = rv.Operator(lambda X: A @ X.ravel(), lambda v: (A.T @ v).reshape(10, 12), (10, 12), 60)
    return rv.SquaredL2(y) @ operator + 0.01 * rv.Nuclear()


def record_objectives(scheme):
    """Return the objective at every step from x0 = (2, 3), until it is below 1e-12."""
    objectives = []

    def record_step(snapshot):
        objectives.append(snapshot.objective)
        return snapshot.objective < 1e-12

    with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
        rv.solve(create_two_variable_problem(), x0=[2.0, 3.0], method=scheme, tol=0, callback=record_step)
    return objectives


TWO_VARIABLE_SCHEMES = {
    "proximal gradient": rv.ForwardBackward(0.05),
    "FISTA": rv.FISTA(0.05),
    "Newton": rv.Newton(0.05, truncated=False, accelerate=False),
}
LARGE_PROBLEM_METHODS = {"proximal gradient": "forward-backward", "FISTA": "fista", "Newton": "newton"}


def main(output_path="newton.png", max_iter=20_000):
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    first_axes, *other_axes = figure.subplots(1, 3)
    for name, scheme in TWO_VARIABLE_SCHEMES.items():
        objectives = record_objectives(scheme)
        first_axes.semilogy(range(1, len(objectives) + 1), np.maximum(objectives, 1e-16), ".-", label=name)
        print(f"two variables, {name}: {len(objectives)} steps")
    first_axes.set(title="2x₁² + x₂² + |x₁² − x₂|", xlabel="iteration", ylabel="objective − optimum")
    first_axes.legend()
    solutions = []
    problems = {"sparse logistic": create_sparse_logistic_problem(), "trace norm": create_trace_norm_problem()}
    for axes, (title, problem) in zip(other_axes, problems.items()):
        reference = rv.solve(problem, method="newton", tol=1e-12)
        for name, method in LARGE_PROBLEM_METHODS.items():
            with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
                result = rv.solve(problem, method=method, tol=1e-10, max_iter=max_iter)
            history = result.history
            axes.loglog(history.seconds, np.maximum(np.subtract(history.objective, reference.objective), 1e-16), ".-")
            print(f"{title}, {name}: {result.iterations} steps, {history.seconds[-1]:.3f} s, {result.guarantee}")
        axes.set(title=title, xlabel="seconds")
        solutions.append(reference.x)
    support_size = np.count_nonzero(solutions[0])
    rank = np.linalg.matrix_rank(solutions[1], 1e-12)
    print(f"support {support_size} (published: 249), rank {rank} (published: 6)")
    figure.savefig(output_path, dpi=90)
    return support_size, rank


if __name__ == "__main__":
    main()
