import contextlib
import math

import numpy as np
import pytest
import torch

import resolvent as rv

POWER = 0.6
BUILTIN = {
    rv.LogSum(): lambda w: np.log(1 + w),
    rv.Fractional(): lambda w: w / (2 + 2 * w),
    rv.SquaredFractional(): lambda w: w**2 / (1 + w**2),
    rv.LogFractional(): lambda w: np.log(1 + w) - w / (2 + 2 * w),
    rv.Lp(p=POWER, epsilon=0.2): lambda w: (w + 0.2) ** POWER - 0.2**POWER,
    rv.LogPower(p=POWER, epsilon=0.2): lambda w: np.log((1 + (w + 0.2) ** POWER) / (1 + 0.2**POWER)),
    rv.Lp(p=POWER): lambda w: w**POWER,
    rv.LLp(p=POWER, beta=2): lambda w: np.log(1 + 2 * w**POWER) / 2,
    rv.LLp(p=1, beta=2): lambda w: np.log(1 + 2 * w) / 2,
    rv.Cauchy(delta=0.5): lambda w: np.log(1 + w**2 / 0.25),
    rv.GemanMcClure(delta=0.5): lambda w: 2 * w**2 / (w**2 + 1),
    rv.Welsch(delta=2): lambda w: 1 - np.exp(-(w**2) / 8),
    rv.Barron(delta=2, alpha=-3): lambda w: 5 / -3 * ((w**2 / 20 + 1) ** -1.5 - 1),
    rv.Barron(alpha=0.5): lambda w: 3 * ((w**2 / 1.5 + 1) ** 0.25 - 1),
    rv.Barron(alpha=1): lambda w: np.sqrt(w**2 + 1) - 1,
    rv.Barron(alpha=0): lambda w: np.log(1 + w**2 / 2),
    rv.Barron(alpha=2): lambda w: w**2 / 2,
    rv.SquaredLogFractional(): lambda w: np.log(1 + w**2) - w**2 / (2 * w**2 + 2),
    rv.MCP(threshold=2, gamma=1.5): lambda w: np.where(w < 3, 2 * w - w**2 / 3, 3.0),
    rv.SCAD(gamma=3): lambda w: np.where(w < 1, w, np.where(w < 3, (6 * w - w**2 - 1) / 4, 2.0)),
}
LOG, CAUCHY = rv.LogSum().profile, rv.Cauchy().profile
USER_DEFINED = {
    rv.Admissible(np.arctan): np.arctan,
    rv.Admissible(LOG + 2 * CAUCHY): lambda w: np.log(1 + w) + 2 * np.log(1 + w**2),
    rv.Admissible(LOG.minimum(CAUCHY)): lambda w: np.log(1 + np.minimum(w, w**2)),
    rv.Admissible(LOG.maximum(CAUCHY)): lambda w: np.log(1 + np.maximum(w, w**2)),
    rv.Admissible(LOG @ CAUCHY): lambda w: np.log(1 + np.log(1 + w**2)),
}
parametrize_profiles = pytest.mark.parametrize(
    ("f", "s"), (BUILTIN | USER_DEFINED).items(), ids=map(repr, BUILTIN | USER_DEFINED)
)
parametrize_builtins = pytest.mark.parametrize(("f", "s"), BUILTIN.items(), ids=map(repr, BUILTIN))


@parametrize_profiles
def test_values_and_derivatives_follow_the_formula(f, s, rng):
    x = 3 * rng.normal(size=40)
    assert f(x) == pytest.approx(s(abs(x)).sum())
    assert f([0.0]) == pytest.approx(0, abs=1e-15)
    assert f.derivative(x) == pytest.approx((s(abs(x + 1e-6)) - s(abs(x - 1e-6))) / 2e-6, abs=1e-6)


@parametrize_builtins
def test_weak_convexity_and_smoothness_are_tight(f, s):
    w = np.linspace(1e-4, 30, 300_000)
    curvatures = np.diff(s(w), 2) / (w[1] - w[0]) ** 2
    assert f.profile.curvature(w[1:-1:997][1:]) == pytest.approx(curvatures[::997][1:], abs=1e-4, rel=1e-4)
    if f.weak_convexity == math.inf:
        assert curvatures.min() < -1e3
    else:
        assert f.weak_convexity == pytest.approx(max(-curvatures.min(), 0), rel=5e-3, abs=1e-4)
    assert not f.has_grad or f.smoothness == pytest.approx(abs(curvatures).max(), rel=1e-3)
    assert (f.profile.violation is None) != isinstance(f, rv.MCP | rv.SCAD)


@parametrize_profiles
def test_prox_attains_the_minimum_over_a_dense_grid(f, s):
    critical = [c / f.weak_convexity for c in (0.999, 1, 1.001)] if 0 < f.weak_convexity < math.inf else []
    for step in [1e-6, 0.05, 0.7, 3, 12, 400, *critical]:
        u = np.linspace(0, 6 + 3 * step**0.75, 301)
        # Refine the inputs around a jump of the prox.
        for _ in range(4):
            index = (np.diff(f.prox(u, step)) - 2 * np.diff(u)).argmax()
            u = np.union1d(u, np.linspace(u[index], u[index + 1], 20))
        grid = np.union1d(np.linspace(0, u[-1], 4000), np.geomspace(1e-9, u[-1], 1000))
        grid_minimum = (step * s(grid) + (grid - u[:, None]) ** 2 / 2).min(1)
        per_entry = f._prox(-u, np.full_like(u, step))
        for w in f.prox(u, step), -per_entry, f.prox(u.astype(np.float32), step).astype(float):
            slack = 1e-12 if w.dtype == float and not np.array_equal(w, w.astype(np.float32)) else 3e-7
            assert np.all(
                step * s(abs(w)) + (w - u) ** 2 / 2 <= grid_minimum * (1 + slack) + 1e-13 * (1 + step) + slack * 1e-3
            )


@parametrize_builtins
def test_prox_agrees_on_complex_entries_tensors_and_threads(f, s, rng, force_multiple_chunks):
    x = 3 * rng.normal(size=3000)
    expected = f._prox(x, np.full_like(x, 0.8))
    assert f.prox(x, 0.8) == pytest.approx(expected, abs=1e-9)
    assert f.prox(x * 1j, 0.8) == pytest.approx(expected * 1j, abs=1e-9)
    tensor = torch.tensor(x[:30], requires_grad=True)
    f.prox(tensor, 0.3).sum().backward()
    assert tensor.grad.numpy() == pytest.approx((f.prox(x + 1e-6, 0.3) - f.prox(x - 1e-6, 0.3))[:30] / 2e-6, abs=1e-5)


@parametrize_builtins
def test_a_profile_works_as_a_training_loss(f, s, rng):
    target = rng.normal(size=(5, 4))
    prediction = torch.tensor(target + rng.normal(size=(5, 4)) * (np.arange(4) > 0), requires_grad=True)
    loss = rv.nn.RobustLoss(f)(prediction, torch.tensor(target))
    loss.backward()
    residual = prediction.detach().numpy() - target
    assert loss.item() == pytest.approx(s(abs(residual)).mean())
    assert prediction.grad.numpy() == pytest.approx(f.derivative(residual) / 20)


def test_prox_applies_centres_and_weights(rng):
    y = rng.normal(size=9)
    weights = np.arange(9.0)
    x = 3 * rng.normal(size=9)
    expected = [c + rv.Cauchy().prox([u - c], w)[0] if w else u for c, w, u in zip(y, weights, x)]
    assert rv.Cauchy(y, weights=weights).prox(x) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("create_function", "message"),
    [
        (lambda: rv.Admissible(lambda w: w**3), "s.w./w² rises"),
        (lambda: rv.Admissible(lambda w: 1 + w), "s.0. is not 0"),
        (lambda: rv.Admissible(lambda w: np.minimum(w, 1)), "does not rise"),
        (lambda: rv.Admissible(rv.MCP().profile), "does not rise"),
        (lambda: CAUCHY @ CAUCHY, "composition is not admissible"),
        (lambda: rv.Barron(alpha=3), "at most 2"),
        (lambda: rv.Lp(p=0), "above 0"),
        (lambda: rv.SCAD(gamma=1), "above 1"),
        (lambda: rv.LogSum().conjugate(), "not convex"),
        (lambda: rv.TV(profile=LOG).prox(np.ones(4)), "not convex"),
    ],
)
def test_invalid_profiles_are_rejected(create_function, message):
    with pytest.raises(ValueError, match=message):
        create_function()


@pytest.mark.parametrize("f", [*BUILTIN, next(iter(USER_DEFINED))], ids=repr)
def test_tensors_agree_and_stay_on_their_device(f, device):
    x = np.geomspace(1e-4, 300, 97) * (-1) ** np.arange(97) * (np.arange(97) > 0)
    small_step = 0.45 / f.weak_convexity if 0 < f.weak_convexity < math.inf else 0.1
    for step in small_step, 23.0:
        tensor = device(x)
        with device.assert_no_host_transfer() if f in BUILTIN else contextlib.nullcontext():
            result = f.prox(tensor, step)
        assert np.allclose(device.to_numpy(result), f.prox(x, step), rtol=1e-7, atol=1e-9)


def test_user_defined_profile_accepts_many_distinct_weights(rng, monkeypatch):
    monkeypatch.setattr("resolvent.functions.profiles.hull._MAX_HULL_COUNT", 40)
    x = 6 * rng.normal(size=20_000)
    weights = 12 * rng.random(20_000) * (rng.random(20_000) < 0.9)
    actual = rv.Admissible(np.log1p, weights=weights).prox(x)
    expected = rv.LogSum(weights=weights).prox(x)
    assert abs(actual - expected).max() < 1e-6
