"""The patches of one task: how often each is drawn, and which are held out together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pachi._plumbing.files import digest, file_digest
from pachi._plumbing.pixels import Array
from pachi.datasets.patch import Patch
from pachi.evaluation.folds import group_images, held_out_folds


@dataclass(frozen=True)
class Examples:
    patches: Sequence[Patch]
    classes: list[str]
    weights: Mapping[str, float]  # By source.
    tiers: Sequence[list[str]] = ()  # From the background up, if the classes have an order.

    @cached_property
    def labels(self) -> Array:
        return np.array([self.classes.index(patch.label) for patch in self.patches])

    @cached_property
    def _strata(self) -> list[tuple[str, str, str]]:
        return [(patch.source, patch.label, patch.subtype) for patch in self.patches]

    @cached_property
    def chances(self) -> Array:
        """A source's weight is shared evenly among its classes, then subtypes, then images."""
        images = Counter(self._strata)
        subtypes = Counter(stratum[:2] for stratum in images)
        classes = Counter(source for source, _ in subtypes)
        chances = np.array(
            [self.weights[s[0]] / classes[s[0]] / subtypes[s[:2]] / images[s] for s in self._strata]
        )
        return np.asarray(chances / chances.sum())

    @cached_property
    def _contents(self) -> list[str]:
        return [file_digest(patch.path) for patch in self.patches]

    @cached_property
    def patients(self) -> Array:
        return group_images(self.patches, self._contents)

    def folds(self, count: int, seed: int) -> Array:
        """Each patch's fold, or -1 if it cannot be held out."""
        # By source too, or one fold would get a large source and the other all the rest.
        strata = [(patch.label, "" if patch.slide else patch.source) for patch in self.patches]
        return held_out_folds(self.patients, self.labels, strata, count, seed)

    @property
    def key(self) -> str:
        """Changes when anything that is drawn from them would."""
        scales = [(patch.mpp, patch.field_um, patch.stain) for patch in self.patches]
        return digest(
            self._contents, scales, self.labels.tolist(), self.chances.tolist(), self.tiers
        )
