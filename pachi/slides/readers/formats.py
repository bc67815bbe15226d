"""Opening a slide of any format, or saying why it will not open."""

import logging
import re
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
from pachi.slides.readers.ome import open_ome_tiff
from pachi.slides.readers.ome_zarr import open_ome_zarr
from pachi.slides.readers.pictures import open_jp2, open_plain
from pachi.slides.readers.source import TURNED, UNDECODABLE, Source
from pachi.slides.readers.tiff import open_tiff
from pachi.slides.readers.tiff_pages import J2K, JPEG, orientation_of
from pachi.slides.readers.via_openslide import open_with_openslide

# It logs what it finds odd in a file. What matters of that becomes the slide's reason.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

_BIO_FORMATS = "Convert it to OME-Zarr with bioformats2raw, or export it from QuPath as OME-TIFF."
_PHILIPS = "Convert it to OME-Zarr with isyntax2raw, or export it from Philips' software as TIFF."
_VENDOR = "Export it from the scanner's software as SVS, tiled TIFF or DICOM."
# By suffix: a VSI is itself a TIFF, but of the macro picture alone.
_UNREAD = {
    **dict.fromkeys((".vsi", ".ets"), ("Olympus VSI", _BIO_FORMATS)),
    **dict.fromkeys((".isyntax", ".i2syntax"), ("Philips iSyntax", _PHILIPS)),
    ".oir": ("Olympus OIR", _BIO_FORMATS),
    ".lif": ("Leica LIF", _BIO_FORMATS),
    ".nd2": ("Nikon ND2", _BIO_FORMATS),
    ".zvi": ("Zeiss ZVI", _BIO_FORMATS),
    ".kfb": ("KFBIO", _VENDOR),
    ".sdpc": ("Sqray SDPC", _VENDOR),
    ".tmap": ("UNIC TMAP", _VENDOR),
    **dict.fromkeys((".mds", ".mdsx"), ("Motic MDS", _VENDOR)),
}
_OLD_JPEG = 6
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


def _open_tiff(path: Path, direct: bool) -> Source | None:
    """None for a scanner's own kind of TIFF, and for a picture in other colours than RGB."""
    vendor = OpenSlide.detect_format(path)
    with tifffile.TiffFile(path) as tiff:
        if tiff.is_ome and (source := open_ome_tiff(tiff)):
            return source
        if vendor not in (None, "aperio", "generic-tiff") or (vendor and not direct):
            return None
        first = tiff.pages.first
        # Pillow and OpenSlide convert a palette, CMYK, and YCbCr that is not in a JPEG.
        usual = first.photometric in (0, 1, 2) or first.compression in (JPEG, *J2K)
        if usual and first.compression != _OLD_JPEG:
            return open_tiff(tiff)
        if (orientation := orientation_of(first)) in TURNED:  # OpenSlide flips each tile in place.
            raise SlideError(
                f"is stored flipped or turned (orientation tag {orientation}), which pachi reads "
                "only in RGB, JPEG or JPEG 2000. Save it upright, as an RGB TIFF."
            )
        return None


def _open(path: Path, direct: bool) -> Source:
    if unread := _UNREAD.get(path.suffix.lower()):
        raise SlideError(f"is in {unread[0]} format, which pachi does not read. {unread[1]}")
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
        if path.suffix.lower() != ".dcm" and (source := _open_tiff(path, direct)):
            return source
    if path.suffix.lower() == ".jp2":
        return open_jp2(path)
    if header.startswith(b"ZISRAWFILE"):
        return _open_czi(path)
    return open_with_openslide(path) if OpenSlide.detect_format(path) else open_plain(path)


def _open_czi(path: Path) -> Source:
    try:
        return open_with_openslide(path)
    except OpenSlideError as error:
        raise SlideError(
            f"is a Zeiss CZI that pachi cannot read ({_cause(error, path)}). JPEG XR, which Zeiss "
            f"scanners use by default, is not read. {_BIO_FORMATS}"
        ) from error


def _cause(error: Exception, path: Path) -> str:
    """An error's words, without the names of files and folders: they may name the patient."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    for folder in (path.resolve().parent, path.absolute().parent, path.parent):
        if folder.name:
            text = text.replace(str(folder), "/")
    text = text.replace(path.name, "/")
    text = re.sub(rf"(?<!\w){re.escape(path.stem)}(?=[./'\"])", "/", text)
    return re.sub(r"""(?<!\w)(['"]).*?\1|\S*/\S*""", "…", text)


def open_slide(path: Path, direct: bool = True) -> Source:
    """Raises SlideError, with a message that reads on from the slide's name and names no file.

    Without ``direct``, OpenSlide reads the TIFFs that it can, as a reference.
    """
    try:
        return _open(path, direct)
    except UnidentifiedImageError as error:
        if path.suffix.lower() == ".mrxs":
            raise SlideError("needs its folder of the same name, whole and beside it.") from error
        raise SlideError(
            "is not a slide in any known format, or is damaged. Copy or export it again."
        ) from error
    except (*_MALFORMED, *UNDECODABLE) as error:
        raise SlideError(
            f"cannot be opened ({_cause(error, path)}). Copy or export it again."
        ) from error
