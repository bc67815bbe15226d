"""How much of a fold or a blur is excluded, and how much clean tissue is lost.

    python benchmarks/folds_and_blur.py DATA

The thresholds were set on BACH's training split and on DATA/validation, which are not used here.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from pachi._plumbing.pixels import Array
from pachi.errors import NotJudged
from pachi.slides.pyramid import write_pyramid
from pachi.slides.quality import Tile
from pachi.slides.readers.formats import open_slide
from pachi.slides.stain import default_target
from pachi.slides.survey import GridReader, Survey, survey_slide
from pachi.slides.tiling import Tiler

MPP, TILE, GLASS = 1.1, 224, 243
CAUSES = (Tile.FOLD, Tile.BLUR)
PLEATS = [(3, 100), (3, 200), (3, 400), (2, 200)]  # Layers, and width in µm.
BLURS = [(blur_um, quality) for blur_um in (1, 2, 3, 4.2) for quality in (70, 30)]


def surveyed(path: Path) -> tuple[GridReader, Survey]:
    reader = GridReader(open_slide(path), MPP, None, None)
    tiler = Tiler(reader, survey := survey_slide(reader, None, 1), default_target("none"))
    tiler.tiles(slice(0, len(tiler.places)))
    return reader, survey


def as_slide(pixels: Array, folder: Path, mpp: float = MPP, quality: int = 90) -> Survey:
    margin = round(TILE * MPP / mpp)
    pixels = np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), constant_values=GLASS)
    path = write_pyramid(folder / "a.svs", pixels, mpp, compressionargs={"level": quality})
    return surveyed(path)[1]


def tiles_of(survey: Survey) -> Array:
    """The tissue under each verdict, in tiles."""
    return np.bincount(survey.tiles.ravel(), survey.coverage.ravel(), len(Tile))


def show(name: str, tiles: Array) -> None:
    shares = ", ".join(f"{tiles[c] / tiles.sum():.2%} {c.name.lower()}" for c in CAUSES)
    print(f"{name}: {shares}, of {tiles.sum():.0f} tiles", flush=True)


def pictures(data: Path) -> Iterator[tuple[str, list[Path], float]]:
    with (data / "bach/labels.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if row["split"] == "test"]
    yield "BACH's test split", [data / "bach" / row["file"] for row in rows], 0.84
    yield "TCGA-BRCA", sorted((data / "tcga/images").iterdir()), 0.5
    yield "BCNB", sorted((data / "bcnb").glob("*.jpg")), 0.92


def fullest_square(reader: GridReader, survey: Survey, side: int = 6) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(survey.coverage, (side, side))
    row, column = np.unravel_index(windows.sum(axis=(2, 3)).argmax(), windows.shape[:2])
    return reader.read(int(row), int(column), side, side)


def fold_found(pixels: Array, layers: int, width_um: float, folder: Path) -> float:
    """The share of a slanting pleat that lies in tiles excluded as a fold."""
    y, x = np.indices(pixels.shape[:2]) - len(pixels) // 2
    width = round(width_um / MPP)
    pleat, folded = abs(y - x / 4) < width / 2, pixels.astype(np.float32)
    for shift in (width, -width)[: layers - 1]:
        folded[pleat] *= np.minimum(np.roll(pixels, shift, axis=0)[pleat] / GLASS, 1)
    tiles = as_slide(folded.astype(np.uint8), folder).tiles[1:-1, 1:-1]
    return float((tiles == Tile.FOLD).repeat(TILE, 0).repeat(TILE, 1)[pleat].mean())


def main(data: Path, folder: Path) -> None:
    squares, scans = [], np.zeros(len(Tile))
    for path in sorted(set((data / "scans").glob("*.tif")) - {data / "scans/liver-pas.tif"}):
        reader, survey = surveyed(path)
        show(path.name, tiles_of(survey))
        scans += tiles_of(survey)
        squares.append(fullest_square(reader, survey))
    show("All scans", scans)
    for name, paths, mpp in pictures(data):
        judged = []
        for path in paths:
            with suppress(NotJudged):
                judged.append(tiles_of(as_slide(np.asarray(Image.open(path)), folder, mpp)))
        show(f"{name}, {len(judged)} of {len(paths)} pictures", np.sum(judged, axis=0))
    for layers, width_um in PLEATS:
        found = [fold_found(square, layers, width_um, folder) for square in squares]
        each = " ".join(f"{share:.0%}" for share in found)
        print(f"{layers} layers, {width_um} µm wide: {np.mean(found):.0%} found ({each})")
    for blur_um, quality in BLURS:
        blur = ImageFilter.GaussianBlur(blur_um / MPP)
        blurred = (np.asarray(Image.fromarray(square).filter(blur)) for square in squares)
        tiles = np.sum([tiles_of(as_slide(b, folder, quality=quality)) for b in blurred], axis=0)
        kept = tiles[Tile.USED] / tiles.sum()
        print(f"Blur of {blur_um} µm, JPEG quality {quality}: {kept:.1%} still classified")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
