import os
from pathlib import Path

import pytest

from resolvent.io.atomic import find_unused_path, require_free_space, require_writable, write_atomically


def test_failed_writer_leaves_all_targets_unchanged(tmp_path):
    def raise_disk_full(file):
        raise OSError(28, "ignored")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match=r"cannot write .*b: No space left"):
        write_atomically({tmp_path / "a": lambda file: file.write(b"new"), tmp_path / "b": raise_disk_full})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_write_preserves_permissions_and_symbolic_links(tmp_path):
    target = tmp_path / "target"
    target.touch(0o640)
    (tmp_path / "link").symlink_to(target)
    write_atomically({tmp_path / "link": lambda file: file.write(b"new")})
    assert (tmp_path / "link").is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["hard_link"], "also an input"),
        (["out", "./out"], "also another output"),
        (["."], "not a regular file"),
        (["missing/out"], "does not exist"),
    ],
)
def test_unsafe_outputs_are_rejected(tmp_path, monkeypatch, outputs, message):
    monkeypatch.chdir(tmp_path)
    Path("input").touch()
    os.link("input", "hard_link")
    with pytest.raises(ValueError, match=message):
        require_writable(list(map(Path, outputs)), [Path("input")])


def test_unused_path_is_numbered_before_the_suffix(tmp_path):
    path = tmp_path / "a.nii.gz"
    assert find_unused_path(path) == path
    path.touch()
    (tmp_path / "a-2.nii.gz").touch()
    assert find_unused_path(path, ".nii.gz").name == "a-3.nii.gz"


def test_insufficient_space_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"the output needs 1e\+12 GB"):
        require_free_space(tmp_path, 10**21, "the output")
