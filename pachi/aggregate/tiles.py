"""The evidence: every tile of a slide's tissue, however it was scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pachi._plumbing.pixels import Array


def tier_probability(probabilities: Array, classes: Sequence[str], tier: Sequence[str]) -> Array:
    return np.asarray(probabilities[..., [classes.index(name) for name in tier]].sum(axis=-1))


@dataclass(frozen=True)
class TileMap:
    """Arrays have a row a tile."""

    places: Array  # Row and column in the grid.
    areas_mm2: Array  # Of tissue.
    probabilities: Array  # A column a class.
    classes: Sequence[str]
    tile_mm2: float
    pooled: Array | None = None  # What a slide-level model made of all the tiles together.

    def __len__(self) -> int:
        return len(self.places)

    def probability_of(self, names: Sequence[str]) -> Array:
        return tier_probability(self.probabilities, self.classes, names)

    def regions(self, chosen: Array) -> Array:
        """For each tile, the number of its region of ``chosen`` tiles, or 0. Corners connect."""
        grid = np.zeros(self.places.max(axis=0) + 1, bool)
        grid[tuple(self.places.T)] = chosen
        return np.asarray(ndimage.label(grid, np.ones((3, 3)))[0][tuple(self.places.T)])

    def mean_over(self, chosen: Array) -> Array:
        """Each class's probability, by area."""
        return np.asarray(np.average(self.probabilities[chosen], 0, self.areas_mm2[chosen]))
