"""Writing pixels as a tiled pyramid that OpenSlide reads: for the demo, tests and benchmarks."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array


def write_pyramid(
    path: Path, pixels: Array, mpp: float | tuple[float, float] | None, **options: Any
) -> Path:
    """JPEG tiles unless ``options`` for tifffile say otherwise. A .svs is laid out as Aperio's."""
    options = {"tile": (256, 256), "compression": "jpeg", "photometric": "rgb", **options}
    description = None
    if path.suffix.lower() == ".svs":
        description = "Aperio Image Library\nwritten by pachi" + (f"|MPP = {mpp}" if mpp else "")
    elif mpp:
        x, y = mpp if isinstance(mpp, tuple) else (mpp, mpp)
        options |= {"resolution": (1e4 / x, 1e4 / y), "resolutionunit": "centimeter"}
    with atomic_write(path) as partial, tifffile.TiffWriter(partial) as tiff:
        tiff.write(pixels, description=description, metadata=None, **options)
        while max(pixels.shape) > 1024:
            pixels = np.asarray(Image.fromarray(pixels).reduce(4))
            tiff.write(pixels, subfiletype=0 if description else 1, metadata=None, **options)
    return path
