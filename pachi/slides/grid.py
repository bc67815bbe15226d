"""The pixel size that a slide is read at, and the grid of tiles that follows from it."""

from dataclasses import dataclass

from pachi._plumbing.sizes import PLAUSIBLE_FILE_MPP
from pachi.errors import SlideError

MAX_COARSENESS = 1.9  # A slide's pixels may be this much larger than the model's.
MAX_SIDE_PX = 2_000_000
MAX_GRID_TILES = 500_000  # About 20 x 20 cm at the default model's scale.


@dataclass(frozen=True)
class Grid:
    """Tiles that are square in microns. Origin and step are in level-0 pixels."""

    x: int
    y: int
    step_x: int
    step_y: int
    columns: int
    rows: int
    mpp_x: float
    mpp_y: float

    @property
    def tile_mm2(self) -> float:
        return self.step_x * self.mpp_x * self.step_y * self.mpp_y / 1e6

    def box(
        self, row: int, column: int, rows: int = 1, columns: int = 1
    ) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of a block of tiles, in level-0 pixels."""
        left, top = self.x + column * self.step_x, self.y + row * self.step_y
        return left, top, left + columns * self.step_x, top + rows * self.step_y


def usable_mpp(in_file: tuple[float, float] | None) -> bool:
    least, most = PLAUSIBLE_FILE_MPP
    return in_file is not None and all(least <= n <= most for n in in_file)


def choose_mpp(
    in_file: tuple[float, float] | None, in_sheet: float | None, fallback: float | None
) -> tuple[tuple[float, float], str]:
    """The pixel size and where it came from. The setting only serves slides that lack one."""
    if in_sheet:
        return (in_sheet, in_sheet), "sheet"
    if in_file and usable_mpp(in_file):
        return in_file, "file"
    if fallback:
        return (fallback, fallback), "setting"
    fault = "has no pixel size"
    if in_file:
        fault = f"has an implausible pixel size of {max(in_file):.4g} µm/px, as from a wrong unit"
    raise SlideError(f"{fault}. Add an mpp column to the sheet, or pass --config mpp=0.25.")


def make_grid(
    extent: tuple[int, int, int, int], mpp: tuple[float, float], model_mpp: float, tile_px: int
) -> Grid:
    """The grid that covers ``extent``. Its last row and column may reach past it."""
    if max(mpp) > MAX_COARSENESS * model_mpp:
        raise SlideError(
            f"is too coarse at {max(mpp):.4g} µm/px: the model needs "
            f"{MAX_COARSENESS * model_mpp:.3g} or finer. Use the full-resolution scan, or correct "
            "the pixel size in the sheet's mpp column."
        )
    width, height = extent[2] - extent[0], extent[3] - extent[1]
    step_x, step_y = (round(tile_px * model_mpp / side) for side in mpp)
    columns, rows = -(-width // step_x), -(-height // step_y)
    if max(width, height) > MAX_SIDE_PX or columns * rows > MAX_GRID_TILES:
        raise SlideError(
            f"is {width:,} x {height:,} pixels, or {columns * rows:,} tiles, and the limits are "
            f"{MAX_SIDE_PX:,} a side and {MAX_GRID_TILES:,} tiles. Check its pixel size "
            f"({mpp[0]:.4g} µm/px), or split it."
        )
    return Grid(extent[0], extent[1], step_x, step_y, columns, rows, *mpp)
