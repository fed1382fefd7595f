"""The fixed points of plug-and-play methods, and the guarantee that follows from a denoiser's properties."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv

# Each value creates a scheme from a step size.
SCHEME_FACTORIES = {
    "forward-backward": rv.ForwardBackward,
    "douglas-rachford": rv.DouglasRachford,
    "admm": lambda step: rv.ADMM(penalty=1 / step),
}


def apply_soft_threshold(x):
    return np.sign(x) * np.maximum(abs(x) - 0.05, 0)


@pytest.mark.parametrize("method", SCHEME_FACTORIES)
@pytest.mark.parametrize("boundary", ["periodic", "valid"])
@pytest.mark.parametrize("is_nonnegative", [False, True])
def test_prox_as_denoiser_gives_the_minimiser(method, boundary, is_nonnegative, rng):
    blur = rv.Convolution([[0.1, 0.7, 0.2]], (20, 21), boundary)
    problem = rv.SquaredL2(rng.standard_normal(blur.output_shape)) @ blur
    if is_nonnegative:
        problem = problem + rv.NonNegative()
    # The denoiser is the prox of `penalty` with step 0.5.
    penalty = 0.1 * rv.L1() + 0.2 * rv.SquaredL2()
    denoiser = rv.Denoiser(lambda x: apply_soft_threshold(x) / 1.1, firmly_nonexpansive=True)
    result = rv.solve(problem, denoiser=denoiser, method=SCHEME_FACTORIES[method](0.5), tol=1e-8)
    assert result.x == pytest.approx(rv.solve(problem + penalty, tol=1e-13).x, abs=1e-5)
    assert str(result.guarantee) == "estimated fixed point (declared properties)"
    assert result.objective is None


@given(st.sampled_from(list(SCHEME_FACTORIES)), st.floats(0.05, 0.9), st.floats(0.02, 0.98), st.integers(0, 99))
def test_observed_contraction_never_exceeds_the_reported_factor(method, epsilon, step_fraction, seed):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    # The data term is mu-strongly convex and has a nu-Lipschitz gradient.
    mu = 0.8
    nu = 1.0
    data_term = rv.SquaredL2(rng.standard_normal(6), weights=np.linspace(mu, nu, 6))
    denoiser = rv.Denoiser(lambda x: x + epsilon * rotation @ (x if seed % 2 else abs(x)), residual_lipschitz=epsilon)
    if method == "forward-backward":
        min_step = epsilon / ((1 + epsilon) * mu)
        max_step = min((2 + epsilon) / ((1 + epsilon) * nu), 1.99)
        step = min_step + step_fraction * (max_step - min_step)
        factor = (1 + epsilon) * max(abs(1 - step * mu), abs(1 - step * nu))
    else:
        min_step = epsilon / ((1 + epsilon - 2 * epsilon**2) * mu)
        step = min_step / step_fraction
        factor = (1 + epsilon + epsilon * step * mu * (1 + 2 * epsilon)) / (1 + step * mu * (1 + 2 * epsilon))
    options = {"denoiser": denoiser, "method": SCHEME_FACTORIES[method](step)}
    with pytest.warns(rv.ConvergenceWarning):
        partial_results = [rv.solve(data_term, max_iter=step_count, tol=0, **options) for step_count in range(1, 7)]
    residual_norms = np.linalg.norm(np.diff([result.state.arrays[0] for result in partial_results], axis=0), axis=1)
    assert np.all(residual_norms[1:] <= factor * residual_norms[:-1] + 1e-14)
    limit = rv.solve(data_term, tol=1e-9, max_iter=20_000, **options)
    assert f"contraction factor is {factor:.4g} (declared)" in limit.explain()
    for result in partial_results:
        assert np.linalg.norm(result.x - limit.x) <= result.error_bound + limit.error_bound


def test_step_outside_the_contractive_range_has_no_guarantee_and_reports_the_range():
    expansive_denoiser = rv.Denoiser(lambda x: 1.5 * x, residual_lipschitz=0.5)
    data_term = rv.SquaredL2([1.0, 2.0])
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(data_term, denoiser=expansive_denoiser, method=rv.ADMM(penalty=10))
    assert result.guarantee.kind == "none"
    assert "steps in (0.5, inf)" in result.explain()
    assert result.iterations < 100
    assert np.isfinite(result.x).all()
    assert rv.solve(data_term, denoiser=expansive_denoiser).x == pytest.approx([1.5, 3], rel=1e-4)


@pytest.mark.parametrize("denoiser", [apply_soft_threshold, rv.Denoiser(apply_soft_threshold, residual_lipschitz=1.0)])
def test_insufficient_properties_give_no_guarantee(denoiser, rng):
    result = rv.solve(rv.SquaredL2(rng.standard_normal(3)) @ rng.standard_normal((3, 5)), denoiser=denoiser)
    assert result.converged
    assert result.guarantee.kind == "none"
    assert "Nothing shows" in result.explain()


def test_averaged_denoiser_suffices_only_for_forward_backward(rng):
    data_term = rv.SquaredL2(rng.standard_normal(3)) @ np.eye(3, 5)
    denoiser = rv.Map(lambda x: -0.2 * x, averaged=0.6)
    assert rv.solve(data_term, denoiser=denoiser, method="forward-backward").guarantee.kind == "fixed point"
    assert rv.solve(data_term, denoiser=denoiser, method="douglas-rachford").guarantee.kind == "none"


@pytest.mark.parametrize(
    ("method", "message"),
    [("fista", "fista cannot take a denoiser"), (rv.ForwardBackward(2.0), "outside the convergent range")],
)
def test_unsuitable_method_is_rejected(method, message):
    with pytest.raises(ValueError, match=message):
        rv.solve(rv.SquaredL2([1.0, 2.0]), denoiser=apply_soft_threshold, method=method)
