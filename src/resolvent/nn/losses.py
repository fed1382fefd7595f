"""The robust profiles as training losses."""

from typing import Literal

from resolvent.backend.optional_dependencies import import_optional
from resolvent.functions.function import Function
from resolvent.functions.profiles.profile import Profile
from resolvent.functions.profiles.profiled import as_profile

import_optional("torch", "torch")

import torch  # noqa: E402


class RobustLoss(torch.nn.Module):
    """The training loss s(|prediction − target|) for a robust scalar penalty s.

    Call it as ``loss(prediction, target)``, with two tensors of the same shape. It is computed in at least single
    precision.

    Parameters
    ----------
    profile : Profile or Function
        The penalty s: a `rv.Profile`, or a function built on one, such as `rv.Cauchy(delta=0.1)`.
    reduction : {"mean", "sum", "none"}, default "mean"
        How the losses of the entries are combined. "none" returns a tensor with the shape of `prediction`.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> loss = rv.nn.RobustLoss(rv.Cauchy(delta=0.1))
    >>> outlier = torch.tensor([100.0]), torch.tensor([0.0])
    >>> bool(loss(*outlier) < torch.nn.functional.l1_loss(*outlier))
    True
    """

    def __init__(self, profile: Profile | Function, reduction: Literal["mean", "sum", "none"] = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        self.profile = as_profile(profile)
        self.reduction = reduction

    def forward(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Return the loss between two tensors of the same shape."""
        if prediction.shape != target.shape:
            raise ValueError(
                f"the prediction has shape {tuple(prediction.shape)}, but the target has shape {tuple(target.shape)}"
            )
        magnitudes = (prediction - target).abs()
        # Squares overflow in half precision.
        magnitudes = magnitudes.to(torch.promote_types(magnitudes.dtype, torch.float32))
        # A power below 1 has an infinite derivative at 0, so zeros are evaluated at 1 and then masked.
        losses = self.profile(magnitudes + (magnitudes == 0)) * (magnitudes != 0)
        return losses if self.reduction == "none" else getattr(losses, self.reduction)()
