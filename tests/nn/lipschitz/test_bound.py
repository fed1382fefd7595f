"""Proved Lipschitz bounds, against the norms of dense Jacobians."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import resolvent as rv


def compute_exact_norm(module, shape):
    x = torch.randn(1, *shape, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(module.double(), x, vectorize=True)
    return float(torch.linalg.matrix_norm(jacobian.reshape(-1, x.numel()), 2))


class FunctionModule(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.function = forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def test_box_filter_has_norm_nine_and_norm_one_after_normalisation():
    box = nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular", bias=False)
    nn.init.ones_(box.weight)
    assert 9 <= rv.nn.lipschitz_bound(box) <= 9 * 1.02
    rv.nn.real_spectral_norm(box)
    assert compute_exact_norm(box, (1, 6, 6)) == pytest.approx(1, abs=0.03)
    assert compute_exact_norm(box.eval(), (1, 6, 6)) <= 1


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 8), (16, 16)])
def test_one_convolution_is_bounded_within_two_percent(inputs, outputs):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    response = torch.fft.fft2(layer.weight.detach().double(), (128, 128)).permute(2, 3, 0, 1)
    sampled_norm = float(torch.linalg.matrix_norm(response, 2).max())
    assert sampled_norm <= rv.nn.lipschitz_bound(layer) <= 1.02 * sampled_norm


@given(
    st.sampled_from([2, 3, 4, 5]),
    st.sampled_from(["zeros", "circular"]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2]),
    st.integers(9, 11),
)
def test_bound_holds_for_any_convolution_options(size, mode, stride, dilation, groups, side):
    layer = nn.Conv2d(2, 4, size, stride, dilation * (size - 1) // 2, dilation, groups, padding_mode=mode)
    assert compute_exact_norm(layer, (2, side, 9)) <= rv.nn.lipschitz_bound(layer)


def add_in_place(self, x):
    y = self.a(x)
    alias = y
    y += self.b(x)
    return alias


def create_convolution(inputs=2, outputs=2):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


MODULES = {
    "skip": lambda: FunctionModule(
        lambda self, x: x - 0.5 * self.a(F.relu(self.b(x))), a=create_convolution(), b=create_convolution()
    ),
    "joined": lambda: FunctionModule(lambda self, x: self.a(torch.cat([x, x.tanh()], 1)), a=create_convolution(4)),
    "broadcast": lambda: FunctionModule(lambda self, x: 1e-3 * x + 50 * self.a(x), a=create_convolution(2, 1)),
    "in place": lambda: FunctionModule(
        add_in_place, a=create_convolution(), b=nn.Sequential(create_convolution(), nn.Identity())
    ),
    "scaled": lambda: FunctionModule(
        lambda self, x: self.a(x) * self.gain / 0.1, a=create_convolution(), gain=nn.Parameter(torch.rand(2, 1, 1))
    ),
    "listed": lambda: FunctionModule(
        lambda self, x: self.gain * F.conv2d(self.a[0](x), 2 * self.a[0].weight),
        a=nn.ModuleList([rv.nn.real_spectral_norm(create_convolution())]),
        gain=nn.Parameter(torch.tensor(3.0)),
    ),
    "pooled": lambda: nn.Sequential(nn.MaxPool2d(3, 1), nn.AvgPool2d(2), nn.ConvTranspose2d(2, 1, 2, 2), nn.GELU()),
    "flat": lambda: FunctionModule(lambda self, x: self.a(x.view(x.size(0), -1)), a=nn.Linear(72, 3)),
    "normed": lambda: nn.Sequential(
        create_convolution(), nn.BatchNorm2d(2, eps=0.0001), nn.PReLU(init=-2.0), nn.Dropout()
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_bound_holds_for_composite_modules(name):
    module = MODULES[name]()
    for submodule in module.modules():
        if isinstance(submodule, nn.BatchNorm2d):
            submodule.running_var.fill_(0.01)
    bound = rv.nn.lipschitz_bound(module)
    assert module.training
    assert isinstance(bound, float)
    assert bound / 6 < compute_exact_norm(module.eval(), (2, 6, 6)) <= bound


def test_bound_adds_branches_and_accounts_for_broadcasting():
    layer = create_convolution(3, 1)
    layer_bound = rv.nn.lipschitz_bound(layer)
    assert rv.nn.lipschitz_bound(FunctionModule(lambda self, x: x + self.a(x), a=layer)) == pytest.approx(
        1 + math.sqrt(3) * layer_bound
    )


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"), "reflect padding"),
        (nn.Conv2d(1, 1, 3, padding=2, padding_mode="circular"), "wider than the kernel"),
        (nn.Sequential(nn.LayerNorm(3)), "LayerNorm"),
        (nn.BatchNorm2d(1, track_running_stats=False), "running statistics"),
        (FunctionModule(lambda self, x: x * x), "mul of two tensors"),
        (FunctionModule(lambda self, x: x.exp()), "exp"),
        (FunctionModule(lambda self, x: x * x.shape[-1]), "depends on the input"),
        (FunctionModule(lambda self, x: x[:, [0, 0]]), "getitem"),
        (FunctionModule(lambda self, x: x + x[..., :1, :1]), "repeats an operand"),
        (FunctionModule(lambda self, x: x if x.sum() > 0 else -x), "cannot be traced"),
    ],
)
def test_unsupported_operation_is_named_in_error(module, message):
    with pytest.raises(ValueError, match=message):
        rv.nn.lipschitz_bound(module)


def test_tracing_does_not_affect_other_threads():
    layer = create_convolution()
    x = torch.randn(1, 2, 5, 5)
    outputs = []

    def forward(self, x_):
        with ThreadPoolExecutor(1) as pool:
            outputs.extend(pool.map(lambda module: module(x), (layer, nn.Sequential(layer))))
        return self.a(x_)

    assert rv.nn.lipschitz_bound(FunctionModule(forward, a=layer)) == rv.nn.lipschitz_bound(layer)
    assert len(outputs) == 2
    assert all(torch.equal(output, layer(x)) for output in outputs)


def test_instance_level_forward_is_traced():
    layer = nn.Identity()
    layer.forward = lambda x: 3 * x
    assert rv.nn.lipschitz_bound(nn.Sequential(layer)) == 3


def test_forward_hook_is_rejected():
    layer = create_convolution()
    layer.register_forward_hook(lambda module, inputs, output: 100 * output)
    with pytest.raises(ValueError, match="hook"):
        rv.nn.lipschitz_bound(layer)
