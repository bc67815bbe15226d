"""A training tile: a crop of a patch, as another laboratory and scanner might have made it."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter

from pachi._plumbing.pixels import Array, resample
from pachi._plumbing.sizes import TILE_PX
from pachi.datasets.images import mirror_out
from pachi.slides.stain import Stain, optical_density

MAX_ZOOM = 1.25
# Patches are all tissue, but a slide's tile can be nearly all glass. A head that has never seen
# glass finds in situ carcinoma all along the tissue's edge. These are the share of tiles that get
# some, and the most that one gets. The background gets more, so that a scrap leans that way.
EDGES, BACKGROUND_EDGES = (0.2, 0.8), (0.35, 0.97)
# Along each side, tiles of large patches are pieced together too, or a seam would name a source.
SEAM_SHARE = 0.1
# Laboratories differ in which classes they give. With other tissue beside it, and in other
# colours, a tile's look says less about its class. A lesion also fills only a part of some tiles.
MIXED_SHARE, BORROWED_STAIN_SHARE = 0.2, 0.6


@dataclass(frozen=True)
class Field:
    """A patch's pixels as the model would get them, and their Macenko fit."""

    rgb: Array
    stain: Stain


def _crop(rgb: Array, shape: tuple[int, int], zoom: float, rng: Generator, tries: int) -> Array:
    """Of ``tries`` random crops, the one with the most haematoxylin, mirrored at random."""
    if min(np.divide(rgb.shape[:2], shape)) < 1 / MAX_ZOOM:
        rgb = mirror_out(rgb, max(shape))
    extent = np.multiply(shape, min(zoom, *np.divide(rgb.shape[:2], shape)) - 1e-9)

    def nuclei(corner: Array) -> float:
        (top, left), (bottom, right) = corner.astype(int), (corner + extent).astype(int)
        return float(-np.log1p(rgb[top:bottom:6, left:right:6, 0], dtype=np.float32).mean())

    y, x = max(rng.random((tries, 2)) * (rgb.shape[:2] - extent), key=nuclei)
    crop = resample(rgb, shape[::-1], (x, y, x + extent[1], y + extent[0]))
    return crop[:: int(rng.choice([1, -1])), :: int(rng.choice([1, -1]))]


def _cuts(available: int, rng: Generator) -> list[int]:
    """The lengths of the pieces along one side of a tile, from a patch of that many pixels."""
    longest = int(available * MAX_ZOOM)
    if longest >= TILE_PX and rng.random() >= SEAM_SHARE:
        return [TILE_PX]
    longest = int(np.clip(longest, TILE_PX // 2, TILE_PX * 7 // 8))
    first = int(rng.integers(TILE_PX - longest, longest + 1))
    return [first, TILE_PX - first]


def _beyond_an_edge(share: float, rng: Generator) -> Array:
    """That share of a tile, beyond an edge that is straight, ragged or torn."""
    ramp = np.linspace(-1, 1, TILE_PX)
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else rng.integers(4) * np.pi / 2
    depth, roughness = ramp * np.cos(angle) + ramp[:, None] * np.sin(angle), rng.random() ** 2
    for cells in (3, 8, 24):
        bumps = Image.fromarray(rng.normal(size=(cells, cells)).astype(np.float32))
        depth += 2 * roughness / cells * np.asarray(bumps.resize((TILE_PX, TILE_PX)))
    return np.asarray(depth > np.quantile(depth[::4, ::4], 1 - share))[..., None]


def _restained(tile: Array, stain: Stain, rows: Array, residue: float) -> Array:
    """In the dyes ``rows``, with that much of the colour that neither dye explains."""
    unmix = np.linalg.pinv(stain.rows)
    mix = unmix @ rows + residue * (np.eye(3) - unmix @ stain.rows)
    density = optical_density(tile, np.array(stain.glass, np.float32)) @ mix.astype(np.float32)
    return np.asarray(np.clip(256 * np.exp(-density) - 1, 0, 255))


def _scanned(rgb: Array, rng: Generator) -> Array:
    light = 255 * rng.uniform(0.9, 1) * rng.uniform(0.97, 1, 3)
    image = Image.fromarray((light * (rgb / 255) ** rng.uniform(0.75, 1.3)).astype(np.uint8))
    image = ImageEnhance.Color(image).enhance(rng.uniform(0.45, 1.35))
    if (optics := rng.random()) < 0.35:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9)))
    elif optics < 0.7:
        sharpen = ImageFilter.UnsharpMask(rng.uniform(0.7, 2), int(rng.integers(30, 150)), 0)
        image = image.filter(sharpen)
    if rng.random() < 0.3:
        image.save(encoded := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 95)))
        image = Image.open(encoded)
    return np.asarray(image)


def augmented_tile(
    field: Field,
    rng: Generator,
    is_lesion: bool = False,
    other_stain: Stain | None = None,
    background: Callable[[], Field] | None = None,
    kin: Callable[[], Field] | None = None,
) -> Array:
    """``background`` gives tissue of the mildest class, and ``kin`` of the field's own.

    So neither changes a tile's label. A field that is smaller than a tile is pieced out with kin.
    """
    rows = np.array(field.stain.rows)
    if other_stain and rng.random() < BORROWED_STAIN_SHARE:
        rows += rng.uniform(0.3, 1) * (other_stain.rows - rows)
    rows *= rng.uniform(0.88, 1.12, (2, 3)) * np.exp(rng.uniform(-0.45, 0.3, (2, 1)))
    residue, zoom = rng.random(), MAX_ZOOM ** rng.uniform(-1, 1)

    def tissue(fields: Iterator[Field], tries: int) -> Array:
        def piece(own: Field, shape: tuple[int, int]) -> Array:
            return _restained(_crop(own.rgb, shape, zoom, rng, tries), own.stain, rows, residue)

        first = next(fields)
        heights, widths = (_cuts(side, rng) if kin else [TILE_PX] for side in first.rgb.shape[:2])
        fields = chain([first], fields)
        tile = np.vstack(
            [np.hstack([piece(next(fields), (h, w)) for w in widths]) for h in heights]
        )
        return np.rot90(tile, int(rng.integers(2)))

    # A field's label is that of its lesion, and not of the stroma around it.
    tile = tissue(chain([field], iter(kin, None) if kin else ()), 2 if is_lesion else 1)
    edges, most_glass = BACKGROUND_EDGES if background and not is_lesion else EDGES
    if (chance := rng.random()) < edges:
        tile = np.where(_beyond_an_edge(rng.uniform(0.05, most_glass), rng), 255, tile)
    elif background and chance < edges + MIXED_SHARE:
        beside = tissue(iter(background, None), 1)
        tile = np.where(_beyond_an_edge(rng.uniform(0.2, 0.6), rng), beside, tile)
    return _scanned(tile, rng)
