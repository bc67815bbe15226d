"""Pen on a slide: found by its colour in the overview, and settled by a look at the tile.

In an overview, black pen over tissue has the colour of a lymph node, and red pen that of blood.
Close up they differ. Light gets between cells, but a stroke veils even the brightest gap.
"""

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.slides.overview import MASK_PX, in_squares, in_strips, sample_pixels
from pachi.slides.quality import is_sharp
from pachi.slides.stain import chroma, optical_density
from pachi.slides.tissue import MIN_CHROMA

STROKE_PX = 5  # The narrowest stroke, in pixels of the mask: about 75 µm.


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

    def find(rgb: Array) -> Array:
        density = optical_density(rgb, glass)
        warmth, redness = _warmth(density), density[..., 2] - density[..., 0]
        red = ((warmth > warm) & (redness > 0.23)) | ((warmth > 0.6) & (redness > 0.9))
        ink = (red | green_or_black(density)) & rgb.any(axis=2)
        # A stroke is wide. A lone pixel of that colour is blood or pigment.
        return np.asarray(ndimage.maximum_filter(ndimage.binary_opening(ink, np.ones((2, 2))), 3))

    return in_strips(find, overview)


def _is_veil(density: Array) -> Array:
    """Whether the brightest spots of an area are too dark, too cold or too red for a section."""
    red, green, blue = np.moveaxis(density, -1, 0)
    warm = (blue > red + 0.4) & (blue > 0.6 * green)
    return np.asarray((red > 0.6) | (red > 0.5 * green + 0.22) | (green > 1.1) | warm)


def _veil(rgb: Array, glass: Array, width: int) -> Array:
    """The optical density of the brightest spot in the square around each pixel."""
    return optical_density(ndimage.maximum_filter(rgb, (width, width, 1)), glass)


def may_be_ink(overview: Array, glass: Array) -> Array:
    """Where the overview is dark enough, over a stroke's width, for a veil to lie on it."""

    def find(rgb: Array) -> Array:
        veiled = _is_veil(_veil(rgb, glass, STROKE_PX))
        return np.asarray(ndimage.maximum_filter(veiled, STROKE_PX + 2))

    return in_strips(find, overview)


def ink_in_tile(rgb: Array, glass: Array, by_colour: Array, stained: Array) -> Array:
    """The mask of ink in a tile, given where the overview has ink's colour, and where any stain."""
    if not is_sharp(rgb, glass):
        # Blur closes the gaps between cells too, so colour decides between a stroke and blur.
        either = by_colour | stained
        return np.asarray(either & (by_colour.sum() >= 0.25 * either.sum()))
    brightest = in_squares(np.maximum, rgb, len(rgb) // MASK_PX)
    stroke = ndimage.maximum_filter(_is_veil(_veil(brightest, glass, STROKE_PX)), STROKE_PX + 2)
    thin = ndimage.maximum_filter(_veil(brightest, glass, 3).max(axis=2) > 0.6, 5)
    return np.asarray(stroke | (by_colour & thin))


def painted_out(rgb: Array, ink: Array, glass: Array) -> Array:
    """A block of tiles with glass in the place of its ink."""
    rows, columns = (np.arange(n) * m // n for n, m in zip(rgb.shape, ink.shape, strict=False))
    return np.where(ink[rows][:, columns, None], glass.round().astype(np.uint8), rgb)
