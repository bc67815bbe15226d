"""The tissue that was not classified: its causes, areas, names and colours."""

from pachi.aggregate.call import MIN_TILES
from pachi.slides.quality import EXCLUDED, Tile
from pachi.store.predictions import Predictions

EXCLUSION_COLOURS = {
    Tile.INK: "#000000",
    Tile.BLUR: "#009E73",
    Tile.EDGE: "#332288",
    Tile.FAT: "#E69F00",
    Tile.UNREADABLE: "#AA0000",
    Tile.OUTSIDE_ROI: "#777777",
}
EXCLUSION_NAMES = {
    **{cause: cause.name.lower() for cause in EXCLUDED},
    Tile.EDGE: "bubble or edge",
    Tile.OUTSIDE_ROI: "outside the region",
}


def excluded_column(cause: Tile) -> str:
    return f"excluded_{cause.name.lower()}_mm2"


def excluded_areas(store: Predictions) -> dict[Tile, float]:
    """In mm², by cause."""
    areas = store["tile_coverage"].astype(float) * store.grid.tile_mm2
    return {cause: float(areas[store["tile_status"] == cause].sum()) for cause in EXCLUDED}


def unseen_mm2(excluded: dict[Tile, float]) -> float:
    """The excluded tissue that could hide a lesion."""
    return sum(excluded[cause] for cause in (Tile.BLUR, Tile.EDGE, Tile.UNREADABLE))


def without_tiles(store: Predictions, excluded: dict[Tile, float]) -> tuple[str, str]:
    """The status and reason of a slide that was read, and gave no tile to classify."""
    causes = ", ".join(f"{area:.2g} mm² {c.name.lower()}" for c, area in excluded.items() if area)
    spoilt = excluded[Tile.BLUR] + excluded[Tile.EDGE]
    if spoilt > max(excluded[Tile.INK], excluded[Tile.FAT], MIN_TILES * store.grid.tile_mm2):
        return "no_call", f"All of the tissue was excluded: {causes}. Scan it again."
    return "no_tissue", f"No usable tissue; excluded: {causes}." if causes else "No tissue found."
