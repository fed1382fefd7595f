from pathlib import Path

import pytest

from resolvent.io.batch import BatchItem, list_image_files, plan_batch_items


@pytest.fixture(autouse=True)
def create_input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/nested").mkdir(parents=True)
    for name in "z10.png", "z2.TIF", "psf.npy", ".hidden.png", "notes.txt", "nested/a.png":
        Path("in", name).touch()


def test_directory_lists_visible_images_in_natural_order():
    assert list_image_files([Path("in")], [Path("in/psf.npy")]) == [Path("in/z2.TIF"), Path("in/z10.png")]


@pytest.mark.parametrize(("suffix", "expected"), [(None, ["z2.TIF", "z10.png"]), ("npy", ["z2.npy", "z10.npy"])])
def test_batch_output_names(suffix, expected):
    items, is_batch = plan_batch_items([Path("in")], Path("out"), suffix, False, [Path("in/psf.npy")])
    assert is_batch
    assert [item.output for item in items] == [Path("out", name) for name in expected]


def test_single_file_and_stack_are_not_batches():
    files = [Path("in/z2.TIF"), Path("in/z10.png")]
    output = Path("out.tif")
    assert plan_batch_items(files[:1], output, None, False, []) == ([BatchItem(files[:1], output)], False)
    assert plan_batch_items(files[::-1], output, None, True, []) == ([BatchItem(files, output)], False)


@pytest.mark.parametrize(
    ("output", "suffix", "message"), [("out.png", None, "need a directory"), ("out", "gif", "suffix must be one of")]
)
def test_invalid_batch_output_is_rejected(output, suffix, message):
    with pytest.raises(ValueError, match=message):
        plan_batch_items([Path("in")], Path(output), suffix, False, [])
