"""A first look at a slide: its grid, an overview, which tiles to read, and its stain."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from pachi._plumbing.pixels import Array, Box, resample
from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.threads import in_parallel
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.folds import MIN_FOLD_SHARE, find_folds
from pachi.slides.glass import USUAL_GLASS, Lighting, balanced, find_lighting
from pachi.slides.grid import Grid, choose_mpp, make_grid
from pachi.slides.ink import painted_out, settle_ink
from pachi.slides.overview import MASK_PX, tile_shares
from pachi.slides.quality import Tile
from pachi.slides.readers.scenes import Canvas
from pachi.slides.readers.source import TURNED, Source
from pachi.slides.scale_check import check_scale
from pachi.slides.stain_checks import check_stain
from pachi.slides.tissue import INK, MIN_TISSUE_SHARE, TISSUE, enough_tissue, find_tissue

OVERVIEW_PX = 700  # A small slide's overview is finer than its mask, to be worth looking at.
BLOCK_SOURCE_PX = 2048  # How much of a level one read for the overview may span.


class GridReader:
    """A slide as a grid of tiles, in sRGB. Once surveyed, its light is even and its pen is gone."""

    def __init__(
        self, source: Source, model_mpp: float, sheet_mpp: float | None, fallback_mpp: float | None
    ) -> None:
        mpp, self.mpp_source = choose_mpp(source.mpp, sheet_mpp, fallback_mpp)
        self.source = source
        self.grid = make_grid(source.extent, mpp, model_mpp, TILE_PX)
        self.lighting: Lighting | None = None
        self.ink: Array | None = None  # MASK_PX pixels a tile.
        self._to_srgb = None
        if source.icc_profile:
            try:
                profile = ImageCms.ImageCmsProfile(io.BytesIO(source.icc_profile))
                srgb, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
                self._to_srgb = ImageCms.buildTransform(profile, srgb, "RGB", "RGB", flags=shared)
            except OSError, ImageCms.PyCMSError:
                pass  # Scanners do embed stubs. The stain fit does not depend on a profile.

    def as_scanned(self, box_level0: Box, size: tuple[int, int]) -> Array:
        rgb = self.source.sample(box_level0, size)
        return np.asarray(self._to_srgb.apply(Image.fromarray(rgb))) if self._to_srgb else rgb

    def read(
        self, row: int, column: int, rows: int = 1, columns: int = 1, px: int = TILE_PX
    ) -> Array:
        """A block of tiles, ``px`` pixels a tile."""
        box = self.grid.box(row, column, rows, columns)
        rgb = self.as_scanned(box, (columns * px, rows * px))
        if self.lighting and self.lighting.gains is not None:
            rgb = balanced(rgb, self.lighting.gains[row:, column:][:rows, :columns])
        if self.ink is not None:
            ink = self.ink[row * MASK_PX :, column * MASK_PX :]
            if (ink := ink[: rows * MASK_PX, : columns * MASK_PX]).any():
                rgb = painted_out(rgb, ink, self.light)
        return rgb

    @property
    def light(self) -> Array:
        """The colour of glass in what is read."""
        return self.lighting.white if self.lighting else USUAL_GLASS


@dataclass
class Survey:
    grid: Grid
    overview: Array  # RGB, a whole number of pixels a tile.
    mask: Array  # GLASS, TISSUE or INK; MASK_PX pixels a tile.
    tiles: Array  # A ``Tile`` for each row and column.
    coverage: Array  # The share of each tile that is tissue, and ink as well in a tile of ink.
    glass: Array | None

    @property
    def is_damaged(self) -> bool:
        return bool((self.tiles == Tile.UNREADABLE).any())

    @property
    def light(self) -> Array:
        """The colour against which tiles are judged."""
        return USUAL_GLASS if self.glass is None else self.glass


def read_overview(reader: GridReader, threads: int) -> tuple[Array, Array]:
    """The overview, and which tiles could not be read for it."""
    grid, source = reader.grid, reader.source
    px = next((n for n in (16, 32) if n * max(grid.rows, grid.columns) >= OVERVIEW_PX), 64)
    level, _ = source.route(min(grid.step_x, grid.step_y) / px)
    side = max(1, int(BLOCK_SOURCE_PX * source.downsample(level) / max(grid.step_x, grid.step_y)))
    overview = np.full((grid.rows * px, grid.columns * px, 3), 255, np.uint8)
    unreadable = np.zeros((grid.rows, grid.columns), bool)

    def fill(block: tuple[int, int]) -> None:
        row, column = block
        rows, columns = min(side, grid.rows - row), min(side, grid.columns - column)
        view = overview[row * px :, column * px :][: rows * px, : columns * px]
        try:
            view[:] = reader.read(row, column, rows, columns, px)
        except DamagedRegion:
            # Only a coarse level may be damaged, so go by the tiles that the model would get.
            for down, across in np.ndindex(rows, columns):
                try:
                    tile = reader.read(row + down, column + across)
                    view[down * px :, across * px :][:px, :px] = resample(tile, (px, px))
                except DamagedRegion:
                    unreadable[row + down, column + across] = True

    blocks = [(r, c) for r in range(0, grid.rows, side) for c in range(0, grid.columns, side)]
    in_parallel(fill, blocks, threads)
    return overview, unreadable


def _choose_tiles(
    mask: Array, folds: Array, unreadable: Array, within: Array
) -> tuple[Array, Array]:
    """Each tile's status and coverage. No tile with any tissue counts as glass."""
    tissue, ink, folded = tile_shares(mask == TISSUE), tile_shares(mask == INK), tile_shares(folds)
    # What looks like a little tissue beside a stroke is mostly the stroke's faint rim.
    inked = within & (ink > tissue) & (tissue < MIN_TISSUE_SHARE)
    rules = [
        (within & unreadable, Tile.UNREADABLE),
        (inked, Tile.INK),
        (tissue == 0, Tile.GLASS),
        (~within, Tile.OUTSIDE_ROI),
        (folded > MIN_FOLD_SHARE * tissue, Tile.FOLD),
        (enough_tissue(tissue * (within & ~inked)), Tile.USED),
    ]
    tiles = np.select([r[0] for r in rules], [r[1] for r in rules], Tile.SLIVER).astype(np.uint8)
    return tiles, np.select([unreadable, inked], [np.float32(1), tissue + ink], tissue)


def drawn_regions(reader: GridReader, roi: Path) -> dict[str, Any]:
    """The area under each label of a slide's region file, in level-0 pixels."""
    from pachi.slides.regions import read_regions

    if isinstance(reader.source, Canvas):
        raise SlideError(
            f"has {len(reader.source.scenes)} scenes, and a region file does not say which it was "
            "drawn on. Export that scene as a slide of its own, or leave the region file out."
        )
    if reader.source.orientation in TURNED:
        raise SlideError(
            f"is stored flipped or turned (orientation tag {reader.source.orientation}). Some "
            "viewers obey that tag and some do not, so its regions could be in either of two "
            "places. Save it upright and draw on that copy, or leave the region file out."
        )
    return read_regions(roi, (reader.grid.x, reader.grid.y))


def survey_slide(reader: GridReader, roi: Path | None, threads: int) -> Survey:
    """Raises NotJudged for a slide that is not H&E."""
    grid = reader.grid
    within = np.ones((grid.rows, grid.columns), bool)
    if roi:
        from pachi.slides.regions import tiles_within

        within = tiles_within(list(drawn_regions(reader, roi).values()), grid)
        if not within.any():
            raise SlideError(
                "has a region file that covers no tile: its regions are off the slide or too "
                "small. Check that it belongs to this slide."
            )
    reader.lighting = reader.ink = None
    overview, unreadable = read_overview(reader, threads)
    coarse = overview
    if (factor := len(overview) // grid.rows // MASK_PX) > 1:
        coarse = np.asarray(Image.fromarray(overview).reduce(factor))
    lighting = reader.lighting = find_lighting(coarse, grid.rows, grid.columns)
    if lighting and lighting.gains is not None:
        coarse = balanced(coarse, lighting.gains)
        overview = balanced(overview, lighting.gains) if factor > 1 else coarse
    check_stain(coarse, reader.light)
    stained = find_tissue(coarse, reader.light)
    ink = settle_ink(coarse, stained, reader.light, reader.read, threads)
    reader.ink = ink if ink.any() else None
    mask = np.where(ink, np.uint8(INK), stained * np.uint8(TISSUE))
    folds = find_folds(coarse, mask == TISSUE, reader.light, reader.read)
    tiles, coverage = _choose_tiles(mask, folds, unreadable, within)
    if reader.mpp_source == "file":
        check_scale(reader.source, grid, mask == TISSUE)
    return Survey(grid, overview, mask, tiles, coverage, lighting.white if lighting else None)
