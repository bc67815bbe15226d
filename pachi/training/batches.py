"""Fine-tuning's batches, augmented afresh. A step's batch follows from its number alone."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from torch.utils.data import Dataset

from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import forked_map
from pachi._plumbing.progress import progress
from pachi.datasets.patch import Patch
from pachi.errors import SlideError, refuse
from pachi.slides.stain import Stain
from pachi.training.augment import augmented_tile
from pachi.training.examples import Examples
from pachi.training.view import View

IMAGES = 16  # In a batch, with one tile of each.
CACHED_FIELDS = 512


def read_stains(patches: Sequence[Patch], view: View, workers: int) -> list[Stain]:
    """Each patch's colours. This also finds every unusable image before any training."""

    def stain_of(patch: Patch) -> Stain | str:
        try:
            return view.field(patch).stain
        except SlideError as error:
            return f"{patch.path.parent}/{error}"

    found = list(
        progress("Reading", "images", forked_map(stain_of, patches, workers), len(patches))
    )
    refuse("The dataset", [problem for problem in found if isinstance(problem, str)])
    return found


class Batches(Dataset[tuple[Array, Array]]):
    """Only the ``chosen`` examples give pixels, or even colours."""

    def __init__(
        self,
        examples: Examples,
        chosen: Array,
        stains: Sequence[Stain],
        view: View,
        seed: Sequence[int],
    ) -> None:
        self._labels, self._stains, self._seed = examples.labels, stains, seed
        self._ordered = bool(examples.tiers)  # Then the first class is background.
        self._field = lru_cache(CACHED_FIELDS)(lambda n: view.field(examples.patches[n]))
        sources = np.unique([patch.source for patch in examples.patches], return_inverse=True)[1]
        # A source keeps its weight when a part of it is held out.
        whole, left = (np.bincount(sources, examples.chances * part) for part in (1, chosen))
        chances = chosen * examples.chances * (whole / np.maximum(left, 1e-30))[sources]
        self._images = np.cumsum(chances)
        self._backgrounds = np.cumsum(chances * (examples.labels == 0))
        self._colours = np.cumsum(chosen / np.maximum(1, np.bincount(sources, chosen))[sources])

    def __getitem__(self, step: int) -> tuple[Array, Array]:
        """Tiles and their labels."""
        rng = np.random.default_rng([*self._seed, step])

        def draw(cumulative: Array) -> int:
            return int(np.searchsorted(cumulative, rng.random() * cumulative[-1], "right"))

        drawn = [draw(self._images) for _ in range(IMAGES)]
        tiles = [
            augmented_tile(
                self._field(n),
                rng,
                self._ordered and self._labels[n] > 0,
                self._stains[draw(self._colours)],
                partial(self._field, draw(self._backgrounds)) if self._ordered else None,
            )
            for n in drawn
        ]
        return np.stack(tiles), self._labels[drawn]
