"""Inputs of `resolvent ct` and `resolvent mri`."""

import json

import h5py
import numpy as np
import PIL.Image
import pytest
import tifffile

import resolvent as rv
from resolvent.imaging.phantom import ellipses, ring_of_coils

PHANTOM = np.pad(ellipses(32), 4)
RADON = rv.Radon((2, 40, 40), np.arange(30) * np.pi / 30, center=21)
SINOGRAMS = RADON(np.stack([PHANTOM, PHANTOM.T]) / 10)
KSPACE = rv.Sense(ring_of_coils(40, 4), (np.arange(40) % 2 == 0) | (abs(np.arange(40) - 20) < 8))(1e-6 * PHANTOM)


def load_png(name):
    return np.asarray(PIL.Image.open(name))


@pytest.mark.parametrize("theta", [np.degrees(RADON.angles), RADON.angles, None])
def test_ct_reads_data_exchange(run_command, theta):
    counts = np.uint16(100 + 30_000 * np.exp(-SINOGRAMS)).swapaxes(0, 1)
    counts[3, 1, 9] = 50
    with h5py.File("scan.h5", "w") as file:
        file["exchange/data"] = counts
        file["exchange/data_dark"] = np.full((3, 2, 40), 100, np.uint16)
        file["exchange/data_white"] = np.full((4, 2, 40), 30_100, np.uint16)
        if theta is not None:
            file["exchange/theta"] = theta
    status, stdout, stderr = run_command("ct scan.h5 -o out.tif --tol 1e-3 --json")
    assert status == 0
    assert json.loads(stdout)["center"] == pytest.approx(21, abs=0.3)
    assert "Rays excluded" in stderr
    assert abs(10 * tifffile.imread("out.tif") - [PHANTOM, PHANTOM.T]).mean() < 0.03
    assert run_command("ct scan.h5 -o out.png --rows 1 --views ::2 --tol 1e-2 --report r.html")[0] == 0
    assert load_png("out.png").shape == (40, 40)


def test_ct_reads_arrays_in_both_layouts(run_command):
    np.save("sinograms.npy", SINOGRAMS)
    np.save("counts.npy", 500 * np.exp(-SINOGRAMS).swapaxes(0, 1))
    np.savetxt("angles.txt", np.degrees(RADON.angles))
    np.save("flat.npy", np.full((2, 40), 500))
    expected = rv.ct(SINOGRAMS, RADON.angles, 21, weight=0.01).x
    for source in (
        "sinograms.npy --layout sinograms --angles 0:180",
        "counts.npy --layout projections --angles angles.txt --flat flat.npy --keep-stripes",
    ):
        assert run_command(f"ct {source} -o out.npy --center 21 --weight 0.01")[0] == 0
        assert np.allclose(np.load("out.npy"), expected, atol=1e-3)
    assert "--layout" in run_command("ct sinograms.npy -o out.npy")[2]
    assert "30 angles, but 2 views" in run_command("ct counts.npy --layout sinograms --angles angles.txt -o out.npy")[2]


def test_mri_reads_fastmri_and_arrays(run_command):
    with h5py.File("knee.h5", "w") as file:
        file["kspace"] = np.stack([KSPACE, 2 * KSPACE])
        file.attrs["acquisition"] = "CORPD"
        file["ismrmrd_header"] = "<reconSpace>\n<matrixSize>\n<x>32</x>\n<y>36</y>\n<z>1</z></matrixSize></reconSpace>"
    assert run_command("mri knee.h5 -o out.h5 --tol 1e-3 --report r.html")[0] == 0
    with h5py.File("out.h5") as file:
        assert file.attrs["acquisition"] == "CORPD"
        assert abs(file["reconstruction"][1] / 2e-6 - PHANTOM[4:-4, 2:-2]).mean() < 0.03
    np.save("k.npy", np.moveaxis(KSPACE, 0, -1))
    assert run_command("mri k.npy --coil-axis -1 --complex -o out.npy --tol 1e-3 --report r.html")[0] == 0
    assert np.allclose(1e6 * np.load("out.npy"), 1e6 * rv.mri(KSPACE, tol=1e-3).x, atol=1e-3)
    np.save("image.npy", PHANTOM)
    assert "k-space is complex" in run_command("mri image.npy -o out.npy")[2]
