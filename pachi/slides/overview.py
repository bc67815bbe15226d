"""Working on a slide's overview in bounded memory."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array

MASK_PX = 16  # A tile's side in the tissue mask.
_SAMPLE_PIXELS = 100_000
_STRIP_ROWS, _STRIP_OVERLAP = 256, 16


def sample_pixels(overview: Array) -> Array:
    """N x channels pixels from all over the overview."""
    step = max(1, round((overview[..., 0].size / _SAMPLE_PIXELS) ** 0.5))
    return overview[::step, ::step].reshape(-1, overview.shape[2]).astype(np.int16)


def in_strips(find: Callable[[Array], Array], overview: Array) -> Array:
    """The mask that ``find`` gives, which may look up to 16 pixels away."""
    found = np.empty(overview.shape[:2], bool)
    for top in range(0, len(overview), _STRIP_ROWS):
        start = max(0, top - _STRIP_OVERLAP)
        strip = find(overview[start : top + _STRIP_ROWS + _STRIP_OVERLAP])
        found[top : top + _STRIP_ROWS] = strip[top - start :][:_STRIP_ROWS]
    return found


def in_squares(reduce: np.ufunc, pixels: Array, side: int) -> Array:
    """The least or the most of each whole square of pixels."""
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    strips = reduce.reduce(pixels[: rows * side, : columns * side].reshape(rows, side, -1), axis=1)
    return np.asarray(reduce.reduce(strips.reshape(rows, columns, side, -1), axis=2))


def smoothed(mask: Array) -> Array:
    """Without lone pixels and pinholes."""
    return np.asarray(ndimage.uniform_filter(mask * np.uint8(255), 3) > 100)


def without_specks(mask: Array, least_pixels: int) -> Array:
    if not mask.any():
        return mask
    pieces = ndimage.label(mask, np.ones((3, 3)))[0][mask]
    large = np.zeros_like(mask)
    large[mask] = np.bincount(pieces)[pieces] >= least_pixels
    return large


def by_tile(mask: Array) -> Array:
    """A view of a mask as rows x columns x MASK_PX x MASK_PX."""
    return mask.reshape(len(mask) // MASK_PX, MASK_PX, -1, MASK_PX).swapaxes(1, 2)


def tile_shares(mask: Array) -> Array:
    """The share of each tile that a mask covers."""
    return np.asarray(in_squares(np.add, mask[..., None], MASK_PX)[..., 0] / MASK_PX**2, np.float32)
