"""From decoded pixels to model-sized tiles. Slides, patches and training all come this way."""

from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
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

from pachi._plumbing.sizes import TILE_PX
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


def full_scale(samples: Array) -> int:
    """The value of white. Cameras put 8 to 16 bits into wider samples, at either end.

    A brightfield picture comes near white somewhere, so its brightest samples show how many.
    """
    widest = np.iinfo(samples.dtype).max
    # Unscanned areas may be filled with the widest value, whatever the depth.
    if widest == 255 or not (scanned := samples[samples < widest]).any():
        return int(widest)
    bright = np.percentile(scanned, 99.9)
    bits = max(8, int(bright).bit_length())
    # Shrinking and lossy compression overshoot white, and an odd depth is rare.
    if bits % 2 and bright < 1.25 * 2 ** (bits - 1):
        bits -= 1
    return (1 << bits) - 1


def to_8_bits(samples: Array, top: int) -> Array:
    if samples.dtype == np.uint8:
        return samples
    return np.asarray(np.minimum(samples, top) >> (top.bit_length() - 8), np.uint8)


def is_alpha(fourth: Array, green: Array) -> bool:
    """Whether a fourth sample marks what is unscanned: it is on or off, and hides no picture."""
    hidden, shown = green[fourth == 0], np.count_nonzero(fourth >= max(255, fourth.max(initial=0)))
    if hidden.size + shown < 0.8 * fourth.size:
        return False
    between = (hidden > 0.1 * green.max(initial=0)) & (hidden < 0.85 * green.max(initial=0))
    return bool(np.count_nonzero(between) <= 0.01 * fourth.size and (shown or not hidden.any()))


def on_white(rgb: Array, alpha: Array) -> Array:
    """8-bit RGB with an alpha of any depth."""
    top = (1 << max(8, int(alpha.max()).bit_length())) - 1
    return np.asarray(on_glass(Image.fromarray(np.dstack([rgb, to_8_bits(alpha, top)]))))


def from_array(pixels: Array, top: int | None = None) -> Image.Image:
    """An RGB image of grey, RGB or RGBA samples, at any depth of unsigned integers."""
    if pixels.dtype.kind != "u":
        raise ValueError(f"its samples are {pixels.dtype}, not unsigned integers")
    colours = pixels[..., :3] if pixels.ndim == 3 else pixels
    rgb = to_8_bits(colours, top or full_scale(colours))
    if pixels.shape[2:] == (4,) and is_alpha(pixels[..., 3], pixels[..., 1]):
        rgb = on_white(rgb, pixels[..., 3])
    return on_glass(Image.fromarray(rgb))


def deep_png(path: Path) -> Image.Image | None:
    """A 16-bit colour PNG, of which Pillow would keep only the high bytes; None for other files."""
    with path.open("rb") as file:
        header = file.read(26)
    if not header.startswith(b"\x89PNG") or header[24:] not in (b"\x10\x02", b"\x10\x06"):
        return None
    import imagecodecs

    return from_array(imagecodecs.png_decode(path.read_bytes()))


def resample(rgb: Array, size: tuple[int, int], box: Box | None = None) -> Array:
    """The one filter between any source scale and the model's: bicubic with SIMD."""
    source = ImageData(rgb.shape[1], rgb.shape[0], PixelType.U8x3, rgb.tobytes())
    result = ImageData(*size, PixelType.U8x3)
    crop = box and CropBox(box[0], box[1], box[2] - box[0], box[3] - box[1])
    Resizer().resize(source, result, ResizeOptions(resize_alg=_BICUBIC, crop_box=crop))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], 3)


def sample_picture() -> Array:
    """The H&E picture that tiatoolbox carries, found without its import, which needs libGL."""
    package = find_spec("tiatoolbox")
    if not package or not package.origin:
        raise JobError("The sample picture is in tiatoolbox, which is not installed.")
    path = Path(package.origin).parent / "data" / "target_image.png"
    return np.asarray(Image.open(path).convert("RGB"))


def sample_tiles() -> Array:
    """Eight tiles of that picture, at two scales."""
    picture = sample_picture()
    return np.stack(
        [
            resample(picture[::down, ::across][:side, :side], (TILE_PX, TILE_PX))
            for side in (TILE_PX, 2 * TILE_PX)
            for down, across in product((1, -1), repeat=2)
        ]
    )


def import_tiatoolbox(module: str, purpose: str) -> ModuleType:
    """Import a part of tiatoolbox, which is slow and needs libGL, at the moment it is needed."""
    try:
        return import_module(f"tiatoolbox.{module}")
    except ImportError as error:
        raise JobError(
            f"{purpose} needs tiatoolbox, which cannot be imported here ({error}). "
            "Run with --use-conda, or install the system packages libgl1 and libglib2.0-0."
        ) from error
