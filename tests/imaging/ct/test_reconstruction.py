"""CT reconstruction."""

import cvxpy as cp
import numpy as np
import oracles
import pytest
import scipy.sparse
import torch

import resolvent as rv
from resolvent.imaging.phantom import SHEPP_LOGAN_ELLIPSES, ellipses, project_ellipses

SMALL_PHANTOM = [(value, *(0.7 * size for size in sizes), degrees) for value, *sizes, degrees in SHEPP_LOGAN_ELLIPSES]
LARGE_PHANTOM = [(value, *(1.7 * size for size in sizes), degrees) for value, *sizes, degrees in SHEPP_LOGAN_ELLIPSES]


def make_angles(count, angular_range=np.pi):
    return np.arange(count) * angular_range / count


def compute_snr(x, truth):
    return 20 * np.log10(np.linalg.norm(truth) / np.linalg.norm(np.asarray(x) - truth))


@pytest.mark.parametrize("fan", [{}, {"source_distance": 60}])
def test_objective_matches_cvxpy(fan, rng):
    A = (rv.FanBeam if fan else rv.Radon)((32, 32), make_angles(9), center=15.2, **fan)
    y = project_ellipses(A, SMALL_PHANTOM) + 0.1 * rng.normal(size=A.output_shape)
    y[3, 7] = np.nan
    x = cp.Variable(1024)
    result = rv.ct(y, A.angles, 15.2, weight=0.2, **fan)
    known = np.isfinite(y).ravel()
    misfit = scipy.sparse.csr_array(oracles.build_dense_matrix(A, (32, 32))[known]) @ x - y.ravel()[known]
    optimum = oracles.compute_minimum(
        cp.sum_squares(misfit) / 2 + 0.2 * oracles.build_tv_expression(x, (32, 32)), [x >= 0]
    )
    assert optimum <= np.nansum((A(result.x) - y) ** 2) / 2 + 0.2 * oracles.compute_tv(result.x) <= optimum * (1 + 1e-4)
    assert "linearised" in result.explain()
    assert result.x.min() >= 0


def test_raw_counts_are_reconstructed(rng):
    A = rv.Radon((64, 64), make_angles(40), center=34.5)
    truth = ellipses(64, SMALL_PHANTOM) / 10
    flat = rng.uniform(4000, 6000, (2, 1, 64))
    dark = rng.uniform(90, 110, (2, 1, 64))
    counts = rng.poisson((flat - dark) * np.exp(-A(truth))) + dark
    counts[0, 5, 30], counts[:, :, 41] = 0, 0.7 * counts[:, :, 41]
    for loss in "gaussian", "poisson":
        result = rv.ct(counts.astype(np.uint16), A.angles, flat=flat.repeat(3, axis=1), dark=dark, loss=loss, tol=1e-3)
        assert result.x.shape == (2, 64, 64)
        assert result.x.dtype == np.float32
        assert result.center == pytest.approx(34.5, abs=0.3)
        assert result.cautions[0].endswith(": 1.")
        assert compute_snr(result.x[0], truth) > max(12, compute_snr(result.naive()[0], truth) + 5)


def test_background_and_empty_scan_give_default_geometry():
    A = rv.Radon((40, 40), make_angles(30))
    assert "wider" not in rv.ct(A(ellipses(40)) + 9, A.angles, background=9, weight=0.1, tol=1e-2).explain()
    empty = rv.ct(np.zeros(A.output_shape), A.angles)
    assert empty.center == 19.5
    assert "does not determine" in empty.cautions[0]
    assert not empty.x.any()


def test_negative_transmission_is_excluded():
    A = rv.Radon((40, 40), make_angles(30))
    transmission = np.exp(-A(ellipses(40) / 20))
    transmission[4, 20] = -0.01
    result = rv.ct(transmission, A.angles, flat=1, weight=1e-4, tol=1e-3)
    assert "excluded" in result.explain()
    assert result.misfit()[4, 20] == 0
    assert compute_snr(20 * result.x, ellipses(40)) > 15


def test_truncated_projections_cause_no_bright_ring():
    A = rv.Radon((48, 48), make_angles(60))
    truth = ellipses(48, LARGE_PHANTOM)
    inside = np.hypot(*np.indices((48, 48)) - 23.5) < 23
    y = project_ellipses(A, LARGE_PHANTOM)
    wide, narrow = (rv.ct(y, A.angles, 23.5, wide=choice, weight=0.3, tol=1e-3) for choice in (None, False))
    assert "wider" in wide.explain()
    assert compute_snr(wide.x[inside], truth[inside]) > compute_snr(narrow.x[inside], truth[inside]) + 5


def test_square_object_is_not_detected_as_wide(photograph):
    A = rv.Radon((48, 48), make_angles(60))
    x = photograph[:96:2, :96:2]
    result = rv.ct(A(x), A.angles, weight=0.01, tol=1e-3)
    assert "wider" not in result.explain()
    assert result.center == 23.5
    assert compute_snr(result.x, x) > 20


@pytest.mark.parametrize("options", [{}, {"prior": "wavelet"}, {"loss": "poisson"}], ids=str)
def test_automatic_weight_improves_on_back_projection(options, rng):
    A = rv.Radon((64, 64), make_angles(30), center=29)
    truth = 10 * ellipses(64, SMALL_PHANTOM)
    result = rv.ct(torch.tensor(rng.poisson(A(truth)), dtype=torch.float32), A.angles, 29, tol=1e-3, **options)
    assert isinstance(result.x, torch.Tensor)
    assert compute_snr(result.x, truth) > compute_snr(result.naive(), truth) + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: rv.ct(y.T, make_angles(10)), "transpose"),
        (lambda y: rv.ct(y, np.arange(10) * 18), "radians"),
        (lambda y: rv.ct(y, make_angles(10), 40), "outside the detector's bins"),
        (lambda y: rv.ct(y, make_angles(10), flat=1, dark=5), "swapped"),
        (lambda y: rv.ct(y, make_angles(10), flat=np.ones(5)), "flat has shape"),
        (lambda y: rv.ct(y, make_angles(10), size=10**6), "limit"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((10, 12)))
