"""A first look at a slide: its grid, an overview, which tiles to read, and its stain."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

from pachi._plumbing.pixels import Array, resample
from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.threads import in_parallel
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.grid import Grid, choose_mpp, make_grid
from pachi.slides.quality import Tile
from pachi.slides.readers.source import Source
from pachi.slides.tissue import INK, TISSUE, USUAL_GLASS, check_stain, find_glass, find_tissue

MASK_PX = 16  # A tile's side in the tissue mask.
MIN_TISSUE_SHARE = 0.5  # Models learn from tissue, and take much glass for a lumen.
MAX_INK_SHARE = 0.15  # Above what a speck of blood or of dense nuclei covers.
OVERVIEW_PX = 700  # A small slide's overview is finer than its mask, to be worth looking at.
BLOCK_SOURCE_PX = 2048  # How much of a level one read for the overview may span.


class GridReader:
    """A slide as a grid of tiles, in sRGB."""

    def __init__(
        self, source: Source, model_mpp: float, sheet_mpp: float | None, fallback_mpp: float | None
    ) -> None:
        mpp, self.mpp_source = choose_mpp(source.mpp, sheet_mpp, fallback_mpp)
        self.source = source
        self.grid = make_grid(source.extent, mpp, model_mpp, TILE_PX)
        self._to_srgb = None
        if source.icc_profile:
            try:
                profile = ImageCms.ImageCmsProfile(io.BytesIO(source.icc_profile))
                srgb, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
                self._to_srgb = ImageCms.buildTransform(profile, srgb, "RGB", "RGB", flags=shared)
            except (OSError, ImageCms.PyCMSError):
                pass  # Scanners do embed stubs. The stain fit does not depend on a profile.

    def read(
        self, row: int, column: int, rows: int = 1, columns: int = 1, px: int = TILE_PX
    ) -> Array:
        """A block of tiles, ``px`` pixels a tile."""
        box = self.grid.box(row, column, rows, columns)
        rgb = self.source.sample(box, (columns * px, rows * px))
        return np.asarray(self._to_srgb.apply(Image.fromarray(rgb))) if self._to_srgb else rgb


@dataclass
class Survey:
    grid: Grid
    overview: Array  # RGB, a whole number of pixels a tile.
    mask: Array  # GLASS, TISSUE or INK; MASK_PX pixels a tile.
    tiles: Array  # A ``Tile`` for each row and column.
    coverage: Array  # The share of each tile that is tissue, or ink where that is what it holds.
    glass: Array | None

    @property
    def is_damaged(self) -> bool:
        return bool((self.tiles == Tile.UNREADABLE).any())

    @property
    def light(self) -> Array:
        """The colour against which tiles are judged."""
        return USUAL_GLASS if self.glass is None else self.glass


def _read_overview(reader: GridReader, threads: int) -> tuple[Array, Array]:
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


def survey_slide(reader: GridReader, roi: Path | None, threads: int) -> Survey:
    """Raises NotJudged for a slide that is not H&E."""
    grid = reader.grid
    within = None
    if roi:
        from pachi.slides.regions import read_regions, tiles_within

        within = tiles_within(list(read_regions(roi, (grid.x, grid.y)).values()), grid)
        if not within.any():
            raise SlideError(
                f"has a region file, {roi.name}, that covers no tile: its regions are off the "
                "slide or too small. Check that it belongs to this slide."
            )
    overview, unreadable = _read_overview(reader, threads)
    coarse = overview
    if (factor := len(overview) // grid.rows // MASK_PX) > 1:
        coarse = np.asarray(Image.fromarray(overview).reduce(factor))
    glass = find_glass(coarse)
    check_stain(coarse, USUAL_GLASS if glass is None else glass)
    mask = find_tissue(coarse, USUAL_GLASS if glass is None else glass)
    by_tile = mask.reshape(grid.rows, MASK_PX, grid.columns, MASK_PX)
    tissue, ink = ((by_tile == kind).mean(axis=(1, 3), dtype=np.float32) for kind in (TISSUE, INK))
    tiles = np.where(tissue >= MIN_TISSUE_SHARE, Tile.USED, Tile.GLASS).astype(np.uint8)
    tiles[ink > MAX_INK_SHARE] = Tile.INK
    tiles[unreadable] = Tile.UNREADABLE
    if within is not None:
        tiles[~within] = np.where(tiles[~within] == Tile.USED, Tile.OUTSIDE_ROI, Tile.GLASS)
    coverage = np.select([unreadable, tiles == Tile.INK], [np.float32(1), tissue + ink], tissue)
    return Survey(grid, overview, mask, tiles, coverage, glass)
