"""A trained model, for use from Python."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from pachi._plumbing.pixels import Array
from pachi._plumbing.sizes import TILE_PX
from pachi.errors import InputError, JobError
from pachi.models.description import model_folder, read_tile_model
from pachi.models.engines.devices import Compute
from pachi.scoring import Scorer, open_scorer
from pachi.slides.stain import Stain, normalise


class TrainedModel:
    """The network is loaded at the first ``predict``."""

    def __init__(self, folder: Path, compute: Compute) -> None:
        self.folder, self._compute = folder, compute
        self.description = read_tile_model(folder, "classify tiles. Run it with slides=")

    @cached_property
    def _scorer(self) -> Scorer:
        # The device's lock is let go at once: an idle notebook must not hold up a workflow.
        with open_scorer(self.folder, self._compute) as scorer:
            return scorer

    def normalise(self, tiles: Array) -> Array:
        """Recolour uint8 RGB tiles of one slide as the workflow would, by a fit to them."""
        return normalise(tiles, Stain(**self.description.stain))

    def predict(self, tiles: Array) -> pd.DataFrame:
        """A row of ``prob_<class>`` for each of N x 224 x 224 x 3 uint8 tiles, taken as given."""
        tiles = np.asarray(tiles)
        if tiles.dtype != np.uint8 or tiles.shape[1:] != (TILE_PX, TILE_PX, 3):
            raise InputError(
                f"predict takes N x {TILE_PX} x {TILE_PX} x 3 uint8 tiles, not {tiles.dtype} of "
                f"shape {tiles.shape}."
            )
        columns = [f"prob_{name}" for name in self.description.classes]
        none = np.zeros((0, len(columns)), np.float32)
        probabilities = self._scorer.images(list(tiles)) if len(tiles) else none
        if not np.isfinite(probabilities).all():
            raise JobError("The model gave a non-finite output, even in fp32.")
        return pd.DataFrame(probabilities, columns=columns)


def load_model(
    path: str | os.PathLike[str] | None = None,
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> TrainedModel:
    """The default model, `paper`, or a folder that `train` made. The options are the workflow's."""
    if device not in ("auto", "cpu", "cuda") or engine not in ("auto", "torch", "tuned"):
        raise InputError(
            f"device is auto, cpu or cuda, and engine is auto, torch or tuned; "
            f"not {device!r} and {engine!r}."
        )
    compute = Compute(device, engine, threads, Path(weights) if weights else None)
    return TrainedModel(model_folder(path) if isinstance(path, str | None) else Path(path), compute)
