"""Tiles as shapes, and a focus as a smooth outline that a laboratory can follow with a blade."""

from typing import Any

import numpy as np
import shapely

from pachi._plumbing.pixels import Array
from pachi.aggregate.foci import Focus
from pachi.store.predictions import Predictions


def focus_outline(store: Predictions, focus: Focus) -> Any:
    """One polygon in level-0 pixels, with the tiles' steps filled in and their corners rounded."""
    step = np.array([store.grid.step_x, store.grid.step_y])
    x, y = (store["coords"][focus.tiles] / step).T
    tiles = shapely.union_all(shapely.box(x, y, x + 1, y + 1))
    # Grown, shrunk and grown again. Tiles that meet at a corner are then still joined.
    smooth = tiles.buffer(1, quad_segs=6).buffer(-1.3, quad_segs=6).buffer(0.35, quad_segs=6)
    return shapely.transform(smooth.simplify(0.01), lambda points: points * step)


def tile_boxes(store: Predictions) -> Array:
    """Each tile's square, in level-0 pixels."""
    x, y = store["coords"].T
    return np.asarray(shapely.box(x, y, x + store.grid.step_x, y + store.grid.step_y))


def tiles_outline(store: Predictions, tiles: Array | slice) -> Any:
    return shapely.union_all(tile_boxes(store)[tiles])
