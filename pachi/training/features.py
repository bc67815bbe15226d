"""The cache of backbone feature maps: a zarr array for each image and each augmented copy of it.

Arrays are named by the image's content, so folds, seeds and overlapping datasets share them, and
an interrupted run loses only the images that were in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import zarr

from pachi._plumbing.files import atomic_write, digest, file_digest, read_json
from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import forked_map, usable_cores
from pachi._plumbing.progress import progress
from pachi._plumbing.sizes import MAP_SIDE
from pachi._plumbing.versions import code_digest
from pachi.datasets.images import cut_tiles, tile_shape
from pachi.datasets.patch import Patch
from pachi.errors import SlideError, StoreError, refuse
from pachi.models.engines.choice import open_engines
from pachi.models.engines.devices import Compute
from pachi.training.augment import augmented_tile
from pachi.training.fixed_augment import our_copy, paper_copy
from pachi.training.view import View, pixels_code

CHUNK_FILE = "c.0.0.0.0"


@dataclass(frozen=True)
class Copy:
    """The cached maps of one copy of an image. Copy 0 is the image itself."""

    folder: Path

    @cached_property
    def _metadata(self) -> dict[str, Array]:
        metadata = read_json(self.folder / "zarr.json")
        return {"shape": metadata["shape"], **metadata["attributes"]}

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of copy 0's tiles."""
        rows, columns = self._metadata["grid"]
        return rows, columns

    @property
    def channels(self) -> int:
        return int(self._metadata["shape"][3])

    def __len__(self) -> int:
        return int(self._metadata["shape"][0])

    def is_whole(self) -> bool:
        """Clusters purge caches file by file."""
        shape, chunk = read_json(self.folder / "zarr.json").get("shape"), self.folder / CHUNK_FILE
        return bool(shape and chunk.is_file() and chunk.stat().st_size == 2 * np.prod(shape))

    def read_into(self, tile: int, maps: Array) -> None:
        """Fill a 7 x 7 x C float16 array. Chunks are raw, so one tile is one read."""
        with (self.folder / CHUNK_FILE).open("rb", buffering=0) as file:
            file.seek(tile * maps.nbytes)
            if file.readinto(maps.data) != maps.nbytes:
                raise StoreError(f"{self.folder} is cut short. Delete it and run again.")


def read_maps(tiles: Sequence[tuple[Copy, int]]) -> torch.Tensor:
    """N x 7 x 7 x C float16, from disk each time, so that memory never follows the dataset."""
    maps = np.empty((len(tiles), MAP_SIDE, MAP_SIDE, tiles[0][0].channels), np.float16)
    for row, (copy, tile) in zip(maps, tiles, strict=True):
        copy.read_into(tile, row)
    return torch.from_numpy(maps)


@dataclass(frozen=True)
class Sample:
    """An image, with its features."""

    patch: Patch
    content: str  # A hash of the file, which is how duplicates are found.
    copies: list[Copy]

    @property
    def key(self) -> str:
        """Changes when its features or its number of copies do."""
        return "/".join(self.copies[-1].folder.parts[-2:])


def _write(folder: Path, maps: Array, grid: tuple[int, int]) -> None:
    maps = np.ascontiguousarray(maps.transpose(0, 2, 3, 1))
    with atomic_write(folder) as partial:
        zarr.create_array(
            partial,
            data=maps,
            chunks=maps.shape,
            compressors=None,
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes={"grid": list(grid)},
            config={"write_empty_chunks": True},
        )


def _tiles(patch: Patch, view: View, copy: int, seed: int) -> tuple[Array, tuple[int, int]]:
    """The tiles of one copy, and the rows and columns of the image's own."""
    if copy and view.augmentation != "live":
        torch.manual_seed(seed)
        rgb, augment = view.raw(patch), paper_copy if view.augmentation == "paper" else our_copy
        return augment(rgb, view.stain), tile_shape(rgb)
    field, rng = view.field(patch), np.random.default_rng(seed)
    rows, columns = tile_shape(field.rgb)
    if not copy:
        return cut_tiles(field.rgb), (rows, columns)
    tiles = [augmented_tile(field, rng) for _ in range(max(1, 2 * rows * columns // 3))]
    return np.stack(tiles), (rows, columns)


def cache_features(
    patches: Sequence[Patch], view: View, copies: int | Sequence[int], cache: Path, compute: Compute
) -> list[Sample]:
    """Compute whatever the cache lacks of each patch and its ``copies`` augmented copies."""
    code = pixels_code(), code_digest("training/features")
    root = cache / f"{digest(code, asdict(view), list(view.backbones))}.zarr"
    counts = [copies] * len(patches) if isinstance(copies, int) else copies
    samples = []
    for patch, count in zip(patches, counts, strict=True):
        content = file_digest(patch.path)
        name = digest(content, patch.mpp, patch.field_um, patch.stain)
        samples.append(
            Sample(patch, content, [Copy(root / f"{name}-{n}") for n in range(count + 1)])
        )
    wanted = {
        copy.folder: (number, sample.patch)
        for sample in samples
        for number, copy in enumerate(sample.copies)
    }
    # The images themselves go first, so that every unreadable one is reported early.
    missing = sorted(
        (number, folder) for folder, (number, _) in wanted.items() if not Copy(folder).is_whole()
    )
    if not missing:
        return samples
    zarr.open_group(root, mode="a")

    def tiles_of(folder: Path) -> tuple[Path, Array, tuple[int, int]] | str:
        number, patch = wanted[folder]
        try:
            return folder, *_tiles(patch, view, number, int(digest(folder.name), 16))
        except SlideError as error:
            return f"{patch.path.parent}/{error}"

    def single_threaded(folder: Path) -> tuple[Path, Array, tuple[int, int]] | str:
        torch.set_num_threads(1)
        return tiles_of(folder)

    problems: list[str] = []
    in_flight: list[tuple[Path, tuple[int, int]]] = []

    def batches() -> Iterator[Array]:
        folders = (folder for _, folder in missing)
        for made in forked_map(single_threaded, folders, max(2, usable_cores(compute.threads))):
            if isinstance(made, str):
                problems.append(made)
            elif not problems:
                in_flight.append((made[0], made[2]))
                yield made[1]
            elif wanted[made[0]][0] > 0:
                return

    with open_engines(view.backbones, None, compute) as engines:
        scored = engines.features.run(batches(), maps=True)
        for scores in progress("Features", "images", scored, len(missing)):
            folder, grid = in_flight.pop(0)
            _write(folder, scores["maps"], grid)
    refuse("The dataset", sorted(set(problems)))
    return samples
