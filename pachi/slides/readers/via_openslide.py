"""Slides through OpenSlide: the way for most formats, and the reference for the direct reader."""

from pathlib import Path

from openslide import OpenSlide, OpenSlideError
from PIL import Image

from pachi._plumbing.pixels import on_glass
from pachi.errors import DamagedRegion
from pachi.slides.readers.source import Rect, Source, shrinking


def open_with_openslide(path: Path) -> Source:
    handle = OpenSlide(path)
    properties = dict(handle.properties)
    sizes, downsamples = list(handle.level_dimensions), handle.level_downsamples

    def read(level: int, rect: Rect) -> Image.Image:
        nonlocal handle
        origin = round(rect[0] * downsamples[level]), round(rect[1] * downsamples[level])
        size = rect[2] - rect[0], rect[3] - rect[1]
        try:
            return on_glass(handle.read_region(origin, level, size))
        except OpenSlideError:
            # One bad tile spoils a handle for good, for all threads. So this rectangle may be
            # sound: ask a handle that no other thread has touched.
            fresh = OpenSlide(path)
        try:
            image = fresh.read_region(origin, level, size)
        except OpenSlideError as error:
            raise DamagedRegion(str(error)) from error
        handle = fresh
        return on_glass(image)

    def numbers(*names: str) -> list[float]:
        values = [properties.get(f"openslide.{name}") for name in names]
        return [float(value) for value in values if value is not None] if all(values) else []

    mpp = numbers("mpp-x", "mpp-y")
    x, y, width, height = map(
        int, numbers("bounds-x", "bounds-y", "bounds-width", "bounds-height") or (0, 0, *sizes[0])
    )
    profile = handle.color_profile
    return Source(
        properties["openslide.vendor"],
        sizes,
        shrinking(read, sizes),
        mpp=(mpp[0], mpp[1]) if mpp else None,
        bounds=(x, y, x + width, y + height),
        icc_profile=profile.tobytes() if profile else None,
        starts_on_level0=True,
    )
