"""Slides through OpenSlide: the way for most formats, and the reference for the direct reader."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from openslide import OpenSlide, OpenSlideError
from PIL import Image, ImageCms

from pachi._plumbing.pixels import on_glass
from pachi.errors import DamagedRegion
from pachi.slides.readers.levels import Size, true_factors, unpadded
from pachi.slides.readers.source import UNDECODABLE, Rect, Source, shrinking


def _dicom_spacings(path: Path, series: str) -> dict[Size, float]:
    """The pixel spacing of each level in the files beside ``path``, by its size."""
    import pydicom
    from pydicom.errors import InvalidDicomError

    spacings = {}
    for file in filter(Path.is_file, path.parent.iterdir()):
        with suppress(InvalidDicomError, AttributeError, TypeError, *UNDECODABLE):
            header = pydicom.dcmread(file, stop_before_pixels=True, defer_size=2**16)
            if header.SeriesInstanceUID == series and "VOLUME" in header.ImageType:
                measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
                size = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
                spacings[size] = float(measures.PixelSpacing[1])
    return spacings


def _factors(path: Path, handle: OpenSlide) -> dict[int, float]:
    properties, sizes = handle.properties, handle.level_dimensions
    if properties["openslide.vendor"] not in ("dicom", "generic-tiff", "aperio"):
        return dict(enumerate(handle.level_downsamples))  # OpenSlide knows their padding.
    series = properties.get("dicom.SeriesInstanceUID")
    spacings = cache(lambda: _dicom_spacings(path, series) if series else {})

    def tile(level: int) -> Size:
        name = f"openslide.level[{level}].tile-"
        return int(properties.get(f"{name}width", 1)), int(properties.get(f"{name}height", 1))

    def stated(level: int) -> float | None:
        base = spacings().get(sizes[0])
        return base and spacings().get(sizes[level], 0) / base

    return true_factors(sizes, [tile(level) for level in range(len(sizes))], stated)


def open_with_openslide(path: Path) -> Source:
    handle = OpenSlide(path)
    properties = dict(handle.properties)
    downsamples, factors = handle.level_downsamples, _factors(path, handle)
    numbered = list(factors)
    sizes = [unpadded(handle.dimensions, handle.level_dimensions[n], factors[n]) for n in factors]

    def read(level: int, rect: Rect) -> Image.Image:
        nonlocal handle
        level = numbered[level]
        # OpenSlide divides by its own downsample, right or wrong.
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
    profile = None
    with suppress(OSError, ImageCms.PyCMSError):  # Scanners do embed stubs.
        profile = handle.color_profile
    return Source(
        properties["openslide.vendor"],
        sizes,
        list(factors.values()),
        shrinking(read, sizes),
        mpp=(mpp[0], mpp[1]) if mpp else None,
        bounds=(x, y, x + width, y + height),
        icc_profile=profile.tobytes() if profile else None,
        starts_on_level0=True,
    )
