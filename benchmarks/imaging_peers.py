"""TV denoising and periodic TV deblurring in other libraries, with exactly Resolvent's objective."""

import numpy as np

from benchmarks.harness import Peer


def _prepare_skimage(case, _):
    from skimage.restoration import denoise_tv_chambolle

    return lambda iteration_count: denoise_tv_chambolle(case.y, case.weight, eps=0, max_num_iter=iteration_count)


def _prepare_pyproximal_prox(case, _):
    import pyproximal

    def run(iteration_count):
        return pyproximal.TV(case.y.shape, sigma=case.weight, niter=iteration_count, rtol=0).prox(case.y.ravel(), 1.0)

    return run


def _prepare_deepinv_denoiser(case, tau):
    import deepinv
    import torch

    y = torch.tensor(case.y)[None, None]
    return lambda iteration_count: deepinv.models.TVDenoiser(tau=tau, n_it_max=iteration_count, crit=0)(y, case.weight)


def _prepare_scico_admm(case, penalty):
    import jax
    import scico.numpy as snp
    from scico import functional, linop, loss
    from scico.optimize.admm import ADMM, CircularConvolveSolver

    y = snp.array(case.y)
    origin = tuple(size // 2 for size in case.psf.shape)
    interior_mask = np.ones((2, *y.shape), np.float32)
    interior_mask[0, -1] = interior_mask[1, :, -1] = 0

    class NonPeriodicL21Norm(functional.L21Norm):
        """SCICO's FFT solver requires periodic differences, so the wrap-around differences are not penalised."""

        def prox(self, v, lam=1.0, **options):
            return super().prox(v * interior_mask, lam) + v * (1 - interior_mask)

    norm = NonPeriodicL21Norm()
    norm.prox = jax.jit(norm.prox)
    blur = linop.CircularConvolve(snp.array(case.psf.astype(np.float32)), y.shape, h_center=origin)
    differences = linop.FiniteDifference(y.shape, circular=True)
    solver = ADMM(
        f=loss.SquaredL2Loss(y=y, A=blur),
        g_list=[case.weight * norm],
        C_list=[differences],
        rho_list=[penalty * case.weight],
        alpha=1.8,
        x0=y,
        subproblem_solver=CircularConvolveSolver(),
    )
    initial_state = list(solver.z_list), list(solver.u_list)

    def run(iteration_count):
        solver.x = y
        solver.z_list = list(initial_state[0])
        solver.u_list = list(initial_state[1])
        for _ in range(iteration_count):
            solver.step()
        return solver.x.block_until_ready()

    return run


def prepare_pyproximal_tv(data_prox, x0, case, penalty):
    """Build PyProximal's Chambolle-Pock from `data_prox`, the exact prox of the data term."""
    import pylops
    import pyproximal

    shape = x0.shape

    class DataTerm(pyproximal.ProxOperator):
        def __call__(self, x):
            return 0.0

        def prox(self, x, tau):
            return data_prox(x.reshape(shape), np.float32(tau)).ravel()

    gradient = pylops.Gradient(shape, kind="forward", dtype="float32")
    sigma = penalty * case.weight
    terms = DataTerm(), pyproximal.L21(ndim=2, sigma=case.weight), gradient, x0.ravel()
    return lambda iteration_count: pyproximal.optimization.primaldual.PrimalDual(
        *terms, 0.99 / (8 * sigma), sigma, niter=iteration_count
    )


def _prepare_pyproximal_primal_dual(case, penalty):
    import scipy.fft

    response = case.frequency_response.astype(np.complex64)
    adjoint_spectrum = response.conj() * scipy.fft.rfft2(case.y)
    squared_response = abs(response) ** 2

    def prox(x, tau):
        return scipy.fft.irfft2((scipy.fft.rfft2(x) + tau * adjoint_spectrum) / (1 + tau * squared_response), x.shape)

    return prepare_pyproximal_tv(prox, case.y, case, penalty)


def as_batch(array, case):
    import torch

    return torch.tensor(array, dtype=torch.float32, device=case.device)[None, None]


def create_deepinv_blur(case):
    import deepinv

    return deepinv.physics.BlurFFT((1, *case.y.shape), as_batch(case.psf, case), device=case.device)


def _prepare_deepinv_primal_dual(case, penalty):
    return prepare_deepinv_tv(create_deepinv_blur(case), case.y, case, penalty)


def prepare_deepinv_tv(physics, x0, case, penalty):
    """Build Chambolle-Pock from DeepInverse's data prox and TV operators."""
    import deepinv

    y = as_batch(case.y, case)
    x0 = as_batch(x0, case)
    tv = deepinv.models.TVDenoiser()
    sigma = penalty * case.weight
    weight = y.new_tensor(case.weight)

    def run(iteration_count):
        x = x0
        dual = x0.new_zeros(*x0.shape, 2)
        tau = 0.99 / (8 * sigma)
        for _ in range(iteration_count):
            x_next = physics.prox_l2(x - tau * tv.nabla_adjoint(dual), y, tau)
            dual = tv.prox_sigma_g_conj(dual + sigma * tv.nabla(2 * x_next - x), weight)
            x = x_next
        return x.cpu()

    return run


def _prepare_pyproximal_fista(case, inner_iterations):
    import pylops
    import pyproximal

    def apply_blur(x, response):
        return np.fft.irfft2(response * np.fft.rfft2(x.reshape(case.y.shape)), case.y.shape).ravel()

    size = case.y.size
    response = case.frequency_response
    operator = pylops.FunctionOperator(
        lambda x: apply_blur(x, response), lambda x: apply_blur(x, response.conj()), size, size
    )
    terms = (
        pyproximal.L2(Op=operator, b=case.y.ravel()),
        pyproximal.TV(case.y.shape, case.weight, inner_iterations, rtol=0),
    )
    solve = pyproximal.optimization.primal.ProximalGradient
    return lambda iteration_count: solve(*terms, case.y.ravel(), tau=1.0, niter=iteration_count, acceleration="fista")


def _prepare_deepinv_fista(case, inner_iterations):
    import deepinv

    y = as_batch(case.y, case)
    physics = create_deepinv_blur(case)

    def run(iteration_count):
        prior = deepinv.optim.TVPrior(def_crit=0, n_it_max=inner_iterations)
        return deepinv.optim.FISTA(deepinv.optim.L2(), prior, case.weight, stepsize=1.0, max_iter=iteration_count)(
            y, physics
        ).cpu()

    return run


DENOISING_PEERS = [
    Peer("scikit-image", _prepare_skimage),
    Peer("PyProximal", _prepare_pyproximal_prox),
    Peer("DeepInverse", _prepare_deepinv_denoiser, (0.01, 0.03, 0.1)),
]
# Penalties and dual steps are multiples of the weight. FISTA's setting is its number of inner iterations.
DEBLURRING_PEERS = [
    Peer("SCICO", _prepare_scico_admm, (40, 20, 80, 10)),
    Peer("PyProximal primal-dual", _prepare_pyproximal_primal_dual, (20, 10, 40)),
    Peer("DeepInverse primal-dual", _prepare_deepinv_primal_dual, (20, 10, 40)),
    Peer("PyProximal FISTA", _prepare_pyproximal_fista, (5, 20)),
    Peer("DeepInverse FISTA", _prepare_deepinv_fista, (5, 20)),
]
