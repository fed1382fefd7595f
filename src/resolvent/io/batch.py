"""Expansion of command-line paths into the input files and output path of each job."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from resolvent.io.images.chunked_input import is_zarr
from resolvent.io.images.dicom import is_dicom, read_series_uid
from resolvent.io.images.formats import DICOM, Format, get_format, get_format_suffix, split_member
from resolvent.io.images.image import wrap_read_errors


class BatchItem(NamedTuple):
    """The paths of one job."""

    files: list[Path]
    """The input files. Several files are the slices of one volume."""
    output: Path
    """The output file, or the output directory of a DICOM series."""

    @property
    def name(self) -> str:
        """A description of the inputs for messages."""
        return str(self.files[0]) + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    @property
    def is_series(self) -> bool:
        """Whether the output is a DICOM series, with one file per input file."""
        return len(self.files) > 1 and not get_format_suffix(self.output)

    @property
    def format(self) -> Format:
        """The format of the output."""
        return DICOM if self.is_series else get_format(self.output)

    @property
    def outputs(self) -> list[Path]:
        """All paths that the job writes."""
        return [self.output / file.name for file in self.files] if self.is_series else [self.output]


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that sorts slice2 before slice10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path).lower()))]


def _try_read_series_uid(path: Path) -> str | None:
    # A corrupt slice is reported later, by the job that reads it.
    with suppress(OSError, ValueError), wrap_read_errors(path, "DICOM"):
        return read_series_uid(path) if is_dicom(path) else None
    return None


def _is_plain_directory(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def _group_directory_images(directory: Path, excluded: Sequence[Path]) -> list[list[Path]]:
    """Return the images in `directory`: one group per DICOM series, and one per other file."""
    excluded_paths = {path.resolve() for path in excluded}
    groups: dict[object, list[Path]] = {}
    for path in sorted(directory.iterdir(), key=_get_natural_sort_key):
        is_candidate = path.is_file() or (get_format_suffix(path) and is_zarr(path))
        if not is_candidate or path.name.startswith(".") or path.name == "DICOMDIR" or path.resolve() in excluded_paths:
            continue
        if get_format_suffix(path) or is_dicom(path):
            series_uid = _try_read_series_uid(path)
            groups.setdefault(path if series_uid is None else series_uid, []).append(path)
    if not groups:
        raise ValueError(f"the directory {directory} contains no file of a known format")
    return list(groups.values())


def _group_sources(sources: Sequence[Path], excluded: Sequence[Path]) -> list[list[Path]]:
    groups = []
    for source in sources:
        groups += _group_directory_images(source, excluded) if _is_plain_directory(source) else [[source]]
    return groups


def list_image_files(sources: Sequence[Path], excluded: Sequence[Path] = ()) -> list[Path]:
    """Return the files in `sources` and the images in its directories, except `excluded`, in natural order."""
    return sorted((path for group in _group_sources(sources, excluded) for path in group), key=_get_natural_sort_key)


def _get_output_name(group: list[Path], suffix: str | None) -> str:
    """Return the name of a group's output in a batch. A DICOM series gets a directory, which has no suffix."""
    file = split_member(group[0])[0]
    input_suffix = get_format_suffix(file)
    default_suffix = "" if len(group) > 1 else input_suffix or ".dcm"
    return file.name.removesuffix(input_suffix) + (suffix or default_suffix)


def plan_batch_items(
    sources: Sequence[Path], output: Path, suffix: str | None, stack: bool, excluded: Sequence[Path]
) -> tuple[list[BatchItem], bool]:
    """Return the jobs, and whether they form a batch that writes into the directory `output`.

    `suffix` sets the output format of a batch; None keeps the format of each input. `stack` joins all inputs into one
    volume. `excluded` lists auxiliary inputs, such as the PSF, which are skipped in directories.
    """
    if stack:
        return [BatchItem(list_image_files(sources, excluded), output)], False
    groups = _group_sources(sources, excluded)
    is_series = len(groups) == 1 and len(groups[0]) > 1
    if len(sources) == 1 and not _is_plain_directory(output) and (is_series or not _is_plain_directory(sources[0])):
        return [BatchItem(groups[0], output)], False
    if output.is_file() or (get_format_suffix(output) and not _is_plain_directory(output)):
        raise ValueError(
            f"{len(groups)} inputs need a directory as the output, not {output}; --stack joins them into one volume"
        )
    if is_series and suffix is None:
        return [BatchItem(groups[0], output)], False
    if suffix is not None:
        suffix = "." + suffix.lstrip(".")
        get_format(Path("out" + suffix))  # Raises for an unknown suffix.
    return [BatchItem(group, output / _get_output_name(group, suffix)) for group in groups], True
