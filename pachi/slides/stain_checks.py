"""Whether a slide is a brightfield H&E section at all."""

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array
from pachi.errors import NotJudged
from pachi.slides.ink import green_or_black
from pachi.slides.overview import sample_pixels
from pachi.slides.stain import optical_density


def _has_eosin(density: Array) -> Array:
    """Whether N x 3 pixels absorb more green than any mixture of haematoxylin and DAB does."""
    return np.asarray(density @ [-0.888, 1, -0.423] > 0.03 * np.linalg.norm(density, axis=1))


def check_stain(overview: Array, glass: Array) -> None:
    """Raise NotJudged for what is plainly no brightfield H&E."""
    pixels = sample_pixels(overview)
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
    density = density[coloured & ~green_or_black(density)]
    # Grey in the light hides eosin from the first test, but leaves the hue magenta.
    red, green, blue = density.T
    magenta = green - (red + blue) / 2 > 0.7 * np.abs(blue - red)
    if len(density) >= 256 and _has_eosin(density).mean() < 0.1 and magenta.mean() < 0.25:
        raise NotJudged("shows no eosin, so it is an immunostain or another stain, not H&E.")


def _check_not_immunostain(tiles: Array, glass: Array) -> None:
    density = optical_density(tiles[:, ::7, ::7].reshape(-1, 3), glass)
    density = density[np.ptp(density, axis=1) > 0.1]
    red, green, blue = density.T
    brown = (blue > green + 0.05) & (green > red) & (blue > red + 0.25) & ~_has_eosin(density)
    if len(density) >= 256 and brown.mean() > 0.04 and _has_eosin(density).mean() < 0.3:
        raise NotJudged("shows brown DAB and no eosin, so it is an immunostain, not H&E.")


def _check_two_dyes(tiles: Array, glass: Array) -> None:
    # Averaged over about a nucleus, since compression scatters the hue of single pixels.
    averaged = Image.fromarray(tiles.reshape(-1, tiles.shape[2], 3)).reduce(4)
    density = optical_density(np.asarray(averaged).reshape(-1, 3), glass)
    density = density[:: len(density) // 50_000 | 1]
    least = max(0.05, 0.3 * np.percentile(density[:, 1], 99))
    red, green, blue = density[(density[:, 1] > least) & (density[:, 1] < 2.2)].T
    if len(red) < 1000:
        return
    # Nuclei absorb the most red, and in H&E more of it for their green than the rest does.
    darkest = red >= np.percentile(red, 99)
    nuclei = red[darkest].sum() / green[darkest].sum()
    if nuclei < 0.18 or (nuclei < 0.4 and nuclei - red.sum() / green.sum() < 0.08):
        raise NotJudged(
            "shows eosin and no haematoxylin, so its nuclei are unstained. Stain it again."
        )
    pinkest, hue, bluest = np.percentile((red - blue) / green, [5, 50, 95])
    violet = 0.1 < hue < 0.27 and 0.3 < np.median(blue / green) < 0.55 and np.median(green) > 0.5
    if violet and bluest - pinkest < 0.125:
        raise NotJudged(
            "is one violet throughout, with no eosin, as a PAS stain is. It is not H&E."
        )


def check_stain_close_up(tiles: Array, glass: Array) -> None:
    """Raise NotJudged from a sample of tiles. In an overview, nuclei blend into the rest."""
    _check_not_immunostain(tiles, glass)
    _check_two_dyes(tiles, glass)
