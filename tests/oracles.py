"""Independent references: SciPy's convolutions, NumPy's differences and CVXPY's solvers."""

import cvxpy as cp
import numpy as np
import scipy.ndimage
import scipy.signal
import scipy.sparse


def convolve_directly(x, psf, boundary):
    """Convolve without the FFT, after padding `x` as `boundary` requires."""
    if boundary == "valid":
        return scipy.signal.convolve(x.astype(float), psf, "valid", "direct")
    mode = {"periodic": "wrap", "reflect": "symmetric", "zero": "constant"}[boundary]
    return convolve_directly(np.pad(x, [(k - 1 - k // 2, k // 2) for k in psf.shape], mode), psf, "valid")


def compute_forward_difference(x, axis):
    """Return the forward differences along `axis`, with zero at the last index."""
    return np.diff(x, axis=axis, append=x.take([-1], axis))


def build_dense_matrix(function, shape):
    """Return the matrix of a linear `function` on flattened arrays of this `shape`."""
    return np.stack(
        [np.ravel(function(basis_vector.reshape(shape))) for basis_vector in np.eye(np.prod(shape))], axis=1
    )


def build_tv_expression(x, shape, isotropic=True, channel_axis=None, spacing=None):
    """Return the total variation of the flat CVXPY variable `x`, which represents an array of this `shape`."""
    axes = [axis for axis in range(len(shape)) if channel_axis is None or axis != channel_axis % len(shape)]
    rows = []
    for axis, step in zip(axes, spacing or [1] * len(axes)):
        for channel in [None] if channel_axis is None else range(shape[channel_axis]):

            def compute_differences(u, axis=axis, channel=channel):
                return (
                    compute_forward_difference(u, axis)
                    if channel is None
                    else compute_forward_difference(u, axis).take(channel, channel_axis)
                )

            rows.append(scipy.sparse.csr_array(build_dense_matrix(compute_differences, shape) / step) @ x)
    return cp.sum(cp.norm(cp.vstack(rows), 2 if isotropic else 1, axis=0))


def compute_tv(x):
    """Return the isotropic total variation of an array."""
    x = np.asarray(x, float)
    return np.sqrt(sum(compute_forward_difference(x, axis) ** 2 for axis in range(x.ndim))).sum()


def compute_minimum(objective, constraints=()):
    """Return the optimal value of a CVXPY problem. The variables then hold the minimiser."""
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    assert problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE)
    return problem.value


def compute_psnr(x, truth):
    """Return the peak signal-to-noise ratio in dB, for a peak value of 1."""
    return -10 * np.log10(np.mean((np.asarray(x, float) - truth) ** 2))


def check_gradients(run, arguments, step=1e-5, rel=1e-4, to_tensor=None):
    """Compare autograd through `run` with central differences on NumPy, in one random direction per argument."""
    import torch

    rng = np.random.default_rng(3)
    to_tensor = to_tensor or (lambda array: torch.tensor(np.asarray(array)))

    def draw_direction(like):
        return rng.normal(size=np.shape(like)) + (1j * rng.normal(size=like.shape) if np.iscomplexobj(like) else 0)

    tensors = [to_tensor(argument).requires_grad_() for argument in arguments]
    result = run(*tensors)
    cotangent = draw_direction(result.numpy(force=True))
    (result * to_tensor(cotangent).conj()).sum().real.backward()
    for index, (argument, tensor) in enumerate(zip(arguments, tensors)):
        direction = draw_direction(argument) if np.ndim(argument) else 1.0
        outputs = [run(*arguments[:index], argument + t * direction, *arguments[index + 1 :]) for t in (step, -step)]
        derivative = (outputs[0] - outputs[1]) / (2 * step)
        actual = 0.0 if tensor.grad is None else np.vdot(tensor.grad.numpy(force=True), direction).real
        expected = np.vdot(cotangent, derivative).real
        assert abs(actual - expected) <= rel * np.linalg.norm(derivative) + 1e-8, (index, actual, expected)
