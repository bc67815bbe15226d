"""How much pen over tissue is found, and how much clean tissue is lost.

    python benchmarks/pen.py DATA

Strokes are multiplied onto real tissue, so their outlines are known. No threshold for ink was
set on this tissue.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pachi._plumbing.pixels import Array
from pachi.slides.overview import MASK_PX
from pachi.slides.pyramid import write_pyramid
from pachi.slides.readers.formats import open_slide
from pachi.slides.survey import GridReader, survey_slide
from pachi.slides.tissue import INK, TISSUE

MPP, TILE = 1.1, 224
# The share of red, green and blue light that each pen lets through.
PENS = {
    "black": (0.38, 0.26, 0.35),
    "grey": (0.5, 0.5, 0.5),
    "blue": (0.38, 0.54, 0.9),
    "navy": (0.25, 0.3, 0.6),
    "green": (0.3, 0.7, 0.6),
    "red": (0.9, 0.25, 0.3),
}
STRENGTHS = (1, 0.7)  # Of a pen's optical density.


def sections(data: Path) -> Iterator[tuple[str, Array]]:
    crops = sorted((data / "tcga/images").iterdir())
    tiles = [np.asarray(Image.open(crop).convert("RGB").resize((TILE, TILE))) for crop in crops]
    mosaic = np.vstack([np.hstack(tiles[start : start + 12]) for start in range(0, 120, 12)])
    yield (
        "TCGA-BRCA, 120 crops",
        np.pad(mosaic, ((TILE,) * 2,) * 2 + ((0, 0),), constant_values=243),
    )
    with (data / "bach/labels.csv").open() as table:
        names = [Path(row["file"]).name for row in csv.DictReader(table) if row["split"] == "test"]
    paths = [next((data / "bach").rglob(name)) for name in names[::7][:16]]
    fields = [np.asarray(Image.open(path).resize((784, 588))) for path in paths]
    mosaic = np.vstack([np.hstack(fields[start : start + 4]) for start in range(0, 16, 4)])
    yield (
        "BACH, 16 test images",
        np.pad(mosaic, ((224, 336), (224, 224), (0, 0)), constant_values=243),
    )
    reader = GridReader(open_slide(data / "scans/breast-lobular.tif"), MPP, None, None)
    yield "breast-lobular.tif", reader.read(4, 31, 12, 18)


def strokes(width: int, height: int) -> Array:
    """The thickness of ink, 0 to 1: a ring 0.45 mm wide, and a line of 0.25 mm."""
    image = Image.new("L", (width, height))
    draw = ImageDraw.Draw(image)
    draw.ellipse((0.35 * width, 0.15 * height, 0.9 * width, 0.85 * height), None, 255, 410)
    draw.line((0.1 * width, 0, 0.25 * width, height), 255, 230)
    return np.asarray(image.filter(ImageFilter.GaussianBlur(14)), np.float32) / 255


def mask_of(pixels: Array, folder: Path) -> Array:
    slide = open_slide(write_pyramid(folder / "pen.svs", pixels, MPP))
    return survey_slide(GridReader(slide, MPP, None, None), None, 1).mask


def main(data: Path, folder: Path) -> None:
    for name, pixels in sections(data):
        tissue, thickness = mask_of(pixels, folder) == TISSUE, strokes(*pixels.shape[1::-1])
        coarse = np.asarray(Image.fromarray(thickness).reduce(TILE // MASK_PX))
        under, clean = tissue & (coarse > 0.5), tissue & (coarse < 0.05)
        for pen, light in PENS.items():
            for strength in STRENGTHS:
                inked = pixels * np.float32(light) ** (strength * thickness[..., None])
                mask = mask_of(inked.astype(np.uint8), folder)
                found, lost = (mask[under] == INK).mean(), (mask[clean] != TISSUE).mean()
                print(f"{name}, {pen} at {strength:.0%}: {found:.1%} found, {lost:.1%} lost")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
