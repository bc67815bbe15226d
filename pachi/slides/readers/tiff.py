"""The direct reader: each tile of a JPEG or JPEG 2000 TIFF is decoded once, already shrunk."""

import os
import weakref
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

from pachi._plumbing.pixels import Array
from pachi.slides.readers.jpeg2000 import decode_j2k
from pachi.slides.readers.source import MAX_SHRINK, Rect, Source

JPEG, APERIO_YCBCR_J2K, APERIO_RGB_J2K = 7, 33003, 33005
CACHE_BYTES = 192 * 2**20  # A few rows of stored tiles, across the widest slide.
_START, _JFIF = b"\xff\xd8", b"\xff\xe0"


@dataclass(frozen=True)
class _Level:
    size: tuple[int, int]
    tile: tuple[int, int]
    offsets: Array
    lengths: Array
    compression: int
    jpeg_header: bytes


def _without_start(jpeg: bytes) -> bytes:
    """A JPEG stream after its start marker and any JFIF segment, which would imply YCbCr."""
    if not jpeg.startswith(_START):
        raise ValueError("a tile is not a JPEG")
    return jpeg[4 + int.from_bytes(jpeg[4:6]) :] if jpeg[2:4] == _JFIF else jpeg[2:]


def _level(page: tifffile.TiffPage) -> _Level | None:
    ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR
    if (
        page.compression not in (JPEG, APERIO_YCBCR_J2K, APERIO_RGB_J2K)
        or (page.samplesperpixel, page.bitspersample, page.planarconfig) != (3, 8, 1)
        or not (ycbcr or page.photometric == tifffile.PHOTOMETRIC.RGB)
        or page.tilewidth % MAX_SHRINK
        or page.tilelength % MAX_SHRINK
    ):
        return None
    # Aperio's RGB tiles do not say that they are RGB. An Adobe segment says so for them.
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + bytes([ycbcr])
    tables = _without_start(page.jpegtables)[:-2] if page.jpegtables else b""
    return _Level(
        (page.imagewidth, page.imagelength),
        (page.tilewidth, page.tilelength),
        np.array(page.dataoffsets),
        np.array(page.databytecounts),
        page.compression,
        _START + adobe + tables,
    )


class _DirectReader:
    def __init__(self, path: Path, levels: list[_Level], reference: Source) -> None:
        self._levels, self._reference = levels, reference
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        tile_bytes = 3 * levels[0].tile[0] * levels[0].tile[1]
        self._decoded = {
            shrink: lru_cache(max(16, min(4096, CACHE_BYTES * shrink**2 // tile_bytes)))(
                self._decode
            )
            for shrink in (1, 2, 4, MAX_SHRINK)
        }

    def _decode(self, number: int, shrink: int, index: int) -> Array | None:
        """One stored tile, or None if OpenSlide must judge it."""
        level = self._levels[number]
        width, height = level.tile[0] // shrink, level.tile[1] // shrink
        if index >= len(level.lengths) or not level.lengths[index]:
            # Unscanned, though above level 0 OpenSlide may know how to fill it in.
            return np.full((height, width, 3), 255, np.uint8) if number == 0 else None
        data = os.pread(self._file, level.lengths[index], level.offsets[index])
        try:
            if level.compression == JPEG:
                jpeg = level.jpeg_header + _without_start(data)
                pixels = simplejpeg.decode_jpeg(jpeg, min_width=width, min_height=height)
            else:
                pixels = decode_j2k(data, shrink, level.compression == APERIO_YCBCR_J2K)
        except (ValueError, OSError, SyntaxError, RuntimeError):
            return None
        return pixels if pixels.shape == (height, width, 3) else None

    def read(self, number: int, shrink: int, rect: Rect) -> Array:
        level = self._levels[number]
        width, height = level.tile[0] // shrink, level.tile[1] // shrink
        columns = -(-level.size[0] // level.tile[0])
        left, top = rect[:2]
        # The last stored tiles are padded with anything, so stop at the level's edge.
        right, bottom = min(rect[2], level.size[0] // shrink), min(rect[3], level.size[1] // shrink)
        canvas = np.full((rect[3] - top, rect[2] - left, 3), 255, np.uint8)
        rows = range(max(top, 0) // height, -(-bottom // height)) if top < bottom else ()
        across = range(max(left, 0) // width, -(-right // width)) if left < right else ()
        for row in rows:
            y0, y1 = max(top, row * height), min(bottom, (row + 1) * height)
            for column in across:
                tile = self._decoded[shrink](number, shrink, row * columns + column)
                if tile is None:
                    return self._reference.read(number, shrink, rect)
                x0, x1 = max(left, column * width), min(right, (column + 1) * width)
                tile = tile[y0 % height :, x0 % width :][: y1 - y0, : x1 - x0]
                canvas[y0 - top : y1 - top, x0 - left : x1 - left] = tile
        return canvas


def read_directly(path: Path, reference: Source) -> Source:
    """OpenSlide's view of a TIFF with the direct reader behind it, if every level allows that."""
    if reference.format not in ("aperio", "generic-tiff"):
        return reference
    try:
        with tifffile.TiffFile(path) as tiff:
            pages = [page.aspage() for page in tiff.pages]
            tiled = {(p.imagewidth, p.imagelength): p for p in reversed(pages) if p.is_tiled}
            found = [_level(tiled[size]) if size in tiled else None for size in reference.sizes]
    except ValueError:
        return reference
    levels = [level for level in found if level]
    if len(levels) < len(found):
        return reference
    wavelet = levels[0].compression != JPEG
    return replace(
        reference,
        format=f"{reference.format} ({'JPEG 2000' if wavelet else 'JPEG'}, read directly)",
        read=_DirectReader(path, levels, reference).read,
        wavelet=wavelet,
        starts_on_level0=False,
    )
