"""Tile stores: uncompressed chunks that dask writes, and later reads ahead of the model."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import zarr

from pachi.pixels import TILE_PX, Array
from pachi.store.arrays import create_array, read_rows
from pachi.tasks import in_parallel
from pachi.workers import run_ahead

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


def read_ahead(chunks: Iterable[tuple[zarr.Group, str, slice]], threads: int) -> Iterator[Array]:
    """Each chunk in turn, while dask is already reading the next few."""
    threads = min(threads, MAX_READ_THREADS)
    remaining = iter(chunks)
    windows = iter(lambda: list(islice(remaining, max(4, threads))), [])

    def read(window: list[tuple[zarr.Group, str, slice]]) -> list[Array]:
        return in_parallel(lambda index: read_rows(*window[index]), range(len(window)), threads)

    with ThreadPoolExecutor(1) as pool:
        yield from chain.from_iterable(run_ahead(pool, read, windows, 1))
