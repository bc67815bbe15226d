"""Foci: the connected regions of suspicious tiles, however small."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial.distance import pdist

from pachi._plumbing.pixels import Array
from pachi.aggregate.tiles import TileMap
from pachi.models.rules import CallRule, Rule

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


def _tiles_across(places: Array) -> float:
    if len(places) > 64:
        places = shapely.get_coordinates(shapely.convex_hull(shapely.multipoints(places)))
    return float(pdist(places).max(initial=0)) + 1


def find_foci(tiles: TileMap, rule: CallRule) -> list[Focus]:
    """Highest score first.

    A score is the mean tumour probability of the focus's four most probable tiles. Those that a
    small focus lacks count as just suspicious, so that a score only rises as its focus grows.
    """
    tumour, areas = tiles.probability_of(rule.tumour), tiles.areas_mm2
    regions = tiles.regions(tumour >= rule.focus_confidence)
    order = np.lexsort((-tumour, regions))
    foci = []
    for own in np.split(order, np.cumsum(np.bincount(regions))[:-1])[1:]:
        excess = (tumour[own[:SCORED_TILES]] - rule.focus_confidence).sum() / SCORED_TILES
        mass = areas[own] @ tiles.probabilities[own]
        foci.append(
            Focus(
                own,
                max(rule.tumour, key=lambda name: mass[tiles.classes.index(name)]),
                min(1.0, rule.focus_confidence + float(excess)),
                float(areas[own].sum()),
                _tiles_across(tiles.places[own]) * tiles.tile_mm2**0.5,
            )
        )
    return sorted(foci, key=lambda focus: (-focus.score, -focus.area_mm2))


def tile_classes(tiles: TileMap, rule: Rule) -> Array:
    """Each tile's likeliest class: of tumour's in a focus, and of the others outside one.

    So the tissue that is painted as tumour is the tissue in the foci.
    """
    if not isinstance(rule, CallRule):
        return np.asarray(tiles.probabilities.argmax(axis=1))
    in_focus = tiles.probability_of(rule.tumour) >= rule.focus_confidence
    fits = np.isin(tiles.classes, rule.tumour) == in_focus[:, None]
    return np.asarray(np.where(fits, tiles.probabilities, -1).argmax(axis=1))


def tumour_figures(foci: Sequence[Focus], score: float, tissue_mm2: float) -> dict[str, float]:
    """TUMOUR_COLUMNS."""
    area = sum(focus.area_mm2 for focus in foci)
    return {
        "tumour_score": round(score, 4),
        "tumour_mm2": round(area, 4),
        "tumour_fraction": round(area / tissue_mm2, 4),
        "foci": len(foci),
        "largest_focus_mm": round(max((focus.diameter_mm for focus in foci), default=0), 2),
    }
