"""What an overview shows: glass, tissue and ink, and whether it is an H&E section at all.

Everything is judged by optical density against the slide's own glass, and by fixed bounds. A
threshold fitted to the histogram would follow dark ink, and drop the faint tissue beside it.
"""

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.errors import NotJudged
from pachi.slides.stain import optical_density

GLASS, TISSUE, INK = 0, 1, 2
USUAL_GLASS = np.array([245, 245, 245], np.float32)
MIN_CHROMA = 0.02
_SAMPLE_PIXELS = 100_000
_STRIP_ROWS = 256


def _sample(overview: Array) -> tuple[Array, Array]:
    """Pixels from all over the overview, and how much each differs from its right neighbour."""
    step = max(1, round((overview[..., 0].size / _SAMPLE_PIXELS) ** 0.5))
    pixels = overview[::step, :-1:step].reshape(-1, 3).astype(np.int16)
    return pixels, np.abs(overview[::step, 1::step].reshape(-1, 3) - pixels).max(axis=1)


def find_glass(overview: Array) -> Array | None:
    """The colour of bare glass, or None if tissue fills the slide."""
    pixels, change = _sample(overview)
    glass = pixels[(change <= 2) & (pixels.min(axis=1) > 150) & (np.ptp(pixels, axis=1) < 30)]
    # Unscanned areas are pure white, and are not the glass that the tissue lies on.
    scanned = glass[glass.min(axis=1) < 255]
    glass = scanned if len(scanned) > 0.2 * len(glass) else glass
    if len(glass) < 0.02 * len(pixels):
        return None
    lightness = glass.sum(axis=1)
    return np.asarray(glass[lightness >= np.median(lightness)].mean(axis=0), np.float32)


def chroma(density: Array) -> Array:
    """Both dyes absorb green more than red or blue. Shadow, dirt and mounting medium do not."""
    return np.asarray(density[..., 1] - np.minimum(density[..., 0], density[..., 2]))


def _green_or_black(density: Array) -> Array:
    red, green, blue = np.moveaxis(density, -1, 0)
    least, most = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    # Blue ink over pink tissue is less cold, but darker than haematoxylin ever is.
    cold = (red > 1.2 * green + 0.13) | ((red > green + 0.1) & (red > 1.6))
    return np.asarray(cold | ((least > 1.0) & (least > 0.7 * most)) | (green > 2.6))


def _has_eosin(density: Array) -> Array:
    """Whether N x 3 pixels absorb more green than any mixture of haematoxylin and DAB does."""
    return np.asarray(density @ [-0.888, 1, -0.423] > 0.03 * np.linalg.norm(density, axis=1))


def check_stain(overview: Array, glass: Array) -> None:
    """Raise NotJudged for what is plainly no brightfield H&E."""
    pixels, _ = _sample(overview)
    scanned = pixels[pixels.min(axis=1) < 250]
    dark = scanned.max(axis=1) < 60
    if (
        dark.sum() > 0.1 * len(pixels)
        and (scanned[~dark].min(axis=1) > 90).sum() <= 0.15 * (~dark).sum()
    ):
        raise NotJudged("has a dark background, as a fluorescence scan or a label mask does.")
    density = optical_density(pixels, glass)
    coloured = np.ptp(density, axis=1) > 0.05
    if coloured.sum() < 256:
        return
    counts = np.sort(
        np.unique((pixels[coloured] >> 1) @ np.array([1 << 14, 1 << 7, 1]), return_counts=True)[1]
    )
    if counts[-8:].sum() > 0.6 * coloured.sum():
        raise NotJudged("is made of a few flat colours, as a label mask is.")
    density = density[coloured & ~_green_or_black(density)]
    # Grey in the light hides eosin from the first test, but leaves the hue magenta.
    red, green, blue = density.T
    magenta = green - (red + blue) / 2 > 0.7 * np.abs(blue - red)
    if len(density) >= 256 and _has_eosin(density).mean() < 0.1 and magenta.mean() < 0.25:
        raise NotJudged("shows no eosin, so it is an immunostain or another stain, not H&E.")


def check_not_immunostain(tiles: Array, glass: Array) -> None:
    """Look closer: in an overview, brown nuclei among blue ones blend into a purple."""
    density = optical_density(tiles[:, ::7, ::7].reshape(-1, 3), glass)
    density = density[np.ptp(density, axis=1) > 0.1]
    red, green, blue = density.T
    brown = (blue > green + 0.05) & (green > red) & (blue > red + 0.25) & ~_has_eosin(density)
    if len(density) >= 256 and brown.mean() > 0.04 and _has_eosin(density).mean() < 0.3:
        raise NotJudged("shows brown DAB and no eosin, so it is an immunostain, not H&E.")


def _warmth(density: Array) -> Array:
    """Blue absorbed, against green: low for eosin, high for red, orange and yellow ink."""
    return np.asarray((density[..., 2] - 0.5 * density[..., 0]) / np.maximum(density[..., 1], 0.05))


def find_tissue(overview: Array, glass: Array) -> Array:
    """GLASS, TISSUE or INK for each pixel of an overview at about 20 µm/px."""
    density = optical_density(_sample(overview)[0], glass)
    stained = density[(chroma(density) > MIN_CHROMA) & ~_green_or_black(density)]
    # Some laboratories' eosin is salmon, so red ink must also stand out from this slide's tissue.
    # Its spread is taken on the cool side, which ink does not reach.
    cool, usual = np.percentile(_warmth(stained), [10, 40]) if len(stained) else (0, 0)
    warm = np.clip(usual + max(0.14, 2.8 * (usual - cool)), 0.5, 1.3)
    tissue, ink = np.empty((2, *overview.shape[:2]), bool)
    for top in range(0, len(overview), _STRIP_ROWS):
        strip = slice(top, top + _STRIP_ROWS)
        density = optical_density(overview[strip], glass)
        warmth, redness = _warmth(density), density[..., 2] - density[..., 0]
        red = ((warmth > warm) & (redness > 0.23)) | ((warmth > 0.6) & (redness > 0.9))
        ink[strip] = (red | _green_or_black(density)) & overview[strip].any(axis=2)
        tissue[strip] = chroma(density) > MIN_CHROMA + 0.05 * density[..., 1]
    # A stroke is wide. A lone pixel of that colour is blood or pigment.
    ink = ndimage.binary_dilation(ndimage.binary_opening(ink, np.ones((2, 2))), np.ones((3, 3)))
    tissue = ndimage.uniform_filter(tissue * np.uint8(255), 3) > 100
    return np.where(ink, np.uint8(INK), tissue * np.uint8(TISSUE))
