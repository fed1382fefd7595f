"""The plot of a regularisation path and its cross-validation loss."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from resolvent.io.tables.table import escape_unprintable

_MAX_LABELLED_CURVES = 10
_MAX_CURVES = 300
_MAX_LABEL_LENGTH = 30
_LEGEND_OPTIONS: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}


@matplotlib.rc_context({"text.parse_math": False})
def plot_regularisation_path(
    alphas: np.ndarray,
    coefs: Any,
    names: Sequence[str],
    losses: np.ndarray,
    selected_alpha: float,
    y_labels: tuple[str, str],
    file_format: str,
) -> bytes:
    """Plot the coefficients and the held-out loss against alpha, encoded as `file_format`, such as "png".

    `coefs` is sparse with shape (len(names), len(alphas)), and `losses` has shape (len(alphas), n_folds). `y_labels`
    labels the two plots. The curves that are largest at `selected_alpha` get a colour and a legend entry.
    """
    figure = Figure(figsize=(9, 6.5))
    # Automatic layout would draw everything twice.
    margins = {"left": 0.12, "right": 0.7, "top": 0.96, "bottom": 0.08}
    path_axes, loss_axes = figure.subplots(2, sharex=True, height_ratios=(3, 2), gridspec_kw=margins)
    selected_index = int(abs(alphas - selected_alpha).argmin())
    selected_magnitudes = abs(coefs[:, [selected_index]].toarray()[:, 0])
    max_magnitudes = abs(coefs).max(axis=1).toarray()
    order = np.lexsort((-max_magnitudes, -selected_magnitudes))[: min(_MAX_CURVES, np.count_nonzero(max_magnitudes))]
    curves = coefs.tocsr()[order].toarray()
    path_axes.plot(alphas, curves[_MAX_LABELLED_CURVES:].T, color="0.8", linewidth=0.7)
    if lines := path_axes.plot(alphas, curves[:_MAX_LABELLED_CURVES].T):
        labels = [escape_unprintable(names[index])[:_MAX_LABEL_LENGTH] for index in order[:_MAX_LABELLED_CURVES]]
        path_axes.legend(lines, labels, **_LEGEND_OPTIONS)
    mean = losses.mean(axis=1)
    standard_error = losses.std(axis=1, ddof=1) / np.sqrt(losses.shape[1])
    loss_axes.plot(alphas, mean, label="mean over folds")
    loss_axes.fill_between(alphas, mean - standard_error, mean + standard_error, alpha=0.25, label="± standard error")
    for axes, y_label in zip((path_axes, loss_axes), y_labels):
        axes.axvline(
            selected_alpha, color="black", linestyle="--", linewidth=1, label=f"selected: {selected_alpha:.3g}"
        )
        axes.set(ylabel=y_label)
    loss_axes.set(xscale="log", xlabel="alpha", xlim=(alphas[0], alphas[-1]))
    loss_axes.xaxis.set_major_formatter("{x:g}")
    loss_axes.minorticks_off()
    loss_axes.legend(**_LEGEND_OPTIONS)
    buffer = BytesIO()
    figure.savefig(buffer, format=file_format, dpi=120)
    return buffer.getvalue()
