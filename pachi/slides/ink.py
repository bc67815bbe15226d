"""Pen on a slide: found by its colour in the overview, and settled by a look at the tile.

In an overview, black pen over tissue has the colour of a lymph node, and red pen that of blood.
Close up they differ. Light gets between cells, but a stroke veils even the brightest gap.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi._plumbing.threads import in_parallel
from pachi.errors import DamagedRegion
from pachi.slides.overview import (
    MASK_PX,
    by_tile,
    in_squares,
    in_strips,
    sample_pixels,
    without_specks,
)
from pachi.slides.quality import is_sharp
from pachi.slides.stain import chroma, optical_density
from pachi.slides.tissue import MIN_CHROMA

STROKE_PX = 5  # The narrowest stroke, in pixels of the mask: about 75 µm.
LIGHT_STROKE_PX = 13
MIN_MARK_PIXELS = 128  # Half a tile.


def green_or_black(density: Array) -> Array:
    red, green, blue = np.moveaxis(density, -1, 0)
    least, most = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    # Blue ink over pink tissue is less cold, but darker than haematoxylin ever is.
    cold = (red > 1.2 * green + 0.13) | ((red > green + 0.1) & (red > 1.6))
    return np.asarray(cold | ((least > 0.95) & (least > 0.5 * most)) | (green > 2.6))


def _warmth(density: Array) -> Array:
    """Blue absorbed, against green: low for eosin, high for red, orange and yellow ink."""
    return np.asarray((density[..., 2] - 0.5 * density[..., 0]) / np.maximum(density[..., 1], 0.05))


def find_ink(overview: Array, glass: Array) -> Array:
    """Which pixels of an overview at the mask's scale have the colour of ink."""
    density = optical_density(sample_pixels(overview), glass)
    stained = density[(chroma(density) > MIN_CHROMA) & ~green_or_black(density)]
    # Some laboratories' eosin is salmon, so red ink must also stand out from this slide's tissue.
    # Its spread is taken on the cool side, which ink does not reach.
    cool, usual = np.percentile(_warmth(stained), [10, 40]) if len(stained) else (0, 0)
    warm = np.clip(usual + max(0.14, 2.8 * (usual - cool)), 0.5, 1.3)
    dark = max(0.7, np.percentile(stained[:, 0], 30) + 0.45) if len(stained) else 0.7

    def find(rgb: Array) -> Array:
        density = optical_density(rgb, glass)
        warmth, redness = _warmth(density), density[..., 2] - density[..., 0]
        red = ((warmth > warm) & (redness > 0.23)) | ((warmth > 0.6) & (redness > 0.9))
        black = (density[..., 0] > dark) & (
            np.minimum(density[..., 0], density[..., 2]) > 0.55 * density[..., 1]
        )
        ink = (red | black | green_or_black(density)) & rgb.any(axis=2)
        # A stroke is wide. A lone pixel of that colour is blood or pigment.
        return np.asarray(ndimage.maximum_filter(ndimage.binary_opening(ink, np.ones((2, 2))), 3))

    return in_strips(find, overview)


def _is_veil(density: Array) -> Array:
    """Whether the brightest spots of an area are too dark, too cold or too red for a section."""
    red, green, blue = np.moveaxis(density, -1, 0)
    warm = (blue > red + 0.4) & (blue > 0.6 * green)
    return np.asarray((red > 0.75) | (red > 0.5 * green + 0.25) | (green > 1.5) | warm)


def _is_thin_veil(density: Array) -> Array:
    return np.asarray((density[..., 0] > 0.42) & (density[..., 0] > 0.55 * density[..., 1]))


def _veiled(brightest: Array, glass: Array, rim: int) -> Array:
    """Where a veil lies, from the brightest spot in each pixel of the mask.

    Deeply stained tissue is as dark as a light stroke for a short way, but not for a pen's width.
    """

    def find(rgb: Array) -> Array:
        found = np.zeros(rgb.shape[:2], bool)
        for width, test in ((STROKE_PX, _is_veil), (LIGHT_STROKE_PX, _is_thin_veil)):
            spots = ndimage.maximum_filter(rgb, (width, width, 1))
            if (dark := np.minimum(spots[..., 0], spots[..., 1]) < 0.8 * glass.min()).any():
                dark[dark] = test(optical_density(spots[dark], glass))
                found |= ndimage.maximum_filter(dark, width + 2 * rim)
        return found

    return in_strips(find, brightest)


def settle_ink(
    overview: Array, stained: Array, glass: Array, read: Callable[[int, int], Array], threads: int
) -> Array:
    """The mask of ink, after a close look at each tile that may hold some."""
    ink = find_ink(overview, glass)
    # No pixel is darker than its brightest spot, so any veil shows in the overview too.
    doubtful = np.asarray(by_tile(ink | _veiled(overview, glass, 0)).any(axis=(2, 3)))
    if not doubtful.any():
        return ink
    brightest = np.full_like(overview, 255)

    def look(row: int) -> None:
        for column in np.flatnonzero(doubtful[row]).tolist():
            cell = np.s_[
                row * MASK_PX : (row + 1) * MASK_PX, column * MASK_PX : (column + 1) * MASK_PX
            ]
            with suppress(DamagedRegion):
                if is_sharp(rgb := read(row, column), glass):
                    brightest[cell], ink[cell] = (
                        in_squares(np.maximum, rgb, len(rgb) // MASK_PX),
                        False,
                    )
                    continue
                # Blur closes the gaps between cells too, so colour tells a stroke from blur.
                either = ink[cell] | stained[cell]
                ink[cell] = either & (ink[cell].sum() >= 0.25 * either.sum())
                brightest[cell][ink[cell]] = 0

    in_parallel(look, np.flatnonzero(doubtful.any(axis=1)).tolist(), threads)
    # A pen leaves more than a clump of nuclei, a fold or a clot that is as dark.
    return without_specks(ink | _veiled(brightest, glass, 1), MIN_MARK_PIXELS)


def painted_out(rgb: Array, ink: Array, glass: Array) -> Array:
    """A block of tiles with glass in the place of its ink."""
    rows, columns = (np.arange(n) * m // n for n, m in zip(rgb.shape, ink.shape, strict=False))
    return np.where(ink[rows][:, columns, None], glass.round().astype(np.uint8), rgb)
