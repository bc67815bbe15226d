"""Tile stores: uncompressed chunks that dask writes, and later reads ahead of the model."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import google_crc32c
import numpy as np
import zarr

from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import run_ahead
from pachi._plumbing.sizes import TILE_PX
from pachi._plumbing.threads import in_parallel
from pachi.aggregate.tiles import TileMap
from pachi.errors import StoreError
from pachi.store.arrays import create_array, open_store, read_rows

CHUNK_TILES = 64
MAX_READ_THREADS = 8


def chunk_rows(count: int) -> int:
    """Rows a chunk, evened out so that the last chunk is not mostly padding."""
    return -(-count // -(-count // CHUNK_TILES))


def chunks_of(count: int) -> list[slice]:
    rows = chunk_rows(count)
    return [slice(start, min(start + rows, count)) for start in range(0, count, rows)]


def write_tiles(
    group: zarr.Group, count: int, make: Callable[[slice], Array], threads: int
) -> None:
    """One task makes and writes each chunk. Two tasks on one chunk would silently lose tiles."""
    shape = (count, TILE_PX, TILE_PX, 3)
    array = create_array(group, "tiles", shape, "uint8", chunk_rows(count), compress=False)

    def write(rows: slice) -> None:
        array[rows] = make(rows)

    in_parallel(write, chunks_of(count), threads)


def _read_chunk(store: Path, number: int, wanted: Array) -> Array:
    """Straight from the chunk's file into one buffer: zarr's own reader copies it three times."""
    raw = np.fromfile(store / "tiles" / f"c.{number}.0.0.0", np.uint8)
    if google_crc32c.value(raw[:-4]) != int.from_bytes(raw[-4:].tobytes(), "little"):
        raise StoreError(f"{store} is damaged: chunk {number} fails its checksum.")
    tiles = raw[:-4].reshape(-1, TILE_PX, TILE_PX, 3)[: len(wanted)]
    return tiles if wanted.all() else tiles[wanted]


class TileStore:
    """A slide's tiles that may vote."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path, self.group = path, open_store(path)
        self._used, self._threads = read_rows(self.group, "used"), min(threads, MAX_READ_THREADS)
        self.places = read_rows(self.group, "places")[self._used]

    def tile_map(self, probabilities: Array, classes: Sequence[str], tile_mm2: float) -> TileMap:
        coverage = read_rows(self.group, "tile_coverage")[tuple(self.places.T)].astype(float)
        return TileMap(
            self.places, coverage * tile_mm2, probabilities.astype(float), classes, tile_mm2
        )

    def read(self, chosen: Array | bool = True) -> Iterator[Array]:
        """The ``chosen`` tiles, by chunk, while dask is already reading the next few."""
        wanted = self._used.copy()
        wanted[self._used] = chosen
        every = enumerate(chunks_of(len(wanted))) if wanted.any() else ()
        chunks = ((number, wanted[rows]) for number, rows in every if wanted[rows].any())
        rounds = iter(lambda: list(islice(chunks, self._threads)), [])

        def read(some: list[tuple[int, Array]]) -> list[Array]:
            return in_parallel(lambda chunk: _read_chunk(self.path, *chunk), some, self._threads)

        with ThreadPoolExecutor(1) as pool:
            yield from chain.from_iterable(run_ahead(pool, read, rounds, 1))
