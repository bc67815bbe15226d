"""Foci: the connected regions of suspicious tiles, however small."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage
from scipy.spatial.distance import pdist

from pachi._plumbing.pixels import Array
from pachi.models.description import CallRule

SCORED_TILES = 4
SHOWN_FOCI = 12  # Stores keep a tile of this many, and pages number them.
TUMOUR_COLUMNS = ("tumour_score", "tumour_mm2", "tumour_fraction", "foci", "largest_focus_mm")


@dataclass(frozen=True)
class Focus:
    tiles: Array  # Its rows among the slide's tiles, the most probable first.
    category: str
    score: float
    area_mm2: float
    diameter_mm: float


def tier_probability(probabilities: Array, classes: Sequence[str], tier: Sequence[str]) -> Array:
    return np.asarray(probabilities[..., [classes.index(name) for name in tier]].sum(axis=-1))


def label_regions(places: Array, chosen: Array) -> Array:
    """For each tile, the number of its region of ``chosen`` tiles, or 0. Corners connect."""
    grid = np.zeros(places.max(axis=0) + 1, bool)
    grid[tuple(places.T)] = chosen
    return np.asarray(ndimage.label(grid, np.ones((3, 3)))[0][tuple(places.T)])


def _tiles_across(places: Array) -> float:
    if len(places) > 64:
        places = shapely.get_coordinates(shapely.convex_hull(shapely.multipoints(places)))
    return float(pdist(places).max(initial=0)) + 1


def find_foci(
    places: Array,
    areas_mm2: Array,
    probabilities: Array,
    classes: Sequence[str],
    rule: CallRule,
    tile_mm: float,
) -> list[Focus]:
    """Highest score first.

    A score is the mean tumour probability of the focus's four most probable tiles. Those that a
    small focus lacks count as just suspicious, so that a score only rises as its focus grows.
    """
    tier = rule.tiers[-1]
    tumour = tier_probability(probabilities, classes, tier)
    regions = label_regions(places, tumour >= rule.focus_confidence)
    order = np.lexsort((-tumour, regions))
    foci = []
    for tiles in np.split(order, np.cumsum(np.bincount(regions))[:-1])[1:]:
        excess = (tumour[tiles[:SCORED_TILES]] - rule.focus_confidence).sum() / SCORED_TILES
        mass = areas_mm2[tiles] @ probabilities[tiles]
        foci.append(
            Focus(
                tiles,
                max(tier, key=lambda name: mass[classes.index(name)]),
                min(1.0, rule.focus_confidence + float(excess)),
                float(areas_mm2[tiles].sum()),
                _tiles_across(places[tiles]) * tile_mm,
            )
        )
    return sorted(foci, key=lambda focus: (-focus.score, -focus.area_mm2))


def tumour_figures(foci: Sequence[Focus], highest: float, tissue_mm2: float) -> dict[str, float]:
    """TUMOUR_COLUMNS. Without a focus, the score is the ``highest`` probability of any tile."""
    area = sum(focus.area_mm2 for focus in foci)
    return {
        "tumour_score": round(foci[0].score if foci else highest, 4),
        "tumour_mm2": round(area, 4),
        "tumour_fraction": round(area / tissue_mm2, 4),
        "foci": len(foci),
        "largest_focus_mm": round(max((focus.diameter_mm for focus in foci), default=0), 2),
    }
