"""Comparing the pictures of one file at a few spots: which are the same, and which is sharpest."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.errors import DamagedRegion
from pachi.slides.readers.source import Source

Spot = tuple[float, float]  # Across and down, as shares of the picture.

_SPOTS, _SEARCH_SIDE, _WINDOW_PX = 12, 16, 192
_MAX_WHOLE_LEVEL_PIXELS = 4096**2
_MAX_COMPARED_FACTOR = 16


def _green(source: Source, spot: Spot, px: int, factor: float = 1) -> Array:
    """A window around a spot, at ``factor`` pixels of level 0 to one. Damage reads as glass."""
    x, y = (
        round(share * side / factor) * factor
        for share, side in zip(spot, source.sizes[0], strict=True)
    )
    reach = px * factor / 2
    with suppress(DamagedRegion):
        box = x - reach, y - reach, x + reach, y + reach
        return source.sample(box, (px, px))[..., 1].astype(np.float32)
    return np.full((px, px), 255, np.float32)


def _spots_on_tissue(source: Source) -> list[Spot]:
    side, coarsest = _SEARCH_SIDE, source.downsamples[-1]
    spots = [((x + 0.5) / side, (y + 0.5) / side) for y, x in np.ndindex(side, side)]
    # A small level is searched whole, so that a narrow core cannot lie between the spots.
    small = np.prod(source.sizes[-1]) <= _MAX_WHOLE_LEVEL_PIXELS
    factor = max(coarsest, max(source.sizes[0]) / side / 8) if small else coarsest
    found = []
    for x, y in spots:
        green = _green(source, (x, y), 8, factor)
        green[green < 20] = 255  # Black is padding or pen.
        down, across = divmod(int(green.argmin()), 8)
        shift = [
            (n - 3.5) * factor / whole
            for n, whole in zip((across, down), source.sizes[0], strict=True)
        ]
        found.append((float(green.mean()), (x + shift[0], y + shift[1])))
    return [spot for _, spot in sorted(found)[:_SPOTS]]


def _likeness(large: Source, small: Source, spots: list[Spot]) -> list[float]:
    """Their correlation at each spot that is not bare, too coarsely for focus to matter."""
    factor, likeness = large.sizes[0][0] / small.sizes[0][0], []
    for spot in spots:
        a, b = (_green(s, spot, 16, 8 * f).ravel() for s, f in ((large, factor), (small, 1)))
        if max(a.std(), b.std()) > 2:
            a, b = a - a.mean(), b - b.mean()
            likeness.append(float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-6)))
    return likeness or [1.0]


def is_copy(large: Source, small: Source) -> bool:
    """Whether the smaller of two pictures of one shape is a level of the other."""
    factor = large.sizes[0][0] / small.sizes[0][0]
    if factor / large.downsamples[large.route(factor)[0]] > _MAX_COMPARED_FACTOR:
        return True  # Too costly to compare, and a second scan so small has not the same shape.
    return bool(np.median(_likeness(large, small, _spots_on_tissue(small)[:5])) > 0.7)


def same_tissue(one: Source, other: Source) -> bool:
    """Whether two pictures of one size differ in focus alone."""
    return min(_likeness(one, other, _spots_on_tissue(one) + _spots_on_tissue(other))) > 0.6


def sharpest(planes: Sequence[Callable[[], Source]]) -> Source:
    """Of the focal planes of one scan. They are opened in turn, so that one is held at a time."""
    middle = planes[len(planes) // 2]()
    if len(planes) == 1:
        return middle
    spots = _spots_on_tissue(middle)

    def detail(source: Source) -> float:
        # At half size, where a sensor's noise counts for less.
        windows = (_green(source, spot, _WINDOW_PX // 2, 2) for spot in spots)
        return sum(float(np.abs(np.diff(w, 2, axis)).mean()) for w in windows for axis in (0, 1))

    return max((plane() for plane in planes), key=detail)
