"""ResNet-20 for CIFAR-10 (He et al., 2016; weights by Y. Idelbayev), and its data."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, 2 if self.added_channels else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, x):
        shortcut = (
            F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added_channels // 2, self.added_channels // 2))
            if self.added_channels
            else x
        )
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + shortcut)


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                Block(in_channels, out_channels), Block(out_channels, out_channels), Block(out_channels, out_channels)
            )
            for in_channels, out_channels in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        return self.linear(self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))).mean((2, 3)))


def load_pretrained(data_directory):
    model = ResNet20().eval()
    with np.load(data_directory / "cifar10_resnet20" / "resnet20.npz") as arrays:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return model


def load_images(data_directory, name):
    """Return the normalised inputs and their labels, shuffled."""
    with np.load(data_directory / "cifar10" / f"{name}.npz") as arrays:
        order = np.random.default_rng(0).permutation(len(arrays["labels"]))
        scaled = (arrays["images"][order] / 255 - MEAN) / STD
        labels = torch.from_numpy(arrays["labels"][order]).long()
    return torch.from_numpy(scaled).float().permute(0, 3, 1, 2).contiguous(), labels


@torch.no_grad()
def compute_outputs(model, inputs):
    return torch.cat([model.eval()(batch) for batch in inputs.split(50)])


def compute_accuracy(model, inputs, labels):
    return 100 * (compute_outputs(model, inputs).argmax(1) == labels).float().mean().item()


def create_augmented_loader(inputs):
    """Return a loader of batches of 64 images, each randomly flipped and shifted by up to four pixels."""

    def collate_batch(samples):
        padded = F.pad(torch.stack(samples), (4, 4, 4, 4))
        offsets = torch.randint(9, (len(samples), 2)).tolist()
        batch = torch.stack([image[:, top : top + 32, left : left + 32] for image, (top, left) in zip(padded, offsets)])
        return torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, batch.flip(-1), batch)

    return torch.utils.data.DataLoader(inputs, 64, shuffle=True, collate_fn=collate_batch, drop_last=True)
