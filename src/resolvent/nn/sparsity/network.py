"""`sparsify`: a sparse copy of a trained network, computed from unlabelled inputs."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from resolvent.backend.dask_executor import Client
from resolvent.fixedpoint.result import ConvergenceWarning
from resolvent.nn.sparsity.data.batches import require_batch_iterable
from resolvent.nn.sparsity.recipe import Recipe, SparsityTarget
from resolvent.nn.sparsity.report import SparsityReport
from resolvent.nn.sparsity.sparsifier import Sparsifier, SparsifyConfig


def sparsify(
    model: nn.Module,
    batches: Iterable[Any],
    sparsity: float | None = None,
    *,
    eta: float | None = None,
    method: str | Recipe = "auto",
    skip: str | Sequence[str] = (),
    samples: int | None = None,
    distill: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    client: Client = None,
    progress: bool = False,
) -> nn.Module:
    """Return a copy of a trained model in which a fraction of the linear and convolution weights is exactly zero.

    Each layer is replaced by a sparse layer that reproduces its outputs on the calibration inputs. The published
    method minimises ‖W‖₁ subject to Σ‖e(Wx + b, y)‖² ≤ |B|·η over each mini-batch B, where e is the distance from
    Wx + b to the pre-activations that give the original output y.

    Parameters
    ----------
    model : torch.nn.Module
        A model that takes one tensor and returns floating-point tensors. It is neither modified nor called.
    batches : iterable
        Yields input tensors or arrays with the samples along the first axis, or tuples that start with one. It is
        read once.
    sparsity : float, optional
        Minimum fraction of zero weights, in [0, 1). It is allocated to the layers by their sensitivity. Default: 0.9,
        unless `eta` is set.
    eta : float, optional
        Alternative to `sparsity`: the largest tolerance η of any layer, as a squared error per sample.
    method : {"auto", "sis", "convex"} or Recipe, default "auto"
        "sis" is the published method, and "convex" is a faster solver for the same problem. "auto" adds reweighting,
        refitting and the correction of earlier layers' errors.
    skip : str or sequence of str, default ()
        Names of modules to leave dense and exclude from `sparsity`. `*` is a wildcard.
    samples : int, optional
        Number of calibration samples, drawn uniformly from `batches`. Default: up to 4096.
    distill : int, default 0
        Number of epochs of distillation from `model` on those samples. Zero weights stay zero.
    checkpoint : str or path-like, optional
        Directory for the finished layers, from which the same call resumes.
    client : distributed.Client, optional
        A Dask client. Its workers plan the layers, and also solve them unless the method is sequential.
    progress : bool, default False
        Whether to show progress bars.

    Returns
    -------
    torch.nn.Module
        The copy. It has the same modules and state-dict keys, and no masks or hooks.

    Raises
    ------
    ValueError
        If the model has an unsupported layer that is not in `skip`, or a batch is empty or not finite.

    Warns
    -----
    ConvergenceWarning
        If a layer's solver reaches `max_iter` before `tol`.

    See Also
    --------
    sparsify_with_report : Also returns a report on each layer.

    References
    ----------
    Verma and Pesquet, "Sparsifying networks via subdifferential inclusion", International Conference on Machine
    Learning, 2021.

    Examples
    --------
    >>> import torch
    >>> from torch import nn
    >>> import resolvent as rv
    >>> _ = torch.manual_seed(0)
    >>> model = nn.Sequential(nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 2))
    >>> sparse = rv.nn.sparsify(model, torch.randn(256, 8).split(64), sparsity=0.75)
    >>> int(sparse[0].weight.count_nonzero() + sparse[2].weight.count_nonzero())
    50
    """
    sparse, _ = sparsify_with_report(
        model,
        batches,
        sparsity,
        eta=eta,
        method=method,
        skip=skip,
        samples=samples,
        distill=distill,
        checkpoint=checkpoint,
        client=client,
        progress=progress,
    )
    return sparse


def sparsify_with_report(
    model: nn.Module,
    batches: Iterable[Any],
    sparsity: float | None = None,
    *,
    eta: float | None = None,
    method: str | Recipe = "auto",
    skip: str | Sequence[str] = (),
    samples: int | None = None,
    distill: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    client: Client = None,
    progress: bool = False,
) -> tuple[nn.Module, SparsityReport]:
    """Run `sparsify`, and also return a report on each layer.

    Parameters
    ----------
    model : torch.nn.Module
        The trained model. It is neither modified nor called.
    batches : iterable
        Yields input batches, or tuples that start with one. It is read once.
    sparsity : float, optional
        Minimum fraction of zero weights. Default: 0.9, unless `eta` is set.
    eta : float, optional
        Alternative to `sparsity`: the largest squared error per sample of any layer.
    method : {"auto", "sis", "convex"} or Recipe, default "auto"
        The algorithm; see `sparsify`.
    skip : str or sequence of str, default ()
        Names of modules to leave dense. `*` is a wildcard.
    samples : int, optional
        Number of calibration samples. Default: up to 4096.
    distill : int, default 0
        Number of epochs of distillation from `model`.
    checkpoint : str or path-like, optional
        Directory for the finished layers, from which the same call resumes.
    client : distributed.Client, optional
        A Dask client whose workers process the layers.
    progress : bool, default False
        Whether to show progress bars.

    Returns
    -------
    sparse : torch.nn.Module
        The sparse copy of `model`.
    report : SparsityReport
        The sparsity, error and operation count of each layer and of the network.

    Warns
    -----
    ConvergenceWarning
        If a layer's solver reaches `max_iter` before `tol`.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> sparse, report = rv.nn.sparsify_with_report(torch.nn.Linear(8, 4), [torch.randn(64, 8)], sparsity=0.75)
    >>> report.sparsity
    0.75
    """
    target = SparsityTarget.from_options(sparsity, eta)
    require_batch_iterable(batches)
    config = SparsifyConfig(method, skip, samples, distill, checkpoint, client, progress)
    with torch.inference_mode(False), torch.no_grad(), tempfile.TemporaryDirectory(prefix="resolvent-") as directory:
        sparse, report = Sparsifier(model, target, config, Path(directory)).run_stages(batches)
    if unconverged := [layer.name for layer in report.layers if not layer.converged]:
        message = f"The solver reached max_iter before tol in {', '.join(unconverged)}; the report has the violations."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return sparse, report
