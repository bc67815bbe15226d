"""Why a tile may not vote. These checks see it at the model's scale, before stain normalisation."""

from enum import IntEnum

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.slides.stain import chroma, optical_density
from pachi.slides.tissue import LEAST_TISSUE_SHARE, MIN_TISSUE_SHARE

MIN_DENSITY = 0.11  # Of green, in the darkest parts of a tile: 25 grey levels.
MIN_SHARPNESS = 0.08  # Sharp tissue has 0.13 to 0.5. A blur of about 2 µm brings it here.
MIN_GROWTH = 0.13  # Sharp tissue has 0.17 to 0.5. A blur of 3 µm or more in JPEG has about 0.07.
_REACH = 8  # The widest step, in pixels, over which detail is measured.


class Tile(IntEnum):
    """What became of a tile of the grid. Stores hold these numbers, so never change one."""

    GLASS = 0
    USED = 1
    INK = 2
    BLUR = 3
    EDGE = 4  # Of a bubble or the coverslip.
    FAT = 5
    UNREADABLE = 6
    OUTSIDE_ROI = 7
    SLIVER = 8  # Too little of the tile is tissue.
    PALE = 9
    FOLD = 10


EXCLUDED = [tile for tile in Tile if tile > Tile.USED]


def _shifted(lines: Array, step: int) -> Array:
    return lines[:, _REACH + step : lines.shape[1] - _REACH + step]


def is_sharp(rgb: Array, glass: Array) -> bool:
    """By fine detail as a share of coarser detail, so that contrast does not matter."""
    lines = np.concatenate([rgb[::8, :, 1], rgb[:, ::8, 1].T], dtype=np.int16)
    # Glass has no detail to lose, and would dilute that of a tile at the tissue's edge.
    depth = int(glass[1] - lines.min())
    dark = lines < int(glass[1] - 2 - 0.1 * depth)
    counted = _shifted(dark, 0)
    inner = counted & _shifted(dark, -_REACH) & _shifted(dark, _REACH)
    if 4 * np.count_nonzero(inner) > np.count_nonzero(counted):
        counted = inner  # The border of the scan, or of painted-out ink, is sharp on any slide.
    count, middle = np.count_nonzero(counted), 2 * _shifted(lines, 0)
    bends = [
        np.abs(_shifted(lines, -step) + _shifted(lines, step) - middle) * counted
        for step in (1, 2, 4, _REACH)
    ]
    if 6 * np.count_nonzero(bends[2] > max(4, depth // 25)) <= count:
        return False  # Featureless, as ink on glass is.
    finest, fine, contrast, broad = (int(each.sum(dtype=np.int32)) / count for each in bends)
    # In grey levels. Compression adds less to what is pale or plain.
    noise = max(0.4, min(1, depth / 170, contrast / 15))
    # In a deep blur, JPEG's blocks are all the finest detail there is, and can pass for focus.
    # They are hardly larger over two pixels than over one, and real detail is.
    return bool(finest - noise > MIN_SHARPNESS * contrast and fine - finest > MIN_GROWTH * broad)


def _has_edge(rgb: Array) -> bool:
    """Whether a dark, colourless line runs through the tile."""
    green = rgb[::2, ::2, 1].astype(np.int16)
    line = green < 90
    for channel in (2, 0):
        line &= np.abs(rgb[::2, ::2, channel] - green) < 18
        if np.count_nonzero(line) < 50:  # Most tiles end here.
            return False
    pieces = ndimage.find_objects(ndimage.label(line, np.ones((3, 3)))[0])
    return any(span.stop - span.start > 0.4 * len(line) for piece in pieces for span in piece)


def _is_solid(stained: Array) -> bool:
    """Whether a little tissue is a crumb or an edge, and not the thin walls of fat cells."""
    pairs = stained[1:] & stained[:-1]
    inner = np.count_nonzero(pairs[:, 1:] & pairs[:, :-1])
    return bool(inner >= max(0.25 * LEAST_TISSUE_SHARE * stained.size, 0.25 * stained.sum()))


def judge(rgb: Array, glass: Array) -> Tile:
    """Whether a tile that lies on tissue is fit to classify."""
    if _has_edge(rgb):
        return Tile.EDGE
    density = optical_density(rgb[3::7, 3::7], glass)
    green = density[..., 1]
    # Against the tile's own darkest parts, so that faint tissue is not taken for fat.
    darkest = np.partition(green, -10, axis=None)[-10]
    stained = (chroma(density) > min(0.06, max(0.008, 0.1 * darkest))) & (green > 0.08 * darkest)
    stained |= green > 0.6
    if np.count_nonzero(stained) < MIN_TISSUE_SHARE * green.size and not _is_solid(stained):
        return Tile.FAT
    if darkest >= MIN_DENSITY and is_sharp(rgb, glass):
        return Tile.USED
    return Tile.PALE if darkest < 2 * MIN_DENSITY else Tile.BLUR
