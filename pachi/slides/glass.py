"""The colour of bare glass across a slide, and the gains that make it an even, neutral white."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.slides.overview import in_squares
from pachi.slides.stain import brightest, optical_density

USUAL_GLASS = np.array([245, 245, 245], np.float32)
DIMMEST_WHITE = 240  # Dimmer glass is brightened to this.
NEGLIGIBLE_GAIN = 0.02  # Within this, pixels are left as the scanner gave them.
_CELL_PX = 4  # Of the mask: no tissue is even over 60 µm.
_MAX_FIT_CELLS = 20_000


@dataclass(frozen=True)
class Lighting:
    white: Array  # The colour of glass, once the gains are applied.
    gains: Array | None  # For each row, column and channel of the grid, if any are needed.


def _bare_cells(overview: Array) -> tuple[Array, Array] | None:
    """The places, from -1 to 1, and the colours of cells of bare glass."""
    least, most = (in_squares(f, overview, _CELL_PX) for f in (np.minimum, np.maximum))
    even, unscanned = (most - least).max(axis=2) <= 5, least.min(axis=2) >= 254
    bare = even & (least.min(axis=2) > 120)
    # Unscanned areas are pure white, and are not the glass that the tissue lies on.
    beside = bare & ndimage.maximum_filter(~even, 5)
    if (beside & ~unscanned).sum() <= 0.2 * beside.sum():
        return None
    bare &= ~unscanned
    if bare.sum() < max(1, 0.02 * (bare | ~unscanned).sum()):
        return None
    places = np.argwhere(bare)
    places = places[:: len(places) // _MAX_FIT_CELLS + 1]
    colours = (least[tuple(places.T)].astype(np.float32) + most[tuple(places.T)]) / 2
    density = optical_density(colours, colours.max(axis=1, keepdims=True))
    # Nothing on a slide is brighter than its glass. What is even, but darker or pink, lies on it.
    others = least[~bare & ~unscanned].sum(axis=1, dtype=np.int16)
    ceiling = np.percentile(others, 98) if len(others) else 0
    clear = (density.max(axis=1) < 0.4) & (density @ [-0.5, 1, -0.5] < 0.12)
    if clear.mean() < 0.2 or np.percentile(colours[clear].sum(axis=1), 95) < 0.97 * ceiling:
        return None
    return (2 * (places[clear] + 0.5) / bare.shape - 1), colours[clear]


def _terms(places: Array) -> Array:
    y, x = np.moveaxis(places, -1, 0)
    return np.stack([np.ones_like(x), x, y, x * y, x * x, y * y], axis=-1)


def _from_gaps(overview: Array, rows: int, columns: int) -> Lighting | None:
    """Without bare glass, or where it is pure white, by the brightest gaps in the tissue."""
    blank = ndimage.maximum_filter(overview[..., 1] >= 254, 5)
    if len(scanned := overview[~blank]) >= 256:
        light = brightest(scanned[:: len(scanned) // 100_000 + 1])
        density = optical_density(light, light.max())
        # If they absorb green most, they may be tissue. Any other colour is the light's.
        if light.min() > 150 and density.max() < 0.25 and density[1] < density[::2].max() + 0.005:
            return _lighting(light, np.broadcast_to(light, (rows, columns, 3)))
    # More white than the grid's own margin past the slide.
    inside = overview[: -len(overview) // rows, : -overview.shape[1] // columns]
    is_white = inside.size and (inside[::4, ::4].min(axis=2) >= 254).mean() > 0.02
    return Lighting(np.full(3, 255, np.float32), None) if is_white else None


def _lighting(mean: Array, light: Array) -> Lighting:
    white = np.full(3, max(DIMMEST_WHITE, np.percentile(light.max(axis=2), 95)), np.float32)
    if np.abs(white / light - 1).max() <= NEGLIGIBLE_GAIN:
        return Lighting(mean, None)
    return Lighting(white, (white / light).astype(np.float32))


def find_lighting(overview: Array, rows: int, columns: int) -> Lighting | None:
    """From an overview at the mask's scale; None if tissue fills the slide.

    The light is a quadratic surface, which follows a lamp and cannot follow pale tissue.
    """
    if (cells := _bare_cells(overview)) is None:
        return _from_gaps(overview, rows, columns)
    terms, colours = _terms(cells[0]), cells[1]
    kept = colours.sum(axis=1) >= 0.9 * np.percentile(colours.sum(axis=1), 90)
    for _ in range(4):
        damping = np.diag([0, *[1e-3 * kept.sum()] * 5])  # Level, where no glass says otherwise.
        surface = np.linalg.solve(
            terms[kept].T @ terms[kept] + damping, terms[kept].T @ colours[kept]
        )
        misfit = np.abs(terms @ surface - colours).max(axis=1)
        kept = misfit <= max(1.5, 2 * float(np.median(misfit[kept])))
    centres = 2 * (np.moveaxis(np.indices((rows, columns)), 0, -1) + 0.5) / (rows, columns) - 1
    least, most = colours[kept].min(axis=0), colours[kept].max(axis=0)
    return _lighting(colours[kept].mean(axis=0), (_terms(centres) @ surface).clip(least, most))


def balanced(rgb: Array, gains: Array) -> Array:
    """A block of tiles, each multiplied by its gains."""
    px, result = len(rgb) // len(gains), np.empty_like(rgb)
    for row, across in enumerate(gains):
        strip = rgb[row * px : (row + 1) * px] * across.repeat(px, axis=0)
        result[row * px : (row + 1) * px] = np.minimum(strip + 0.5, 255)
    return result
