from pathlib import Path

import numpy as np
import pytest

from resolvent.io.images.dtype_conversion import convert_for_storage
from resolvent.io.images.formats import get_format
from resolvent.io.images.image import Image


@pytest.mark.parametrize(
    ("source_dtype", "solution", "name", "expected", "note"),
    [
        (np.uint8, [0.4, 254.6], "a.tif", np.uint8([0, 255]), None),
        (np.uint8, [-3.0, 300.0], "a.tif", np.float32([-3, 300]), "stored as float32"),
        (np.uint8, [-3.0, 300.0], "a.png", np.uint8([0, 255]), "100 % of the samples were clipped"),
        (np.uint16, [0.0, 65535.0], "a.jpg", np.uint8([0, 255]), "65535 as white"),
        (np.float32, [0.0, 0.2], "a.png", np.uint16([0, 13107]), "1 as white"),
    ],
)
def test_solution_is_converted_to_a_storable_dtype(source_dtype, solution, name, expected, note):
    source = Image(np.array([[0, 1]], source_dtype), "YX")
    image, notes = convert_for_storage(np.float32([solution]), source, get_format(Path(name)))
    assert image.data.dtype == expected.dtype
    assert np.array_equal(image.data, [expected])
    assert note in notes[0] if note else notes == []
