"""OME-TIFF, and the units that it shares with OME-Zarr."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from pachi._plumbing.pixels import Array
from pachi.errors import SlideError
from pachi.slides.readers.focus import sharpest
from pachi.slides.readers.samples import channel_order
from pachi.slides.readers.scenes import Picture, join_scenes
from pachi.slides.readers.source import Source
from pachi.slides.readers.tiff_pages import Page, from_pages, size_of

_MICRONS = {
    **dict.fromkeys(("µm", "μm", "um", "micrometer", "micron"), 1.0),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
}


def in_microns(*sizes_and_units: tuple[Any, Any]) -> tuple[float, float] | None:
    if not all(size and unit in _MICRONS for size, unit in sizes_and_units):
        return None
    x, y = (float(size) * _MICRONS[unit] for size, unit in sizes_and_units)
    return x, y


def declared_order(image: Any) -> list[int] | None:
    """Of the channels of an OME Image element. Its colours are RGBA in a signed integer."""
    channels = image.findall("{*}Pixels/{*}Channel")
    colours = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in channels]
    return channel_order([channel.get("Name", "") for channel in channels], colours)


def _shape(pixels: Any, samples: int) -> dict[str, int]:
    """How many pages an image has along each axis, slowest first."""
    shape = {
        axis: int(pixels.get(f"Size{axis}", 1)) for axis in pixels.get("DimensionOrder")[:1:-1]
    }
    return shape | {"C": max(1, shape["C"] // samples)}


def _pages(tiff: tifffile.TiffFile, images: list[Any]) -> Iterator[list[Page]]:
    """Those of each image, with None for any that is lacking."""
    listed = [series for series in tiff.series if series.kind == "ome"]
    # Where no TiffData says otherwise, as libvips writes it, the images follow one another.
    rest = [] if listed else [page.aspage() for page in tiff.pages if not page.aspage().is_reduced]
    for pixels in (image.find("{*}Pixels") for image in images):
        size = int(pixels.get("SizeX")), int(pixels.get("SizeY"))
        if listed and size_of(listed[0].keyframe) == size:
            yield list(listed.pop(0).pages)
        elif rest and size_of(rest[0]) == size:
            count = math.prod(_shape(pixels, rest[0].samplesperpixel).values())
            yield rest[:count] + [None] * (count - len(rest))
            del rest[:count]
        else:
            yield [None]


def _below(page: Page) -> list[Page]:
    page.parent.filehandle.open()  # That of a companion file is closed once listed.
    return [part.aspage() for part in page.aspage().pages or ()]


def _open_image(image: Any, pages: list[Page], mpp: tuple[float, float] | None) -> Source:
    if any(page is None for page in pages):
        raise SlideError(
            "describes an image, or a plane of one, that it does not hold. If it was saved as "
            "several files, keep them together under their own names; or export it again."
        )
    shape = _shape(image.find("{*}Pixels"), pages[0].keyframe.samplesperpixel)
    numbers = np.arange(len(pages)).reshape([*shape.values()])
    planes = np.moveaxis(numbers, list(shape).index("C"), -1).reshape(-1, shape["C"])

    def open_plane(plane: Array) -> Source:
        channels = [pages[number] for number in plane]
        levels = [channels, *zip(*map(_below, channels), strict=False)]
        return from_pages("ome-tiff", levels, declared_order(image))

    return replace(sharpest([partial(open_plane, plane) for plane in planes]), mpp=mpp)


def open_ome_tiff(tiff: tifffile.TiffFile) -> Source | None:
    """None if its metadata is kept in another file."""
    images, pictures = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image"), []
    for image, pages in zip(images, _pages(tiff, images), strict=True):
        pixels, first = image.find("{*}Pixels"), pages[0] and pages[0].keyframe
        units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XY"]
        mpp = in_microns(*zip((pixels.get(f"PhysicalSize{a}") for a in "XY"), units, strict=True))
        size = int(pixels.get("SizeX")), int(pixels.get("SizeY"))
        tiled, has_levels = (first.is_tiled, bool(first.subifds)) if first else (True, False)
        opened = partial(_open_image, image, pages, mpp)
        pictures.append(Picture(image.get("Name", ""), size, mpp, tiled, has_levels, opened))
    return join_scenes(pictures) if pictures else None
