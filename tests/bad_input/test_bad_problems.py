"""Solvers, operators, functions and estimators on corrupted input. Every case is listed as rejected or solved."""

from functools import cache

import numpy as np
import pytest
import scipy.ndimage
from invalid_inputs import (
    CORRUPTIONS,
    INVALID_SCALARS,
    SCALES,
    assert_close,
    call_or_none_if_rejected,
    corrupt_array,
    is_finite,
    sample_cases,
)

import resolvent as rv

RNG = np.random.default_rng(0)
SHAPE = (8, 8)
A = RNG.standard_normal((12, 4))
IMAGE = RNG.random(SHAPE)
Y = A @ [2, 0, -1, 0] + 0.1 * RNG.standard_normal(12)

NONFINITE = {"nan", "inf", "all nan"}
ALWAYS_REJECTED = NONFINITE | {"empty", "text"}
WRONG_RANK = {"number", "lower rank", "higher rank"}
WRONG_SHAPE = WRONG_RANK | {"one entry", "one row"}
# The squares of these values overflow or underflow in double precision.
OUT_OF_RANGE = {"largest", "subnormal"}


def build_least_squares_term(y=Y, A=A):
    return rv.SquaredL2(y) @ rv.as_operator(A)


def build_deblurring_term(y):
    return rv.SquaredL2(y) @ rv.Convolution(rv.gaussian_psf(0.5), SHAPE)


def smooth_image(x):
    return (x + scipy.ndimage.uniform_filter(x, 3, mode="wrap")) / 2


def compute_weight(y):
    """Return a regularisation weight proportional to the largest modulus of `y`, without raising on invalid `y`."""
    if np.asarray(y).dtype.kind == "U":
        return 0.1
    with np.errstate(all="ignore"):
        return 0.1 * float(np.nan_to_num(abs(y)).max(initial=0))


@cache
def load_network():
    return rv.nn.load_denoiser("realsn")


# Each value is a function of one array, a valid array, and the power of that array's scale by which the solution
# scales (None if there is no such power).
SOLVER_CALLS = {
    "least squares": (lambda y: rv.solve(build_least_squares_term(y)), Y, 1),
    "lasso": (lambda y: rv.solve(build_least_squares_term(y) + compute_weight(y) * rv.L1()), Y, 1),
    "non-negative": (
        lambda y: rv.solve(build_least_squares_term(y) + rv.NonNegative(), method="fista", max_iter=300),
        Y,
        1,
    ),
    "matrix": (lambda A: rv.solve(build_least_squares_term(A=A) + rv.NonNegative(), max_iter=300), A, -1),
    "x0": (lambda x0: rv.solve(build_least_squares_term() + rv.L1(), x0=x0, max_iter=300), np.ones(4), 0),
    "tv": (
        lambda y: rv.solve(build_deblurring_term(y) + compute_weight(y) * rv.TV(), tol=1e-4, max_iter=300),
        IMAGE,
        1,
    ),
    "denoiser": (lambda y: rv.solve(build_deblurring_term(y), denoiser=smooth_image, max_iter=100), IMAGE, 1),
    "network": (lambda y: rv.solve(build_deblurring_term(y), denoiser=load_network(), max_iter=20), IMAGE, None),
    "tikhonov": (lambda y: rv.tikhonov(A, y), Y, 1),
    "tikhonov matrix": (lambda A: rv.tikhonov(A, Y), A, -1),
    "fixed point": (lambda x0: rv.fixed_point(lambda x: x / 2 + 1, x0, max_iter=300), Y, None),
    "feasibility": (lambda x0: rv.find_feasible([rv.Box(0, 1), rv.L2Ball(1.0)], x0, max_iter=100), Y, None),
    "saddle point": (lambda A: rv.saddle_point(rv.Simplex(), A, rv.Simplex(), max_iter=100), A, None),
}
# The further corruptions that each call must reject. All others must converge.
REJECTED_BY_SOLVER = {
    "least squares": WRONG_SHAPE | OUT_OF_RANGE,
    "lasso": WRONG_SHAPE | OUT_OF_RANGE,
    "non-negative": WRONG_SHAPE | OUT_OF_RANGE | {"complex"},
    "matrix": WRONG_SHAPE | {"largest", "complex"},
    "x0": WRONG_SHAPE | {"largest"},
    "tv": WRONG_SHAPE | OUT_OF_RANGE,
    "denoiser": WRONG_SHAPE | OUT_OF_RANGE,
    "network": WRONG_SHAPE | OUT_OF_RANGE,
    "tikhonov": WRONG_SHAPE | OUT_OF_RANGE,
    "tikhonov matrix": WRONG_SHAPE | OUT_OF_RANGE | {"zero"},
    "fixed point": {"largest"},
    "feasibility": {"largest", "complex"},
    "saddle point": WRONG_RANK | {"largest", "complex"},
}


@pytest.mark.parametrize(("name", "corruption"), sample_cases(70, SOLVER_CALLS, CORRUPTIONS))
def test_solver_on_a_corrupted_array(name, corruption):
    call, data, power = SOLVER_CALLS[name]
    result = call_or_none_if_rejected(call, corrupt_array(data, corruption))
    if corruption in ALWAYS_REJECTED | REJECTED_BY_SOLVER[name]:
        assert result is None
        return
    assert result is not None
    # The network is limited to 20 steps, which need not reach the tolerance.
    if name != "network":
        assert result.converged
    if power == 0 or (power and corruption in SCALES):
        assert_close(result.x.astype(complex) / SCALES.get(corruption, 1) ** power, call(data).x, 0.03)


@pytest.mark.parametrize(("offset", "amplitude"), [(0, 1e-30), (0, 1e-7), (3, 1e-14), (3, 1e-7)])
@pytest.mark.parametrize(
    ("method", "problem"),
    [
        ("admm", build_deblurring_term(IMAGE) + 0.03 * rv.TV() + rv.NonNegative()),
        ("admm", rv.L1(IMAGE) + 0.3 * rv.TV()),
        ("condat-vu", build_deblurring_term(IMAGE) + 0.03 * rv.TV()),
        ("douglas-rachford", rv.L1(IMAGE) + rv.L2Ball(2.0)),
    ],
)
def test_nearly_constant_x0_does_not_stop_the_run_early(method, problem, offset, amplitude):
    result = rv.solve(problem, x0=offset + amplitude * IMAGE.T, method=method, tol=1e-4)
    assert result.objective == pytest.approx(rv.solve(problem, tol=1e-4).objective, rel=1e-3)


def test_fixed_point_negligible_relative_to_x0_is_reported():
    assert "counts as zero beside x0" in rv.fixed_point(lambda x: x / 2 + 1, [1e30]).outcome
    assert "counts as zero" not in rv.fixed_point(lambda x: x / 2 + 1, [1.0]).outcome


REJECTED_DENOISER_OUTPUTS = WRONG_SHAPE | {"empty", "text", "complex"}
DIVERGENT_DENOISER_OUTPUTS = NONFINITE | {"huge", "huge single", "largest", "largest single"}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_denoiser_with_corrupted_output(corruption):
    result = call_or_none_if_rejected(
        rv.solve,
        build_deblurring_term(IMAGE),
        denoiser=lambda x: corrupt_array(smooth_image(x), corruption),
        max_iter=30,
    )
    if corruption in REJECTED_DENOISER_OUTPUTS:
        assert result is None
    else:
        assert result is not None
        assert result.converged == (corruption not in DIVERGENT_DENOISER_OUTPUTS)


# Angles this large have no significant digits left modulo 2π.
INVALID_ANGLES = WRONG_RANK | {"huge", "huge single", "largest single", "spike", "complex"}
NON_BINARY = {*SCALES, "constant", "largest single", "subnormal", "spike", "negative", "complex"}
# Each value is a constructor of one array, a valid array, and the further corruptions that must be rejected.
OPERATOR_CASES = {
    "matrix": (rv.as_operator, A, WRONG_RANK),
    "diagonal": (rv.Diagonal, IMAGE, {"number"}),
    "mask": (rv.Mask, IMAGE.round(), NON_BINARY | {"number"}),
    "convolution": (lambda psf: rv.Convolution(psf, SHAPE), IMAGE[:3, :3], WRONG_RANK),
    "downsample": (lambda psf: rv.Downsample(SHAPE, 2, psf), IMAGE[:3, :3], WRONG_RANK),
    "radon": (lambda angles: rv.Radon(SHAPE, angles), Y, INVALID_ANGLES),
    "fan beam": (lambda angles: rv.FanBeam(SHAPE, angles, 20), Y, INVALID_ANGLES),
    "sense": (rv.Sense, np.stack([IMAGE, 1j * IMAGE]), {"number"}),
    "nufft": (lambda points: rv.NUFFT(SHAPE, points), A[:, :2], {"number", "one entry", "lower rank", "complex"}),
    "gradient": (
        lambda spacing: rv.Gradient(SHAPE, spacing),
        IMAGE[0, :2],
        {"zero", "higher rank", "subnormal", "negative", "complex"},
    ),
}


@pytest.mark.parametrize(("name", "corruption"), sample_cases(50, OPERATOR_CASES, CORRUPTIONS))
def test_operator_from_a_corrupted_array(name, corruption):
    create_operator, data, rejected_corruptions = OPERATOR_CASES[name]
    operator = call_or_none_if_rejected(create_operator, corrupt_array(data, corruption))
    if corruption in ALWAYS_REJECTED | {"largest"} | rejected_corruptions:
        assert operator is None
    else:
        assert operator is not None
        # A sum of entries near the largest float32 may overflow.
        if corruption != "largest single":
            assert is_finite(operator(np.ones(operator.input_shape)))


@pytest.mark.parametrize("corruption", ["empty", "number", "one row", "lower rank", "higher rank", "text"])
@pytest.mark.parametrize(
    "operator_class", [rv.Fourier, rv.DCT, rv.Gradient, rv.Identity, rv.Wavelet, rv.UndecimatedWavelet]
)
def test_operator_rejects_input_of_the_wrong_shape_or_dtype(operator_class, corruption):
    assert call_or_none_if_rejected(operator_class(SHAPE), corrupt_array(IMAGE, corruption)) is None


WRONG_LENGTH = {"one entry", "one row", "higher rank"}
# The further corruptions of its first argument that each function must reject, at construction or in `solve`.
REJECTED_BY_FUNCTION = {
    rv.SquaredL2: WRONG_SHAPE | {"largest"},
    rv.L1: WRONG_SHAPE | {"largest"},
    rv.L2: WRONG_SHAPE | {"largest"},
    rv.Huber: WRONG_SHAPE | {"largest"},
    rv.Poisson: WRONG_LENGTH | {"largest", "negative", "complex"},
    rv.Pinball: WRONG_SHAPE | {"largest", "complex"},
    rv.Cauchy: WRONG_SHAPE | {"largest"},
    rv.Linear: WRONG_LENGTH | {"largest"},
    rv.HalfSpace: WRONG_SHAPE | OUT_OF_RANGE | {"zero"},
    rv.Box: WRONG_LENGTH | {"complex"},
}
# These are accepted, but the iteration produces non-finite values, so the run ends with a ConvergenceWarning.
UNCONVERGED_FUNCTION_CASES = {(rv.Poisson, "subnormal"), (rv.Box, "largest")}


@pytest.mark.parametrize(("function_class", "corruption"), sample_cases(50, REJECTED_BY_FUNCTION, CORRUPTIONS))
def test_function_from_a_corrupted_array(function_class, corruption):
    result = call_or_none_if_rejected(
        lambda data: rv.solve(function_class(data) + rv.SquaredL2(abs(Y[::-1])), max_iter=50),
        corrupt_array(abs(Y), corruption),
    )
    if corruption in ALWAYS_REJECTED | REJECTED_BY_FUNCTION[function_class]:
        assert result is None
    else:
        assert result is not None
        assert result.converged == ((function_class, corruption) not in UNCONVERGED_FUNCTION_CASES)


# Each value is a constructor of one number, and the values that must be solved. All others must be rejected.
PARAMETER_CASES = {
    "weight": (lambda value: value * rv.L1(), [0, 1e-300, 1e300]),
    "huber delta": (lambda value: rv.Huber(delta=value), [1e-300, 1e300]),
    "l2 ball radius": (rv.L2Ball, [0, 1e-300, 1e300]),
    "l1 ball radius": (rv.L1Ball, [0, 1e-300, 1e300]),
    "simplex sum": (rv.Simplex, [1e-300, 1e300]),
    "elastic net l1_ratio": (lambda value: rv.ElasticNet(l1_ratio=value), [0, 1e-300]),
    "mcp threshold": (lambda value: rv.MCP(threshold=value), []),
    "log-sum delta": (lambda value: rv.LogSum(delta=value), []),
    "lp exponent": (lambda value: rv.Lp(p=value), [1e-300]),
    "constraint level": (lambda value: rv.AtMost(rv.L1(), value), [0, 1e-300, 1e300]),
}


@pytest.mark.parametrize("value", [value for value in INVALID_SCALARS if not isinstance(value, str)])
@pytest.mark.parametrize("name", PARAMETER_CASES)
def test_function_with_an_extreme_parameter(name, value):
    create_function, accepted_values = PARAMETER_CASES[name]
    problem = build_least_squares_term()
    result = call_or_none_if_rejected(lambda: rv.solve(problem + create_function(value), max_iter=50))
    if value in accepted_values:
        assert result is not None
        # On a simplex whose entries sum to 1e300, the objective overflows.
        assert result.converged == ((name, value) != ("simplex sum", 1e300))
    else:
        assert result is None


ESTIMATOR_OPTIONS = {
    "Lasso": {"alpha": 0.1},
    "ElasticNet": {"alpha": 0.1},
    "GroupLasso": {"groups": 2, "alpha": 0.1},
    "FusedLasso": {"alpha": 0.1, "max_iter": 50},
    "TraceNormRegression": {"alpha": 0.1, "shape": (2, 2), "max_iter": 50},
    "Ridge": {},
    "RidgeCV": {},
    "LassoCV": {"alphas": 4, "cv": 2},
    "RobustRegression": {"max_iter": 20},
    "SparseLogisticRegression": {"max_iter": 50},
}
# The further corruptions of each argument of `fit` that must be rejected. All others must give finite coefficients.
REJECTED_BY_ARGUMENT = {
    "X": WRONG_SHAPE | {"largest", "complex"},
    "y": WRONG_SHAPE | OUT_OF_RANGE | {"complex"},
    "sample_weight": WRONG_LENGTH | OUT_OF_RANGE | {"zero", "negative", "complex"},
}
# Class labels may have any magnitude, but they must be integers and form at least two classes.
REJECTED_LABELS = WRONG_SHAPE | {"constant", "zero", "tiny", "tiny single", "subnormal", "complex"}


def fit_estimator(name, **corruption_by_argument):
    """Return the fitted estimator, or None if `fit` rejects the corrupted arguments."""
    y = 1.0 * (Y > 0) if name == "SparseLogisticRegression" else Y
    arguments = {"X": A, "y": y, "sample_weight": np.ones(len(Y))}
    for argument, corruption in corruption_by_argument.items():
        arguments[argument] = corrupt_array(arguments[argument], corruption)
    estimator = getattr(rv.learn, name)(**ESTIMATOR_OPTIONS[name])
    return call_or_none_if_rejected(estimator.fit, **arguments)


@pytest.mark.parametrize(
    ("name", "argument", "corruption"), sample_cases(100, ESTIMATOR_OPTIONS, REJECTED_BY_ARGUMENT, CORRUPTIONS)
)
def test_estimator_on_a_corrupted_array(name, argument, corruption):
    model = fit_estimator(name, **{argument: corruption})
    is_label_array = (name, argument) == ("SparseLogisticRegression", "y")
    if corruption in ALWAYS_REJECTED | (REJECTED_LABELS if is_label_array else REJECTED_BY_ARGUMENT[argument]):
        assert model is None
        return
    assert model is not None
    assert is_finite([model.coef_, model.intercept_])
    if name == "LassoCV" and corruption in SCALES:
        power = {"X": -1, "y": 1, "sample_weight": 0}[argument]
        assert_close(model.coef_.astype(float) / SCALES[corruption] ** power, fit_estimator(name).coef_, 0.02)
