"""Opening a slide of any format, or saying why it will not open."""

import logging
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from openslide import OpenSlide, OpenSlideError
from PIL import UnidentifiedImageError
from zarr.errors import BaseZarrError

from pachi.errors import SlideError
from pachi.slides.readers.ome import open_ome_tiff, open_ome_zarr
from pachi.slides.readers.pictures import open_jp2, open_plain
from pachi.slides.readers.source import Source
from pachi.slides.readers.tiff import read_directly
from pachi.slides.readers.via_openslide import open_with_openslide

# It logs what it finds odd in a file. What matters of that becomes the slide's reason.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MALFORMED = (
    OpenSlideError,
    BaseZarrError,
    OSError,
    ValueError,
    LookupError,
    SyntaxError,
    TypeError,
)


def _tiff_needs_bytes(path: Path, header: bytes) -> int:
    """How long a TIFF must at least be, going by what its directories point at."""
    order, big = "<" if header[:2] == b"II" else ">", b"+" in header[:4]
    pointer = struct.Struct(order + ("Q" if big else "I"))
    needed = (
        len(header) + 1 if len(header) < 16 else pointer.unpack_from(header, 8 if big else 4)[0]
    )
    with suppress(*_MALFORMED, struct.error), tifffile.TiffFile(path) as tiff:
        for page in tiff.pages:
            below: Any = page.aspage().pages or []
            for part in (page, *below):
                ends = np.add(part.dataoffsets, part.databytecounts)
                needed = max(needed, int(ends.max(initial=0)), *(part.subifds or ()))
        if not tiff.is_ndpi:  # Its pointers are wider than it declares.
            tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
            needed = max(needed, pointer.unpack(tiff.filehandle.read(pointer.size))[0])
    return int(needed)


def _is_ome_tiff(path: Path) -> bool:
    with suppress(*_MALFORMED), tifffile.TiffFile(path) as tiff:
        return bool(tiff.is_ome)
    return False


def _open(path: Path, direct: bool) -> Source:
    if path.is_dir():
        return open_ome_zarr(path)
    with path.open("rb") as file:
        header = file.read(16)
    if not header:
        raise SlideError("is empty: 0 bytes. Copy it again.")
    if header.startswith(_TIFF_STARTS):
        size, needed = path.stat().st_size, _tiff_needs_bytes(path, header)
        if needed > size:
            raise SlideError(
                f"is truncated: it has {size:,} bytes and needs at least {needed:,}. Copy it again."
            )
        if _is_ome_tiff(path):
            return open_ome_tiff(path)
    if path.suffix.lower() == ".jp2":
        return open_jp2(path)
    if OpenSlide.detect_format(path):
        source = open_with_openslide(path)
        return read_directly(path, source) if direct else source
    return open_plain(path)


def open_slide(path: Path, direct: bool = True) -> Source:
    """Raises SlideError, with a message that reads on from the file's name."""
    try:
        return _open(path, direct)
    except UnidentifiedImageError as error:
        if path.suffix.lower() == ".mrxs":
            raise SlideError(f"needs its folder, {path.stem}, whole and beside it.") from error
        raise SlideError(
            "is not a slide in any known format, or is damaged. Copy or export it again."
        ) from error
    except (*_MALFORMED, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise SlideError(f"cannot be opened ({cause}). Copy or export it again.") from error
