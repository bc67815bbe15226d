"""A slide as a pyramid of square JPEG pictures, for the browser's map.

The map starts at the corner of the scanned area. Its unit is the slide's finer pixel side, so
that tissue keeps its shape where pixels are oblong.
"""

import io
from collections.abc import Callable
from functools import cached_property

from PIL import Image

from pachi._plumbing.pixels import WHITE
from pachi.slides.survey import GridReader
from pachi.store.predictions import Predictions

PICTURE_PX = 256


class Pyramid:
    def __init__(self, store: Predictions, open_reader: Callable[[], GridReader]) -> None:
        self._store, self._open_reader, grid = store, open_reader, store.grid
        self.unit_um = min(grid.mpp_x, grid.mpp_y)
        self.units_per_px = grid.mpp_x / self.unit_um, grid.mpp_y / self.unit_um
        self.tile_size = grid.step_x * self.units_per_px[0], grid.step_y * self.units_per_px[1]
        self.size = grid.columns * self.tile_size[0], grid.rows * self.tile_size[1]

    @cached_property
    def reader(self) -> GridReader:
        return self._open_reader()

    @cached_property
    def _overview(self) -> Image.Image:
        return Image.fromarray(self._store["overview"])

    def holds(self, halvings: int, column: int, row: int) -> bool:
        side = PICTURE_PX << min(halvings, 32)
        return halvings <= 16 and column * side < self.size[0] and row * side < self.size[1]

    def picture(self, halvings: int, column: int, row: int) -> bytes:
        """Coarse ones come from the stored overview, which spares a slide without a pyramid."""
        side, grid, size = PICTURE_PX << halvings, self._store.grid, (PICTURE_PX, PICTURE_PX)
        corners = [(column * side, row * side), ((column + 1) * side, (row + 1) * side)]
        across, down = self._overview.width / self.size[0], self._overview.height / self.size[1]
        if factor := int(across * side / PICTURE_PX):
            extent = [v / factor for x, y in corners for v in (x * across, y * down)]
            image = self._overview.reduce(factor).transform(
                size, Image.Transform.EXTENT, extent, Image.Resampling.BICUBIC, fillcolor=WHITE
            )
        else:
            per_x, per_y = self.units_per_px
            left, top, right, bottom = (
                v for x, y in corners for v in (grid.x + x / per_x, grid.y + y / per_y)
            )
            image = Image.fromarray(self.reader.as_scanned((left, top, right, bottom), size))
        image.save(encoded := io.BytesIO(), "JPEG", quality=88)
        return encoded.getvalue()
