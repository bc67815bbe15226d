"""Where an overview shows stained tissue, and which tiles hold enough of it to classify.

Tissue is judged by optical density against the slide's own glass. A threshold fitted to the
histogram would follow dark ink, and drop the faint tissue beside it.
"""

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.slides.overview import MASK_PX, in_strips, sample_pixels, smoothed, without_specks
from pachi.slides.stain import chroma, optical_density

GLASS, TISSUE, INK = 0, 1, 2
MIN_CHROMA = 0.02
FAINTEST_CHROMA = 0.008  # On a pale slide. Two grey levels.
FAINTEST_RELIEF = 2  # In grey levels.
MAX_FADED_DENSITY = 0.15
MIN_FADED_PIXELS = 3 * MASK_PX**2  # Three tiles. Smaller patches are mucus, fat or dirt.
USUAL_DENSITY = 1.0  # Of green, in the darker parts of a section. Below it, the bars drop.
MIN_TISSUE_SHARE = 1 / 6
LEAST_TISSUE_SHARE = 1 / 32
MAX_SLIVER_SHARE = 0.015  # Of the slide's tissue.


def _relief(rgb: Array) -> Array:
    green = rgb[..., 1]
    return np.asarray(ndimage.maximum_filter(green, 3) - ndimage.minimum_filter(green, 3))


def _faded(overview: Array, glass: Array) -> Array:
    """Wide stretches of faint tissue, which fall below the bars that a darker section sets."""

    def find(rgb: Array) -> Array:
        green = rgb[..., 1]
        if not (found := green < glass[1] - FAINTEST_RELIEF).any():
            return np.asarray(found)
        # JPEG smears the colour of dark tissue onto the glass beside it.
        found &= ndimage.minimum_filter(green, 9) > glass[1] * np.exp(-MAX_FADED_DENSITY)
        found &= _relief(rgb) > FAINTEST_RELIEF
        found[found] = chroma(optical_density(rgb[found], glass)) > FAINTEST_CHROMA
        return smoothed(found)

    return without_specks(in_strips(find, overview), MIN_FADED_PIXELS)


def find_tissue(overview: Array, glass: Array) -> Array:
    """For each pixel of an overview at about 15 µm/px, whether it is stained, by dye or by ink."""
    density = optical_density(sample_pixels(overview), glass)
    stained = density[chroma(density) > FAINTEST_CHROMA, 1]
    strength = min(1, np.percentile(stained, 95) / USUAL_DENSITY) if len(stained) else 1
    least, contrast = (
        max(FAINTEST_CHROMA, MIN_CHROMA * strength),
        max(FAINTEST_RELIEF, 4 * strength),
    )

    def find(rgb: Array) -> Array:
        density = optical_density(rgb, glass)
        # Haze, a tint and the colour that JPEG smears beside an edge are faint, and also even.
        uneven = _relief(rgb) > contrast
        # Grey that is faintly violet, as under a bubble, must not pass for a pale stain.
        bar = np.minimum(MIN_CHROMA + 0.05 * density[..., 1], least + 0.2 * density[..., 1])
        found = chroma(density) > bar
        found &= (density[..., 1] > 0.12) | (uneven & (density[..., 1] > least))
        # A pixel on the outline is tissue if about half of it is.
        rim = density[..., 1] < 0.3 * ndimage.maximum_filter(density[..., 1], 3)
        found &= ~rim | ndimage.minimum_filter(found, 3)
        return smoothed(found)

    return np.asarray(in_strips(find, overview) | _faded(overview, glass))


def enough_tissue(coverage: Array) -> Array:
    """Which tiles to classify, from the share of each that is tissue.

    A narrow core or a crumb is mostly edge, so there the bar drops until little is left out.
    """
    slivers = np.sort(coverage[(coverage > 0) & (coverage < MIN_TISSUE_SHARE)])
    needed = slivers[slivers.cumsum(dtype=float) > MAX_SLIVER_SHARE * coverage.sum(dtype=float)]
    return np.asarray(coverage >= max(LEAST_TISSUE_SHARE, needed.min(initial=MIN_TISSUE_SHARE)))
