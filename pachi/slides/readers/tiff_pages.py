"""The tiles of a TIFF page. JPEG and JPEG 2000 are decoded directly, and already shrunk."""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import simplejpeg
import tifffile

from pachi._plumbing.pixels import Array
from pachi.errors import DamagedRegion
from pachi.slides.readers.jpeg2000 import decode_j2k
from pachi.slides.readers.levels import Size
from pachi.slides.readers.samples import Stored, in_colour
from pachi.slides.readers.source import MAX_SHRINK, ORIENTATION_TAG, UNDECODABLE, Source
from pachi.slides.readers.tiled import Level, from_levels, shrunk

Page = Any  # A TiffPage, or a TiffFrame, which takes its layout from its keyframe.

JPEG, APERIO_YCBCR_J2K = 7, 33003
J2K = (APERIO_YCBCR_J2K, 33004, 33005, 34712)
_START, _JFIF = b"\xff\xd8", b"\xff\xe0"
_MICRONS = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}  # By ResolutionUnit.
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


def size_of(page: Page) -> Size:
    return page.keyframe.imagewidth, page.keyframe.imagelength


def tile_of(page: Page) -> Size:
    """A strip counts as a tile."""
    key = page.keyframe
    if key.is_tiled:
        return key.tilewidth, key.tilelength
    return key.imagewidth, min(key.rowsperstrip, key.imagelength)


def resolution_of(page: Page) -> tuple[float, float] | None:
    """In µm a pixel."""
    key = page.keyframe
    microns, (x, y) = _MICRONS.get(key.resolutionunit), key.resolution
    return (microns / x, microns / y) if "XResolution" in key.tags and microns and x and y else None


def orientation_of(page: Page) -> int:
    return int(page.keyframe.tags.valueof(ORIENTATION_TAG, 1))


class _File:
    """A descriptor, which any thread can read from."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


_FILES: weakref.WeakKeyDictionary[Any, _File] = weakref.WeakKeyDictionary()  # By TiffFile.


class _Tiles:
    """The undecoded tiles of a page, by plane, row and column."""

    def __init__(self, page: Page) -> None:
        if page.parent not in _FILES:
            _FILES[page.parent] = _File(page.parent.filehandle.path)
        key, self._file = page.keyframe, _FILES[page.parent]
        columns, rows = (-(-a // b) for a, b in zip(size_of(page), tile_of(page), strict=True))
        shape = key.samplesperpixel if key.planarconfig == 2 else 1, key.imagedepth, rows, columns
        self.offsets, self.lengths = (
            np.array(each, np.int64).reshape(shape)[:, key.imagedepth // 2]
            for each in (page.dataoffsets, page.databytecounts)
        )
        self.lengths[self.offsets == 0] = 0

    def read(self, row: int, column: int, plane: int = 0) -> bytes:
        place = plane, row, column
        length, offset, parts = int(self.lengths[place]), int(self.offsets[place]), []
        while length and (part := os.pread(self._file.number, length, offset)):  # 2 GB at most.
            parts.append(part)
            length, offset = length - len(part), offset + len(part)
        return b"".join(parts)

    def fullest(self, count: int) -> list[tuple[int, int]]:
        """The rows and columns of those that compress worst, and so show tissue."""
        places = np.argsort(self.lengths[0], axis=None)[::-1][:count]
        return [divmod(int(place), self.lengths.shape[2]) for place in places]


def _without_start(jpeg: bytes) -> bytes:
    """A JPEG stream after its start marker and any JFIF segment, which would imply YCbCr."""
    if not jpeg.startswith(_START):
        raise ValueError("a tile is not a JPEG")
    return jpeg[4 + int.from_bytes(jpeg[4:6]) :] if jpeg[2:4] == _JFIF else jpeg[2:]


def _jpeg_decoder(page: Page, ycbcr: bool) -> Callable[[bytes, int], Array]:
    # Aperio's RGB tiles do not say that they are RGB. An Adobe segment says so for them.
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + bytes([ycbcr])
    header = _START + adobe + (_without_start(page.jpegtables)[:-2] if page.jpegtables else b"")
    width, height = tile_of(page)

    def decode(data: bytes, shrink: int) -> Array:
        jpeg, size = header + _without_start(data), (height // shrink, width // shrink)
        pixels = simplejpeg.decode_jpeg(jpeg, min_width=size[1], min_height=size[0])
        if shrink > 1 and pixels.shape[:2] != size:  # Some writers leave edge tiles unpadded.
            return shrunk(simplejpeg.decode_jpeg(jpeg), shrink)
        return np.asarray(pixels)

    return decode


def _is_ycbcr(unconverted: Array) -> bool:
    """In RGB, green varies about as much as red. Chroma stays near 128, and varies little."""
    samples = unconverted.reshape(-1, 3)[::7]
    mean, spread = samples.mean(axis=0), samples.std(axis=0)
    if spread[0] < 4:  # Bare glass.
        return bool(mean[0] > 180 and (np.abs(mean[1:] - 128) < 20).all())
    return bool((np.abs(mean[1:] - 128) < 70).all() and spread[1] < 0.55 * spread[0])


def _direct(page: Page) -> Level | None:
    """None if the page needs tifffile's general decoder."""
    key, (width, height) = page.keyframe, tile_of(page)
    tagged = key.photometric == tifffile.PHOTOMETRIC.YCBCR
    if (
        key.compression not in (JPEG, *J2K)
        or (key.samplesperpixel, key.bitspersample, key.planarconfig) != (3, 8, 1)
        or not (tagged or key.photometric == tifffile.PHOTOMETRIC.RGB)
        or width % MAX_SHRINK
        or height % MAX_SHRINK
    ):
        return None

    def decoder(ycbcr: bool) -> Callable[[bytes, int], Array]:
        if key.compression == JPEG:
            return _jpeg_decoder(page, ycbcr)
        return partial(decode_j2k, ycbcr=ycbcr)

    tiles, ycbcr = (
        _Tiles(page),
        tagged if key.compression == JPEG else key.compression == APERIO_YCBCR_J2K,
    )
    for place in tiles.fullest(3):
        try:
            # Converters leave YCbCr tiles under an RGB tag, so the samples decide.
            trial = decoder(ycbcr)(tiles.read(*place), MAX_SHRINK // 2)
            ycbcr = ycbcr or _is_ycbcr(trial)
            break
        except UNDECODABLE as error:
            if "subsampling" in str(error):  # An unusual one, which is no damage.
                return None
    decode_tile = decoder(ycbcr)

    def decode(row: int, column: int, shrink: int) -> Array | None:
        if not (data := tiles.read(row, column)):
            return None
        try:
            pixels = decode_tile(data, shrink)
        except UNDECODABLE as error:
            raise DamagedRegion(str(error)) from error
        least = (
            min(height, key.imagelength - row * height),
            min(width, key.imagewidth - column * width),
        )
        if (
            pixels.shape[2:] != (3,)
            or len(pixels) < least[0] // shrink
            or pixels.shape[1] < least[1] // shrink
        ):
            raise DamagedRegion(f"a tile has the shape {pixels.shape}")
        return pixels

    return Level(size_of(page), (width, height), decode, (resolution_of(page) or [None])[0])


def _stored(pages: Sequence[Page]) -> Stored:
    """The pages are the channels of one picture, or one page holds them all."""
    key, tiles = pages[0].keyframe, [_Tiles(page) for page in pages]
    if key.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise ValueError(f"its compression, {int(key.compression)}, is unknown")
    planes = [(p, t, n) for p, t in zip(pages, tiles, strict=True) for n in range(len(t.lengths))]
    decoders = {id(page): page.keyframe.decode for page in pages}

    def samples(row: int, column: int) -> Array | None:
        parts: list[Array | None] = []
        for page, stored, plane in planes:
            index = int(np.ravel_multi_index((plane, row, column), stored.lengths.shape))
            data = stored.read(row, column, plane)
            try:
                decode = partial(decoders[id(page)], jpegtables=page.jpegtables)
                parts.append(decode(data, index)[0][0] if data else None)
            except UNDECODABLE as error:
                raise DamagedRegion(str(error)) from error
        if not (found := [part for part in parts if part is not None]):
            return None
        if len(found) < len(parts):
            raise DamagedRegion("one colour of a tile is absent")
        return np.concatenate(found, axis=2) if len(found) > 1 else found[0]

    mpp = (resolution_of(pages[0]) or [None])[0]
    channels = key.samplesperpixel * len(pages)
    return Stored(size_of(key), tile_of(key), channels, np.dtype(key.dtype), samples, mpp)


def _distrusting(levels: list[Level], pages: Sequence[Page]) -> list[Level]:
    """Aperio's tiles that cover an absent tile of a finer level can be corrupt, so leave them."""
    absent, result = _Tiles(pages[0]).lengths[0] == 0, levels[:1]
    for finer, level, page in zip(levels, levels[1:], pages[1:], strict=False):
        own = _Tiles(page).lengths[0] == 0
        steps = [
            round(finer.size[axis] / level.size[axis]) * level.tile[axis] / finer.tile[axis]
            for axis in (1, 0)
        ]
        above = (np.argwhere(absent) // np.maximum(steps, 1)).astype(int)
        own[tuple(np.minimum(above, np.subtract(own.shape, 1)).T)] = True

        def decode(
            row: int, column: int, shrink: int, level: Level = level, own: Array = own
        ) -> Array | None:
            return None if own[row, column] else level.decode(row, column, shrink)

        result.append(replace(level, decode=decode))
        absent = own
    return result


def from_pages(
    format: str, levels: Sequence[Sequence[Page]], order: list[int] | None = None
) -> Source:
    """Each level is one colour page, or a page for each channel."""
    key, firsts = levels[0][0].keyframe, [pages[0] for pages in levels]
    plain = len(levels[0]) == 1 and order in (None, [0, 1, 2])
    direct = [_direct(page) if plain else None for page in firsts]
    general: Sequence[Level | None] = direct
    if not all(direct):
        alpha = bool(key.extrasamples) and key.extrasamples[0] in _ALPHA
        general = in_colour(
            [_stored(pages) for pages in levels],
            order,
            alpha if key.photometric in (2, 6) else None,
        )
    found = [level for pair in zip(direct, general, strict=True) if (level := pair[0] or pair[1])]
    if format == "aperio":
        found = _distrusting(found, firsts)
    wavelet = bool(direct[0]) and key.compression != JPEG
    if direct[0] and format in ("aperio", "generic-tiff"):
        format += f" ({'JPEG 2000' if wavelet else 'JPEG'}, read directly)"
    source = from_levels(format, found, _Tiles(firsts[0]).fullest(1)[0])
    return replace(
        source, wavelet=wavelet, icc_profile=key.iccprofile, orientation=orientation_of(key)
    )
