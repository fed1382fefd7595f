"""The imaging tasks on corrupted measurements and options. Each case must be either rejected or solved."""

from functools import cache

import numpy as np
import pytest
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
IMAGE = np.kron(RNG.random((2, 2)), np.ones((5, 6))) + 0.5 + 0.05 * RNG.standard_normal((10, 12))
PSF = np.outer([1.0, 4, 1], [1, 4, 1])
KNOWN = RNG.random(IMAGE.shape) < 0.8
ANGLES = np.arange(8) * np.pi / 8
COILS = np.stack([np.full(IMAGE.shape, 0.6 + 0j), np.full(IMAGE.shape, 0.8j)])
KSPACE = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(IMAGE), norm="ortho"))
SINOGRAM = 0.2 + np.sqrt(np.clip(16 - (np.arange(12) - 5.5) ** 2, 0, None)) + 0.05 * RNG.standard_normal((8, 12))
TASKS = {
    "denoise": (rv.denoise, {"y": IMAGE}),
    "deblur": (rv.deblur, {"y": IMAGE, "psf": PSF}),
    "inpaint": (rv.inpaint, {"y": IMAGE, "known": KNOWN}),
    "upscale": (rv.upscale, {"y": IMAGE, "factor": 2}),
    "ct": (rv.ct, {"sinogram": SINOGRAM, "angles": ANGLES}),
    "mri": (rv.mri, {"kspace": KSPACE}),
}
NETWORK_PRIORS = "learned", "certified", "realsn"
PRIORS = "tv", "wavelet", "invex-tv", "quasi-invex-tv", "lp-tv", *NETWORK_PRIORS
MODELS = [*({"prior": prior} for prior in PRIORS), *({"loss": loss} for loss in ("poisson", "l1", "cauchy"))]

# The corruptions of the measurements that must be rejected. All others must be solved.
ALWAYS_REJECTED = {"all nan", "empty", "number", "text", "largest", "largest single", "subnormal"}
REJECTED_BY_TASK = {
    "denoise": {"inf"},
    "deblur": {"inf", "lower rank", "higher rank"},
    # The infinite entry is at a pixel that is not known, where any value is allowed.
    "inpaint": {"lower rank", "higher rank", "one entry", "one row"},
    "upscale": {"inf"},
    "ct": {"inf", "complex", "lower rank", "one entry", "one row"},
    "mri": {"inf", "lower rank", "zero"},
}


def should_reject_measurements(task, model, corruption):
    if model.get("loss") == "poisson" and (task == "mri" or corruption in ("complex", "negative")):
        return True
    if model.get("prior") in NETWORK_PRIORS and corruption == "lower rank":
        return True
    return corruption in ALWAYS_REJECTED | REJECTED_BY_TASK[task]


def run_task(task, corruption=None, **options):
    """Return the result of `task`, after any `corruption` of its measurements; None if it is rejected."""
    function, arguments = TASKS[task]
    if corruption:
        data_name, data = next(iter(arguments.items()))
        arguments = arguments | {data_name: corrupt_array(data, corruption)}
    return call_or_none_if_rejected(function, **{"max_iter": 60} | arguments | options)


@cache
def compute_reference(task, model_index):
    return run_task(task, **MODELS[model_index])


@pytest.mark.parametrize(
    ("task", "model_index", "corruption"), sample_cases(160, TASKS, range(len(MODELS)), CORRUPTIONS)
)
def test_corrupted_measurements(task, model_index, corruption):
    model = MODELS[model_index]
    result = run_task(task, corruption, **model)
    assert (result is None) == should_reject_measurements(task, model, corruption)
    if result is None:
        return
    if corruption in SCALES:
        assert_close(result.x / SCALES[corruption], compute_reference(task, model_index).x, 0.1)
    elif corruption == "constant" and task not in ("ct", "mri") and result.converged:
        assert_close(result.x, np.array(3.0), 0.01)


@pytest.mark.parametrize("options", [{"prior": "lp-tv"}, {"loss": "cauchy"}, {"weight": 1e4}], ids=str)
def test_constant_image_keeps_its_value(options):
    result = call_or_none_if_rejected(rv.deblur, 3 + 1e-9 * IMAGE * ("weight" in options), PSF, **options)
    assert_close(result.x, np.array(3.0), 1e-3)


# The corruptions that leave a finite, real, non-zero array of the same shape.
VALID_VALUES = {*SCALES, "constant", "largest single", "subnormal", "spike"}
SIGNED_VALUES = VALID_VALUES | {"zero", "negative"}
# A non-finite bin of a flat or dark field is excluded, and the field may be a number or a single frame.
FIELD_FORMS = {"nan", "inf", "number", "one row", "lower rank"}
MULTICOIL = {"kspace": COILS * KSPACE}
# (task, parameter, valid array, other arguments, the corruptions that must be solved). All others must be rejected.
ARRAY_CASES = [
    ("deblur", "psf", PSF, {}, VALID_VALUES | {"one entry", "one row"}),
    ("upscale", "psf", PSF, {}, VALID_VALUES | {"one entry", "one row"}),
    ("inpaint", "known", 1.0 * KNOWN, {}, {"one row"}),
    ("denoise", "x0", IMAGE, {}, SIGNED_VALUES | {"complex"}),
    ("deblur", "x0", IMAGE, {}, SIGNED_VALUES),
    ("denoise", "background", IMAGE / 9, {}, SIGNED_VALUES | {"complex", "number", "one entry"}),
    ("ct", "angles", ANGLES, {}, {"constant", "zero", "tiny", "tiny single", "negative"}),
    ("ct", "flat", np.full((2, 12), 9.0), {}, VALID_VALUES | FIELD_FORMS),
    (
        "ct",
        "dark",
        np.full((2, 12), 0.01),
        {"flat": 9.0},
        (SIGNED_VALUES | FIELD_FORMS) - {"huge", "huge single", "largest single"},
    ),
    ("mri", "mask", 1.0 * KNOWN, {}, {"one row", "lower rank"}),
    ("mri", "kspace", COILS * KSPACE, {}, CORRUPTIONS.keys() - ALWAYS_REJECTED - {"inf", "zero"}),
    ("mri", "coils", COILS, MULTICOIL, SIGNED_VALUES | {"complex"}),
    (
        "mri",
        "noise_scan",
        RNG.standard_normal((2, 30)) + 0j,
        MULTICOIL | {"coils": COILS},
        SIGNED_VALUES | {"complex", "higher rank"},
    ),
]


@pytest.mark.parametrize(("case_index", "corruption"), sample_cases(40, range(len(ARRAY_CASES)), CORRUPTIONS))
def test_corrupted_array_arguments(case_index, corruption):
    task, name, array, other_arguments, solvable_corruptions = ARRAY_CASES[case_index]
    result = run_task(task, **other_arguments, **{name: corrupt_array(array, corruption)})
    assert (result is not None) == (corruption in solvable_corruptions)
    # The solution depends neither on the initial point nor on the scale of the PSF.
    if result and result.converged and (name == "x0" or (name == "psf" and corruption in SCALES)):
        assert_close(result.x, run_task(task, max_iter=2000, **{name: array}).x, 0.1)


# (task, option, prior): the values among `INVALID_SCALARS` that must be solved. All others must be rejected.
ACCEPTED_VALUES = {
    ("denoise", "weight", "tv"): [0],
    ("denoise", "noise", "tv"): [0],
    ("denoise", "spacing", "tv"): [],
    ("denoise", "tol", "tv"): [0, 1e-300, 1e300],
    ("denoise", "max_iter", "tv"): [],
    ("denoise", "channel_axis", "tv"): [-1, 0],
    ("deblur", "weight", "tv"): [0],
    ("deblur", "weight", "invex-tv"): [0],
    ("deblur", "weight", "certified"): [],
    ("deblur", "noise", "tv"): [0],
    ("deblur", "noise", "invex-tv"): [0],
    ("deblur", "noise", "certified"): [0],
    ("ct", "center", "tv"): [0, 1e-300],
    ("ct", "size", "tv"): [],
    ("ct", "source_distance", "tv"): [1e300],
    ("ct", "bin_width", "tv"): [],
    ("ct", "margin", "tv"): [0],
    ("denoise", "contrast", "invex-tv"): [],
    ("denoise", "background", "tv"): [-1, 0, 1e-300],
    ("upscale", "factor", "tv"): [],
}


@pytest.mark.parametrize(("option", "value"), sample_cases(40, ACCEPTED_VALUES, INVALID_SCALARS), ids=str)
def test_extreme_option_values(option, value):
    task, name, prior = option
    result = run_task(task, prior=prior, **{name: value})
    assert (result is not None) == (value in ACCEPTED_VALUES[option])


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_noise_estimate_of_a_corrupted_image(corruption):
    noise = call_or_none_if_rejected(rv.estimate_noise, corrupt_array(IMAGE, corruption))
    if corruption in ALWAYS_REJECTED | {"inf"}:
        assert noise is None
    else:
        assert is_finite(noise)
    if corruption in SCALES:
        assert noise / SCALES[corruption] == pytest.approx(rv.estimate_noise(IMAGE), rel=1e-3)
