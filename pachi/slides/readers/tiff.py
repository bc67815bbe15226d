"""Aperio and generic TIFF: which pages are scans, and which are their levels."""

import re
from dataclasses import replace
from functools import partial

import tifffile

from pachi.slides.readers.levels import could_be_level
from pachi.slides.readers.scenes import Picture, join_scenes
from pachi.slides.readers.source import Source
from pachi.slides.readers.tiff_pages import Page, from_pages, resolution_of, size_of, tile_of

_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][-+]?\d+)?)")


def _name(page: Page) -> str:
    """The words in which scanners say that a page is a label or a macro picture."""
    kind = re.search(r"<ImageType>(\w+)<", page.description)  # PerkinElmer's.
    words = kind[1] if kind else page.description.partition("|")[0][:200]
    return f"{words} {page.tags.valueof('PageName', '')}"


def _pyramids(pages: list[Page], aperio: bool) -> list[list[Page]]:
    """Aperio does not mark its levels as reduced. A level whose scan is in doubt is left out."""
    pyramids: list[list[Page]] = []
    for page in pages:
        owners = [
            pyramid
            for pyramid in pyramids
            if page.is_tiled == pyramid[0].is_tiled
            and page.samplesperpixel == pyramid[0].samplesperpixel
            and not Picture.words(_name(page)) - Picture.words(_name(pyramid[0])) - {"thumbnail"}
            and page.imagewidth * page.imagelength
            < pyramid[-1].imagewidth * pyramid[-1].imagelength
            and could_be_level(size_of(pyramid[0]), size_of(page), tile_of(page))
        ]
        if owners and (aperio or page.is_reduced):
            if len(owners) == 1:
                owners[0].append(page)
        elif not page.is_mask and (
            not page.is_reduced or not pyramids or page.size > pyramids[-1][0].size
        ):
            below = (part.aspage() for part in page.pages or ())
            pyramids.append([page, *(part for part in below if part.is_reduced)])
    return pyramids


def _mpp(page: Page, aperio: bool) -> tuple[float, float] | None:
    if aperio and (stated := _APERIO_MPP.search(page.description)):
        return (float(stated[1].replace(",", ".")),) * 2
    # A picture's dpi describes a print, and Aperio's resolution is not its pixel size.
    return resolution_of(page) if page.is_tiled and not aperio else None


def open_tiff(tiff: tifffile.TiffFile) -> Source:
    pages = [page.aspage() for page in tiff.pages]
    aperio = pages[0].description.startswith("Aperio") and pages[0].is_tiled
    if aperio:  # Its thumbnail, label and macro are in strips.
        pages = [page for page in pages if page.is_tiled]

    def opened(pyramid: list[Page]) -> Source:
        format = "aperio" if aperio else "generic-tiff" if pyramid[0].is_tiled else "plain TIFF"
        source = from_pages(format, [[page] for page in pyramid])
        return replace(source, mpp=_mpp(pyramid[0], aperio))

    return join_scenes(
        [
            Picture(
                _name(first),
                size_of(first),
                _mpp(first, aperio),
                first.is_tiled,
                bool(rest),
                partial(opened, [first, *rest]),
            )
            for first, *rest in _pyramids(pages, aperio)
        ],
        may_be_planes=True,
    )
