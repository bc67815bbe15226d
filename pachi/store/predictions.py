"""Reading a slide's prediction store."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.aggregate.tiles import TileMap
from pachi.models.description import CATEGORY, Description, parse_description
from pachi.slides.grid import Grid
from pachi.store.arrays import open_store, read_rows


class Predictions:
    """A store, whose arrays are read when first used. A slide that failed has attributes only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.group = open_store(path)
        self.attributes: dict[str, Any] = dict(self.group.attrs)
        self._arrays: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays[name] = read_rows(self.group, name)
        return self._arrays[name]

    def __len__(self) -> int:
        return int(self.attributes["tiles"])

    @property
    def surveyed(self) -> bool:
        return "status" not in self.attributes

    @cached_property
    def model(self) -> Description:
        return parse_description(self.attributes["model"], self.path)

    @cached_property
    def grid(self) -> Grid:
        return Grid(**self.attributes["grid"])

    @cached_property
    def places(self) -> Array:
        """Each tile's row and column."""
        grid = self.grid
        return np.asarray((self["coords"] - [grid.x, grid.y]) // [grid.step_x, grid.step_y])[
            :, ::-1
        ]

    @cached_property
    def areas_mm2(self) -> Array:
        """The tissue in each tile."""
        coverage = self["tile_coverage"][tuple(self.places.T)].astype(float)
        return np.asarray(coverage * self.grid.tile_mm2)

    def centre(self, tile: int) -> tuple[int, int]:
        """Where a tile is said to be, in level-0 pixels."""
        x, y = self["coords"][tile].tolist()
        return x + self.grid.step_x // 2, y + self.grid.step_y // 2

    def probabilities(self, task: str) -> Array:
        return self["probabilities"][:, self.model.columns(task)].astype(float)

    @cached_property
    def tiles(self) -> TileMap:
        """Of a slide that has any."""
        pooled = self["slide_probabilities"].astype(float) if self.model.pooling else None
        evidence = self.probabilities(CATEGORY), self.model.tasks[CATEGORY].classes
        return TileMap(self.places, self.areas_mm2, *evidence, self.grid.tile_mm2, pooled)

    def table(self) -> dict[str, list[Any]]:
        """The columns of tiles/<id>.csv."""
        names = ["minx", "miny", "width", "height", *(f"prob_{c}" for c in self.model.classes)]
        names += ["attention"] * bool(self.model.pooling)
        if not len(self):
            return {name: [] for name in names}
        sizes = [[side] * len(self) for side in (self.grid.step_x, self.grid.step_y)]
        columns = [*self["coords"].T.tolist(), *sizes, *self["probabilities"].T.tolist()]
        columns += [self["attention"].tolist()] if self.model.pooling else []
        return dict(zip(names, columns, strict=True))
