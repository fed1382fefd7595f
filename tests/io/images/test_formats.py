"""The image readers and writers, called directly."""

import math
import pickle

import h5py
import numpy as np
import pytest

from resolvent.io.atomic import write_atomically
from resolvent.io.images.chunked_output import open_chunked_output, write_zarr
from resolvent.io.images.containers import select_array_name
from resolvent.io.images.formats import ZARR, get_format, open_image, read_image, read_stack
from resolvent.io.images.image import Image, compute_relative_spacing
from resolvent.io.images.scans import read_exchange, read_fastmri

PLANE = np.arange(30, dtype=np.uint16).reshape(5, 6) * 2000
VOLUME = np.arange(120.0).reshape(4, 5, 6)
LOSSLESS_SUFFIXES = ".png", ".tif", ".npy", ".npz", ".h5", ".zarr", ".mat", ".fits", ".nii", ".nii.gz"


def write_image(path, image):
    if get_format(path) is ZARR:
        write_zarr(path, image)
    else:
        write_atomically({path: lambda file: get_format(path).write(file, image)})
    return path


@pytest.mark.parametrize("suffix", LOSSLESS_SUFFIXES)
def test_round_trip_preserves_values_and_dtype(tmp_path, suffix):
    data = read_image(write_image(tmp_path / f"a{suffix}", Image(PLANE, "YX"))).data
    assert data.dtype == PLANE.dtype
    assert np.array_equal(data, PLANE)


@pytest.mark.parametrize("suffix", [".tif", ".npy", ".npz", ".h5", ".zarr", ".mat"])
def test_complex_round_trip(tmp_path, suffix):
    data = VOLUME * (1 + 2j)
    assert np.array_equal(read_image(write_image(tmp_path / f"a{suffix}", Image(data, "ZYX"))).data, data)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_colour_and_alpha_round_trip(tmp_path, suffix):
    image = Image(np.dstack([PLANE, PLANE // 2, PLANE // 3]), "YXC", PLANE[::-1, :, None])
    loaded = read_image(write_image(tmp_path / f"a{suffix}", image))
    assert loaded.axes == "YXC"
    assert np.array_equal(loaded.data, image.data)
    assert np.array_equal(loaded.alpha, image.alpha)


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_lazy_volume_matches_numpy_indexing_after_pickling(tmp_path, suffix):
    volume = open_image(write_image(tmp_path / f"a{suffix}", Image(VOLUME, "ZYX"))).data
    view = pickle.loads(pickle.dumps(volume.swapaxes(0, 2)[1::2, 3][:, 1:]))
    expected = VOLUME.swapaxes(0, 2)[1::2, 3][:, 1:]
    assert view.shape == expected.shape
    assert np.array_equal(np.asarray(view), expected)
    with pytest.raises(ValueError, match="positive step"):
        volume[::-1]


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_interrupted_chunked_output_preserves_the_existing_array(tmp_path, suffix):
    path = write_image(tmp_path / f"a{suffix}", Image(PLANE, "YX"))
    with pytest.raises(KeyboardInterrupt), open_chunked_output(path, (2, 2), PLANE.dtype, (1, 2), Image(PLANE, "YX")):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert np.array_equal(read_image(path).data, PLANE)


def test_stack_adds_a_z_axis_and_rejects_different_shapes(tmp_path):
    first = write_image(tmp_path / "a.png", Image(PLANE, "YX"))
    second = write_image(tmp_path / "b.png", Image(PLANE.T, "YX"))
    assert read_stack([first, first]).axes == "ZYX"
    with pytest.raises(ValueError, match=r"cannot stack .*b\.png"):
        read_stack([first, second])


def test_array_selection_prefers_the_only_image():
    assert select_array_name({"scale": (1, 1), "angles": (9,), "image": (5, 6)}, None) == "image"
    assert select_array_name({"a/b": (5, 6), "c": (5, 6)}, "/a/b") == "a/b"
    with pytest.raises(ValueError, match="FILE:NAME"):
        select_array_name({"a": (5, 6), "b": (5, 6)}, None)


@pytest.mark.parametrize(
    ("axes", "spacing", "expected"),
    [
        ("ZCYX", {"Z": 2.0, "Y": 0.5, "X": 0.5}, [4, 1, 1]),
        ("TYX", {"Y": 1.0, "X": 3.0}, [math.inf, 1, 3]),
        ("ZYX", {"Y": 1.0, "X": 3.0}, [1, 1, 1]),
    ],
)
def test_relative_spacing(axes, spacing, expected):
    assert compute_relative_spacing(Image(np.zeros((2,) * len(axes)), axes, spacing=spacing)) == expected


def test_data_exchange_rows_become_the_first_axis(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["exchange/data"] = VOLUME
        file["exchange/data_white"] = VOLUME[0]
        file["exchange/theta"] = np.arange(4.0)
        file["exchange/theta"].attrs["units"] = "deg"
    scan = read_exchange(tmp_path / "scan.h5", slice(1, 3))
    assert np.array_equal(scan.data, VOLUME[:, 1:3].swapaxes(0, 1))
    assert np.array_equal(scan.flat, VOLUME[0, 1:3, None])
    assert (scan.dark, scan.unit) == (None, "deg")


def test_single_coil_fastmri_gets_a_coil_axis(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["kspace"] = 1j * VOLUME
    assert np.array_equal(read_fastmri(tmp_path / "scan.h5", slice(2)).data, 1j * VOLUME[:2, None])
    with pytest.raises(ValueError, match="none of its 4 slices"):
        read_fastmri(tmp_path / "scan.h5", slice(9, None))
