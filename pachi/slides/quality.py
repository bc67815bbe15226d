"""Why a tile may not vote. These checks see it at the model's scale, before stain normalisation."""

from enum import IntEnum

import numpy as np
from scipy import ndimage

from pachi.pixels import Array
from pachi.slides.tissue import chroma
from pachi.stain import optical_density

MIN_STAINED_SHARE = 0.25
MIN_SHARPNESS = 0.09  # Sharp tissue has 0.15 to 0.4. A blur of about 2 µm brings it here.
NOISE_GREY_LEVELS = 1.0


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


EXCLUDED = [tile for tile in Tile if tile > Tile.USED]


def sharpness(green: Array) -> float:
    """Fine detail as a share of coarser detail, so that contrast does not matter."""
    fine = coarse = 0.0
    for lines in (green[::4].astype(np.int16), green[:, ::4].T.astype(np.int16)):
        fine += float(np.abs(lines[:, :-2] + lines[:, 2:] - 2 * lines[:, 1:-1]).mean())
        coarse += float(np.abs(lines[:, :-8] + lines[:, 8:] - 2 * lines[:, 4:-4]).mean())
    return (fine - 2 * NOISE_GREY_LEVELS) / max(coarse, 1e-6)


def _has_edge(rgb: Array) -> bool:
    """Whether a dark, colourless line runs through the tile."""
    green = rgb[::2, ::2, 1]
    if np.count_nonzero(green < 90) < 50:
        return False
    line = green < 90
    for channel in (0, 2):
        line &= np.abs(rgb[::2, ::2, channel].astype(np.int16) - green) < 18
    if np.count_nonzero(line) < 50:
        return False
    pieces = ndimage.find_objects(ndimage.label(line, np.ones((3, 3)))[0])
    return any(span.stop - span.start > 0.4 * len(line) for piece in pieces for span in piece)


def judge(rgb: Array, glass: Array) -> Tile:
    """Whether a tile that lies on tissue is fit to classify."""
    if _has_edge(rgb):
        return Tile.EDGE
    density = optical_density(rgb[3::7, 3::7], glass)
    green = density[..., 1]
    # Against the tile's own darkest parts, so that faint tissue is not taken for fat.
    darkest = np.partition(green, -20, axis=None)[-20]
    stained = chroma(density) > np.clip(0.1 * darkest, 0.015, 0.06)
    if np.count_nonzero(stained | (green > 0.6)) < MIN_STAINED_SHARE * green.size:
        return Tile.FAT
    return Tile.BLUR if sharpness(rgb[..., 1]) < MIN_SHARPNESS else Tile.USED
