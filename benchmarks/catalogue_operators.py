"""The operator cases of the catalogue. Each call is one forward and one adjoint application."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.fft

import resolvent as rv
from benchmarks.projection import create_astra_projector

Call = Callable[[], object]
Calls = tuple[Call, dict[str, Call]] | None
"""Resolvent's call, and the peers' calls by name. None skips the input."""


class CatalogueCase(NamedTuple):
    name: str
    prepare: Callable[[], Calls]


def _create_resolvent_call(operator: rv.LinearOperator, x: np.ndarray) -> Call:
    return lambda: operator.H(operator(x))


def _create_pylops_call(operator: Any, x: np.ndarray) -> dict[str, Call]:
    flat = x.ravel()
    return {"PyLops": lambda: operator.rmatvec(operator.matvec(flat))}


def _create_sigpy_call(operator: Any, x: np.ndarray) -> dict[str, Call]:
    adjoint = operator.H
    return {"SigPy": lambda: adjoint(operator(x))}


def _prepare_convolution(x: np.ndarray, width: int, boundary: str) -> Calls:
    import cv2
    import scipy.ndimage
    import scipy.signal

    psf = np.random.default_rng(1).random((width,) * x.ndim).astype(x.dtype)
    flipped = np.flip(psf).copy()
    mode = {"periodic": "wrap", "reflect": "reflect", "zero": "constant"}[boundary]

    def convolve_with_fft() -> np.ndarray:
        with scipy.fft.set_workers(-1):
            return scipy.signal.fftconvolve(scipy.signal.fftconvolve(x, psf, "same"), flipped, "same")

    def correlate_with_opencv(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if boundary != "periodic":
            border = cv2.BORDER_REFLECT if boundary == "reflect" else cv2.BORDER_CONSTANT
            return cv2.filter2D(image, -1, weights, borderType=border)
        padded = cv2.copyMakeBorder(image, *[width // 2] * 4, cv2.BORDER_WRAP)
        inner = slice(width // 2, -(width // 2))
        return cv2.filter2D(padded, -1, weights)[inner, inner]

    peers = {"OpenCV": lambda: correlate_with_opencv(correlate_with_opencv(x, flipped), psf)} if x.ndim == 2 else {}
    if width == 3 or x.size < 10**4:
        peers["ndimage"] = lambda: scipy.ndimage.correlate(scipy.ndimage.convolve(x, psf, mode=mode), psf, mode=mode)
    return _create_resolvent_call(rv.Convolution(psf, x.shape, boundary), x), peers | {"SciPy": convolve_with_fft}


def _prepare_matrix(x: np.ndarray, is_sparse: bool) -> Calls:
    import pylops
    import scipy.sparse

    rng = np.random.default_rng(1)
    if is_sparse:
        shape = 8 * len(x), x[0].size * 8
        matrix = scipy.sparse.random_array(shape, density=x.size / np.prod(shape), format="csr", dtype=x.dtype, rng=rng)
    else:
        matrix = x.reshape(len(x), -1)
    vector = rng.standard_normal(matrix.shape[1], x.dtype)
    return _create_resolvent_call(rv.as_operator(matrix), vector), _create_pylops_call(
        pylops.MatrixMult(matrix, dtype=x.dtype), vector
    )


def _prepare_gaussian_sensing(x: np.ndarray) -> Calls:
    import pylops

    operator = rv.GaussianSensing(x[0].size, len(x) // 2)
    vector = x[0].ravel()
    return _create_resolvent_call(operator, vector), _create_pylops_call(
        pylops.MatrixMult(operator.matrix().astype(x.dtype), dtype=x.dtype), vector
    )


def _prepare_structured_sensing(x: np.ndarray) -> Calls:
    import pylops

    rng = np.random.default_rng(0)
    signs = pylops.Diagonal(rng.choice([-1, 1], x.size).astype(x.dtype), dtype=x.dtype)
    rows = pylops.Restriction(x.size, np.sort(rng.choice(x.size, x.size // 4, replace=False)), dtype=x.dtype)
    peer_operator = rows @ pylops.signalprocessing.DCT(x.shape, dtype=x.dtype, workers=-1) @ signs
    return _create_resolvent_call(rv.StructuredSensing(x.shape, x.size // 4), x), _create_pylops_call(peer_operator, x)


def _apply_centred_fft(z: np.ndarray, transform: Callable[..., np.ndarray], axes: Any = None) -> np.ndarray:
    shifted = scipy.fft.ifftshift(z, axes)
    return scipy.fft.fftshift(transform(shifted, axes=axes, norm="ortho", workers=-1, overwrite_x=True), axes)


def generate_operator_cases(x: np.ndarray) -> Iterator[CatalogueCase]:
    import pylops
    import pywt
    import sigpy

    shape = x.shape
    z = x * np.complex64(1 + 1j)
    dtype_option = {"dtype": x.dtype}
    cropped = x[tuple(slice(n - n % 4) for n in shape)].copy()
    for width in 3, 15:
        for boundary in "periodic", "reflect", "zero":
            yield CatalogueCase(
                f"Convolution, {width} wide, {boundary}", partial(_prepare_convolution, x, width, boundary)
            )
    weights = np.flip(x).copy()
    wavelet_options = {"wavelet": "db4", "mode": "periodization"}
    gradient = pylops.Gradient(shape, kind="forward", **dtype_option)
    diagonal = pylops.Diagonal(weights.ravel(), **dtype_option)
    mask = pylops.Diagonal((weights > 0).astype(x.dtype).ravel(), **dtype_option)
    dct = pylops.signalprocessing.DCT(shape, workers=-1, **dtype_option)
    fourier_calls = {
        "SciPy": lambda: _apply_centred_fft(_apply_centred_fft(z, scipy.fft.fftn), scipy.fft.ifftn),
        "SigPy": lambda: sigpy.ifft(sigpy.fft(z)),
    }
    blocks = sigpy.linop.ArrayToBlocks(cropped.shape, [2] * x.ndim, [2] * x.ndim)
    wavelet_calls = {
        "PyWavelets": lambda: pywt.waverecn(pywt.wavedecn(x, level=2, **wavelet_options), **wavelet_options)[
            *map(slice, shape)
        ]
    }
    undecimated_calls = {"PyWavelets": lambda: pywt.iswtn(pywt.swtn(cropped, "db2", 2, trim_approx=True), "db2")}
    negation = pylops.FunctionOperator(np.negative, np.negative, x.size, **dtype_option)
    for name, build, array, peers in [
        ("Gradient", partial(rv.Gradient, shape), x, _create_pylops_call(gradient, x)),
        ("Diagonal", partial(rv.Diagonal, weights), x, _create_pylops_call(diagonal, x)),
        ("Mask", partial(rv.Mask, weights > 0), x, _create_pylops_call(mask, x)),
        ("Identity", partial(rv.Identity, shape), x, _create_pylops_call(pylops.Identity(x.size, **dtype_option), x)),
        ("Operator", partial(rv.Operator, np.negative, np.negative, shape, shape), x, _create_pylops_call(negation, x)),
        (
            "Stack",
            lambda: rv.Stack([rv.Gradient(shape), rv.Diagonal(weights)]),
            x,
            _create_pylops_call(pylops.VStack([gradient, diagonal], **dtype_option), x),
        ),
        ("DCT", partial(rv.DCT, shape), x, _create_pylops_call(dct, x)),
        ("Fourier", partial(rv.Fourier, shape), z, fourier_calls),
        ("Downsample", partial(rv.Downsample, cropped.shape, 2), cropped, _create_sigpy_call(blocks, cropped)),
        ("Wavelet", partial(rv.Wavelet, shape, "db4", 2), x, wavelet_calls),
        ("UndecimatedWavelet", partial(rv.UndecimatedWavelet, cropped.shape, "db2", 2), cropped, undecimated_calls),
    ]:
        yield CatalogueCase(
            name, lambda build=build, array=array, peers=peers: (_create_resolvent_call(build(), array), peers)
        )
    yield CatalogueCase("dense matrix", partial(_prepare_matrix, x, False))
    yield CatalogueCase("sparse matrix", partial(_prepare_matrix, x, True))
    yield CatalogueCase("GaussianSensing", partial(_prepare_gaussian_sensing, x))
    yield CatalogueCase("StructuredSensing", partial(_prepare_structured_sensing, x))


def _create_coil_maps(z: np.ndarray) -> np.ndarray:
    return np.stack([z, z.conj(), 2 * z, 1j * z])


def _prepare_sense(z: np.ndarray) -> Calls:
    import sigpy.mri

    maps = _create_coil_maps(z)
    mask = z.real > 0
    peer_operator = sigpy.mri.linop.Sense(maps, weights=mask.astype(z.real.dtype))
    return _create_resolvent_call(rv.Sense(maps, mask), z), _create_sigpy_call(peer_operator, z)


def _prepare_nufft(z: np.ndarray, has_coils: bool, as_normal: bool = False) -> Calls:
    """Use half as many k-space points as pixels. finufft runs with prebuilt plans, all cores and the same accuracy."""
    import finufft

    if has_coils and z.size > 10**6:
        return None
    radians = np.random.default_rng(1).uniform(-np.pi, np.pi, (z.ndim, z.size // 2))
    maps = _create_coil_maps(z) if has_coils else None
    eps = 1e-6 if z.dtype == np.complex64 else 1e-12
    forward_plan, adjoint_plan = (
        finufft.Plan(nufft_type, z.shape, 4 if has_coils else 1, eps, sign) for nufft_type, sign in ((2, -1), (1, 1))
    )
    forward_plan.setpts(*radians)
    adjoint_plan.setpts(*radians)

    def apply_finufft() -> np.ndarray:
        image = adjoint_plan.execute(forward_plan.execute((maps * z if has_coils else z).astype(complex))) / z.size
        return (maps.conj() * image).sum(0) if has_coils else image

    operator = rv.NUFFT(z.shape, radians.T * z.shape / (2 * np.pi), maps)
    return partial(operator.normal, z) if as_normal else _create_resolvent_call(operator, z), {"finufft": apply_finufft}


def _prepare_projector(x: np.ndarray, beam: str) -> Calls:
    """Use 23 views of the image, or of each slice of the volume. ASTRA computes in single precision."""
    angles = np.arange(23) * np.pi / 23
    operator = rv.Radon(x.shape, angles) if beam == "Radon" else rv.FanBeam(x.shape, 2 * angles, 2 * x.shape[-1])
    astra_projector = create_astra_projector(
        operator.with_shape(x.shape[-2:]), "linear" if beam == "Radon" else "line_fanflat"
    )
    planes = x.reshape(-1, *x.shape[-2:]).astype(np.float32)
    return _create_resolvent_call(operator, x), {
        "ASTRA": lambda: [astra_projector.BP(astra_projector.FP(plane)) for plane in planes]
    }


def generate_scanner_cases(x: np.ndarray) -> Iterator[CatalogueCase]:
    z = x * np.complex64(1 + 1j)
    yield CatalogueCase("Sense, 4 coils", partial(_prepare_sense, z))
    yield CatalogueCase("NUFFT", partial(_prepare_nufft, z, False))
    yield CatalogueCase("NUFFT, 4 coils", partial(_prepare_nufft, z, True))
    yield CatalogueCase("NUFFT's normal", partial(_prepare_nufft, z, False, True))
    for beam in "Radon", "FanBeam":
        yield CatalogueCase(beam, partial(_prepare_projector, x, beam))
