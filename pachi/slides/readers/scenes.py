"""Which of a file's pictures are scans of tissue, and laying several out as one slide."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pachi._plumbing.pixels import Array, Box
from pachi.errors import NotJudged, SlideError
from pachi.slides.readers.focus import is_copy, same_tissue, sharpest
from pachi.slides.readers.levels import Size, could_be_level
from pachi.slides.readers.source import Rect, Source

MAX_SCAN_MPP = 2.5  # Beside a finer scan, a coarser picture is an overview.
MAX_SIDE_PICTURE_PX = 4096
GAP_UM, GAP_PX = 1000, 4000  # So that no tile and no focus spans two scenes.
ROW_PX = 500_000
_SIDE_WORDS = re.compile(
    r"(?<![a-z])(label|macro|overview|thumbnail|preview|barcode|mask)(?:image)?(?![a-z])"
)


@dataclass(frozen=True)
class Picture:
    """What a file says of one of its images. No pixel is read until it is opened."""

    name: str
    size: Size
    mpp: tuple[float, float] | None
    tiled: bool
    has_levels: bool
    open: Callable[[], Source]

    @staticmethod
    def words(name: str) -> set[str]:
        """Those in a name that mark a picture as no scan."""
        return set(_SIDE_WORDS.findall(name.casefold().replace("slidepreview", "preview")))


def _scans(pictures: Sequence[Picture]) -> list[Picture]:
    def is_fine(picture: Picture) -> bool:
        return bool(picture.mpp and max(picture.mpp) <= MAX_SCAN_MPP)

    # Images are often named after the file, so a word in every name says nothing.
    shared = set.intersection(*(Picture.words(picture.name) for picture in pictures))
    named = [p for p in pictures if not Picture.words(p.name) - shared]
    if not named or (
        shared and len(pictures) == 1 and _is_small(named[0]) and not is_fine(named[0])
    ):
        raise SlideError("holds only a label or a macro picture, and no scan. Export the scan.")
    main = max(named, key=lambda p: (is_fine(p), p.tiled, math.prod(p.size)))

    def is_scan(picture: Picture) -> bool:
        if picture.mpp and is_fine(main) and not is_fine(picture):
            return False
        lesser = (main.mpp and not picture.mpp) or (
            main.tiled and not picture.tiled and not is_fine(picture)
        )
        return not (lesser and _is_small(picture))

    return [picture for picture in named if is_scan(picture)]


def _is_small(picture: Picture) -> bool:
    return not picture.has_levels and max(picture.size) <= MAX_SIDE_PICTURE_PX


def _distinct(pictures: list[Picture], may_be_planes: bool) -> list[Source]:
    """In the file's order, less levels and focal planes that are stored as further images."""
    if len(pictures) == 1:
        return [pictures[0].open()]
    planes: dict[int, list[Source]] = {}
    refusal = None
    for number in sorted(range(len(pictures)), key=lambda n: -math.prod(pictures[n].size)):
        try:
            source = pictures[number].open()
        except NotJudged as error:  # A mask or a fluorescence image beside the colour scans.
            refusal = error
            continue
        size = source.sizes[0]
        for same in planes.values():
            first = same[0].sizes[0]
            if size == first and may_be_planes and same_tissue(same[0], source):
                same.append(source)
                break
            if size != first and could_be_level(first, size, (1, 1)) and is_copy(same[0], source):
                break
        else:
            planes[number] = [source]
    if refusal and not planes:
        raise refusal
    return [sharpest([partial(replace, s) for s in planes[number]]) for number in sorted(planes)]


@dataclass(frozen=True)
class Canvas(Source):
    """Scenes side by side. Level 0 has the finest pixels of any of them."""

    scenes: list[tuple[Rect, Source]] = field(default_factory=list)

    def sample(self, box_level0: Box, size: tuple[int, int]) -> Array:
        return _sample(self.scenes, box_level0, size)


def _sample(scenes: list[tuple[Rect, Source]], box: Box, size: tuple[int, int]) -> Array:
    rgb = np.full((size[1], size[0], 3), 255, np.uint8)
    origin, limit = np.array(box[:2] * 2), np.array(size * 2)
    step = np.tile(np.subtract(box[2:], box[:2]) / size, 2)
    for rect, scene in scenes:
        x0, y0, x1, y1 = within = ((rect - origin) / step).round().clip(0, limit).astype(int)
        if x0 < x1 and y0 < y1:
            scale = np.tile(np.divide(scene.sizes[0], np.subtract(rect[2:], rect[:2])), 2)
            part = (origin + within * step - rect[:2] * 2) * scale
            rgb[y0:y1, x0:x1] = scene.sample(tuple(part.tolist()), (int(x1 - x0), int(y1 - y0)))
    return rgb


def _laid_out(sources: list[Source]) -> Canvas:
    known = [source.mpp for source in sources if source.mpp]
    mpp = min(known) if len(known) == len(sources) else None
    gap = min(round(GAP_UM / mpp[0]), 4 * GAP_PX) if mpp else GAP_PX
    scenes: list[tuple[Rect, Source]] = []
    x = y = right = bottom = 0
    for source in sources:
        scale = np.divide(source.mpp, mpp) if mpp and source.mpp else 1
        width, height = np.multiply(source.sizes[0], scale).round().astype(int).tolist()
        if x and x + width > ROW_PX:
            x, y = 0, bottom + gap
        scenes.append(((x, y, x + width, y + height), source))
        right, bottom, x = max(right, x + width), max(bottom, y + height), x + width + gap
    corners = "; ".join(f"{rect[0]} {rect[1]}" for rect, _ in scenes)
    # Reads for an overview are sized by the levels, so the large scene with the fewest sets them.
    factors = max(sources, key=lambda source: math.prod(source.sizes[-1])).downsamples

    def read(level: int, shrink: int, rect: Rect) -> Array:
        left, top, right, bottom = (edge * shrink * factors[level] for edge in rect)
        return _sample(scenes, (left, top, right, bottom), (rect[2] - rect[0], rect[3] - rect[1]))

    return Canvas(
        f"{sources[0].format}, {len(scenes)} scenes at {corners}",
        [(math.ceil(right / factor), math.ceil(bottom / factor)) for factor in factors],
        factors,
        read,
        mpp=mpp,
        icc_profile=next(filter(None, (source.icc_profile for source in sources)), None),
        scenes=scenes,
    )


def join_scenes(pictures: Sequence[Picture], may_be_planes: bool = False) -> Source:
    """Every scan among a file's pictures, as one slide. Labels and macros are never opened.

    ``may_be_planes`` is for a format that cannot say that two pictures are focal planes.
    """
    sources = _distinct(_scans(pictures), may_be_planes)
    return sources[0] if len(sources) == 1 else _laid_out(sources)
