"""Learning from corrupted targets with each loss: an adaptive filter, a denoising network and a neural field.

A quarter of the targets are replaced by outliers; errors are measured against clean ones. It requires PyTorch.
Run it to print the table and write robust_training.png.
"""

import numpy as np
import skimage.data
import torch
from matplotlib.figure import Figure
from torch import nn

import resolvent as rv

DELTA = 0.1
LOSSES = {
    "least squares": rv.Barron(alpha=2),
    "Cauchy": rv.Cauchy(delta=DELTA),
    "Geman-McClure": rv.GemanMcClure(delta=DELTA),
    "Welsch": rv.Welsch(delta=2 * DELTA),
    "Barron": rv.Barron(delta=DELTA / 2),
    "log-fractional": rv.SquaredLogFractional(delta=DELTA / 2),
}


def run_adaptive_filter(loss, sample_count):
    """Return the squared error of the filter taps, in dB, after each stochastic gradient step."""
    rng = np.random.default_rng(0)
    truth = 0.1 * rng.normal(size=16)
    taps = np.zeros(16)
    errors = []
    windows = np.lib.stride_tricks.sliding_window_view(rng.normal(size=sample_count + 15), 16)
    noise = 0.02 * rng.normal(size=sample_count)
    outliers = 3 * rng.normal(size=sample_count) * (rng.random(sample_count) < 0.25)
    targets = windows @ truth + noise + outliers
    for window, target in zip(windows, targets):
        taps -= 0.02 / loss.smoothness * loss.derivative([window @ taps - target]) * window
        errors.append(np.sum((taps - truth) ** 2))
    return 10 * np.log10(errors)


def corrupt_pixels(image):
    """Return `image` with a random quarter of its pixels set to 1."""
    return torch.where(torch.rand_like(image) < 0.25, 1.0, image)


def train_model(model, inputs, targets, loss, batch_size, step_count):
    optimiser = torch.optim.Adam(model.parameters())
    criterion = rv.nn.RobustLoss(loss)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=step_count)
    for _ in range(step_count):
        indices = torch.randint(len(targets), (batch_size,))
        optimiser.zero_grad()
        criterion(model(inputs[indices]), targets[indices]).backward()
        optimiser.step()
        schedule.step()


class Denoiser(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 12, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(12, 12, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(12, 1, 3, padding=1),
        )

    def forward(self, x):
        return x + super().forward(x - 0.5)


def train_and_denoise(loss, photo, step_count):
    """Train a denoiser on corrupted patches of another photograph, and apply it to a noisy copy of `photo`."""
    torch.manual_seed(0)
    patches = torch.tensor(skimage.data.astronaut().mean(2) / 255).float().unfold(0, 24, 12).unfold(1, 24, 12)
    clean = patches.reshape(-1, 1, 24, 24)
    inputs = clean + 0.1 * torch.randn_like(clean)
    targets = corrupt_pixels(clean)
    model = Denoiser()
    train_model(model, inputs, targets, loss, batch_size=12, step_count=step_count)
    return model((photo + 0.1 * torch.randn_like(photo))[None])[0].detach()


def fit_neural_field(loss, photo, step_count):
    """Fit the intensity of a corrupted `photo` as a function of position, with random Fourier features."""
    torch.manual_seed(0)
    phases = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in photo.shape)) @ (18 * torch.randn(2, 48))
    features = torch.cat([phases.sin(), phases.cos()], 1)
    targets = corrupt_pixels(photo).reshape(-1, 1) - 0.5
    model = nn.Sequential(nn.Linear(96, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 1))
    train_model(model, features, targets, loss, batch_size=1024, step_count=step_count)
    return model(features).reshape(photo.shape).detach() + 0.5


def main(output_path="robust_training.png", step_count=500):
    photo = torch.tensor(skimage.data.camera()[60:252, 160:352].reshape(96, 2, 96, 2).mean((1, 3)) / 255).float()
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    table = {}
    top, bottom = figure.subfigures(2, height_ratios=(1, 2))
    curves = top.subplots()
    grid = bottom.subplots(2, len(LOSSES), subplot_kw={"xticks": [], "yticks": []})
    print(f"{'loss':16}filter error  denoiser     field")
    for (name, loss), column in zip(LOSSES.items(), grid.T):
        errors = run_adaptive_filter(loss, 3 * step_count)
        images = (train_and_denoise(loss, photo, step_count), fit_neural_field(loss, photo, step_count))
        psnrs = [-10 * float((x - photo).square().mean().log10()) for x in images]
        table[name] = errors[-step_count // 2 :].mean(), *psnrs
        print("{:16}{:9.1f} dB{:7.1f} dB{:7.1f} dB".format(name, *table[name]))
        curves.plot(errors, label=name)
        for axes, image, psnr in zip(column, images, psnrs):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set_title(f"{name}, {psnr:.1f} dB", fontsize=9)
    curves.set(xlabel="sample", ylabel="filter error, dB")
    curves.legend(ncols=6, fontsize=8, loc="lower left")
    grid[0, 0].set_ylabel("denoiser")
    grid[1, 0].set_ylabel("neural field")
    figure.savefig(output_path, dpi=90)
    return table


if __name__ == "__main__":
    main()
