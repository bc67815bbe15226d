"""Patches cut from labelled slides, or from the labelled regions on them."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from pachi._plumbing.files import atomic_write, digest, file_digest, read_json, write_json
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import Crash, isolated_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.versions import code_digest
from pachi.datasets.corrections import ReviewedSlide
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import fingerprint
from pachi.datasets.patch import Patch
from pachi.datasets.patches import site_and_subtype
from pachi.errors import PachiError, SlideError, refuse
from pachi.slides.quality import Tile
from pachi.slides.readers.formats import open_slide
from pachi.slides.regions import tiles_within
from pachi.slides.stain import Stain, default_target
from pachi.slides.survey import GridReader, Survey, drawn_regions, survey_slide
from pachi.slides.tiling import Tiler
from pachi.slides.wide import joined, neighbourhood, shrunk
from pachi.training.augment import MAX_ZOOM
from pachi.training.sources import Source

CLUMP_TILES = 3  # Tiles are chosen in square blocks, since a model's errors come in patches.
KEPT_TILES = (CLUMP_TILES + 2) ** 2  # A block and its neighbours.
SURROUNDINGS_PX = int(TILE_PX * MAX_ZOOM)
_INDEX_FILE = "tiles.json"


@dataclass(frozen=True)
class Cutting:
    mpp: float
    stain: Stain  # The target whose method is fitted to each slide.
    most_tiles: int  # For each slide and label: more patients teach more than more tiles do.


def _labelled_tiles(slide: Slide, reader: GridReader, survey: Survey) -> dict[str, Array]:
    """For each label, where in the grid it lies."""
    grid, where = survey.grid, {slide.label: np.ones_like(survey.tiles, bool)}
    if isinstance(slide, ReviewedSlide):
        said = np.full(survey.tiles.shape, "", object)
        for label, outline in slide.outlines:
            said[tiles_within([shapely.make_valid(shapely.from_wkt(outline))], grid)] = label
        return {label: said == label for label, _ in slide.outlines if label}
    if slide.roi:
        regions = drawn_regions(reader, Path(slide.roi))
        drawn = {label: tiles_within([area], grid) for label, area in regions.items()}
        alone, where = sum(drawn.values()) == 1, {}  # Overlaps are ambiguous.
        for label, tiles in drawn.items():
            label = label or slide.label
            where[label] = where.get(label, False) | (tiles & alone)
    if "" in where:
        raise SlideError("has no label. Fill the sheet's label column, or classify its regions.")
    return where


def _cut(slide: Slide, cutting: Cutting, fallback_mpp: float | None, folder: Path) -> None:
    """The tiles, verdicts and stain fit are those that classifying the slide would give."""
    reader = GridReader(open_slide(Path(slide.path)), cutting.mpp, slide.mpp, fallback_mpp)
    survey = survey_slide(reader, None, 1)
    stain = Tiler(reader, survey, cutting.stain).stain
    raw = Tiler(reader, survey, default_target("none"))
    blocks = np.unique(raw.places // CLUMP_TILES, axis=0, return_inverse=True)[1]
    order = np.argsort(np.random.default_rng(0).permutation(len(blocks))[blocks], kind="stable")
    index_of = {(row, column): n for n, (row, column) in enumerate(raw.places.tolist())}

    @lru_cache(KEPT_TILES)
    def read(index: int) -> Array:
        return np.asarray(raw.tiles(slice(index, index + 1))[0])

    def surroundings(row: int, column: int) -> Array:
        near = index_of.keys() & neighbourhood(row, column, 1)
        small = {place: shrunk(read(index_of[place])) for place in near}
        return joined(small, row, column, 1, SURROUNDINGS_PX)

    tiles = []
    with atomic_write(folder) as partial:
        partial.mkdir()
        for label, where in _labelled_tiles(slide, reader, survey).items():
            for index in order[where[tuple(raw.places[order].T)]][: cutting.most_tiles]:
                rgb, (row, column) = read(int(index)), raw.places[index].tolist()
                if survey.tiles[row, column] == Tile.USED:
                    for kind, pixels in (("", rgb), ("-wide", surroundings(row, column))):
                        path = partial / f"{row}-{column}{kind}.png"
                        Image.fromarray(pixels).save(path, compress_level=1)
                    tiles.append((label, row, column))
        if not tiles:
            raise SlideError("has no usable tile under its labels.")
        write_json(partial / _INDEX_FILE, {"tiles": tiles, "stain": asdict(stain)})


def _patches(slide: Slide, source: Source, mpp: float, folder: Path) -> list[Patch]:
    """Empty unless the folder is whole. A slide without a patient is a patient of its own."""
    index = read_json(folder / _INDEX_FILE)
    patches = [
        Patch(
            folder / f"{row}-{column}.png",
            label,
            slide.patient or f"slide {slide.name}",
            mpp,
            source=source.name,
            slide=slide.name,
            place=(row, column),
            stain=index["stain"],
            surroundings=folder / f"{row}-{column}-wide.png",
            **site_and_subtype(slide.extra),
        )
        for label, row, column in index.get("tiles", ())
    ]
    files = (file for patch in patches for file in (patch.path, patch.surroundings))
    return patches if all(file and file.is_file() for file in files) else []


def cut_patches(source: Source, cutting: Cutting, cache: Path, threads: int | None) -> list[Patch]:
    slides, code = source.slides(), code_digest("slides/**/*", "training/from_slides")

    def folder_of(slide: Slide) -> Path:
        roi = slide.roi and file_digest(Path(slide.roi))
        about = asdict(slide), fingerprint(slide), roi
        return cache / "slide-tiles" / digest(code, about, asdict(cutting), source.mpp)

    def patches_of(slide: Slide) -> list[Patch]:
        return _patches(slide, source, cutting.mpp, folder_of(slide))

    def cut(slide: Slide) -> None:
        _cut(slide, cutting, source.mpp, folder_of(slide))

    due = [slide for slide in slides if not patches_of(slide)]
    outcomes = isolated_map(cut, progress("Cutting", "slides", due), usable_cores(threads))
    refuse(
        f"The source {source.name}",
        [
            f"{slide.name} {'crashed its reader: ' if isinstance(outcome, Crash) else ''}{outcome}"
            for slide, outcome in outcomes
            if isinstance(outcome, PachiError | Crash)
        ],
    )
    return [patch for slide in slides for patch in patches_of(slide)]
