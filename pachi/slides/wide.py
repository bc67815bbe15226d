"""The wide view: a slide's tiles at half their size, joined into blocks.

It is made of the tiles themselves, so whatever was excluded is glass in it too.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product

import numpy as np

from pachi._plumbing.pixels import Array, resample
from pachi._plumbing.sizes import BLOCK_PX, BLOCK_TILES, TILE_PX, WIDE_FACTOR

SMALL_PX = TILE_PX // WIDE_FACTOR


def shrunk(rgb: Array) -> Array:
    return resample(rgb, (round(rgb.shape[1] / WIDE_FACTOR), round(rgb.shape[0] / WIDE_FACTOR)))


def neighbourhood(top: int, left: int, side: int) -> list[tuple[int, int]]:
    """The rows and columns of a square of tiles, and of those that touch it."""
    return list(product(range(top - 1, top + side + 1), range(left - 1, left + side + 1)))


def joined(
    small: Mapping[tuple[int, int], Array], top: int, left: int, side: int, px: int
) -> Array:
    """A square of shrunk tiles, with as much of their neighbours as makes it ``px`` wide."""
    picture = np.full((side + 2, SMALL_PX, side + 2, SMALL_PX, 3), 255, np.uint8)
    for row, column in neighbourhood(top, left, side):
        if (tile := small.get((row, column))) is not None:
            picture[row - top + 1, :, column - left + 1] = tile
    start = ((whole := (side + 2) * SMALL_PX) - px) // 2
    return picture.reshape(whole, whole, 3)[start : start + px, start : start + px]


def blocks_of(places: Array) -> tuple[Array, Array]:
    """The first tile of each block that holds any, and each tile's place among all of theirs."""
    corners, block = np.unique(places // BLOCK_TILES, axis=0, return_inverse=True)
    down, across = (places % BLOCK_TILES).T
    return corners * BLOCK_TILES, (block * BLOCK_TILES + down) * BLOCK_TILES + across


def blocks(tiles: Iterable[Array], places: Array) -> Iterator[Array]:
    """The picture of each block. Tiles come in reading order, and only a band of them is held."""
    stream, read = zip(map(tuple, places.tolist()), tiles, strict=True), 0
    small: dict[tuple[int, int], Array] = {}
    for top, left in blocks_of(places)[0].tolist():
        if read < (needed := np.searchsorted(places[:, 0], top + BLOCK_TILES, "right")):
            small = {place: tile for place, tile in small.items() if place[0] >= top - 1}
            small |= {place: shrunk(tile) for place, tile in islice(stream, needed - read)}
            read = int(needed)
        yield joined(small, top, left, BLOCK_TILES, BLOCK_PX)
