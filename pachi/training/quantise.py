"""Calibrating a model's backbones for int8, and checking that its answers then hold."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from pachi._plumbing.files import file_digest
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import forked_map, usable_cores
from pachi.datasets.images import cut_tiles
from pachi.datasets.patch import Patch
from pachi.models.description import INT8_FILE, read_view, weights_folder
from pachi.models.engines.base import MAX_ERROR, Scores, drift, join
from pachi.models.engines.devices import Compute
from pachi.training.augment import augmented_tile
from pachi.training.view import View

log = logging.getLogger(__name__)

MIN_IMAGES = 200  # Fewer would not show the ranges that other slides reach.
RANGE_TILES = CHECK_TILES = 256
# A cohort has far more tiles than the check, and so a worse one. The check must leave room for it.
MAX_CHECK_ERROR = 0.6 * MAX_ERROR


def _tiles(patches: Sequence[Patch], view: View, count: int, seed: int, workers: int) -> Array:
    """From every source alike. Half are in other laboratories' colours, or beside glass."""
    source_of = np.unique([patch.source for patch in patches], return_inverse=True)[1]
    chances = 1 / np.bincount(source_of)[source_of] ** 0.5

    def tile(number: int) -> Array:
        rng = np.random.default_rng([seed, number])
        field = view.field(patches[rng.choice(len(patches), p=chances / chances.sum())])
        return augmented_tile(field, rng) if number % 2 else rng.choice(cut_tiles(field.rgb))

    return np.stack(list(forked_map(tile, range(count), workers)))


def calibrate_int8(
    folder: Path, patches: Sequence[Patch], view: View, compute: Compute, base: Path | None = None
) -> dict[str, Any] | None:
    """Write the ranges into a model's folder, and return its ``int8`` record, if int8 holds.

    ``base`` is a model on the same backbones, whose ranges are kept if it has any.
    """
    earlier = base and read_view(base).int8
    if not earlier and len(patches) < MIN_IMAGES:
        return None
    from pachi.models.engines import int8, runtime
    from pachi.models.engines.conversion import (
        ConversionError,
        converted_backbones,
        converted_heads,
    )
    from pachi.models.engines.cpu import CpuEngine

    workers = usable_cores(compute.threads)
    try:
        weights = weights_folder(folder, compute.weights)
        graph = runtime.read(converted_backbones(view.backbones, weights))
        if not (runtime.has_int8() and int8.can_gain(graph)):
            return None
        heads = converted_heads(folder)
    except ConversionError as error:
        log.warning("%s, so PyTorch will run it.", error)
        return None
    log.info("Calibrating int8, for speed on a CPU.")
    if base and earlier:
        candidates = [int8.load_ranges(base / INT8_FILE, earlier["sha256"])]
    else:
        found = int8.measure_ranges(graph, _tiles(patches, view, RANGE_TILES, 0, workers), workers)
        candidates = int8.choices(graph, found)
    tiles = _tiles(patches, view, CHECK_TILES, 1, workers)

    def scores(backbones: Any, numbers: str) -> Scores:
        return join(list(CpuEngine(backbones, heads, numbers, workers).run([tiles])))

    exact = scores(graph, "fp32")
    for ranges in candidates:
        moved = drift(scores(int8.quantised(graph, ranges), "int8"), exact)
        if moved.keeps_answers and moved.max_error <= MAX_CHECK_ERROR:
            (folder / INT8_FILE).write_bytes(save(ranges))
            figures = {name: round(value, 4) for name, value in asdict(moved).items()}
            return {"sha256": file_digest(folder / INT8_FILE), "tiles": len(tiles), **figures}
    log.info("int8 would move a probability by %.3f, so it is not used.", moved.max_error)
    return None
