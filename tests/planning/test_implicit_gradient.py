"""Implicit and unrolled gradients of solutions, compared with finite differences."""

import numpy as np
import pytest
import torch
from oracles import check_gradients

import resolvent as rv
from resolvent.imaging.phantom import ring_of_coils
from resolvent.planning.planner import SCHEMES

RNG = np.random.default_rng(5)
A = RNG.normal(size=(12, 8))
L = RNG.normal(size=(5, 8))
Y = RNG.normal(size=12)
IMAGE = np.eye(6)[:, [0, 0, 0, 3, 3, 3]] + 0.3 * RNG.normal(size=(6, 6))
FILTERS = 0.2 * RNG.normal(size=(3, 1, 2, 2))
PSF = rv.motion_psf(2, 30)
BLUR = rv.Convolution(PSF + 0.3 * (PSF.max() == PSF), (6, 6))
ANGLES = np.arange(9) / 3
RADON = rv.Radon((6, 6), ANGLES)
COIL_MAPS = ring_of_coils(6, 3).astype(complex)
ROW_MASK = np.arange(6) != 1
TOL = 1e-12
GRADIENT_MODES = "implicit", "unrolled"


def find_minimiser(problem, **options):
    return rv.solve(problem, tol=TOL, **options).x


def to_numpy_unless_tracked(x):
    return x if x.requires_grad else x.numpy()


def extract_spikes(y, weight):
    smooth, spikes = rv.unknowns(12, 12)
    smoothness_penalty = rv.SquaredL2() @ (rv.Gradient(12) @ smooth)
    return find_minimiser(rv.SquaredL2(y) @ (smooth + spikes) + smoothness_penalty + weight * rv.L1() @ spikes)[1]


# Each case is a function that returns a solution, followed by the arguments to differentiate; `w` is a weight.
CASES = {
    "one prox": (lambda y, w: find_minimiser(rv.SquaredL2(y) + w * rv.L1()), Y, 0.4),
    "lasso": (lambda y, w, A: find_minimiser(rv.SquaredL2(y) @ A + w * rv.L1()), Y, 1.0, A),
    "data weight": (lambda y, w: find_minimiser(w * rv.SquaredL2(y) @ A + rv.L1() @ L), Y, 1.0),
    "ridge": (
        lambda w, weights: find_minimiser(rv.SquaredL2(Y, weights=weights) @ A + w * rv.SquaredL2()),
        0.5,
        np.ones(12),
    ),
    "analysis": (lambda A, L: find_minimiser(rv.SquaredL2(Y) @ A + 0.5 * rv.L1() @ L + rv.NonNegative()), A, L),
    "logistic": (lambda w, A: find_minimiser(rv.Logistic(np.sign(Y)) @ A + w * rv.L1()), 0.5, A),
    "constraint": (lambda y: find_minimiser(rv.L1() + rv.L2Ball(2.8, y) @ A), Y),
    "1d tv": (lambda y, w: find_minimiser(rv.SquaredL2(y) + w * rv.TV()), Y, 0.4),
    "complex": (lambda y, w: find_minimiser(rv.SquaredL2(y) @ rv.Fourier(12) + w * rv.L1()), Y + 1j * Y[::-1], 0.4),
    "low rank": (lambda y, w: find_minimiser(rv.Huber(y) + w * rv.Nuclear()), IMAGE, 0.7),
    "two unknowns": (extract_spikes, Y, 0.4),
    "nonconvex": (lambda y, w: find_minimiser(rv.Cauchy(y, 2) @ A + w * rv.LogSum()), Y, 0.2),
    "reweighted l1": (lambda y, w: find_minimiser(rv.SquaredL2(y) @ A + w * rv.LogSum() @ L[:3]), Y, 0.5),
    "invex tv": (lambda y, w: find_minimiser(rv.SquaredL2(y) + w * rv.TV(profile=rv.LogSum())), IMAGE, 0.1),
    "psf": (
        lambda psf: find_minimiser(rv.SquaredL2(IMAGE) @ rv.Convolution(psf, (6, 6), "reflect") + 0.1 * rv.TV()),
        np.outer([0.2, 1, 0.2], [0.2, 1, 0.2]),
    ),
    "unmatched adjoint": (
        lambda y, w: find_minimiser(rv.SquaredL2(y) @ rv.as_operator(A).with_adjoint(A.T + 0.02) + w * rv.L1()),
        Y,
        0.5,
    ),
    "tikhonov": (lambda y, w, A: rv.tikhonov(A, y, w).x, Y, 0.5, A),
    "denoise": (lambda y, w: rv.denoise(y, weight=w, tol=TOL).x, IMAGE, 0.15),
    "deblur": (
        lambda y, w, background: rv.deblur(y, PSF, weight=w, background=background, nonnegative=True, tol=TOL).x,
        IMAGE,
        0.1,
        0.0,
    ),
    "inpaint": (lambda y, w: rv.inpaint(y, np.eye(6)[::-1] == 0, weight=w, tol=TOL).x, IMAGE, 0.15),
    "upscale": (lambda y, w: rv.upscale(y, 2, weight=w, prior=rv.HuberTV(delta=0.3), tol=TOL).x, IMAGE[:3, :4], 0.1),
    "ct": (lambda y, w: rv.ct(y, ANGLES, 2.5, weight=w, wide=False, tol=TOL).x, RADON(IMAGE), 0.2),
    "ct from counts": (
        lambda y: rv.ct(y, ANGLES, 2.5, flat=9, dark=1, weight=0.05, wide=False, tol=TOL).x,
        1 + 8 * np.exp(-RADON(abs(IMAGE)) / 3),
    ),
    "mri": (lambda y, w: rv.mri(y, ROW_MASK, COIL_MAPS, weight=w, tol=TOL).x, rv.Sense(COIL_MAPS)(IMAGE), 0.1),
}


@pytest.mark.parametrize("name", CASES)
def test_implicit_gradients(name):
    compute_solution, *arguments = CASES[name]
    check_gradients(compute_solution, arguments, step=1e-4, rel=5e-3)


@pytest.mark.parametrize("name", ["lasso", "1d tv", "tikhonov"])
def test_implicit_gradients_on_all_devices(name, device):
    compute_solution, *arguments = CASES[name]
    check_gradients(compute_solution, arguments, step=1e-4, rel=5e-3, to_tensor=device)


@pytest.mark.parametrize("gradient", GRADIENT_MODES)
@pytest.mark.parametrize("method", sorted(SCHEMES.keys() - {"gradient", "dual-forward-backward", "proximal-point"}))
def test_gradient_modes_of_all_methods(method, gradient):
    def solve_lasso(y, weight):
        return find_minimiser(rv.SquaredL2(y) @ A + weight * rv.L1(), method=method, gradient=gradient)

    if (method, gradient) == ("newton", "unrolled"):
        with pytest.raises(ValueError, match="cannot be unrolled"):
            solve_lasso(Y, torch.ones((), requires_grad=True))
    else:
        check_gradients(solve_lasso, (Y, 1.0), step=1e-3, rel=5e-3)


@pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")
def test_unrolling_differentiates_a_truncated_run():
    def run_four_steps(y, weight, x0):
        problem = rv.SquaredL2(y) @ A + weight * rv.L1()
        return find_minimiser(problem, x0=x0, method="fista", max_iter=4, gradient="unrolled")

    check_gradients(run_four_steps, (Y, 1.0, A[0]), rel=1e-6)


class SoftplusPrior(rv.Function):
    """A one-layer network as the prior, which declares no Lipschitz constant for its gradient."""

    def __init__(self, weights):
        self.layer_weights = weights

    def _value(self, x):
        return float(torch.nn.functional.softplus(self.layer_weights @ x).sum().detach())

    def _grad(self, x):
        return self.layer_weights.T @ torch.sigmoid(self.layer_weights @ x)


@pytest.mark.parametrize("extra_term", [rv.NonNegative(), 0.2 * rv.TV()], ids=repr)
def test_parameters_of_a_custom_function_and_operator(extra_term):
    def compute_solution(layer_weights, matrix):
        matrix = torch.as_tensor(matrix)
        operator = rv.Operator(lambda x: matrix @ x, lambda y: matrix.T @ y, 8, 12)
        prior = SoftplusPrior(torch.as_tensor(layer_weights))
        return to_numpy_unless_tracked(find_minimiser(rv.SquaredL2(torch.tensor(Y)) @ operator + prior + extra_term))

    check_gradients(compute_solution, (L, A), step=1e-3, rel=5e-3)


class ResidualDenoiser(torch.nn.Module):
    def __init__(self, filters):
        super().__init__()
        self.filters = filters

    def forward(self, x):
        return x - torch.conv_transpose2d(torch.conv2d(x, self.filters).tanh(), self.filters)


PLUG_AND_PLAY_CALLS = {
    "douglas-rachford": lambda y, D, **options: rv.solve(rv.SquaredL2(y) @ BLUR, denoiser=D, **options),
    "forward-backward": lambda y, D, **options: rv.solve(
        rv.SquaredL2(y) @ BLUR, denoiser=D, method="forward-backward", **options
    ),
    "admm": lambda y, D, **options: rv.solve(rv.Huber(y, 0.2) @ BLUR + rv.NonNegative(), denoiser=D, **options),
    "imaging task": lambda y, D, **options: rv.denoise(y, prior=D, weight=1.0, **options),
}


@pytest.mark.parametrize("gradient", GRADIENT_MODES)
@pytest.mark.parametrize("name", PLUG_AND_PLAY_CALLS)
def test_parameters_of_a_denoiser(name, gradient):
    def compute_solution(y, filters):
        denoiser = rv.Denoiser(ResidualDenoiser(torch.as_tensor(filters)), firmly_nonexpansive=True)
        result = PLUG_AND_PLAY_CALLS[name](torch.as_tensor(y), denoiser, tol=1e-8, gradient=gradient)
        return to_numpy_unless_tracked(result.x)

    check_gradients(compute_solution, (IMAGE, FILTERS), step=1e-4, rel=5e-3)


def test_module_parameters_are_differentiated_when_the_data_are_not():
    module = ResidualDenoiser(torch.nn.Parameter(torch.tensor(FILTERS, dtype=torch.float32)))
    problem = rv.SquaredL2(torch.tensor(IMAGE, dtype=torch.float32)) @ BLUR
    denoiser = rv.Denoiser(module, firmly_nonexpansive=True)
    implicit_gradient, unrolled_gradient = (
        torch.autograd.grad(rv.solve(problem, denoiser=denoiser, gradient=mode).x[2, 2], module.filters)[0]
        for mode in GRADIENT_MODES
    )
    assert implicit_gradient.any()
    assert torch.allclose(implicit_gradient, unrolled_gradient, atol=2e-3)


@pytest.mark.parametrize("gradient", GRADIENT_MODES)
def test_fixed_point_of_a_network_layer(gradient):
    def compute_fixed_point(weights, bias):
        weights = torch.as_tensor(weights)
        bias = torch.as_tensor(bias)
        result = rv.fixed_point(lambda x: torch.tanh(weights @ x + bias), 0 * bias.detach(), tol=TOL, gradient=gradient)
        return to_numpy_unless_tracked(result.x)

    check_gradients(compute_fixed_point, (A[:8] / 6, Y[:8]))


def count_steps_and_saved_tensors(gradient, tol):
    saved_shapes = []

    def pack_tensor(x):
        saved_shapes.append(x.shape)
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda x: x):
        result = rv.denoise(torch.tensor(IMAGE, requires_grad=True), weight=0.15, tol=tol, gradient=gradient)
    return result.iterations, len(saved_shapes)


def test_implicit_graph_size_is_independent_of_the_step_count():
    coarse_step_count, coarse_tensor_count = count_steps_and_saved_tensors("implicit", 1e-2)
    fine_step_count, fine_tensor_count = count_steps_and_saved_tensors("implicit", 1e-10)
    _, unrolled_tensor_count = count_steps_and_saved_tensors("unrolled", 1e-2)
    assert fine_step_count > 3 * coarse_step_count
    assert fine_tensor_count == coarse_tensor_count
    assert coarse_tensor_count < unrolled_tensor_count / 4


def test_tracking_changes_neither_the_result_nor_its_precision():
    y = IMAGE.astype(np.float32)
    weight = torch.tensor([0.15], dtype=torch.float64, requires_grad=True)
    untracked = rv.denoise(y, weight=0.15)
    tracked = rv.denoise(y, weight=weight)
    assert np.array_equal(tracked.x.detach(), untracked.x)
    assert tracked.weight == 0.15
    assert tracked.method == untracked.method
    assert tracked.x.dtype == torch.float32
    (1e-30 * tracked.x[0, 0]).backward()
    assert weight.grad.item() != 0
    with torch.no_grad():
        assert not rv.denoise(y, weight=weight).x.requires_grad


def test_second_derivative_is_rejected():
    weight = torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient of its own"):
        torch.autograd.grad(find_minimiser(rv.SquaredL2(Y) + weight * rv.L1()).sum(), weight, create_graph=True)


def test_unknown_gradient_mode_is_rejected():
    with pytest.raises(ValueError, match="gradient must be"):
        rv.solve(rv.SquaredL2(Y) + torch.ones((), requires_grad=True) * rv.L1(), gradient="adjoint")


def test_weight_modified_in_place_is_rejected():
    weight = torch.ones((), requires_grad=True)
    problem = rv.SquaredL2(Y) + weight * rv.L1()
    with torch.no_grad():
        weight -= 0.1
    with pytest.raises(ValueError, match="weight of L1 has changed in place"):
        rv.solve(problem)


def test_tracked_psf_is_rejected_by_deblur():
    with pytest.raises(ValueError, match="no gradient is taken with respect to the PSF"):
        rv.deblur(IMAGE, torch.ones(3, 3, requires_grad=True))


def test_negative_or_non_scalar_tensor_weight_is_rejected():
    with pytest.raises(ValueError, match="at least 0"):
        -torch.ones((), requires_grad=True) * rv.L1()
    with pytest.raises(TypeError, match="one weight per entry"):
        torch.ones(3) * rv.L1()


def test_constants_cached_in_inference_mode_support_autograd(simulated, rng):
    operator = rv.DCT((7, 3)) @ rv.Convolution(PSF, (7, 3), "reflect")
    x = simulated(rng.normal(size=(7, 3)))
    with torch.inference_mode():
        operator(x.clone())
    operator(x.requires_grad_()).sum().backward()
    assert np.allclose(simulated.to_numpy(x.grad), operator.H(np.ones((7, 3))))


def test_zero_weight_has_a_one_sided_gradient(rng):
    y = rng.normal(size=(33, 34))
    weight = torch.zeros((), requires_grad=True)
    rv.denoise(y, weight=weight, tol=TOL).x[3, 3].backward()
    forward_difference = (rv.denoise(y, weight=1e-4, tol=TOL).x - y)[3, 3] / 1e-4
    assert weight.grad.item() == pytest.approx(forward_difference, abs=1e-3)


def test_non_unique_solution_warns_in_backward():
    y = torch.tensor([0.0, 1.0], dtype=torch.float64, requires_grad=True)
    x = find_minimiser(rv.SquaredL2(y[1:]) @ np.ones((1, 2)) + rv.Box(-5, 5), max_iter=200)
    with pytest.warns(rv.ConvergenceWarning, match="may not be unique"):
        x[0].backward()
