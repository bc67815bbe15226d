"""Where a section lies over itself: found by shape in the overview, and settled by a close look.

A fold is the tissue beside it, two or three times over. Tumour, lymphocytes and blood can be as
dark, and hiding them is the worse error, so a fold has to pass every test here.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import Image
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.errors import DamagedRegion
from pachi.slides.overview import MASK_PX, by_tile, in_strips, sample_pixels, smoothed, tile_shares
from pachi.slides.stain import optical_density

MIN_FOLD_SHARE = 0.25  # Of a tile's tissue.
MIN_DENSITY = 0.8  # Of green.
# Times the slide's usual eosin. The lower joins up a patchy fold, and the higher parts a fold from
# dense tissue that it touches.
EOSIN_BARS = (1.5, 1.8)
MIN_LENGTH_PX, MIN_WIDTH_PX = 32, 3  # Of the mask: about 500 and 50 µm.
MIN_ELONGATION = 3
MIN_FILL = 0.75  # Of the rectangle that has the band's own spread.
MIN_LAYERS = 1.6
MAX_HUE_SHIFT = 0.14  # In red or blue absorbed, as a share of green.
MAX_GRAIN = 0.75  # Layers even one another out: to 0.71 for two, and 0.58 for three.
_SIDE_PX = 4
_CLOSE_TILES = 8

Read = Callable[[int, int], Array]


def _eosin(density: Array) -> Array:
    """Haematoxylin absorbs nearly as much red as green, so packed nuclei add little to this."""
    return np.asarray(density[..., 1] - 0.8 * density[..., 0])


def _dense(overview: Array, glass: Array, least_eosin: float) -> Array:
    def find(rgb: Array) -> Array:
        found = rgb[..., 1] < glass[1] * np.exp(-MIN_DENSITY)
        found[found] = _eosin(optical_density(rgb[found], glass)) > least_eosin
        return smoothed(found) if found.any() else found

    return in_strips(find, overview)


def _sides(band: Array) -> list[Array]:
    """The strips along both sides of a long, even band. Any other shape has none."""
    places = np.argwhere(band)
    spreads, axes = np.linalg.eigh(np.cov(places.T))
    width, length = np.sqrt(12 * spreads.clip(0))
    if (
        length < max(MIN_LENGTH_PX, MIN_ELONGATION * width)
        or len(places) < MIN_FILL * width * length
    ):
        return []
    # The pixels next to a band are partly in it.
    around = ndimage.maximum_filter(band, 2 * _SIDE_PX + 1) & ~ndimage.maximum_filter(band, 3)
    left = np.zeros_like(around)
    left[around] = (np.argwhere(around) - places.mean(axis=0)) @ axes[:, 0] < 0
    return [left, around & ~left]


def _is_layered(inside: Array, beside: Array) -> bool:
    """Whether one density is another several times over, in the same hue."""
    shift = np.abs(inside / inside[1] - beside / beside[1]).max()
    return bool(inside[1] > MIN_LAYERS * beside[1] and shift < MAX_HUE_SHIFT)


def _grain(where: Array, corner: Array, glass: Array, read: Read) -> float:
    """How much the density varies within pixels of the mask, as a share of the density."""
    places = np.argwhere(tile_shares(where))
    cells = []
    for place in places[:: -(-len(places) // _CLOSE_TILES) or 1]:
        with suppress(DamagedRegion):
            # In grey, since JPEG stores colour coarsely, and that adds grain to what is dark.
            grey = Image.fromarray(read(*(corner + place).tolist())).convert("L")
            density, side = optical_density(np.asarray(grey), glass.mean()), grey.width // MASK_PX
            squares = density.reshape(MASK_PX, side, MASK_PX, side).swapaxes(1, 2)
            cells.extend(squares[by_tile(where)[tuple(place)]])
    return float(np.std(cells, axis=(1, 2)).mean() / np.mean(cells)) if cells else np.nan


def _is_fold(
    band: Array, rgb: Array, tissue: Array, corner: Array, glass: Array, read: Read
) -> bool:
    sides = _sides(band)
    # What lines a duct or covers a surface has tissue on one side only.
    if not sides or any(2 * (side & tissue).sum() <= side.sum() for side in sides):
        return False
    left, right = (side & tissue for side in sides)
    inside, *beside = (
        np.median(optical_density(rgb[part], glass), axis=0) for part in (band, left, right)
    )
    if not all(_is_layered(inside, side) for side in beside):
        return False
    core = ndimage.minimum_filter(band, 3)
    return _grain(core, corner, glass, read) < MAX_GRAIN * _grain(left | right, corner, glass, read)


def find_folds(overview: Array, tissue: Array, glass: Array, read: Read) -> Array:
    """Which pixels of an overview at the mask's scale are folded. ``read`` gives a tile."""
    folds = np.zeros_like(tissue)
    sample = sample_pixels(overview)[sample_pixels(tissue[..., None])[:, 0] > 0]
    if not len(sample):
        return folds
    usual = float(np.median(_eosin(optical_density(sample, glass))))
    for bar in EOSIN_BARS:
        if not (dense := _dense(overview, glass, bar * usual) & tissue).any():
            break
        bands = ndimage.label(dense)[0]
        spans = ndimage.find_objects(bands)
        for number in np.flatnonzero(np.bincount(bands[dense]) >= MIN_LENGTH_PX * MIN_WIDTH_PX):
            # Whole tiles, with room for the sides.
            ends = np.array([(span.start, span.stop) for span in spans[number - 1]])
            first, last = (np.add(ends, (-_SIDE_PX, _SIDE_PX + MASK_PX)).clip(0) // MASK_PX).T
            box = tuple(map(slice, first * MASK_PX, last * MASK_PX, strict=True))
            band = bands[box] == number
            if _is_fold(band, overview[box], tissue[box], first, glass, read):
                folds[box] |= band
    return folds
