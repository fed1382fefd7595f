"""Reading and writing of FITS files."""

from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np

from resolvent.backend.optional_dependencies import import_optional
from resolvent.io.images.containers import select_loadable_array_name
from resolvent.io.images.image import Image

# These keywords describe the stored values, so they are invalid for new data.
_STALE_KEYWORDS = "BSCALE", "BZERO", "BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX"


def _apply_scaling(stored: np.ndarray, header: Any) -> np.ndarray:
    """Apply BSCALE and BZERO, and replace BLANK by NaN."""
    scale = header.get("BSCALE", 1)
    zero = header.get("BZERO", 0)
    is_blank = stored == header["BLANK"] if "BLANK" in header and stored.dtype.kind in "iu" else np.False_
    if stored.dtype.kind == "i" and (scale, zero) == (1, 2 ** (8 * stored.itemsize - 1)) and not is_blank.any():
        # FITS stores unsigned integers as signed ones with this offset.
        return stored.astype(f"u{stored.itemsize}") ^ zero
    if (scale, zero) != (1, 0) or is_blank.any():
        return np.where(is_blank, np.nan, stored * np.float64(scale) + zero).astype(np.result_type(stored, np.float32))
    return stored


def read_fits(path: Path, name: str | None) -> Image:
    """Read the header-data unit (HDU) with the name or index `name`, or the first image HDU if `name` is None."""
    fits = import_optional("astropy.io.fits", "formats")
    with fits.open(path, memmap=False, do_not_scale_image_data=True) as hdus:
        hdus_by_index = {str(index): hdu for index, hdu in enumerate(hdus) if hdu.is_image and hdu.shape}
        hdus_by_key = {hdu.name: hdu for hdu in reversed(hdus_by_index.values())} | hdus_by_index
        requested_key = next(iter(hdus_by_index), None) if name is None else name.upper()
        shapes = {key: hdu.shape for key, hdu in hdus_by_key.items()}
        hdu = hdus_by_key[select_loadable_array_name(shapes, requested_key)]
        stored = hdu.data
        header = hdu.header.copy()
        primary_header = None if hdu is hdus[0] else hdus[0].header.copy()
    data = _apply_scaling(stored, header)
    for keyword in _STALE_KEYWORDS:
        header.remove(keyword, ignore_missing=True)
    return Image(data, None, metadata={"fits": (primary_header, header)})


def write_fits(file: IO[bytes], image: Image) -> None:
    fits = import_optional("astropy.io.fits", "formats")
    primary_header, header = image.metadata.get("fits", (None, None))
    data = image.with_alpha()
    if primary_header is None:
        hdus = [fits.PrimaryHDU(data, header)]
    else:
        hdus = [fits.PrimaryHDU(header=primary_header), fits.ImageHDU(data, header)]
    hdus[-1].header.add_history("Restored by Resolvent")
    # Astropy rejects the mode in which `file` is open, so it writes to a buffer.
    buffer = BytesIO()
    fits.HDUList(hdus).writeto(buffer, output_verify="silentfix+ignore")
    file.write(buffer.getbuffer())
