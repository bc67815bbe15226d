"""What all stores share: a format version, checksums, and appearing whole or not at all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array
from pachi.errors import StoreError
from pachi.store.layout import STORE_FORMAT_VERSION, data_bytes, is_whole, store_attributes


def create_array(
    group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, rows: int, compress: bool
) -> zarr.Array[Any]:
    """An array in chunks of ``rows``. Every chunk is written: zarr reads a missing one as black."""
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(max(1, rows), *shape[1:]),
        compressors=[ZstdCodec(level=1), Crc32cCodec()] if compress else [Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        config={"write_empty_chunks": True},
    )


def write_arrays(group: zarr.Group, arrays: Mapping[str, Array]) -> None:
    for name, values in arrays.items():
        create_array(group, name, values.shape, values.dtype, len(values), True)[:] = values


@contextmanager
def new_store(path: Path, attributes: Mapping[str, Any]) -> Iterator[zarr.Group]:
    """A group that appears at ``path`` after the block, with ``attributes`` as they are then."""
    with atomic_write(path) as partial:
        group = zarr.create_group(partial)
        yield group
        seal = {"format_version": STORE_FORMAT_VERSION, "data_bytes": data_bytes(partial)}
        group.update_attributes({**attributes, **seal})


def open_store(path: Path) -> zarr.Group:
    version = store_attributes(path).get("format_version", STORE_FORMAT_VERSION)
    if version != STORE_FORMAT_VERSION:
        raise StoreError(
            f"{path} has store format {version}, and this release of pachi reads format "
            f"{STORE_FORMAT_VERSION}. Upgrade pachi."
        )
    if not is_whole(path):
        raise StoreError(f"{path} is missing or incomplete. Delete it and run the workflow again.")
    return zarr.open_group(path, mode="r")


def read_rows(group: zarr.Group, name: str, rows: slice = slice(None)) -> Array:
    try:
        array: Any = group[name]
        values: Array = array[rows]
    except (KeyError, ValueError, RuntimeError) as error:
        raise StoreError(
            f"{str(group.store).removeprefix('file://')} is damaged ({name}: {str(error)[:80]}). "
            "Delete it and run the workflow again."
        ) from error
    return values
