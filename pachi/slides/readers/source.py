"""The small interface that every slide format fills, and reading any box of it at any scale."""

import math
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array, Box, resample

Rect = tuple[int, int, int, int]  # Left, top, right, bottom.
MAX_SHRINK = 8
ORIENTATION_TAG, TURNED = 274, range(2, 9)  # Of TIFF and EXIF, and its values that flip or turn.
MAX_WHOLE_PIXELS = 1_000_000_000  # Of what cannot be read in part. They take 4 bytes each.
# What decoders raise on damaged bytes.
UNDECODABLE = (
    ValueError,
    RuntimeError,
    OSError,
    SyntaxError,
    EOFError,
    IndexError,
    struct.error,
    zlib.error,
)
_FILTER_REACH = 2  # Of the bicubic filter, in output pixels.


@dataclass(frozen=True)
class Source:
    """An open slide. Label and macro images are not reachable from here."""

    format: str
    sizes: list[tuple[int, int]]  # Each level's width and height, largest first.
    downsamples: list[float]  # How many pixels of level 0 each level's pixel spans.
    # (level, shrink, rect) to RGB. ``rect`` counts pixels of the level after shrinking it by a
    # power of two. Whatever is unscanned or outside is white. Thread-safe; raises DamagedRegion.
    read: Callable[[int, int, Rect], Array]
    mpp: tuple[float, float] | None = None
    bounds: Rect | None = None  # The scanned part of level 0.
    icc_profile: bytes | None = None
    # Wavelets centre a shrunk pixel on the first pixel that it stands for, not on their middle.
    wavelet: bool = False
    # OpenSlide can only start a read on a whole pixel of level 0.
    starts_on_level0: bool = False
    orientation: int = 1  # As the file states it. Pixels are read as stored, whatever it is.

    @property
    def extent(self) -> Rect:
        return self.bounds or (0, 0, *self.sizes[0])

    def downsample(self, level: int) -> float:
        return self.downsamples[level]

    def route(self, downsample: float) -> tuple[int, int]:
        """The level and shrink with the fewest pixels that are still as fine as ``downsample``."""
        allowed = downsample * 1.01
        levels = [n for n in range(len(self.sizes)) if self.downsample(n) <= allowed]
        level = max(levels, default=0)
        halvings = max(0, math.floor(math.log2(allowed / self.downsample(level))))
        return level, min(2**halvings, MAX_SHRINK)

    def sample(self, box_level0: Box, size: tuple[int, int]) -> Array:
        """A box of the slide, resampled to ``size``."""
        left, top, right, bottom = box_level0
        steps = (right - left) / size[0], (bottom - top) / size[1]
        level, shrink = self.route(min(steps))
        scale = self.downsample(level) * shrink
        shift = (1 - 1 / shrink) / 2 if self.wavelet else 0
        x0, y0, x1, y1 = (edge / scale + shift for edge in box_level0)
        margin = _FILTER_REACH * max(1, max(steps) / scale)
        x, y = math.floor(x0 - margin), math.floor(y0 - margin)
        rgb = self.read(level, shrink, (x, y, math.ceil(x1 + margin), math.ceil(y1 + margin)))
        dx, dy = (round(n * scale) / scale if self.starts_on_level0 else n for n in (x, y))
        return resample(rgb, size, (x0 - dx, y0 - dy, x1 - dx, y1 - dy))


def shrinking(
    read: Callable[[int, Rect], Image.Image], sizes: list[tuple[int, int]]
) -> Callable[[int, int, Rect], Array]:
    """``Source.read`` from a reader of full-size rectangles that lie inside their level."""

    def read_shrunk(level: int, shrink: int, rect: Rect) -> Array:
        left, top, right, bottom = (edge * shrink for edge in rect)
        inside = (
            max(left, 0),
            max(top, 0),
            min(right, sizes[level][0]),
            min(bottom, sizes[level][1]),
        )
        image = Image.new("RGB", (right - left, bottom - top), "white")
        if inside[0] < inside[2] and inside[1] < inside[3]:
            image.paste(read(level, inside), (inside[0] - left, inside[1] - top))
        return np.asarray(image.reduce(shrink) if shrink > 1 else image)

    return read_shrunk
