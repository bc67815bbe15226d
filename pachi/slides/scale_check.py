"""Whether the tissue bears out a file's own pixel size.

A light microscope cannot resolve a quarter of a micron, so pixels that small show a smooth
picture. Where they show as much detail as pixels eight times their size, they are not that small.
"""

from contextlib import suppress

import numpy as np
from PIL import Image
from scipy import ndimage

from pachi._plumbing.pixels import Array
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.grid import Grid
from pachi.slides.overview import MASK_PX, in_squares
from pachi.slides.readers.source import Source

# Up to each pixel size, the most fine detail for the coarse. The common 40x scans get more room.
MAX_DETAIL = {0.2: 0.55, 0.3: 1.3}
_FINEST_UM, _WINDOW_PX, _WINDOWS = 0.2, 256, 12
_CELL_PX = 3  # Of the mask: about a window.


def _detail(rgb: Array) -> list[float]:
    """At 1, 2 and 8 pixels, in the red that nuclei absorb."""
    red = Image.fromarray(rgb[..., 0].astype(np.float32))
    scales = (np.asarray(red.reduce(factor)) for factor in (1, 2, 8))
    return [float(np.abs(ndimage.laplace(scale)[1:-1, 1:-1]).mean()) for scale in scales]


def check_scale(source: Source, grid: Grid, tissue: Array) -> None:
    """``tissue`` is a mask of MASK_PX pixels a tile."""
    mpp, details = max(grid.mpp_x, grid.mpp_y), []
    if not (bars := [bar for limit, bar in MAX_DETAIL.items() if mpp <= limit]):
        return
    reach = round(_WINDOW_PX * max(1, _FINEST_UM / mpp) / 2)
    cells = np.argwhere(in_squares(np.minimum, tissue, _CELL_PX)[..., 0])
    for down, across in (np.random.default_rng(0).permutation(cells)[:_WINDOWS] + 0.5).tolist():
        x = grid.x + round(across * _CELL_PX / MASK_PX * grid.step_x)
        y = grid.y + round(down * _CELL_PX / MASK_PX * grid.step_y)
        with suppress(DamagedRegion):
            box = x - reach, y - reach, x + reach, y + reach
            details.append(_detail(source.sample(box, (_WINDOW_PX, _WINDOW_PX))))
    fine, middle, coarse = np.sum(details, axis=0) if details else (0, 0, 0)
    # A sensor's noise is fine detail too, but it halves with each doubling of the pixel.
    if fine > bars[0] * coarse and middle > 0.7 * fine:
        raise SlideError(
            f"states a pixel size of {mpp:.4g} µm/px, but its tissue shows finer detail than a "
            "microscope can at that size, so the pixels are several times larger. Put the true "
            "size in the sheet's mpp column."
        )
