"""A slide from a pyramid of stored tiles, each of which is decoded once and kept shrunk."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array, resample
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.readers.levels import Size, true_factors, unpadded
from pachi.slides.readers.source import MAX_SHRINK, MAX_WHOLE_PIXELS, Rect, Source, shrinking

CACHE_BYTES = 192 * 2**20  # A few rows of stored tiles, across the widest slide.
MAX_LEVEL_DIFFERENCE = 20  # In grey levels.
_CHECK_PX, _MAX_CHECK_PX = 16, 2048
_CACHE_ROWS_PX = 4096
_LARGE_TILE_PIXELS = 4096**2


@dataclass(frozen=True)
class Level:
    size: Size
    tile: Size
    # (row, column, shrink) to RGB, or None for a tile that is not stored. Raises DamagedRegion.
    decode: Callable[[int, int, int], Array | None]
    mpp: float | None = None  # As the level's own metadata has it, in any unit.


def shrunk(rgb: Array, shrink: int) -> Array:
    return np.asarray(Image.fromarray(rgb).reduce(shrink)) if shrink > 1 else rgb


class _Reader:
    def __init__(self, levels: list[Level], factors: list[float]) -> None:
        self._levels, self._factors = levels, factors
        width, height = levels[0].tile
        needed = math.ceil(levels[0].size[0] / width) * math.ceil(_CACHE_ROWS_PX / height)
        self._tile = {
            shrink: lru_cache(max(4, min(needed, CACHE_BYTES * shrink**2 // (3 * width * height))))(
                self._decode
            )
            for shrink in (1, 2, 4, MAX_SHRINK)
        }
        self._coarser = lru_cache(16)(self._stored)
        # Or every thread would decode a copy of its own.
        self._turn = threading.RLock() if width * height > _LARGE_TILE_PIXELS else nullcontext()

    def _decode(self, number: int, shrink: int, row: int, column: int) -> Array | None:
        """A tile that is absent or damaged is made again from the finer level, if there is one."""
        try:
            tile = self._levels[number].decode(row, column, shrink)
        except DamagedRegion:
            if not number:
                raise
            tile = None
        if tile is None and number:
            return self._rebuild(number, shrink, row, column)
        if tile is None and self._was_scanned(row, column):
            raise DamagedRegion("a tile is absent, though a coarser level has tissue there")
        return tile

    def _stored(self, number: int, row: int, column: int) -> Array | None:
        with suppress(DamagedRegion):
            return self._levels[number].decode(row, column, 1)
        return None

    def _was_scanned(self, row: int, column: int) -> bool:
        """Whether the first coarser level that covers a tile of level 0 shows tissue in it."""
        base = self._levels[0]
        centre = np.multiply((column + 0.5, row + 0.5), base.tile)
        for number, level in enumerate(self._levels[1:3], 1):
            factor = self._factors[number]
            point = np.minimum(centre / factor, np.subtract(level.size, 1)).astype(int)
            (across, down), (x, y) = np.divmod(point, level.tile)
            if (tile := self._coarser(number, int(down), int(across))) is not None:
                dx, dy = (int(0.4 * side / factor) for side in base.tile)
                part = tile[max(0, y - dy) : y + dy + 1, max(0, x - dx) : x + dx + 1].astype(int)
                return bool((part[..., ::2].mean(axis=2) - part[..., 1] > 15).mean() > 0.1)
        return False

    def _rebuild(self, number: int, shrink: int, row: int, column: int) -> Array | None:
        width, height = (side // shrink for side in self._levels[number].tile)
        step = shrink * self._factors[number] / self._factors[number - 1]
        finer = min(MAX_SHRINK, 2 ** int(math.log2(1.01 * step)))
        finer = math.gcd(finer, *self._levels[number - 1].tile)
        box = np.array([column * width, row * height, (column + 1) * width, (row + 1) * height])
        x0, y0, x1, y1 = (box * step / finer).tolist()
        left, top = int(x0), int(y0)
        rgb = self._join(number - 1, finer, (left, top, math.ceil(x1), math.ceil(y1)))
        within = x0 - left, y0 - top, x1 - left, y1 - top
        return None if rgb is None else resample(rgb, (width, height), within)

    def _join(self, number: int, shrink: int, rect: Rect) -> Array | None:
        """None if nothing is stored there."""
        level, canvas = self._levels[number], None
        width, height = level.tile[0] // shrink, level.tile[1] // shrink
        left, top = rect[:2]
        # The last stored tiles are padded with anything, so stop at the level's edge.
        right, bottom = min(rect[2], level.size[0] // shrink), min(rect[3], level.size[1] // shrink)
        rows = range(max(top, 0) // height, -(-bottom // height)) if top < bottom else ()
        across = range(max(left, 0) // width, -(-right // width)) if left < right else ()
        for row, column in product(rows, across):
            with self._turn:
                tile = self._tile[shrink](number, shrink, row, column)
            if tile is not None:
                canvas = _white(rect) if canvas is None else canvas
                y0, y1 = max(top, row * height), min(bottom, (row + 1) * height)
                x0, x1 = max(left, column * width), min(right, (column + 1) * width)
                tile = tile[y0 % height :, x0 % width :][: y1 - y0, : x1 - x0]
                canvas[y0 - top :, x0 - left :][: len(tile), : tile.shape[1]] = tile
        return canvas

    def read(self, number: int, shrink: int, rect: Rect) -> Array:
        canvas = self._join(number, shrink, rect)
        return _white(rect) if canvas is None else canvas


def _white(rect: Rect) -> Array:
    return np.full((rect[3] - rect[1], rect[2] - rect[0], 3), 255, np.uint8)


def _source(format: str, levels: list[Level], factors: list[float]) -> Source:
    sizes, reader = [level.size for level in levels], _Reader(levels, factors)
    whole = shrinking(lambda n, rect: Image.fromarray(reader.read(n, 1, rect)), sizes)

    def read(level: int, shrink: int, rect: Rect) -> Array:
        divides = math.gcd(shrink, *levels[level].tile) == shrink
        return (reader.read if divides else whole)(level, shrink, rect)

    return Source(format, sizes, factors, read)


def _agree(finer: Source, level: Source, factor: float, centre: Array) -> bool:
    """Whether a level shows what the finer ones do around a point of level 0."""
    side = min(_CHECK_PX * factor, *finer.sizes[0])
    x, y = np.clip(centre - side / 2, 0, np.subtract(finer.sizes[0], side)).tolist()
    if side / finer.downsamples[-1] > _MAX_CHECK_PX:
        return False
    box = np.array([x, y, x + side, y + side])
    try:
        expected = finer.sample(tuple(box.tolist()), (4, 4))
        found = level.sample(tuple((box / factor).tolist()), (4, 4))
    except DamagedRegion:
        return True
    stored = (expected < 255).any(axis=2) & (found < 255).any(axis=2)
    differences = np.abs(expected.astype(int) - found).max(axis=2)[stored]
    return not len(differences) or bool(np.median(differences) <= MAX_LEVEL_DIFFERENCE)


def from_levels(
    format: str, levels: Sequence[Level], busy: tuple[int, int] | None = None
) -> Source:
    """``busy`` is the row and column of a tile on tissue. A level that is wrong there is left out.

    libvips 8.14, for one, converts the colours of a JPEG 2000 pyramid once more at each level.
    """
    base = levels[0]
    if math.prod(base.tile) > MAX_WHOLE_PIXELS:
        raise SlideError(
            f"is stored in pieces of {base.tile[0]:,} x {base.tile[1]:,} pixels, and the limit is "
            f"{MAX_WHOLE_PIXELS:,}. Save it as a tiled TIFF."
        )
    factors = true_factors(
        [level.size for level in levels],
        [level.tile for level in levels],
        lambda n: base.mpp and (levels[n].mpp or 0) / base.mpp,
    )
    kept = {1.0: base}
    source = _source(format, [base], [1.0])
    for number, factor in list(factors.items())[1:]:
        level = replace(levels[number], size=unpadded(base.size, levels[number].size, factor))
        alone = _source(format, [level], [1.0])
        if not busy or _agree(source, alone, factor, np.add(busy[::-1], 0.5) * base.tile):
            kept[factor] = level
            source = _source(format, list(kept.values()), list(kept))
    return source
