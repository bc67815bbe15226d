"""From decoded pixels to model-sized tiles. Slides, patches and training all come this way."""

from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)
from numpy.typing import NDArray
from PIL import Image

from pachi.errors import JobError

Array = NDArray[Any]
Box = tuple[float, float, float, float]

WHITE = (255, 255, 255)
_BICUBIC = ResizeAlg.convolution(FilterType.catmull_rom)


def on_glass(image: Image.Image) -> Image.Image:
    """RGB, with anything transparent (an unscanned area) as white glass."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    glass = Image.new("RGB", image.size, WHITE)
    glass.paste(image, mask=image)
    return glass


def from_array(pixels: Array) -> Image.Image:
    """An RGB image of grey, RGB or RGBA samples of 8 or 16 bits."""
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        # Converters both widen 8-bit samples and copy them as they are into 16.
        pixels = (pixels >> 8 if pixels.max() > 255 else pixels).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise ValueError(f"its samples are {pixels.dtype}, not 8-bit or 16-bit integers")
    return on_glass(Image.fromarray(pixels))


def resample(rgb: Array, size: tuple[int, int], box: Box | None = None) -> Array:
    """The one filter between any source scale and the model's: bicubic with SIMD."""
    source = ImageData(rgb.shape[1], rgb.shape[0], PixelType.U8x3, rgb.tobytes())
    result = ImageData(*size, PixelType.U8x3)
    crop = box and CropBox(box[0], box[1], box[2] - box[0], box[3] - box[1])
    Resizer().resize(source, result, ResizeOptions(resize_alg=_BICUBIC, crop_box=crop))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], 3)


def import_tiatoolbox(module: str, purpose: str) -> ModuleType:
    """Import a part of tiatoolbox, which is slow and needs libGL, at the moment it is needed."""
    try:
        return import_module(f"tiatoolbox.{module}")
    except ImportError as error:
        raise JobError(
            f"{purpose} needs tiatoolbox, which cannot be imported here ({error}). "
            "Run with --use-conda, or install the system packages libgl1 and libglib2.0-0."
        ) from error
