"""Fine-tuning's batches, augmented afresh. A step's batch follows from its number alone."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch.utils.data import Dataset

from pachi._plumbing.pixels import Array
from pachi._plumbing.processes import forked_map
from pachi._plumbing.progress import progress
from pachi.datasets.patch import Patch
from pachi.errors import SlideError, refuse
from pachi.slides.stain import Stain
from pachi.training.augment import Field, augmented_tile
from pachi.training.examples import Examples
from pachi.training.view import View

KEPT_BYTES = 1.5e9  # Of pixels, which the loaders share. Any more are read again when drawn.


class Fields:
    """The patches' pixels and colours. Reading them finds every unusable image before training."""

    def __init__(self, patches: Sequence[Patch], view: View, workers: int) -> None:
        def read(patch: Patch) -> Field | str:
            try:
                return view.field(patch)
            except SlideError as error:
                return f"{patch.path.parent}/{error}"

        self._patches, self._view = patches, view
        self._kept: dict[int, Field] = {}
        self.stains: list[Stain] = []
        problems, size = [], 0
        found = progress("Reading", "images", forked_map(read, patches, workers), len(patches))
        for number, field in enumerate(found):
            if isinstance(field, str):
                problems.append(field)
                continue
            self.stains.append(field.stain)
            if (size := size + field.rgb.nbytes) < KEPT_BYTES:
                self._kept[number] = field
        refuse("The dataset", problems)

    def get(self, number: int) -> Field:
        return self._kept.get(number) or self._view.field(self._patches[number])


class Batches(Dataset[tuple[Array, Array]]):
    """Only the ``chosen`` examples give pixels, or even colours."""

    def __init__(
        self, examples: Examples, chosen: Array, fields: Fields, size: int, seed: Sequence[int]
    ) -> None:
        self._labels, self._fields, self._size, self._seed = examples.labels, fields, size, seed
        self._ordered = bool(examples.tiers)  # Then the first class is background.
        sources = np.unique([patch.source for patch in examples.patches], return_inverse=True)[1]
        # A source keeps its weight when a part of it is held out.
        whole, left = (np.bincount(sources, examples.chances * part) for part in (1, chosen))
        chances = chosen * examples.chances * (whole / np.maximum(left, 1e-30))[sources]
        self._images = np.cumsum(chances)
        self._backgrounds = np.cumsum(chances * (examples.labels == 0))
        kinds = np.unique(np.column_stack([sources, examples.labels]), axis=0, return_inverse=True)
        self._kind_of = kinds[1]
        self._kin = [np.cumsum(chances * (kinds[1] == kind)) for kind in range(len(kinds[0]))]
        self._colours = np.cumsum(chosen / np.maximum(1, np.bincount(sources, chosen))[sources])

    def __getitem__(self, step: int) -> tuple[Array, Array]:
        """A tile of each of some images, and their labels."""
        rng = np.random.default_rng([*self._seed, step])

        def draw(cumulative: Array) -> int:
            return int(np.searchsorted(cumulative, rng.random() * cumulative[-1], "right"))

        def any_of(cumulative: Array) -> Field:
            return self._fields.get(draw(cumulative))

        drawn = [draw(self._images) for _ in range(self._size)]
        tiles = [
            augmented_tile(
                self._fields.get(n),
                rng,
                self._ordered and self._labels[n] > 0,
                self._fields.stains[draw(self._colours)],
                partial(any_of, self._backgrounds) if self._ordered else None,
                partial(any_of, self._kin[self._kind_of[n]]),
            )
            for n in drawn
        ]
        return np.stack(tiles), self._labels[drawn]
