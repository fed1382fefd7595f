"""Small test models with typical architectures, and helpers to compare them."""

import torch
from torch import nn
from torch.nn import functional as F

from resolvent.backend.torch_compat import get_tree_leaves


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.first = nn.Conv2d(8, 8, 3, 2, 1, bias=False)
        self.second = nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=2, bias=False)
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False)])
        self.shortcut = nn.Conv2d(8, 8, 1, 2)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = F.relu6(self.stem(x))
        out = self.norms[1](self.second(self.norms[0](self.first(x)).relu_()))
        out += self.norms[2](self.shortcut(x))
        return F.log_softmax(self.head(F.relu(out, inplace=True).mean((2, 3))), dim=1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, tokens):
        x = self.encoder(self.embedding(tokens), src_key_padding_mask=(tokens == 0) & (torch.arange(6) > 0))
        return {"summary": self.attention(x[:, :2], x, x)[0], "tokens": tokens}


class Unusual(nn.Module):
    """A model with a bare parameter, a layer that is called twice, a data-dependent branch and an in-place output."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(10, 12) / 3)
        self.shared = nn.Linear(12, 12)

    def forward(self, x):
        x = self.shared(torch.tanh(x @ self.matrix))
        x = self.shared(F.elu(x) if x[0, 0] > 0 else F.leaky_relu(x, 0.1)).sigmoid()
        x[:, :2] *= 2
        return x, None


def create_perceptron():
    return nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Dropout(), nn.Linear(24, 16), nn.GELU(), nn.Linear(16, 3))


def create_signal_network():
    layers = nn.Conv1d(4, 8, 5, 2, 2, padding_mode="reflect"), nn.BatchNorm1d(8), nn.SiLU()
    return nn.Sequential(*layers, nn.Conv1d(8, 8, 3, groups=8), nn.PReLU(), nn.Conv1d(8, 6, 2, dilation=3))


SAMPLE_SHAPES = {
    create_perceptron: (10,),
    Residual: (3, 8, 8),
    create_signal_network: (4, 24),
    Text: (6,),
    Unusual: (10,),
}


def generate_samples(factory, count, seed=0):
    """Return `count` inputs for the model `factory`. Neighbouring entries are correlated, as in real data."""
    shape = (count, *SAMPLE_SHAPES[factory])
    generator = torch.Generator().manual_seed(seed)
    if factory is Text:
        return torch.randint(20, shape, generator=generator)
    return torch.randn(shape, generator=generator).cumsum(-1) / 2 + 0.3


def build_model(factory):
    """Return a seeded model in evaluation mode, with batch statistics estimated from samples."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = factory()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.affine:
                module.weight.uniform_(0.5, 1.5)[0] *= -1
                module.bias.normal_(0, 0.3)
        torch.optim.swa_utils.update_bn([generate_samples(factory, 64)], model)
    return model.eval()


def get_weights(model):
    return [weight for name, weight in model.named_parameters() if weight.ndim > 1 and "embedding" not in name]


def get_zero_mask(model):
    return torch.cat([weight.flatten() == 0 for weight in get_weights(model)])


def compute_output_distance(model, other, inputs):
    """Return the distance between the models' outputs, relative to the variation of `model`'s outputs over `inputs`."""
    with torch.no_grad():
        expected, actual = (get_tree_leaves(network(inputs))[0].double() for network in (model, other))
    return float((actual - expected).norm() / (expected - expected.mean(0)).norm())


def has_same_state(model, other):
    first = model.state_dict()
    second = other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
