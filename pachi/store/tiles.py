"""Tile stores: uncompressed chunks that dask writes, and later reads ahead of the model."""

from collections.abc import Callable, Iterable, Iterator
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
from pachi.errors import StoreError
from pachi.store.arrays import create_array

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


def wanted_chunks(wanted: Array) -> list[tuple[int, Array]]:
    """The number of each chunk that holds a wanted tile, and which of its tiles those are."""
    chunks = enumerate(chunks_of(len(wanted))) if wanted.any() else ()
    return [(number, wanted[rows]) for number, rows in chunks if wanted[rows].any()]


def read_ahead(stores: Iterable[tuple[Path, Array]], threads: int) -> Iterator[Array]:
    """The wanted tiles of whole stores, by chunk, while dask is already reading the next few."""
    threads = min(threads, MAX_READ_THREADS)
    chunks = ((store, *chunk) for store, wanted in stores for chunk in wanted_chunks(wanted))
    windows = iter(lambda: list(islice(chunks, MAX_READ_THREADS)), [])

    def read(window: list[tuple[Path, int, Array]]) -> list[Array]:
        return in_parallel(lambda chunk: _read_chunk(*chunk), window, threads)

    with ThreadPoolExecutor(1) as pool:
        yield from chain.from_iterable(run_ahead(pool, read, windows, 1))
