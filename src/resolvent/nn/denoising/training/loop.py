"""`train`: training of a denoiser on directories of images."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from resolvent.backend.cuda.devices import to_device
from resolvent.io.atomic import require_writable
from resolvent.nn.denoising.audit import audit
from resolvent.nn.denoising.networks.base import DenoisingNetwork
from resolvent.nn.denoising.networks.ridge import RidgeNetwork
from resolvent.nn.denoising.training.checkpoint import TrainingCheckpoint
from resolvent.nn.denoising.training.config import TrainingConfig
from resolvent.nn.denoising.training.dataset import PatchDataset
from resolvent.nn.denoising.training.losses import compute_equilibrium_loss, compute_one_pass_loss
from resolvent.nn.denoising.training.optimiser import Optimiser
from resolvent.nn.denoising.training.simulation import simulate_problems
from resolvent.nn.denoising.weights import load_denoiser, save_denoiser
from resolvent.nn.lipschitz.real_sn import real_spectral_norm

SECONDS_BETWEEN_SAVES = 30.0
_AUDIT_IMAGE_COUNT = 16
_AUDIT_IMAGE_SIDE = 128


def train(
    folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    start: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    callback: Callable[[int, int, float], None] | None = None,
    method: str = "jacobian",
    network: str | None = None,
    steps: int = 6000,
    depth: int | None = None,
    width: int | None = None,
    filters: int | None = None,
    size: int | None = None,
    noise: float | None = None,
    bound: float = 0.9,
    penalty: float | None = None,
    patch: int = 48,
    batch: int = 6,
    rate: float | None = None,
    grey: bool = False,
    bfloat16: bool = False,
    seed: int = 0,
) -> DenoisingNetwork:
    """Train a denoiser on noise-free images, and write it to a file.

    Until training ends, its state is saved every 30 seconds in the file `output` + ".checkpoint". After an
    interruption, the same call resumes from that file and produces the same weights as an uninterrupted run.

    Parameters
    ----------
    folders : path-like or sequence of path-like
        Directories of training images. Each plane of a stack counts as one image.
    output : str or path-like
        The denoiser file to write. Its suffix must be ".safetensors".
    start : str or path-like, optional
        Name or file of a denoiser to fine-tune. It determines the architecture. Default: random weights.
    device : str, default "cpu"
        PyTorch device on which to train.
    callback : callable, optional
        Called after every step as ``callback(completed_steps, total_steps, error)``.
    method : {"jacobian", "realsn", "convex", "plain"}, default "jacobian"
        How the Lipschitz property is enforced: by a Jacobian penalty, by real spectral normalisation, by the
        architecture, or not at all.
    network : {"adaptive", "ridge", "dncnn", "simplecnn"}, optional
        Architecture. Default: "adaptive", "simplecnn", "ridge" and "dncnn" for the four methods, respectively.
    steps : int, default 6000
        Number of optimiser steps.
    depth : int, optional
        Number of convolutions; not for "ridge". Default: that of the architecture.
    width : int, optional
        Number of hidden channels; not for "ridge". Default: 64.
    filters : int, optional
        Number of filters of "adaptive" (default 32) or "ridge" (default 12).
    size : int, optional
        Side length of those filters, in pixels. Default: 5 for "adaptive", and 7 for "ridge".
    noise : float, optional
        For "dncnn" and "simplecnn": standard deviation of the training noise, on values in [0, 1]. Default: 0.04.
        The other architectures are trained on simulated problems with noise levels from 0.002 to 0.12.
    bound : float, default 0.9
        For "realsn": Lipschitz constant of the residual.
    penalty : float, optional
        Weight of the Jacobian penalty. Default: 1 for "jacobian", and no penalty for the other methods.
    patch : int, default 48
        Side length of the training patches, in pixels; at least 16.
    batch : int, default 6
        Number of patches per step.
    rate : float, optional
        Peak learning rate. Default: 0.02 for "adaptive" and "ridge", otherwise 0.005; a quarter of that with `start`.
    grey : bool, default False
        Whether to convert colour images to greyscale.
    bfloat16 : bool, default False
        Whether to use mixed precision, which is faster on processors that support bfloat16.
    seed : int, default 0
        Seed of the initial weights, the patches and the noise.

    Returns
    -------
    DenoisingNetwork
        The trained network, in evaluation mode and with frozen weights.

    Raises
    ------
    ValueError
        If an option or an image is invalid, the checkpoint belongs to another run, or training diverges.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import resolvent as rv
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/image.npy", np.eye(16))
    ...     network = rv.nn.train(directory, f"{directory}/out.safetensors", method="convex", steps=1, patch=16)
    >>> print(network.certificate)
    firmly nonexpansive (proved)
    """
    config = TrainingConfig(
        method=method,
        network=network,
        steps=steps,
        depth=depth,
        width=width,
        filters=filters,
        size=size,
        noise=noise,
        bound=bound,
        penalty=penalty,
        patch=patch,
        batch=batch,
        rate=rate,
        grey=grey,
        bfloat16=bfloat16,
        seed=seed,
    ).resolve_defaults(load_denoiser(start).kind if start else None)
    output = Path(output)
    if output.suffix.lower() != ".safetensors":
        raise ValueError(f"the output must end in .safetensors, got {output.name}")
    torch_device = to_device(np.zeros(1, np.float32), device).device
    directories = [Path(folders)] if isinstance(folders, str | os.PathLike) else list(map(Path, folders))
    dataset = PatchDataset(directories, config.patch, config.grey)
    checkpoint_path = Path(f"{output}.checkpoint")
    require_writable([output, checkpoint_path], [*dataset.files, *([Path(start)] if start else [])])

    denoiser = _create_initial_network(config, start, dataset.channels)
    initial_fingerprint = start and denoiser.compute_fingerprint()
    run_identity = asdict(config) | {"pictures": dataset.compute_digest(), "start": initial_fingerprint}
    denoiser.to(torch_device).train().requires_grad_()
    normalised_layers = _add_spectral_normalisation(denoiser, config.bound) if config.method == "realsn" else []
    optimiser = Optimiser(denoiser, config.rate or 0.0, config.steps)
    checkpoint = TrainingCheckpoint(checkpoint_path, run_identity, denoiser, optimiser)
    try:
        _run_training_loop(denoiser, config, dataset, optimiser, checkpoint, callback)
    except KeyboardInterrupt as interruption:
        if checkpoint_path.exists():
            interruption.add_note(f"The same command resumes from {checkpoint_path}.")
        raise

    denoiser.eval().requires_grad_(False)
    for layer in normalised_layers:
        parametrize.remove_parametrizations(layer, "weight")
    if config.method == "jacobian":
        audit_result = audit(denoiser, _select_audit_images(dataset, torch_device), steps=25)
        denoiser.evidence = denoiser.compute_fingerprint(), audit_result.norm
    save_denoiser(denoiser, output, run_identity)
    checkpoint_path.unlink()
    return denoiser


def _create_initial_network(
    config: TrainingConfig, start: str | os.PathLike[str] | None, channels: int
) -> DenoisingNetwork:
    """Load the denoiser `start`, or else draw random weights without changing PyTorch's global random state."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        network = load_denoiser(start, channels) if start else config.build_network(channels)
    if network.channels != channels:
        hint = "; pass grey=True or --grey" if network.channels == 1 else ""
        raise ValueError(f"{start} has {network.channels} channel(s), but the images have {channels}{hint}")
    network.evidence = None
    return network


def _add_spectral_normalisation(network: DenoisingNetwork, bound: float) -> list[nn.Conv2d]:
    """Limit the product of the convolutions' norms to `bound`, and return the parametrised layers."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    for layer in layers:
        # The safety factor prevents rounding of the weights from raising the proved bound above `bound`.
        real_spectral_norm(layer, (0.9999 * bound) ** (1 / len(layers)))
    return layers


def _run_training_loop(
    network: DenoisingNetwork,
    config: TrainingConfig,
    dataset: PatchDataset,
    optimiser: Optimiser,
    checkpoint: TrainingCheckpoint,
    callback: Callable[[int, int, float], None] | None,
) -> None:
    last_save_time = time.monotonic()
    device = next(network.parameters()).device
    for step in range(checkpoint.restore_state(), config.steps):
        # Each step has a separate generator, so a resumed run draws the same numbers as an uninterrupted one.
        rng = np.random.default_rng([config.seed, step])
        clean, mean_gradient = (tensor.to(device) for tensor in dataset.sample_patches(config.batch, rng))
        # Even and odd sizes alternate: polyphase networks must also learn the incomplete block of an odd axis.
        side = config.patch - step % 2
        loss, error = _compute_loss(network, config, clean[..., :side, :side], mean_gradient, rng)
        optimiser.take_step(loss, step)
        if time.monotonic() - last_save_time >= SECONDS_BETWEEN_SAVES or step + 1 == config.steps:
            checkpoint.save_state(step + 1)
            last_save_time = time.monotonic()
        if callback:
            callback(step + 1, config.steps, float(error.detach()))


def _compute_loss(
    network: DenoisingNetwork, config: TrainingConfig, clean: Tensor, mean_gradient: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the loss to minimise, and the error to report."""
    penalty = config.penalty or 0.0
    if isinstance(network, RidgeNetwork):
        problems = simulate_problems(clean, mean_gradient, network, rng)
        return compute_equilibrium_loss(network, problems, penalty, config.bfloat16, rng)
    return compute_one_pass_loss(network, clean, penalty, config.bfloat16, rng)


def _select_audit_images(dataset: PatchDataset, device: torch.device) -> list[Tensor]:
    """Return the top-left crops of training images at evenly spaced indices."""
    stride = max(len(dataset.planes) // _AUDIT_IMAGE_COUNT, 1)
    planes = dataset.planes[::stride][:_AUDIT_IMAGE_COUNT]
    return [torch.from_numpy(plane[:, :_AUDIT_IMAGE_SIDE, :_AUDIT_IMAGE_SIDE].copy()).to(device) for plane in planes]
