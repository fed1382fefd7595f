"""Compiled kernels agree with the unfused NumPy operations that they replace."""

import importlib
import pkgutil

import numba
import numpy as np
import pytest
import scipy.fft

import resolvent as rv
from resolvent.backend.cpu import thread_pool
from resolvent.backend.fft.bases import CosineBasis, FourierBasis
from resolvent.backend.vectors import add_scaled, add_scaled3, compute_squared_distance, dot


def test_vector_operations(rng, force_multiple_chunks):
    x, y, z = rng.normal(size=(3, 5003)).astype(np.float32)
    assert np.allclose(add_scaled(2, x, -3, y), 2 * x - 3 * y, atol=1e-5)
    assert np.allclose(add_scaled(2, x.copy(), -3, y, reuse=True), 2 * x - 3 * y, atol=1e-5)
    assert np.allclose(add_scaled3(2, x.copy(), -3, y, 0.5, z), 2 * x - 3 * y + z / 2, atol=1e-5)
    assert dot(x, y) == pytest.approx(x.astype(float) @ y.astype(float), rel=1e-12)
    assert compute_squared_distance(x, y) == pytest.approx(np.sum((x - y).astype(float) ** 2), rel=1e-12)


@pytest.mark.parametrize(("shape", "axes"), [((37, 50), (0, 1)), ((3, 21, 33), (1, 2)), ((9, 10, 11), (0, 1, 2))])
def test_threaded_transforms(rng, force_multiple_chunks, shape, axes):
    x = rng.normal(size=shape)
    for basis, expected in [
        (FourierBasis(shape, axes, True), scipy.fft.rfftn(x, axes=axes)),
        (FourierBasis(shape, axes, False), scipy.fft.fftn(x, axes=axes)),
        (CosineBasis(shape, axes), scipy.fft.dctn(x, axes=axes)),
    ]:
        assert np.allclose(basis.forward(x), expected)
        assert np.allclose(basis.inverse(basis.forward(x)), x)


def test_worker_exception_propagates_to_caller():
    with pytest.raises(ZeroDivisionError):
        thread_pool.run_parallel(lambda start, stop: 1 / (start - 1), [(0, 1), (1, 2)])


@pytest.mark.parametrize("boundary", ["reflect", "periodic"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2000,), None),
        ((33, 47), None),
        ((1, 1100), None),
        ((1100, 1), None),
        ((20, 21, 3), (0, 1)),
        ((5, 6, 7, 8), (0, 2)),
    ],
)
def test_gradient(rng, force_multiple_chunks, disable_kernels, shape, axes, boundary):
    D = rv.Gradient(shape, [0.5, 2][: len(axes or shape)], axes, boundary)
    x, v = rng.normal(size=shape), rng.normal(size=D.output_shape)
    fused = D(x), D.H(v)
    disable_kernels()
    assert np.allclose(fused[0], D(x))
    assert np.allclose(fused[1], D.H(v))


DENOISING_CASES = [
    ((1500,), {}),
    ((37, 41), {}),
    ((37, 41), {"isotropic": False, "spacing": (2, 1)}),
    ((1100, 1), {}),
    ((3, 21, 23), {"channel_axis": 0}),
    ((4, 21, 23), {"axes": (1, 2)}),
    ((11, 12, 13), {"spacing": (3, 1, 0.5)}),
    ((2, 7, 9, 10), {"channel_axis": 0}),
]


@pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")
@pytest.mark.parametrize(("shape", "options"), DENOISING_CASES)
def test_fused_denoising(rng, force_multiple_chunks, disable_kernels, shape, options):
    problem = 2 * rv.SquaredL2(rng.random(shape)) + 0.3 * rv.TV(**options) + rv.Box(0.4, 0.55)
    fused = rv.solve(problem, method="chambolle-pock", tol=0, max_iter=12)
    disable_kernels()
    reference = rv.solve(problem, method="chambolle-pock", tol=0, max_iter=12)
    assert np.allclose(fused.x, reference.x, atol=1e-12)
    assert fused.objective == pytest.approx(reference.objective, rel=1e-12)
    assert fused.gap == pytest.approx(reference.gap, rel=0.5)


@pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")
@pytest.mark.parametrize("boundary", ["periodic", "valid", "reflect", "zero"])
def test_fused_admm(rng, force_multiple_chunks, disable_kernels, boundary):
    A = rv.Convolution(rng.random((1, 3, 4)) / 6, (2, 33, 35), boundary)
    problem = rv.SquaredL2(rng.normal(size=A.output_shape)) @ A + 0.1 * rv.TV(channel_axis=0)
    problem = problem if boundary == "periodic" else problem + rv.NonNegative()
    fused = rv.solve(problem, method="admm", tol=0, max_iter=14)
    disable_kernels()
    reference = rv.solve(problem, method="admm", tol=0, max_iter=14)
    assert np.allclose(fused.x, reference.x, atol=1e-9)
    assert fused.residual == pytest.approx(reference.residual, rel=1e-6)


def test_no_kernel_calls_into_another_file():
    """Numba's disk cache would not detect a change in the other file."""
    kernel_count = 0
    for info in pkgutil.walk_packages(rv.__path__, "resolvent."):
        # The stencils share the projectors' helpers, and are never cached.
        if info.name.endswith(("__main__", "projection_stencils")):
            continue
        for value in vars(importlib.import_module(info.name)).values():
            if isinstance(value, numba.core.dispatcher.Dispatcher):
                kernel_count += 1
                assert value.py_func.__module__ == info.name
    assert kernel_count > 10


def test_compilation_listener_accepts_functions_without_module():
    from numba.core import event

    from resolvent.backend.cpu.jit import _CompilationNotice

    generated = {}
    exec("def double(x): return 2 * x", generated)
    with event.install_listener("numba:compile", _CompilationNotice()):
        assert numba.njit(generated["double"])(2) == 4


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_total_variation(rng, dtype):
    x = (rng.normal(size=(37, 41)) + 1j * rng.normal(size=(37, 41))).astype(dtype)
    gradient = rv.Gradient(x.shape)
    differences = np.stack([np.diff(x, axis=a, append=x.take([-1], a)) for a in (0, 1)])
    lengths = np.linalg.norm(differences, axis=0)
    assert np.allclose(gradient(x), differences)
    assert np.vdot(gradient.H(differences), x) == pytest.approx((lengths**2).sum(), 1e-5)
    assert rv.L21()(differences) == pytest.approx(lengths.sum(), rel=1e-5)
    assert np.allclose(rv.L21().prox(differences, 2.0), differences * (1 - 2 / lengths.clip(2)), atol=1e-5)
