import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv
from resolvent.imaging.phantom import ellipses, project_ellipses

ANGLES_180 = np.linspace(0, np.pi, 180, endpoint=False)


def compute_relative_error(x, truth):
    return np.linalg.norm(x - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(
    "A",
    [
        rv.Radon((512, 512), ANGLES_180[::3] + 0.01),
        rv.Radon((512, 512), -3 * ANGLES_180[::7], 400, center=210.3, spacing=1.4),
        rv.FanBeam((512, 512), 2 * ANGLES_180[::3], 700, 300, 640, center=322.5, spacing=1.5),
    ],
    ids=repr,
)
def test_projections_are_within_one_per_cent_of_the_analytic_ones(A):
    assert compute_relative_error(A(ellipses(512)), project_ellipses(A)) < 0.01


@pytest.mark.parametrize(
    "A",
    [
        rv.Radon((96, 96), ANGLES_180),
        rv.Radon((96, 96), np.sort(np.random.default_rng(0).uniform(0, 7, 500)), 130, center=60.2),
        rv.FanBeam((96, 96), 2 * ANGLES_180, 150, detectors=120),
        rv.FanBeam((96, 96), 1.3 * ANGLES_180 + 2, 150, detectors=120),
    ],
    ids=["parallel", "uneven", "fan", "short scan"],
)
def test_filtered_back_projection_inverts(A):
    y, x = np.mgrid[-1:1:96j, -1:1:96j]
    blob = np.exp(-20 * (x - 0.2) ** 2 - 50 * (y + 0.3) ** 2)
    assert compute_relative_error(A.fbp(A(blob)), blob) < 0.02


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 50), st.floats(0.3, 3), st.booleans(), st.integers(0, 99))
def test_any_geometry_has_an_exact_adjoint(rows, columns, bins, spacing, is_fan, seed):
    rng = np.random.default_rng(seed)
    angles = np.append(rng.uniform(-7, 7, 5), np.pi / 4 * np.arange(8))
    options = {"detectors": bins, "center": rng.uniform(-5, bins + 5), "spacing": spacing}
    shape = (2, rows, columns)
    A = rv.FanBeam(shape, angles, 30, 10, **options) if is_fan else rv.Radon(shape, angles, **options)
    for B in A, A.pixel_driven():
        x = rng.random(B.input_shape)
        y = rng.random(B.output_shape)
        assert np.vdot(B(x), y) == pytest.approx(np.vdot(x, B.H(y)), rel=1e-12, abs=1e-12)


def test_rotation_axis_is_the_image_centre():
    image = np.zeros((4, 4))
    image[1, 1] = 1
    views = rv.Radon((4, 4), np.deg2rad([0, 90, 180, 270]))(image)
    assert list(views.argmax(axis=1)) == [1, 2, 2, 1]
    assert np.allclose(views[:2], views[2:, ::-1])


@pytest.mark.parametrize("slices", [3, 5])
def test_threaded_stack_matches_single_planes(rng, request, slices):
    x = rng.random((slices, 40, 37))
    operators = rv.Radon(x.shape, ANGLES_180[::5]), rv.FanBeam(x.shape, ANGLES_180[::5], 90)
    plane_operators = [A.with_shape(x.shape[1:]) for A in operators]
    expected = [np.stack([A.H(A(plane)) + A.fbp(A(plane)) for plane in x]) for A in plane_operators]
    request.getfixturevalue("force_multiple_chunks")
    assert all(np.allclose(A.H(A(x)) + A.fbp(A(x)), reference) for A, reference in zip(operators, expected))


def test_pixel_driven_back_projector_approximates_the_adjoint():
    A = rv.FanBeam((48, 48), ANGLES_180[::4], 100, detectors=80)
    y = A(ellipses(48))
    assert 1e-4 < compute_relative_error(A.pixel_driven()(y), A.H(y)) < 0.05


def test_peak_memory_is_proportional_to_image_and_sinogram():
    A = rv.Radon((256, 256), np.linspace(0, 3, 720))
    x = ellipses(256)
    A.H(A(x))
    tracemalloc.start()
    A.H(y := A(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * (x.nbytes + y.nbytes)


def test_radon_passes_gradcheck():
    x = torch.rand(6, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(rv.Radon((6, 5), [0.3, 2.0]), x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rv.Radon((8, 8), np.arange(180)), "radians"),
        (lambda: rv.Radon(8, [0.0]), "image or a stack"),
        (lambda: rv.FanBeam((80, 80), [0.0], 50), "inside the image"),
        (lambda: rv.Radon((8, 8), [0.0]).fbp(np.ones((1, 8)), "box"), "window"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
