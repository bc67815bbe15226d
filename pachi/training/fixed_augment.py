"""The augmentations that the benchmarks fix, the paper's among them. They use torch's seed."""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from pachi._plumbing.pixels import Array
from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.images import cut_tiles, mirror_out, tile_shape
from pachi.slides.stain import Stain, default_target, normalise

BILINEAR = v2.InterpolationMode.BILINEAR
UNNORMALISED_SHARE = 0.3  # Stain is fitted per slide, so parts of a slide stay off the target.
MAX_ZOOM = 1.25

_STAINS = np.array(default_target("macenko").rows)
_STAINS = np.vstack([_STAINS, 0.5 * np.cross(*_STAINS) / np.linalg.norm(np.cross(*_STAINS))])
_MIX, _UNMIX = (torch.tensor(m, dtype=torch.float32) for m in (_STAINS, np.linalg.inv(_STAINS)))


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def _restain(image: Tensor) -> Tensor:
    """More or less of each stain, in a slightly different hue."""
    density = -torch.log((image.permute(1, 2, 0) + 1.0) / 256)
    strengths = _uniform(-0.45, 0.35, 3, 1).exp() * _uniform(0.85, 1.15, 3, 3)
    rgb = 256 * torch.exp(-density @ _UNMIX @ (_MIX * strengths)) - 1
    return rgb.clamp(0, 255).to(torch.uint8).permute(2, 0, 1)


_OTHER_LABORATORY = v2.Compose(
    [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.RandomApply([v2.Lambda(lambda image: image.transpose(1, 2))]),
        v2.RandomApply([v2.Lambda(_restain)], 0.8),
        v2.RandomApply([v2.ColorJitter(0.15, 0.25, 0.4, 0.06)], 0.8),
        v2.RandomGrayscale(0.1),
        v2.RandomApply([v2.GaussianBlur(5, (0.3, 1.0))], 0.3),
        v2.RandomAdjustSharpness(2.0, 0.15),
        v2.RandomApply([v2.JPEG((40, 95))], 0.3),
    ]
)


def _tensor(rgb: Array) -> Tensor:
    return torch.from_numpy(rgb.transpose(2, 0, 1).copy())


def our_copy(rgb: Array, target: Stain) -> Array:
    """Random tiles of a patch, each as another laboratory and scanner might have made it."""
    rows, columns = tile_shape(rgb)
    raw, normalised = (
        _tensor(mirror_out(pixels, round(TILE_PX * 1.1)))
        for pixels in (rgb, normalise(rgb, target))
    )
    tiles = []
    for _ in range(max(1, 2 * rows * columns // 3)):
        image = raw if torch.rand(()) < UNNORMALISED_SHARE else normalised
        side = min(round(TILE_PX * MAX_ZOOM ** float(_uniform(-1, 1))), *image.shape[1:])
        crop = v2.RandomCrop(side)(image)
        crop = v2.functional.resize(crop, [TILE_PX] * 2, v2.InterpolationMode.BICUBIC)
        tiles.append(_OTHER_LABORATORY(crop).permute(1, 2, 0).numpy())
    return np.stack(tiles)


def paper_copy(rgb: Array, target: Stain) -> Array:
    """Table 4's operations up to its `sample`; the five after it never ran."""
    size = list(rgb.shape[:2])
    inner = v2.Compose([v2.CenterCrop([round(0.9 * side) for side in size]), v2.Resize(size)])
    crop = v2.Compose([v2.RandomCrop([round(0.8 * side) for side in size]), v2.Resize(size)])
    table_4 = v2.Compose(
        [
            v2.RandomRotation(5, BILINEAR, fill=255),
            inner,  # Augmentor crops a rotation's empty corners away.
            v2.RandomApply([v2.RandomAffine(0, scale=(1.1, 1.2), interpolation=BILINEAR)], 0.2),
            v2.RandomPerspective(0.2, p=0.2, fill=255),
            v2.RandomApply([v2.RandomAffine(0, shear=2, interpolation=BILINEAR, fill=255)], 0.2),
            v2.RandomApply([crop], 0.5),
            v2.RandomApply(
                [v2.RandomChoice([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)])], 0.2
            ),
        ]
    )
    return cut_tiles(table_4(_tensor(normalise(rgb, target))).permute(1, 2, 0).numpy())
