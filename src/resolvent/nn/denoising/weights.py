"""Saving and loading of denoisers as safetensors files, including those shipped with the package."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from resolvent.io.atomic import require_writable
from resolvent.nn.denoising.networks.adaptive import AdaptiveRidge
from resolvent.nn.denoising.networks.base import DenoisingNetwork
from resolvent.nn.denoising.networks.convolutional import DnCNN, SimpleCNN
from resolvent.nn.denoising.networks.ridge import ConvexRidge
from resolvent.nn.tensor_files import TensorFormat, read_tensors, report_corruption

_FORMAT = TensorFormat("resolvent.denoiser", 1)
NETWORKS: dict[str, type[DenoisingNetwork]] = {
    network.kind: network for network in (AdaptiveRidge, ConvexRidge, SimpleCNN, DnCNN)
}
SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")


def save_denoiser(
    network: DenoisingNetwork, path: str | os.PathLike[str], recipe: dict[str, Any] | None = None
) -> None:
    """Write a denoiser's weights, architecture, noise level and certificate to a safetensors file.

    Parameters
    ----------
    network : DenoisingNetwork
        An `AdaptiveRidge`, `ConvexRidge`, `SimpleCNN` or `DnCNN`, without parametrised layers.
    path : str or path-like
        Output file. It is written atomically.
    recipe : dict, optional
        JSON-serialisable description of the training, stored in the metadata.

    Raises
    ------
    TypeError
        If `network` is of another class, including a subclass.
    ValueError
        If `network` has parametrised layers.

    Examples
    --------
    >>> import tempfile
    >>> import resolvent as rv
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     rv.nn.save_denoiser(rv.nn.SimpleCNN(width=4), f"{directory}/small.safetensors")
    ...     rv.nn.load_denoiser(f"{directory}/small.safetensors").arguments
    {'channels': 1, 'depth': 4, 'width': 4}
    """
    if type(network) not in NETWORKS.values():
        names = ", ".join(network_class.__name__ for network_class in NETWORKS.values())
        raise TypeError(f"network must be one of {names} to be saved as a denoiser, got {type(network).__name__}")
    if any(map(parametrize.is_parametrized, network.modules())):
        raise ValueError("the network has parametrised layers: call eval(), then remove_parametrizations on each")
    require_writable([Path(path)], [])
    metadata = {
        "network": network.kind,
        "arguments": json.dumps(network.arguments),
        "noise": repr(network.noise),
        "certificate": str(network.certificate),
        "evidence": json.dumps(network.evidence),
        "recipe": json.dumps(recipe),
    }
    _FORMAT.write_file(Path(path), network.state_dict(), metadata)


def _estimate_min_weight_count(
    channels: int = 1, depth: int = 1, width: int = 1, filters: int = 0, size: int = 1, **_: bool
) -> int:
    """Return a lower bound on the number of weights of any architecture, tight to within a small factor.

    Comparing it with the contents of a file ensures that building the network costs no more than reading the file.
    """
    hidden_count = width * (channels + filters + max(depth - 2, 0) * width) if depth > 1 else 0
    return hidden_count + channels * (channels * (depth == 1 and not filters) + filters * size**2)


def _resolve_path(source: str | os.PathLike[str], channels: int) -> Path:
    """Return the file of a shipped denoiser's name, or `source` itself if it is a path."""
    names = sorted(path.stem for path in SHIPPED_DIRECTORY.glob("*.safetensors"))
    if source in names:
        name = f"{source}-colour" if channels == 3 and f"{source}-colour" in names else source
        return SHIPPED_DIRECTORY / f"{name}.safetensors"
    if isinstance(source, str) and not Path(source).suffix and not Path(source).exists():
        raise ValueError(f"the denoiser must be one of {', '.join(map(repr, names))} or a file, not {source!r}")
    return Path(source)


def load_denoiser(name_or_path: str | os.PathLike[str], channels: int = 1) -> DenoisingNetwork:
    """Load a shipped denoiser, or one written by `train` or `save_denoiser`.

    Parameters
    ----------
    name_or_path : str or path-like
        "learned", "certified", "realsn", "learned-colour", "certified-colour", or the path of a safetensors file.
    channels : int, default 1
        With 3, a name selects the colour variant of that network, if there is one.

    Returns
    -------
    DenoisingNetwork
        The network on the CPU, in evaluation mode and with frozen weights.

    Raises
    ------
    ValueError
        If the name is unknown, or the file is damaged or not a denoiser.

    Examples
    --------
    >>> import resolvent as rv
    >>> print(rv.nn.load_denoiser("certified").certificate)
    firmly nonexpansive (proved)
    """
    path = _resolve_path(name_or_path, channels)
    tensors, metadata = read_tensors(path)
    if not _FORMAT.matches_metadata(path, metadata):
        raise ValueError(
            f"{path} is a safetensors file, but not a denoiser from `resolvent train` or rv.nn.save_denoiser; "
            "load other weights into their own module, and pass that as the denoiser"
        )
    with report_corruption(path):
        arguments = json.loads(metadata["arguments"])
        if _estimate_min_weight_count(**arguments) > sum(tensor.numel() for tensor in tensors.values()):
            raise ValueError(f"its metadata declares a larger network than the file contains: {arguments}")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("its weights contain NaN or infinity")
        with torch.random.fork_rng([]):
            network = NETWORKS[metadata["network"]](**arguments, noise=float(metadata["noise"]))
        network.load_state_dict(tensors)
        evidence = json.loads(metadata["evidence"])
        network.evidence = evidence and (str(evidence[0]), float(evidence[1]))
    network.title = path.stem
    return network.eval().requires_grad_(False)
