"""How `solve` calls a denoiser, and how it responds to a faulty one."""

import numpy as np
import pytest
import torch

import resolvent as rv


class NoiseConditionedModule(torch.nn.Module):
    """A denoiser that takes the noise level as its second argument, and records the shapes of its inputs."""

    def __init__(self):
        super().__init__()
        self.batch_norm = torch.nn.BatchNorm2d(3, eps=1e-12)
        self.input_shapes = set()

    def forward(self, x, sigma):
        self.input_shapes.add(tuple(x.shape))
        return self.batch_norm(x) / (1 + sigma)


@pytest.mark.parametrize("shape", [(3, 8, 9), (8, 9, 3)])
def test_module_receives_batches_in_evaluation_mode(shape, rng):
    module = NoiseConditionedModule()
    y = rng.standard_normal(shape)
    result = rv.solve(rv.SquaredL2(y), denoiser=rv.Denoiser(module, noise=1.0))
    assert result.x.dtype == y.dtype
    assert result.x == pytest.approx(y / 2, abs=1e-3)
    assert module.input_shapes == {(1, 3, 8, 9)}
    assert module.batch_norm.training
    assert not module.batch_norm.running_mean.any()
    with pytest.raises(TypeError, match="second argument"):
        rv.solve(rv.SquaredL2(y), denoiser=module)


def test_denoiser_may_modify_its_input_in_place(rng):
    y = rng.standard_normal(9)
    result = rv.solve(rv.SquaredL2(y), denoiser=lambda x: np.multiply(x, 0.5, out=x))
    assert result.x == pytest.approx(y / 2, abs=1e-3)


def test_tolerance_below_the_network_precision_stops_early(photograph):
    data_term = rv.SquaredL2(photograph[:9, :9].astype(float))
    with pytest.warns(rv.ConvergenceWarning, match="rounding"):
        result = rv.solve(data_term, denoiser=rv.nn.load_denoiser("certified"), tol=1e-15)
    assert result.iterations < 500


@pytest.mark.parametrize(
    ("denoiser", "error_type", "message"),
    [("learned", TypeError, "load_denoiser"), (lambda x: x[1:], ValueError, "turns float64 of shape")],
)
def test_invalid_denoiser_is_rejected(denoiser, error_type, message):
    with pytest.raises(error_type, match=message):
        rv.solve(rv.SquaredL2([1.0, 2.0]), denoiser=denoiser)


def test_denoiser_that_returns_nan_does_not_converge():
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(rv.SquaredL2([1.0, 2.0]), denoiser=lambda x: x * np.nan)
    assert np.isfinite(result.x).all()
    assert result.guarantee.kind == "none"
