"""Versioned records: an .npz file of arrays whose member `header` is JSON. Nothing in a record is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.io.atomic import write_atomically
from resolvent.io.headers import read_npz_headers
from resolvent.io.images.image import wrap_read_errors


def write_record(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write a record atomically. `kind` and `version` are stored in the header as "format" and "version"."""
    header_json = json.dumps({"format": kind, "version": version, **header}, default=float)
    members: dict[str, Any] = {"header": np.frombuffer(header_json.encode(), np.uint8), **arrays}
    write_atomically({path: lambda file: np.savez(file, **members)})


def read_record(path: Path, kind: str, version: int, load_arrays: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header of a record and its arrays, which are empty unless `load_arrays` is set.

    Raises ValueError unless the file is a record of this `kind` whose version is at most `version`.
    """
    with (
        wrap_read_errors(path, "a checkpoint"),
        path.open("rb") as stream,
        np.lib.npyio.NpzFile(stream, allow_pickle=False) as file,
    ):
        for name, member in read_npz_headers(path).items():
            # Records are not compressed, so no array is larger than its file.
            if member.nbytes > path.stat().st_size:
                raise ValueError(f"it is another kind of file, or damaged: {name!r} declares {member.nbytes:,} bytes")
        header = json.loads(file["header"].tobytes()) if "header" in file else {}
        if header.get("format") != kind:
            raise ValueError("it is another kind of file; choose another name")
        if header["version"] > version:
            raise ValueError(f"its format has version {header['version']}, which needs a later release of Resolvent")
        return header, {name: file[name] for name in file.files if load_arrays and name != "header"}
