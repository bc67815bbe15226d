"""Why a tile may not vote. These checks see it at the model's scale, before stain normalisation."""

from enum import IntEnum

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.slides.stain import optical_density
from pachi.slides.tissue import chroma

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
    lines = np.concatenate([green[::8], green[:, ::8].T], dtype=np.int16)
    middle = 2 * lines[:, 4:-4]
    fine = np.abs(lines[:, 3:-5] + lines[:, 5:-3] - middle).sum(dtype=np.int32)
    coarse = np.abs(lines[:, :-8] + lines[:, 8:] - middle).sum(dtype=np.int32)
    return float(fine - NOISE_GREY_LEVELS * middle.size) / max(int(coarse), 1)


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
