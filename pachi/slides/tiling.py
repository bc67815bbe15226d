"""Cutting a surveyed slide into stain-normalised tiles."""

import numpy as np

from pachi._plumbing.pixels import Array
from pachi._plumbing.sizes import TILE_PX
from pachi.errors import DamagedRegion, SlideError
from pachi.slides.quality import Tile, judge
from pachi.slides.stain import Stain, fit_stain, stain_map
from pachi.slides.stain_checks import check_stain_close_up
from pachi.slides.survey import GridReader, Survey

STAIN_FIT_TILES = 48
MAX_UNREADABLE_SHARE = 0.05
ALWAYS_TOLERATED_TILES = 4  # As many as one bad stored tile can touch.


class Tiler:
    """Reads the tiles that the survey chose, and corrects its verdicts as it sees them."""

    def __init__(self, reader: GridReader, survey: Survey, target: Stain) -> None:
        """Fits the stain. Raises NotJudged if a closer look shows that it is not H&E."""
        self._reader, self._survey = reader, survey
        self.places = np.argwhere(survey.tiles == Tile.USED)  # Row and column, in file order.
        self._seen: dict[int, Array | None] = {}
        clean: list[Array] = []
        # In a fixed shuffle, so that the sample comes from all over the slide.
        for index in np.random.default_rng(0).permutation(len(self.places)).tolist():
            if len(clean) == STAIN_FIT_TILES:
                break
            rgb = self._seen[index] = self._read(index)
            if rgb is not None:
                clean.append(rgb)
        self.stain = target
        self.example = np.zeros((0, TILE_PX, TILE_PX, 3), np.uint8)
        if clean:
            sample = np.stack(clean)
            check_stain_close_up(sample, survey.light)
            self.stain = fit_stain(sample, target, survey.glass)
        self._normalise = stain_map(self.stain, target)
        if clean:
            self.example = np.stack([clean[0], self._normalise(clean[0])])

    def _read(self, index: int) -> Array | None:
        row, column = self.places[index]
        try:
            rgb = self._reader.read(row, column)
        except DamagedRegion:
            self._survey.tiles[row, column] = Tile.UNREADABLE
            return None
        verdict = self._survey.tiles[row, column] = judge(rgb, self._survey.light)
        return rgb if verdict == Tile.USED else None

    def tiles(self, rows: slice) -> Array:
        """The tiles at some of ``places``. Any that may not vote is left white."""
        tiles = np.empty((rows.stop - rows.start, TILE_PX, TILE_PX, 3), np.uint8)
        for tile, index in zip(tiles, range(rows.start, rows.stop), strict=True):
            rgb = self._seen.pop(index) if index in self._seen else self._read(index)
            tile[:] = 255 if rgb is None else self._normalise(rgb)
        return tiles

    @property
    def used(self) -> Array:
        """For each of ``places``, whether it may vote. Final once all tiles have been read."""
        return np.asarray(self._survey.tiles[tuple(self.places.T)] == Tile.USED)

    @property
    def arrays(self) -> dict[str, Array]:
        """What a tile store holds beside the tiles. Final once all tiles have been read."""
        return {
            "places": self.places,
            "used": self.used,
            "overview": self._survey.overview,
            "tissue_mask": self._survey.mask,
            "tile_status": self._survey.tiles,
            "tile_coverage": self._survey.coverage,
            "stain_example": self.example,
        }


def check_damage(survey: Survey) -> None:
    bad, good = (int((survey.tiles == kind).sum()) for kind in (Tile.UNREADABLE, Tile.USED))
    if bad and (not good or bad > max(ALWAYS_TOLERATED_TILES, MAX_UNREADABLE_SHARE * (bad + good))):
        raise SlideError(
            f"is damaged: {bad:,} of {bad + good:,} tiles are unreadable. Copy or scan it again."
        )
