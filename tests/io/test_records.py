import numpy as np
import pytest

from resolvent.io.headers import ArrayHeader, read_npz_headers
from resolvent.io.records import read_record, write_record


@pytest.fixture
def record_path(tmp_path):
    write_record(tmp_path / "record.npz", "test", 2, {"weight": np.float32(0.5)}, {"x": np.arange(3.0)})
    return tmp_path / "record.npz"


def test_record_round_trip(record_path):
    header, arrays = read_record(record_path, "test", 2)
    assert header == {"format": "test", "version": 2, "weight": 0.5}
    assert {name: array.tolist() for name, array in arrays.items()} == {"x": [0, 1, 2]}
    assert read_record(record_path, "test", 3, load_arrays=False) == (header, {})
    assert read_npz_headers(record_path)["x"] == ArrayHeader((3,), np.dtype(float))


@pytest.mark.parametrize(("kind", "version", "message"), [("other", 2, "another kind"), ("test", 1, "later release")])
def test_other_kind_or_newer_version_is_rejected(record_path, kind, version, message):
    with pytest.raises(ValueError, match=message):
        read_record(record_path, kind, version)
