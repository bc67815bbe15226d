"""Slides that are one image: JP2 through tiatoolbox, and plain pictures through Pillow."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import (
    Array,
    deep_png,
    from_array,
    full_scale,
    import_tiatoolbox,
    is_alpha,
    on_glass,
)
from pachi.errors import DamagedRegion, NotJudged, SlideError
from pachi.slides.readers.source import MAX_WHOLE_PIXELS, ORIENTATION_TAG, Rect, Source, shrinking


def open_jp2(path: Path) -> Source:
    base: Any = import_tiatoolbox("wsicore.wsireader", "Reading JP2").JP2WSIReader

    class Unguessing(base):
        """tiatoolbox would make up a pixel size from the objective's power."""

        def _estimate_mpp_objective_power(self, objective_power: Any, mpp: Any) -> Any:
            return objective_power, mpp

    reader, lock = Unguessing(path), threading.Lock()
    sizes = [(int(width), int(height)) for width, height in reader.info.level_dimensions]

    def samples(level: int, rect: Rect) -> Array:
        left, top, right, bottom = np.minimum(np.left_shift(rect, level), sizes[0] * 2).tolist()
        try:
            with lock:  # tiatoolbox's own reading takes 8 bits only.
                return np.asarray(
                    reader.glymur_jp2[top : bottom : 2**level, left : right : 2**level]
                )
        except (OSError, RuntimeError) as error:
            raise DamagedRegion(str(error)) from error

    white = None  # One for the whole slide, or a dark part would be brightened.
    if reader.glymur_jp2.dtype != np.uint8:
        width, height = (min(side, 2048) for side in sizes[-1])
        white = full_scale(samples(len(sizes) - 1, (0, 0, width, height))[..., :3])

    def read(level: int, rect: Rect) -> Image.Image:
        return from_array(samples(level, rect), white)

    mpp = reader.info.mpp
    pixel = None if mpp is None else (float(mpp[0]), float(mpp[1]))
    return Source(
        "jp2", sizes, [2.0**level for level in range(len(sizes))], shrinking(read, sizes), mpp=pixel
    )


def open_plain(path: Path) -> Source:
    """A picture's dpi describes a print, so it is never taken for a pixel size."""
    usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(path)
        if image.width * image.height > MAX_WHOLE_PIXELS:
            raise SlideError(
                f"is a plain image of {image.width:,} x {image.height:,} pixels, and the limit is "
                f"{MAX_WHOLE_PIXELS:,}. Save it as a tiled TIFF."
            )
        image.load()
    finally:
        Image.MAX_IMAGE_PIXELS = usual
    picture = deep_png(path) or image
    if image.mode == "RGBA":
        sample = np.asarray(image.resize((256, 256), Image.Resampling.NEAREST))
        if not is_alpha(sample[..., 3], sample[..., 1]):
            image.putalpha(255)
    if Image.getmodebase(image.mode) == "L":
        raise NotJudged("is not a colour scan: it is grey, as a label mask is.")
    sizes = [image.size]
    return Source(
        f"plain {image.format}",
        sizes,
        [1.0],
        shrinking(lambda _, rect: on_glass(picture.crop(rect)), sizes),
        icc_profile=image.info.get("icc_profile"),
        orientation=image.getexif().get(ORIENTATION_TAG, 1),
    )
