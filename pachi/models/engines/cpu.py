"""The tuned CPU engine: one single-threaded worker a core, each backbone on its fastest runtime."""

import platform
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from pachi._plumbing.files import digest, read_json, write_json
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import run_ahead, usable_cores
from pachi._plumbing.sizes import TILE_PX
from pachi.models.engines.base import HEAD_OUTPUTS, Scores, in_batches
from pachi.models.engines.conversion import ROUTES_FILE
from pachi.models.engines.runtimes import LOADERS, NCNN_FILE, Runner, load_onnx


def _processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return digest([line for line in lines if line.startswith(("model", "flags", "Features"))])
    return digest(platform.machine(), platform.processor())


def _seconds(runner: Runner) -> float:
    image = np.full((1, 3, TILE_PX, TILE_PX), 0.5, np.float32)
    times = []
    for _ in range(5):
        start = time.thread_time()  # Not the wall clock, which other jobs on the node would skew.
        runner(image)
        times.append(time.thread_time() - start)
    return min(times)


def fastest_route(folder: Path) -> str:
    """Which converted form to run on this kind of processor. It is timed once and remembered."""
    record = folder / f"fastest-{_processor()}.json"
    if not (seconds := read_json(record)):
        routes = read_json(folder / ROUTES_FILE)["routes"]
        seconds = {route: _seconds(LOADERS[route](folder / route)) for route in routes}
        with suppress(OSError):  # A compute node may see the cache read-only.
            write_json(record, seconds)
    return min(seconds, key=seconds.__getitem__)


class CpuEngine:
    """Both runtimes release the GIL, so the workers are threads over one copy of the weights."""

    def __init__(self, backbones: Sequence[Path], heads: Path | None, threads: int | None) -> None:
        routes = [folder / fastest_route(folder) for folder in backbones]
        self._backbones = [LOADERS[route.name](route) for route in routes]
        self._heads = load_onnx(heads) if heads else None
        self._workers = usable_cores(threads)
        runtimes = ("ncnn" if route.name == NCNN_FILE else "onnxruntime" for route in routes)
        self.name = f"cpu fp32 ({', '.join(runtimes)})"

    def _score(self, tile: Array, keep_maps: bool) -> Scores:
        if tile.dtype == np.uint8:
            image = np.ascontiguousarray(tile.transpose(2, 0, 1)[None], np.float32) / 255
            maps = np.concatenate([backbone(image)[0] for backbone in self._backbones], axis=1)
        else:
            maps = tile[None].astype(np.float32)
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
                lambda tiles: run_ahead(pool, score, chain.from_iterable(tiles), 4 * self._workers),
                batches,
            )
