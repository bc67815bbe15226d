"""A slide as a pyramid of square JPEG pictures, for the browser's map.

The map starts at the corner of the scanned area. Its unit is the slide's finer pixel side, so
that tissue keeps its shape where pixels are oblong.
"""

import io
from pathlib import Path

from PIL import Image

from pachi._plumbing.pixels import WHITE, Array
from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.demo import DEMO_FINGERPRINT
from pachi.datasets.discovery import Slide
from pachi.datasets.fingerprint import fingerprint
from pachi.errors import PachiError, SlideError
from pachi.slides.grid import Grid
from pachi.slides.readers.formats import open_slide
from pachi.slides.survey import GridReader, read_overview
from pachi.store.predictions import Predictions

PICTURE_PX = 256
MOST_TILES_A_SIDE = 100  # Of a grid that is made only to show a slide.


class Pyramid:
    def __init__(self, grid: Grid, overview: Array, reader: GridReader | None) -> None:
        """Without a ``reader``, only the coarse pictures can be had."""
        self.grid, self.reader, self._overview = grid, reader, Image.fromarray(overview)
        self.unit_um = min(grid.mpp_x, grid.mpp_y)
        self.units_per_px = grid.mpp_x / self.unit_um, grid.mpp_y / self.unit_um
        self.tile_size = grid.step_x * self.units_per_px[0], grid.step_y * self.units_per_px[1]
        self.size = grid.columns * self.tile_size[0], grid.rows * self.tile_size[1]

    def holds(self, halvings: int, column: int, row: int) -> bool:
        side = PICTURE_PX << min(halvings, 32)
        return halvings <= 16 and column * side < self.size[0] and row * side < self.size[1]

    def picture(self, halvings: int, column: int, row: int) -> bytes:
        """Coarse ones come from the overview, which spares a slide without a pyramid."""
        side, grid, size = PICTURE_PX << halvings, self.grid, (PICTURE_PX, PICTURE_PX)
        corners = [(column * side, row * side), ((column + 1) * side, (row + 1) * side)]
        across, down = self._overview.width / self.size[0], self._overview.height / self.size[1]
        if factor := int(across * side / PICTURE_PX):
            extent = [v / factor for x, y in corners for v in (x * across, y * down)]
            image = self._overview.reduce(factor).transform(
                size, Image.Transform.EXTENT, extent, Image.Resampling.BICUBIC, fillcolor=WHITE
            )
        elif not self.reader:
            raise SlideError("has moved or changed.")
        else:
            per_x, per_y = self.units_per_px
            left, top, right, bottom = (
                v for x, y in corners for v in (grid.x + x / per_x, grid.y + y / per_y)
            )
            image = Image.fromarray(self.reader.as_scanned((left, top, right, bottom), size))
        image.save(encoded := io.BytesIO(), "JPEG", quality=88)
        return encoded.getvalue()


def _reader(slide: Slide, store: Predictions) -> GridReader | None:
    """None unless the file is the one that was classified, and opened then without a crash."""
    record = store.attributes
    is_same = record["fingerprint"] in (DEMO_FINGERPRINT, fingerprint(slide)[0])
    if not (is_same and "format" in record):
        return None
    try:
        source = open_slide(Path(slide.path))
        if "grid" in record and store.model.mpp:
            return GridReader(source, store.model.mpp, slide.mpp, record["settings"]["mpp"])
        # Its pixel size is not known. This one only lays out the map, and is never shown.
        coarseness = max(1, max(source.sizes[0]) / TILE_PX / MOST_TILES_A_SIDE)
        return GridReader(source, coarseness, 1, None)
    except PachiError:
        return None


def open_pyramid(slide: Slide, store: Predictions) -> Pyramid | None:
    """Also of a slide that was not classified, as for its stain or its scale."""
    reader = _reader(slide, store)
    if store.surveyed:
        return Pyramid(store.grid, store["overview"], reader)
    return Pyramid(reader.grid, read_overview(reader, 2)[0], reader) if reader else None
