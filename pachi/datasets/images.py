"""A patch as the model sees it: at the model's scale, and cut into tiles."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from pachi._plumbing.pixels import Array, deep_png, from_array, on_glass, resample
from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.patch import Patch
from pachi.errors import SlideError

MAX_PATCH_PIXELS = 80_000_000
MAX_ENLARGEMENT = 2.5  # Enough for the common 224 x 224 copies of BreaKHis's 100X fields.
MIN_TILE_SHARE = 0.75  # A side may fall this far short of a tile, and is then mirrored out.


def load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PATCH_PIXELS:
                raise ValueError(f"it has over {MAX_PATCH_PIXELS:,} pixels, so pass it as a slide")
            if image.format == "TIFF" and max(getattr(image, "tag_v2", {}).get(258, [8])) > 8:
                import tifffile

                # Pillow would keep only the high byte, which some 16-bit files leave empty.
                with tifffile.TiffFile(path) as tiff:
                    pixels, axes = tiff.pages[0].asarray(), tiff.pages[0].axes
                return from_array(np.moveaxis(pixels, 0, -1) if axes[0] == "S" else pixels)
            if image.mode.startswith("I;16"):
                return from_array(np.asarray(image))
            image.load()  # So that a damaged file raises Pillow's error.
            return deep_png(path) or on_glass(image.copy())
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SlideError(f"{path.name} cannot be read as an image: {error}.") from error


def field_um(patch: Patch, size: tuple[int, int]) -> tuple[float, float]:
    """The width and height that an image of ``size`` pixels covers."""
    if patch.field_um:
        return patch.field_um
    if not patch.mpp:
        raise SlideError(
            f"{patch.path.name} has no pixel size. Add an mpp column to the sheet, "
            "or pass --config mpp=0.5."
        )
    return size[0] * patch.mpp, size[1] * patch.mpp


def image_field_um(patch: Patch) -> tuple[float, float]:
    """The same, from the file's header. An unreadable file is left for ``at_scale`` to report."""
    try:
        with Image.open(patch.path) as image:
            return field_um(patch, image.size)
    except OSError, Image.DecompressionBombError:
        return math.inf, math.inf


def at_scale(patch: Patch, model_mpp: float | None, min_share: float = MIN_TILE_SHARE) -> Array:
    """The patch's pixels at ``model_mpp``; for a model without a scale, squeezed into one tile."""
    image = load_image(patch.path)
    if model_mpp is None:
        return resample(np.asarray(image), (TILE_PX, TILE_PX))
    width_um, height_um = field_um(patch, image.size)
    size = round(width_um / model_mpp), round(height_um / model_mpp)
    if min(size) < min_share * TILE_PX:
        raise SlideError(
            f"{patch.path.name} covers {width_um:.0f} x {height_um:.0f} µm, and the model needs "
            f"{TILE_PX * model_mpp:.0f} µm a side. Use larger patches, or train on these."
        )
    if size[0] > MAX_ENLARGEMENT * image.width:
        raise SlideError(
            f"{patch.path.name} has {width_um / image.width:.3g} µm pixels, too coarse for a model "
            f"that works at {model_mpp:.3g}."
        )
    return resample(np.asarray(image), size)


def mirror_out(rgb: Array, side: int) -> Array:
    """Extend an image by reflection until both its sides reach ``side``."""
    short = [(0, max(0, side - length)) for length in rgb.shape[:2]]
    return np.pad(rgb, [*short, (0, 0)], mode="symmetric")


def tile_shape(rgb: Array) -> tuple[int, int]:
    """Rows and columns of the tiles that cover an image."""
    return max(1, round(rgb.shape[0] / TILE_PX)), max(1, round(rgb.shape[1] / TILE_PX))


def cut_tiles(rgb: Array) -> Array:
    """Evenly spread tiles that cover the image, in reading order."""
    rgb = mirror_out(rgb, TILE_PX)
    ys, xs = (
        np.linspace(0, length - TILE_PX, count).astype(int)
        if count > 1
        else [(length - TILE_PX) // 2]
        for length, count in zip(rgb.shape, tile_shape(rgb), strict=False)
    )
    return np.stack([rgb[y : y + TILE_PX, x : x + TILE_PX] for y in ys for x in xs])
