"""Compare with DeepInverse on one device. Timing starts with the data on the device and ends with x on the host."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import resolvent as rv
from benchmarks.harness import BenchmarkRunner, Peer, format_duration, print_header, print_row, time_peer
from benchmarks.imaging import Deblurring, Denoising, add_noise, compute_total_variation, load_photograph
from benchmarks.imaging_peers import DEBLURRING_PEERS, as_batch, create_deepinv_blur
from resolvent.backend.cuda.devices import to_device
from resolvent.imaging.phantom import ellipses

VIEW_COUNT = 60


class _OnDevice:
    @cached_property
    def y_on_device(self):
        return to_device(self.y, self.device)

    def solve(self, **options):
        result = self.run_task(self.y_on_device, **options)
        return replace(result, x=result.x.numpy(force=True))


@dataclass
class DeviceDeblurring(_OnDevice, Deblurring):
    device: str

    def run_task(self, y, **options):
        return rv.deblur(y, self.psf, weight=self.weight, boundary="periodic", nonnegative=False, **options)


@dataclass
class DeviceTomography(_OnDevice, Denoising):
    """CT with x ≥ 0. The two projectors differ, so each library has separate data and a separate objective."""

    size: int
    device: str
    uses_deepinv: bool = False

    @cached_property
    def physics(self):
        import deepinv

        return deepinv.physics.Tomography(VIEW_COUNT, self.size, normalize=False, device=self.device)

    @property
    def projector(self):
        return rv.Radon((self.size,) * 2, np.arange(VIEW_COUNT) * np.pi / VIEW_COUNT, int(np.ceil(self.size * 2**0.5)))

    def predict(self, x):
        return self.physics.A(as_batch(x, self))[0, 0].numpy(force=True) if self.uses_deepinv else self.projector(x)

    def compute_objective(self, x):
        x = np.reshape(x, (self.size,) * 2).astype(float)
        return np.sum((self.predict(x) - self.y.astype(float)) ** 2) / 2 + self.weight * compute_total_variation(x)

    def run_task(self, y, **options):
        if not self.uses_deepinv:
            projector = self.projector
            return rv.ct(
                y, projector.angles, projector.center, size=self.size, wide=False, weight=self.weight, **options
            )

        def wrap_batched(apply):
            return lambda x: apply(x.float()[None, None])[0, 0]

        A = rv.Operator(wrap_batched(self.physics.A), wrap_batched(self.physics.A_adjoint), (self.size,) * 2, y.shape)
        problem = rv.SquaredL2(y) @ A + self.weight * rv.TV() + rv.NonNegative()
        return rv.solve(problem, x0=wrap_batched(self.physics.fbp)(y), **options)


def _prepare_deepinv_tomography(case, setting):
    """Build Chambolle-Pock from DeepInverse's projector, filtered back-projection and TV operators."""
    import deepinv

    penalty, balance = setting
    physics = case.physics
    y = as_batch(case.y, case)
    tv = deepinv.models.TVDenoiser()
    squared_norm = float(physics.compute_sqnorm(y.new_ones(1, 1, case.size, case.size), verbose=False))
    sigma = penalty * case.weight
    weight = y.new_tensor(case.weight)
    rho = 8 * sigma * balance / squared_norm
    tau = 0.99 / (8 * sigma * (1 + balance))

    def run(iteration_count):
        x = physics.fbp(y)
        data_dual = 0 * y
        tv_dual = x.new_zeros(*x.shape, 2)
        for _ in range(iteration_count):
            x_next = (x - tau * (physics.A_adjoint(data_dual) + tv.nabla_adjoint(tv_dual))).clamp(min=0)
            extrapolated = 2 * x_next - x
            x = x_next
            data_dual = (data_dual + rho * (physics.A(extrapolated) - y)) / (1 + rho)
            tv_dual = tv.prox_sigma_g_conj(tv_dual + sigma * tv.nabla(extrapolated), weight)
        return x.detach().cpu()

    return run


@dataclass
class PlugAndPlay(DeviceDeblurring):
    """Both libraries use the same network and step. The objective is 1 + the relative distance to the fixed point."""

    fixed_point: np.ndarray | None = None
    tol = 1e-3

    @cached_property
    def network(self):
        return rv.nn.load_denoiser("certified").to(self.device)

    def compute_objective(self, x):
        distance = np.linalg.norm(np.reshape(x, self.y.shape) - self.fixed_point)
        return 1 + distance / np.linalg.norm(self.fixed_point - self.fixed_point.mean())

    def run_task(self, y, **options):
        return rv.solve(rv.SquaredL2(y) @ rv.Convolution(self.psf, y.shape), denoiser=self.network, **options)

    def with_fixed_point(self):
        return replace(self, fixed_point=self.solve(tol=self.tol / 10).x)


def _prepare_deepinv_plug_and_play(case, relaxation):
    import deepinv

    y = as_batch(case.y, case)
    physics = create_deepinv_blur(case)
    denoise = case.network.precompute_forward()
    terms = {"data_fidelity": deepinv.optim.L2(), "prior": deepinv.optim.PnP(lambda x, noise: denoise(x))}
    step = rv.Denoiser(case.network).create_term().step

    def run(iteration_count):
        solver = deepinv.optim.DRS(**terms, stepsize=step, beta=relaxation, max_iter=iteration_count)
        return solver(y, physics).cpu()

    return run


def _print_comparison(job, size, resolvent_timing, peer_timings):
    fastest_peer = min(peer_timings, key=lambda peer: (not peer.reached, peer.seconds))
    prefix = "" if fastest_peer.reached else "over "
    suffix = "" if resolvent_timing.reached else ", MISSED"
    cells = (
        f"{format_duration(resolvent_timing.seconds)}, {resolvent_timing.iterations} steps{suffix}",
        prefix + format_duration(fastest_peer.seconds),
    )
    print_row(job, f"{size}²", *cells, f"{prefix}{fastest_peer.seconds / resolvent_timing.seconds:.1f}x")


def _create_blurred_case(case_class, size, device):
    image = load_photograph("camera", size)
    psf = rv.gaussian_psf(1.6)
    return case_class(add_noise(Deblurring(image, 0, psf).predict(image), 0.01), 1e-3, psf, device)


def _compare_deblurring(runner, size, device):
    peers = [peer for peer in DEBLURRING_PEERS if "DeepInverse" in peer.name]
    return runner.compare_with_peers(_create_blurred_case(DeviceDeblurring, size, device), peers)[1:]


def _compare_plug_and_play(runner, size, device):
    case = _create_blurred_case(PlugAndPlay, size, device)
    case = runner.call_in_process("resolvent", PlugAndPlay.with_fixed_point, case)
    peer = Peer("DeepInverse", _prepare_deepinv_plug_and_play, (1.8, 1.0))
    return runner.compare_with_peers(case, [peer], reference=1.0)[1:]


def _compare_tomography(runner, size, device):
    def create_case(uses_deepinv):
        template = DeviceTomography(None, size / 100, size, device, uses_deepinv)
        sinogram = runner.call_in_process("resolvent", DeviceTomography.predict, template, ellipses(size))
        return replace(template, y=add_noise(sinogram, size / 400))

    _, resolvent_timing, _ = runner.compare_with_peers(create_case(False), [])
    peer = Peer("DeepInverse", _prepare_deepinv_tomography, ((10, 1), (30, 1), (4, 4)))
    peer_case = create_case(True)
    reference = runner.call_in_process("resolvent", type(peer_case).compute_reference, peer_case)
    time_limit = max(runner.max_time_ratio * resolvent_timing.seconds, 0.3)
    return resolvent_timing, [runner.call_in_process(peer.name, time_peer, peer_case, reference, peer, time_limit)]


JOBS = {"deblurring": _compare_deblurring, "ct": _compare_tomography, "plug-and-play": _compare_plug_and_play}


def benchmark_gpu(arguments):
    import torch

    device = to_device(np.zeros(1), arguments.device).device
    print("\nOn", torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    print_header("job", "size", "Resolvent", "DeepInverse", "ratio")
    for job in arguments.forms or JOBS:
        for size in arguments.sizes:
            _print_comparison(job, size, *JOBS[job](BenchmarkRunner(max_time_ratio=30), size, arguments.device))


SUITES = {"gpu": benchmark_gpu}
