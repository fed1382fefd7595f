"""The results of a sparsification, for each layer and for the network."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class LayerReport:
    """The result of sparsifying one layer.

    Parameters
    ----------
    name : str
        Name of the layer's module, or of its weight.
    activation : str or None
        The activation that the layer's constraint accounts for. None means that the pre-activation was matched.
    weights : int
        Number of weights.
    nonzeros : int
        Number of nonzero weights after sparsification.
    eta : float
        The tolerance η: a squared error per sample, summed over the layer's outputs.
    violation : float
        The largest amount by which a mini-batch's error per sample exceeds its tolerance, in the units of `eta`.
    output_error : float
        The relative error ‖R(Wx + b) − y‖/‖y‖ on the rows to which the layer was fitted.
    flops_before, flops_after : int
        Floating-point operations per sample of the dense and of the sparse layer: two per use of a nonzero weight.
    converged : bool
        False if the solver reached `max_iter`.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> _, report = rv.nn.sparsify_with_report(torch.nn.Linear(8, 4), [torch.randn(64, 8)], 0.75)
    >>> report.layers[0].weights, report.layers[0].nonzeros
    (32, 8)
    """

    name: str
    activation: str | None
    weights: int
    nonzeros: int
    eta: float
    violation: float
    output_error: float
    flops_before: int
    flops_after: int
    converged: bool

    @property
    def sparsity(self) -> float:
        """The fraction of the weights that are zero."""
        return 1 - self.nonzeros / self.weights


@dataclass(frozen=True)
class SparsityReport:
    """The result of sparsifying a network.

    Printing it shows a table with one row per layer.

    Parameters
    ----------
    layers : tuple of LayerReport
        One report per sparsified layer, in the order of their first calls.
    samples : int
        Number of calibration samples that were used.
    output_error : float
        Relative distance between the outputs of the dense and the sparse network, on calibration samples.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> _, report = rv.nn.sparsify_with_report(torch.nn.Linear(8, 4), [torch.randn(64, 8)], 0.75)
    >>> report.samples, report.flops_before, report.flops_after
    (64, 64, 16)
    """

    layers: tuple[LayerReport, ...]
    samples: int
    output_error: float

    @property
    def sparsity(self) -> float:
        """The fraction of zero weights in the sparsified layers."""
        return 1 - sum(layer.nonzeros for layer in self.layers) / sum(layer.weights for layer in self.layers)

    @property
    def flops_before(self) -> int:
        """The floating-point operations per sample of those layers in the dense network."""
        return sum(layer.flops_before for layer in self.layers)

    @property
    def flops_after(self) -> int:
        """The floating-point operations per sample of those layers in the sparse network."""
        return sum(layer.flops_after for layer in self.layers)

    @property
    def converged(self) -> bool:
        """Whether the solver converged in every layer."""
        return all(layer.converged for layer in self.layers)

    def as_dict(self) -> dict[str, Any]:
        """Convert the report to JSON-serialisable values.

        Returns
        -------
        dict
            The network's totals, and under "layers" a list with one dict per layer.
        """
        total_names = "sparsity", "flops_before", "flops_after", "output_error", "samples", "converged"
        layers = [asdict(layer) | {"sparsity": layer.sparsity} for layer in self.layers]
        return {name: getattr(self, name) for name in total_names} | {"layers": layers}

    def __str__(self) -> str:
        rows = [["layer", "activation", "sparsity", "FLOPs before", "FLOPs after", "output error", "eta", "violation"]]
        for layer in self.layers:
            constraint_cells = [f"{layer.eta:.3g}", f"{layer.violation:.3g}"]
            rows.append([layer.name, layer.activation or "-", *_format_metrics(layer), *constraint_cells])
        rows.append(["network", "", *_format_metrics(self), "", ""])
        widths = [max(map(len, column)) for column in zip(*rows)]
        alignments = "<<>>>>>>"
        return "\n".join(
            "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths)).rstrip()
            for row in rows
        )


def _format_metrics(report: LayerReport | SparsityReport) -> list[str]:
    return [
        f"{report.sparsity:.1%}",
        f"{report.flops_before:,}",
        f"{report.flops_after:,}",
        f"{report.output_error:.3g}",
    ]
