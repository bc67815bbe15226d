"""A patch dataset cut from labelled slides, or from the labelled regions on them."""

from pathlib import Path

import numpy as np
from PIL import Image

from pachi._plumbing.files import atomic_write, digest, file_digest, read_json, write_json
from pachi._plumbing.processes import Crash, isolated_map, usable_cores
from pachi._plumbing.progress import progress
from pachi.datasets.discovery import Slide, find_slides
from pachi.datasets.fingerprint import fingerprint
from pachi.datasets.patches import Patch, same_spelling
from pachi.errors import DamagedRegion, PachiError, SlideError, refuse
from pachi.slides.quality import Tile, judge
from pachi.slides.readers.formats import open_slide
from pachi.slides.regions import read_regions, tiles_within
from pachi.slides.survey import GridReader, survey_slide
from pachi.training.options import TrainingOptions
from pachi.training.recipes import RECIPES

MAX_TILES_PER_LABEL = 100  # Of one slide: more patients teach more than more tiles do.
_LABELS_FILE = "labels.json"


def _cut(slide: Slide, mpp: float, fallback_mpp: float | None, folder: Path) -> None:
    reader = GridReader(open_slide(Path(slide.path)), mpp, slide.mpp, fallback_mpp)
    survey, grid = survey_slide(reader, None, 1), reader.grid
    where = {slide.label: survey.tiles == Tile.USED}
    if slide.roi:
        regions = read_regions(Path(slide.roi), (grid.x, grid.y))
        drawn = {label: tiles_within([area], grid) for label, area in regions.items()}
        clean = (survey.tiles == Tile.USED) & (sum(drawn.values()) == 1)  # Overlaps are ambiguous.
        where = {}
        for label, tiles in drawn.items():
            label = label or slide.label
            where[label] = where.get(label, False) | (tiles & clean)
    if "" in where:
        raise SlideError("has no label. Fill the sheet's label column, or classify its regions.")
    labels: dict[str, str] = {}
    with atomic_write(folder) as partial:
        partial.mkdir()
        for label, tiles in where.items():
            places = np.random.default_rng(0).permutation(np.argwhere(tiles))
            for row, column in places[:MAX_TILES_PER_LABEL]:
                try:
                    rgb = reader.read(row, column)
                except DamagedRegion:
                    continue
                if judge(rgb, survey.light) == Tile.USED:
                    Image.fromarray(rgb).save(partial / f"{row}-{column}.png", compress_level=1)
                    labels[f"{row}-{column}.png"] = label
        if not labels:
            raise SlideError("has no usable tile under its labels.")
        write_json(partial / _LABELS_FILE, labels)


def cut_patches(options: TrainingOptions, threads: int | None) -> list[Patch]:
    """A slide without a patient counts as a patient of its own."""
    mpp = options.model_mpp or RECIPES["pachi"].mpp
    assert mpp
    slides = find_slides(Path(options.slides or ""))

    def folder_of(slide: Slide) -> Path:
        roi = slide.roi and file_digest(Path(slide.roi))
        key = digest(fingerprint(slide), slide.label, slide.mpp, roi, mpp, options.mpp)
        return options.cache / "slide-tiles" / key

    def cut(slide: Slide) -> None:
        _cut(slide, mpp, options.mpp, folder_of(slide))

    due = [slide for slide in slides if not folder_of(slide).is_dir()]
    outcomes = isolated_map(cut, progress("Cutting", "slides", due), usable_cores(threads))
    refuse(
        options.slides,
        [
            f"{slide.name} {'crashed its reader: ' if isinstance(outcome, Crash) else ''}{outcome}"
            for slide, outcome in outcomes
            if isinstance(outcome, PachiError | Crash)
        ],
    )
    return same_spelling(
        [
            Patch(folder / name, label, slide.patient or f"slide {slide.name}", mpp)
            for slide, folder in zip(slides, map(folder_of, slides), strict=True)
            for name, label in read_json(folder / _LABELS_FILE).items()
        ]
    )
