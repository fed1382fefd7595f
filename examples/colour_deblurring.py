"""Deblurring colour photographs under camera shake, a Gaussian and a square blur, as in Pesquet et al. (2021).

    python examples/colour_deblurring.py DATA [--images 12] [--unet STEPS]

It restores the first images of cbsd68/, prints the mean PSNR and writes colour_deblurring.png. `--unet` also trains a
small U-Net, on restorations of bsds_train_color/, and applies it to the fixed point. No guarantee covers that step.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from bsd68_table import compute_psnr, simulate_observation
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import resolvent as rv

# Each value is (kernel file name, noise level).
BLURS = {"motion": ("levin09_1", 0.01), "Gaussian": ("gaussian_1_6", 0.008), "square": ("square_7", 0.01)}
PRIORS = "tv", "certified", "learned"
PATCH_SIZE = 48


class UNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.down, self.inner, self.up = (
            nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(out_channels, out_channels, 3, padding=1),
                nn.ReLU(),
            )
            for in_channels, out_channels in [(3, width), (width, width), (2 * width, width)]
        )
        self.out = nn.Conv2d(width, 3, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, x):
        fine = self.down(10 * (x - F.avg_pool2d(x, 9, 1, 4, count_include_pad=False)))
        coarse = F.interpolate(self.inner(F.avg_pool2d(fine, 2)), fine.shape[2:])
        return x + 0.1 * self.out(self.up(torch.cat([fine, coarse], 1)))


def restore_with_priors(truth, kernel, noise, seed, priors=PRIORS):
    """Return the simulated observation and its restoration with each prior, all at the weight selected for TV."""
    y = simulate_observation(truth, kernel, seed, noise)
    options = {"boundary": "periodic", "channel_axis": -1}
    tv_result = rv.deblur(y, kernel, noise=noise, **options)
    options |= {"weight": tv_result.weight, "noise": tv_result.noise}
    images = {"observed": y}
    for prior in priors:
        images[prior] = tv_result.x if prior == "tv" else rv.deblur(y, kernel, prior=prior, **options).x
    return images


def train_unet(truths, blurs, step_count):
    """Train a U-Net to map restorations by the "learned" prior to `truths`, and return a function that applies it."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = UNet()
    pairs = []
    for index, truth in enumerate(truths):
        restored = restore_with_priors(truth, *blurs[index % len(blurs)], index, ["learned"])["learned"]
        pairs.append(torch.from_numpy(np.stack([restored, truth])).movedim(-1, 1))
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, step_count)
    for _ in range(step_count):
        patches = []
        for index in rng.integers(len(pairs), size=4):
            top, left = rng.integers(np.subtract(pairs[index].shape[2:], PATCH_SIZE - 1))
            patches.append(pairs[index][..., top : top + PATCH_SIZE, left : left + PATCH_SIZE])
        inputs, targets = torch.stack(patches, 1)
        optimiser.zero_grad()
        F.mse_loss(10 * network(inputs), 10 * targets).backward()
        optimiser.step()
        schedule.step()
    network.requires_grad_(False)

    def apply_unet(x):
        batch = torch.from_numpy(x).movedim(-1, 0)[None]
        return network(batch)[0].movedim(0, -1).numpy()

    return apply_unet


def draw_row(row, blur_name, images, psnrs):
    """Draw a 160 x 160 crop of each image on the axes in `row`."""
    for axes, (method, x) in zip(row, images.items()):
        axes.imshow(x[len(x) // 6 :, x.shape[1] // 4 :][:160, :160].clip(0, 1))
        suffix = f", {psnrs[method]:.1f} dB" if method in psnrs else ""
        axes.set_title(f"{blur_name}: {method}{suffix}", size=9)
        axes.axis("off")


def main(truths, blurs, output_path="colour_deblurring.png", unet=None):
    column_count = 6 if unet else 5
    figure = Figure(figsize=(2.4 * column_count, 2.6 * len(blurs)), layout="constrained")
    table = {}
    grid = figure.subplots(len(blurs), column_count, squeeze=False)
    for row, (name, blur) in zip(grid, blurs.items()):
        scores = []
        for index, truth in enumerate(truths):
            images = restore_with_priors(truth, *blur, index)
            if unet:
                images["learned + U-Net"] = unet(images["learned"])
            scores.append({method: compute_psnr(x, truth) for method, x in images.items()})
            if index == 0:
                draw_row(row, name, images | {"truth": truth}, scores[0])
        table[name] = {method: float(np.mean([psnrs[method] for psnrs in scores])) for method in scores[0]}
        print(name, {method: round(value, 2) for method, value in table[name].items()})
    figure.savefig(output_path, dpi=100)
    return table


def load_photographs(directory):
    return (np.asarray(Image.open(path).convert("RGB"), np.float32) / 255 for path in sorted(directory.iterdir()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--unet", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    kernels = {
        name: (np.load(arguments.data / "blur_kernels" / f"{file}.npy"), noise) for name, (file, noise) in BLURS.items()
    }
    unet = None
    if arguments.unet:
        crops = [image[96:224, 96:224] for image in load_photographs(arguments.data / "bsds_train_color")]
        unet = train_unet(crops, list(kernels.values()), arguments.unet)
    main(list(load_photographs(arguments.data / "cbsd68"))[: arguments.images], kernels, unet=unet)
