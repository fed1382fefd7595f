import numpy as np
import oracles
import pytest
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
import torch

import resolvent as rv
from resolvent.operators.filters.symmetrised_gradient import SymmetrisedGradient

sample_normal = np.random.default_rng(1).normal
M = sample_normal(size=(5, 7))
C = sample_normal(size=(5, 7)) + 1j * sample_normal(size=(5, 7))
CATALOGUE = {
    "identity": rv.Identity((3, 4)),
    "diagonal": rv.Diagonal(sample_normal(size=(3, 4))),
    "complex diagonal": rv.Diagonal(C),
    "mask": rv.Mask(M > 0),
    "matrix": rv.as_operator(M),
    "complex matrix": rv.as_operator(C),
    "columns": rv.as_operator(M, columns=2),
    "sparse": rv.as_operator(scipy.sparse.coo_matrix(M * (M > 0))),
    "gradient": rv.Gradient((4, 5, 2), spacing=(1, 0.5, 3)),
    "periodic gradient": rv.Gradient((5, 4), boundary="periodic"),
    "stack": rv.Stack([rv.Gradient(7), M]),
    "algebra": (2 * rv.as_operator(M) - rv.as_operator(M**2)).H @ rv.as_operator(M),
    "selections": (lambda a, b, _: a - 2 * b)(*rv.unknowns((2, 3), (2, 3), 4)),
    "symmetrised": SymmetrisedGradient((2, 3, 4)),
    "complex multiple": 1j * rv.Gradient(6),
    "symmetric": rv.Convolution(np.outer([1, 2, 1], [1, -3, 1]), (5, 6), "reflect"),
    "complex kernel": rv.Convolution(C[:2, :3], (5, 6), "zero"),
    "radon": rv.Radon((2, 6, 5), sample_normal(size=7), 9, center=3.7),
    "fan": rv.FanBeam((6, 5), sample_normal(size=7), 12, 5),
    "pixel-driven": rv.FanBeam((6, 5), sample_normal(size=7), 12, 5).pixel_driven(),
    "fourier": rv.Fourier((5, 4)),
    "masked fourier": rv.Mask(M > 0) @ rv.Fourier(M.shape),
    "dct": rv.DCT((5, 4)),
    "sense": rv.Sense(np.stack([C, M]), M[0] > 0),
    "nufft": rv.NUFFT((4, 5), 2 * sample_normal(size=(3, 6, 2))),
    "coil nufft": rv.NUFFT((3, 2, 4), 2 * sample_normal(size=(5, 3)), sample_normal(size=(2, 3, 2, 4))),
    "wavelet": rv.Wavelet((9, 6), "db2", 2),
    "odd haar": rv.Wavelet(7, "haar", 1),
    "biorthogonal": rv.Wavelet(8, "bior2.2", 1),
    "undecimated": rv.UndecimatedWavelet((5, 6), "sym4", 2),
    "block mean": rv.Downsample((6, 9), 3),
    "decimated blur": rv.Downsample((7, 9), (2, 3), sample_normal(size=(3, 2)), "reflect"),
    "gaussian sensing": rv.GaussianSensing((3, 4), 5),
    "structured sensing": rv.StructuredSensing((3, 4), 5),
    **{b: rv.Convolution(sample_normal(size=(3, 4)), (6, 7), b) for b in ("periodic", "reflect", "zero", "valid")},
}
for_all_operators = pytest.mark.parametrize("A", CATALOGUE.values(), ids=CATALOGUE)


def sample_complex_normal(rng, shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


@for_all_operators
def test_adjoint(A, rng):
    x = sample_complex_normal(rng, A.input_shape)
    y = sample_complex_normal(rng, A.output_shape)
    assert np.vdot(A(x), y) == pytest.approx(np.vdot(x, A.H(y)), rel=1e-12)
    rv.testing.check_operator(A)


@for_all_operators
def test_norm_is_a_tight_upper_bound(A):
    dense = oracles.build_dense_matrix(A, A.input_shape)
    singular_values = np.linalg.svd(dense, compute_uv=False)
    assert singular_values[0] * (1 - 1e-12) <= A.norm() <= 1.021 * singular_values[0]
    assert A.min_singular_value_bound <= (singular_values[-1] + 1e-12) * (dense.shape[0] >= dense.shape[1])
    if (explicit_matrix := A.matrix()) is not None:
        assert np.allclose(scipy.sparse.csr_array(explicit_matrix).toarray(), dense)


@for_all_operators
def test_big_endian_float32_input_gives_float32_output(A, rng):
    x = rng.normal(size=A.input_shape)
    expected = A(x)
    single = A(x.astype(">f4"))
    assert single.real.dtype == np.float32
    assert np.allclose(single, expected, atol=1e-4)


@for_all_operators
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_tensors_agree_and_stay_on_their_device(A, dtype, device, rng):
    for apply, shape in (A, A.input_shape), (A.H, A.output_shape), (A.normal, A.input_shape):
        x = (sample_complex_normal(rng, shape) if dtype is np.complex128 else rng.normal(size=shape)).astype(dtype)
        tensor = device(x)
        expected = apply(x)
        apply(tensor)
        with device.assert_no_host_transfer():
            result = apply(tensor)
        assert (result := device.to_numpy(result)).dtype == expected.dtype
        assert abs(result - expected).max() <= (1e-5 if dtype is np.float32 else 1e-10) * abs(expected).max()
        assert np.array_equal(device.to_numpy(tensor), x)


@for_all_operators
def test_the_derivative_is_the_adjoint(A, device, rng):
    x = device(sample_complex_normal(rng, A.input_shape)).requires_grad_()
    y = sample_complex_normal(rng, A.output_shape)
    A(x).backward(device(y))
    assert np.allclose(device.to_numpy(x.grad), A.H(y))


def test_wrong_adjoint_is_rejected():
    A = rv.Operator(lambda x: M @ x, lambda y: 0.9 * M.T @ y, 7, 5)
    with pytest.raises(ValueError, match="not adjoint"):
        rv.solve(rv.SquaredL2(np.ones(5)) @ A + rv.L1())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rv.Gradient((3, 4))(np.ones((4, 3))), r"takes shape \(3, 4\)"),
        (lambda: rv.Gradient(3) @ rv.Gradient(3), "takes shape"),
        (lambda: rv.Gradient(3) + rv.Identity(3), "cannot add"),
        (lambda: rv.Gradient((3, 4), spacing=(1, 0)), "spacing"),
        (lambda: rv.Gradient((3, 0)), "at least 1"),
        (lambda: rv.Convolution([1, np.nan], 4), "NaN"),
        (lambda: rv.Convolution([1, 1], (4, 4)), "as many axes"),
        (lambda: rv.Convolution([1, 1], 4, "wrap"), "boundary"),
        (lambda: rv.Convolution(np.ones(5), 4, "valid"), "as large as"),
        (lambda: rv.Mask([0.5, 1]), "True and False"),
        (lambda: rv.as_operator(np.ones(3)), "two axes"),
        (lambda: rv.Identity(3) * np.ones(3), "ambiguous"),
        (lambda: np.ones(3) * rv.Identity(3), "Diagonal"),
        (lambda: rv.Operator(lambda x: x, lambda x: x, 3, 4)(np.ones(3)), "returned shape"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_operator_supports_torch_vmap_and_jvp():
    A = rv.Convolution(M[:2, :2], (4, 3))
    x = torch.tensor(sample_normal(size=(2, 4, 3)))
    assert torch.allclose(torch.vmap(A)(x)[1], A(x[1]))
    assert torch.allclose(torch.func.jvp(A, (x[0],), (x[1],))[1], A(x[1]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rv.Wavelet(8, "mexh"), "PyWavelets"),
        (lambda: rv.Wavelet(8, levels=9), "levels"),
        (lambda: rv.Sense(np.ones((2, 4, 5)), np.ones(4)), "does not broadcast"),
        (lambda: rv.NUFFT((4, 4), np.ones((5, 3))), "points"),
        (lambda: rv.Downsample((4, 4), (2, 2, 2)), "factor"),
        (lambda: rv.StructuredSensing(4, 5), "at most"),
        (lambda: rv.GaussianSensing((1024, 1024), 10_000), "StructuredSensing"),
    ],
)
def test_invalid_transform_arguments_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
