"""Small files whose headers declare more than the size limit. All must be rejected."""

import gzip
import io
import struct
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import h5py
import nibabel
import numpy as np
import PIL.Image
import pydicom
import pytest
import safetensors.torch
import scipy.io
import tifffile
import zarr
from astropy.io import fits
from networks import build_model, create_perceptron

SIDE = 32_769
SMALL = np.ones((3, 5), np.uint8)
HUGE = SIDE, SIDE


def encode_npy_header(shape=HUGE, descr="<f8"):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def write_npz(path, *header):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", encode_npy_header(*header))


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def write_png(path):
    PIL.Image.fromarray(SMALL).save(path)
    old = path.read_bytes()[12:33]
    new = b"IHDR" + struct.pack(">II", *HUGE) + old[12:17]
    replace_bytes(path, old, new + struct.pack(">I", zlib.crc32(new)))


def write_jpeg(path):
    PIL.Image.fromarray(SMALL).save(path)
    replace_bytes(path, struct.pack(">BHH", 8, 3, 5), struct.pack(">BHH", 8, *HUGE))


def write_tiff(path, tags=("ImageWidth", "ImageLength", "RowsPerStrip"), **options):
    tifffile.imwrite(path, SMALL, metadata=None, compression="zlib", **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in tags:
            file.pages[0].tags[tag].overwrite(SIDE + 15)


def write_hdf5(path, **shapes):
    with h5py.File(path, "w") as file:
        for name, shape in (shapes or {"x": HUGE}).items():
            file.create_dataset(name.replace("__", "/"), shape, "f4")


def write_mat(path):
    scipy.io.savemat(path, {"x": SMALL})
    replace_bytes(path, struct.pack("<ii", 3, 5), struct.pack("<ii", *HUGE))


def write_fits(path):
    path.write_bytes(
        fits.Header({"SIMPLE": True, "BITPIX": 8, "NAXIS": 2, "NAXIS1": SIDE, "NAXIS2": SIDE}).tostring().encode()
    )


def write_nifti(path):
    (header := nibabel.Nifti1Header()).set_data_shape((2000, 2000, 2000))
    path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(header.binaryblock + bytes(4)))


def write_dicom(path):
    header = pydicom.Dataset()
    header.set_pixel_data(np.ones((3, 5, 3), np.uint8), "RGB", 8)
    # The size exceeds the limit only if the colour samples are counted.
    header.Rows = 20_000
    header.Columns = 20_000
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.save_as(path, enforce_file_format=True)


def write_zarr(path, shape=HUGE, chunks=(64, 64)):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4")


DENOISE = "denoise {} -o out.npy"
SPARSIFY = "sparsify networks:create_perceptron {} --weights w.safetensors -o o.safetensors"
CASES = [
    ("a.png", write_png, DENOISE),
    ("a.jpg", write_jpeg, DENOISE),
    ("a.tif", write_tiff, DENOISE),
    ("tiles.tif", lambda path: write_tiff(path, ("TileWidth", "TileLength"), tile=(16, 16)), DENOISE),
    ("a.npy", lambda path: path.write_bytes(encode_npy_header()), DENOISE),
    ("a.npz", write_npz, DENOISE),
    ("text.npz", lambda path: write_npz(path, (9, 9), "|S1000000000"), DENOISE),
    ("a.h5", write_hdf5, DENOISE),
    ("a.mat", write_mat, DENOISE),
    ("hdf.mat", write_hdf5, DENOISE),
    ("a.fits", write_fits, DENOISE),
    ("a.nii", write_nifti, DENOISE),
    ("a.nii.gz", write_nifti, DENOISE),
    ("a.dcm", write_dicom, DENOISE),
    ("a.zarr", write_zarr, DENOISE),
    ("chunks.zarr", lambda path: write_zarr(path, (9, 9), HUGE), DENOISE),
    ("tiled.zarr", write_zarr, DENOISE + " --tile 999"),
    ("endless.zarr", lambda path: write_zarr(path, (10**9, 10**9)), "denoise {} -o out.zarr"),
    ("psf.png", write_png, "deblur small.npy --psf {} -o out.npy"),
    ("mask.h5", write_hdf5, "inpaint small.npy --known {} -o out.npy"),
    ("run.npz", write_npz, "denoise small.npy -o out.npy --checkpoint {}"),
    ("scan.h5", lambda path: write_hdf5(path, exchange__data=(9, *HUGE)), "ct {} -o out.npy"),
    ("flat.h5", lambda path: write_hdf5(path, exchange__data=(9, 2, 9), exchange__data_white=HUGE), "ct {} -o out.npy"),
    ("theta.h5", lambda path: write_hdf5(path, exchange__data=(9, 2, 9), exchange__theta=HUGE), "ct {} -o out.npy"),
    ("k.h5", lambda path: write_hdf5(path, kspace=(2, *HUGE)), "mri {} -o out.npy"),
    ("table.npz", write_npz, "fit {}"),
    ("samples.npz", lambda path: write_npz(path, (2, *HUGE)), SPARSIFY),
    ("many.npz", lambda path: write_npz(path, (10**15, 10)), SPARSIFY),
    ("clean.png", write_png, "train . -o out.safetensors"),
]


@pytest.mark.parametrize(("name", "write", "command_line"), CASES, ids=[case[0] for case in CASES])
def test_oversized_file_is_rejected_before_loading(run_command, name, write, command_line):
    np.save("small.npy", SMALL)
    safetensors.torch.save_file(build_model(create_perceptron).state_dict(), "w.safetensors")
    write(Path(name))
    # The first run imports what the command needs.
    run_command(command_line.format(name))
    tracemalloc.start()
    status, _, stderr = run_command(command_line.format(name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 2
    assert any(word in stderr for word in ("the limit is", "declares", "GB free"))
    assert peak < 10**7


def test_size_limit_applies_to_decompressed_table(run_command, monkeypatch):
    monkeypatch.setattr("resolvent.io.tables.table.MAX_TABLE_BYTES", 10**5)
    Path("t.csv.gz").write_bytes(gzip.compress(b"a,y\n" + b"1,2\n" * 10**6))
    status, _, stderr = run_command("fit t.csv.gz --target y")
    assert status == 2
    assert "the limit is" in stderr
