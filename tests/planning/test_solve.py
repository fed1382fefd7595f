"""`solve` on convex imaging and regression problems: accuracy, gaps, precision, and argument validation."""

from functools import cache

import cvxpy as cp
import numpy as np
import oracles
import pytest
import scipy.sparse
import torch

import resolvent as rv

RNG = np.random.default_rng(5)
SHAPE = (9, 10)
IMAGE = np.kron(RNG.random((3, 2)), np.ones((3, 5))) - 0.2
ASYMMETRIC_PSF = RNG.random((3, 4)) / 6
SYMMETRIC_PSF = np.outer([1, 2, 1], [1, 2, 1]) / 16


def build_deblurring_problem(psf, boundary, is_nonnegative):
    """Return a TV deblurring problem and its optimal value according to CVXPY."""
    matrix = oracles.build_dense_matrix(lambda x: oracles.convolve_directly(x, psf, boundary), SHAPE)
    A = rv.Convolution(psf, SHAPE, boundary)
    y = A(IMAGE) + 0.05 * np.random.default_rng(0).normal(size=A.output_shape)
    x = cp.Variable(IMAGE.size)
    objective = cp.sum_squares(matrix @ x - y.ravel()) / 2 + 0.02 * oracles.build_tv_expression(x, SHAPE)
    problem = rv.SquaredL2(y) @ A + 0.02 * rv.TV()
    if is_nonnegative:
        return problem + rv.NonNegative(), oracles.compute_minimum(objective, [x >= 0])
    return problem, oracles.compute_minimum(objective)


@pytest.mark.parametrize("is_nonnegative", [False, True])
@pytest.mark.parametrize("method", ["auto", "admm"])
@pytest.mark.parametrize(
    ("psf", "boundary", "expected_transform"),
    [
        (SYMMETRIC_PSF, "reflect", "cosine"),
        *((ASYMMETRIC_PSF, boundary, "Fourier") for boundary in ("periodic", "reflect", "zero", "valid")),
    ],
)
def test_deblurring_matches_cvxpy(psf, boundary, expected_transform, method, is_nonnegative):
    problem, optimum = build_deblurring_problem(psf, boundary, is_nonnegative)
    result = rv.solve(problem, method=method)
    assert result.objective == pytest.approx(problem(result.x))
    assert result.objective == pytest.approx(optimum, rel=1e-6)
    assert result.guarantee.kind == "global minimum"
    assert result.guarantee.basis == "proved"
    assert result.guarantee.accuracy == ("estimated" if result.gap is None else "certified")
    if method == "admm":
        assert expected_transform in result.explain()


@pytest.mark.parametrize("method", ["fista", "forward-backward", "condat-vu", "chambolle-pock"])
def test_deblurring_with_other_methods_matches_cvxpy(method):
    problem, optimum = build_deblurring_problem(ASYMMETRIC_PSF, "periodic", is_nonnegative=True)
    assert problem(rv.solve(problem, method=method, tol=1e-4).x) == pytest.approx(optimum, rel=1e-4)


# Each value is the shape of the data and the options of `rv.TV`.
DENOISING_CASES = {
    "grayscale": ((33, 34), {}),
    "colour": ((6, 7, 3), {"channel_axis": -1}),
    "volume": ((4, 5, 6), {"spacing": [2, 1, 1]}),
    "signal": ((50,), {"isotropic": False}),
}


@cache
def create_denoising_data(name, dtype):
    """Return data with a large constant offset, and the optimal value of denoising them with TV weight 0.1."""
    shape, tv_options = DENOISING_CASES[name]
    offset = 30
    y = (np.random.default_rng(0).random(shape) + offset).astype(dtype)
    x = cp.Variable(y.size)
    data_term = cp.sum_squares(x - (y.astype(float).ravel() - offset)) / 2
    return y, oracles.compute_minimum(data_term + 0.1 * oracles.build_tv_expression(x, shape, **tv_options))


@pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")
@pytest.mark.parametrize("method", ["auto", "dual-forward-backward", "admm", "chambolle-pock", "condat-vu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DENOISING_CASES)
def test_gap_bounds_the_true_error(method, dtype, name):
    y, optimum = create_denoising_data(name, dtype)
    _, tv_options = DENOISING_CASES[name]
    double_problem = rv.SquaredL2(y.astype(float)) + 0.1 * rv.TV(**tv_options)
    for stopping_options in {"max_iter": 2}, {"max_iter": 20}, {"tol": 1e-4}, {"tol": 1e-6}:
        result = rv.solve(rv.SquaredL2(y) + 0.1 * rv.TV(**tv_options), method=method, **stopping_options)
        assert result.x.dtype == dtype
        assert double_problem(result.x.astype(float)) / optimum - 1 <= result.gap + 1e-10
        if "tol" in stopping_options and dtype == np.float64:
            assert result.converged
            assert result.gap <= stopping_options["tol"]


@pytest.mark.parametrize("method", ["auto", "fista", "forward-backward", "admm", "condat-vu", "chambolle-pock"])
def test_default_step_does_not_diverge(method):
    assert rv.solve(rv.SquaredL2(np.ones(3)) @ (2 * np.eye(3)), method=method).x == pytest.approx([0.5] * 3)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e6, 1e30])
@pytest.mark.parametrize("method", ["auto", "admm", "condat-vu"])
def test_solution_is_scale_equivariant(scale, method):
    A = rv.Convolution(ASYMMETRIC_PSF, SHAPE)
    y = IMAGE + 0.1

    def solve_scaled_problem(factor):
        problem = rv.SquaredL2(factor * y) @ A + 0.02 * factor * rv.TV() + rv.NonNegative()
        return rv.solve(problem, method=method, tol=1e-4)

    expected = solve_scaled_problem(1)
    result = solve_scaled_problem(scale)
    assert result.iterations == expected.iterations
    assert np.allclose(result.x / scale, expected.x, atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "admm", "fista"])
@pytest.mark.parametrize("convert_matrix", [np.asarray, scipy.sparse.csr_array, scipy.sparse.linalg.aslinearoperator])
def test_lasso_matches_cvxpy_and_has_exact_zeros(rng, convert_matrix, method):
    A = rng.normal(size=(20, 40))
    y = rng.normal(size=20)
    x = cp.Variable(40)
    optimum = oracles.compute_minimum(cp.sum_squares(A @ x - y) / 2 + 2 * cp.norm1(x))
    result = rv.solve(rv.SquaredL2(y) @ convert_matrix(A) + 2 * rv.L1(), method=method)
    assert result.objective == pytest.approx(optimum, rel=1e-6)
    assert np.array_equal(result.x != 0, abs(x.value) > 1e-7)


@pytest.mark.parametrize("real", [False, True])
def test_complex_lasso_matches_cvxpy(rng, real):
    A = rng.normal(size=(8, 12)) + 1j * rng.normal(size=(8, 12))
    y = rng.normal(size=8) * 1j + 1
    x = cp.Variable(12, complex=not real)
    optimum = oracles.compute_minimum(cp.sum_squares(A @ x - y) / 2 + cp.norm1(x))
    result = rv.solve(rv.SquaredL2(y) @ A + rv.L1(), real=real)
    assert np.isrealobj(result.x) == real
    assert result.objective == pytest.approx(optimum, rel=1e-6)


@pytest.mark.parametrize("method", ["auto", "admm", "condat-vu", "chambolle-pock"])
@pytest.mark.parametrize(
    ("psf", "boundary"), [(ASYMMETRIC_PSF, "valid"), (ASYMMETRIC_PSF, "reflect"), (SYMMETRIC_PSF, "reflect")]
)
def test_tensors_match_numpy(method, psf, boundary):
    A = rv.Convolution(psf, SHAPE, boundary)
    y = A(IMAGE)

    def solve_deblurring(data):
        return rv.solve(rv.SquaredL2(data) @ A + 0.02 * rv.TV() + rv.NonNegative(), method=method, tol=1e-4)

    expected = solve_deblurring(y)
    # A tensor that requires gradients cannot be viewed as a NumPy array, so it takes the code path of other devices.
    tracked_y = torch.tensor(y, requires_grad=True)
    for data in torch.tensor(y), tracked_y:
        result = solve_deblurring(data)
        assert result.x.dtype == torch.float64
        assert result.objective == pytest.approx(expected.objective, rel=1e-4)
    result.x.sum().backward()
    assert torch.isfinite(tracked_y.grad).all()
    assert tracked_y.grad.any()


def test_stalled_single_precision_run_continues_in_double(photograph):
    result = rv.solve(rv.SquaredL2(photograph + 3000) + 0.05 * rv.TV(), tol=1e-3)
    assert result.converged
    assert result.x.dtype == np.float32


def test_declared_operator_norm_is_reported_in_the_guarantee():
    A = rv.Operator(lambda x: 2 * x, lambda x: 2 * x, 5, 5, norm=2)
    assert rv.solve(rv.SquaredL2(np.ones(5)) @ A + rv.L1(), method="fista").guarantee.basis == "declared"


def test_estimated_operator_norm_is_reported_in_the_guarantee(rng):
    A = rng.normal(size=(500, 450))
    assert rv.solve(rv.SquaredL2(np.ones(500)) @ A + 9 * rv.L1(), method="fista").guarantee.basis == "estimated"


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (rv.L1(), {}, "x0"),
        (rv.L1([1.0]), {"x0": [1, 2]}, "x0 has shape"),
        (rv.L1([1.0]), {"method": "newtonian"}, "method must be"),
        (rv.L1([1.0]), {"tol": -1}, "tol"),
        (rv.L1([1.0]), {"max_iter": 0}, "max_iter"),
        (rv.L1([1.0]) + rv.TV(), {"method": "dual-forward-backward"}, "needs a SquaredL2"),
        (rv.SquaredL2([1j]) + rv.NonNegative(), {}, "real=True"),
        (rv.SquaredL2([1.0]) + rv.Box(0, 1) + rv.Box(2, 3), {}, "infeasible"),
        (rv.SquaredL2([1e-200]), {}, "rescale"),
        (4 * rv.SquaredL2([1.0]), {"method": rv.ForwardBackward(0.5)}, r"range \(0, 0.5\)"),
        (4 * rv.SquaredL2([1.0]), {"method": rv.FISTA(0.3)}, r"range \(0, 0.25\]"),
        (rv.SquaredL2([1.0, 2]) + rv.TV(), {"method": rv.CondatVu(1, 1)}, r"range \(0, 0.4\)"),
        (np.ones(3), {}, "takes a function"),
    ],
)
def test_invalid_arguments_are_rejected(problem, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rv.solve(problem, **options)
