"""The tissue that was not classified: its causes, areas, names and colours."""

import numpy as np
from scipy import ndimage

from pachi.aggregate.call import MIN_TILES
from pachi.slides.overview import tile_shares
from pachi.slides.quality import EXCLUDED, Tile
from pachi.slides.tissue import INK
from pachi.store.predictions import Predictions

DUST_MM2 = 0.003  # A clean, empty slide has this much that looks stained.
UNSEEN = (Tile.BLUR, Tile.EDGE, Tile.UNREADABLE, Tile.PALE, Tile.FOLD)  # These can hide a lesion.
MAX_UNSEEN_PIECE_MM2 = 0.5  # A smaller piece is a crumb.
EXCLUSION_COLOURS = {
    Tile.INK: "#000000",
    Tile.BLUR: "#009E73",
    Tile.EDGE: "#332288",
    Tile.FAT: "#E69F00",
    Tile.UNREADABLE: "#AA0000",
    Tile.OUTSIDE_ROI: "#777777",
    Tile.SLIVER: "#BBBBBB",
    Tile.PALE: "#44AA99",
    Tile.FOLD: "#999933",
}
EXCLUSION_NAMES = {
    **{cause: cause.name.lower() for cause in EXCLUDED},
    Tile.EDGE: "bubble or edge",
    Tile.OUTSIDE_ROI: "outside the region",
    Tile.SLIVER: "slivers",
    Tile.PALE: "too pale",
    Tile.FOLD: "folds",
}


def excluded_column(cause: Tile) -> str:
    return f"excluded_{cause.name.lower()}_mm2"


def excluded_areas(store: Predictions) -> dict[Tile, float]:
    """In mm², by cause."""
    status, areas = store["tile_status"], store["tile_coverage"].astype(float)
    shares = {cause: areas[status == cause].sum() for cause in EXCLUDED}
    # Ink is painted out of the tiles that it only crosses.
    crossed = ~np.isin(status, (Tile.GLASS, Tile.INK, Tile.UNREADABLE, Tile.OUTSIDE_ROI))
    shares[Tile.INK] += tile_shares(store["tissue_mask"] == INK)[crossed].sum()
    return {cause: float(share * store.grid.tile_mm2) for cause, share in shares.items()}


def unseen_mm2(excluded: dict[Tile, float]) -> float:
    """The excluded tissue that could hide a lesion."""
    return sum(excluded[cause] for cause in UNSEEN)


def why_not_cleared(store: Predictions, excluded: dict[Tile, float]) -> str:
    """A sentence if a whole part of the tissue went unseen, however small its share, or "".

    Scattered losses leave a fair sample of the tissue around them. A lost core leaves none.
    """
    if unseen_mm2(excluded) < MAX_UNSEEN_PIECE_MM2:
        return ""
    status, grid = store["tile_status"], store.grid
    areas = store["tile_coverage"].astype(float) * grid.tile_mm2
    unseen = areas * np.isin(status, UNSEEN)
    for tiles, fault in (
        (status == Tile.PALE, "is too pale to classify"),
        (~np.isin(status, (Tile.GLASS, Tile.OUTSIDE_ROI)), "is a piece that is unfit to judge"),
    ):
        pieces = ndimage.label(tiles, np.ones((3, 3)))[0]
        lost, whole = (np.bincount(pieces[tiles], each[tiles], 1) for each in (unseen, areas))
        worst = np.argmax(lost * (lost > whole / 2))
        if lost[worst] >= max(MAX_UNSEEN_PIECE_MM2, whole[worst] / 2):
            left, top, right, bottom = grid.box(*np.argwhere(pieces == worst).mean(axis=0))
            return (
                f"{lost[worst]:.1f} mm² of tissue around x {(left + right) / 2:.0f}, "
                f"y {(top + bottom) / 2:.0f} {fault}, so a finding there cannot be ruled out."
            )
    return ""


def without_tiles(store: Predictions, excluded: dict[Tile, float]) -> tuple[str, str]:
    """The status and reason of a slide that was read, and gave no tile to classify."""
    causes = ", ".join(f"{area:.2g} mm² {c.name.lower()}" for c, area in excluded.items() if area)
    spoilt = excluded[Tile.BLUR] + excluded[Tile.EDGE] + excluded[Tile.FOLD]
    otherwise = max(excluded[Tile.INK], excluded[Tile.FAT])
    if spoilt > max(otherwise, MIN_TILES * store.grid.tile_mm2):
        remedy = "Scan it again, or check its pixel size."
        return "no_call", f"All of the tissue was excluded: {causes}. {remedy}"
    if excluded[Tile.PALE] > max(otherwise, store.grid.tile_mm2):
        return "no_call", f"The tissue is too pale to classify: {causes}. Stain it again."
    if excluded[Tile.SLIVER] > max(otherwise, spoilt, DUST_MM2):
        return "no_call", f"Too little tissue: only specks, too small to classify ({causes})."
    return "no_tissue", f"No usable tissue; excluded: {causes}." if causes else "No tissue found."
