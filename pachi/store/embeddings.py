"""A slide's features in HDF5, as CLAM, TRIDENT and STAMP read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pachi._plumbing.files import atomic_write
from pachi._plumbing.pixels import Array
from pachi._plumbing.sizes import TILE_PX
from pachi.errors import StoreError
from pachi.models.description import Description
from pachi.models.encoders import shown_name
from pachi.slides.grid import Grid

EMBEDDINGS_FORMAT_VERSION = 1
_MAGNIFIED_UM = 10  # A pixel of 0.5 µm is what the field calls 20x.


@contextmanager
def new_embeddings(
    path: Path, slide: str, coords: Array, channels: int, grid: Grid, model: Description
) -> Iterator[Any]:
    """Yields the dataset of features, to be filled. ``coords`` are in level-0 pixels."""
    assert model.mpp
    encoder = "+".join(map(shown_name, model.backbones))
    with atomic_write(path) as partial, h5py.File(partial, "w") as file:
        features = file.create_dataset("features", (len(coords), channels), np.float32)
        features.attrs.update(name=slide, encoder=encoder, sha256=list(model.backbones.values()))
        file["feats"] = features  # STAMP's name, for the same bytes.
        file["coords"], file["coords_um"] = coords, coords * (grid.mpp_x, grid.mpp_y)
        file["coords"].attrs.update(
            name=slide,
            patch_level=0,
            patch_size=grid.step_x,
            patch_size_level0=grid.step_x,
            # With the two alike, CLAM's and TRIDENT's meanings of patch_size agree.
            level0_magnification=_MAGNIFIED_UM / grid.mpp_x,
            target_magnification=_MAGNIFIED_UM / grid.mpp_x,
            overlap=0,
            model_patch_size=TILE_PX,
            model_mpp=model.mpp,
        )
        file.attrs.update(
            format_version=EMBEDDINGS_FORMAT_VERSION,
            extractor=encoder,
            feat_type="tile",
            tile_size_um=TILE_PX * model.mpp,
            tile_size_px=TILE_PX,
            unit="px",
        )
        yield features


def made_with(path: Path) -> tuple[list[str], float] | None:
    """The checksums of the weights, and the scale. None if ``new_embeddings`` did not write it."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return list(file["features"].attrs["sha256"]), file["coords"].attrs["model_mpp"].item()
    except OSError, KeyError:
        return None


@dataclass(frozen=True)
class Embeddings:
    """A file that ``new_embeddings`` wrote, or those of its tiles that are ``chosen``."""

    path: Path
    chosen: Array | None = None  # Their numbers, in order.

    @cached_property
    def _place(self) -> tuple[int, tuple[int, int]]:
        try:
            with h5py.File(self.path, "r", locking=False) as file:
                return file["features"].id.get_offset(), file["features"].shape
        except (OSError, KeyError) as error:
            raise StoreError(f"{self.path} is damaged. Delete it and run again.") from error

    def __len__(self) -> int:
        return self._place[1][0] if self.chosen is None else len(self.chosen)

    def read(self, rows: Array | None = None) -> Array:
        """Through a map of the file, which reads scattered rows far faster than HDF5 does."""
        offset, shape = self._place
        if self.chosen is not None:
            rows = self.chosen if rows is None else self.chosen[rows]
        mapped = np.memmap(self.path, np.float32, "r", offset, shape)
        return np.asarray(mapped if rows is None else mapped[rows])
