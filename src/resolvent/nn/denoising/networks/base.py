"""The base class of the denoising networks: noise level, certificate and use as a plug-and-play term."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from resolvent.backend.arrays import Array
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import Bound, Provenance, select_tightest_bound
from resolvent.planning.plug_and_play.denoiser import (
    BatchLayout,
    adapt_to_arrays,
    get_module_template,
    prepare_batch,
    use_eval_mode,
)
from resolvent.planning.plug_and_play.denoiser_scaling import DenoiserScaling
from resolvent.schemes.plug_and_play import DenoiseFunction, DenoiserBounds, DenoiserTerm

BatchFunction = Callable[[Tensor], Tensor]

TYPICAL_NOISE = 0.01
"""Noise level of a typical blurred image with values in [0, 1]. It sets the default step and centres the training."""


class Certificate(DenoiserBounds):
    """The known Lipschitz properties of a denoising network J.

    `str(certificate)` is the description that denoiser files store and that `resolvent train` prints.

    Parameters
    ----------
    averaged : Bound, optional
        Averagedness constant of J, with its basis. A value of at most 0.5 means that J is firmly nonexpansive.
    residual : Bound, optional
        Lipschitz constant of the residual I − J, with its basis.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.nn.load_denoiser("certified").certificate.firmness
    'proved'
    """

    @classmethod
    def _create_firmly_nonexpansive(cls, basis: Provenance, residual: Bound | None = None) -> "Certificate":
        return cls(Bound(0.5, basis), select_tightest_bound(residual, Bound(1.0, basis)))

    def __str__(self) -> str:
        if self.firmness:
            return f"firmly nonexpansive ({self.firmness})"
        return f"residual Lipschitz constant {self.residual}" if self.residual else "none"


class DenoisingNetwork(nn.Module):
    """Base class of the denoisers that `load_denoiser` and `train` return.

    A network maps a tensor of shape (batch, channels, height, width), with values roughly in [0, 1], to a tensor of
    the same shape. A single-channel network accepts any number of channels and denoises them separately.

    Parameters
    ----------
    channels : int
        Number of image channels.
    noise : float
        Standard deviation of the noise for which the network is built, on values in [0, 1].
    **architecture : int or bool
        Further constructor arguments of the subclass. Integers must be at least 1.

    Attributes
    ----------
    kind : str
        Name of the architecture in denoiser files.
    arguments : dict
        Constructor arguments that, together with `noise`, rebuild the architecture.
    title : str
        Name of the network in messages; for a loaded network, the stem of its file name.
    evidence : tuple of (str, float) or None
        Fingerprint of the audited weights, and the largest ‖∇(2J − I)‖ that the audit found.

    Examples
    --------
    >>> import resolvent as rv
    >>> network = rv.nn.load_denoiser("realsn")
    >>> isinstance(network, rv.nn.DenoisingNetwork), network.kind
    (True, 'simplecnn')
    """

    kind: ClassVar[str]
    strength: ClassVar[DenoiserScaling] = DenoiserScaling()
    is_for_equilibria: ClassVar[bool] = False
    """Whether the network is trained on the fixed point of plug-and-play, which determines the step size."""
    is_adaptive: ClassVar[bool] = False
    """Whether the network has a method `guided`, which adapts it to a guide image."""

    def __init__(self, channels: int, noise: float, **architecture: Any) -> None:
        super().__init__()
        for name, size in {"channels": channels, **architecture}.items():
            if not isinstance(size, bool) and not (isinstance(size, int) and size >= 1):
                raise ValueError(f"{name} must be an integer of at least 1, got {size!r}")
        self.channels = channels
        self.noise = as_positive(noise, "noise")
        self.arguments = {"channels": channels, **architecture}
        self.title = self.kind
        self.evidence: tuple[str, float] | None = None

    def denoise(self, x: Tensor) -> Tensor:
        """Denoise a batch that has exactly the network's number of channels.

        Parameters
        ----------
        x : torch.Tensor
            Noisy images, of shape (batch, channels, height, width).

        Returns
        -------
        torch.Tensor
            Denoised images, of the same shape.
        """
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Denoise a batch of shape (batch, channels, height, width)."""
        return self.denoise(self._merge_channels_into_batch(x)).reshape(x.shape)

    def _merge_channels_into_batch(self, x: Tensor) -> Tensor:
        """Validate the shape of `x`; for a single-channel network, make every channel a separate sample."""
        if x.ndim != 4 or (self.channels > 1 and x.shape[1] != self.channels):
            raise ValueError(f"this network takes (batch, {self.channels}, height, width), got shape {tuple(x.shape)}")
        return x.reshape(-1, self.channels, *x.shape[2:])

    def precompute_forward(self) -> BatchFunction:
        """Precompute the part of `forward` that does not depend on the input.

        Returns
        -------
        callable
            A function that equals `forward` as long as the weights do not change.
        """
        return self

    def create_term(
        self, layout: BatchLayout | None, step: float | None, noise: float | None, declared_bounds: DenoiserBounds
    ) -> DenoiserTerm:
        """Create the plug-and-play term of this network, in the units and the layout of the unknown.

        The solvers call this method. It scales and shifts the values, which changes no Lipschitz constant.

        Parameters
        ----------
        layout : BatchLayout or None
            Mapping from the unknown to a batch. None uses the default mapping and does not shift the values.
        step : float or None
            Step size of the scheme. None selects the step for which the network was trained, if there is one.
        noise : float or None
            Standard deviation of the noise to remove, in the units of the unknown. None leaves the values unscaled.
        declared_bounds : DenoiserBounds
            Bounds that the user declared. They are combined with the certificate.

        Returns
        -------
        DenoiserTerm
            The term to add to a sum.
        """
        scale = self.noise / noise if noise else 1.0
        subtract_offset = (layout or BatchLayout()).subtract_offset
        shift = 0.5 if layout else 0.0

        def convert_units(denoise: DenoiseFunction) -> DenoiseFunction:
            # Only the update is rounded to the network's precision, so a large offset costs no accuracy.
            compute_update = adapt_to_arrays(self, lambda batch: denoise(batch + shift) - (batch + shift), layout)
            return lambda x: x + compute_update(subtract_offset(x) * scale) / scale

        def create_guided_denoiser(guide: Array) -> DenoiseFunction:
            with prepare_batch(self, subtract_offset(guide) * scale, layout) as (batch, _):
                return convert_units(self.guided(batch + shift))

        @cache
        def get_forward(is_grad_enabled: bool) -> DenoiseFunction:
            """Cache one function per autograd mode: tensors computed without a graph give no gradients."""
            return self.precompute_forward()

        def denoise_unguided(batch: Tensor) -> Tensor:
            return get_forward(torch.is_grad_enabled())(batch)

        with use_eval_mode(self):
            certificate = self.certificate
        bounds = DenoiserBounds(
            select_tightest_bound(certificate.averaged, declared_bounds.averaged),
            select_tightest_bound(certificate.residual, declared_bounds.residual),
        )
        step = step or ((self.noise / TYPICAL_NOISE) ** 2 if self.is_for_equilibria else None)
        return DenoiserTerm(
            convert_units(denoise_unguided),
            bounds,
            repr(self.title),
            step,
            create_guided_denoiser if self.is_adaptive else None,
            get_module_template(self),
        )

    def compute_fingerprint(self) -> str:
        """Hash the weights, independently of their device and after conversion to float32.

        Returns
        -------
        str
            The SHA-256 digest of the state dict, in hexadecimal.
        """
        digest = hashlib.sha256()
        for _, tensor in sorted(self.state_dict().items()):
            digest.update(tensor.to("cpu", torch.float32).contiguous().numpy().astype("<f4").tobytes())
        return digest.hexdigest()

    def _derive_certificate(self) -> Certificate:
        """Return the properties that can be proved from the current weights."""
        return Certificate()

    def compute_lipschitz_bound(self) -> float | None:
        """Bound the Lipschitz constant of the network from its current weights.

        Returns
        -------
        float or None
            A proved upper bound, or None if there is none, as in training mode.
        """
        proved = self._derive_certificate()
        return 1.0 if proved.firmness else proved.residual and 1 + proved.residual.value

    @property
    def certificate(self) -> Certificate:
        """The properties proved from the current weights, or found by an audit of exactly these weights."""
        proved = self._derive_certificate()
        if proved.firmness or not self.evidence:
            return proved
        audited_fingerprint, jacobian_norm = self.evidence
        if jacobian_norm <= 1 and audited_fingerprint == self.compute_fingerprint():
            return Certificate._create_firmly_nonexpansive("estimated", proved.residual)
        return proved
