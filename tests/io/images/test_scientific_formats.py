"""Scientific formats, with inputs written by each format's reference library."""

import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import tifffile
from astropy.io import fits
from astropy.wcs import WCS

import resolvent as rv

VOLUME = np.random.default_rng(0).integers(0, 2000, (5, 12, 14)).astype(np.int16)
PLANE = VOLUME[0]


def save_series(directory, volume=VOLUME, positions=None):
    Path(directory).mkdir(exist_ok=True)
    series = pydicom.uid.generate_uid()
    for name, plane, position in zip("EACBD", volume, positions or range(5)):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.CTImageStorage
        dataset.SeriesInstanceUID = series
        dataset.PatientName = "Phantom"
        dataset.set_pixel_data(plane, "MONOCHROME2", 16)
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient = [10, 20, 1.5 * position]
        dataset.PixelSpacing = [0.5, 0.5]
        dataset.RescaleSlope = 2
        dataset.RescaleIntercept = -1000
        dataset.save_as(f"{directory}/{name}", enforce_file_format=True)
    return series


def save_mat73(name, **variables):
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, value in variables.items():
            file[key] = np.atleast_2d(value).T


def test_fits_preserves_header_scaling_and_blanks(run_command):
    stored = PLANE.copy()
    stored[3, 4] = -99
    unit = fits.ImageHDU(stored, name="SCI")
    unit.header.update(BSCALE=0.5, BZERO=10, BLANK=-99, OBJECT="M31")
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"OBSERVER": "Me"})), unit]).writeto("in.fits")
    assert run_command("denoise in.fits -o out.fits --weight 50")[0] == 0
    with fits.open("out.fits") as units:
        assert (units[0].header["OBSERVER"], units["SCI"].header["OBJECT"]) == ("Me", "M31")
        assert np.allclose(units["SCI"].data, rv.denoise(fits.getdata("in.fits"), weight=50).x, atol=1e-2)


def test_upscaled_fits_preserves_unsigned_dtype_and_world_coordinates(run_command):
    header = fits.Header({"CRPIX1": 3.0, "CRPIX2": 5.0, "CD1_1": 0.1, "CD1_2": 0.02, "CD2_1": 0.0, "CD2_2": 0.1})
    fits.writeto("in.FIT", np.full((6, 8), 50_000, np.uint16), header)
    assert run_command("upscale in.FIT -o out.fits --factor 3")[0] == 0
    data, written = fits.getdata("out.fits", header=True)
    assert data.dtype == np.uint16
    assert np.array_equal(data, np.full((18, 24), 50_000))
    assert np.allclose(WCS(written).pixel_to_world_values(7, 4), WCS(header).pixel_to_world_values(2, 1))


def test_nifti_preserves_affine_and_units(run_command):
    affine = np.array([[0, -1, 0, 5], [2, 0, 0, 6], [0, 0, 1, 7], [0, 0, 0, 1.0]])
    volume = nibabel.Nifti1Image(VOLUME, affine)
    volume.header.set_slope_inter(0.5, -3)
    volume.to_filename("in.nii.gz")
    assert (
        run_command("denoise in.nii.gz -o out.nii.gz --weight 50")[0]
        == run_command("upscale in.nii.gz -o up.nii --weight 5")[0]
        == 0
    )
    written = nibabel.load("out.nii.gz")
    expected = rv.denoise(VOLUME / 2 - 3, weight=50, spacing=(2, 1, 1)).x
    assert np.allclose(written.affine, affine)
    assert np.allclose(written.get_fdata(), expected, atol=0.5)
    assert np.allclose(nibabel.load("up.nii").affine @ [0.5, 2.5, 4.5, 1], affine @ [0, 1, 2, 1])


def test_dicom_series_is_one_volume_sorted_by_position(run_command):
    series = save_series("ct")
    expected = rv.denoise(2.0 * VOLUME - 1000, weight=100, spacing=(3, 1, 1)).x
    assert run_command("denoise ct -o out.nii --weight 100")[0] == run_command("denoise ct -o out --weight 100")[0] == 0
    volume = nibabel.load("out.nii")
    last = pydicom.dcmread("out/D")
    assert np.allclose(volume.get_fdata().T, expected, atol=1)
    assert np.allclose(volume.affine @ [2, 0, 4, 1], [-11, -20, 6, 1])
    assert np.allclose(pydicom.pixels.apply_modality_lut(last.pixel_array, last), expected[4], atol=2)
    assert last.PatientName == "Phantom"
    assert last.ImageType[0] == "DERIVED"
    assert last.SeriesInstanceUID != series
    assert last.SOPInstanceUID != pydicom.dcmread("ct/D").SOPInstanceUID
    assert run_command("upscale ct/A -o one.dcm --weight 1")[0] == 0
    assert (one := pydicom.dcmread("one.dcm")).pixel_array.shape == (24, 28)
    assert one.PixelSpacing == [0.25, 0.25]


@pytest.mark.parametrize("save", [save_mat73, lambda name, **variables: scipy.io.savemat(name, variables)])
def test_classic_and_hdf5_matlab_files(run_command, save):
    save("in.mat", photo=PLANE / 7, peak=3.0)
    save("psf.mat", row=[1.0, 2.0, 4.0], other=np.ones((3, 3)))
    assert run_command("deblur in.mat --psf psf.mat:row -o out.mat --weight 2")[0] == 0
    written = scipy.io.loadmat("out.mat")
    assert np.allclose(written["photo"], rv.deblur(PLANE / 7, [[1, 2, 4]], weight=2).x)
    assert written["peak"] == 3


def test_hdf5_and_npz_preserve_names_and_attributes(run_command):
    with h5py.File("in.h5", "w") as file:
        file["scan/a"] = VOLUME
        file["scan/b"] = PLANE
        file["scan/b"].attrs["unit"] = "counts"
    np.savez("in.npz", image=PLANE)
    assert (
        run_command("denoise in.h5:scan/b -o out.h5 --weight 0")[0]
        == run_command("denoise in.npz -o out.npz --weight 0")[0]
        == 0
    )
    with h5py.File("out.h5") as file:
        assert np.array_equal(file["scan/b"], PLANE)
        assert file["scan/b"].attrs["unit"] == "counts"
    assert np.array_equal(np.load("out.npz")["image"], PLANE)


def test_files_are_stacked_in_natural_order(run_command):
    Path("planes").mkdir()
    for number, plane in zip((1, 2, 9, 10, 11), VOLUME):
        tifffile.imwrite(f"planes/z{number}.tif", plane)
    assert run_command("denoise planes --stack -o out.tif --weight 0")[0] == 0
    assert np.array_equal(tifffile.imread("out.tif"), VOLUME)


@pytest.mark.parametrize("name", ["a.fits", "a.nii", "a.nii.gz", "a.mat", "a.h5", "a.npz", "a.dcm"])
@pytest.mark.parametrize("fraction", [0.02, 0.7])
def test_truncated_files_are_rejected(run_command, name, fraction):
    large_volume = np.tile(VOLUME, (1, 6, 6))
    save_series("ct", large_volume)
    np.save("in.npy", large_volume[0])
    assert run_command(f"denoise {'ct/A' if name == 'a.dcm' else 'in.npy'} -o {name} --weight 0")[0] == 0
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    status, _, stderr = run_command(f"denoise {name} -o out.tif")
    assert (status, stderr.count("\n")) == (2, 1)
    assert name in stderr
    assert not Path("out.tif").exists()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("denoise two.npz -o out.npy", "FILE:NAME"),
        ("denoise two.npz:c -o out.npy", "no array 'c'"),
        ("denoise two.npz:a -o two.npz", "also an input"),
        ("denoise pickled.npz -o out.npy", "never unpickled"),
        ("denoise two.npz:a -o out.dcm", "only from DICOM"),
        ("denoise ct -o out.dcm", "directory"),
        ("denoise ct -o ct", "also an input"),
        ("denoise gap -o out.nii", "evenly spaced"),
        ("denoise huge.h5 -o out.npy", "limit"),
    ],
)
def test_invalid_input_is_rejected_without_writing(run_command, tmp_path, command_line, message):
    np.savez("two.npz", a=PLANE, b=PLANE)
    np.savez("pickled.npz", a=np.full((2, 2), None))
    save_series("ct")
    save_series("gap", positions=[0, 1, 2, 4, 5])
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("data", (10**5, 10**5), "f4", chunks=True)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    status, _, stderr = run_command(command_line)
    assert (status, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_missing_extra_reports_install_command(run_command, monkeypatch):
    np.save("in.npy", PLANE)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    status, _, stderr = run_command("denoise in.npy -o out.nii")
    assert status == 2
    assert "pip install 'resolvent[formats]'" in stderr
