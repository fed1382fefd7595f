"""CT, MRI, inpainting and upscaling in other libraries, with Resolvent's objectives and equally good initial points."""

import numpy as np
import scipy.fft
import scipy.ndimage

from benchmarks.harness import Peer
from benchmarks.imaging_peers import prepare_deepinv_tv, prepare_pyproximal_tv
from benchmarks.projection import create_astra_projector


def _prepare_stacked_primal_dual(case, forward_and_adjoint, norm, x0, lower_bound, setting):
    """Build PyProximal's Chambolle-Pock on [s·A; ∇], where s·A has `balance` times the norm of the gradient."""
    import pylops
    import pyproximal

    penalty, balance = setting
    forward, adjoint = forward_and_adjoint
    shape = x0.shape
    scale = np.float32(balance * 8**0.5 / norm)
    scaled = pylops.FunctionOperator(
        lambda x: scale * forward(np.float32(x).reshape(shape)).ravel(),
        lambda y: scale * adjoint(np.float32(y).reshape(case.y.shape)).ravel(),
        case.y.size,
        x0.size,
        dtype="float32",
    )
    stack = pylops.VStack([scaled, pylops.Gradient(shape, kind="forward", dtype="float32")])
    terms = [pyproximal.L2(b=scale * case.y.ravel(), sigma=scale**-2), pyproximal.L21(ndim=2, sigma=case.weight)]
    problem = pyproximal.Box(lower_bound), pyproximal.VStack(terms, nn=[case.y.size, 2 * x0.size]), stack, x0.ravel()
    # A has its largest gain at low frequencies and the gradient at high ones, so their squared norms do not add.
    sigma = penalty * case.weight
    bound = 8 * 1.05 * max(1, balance**2)
    return lambda iteration_count: pyproximal.optimization.primaldual.PrimalDual(
        *problem, 1 / (bound * sigma), sigma, niter=iteration_count
    )


def _prepare_astra_pyproximal(case, setting):
    projector = case.projector
    astra_projector = create_astra_projector(projector, "linear")
    return _prepare_stacked_primal_dual(
        case,
        (astra_projector.FP, astra_projector.BP),
        projector.norm(),
        projector.fbp(case.y, "hann").clip(0),
        0,
        setting,
    )


def _prepare_sigpy(case, step):
    """Build SigPy's L1WaveletRecon with an orthogonal transform and no penalty on the approximation band."""
    import pywt
    import sigpy
    import sigpy.mri

    shape = case.mask.shape
    A = sigpy.mri.linop.Sense(case.maps, weights=case.mask.astype(np.float32))

    class DetailThresholding(sigpy.prox.Prox):
        def _prox(self, alpha, x):
            approximation, *details = pywt.wavedec2(x, "sym8", "periodization", case.levels)
            thresholded = [
                tuple(sigpy.soft_thresh(w * alpha, band) for band in level) for w, level in zip(case.weights, details)
            ]
            return pywt.waverec2([approximation, *thresholded], "sym8", "periodization")

    def run(iteration_count):
        options = {"proxg": DetailThresholding(shape), "alpha": step, "max_iter": iteration_count, "show_pbar": False}
        return sigpy.app.LinearLeastSquares(A, case.y, x=A.H(case.y), **options).run()

    return run


def _fill_nearest(case):
    return case.y[tuple(scipy.ndimage.distance_transform_edt(~case.known, None, False, True))]


def _prepare_pyproximal_inpainting(case, penalty):
    known = case.known.astype(np.float32)
    y = case.y
    return prepare_pyproximal_tv(lambda x, tau: (x + tau * y) / (1 + tau * known), _fill_nearest(case), case, penalty)


def _prepare_deepinv_inpainting(case, penalty):
    import deepinv
    import torch

    physics = deepinv.physics.Inpainting((1, *case.y.shape), torch.tensor(case.known, dtype=torch.float32)[None])
    return prepare_deepinv_tv(physics, _fill_nearest(case), case, penalty)


def _upsample_bilinear(case):
    return scipy.ndimage.map_coordinates(case.y, np.indices(case.blur.y.shape) / case.factor, order=1, mode="nearest")


def _prepare_pyproximal_upscaling(case, penalty):
    """PyProximal has no prox for this data term, so supply the exact one from Woodbury's identity."""
    factor = case.factor
    shape = case.blur.y.shape
    response = case.blur.frequency_response.astype(np.complex64)
    gram_spectrum = scipy.fft.rfft2(scipy.fft.irfft2(abs(response) ** 2, shape)[::factor, ::factor]).real
    zero_filled = np.zeros(shape, np.float32)

    def prox(x, tau):
        residual = case.y - scipy.fft.irfft2(response * scipy.fft.rfft2(x), shape)[::factor, ::factor]
        zero_filled[::factor, ::factor] = scipy.fft.irfft2(
            scipy.fft.rfft2(residual) / (1 / tau + gram_spectrum), case.y.shape
        )
        return x + scipy.fft.irfft2(response.conj() * scipy.fft.rfft2(zero_filled), shape)

    return prepare_pyproximal_tv(prox, _upsample_bilinear(case), case, penalty)


def _prepare_pyproximal_stacked(case, penalty):
    """Use only PyProximal's components: the decimated blur is a PyLops operator, stacked on the gradient."""
    factor = case.factor
    shape = case.blur.y.shape
    response = case.blur.frequency_response.astype(np.complex64)
    zero_filled = np.zeros(shape, np.float32)

    def adjoint(y):
        zero_filled[::factor, ::factor] = y
        return scipy.fft.irfft2(response.conj() * scipy.fft.rfft2(zero_filled), shape)

    def forward(x):
        return scipy.fft.irfft2(response * scipy.fft.rfft2(x), shape)[::factor, ::factor]

    return _prepare_stacked_primal_dual(
        case, (forward, adjoint), 1 / factor, _upsample_bilinear(case), -np.inf, (penalty, 1)
    )


def _prepare_deepinv_upscaling(case, penalty):
    import deepinv
    import torch

    psf = torch.tensor(case.psf, dtype=torch.float32)[None, None]
    physics = deepinv.physics.Downsampling((1, *case.blur.y.shape), psf, case.factor, padding="circular")
    return prepare_deepinv_tv(physics, _upsample_bilinear(case), case, penalty)


# Dual steps are multiples of the weight.
CT_PEERS = [Peer("ASTRA with PyProximal", _prepare_astra_pyproximal, ((10, 1), (30, 1), (4, 2)))]
MRI_PEERS = [Peer("SigPy, given the step", _prepare_sigpy, (1.0,)), Peer("SigPy, finding it", _prepare_sigpy)]
INPAINTING_PEERS = [
    Peer("PyProximal", _prepare_pyproximal_inpainting, (10, 20, 5)),
    Peer("DeepInverse", _prepare_deepinv_inpainting, (10, 20, 5)),
]
UPSCALING_PEERS = [
    Peer("PyProximal", _prepare_pyproximal_stacked, (20,)),
    Peer("PyProximal, given an exact prox", _prepare_pyproximal_upscaling, (20, 10, 40)),
    Peer("DeepInverse", _prepare_deepinv_upscaling, (20,)),
]
