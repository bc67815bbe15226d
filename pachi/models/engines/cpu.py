"""The tuned CPU engine: a worker on each core, in the coarsest numbers that keep the answers."""

import logging
import platform
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pachi._plumbing.files import digest, read_json, write_json
from pachi._plumbing.pixels import Array, resample, sample_picture, sample_tiles
from pachi._plumbing.processes import run_ahead, usable_cores
from pachi._plumbing.sizes import TILE_PX
from pachi.models.description import read_view
from pachi.models.engines import runtime
from pachi.models.engines.base import (
    HEAD_OUTPUTS,
    Network,
    Scores,
    drift,
    in_batches,
    join,
    tiles_in,
)
from pachi.models.engines.conversion import (
    ConversionError,
    converted_backbones,
    converted_heads,
    int8_backbones,
)
from pachi.models.engines.devices import Compute

log = logging.getLogger(__name__)


class CpuEngine:
    """The runtime releases the GIL, so the workers are threads."""

    def __init__(self, backbones: Any, heads: Any, numbers: str, threads: int | None) -> None:
        """Both are graphs or their files. ``numbers`` is int8, bf16 or fp32; heads are in fp32."""
        self._workers = usable_cores(threads)
        floats = "bf16" if numbers == "bf16" else "f32"
        self._backbones = runtime.load(backbones, self._workers, floats)
        self._heads = runtime.load(heads, self._workers) if heads else None
        self.name = f"openvino cpu {numbers}"

    def _score(self, tile: Array, keep_maps: bool) -> Scores:
        is_pixels = tile.dtype == np.uint8
        maps = self._backbones(tile[None])[0] if is_pixels else tile[None].astype(np.float32)
        scores = {"features": maps.mean(axis=(2, 3))}
        if self._heads:
            scores.update(zip(HEAD_OUTPUTS, self._heads(maps), strict=True))
        if keep_maps:
            scores["maps"] = maps.astype(np.float16)
        return scores

    def run(self, batches: Iterable[Array], maps: bool = False) -> Iterator[Scores]:
        score = partial(self._score, keep_maps=maps)
        # Each tile is one task, so that its result never depends on its neighbours in a batch.
        with ThreadPoolExecutor(self._workers) as pool:
            yield from in_batches(
                lambda tiles: run_ahead(pool, score, chain.from_iterable(tiles), 8 * self._workers),
                batches,
            )


@dataclass(frozen=True)
class Graphs:
    backbones: Path
    heads: Path | None
    is_int8: bool
    side_px: int


def convert(network: Network, weights: Path | None) -> Graphs:
    """Raises ConversionError. int8 keeps the probabilities, but moves the features themselves."""
    view, side = network.view, network.side_px
    heads = converted_heads(view, tiles_in(side)) if view else None
    if view and read_view(view).int8 and runtime.has_int8() and not network.in_floats:
        try:
            return Graphs(int8_backbones(view, weights, side), heads, True, side)
        except ConversionError as error:
            log.warning("%s, so it runs in floating point.", error)
    return Graphs(converted_backbones(network.backbones, weights, side), heads, False, side)


def _processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return digest([line for line in lines if line.startswith(("model", "flags", "Features"))])
    return digest(platform.machine(), platform.processor())


def _bf16_holds(graphs: Graphs, threads: int | None) -> bool:
    """Tried once for each network and kind of processor, on a sample picture."""
    heads = graphs.heads and graphs.heads.parent.name
    record = graphs.backbones.with_name(f"bf16-{digest(_processor(), heads)}.json")
    if not (found := read_json(record)):
        side = graphs.side_px
        sample = (
            sample_tiles() if side == TILE_PX else resample(sample_picture(), (side, side))[None]
        )
        fp32, bf16 = (
            join(list(CpuEngine(graphs.backbones, graphs.heads, n, threads).run([sample])))
            for n in ("fp32", "bf16")
        )
        moved = drift(bf16, fp32)
        found = {"holds": moved.keeps_answers and moved.keeps_features}
        with suppress(OSError):  # A compute node may see the cache read-only.
            write_json(record, found)
    return bool(found["holds"])


def open_cpu_engine(graphs: Graphs, compute: Compute) -> CpuEngine:
    numbers = "int8" if graphs.is_int8 else "fp32"
    if not graphs.is_int8 and runtime.has_bf16() and _bf16_holds(graphs, compute.threads):
        numbers = "bf16"
    return CpuEngine(graphs.backbones, graphs.heads, numbers, compute.threads)
