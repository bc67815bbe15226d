"""The patches of one task: how often each is drawn, and which are held out together."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pachi._plumbing.files import digest, file_digest
from pachi._plumbing.pixels import Array
from pachi.datasets.patch import Patch
from pachi.errors import InputError
from pachi.evaluation.folds import group_images, held_out_folds

log = logging.getLogger(__name__)


def _laboratories(patches: Sequence[Patch]) -> list[str]:
    """Each patch's site. A source of patches without sites is one, if others have its classes."""
    sources_of = defaultdict(set)
    for patch in patches:
        sources_of[patch.label].add(patch.source)
    needed = {patch.source for patch in patches if len(sources_of[patch.label]) == 1}
    return [
        f"{patch.source}/{patch.site}"
        if patch.site or not (patch.slide or patch.source in needed)
        else ""
        for patch in patches
    ]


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

    def folds(self, count: int, seed: int, by_laboratory: bool = False) -> Array:
        """Each patch's fold, or -1 if it cannot be held out. Laboratories may be kept whole."""
        # By source too, or one fold would get a large source and the other all the rest.
        strata = [(patch.label, "" if patch.slide else patch.source) for patch in self.patches]
        if by_laboratory:
            groups = group_images(self.patches, self._contents, _laboratories(self.patches))
            with suppress(InputError):
                if (folds := held_out_folds(groups, self.labels, strata, count, seed)).min() >= 0:
                    return folds
            log.warning("Too few laboratories to hold whole ones out, so patients are.")
        return held_out_folds(self.patients, self.labels, strata, count, seed)

    @property
    def key(self) -> str:
        """Changes when anything that is drawn from them would."""
        scales = [(patch.mpp, patch.field_um, patch.stain) for patch in self.patches]
        return digest(
            self._contents, scales, self.labels.tolist(), self.chances.tolist(), self.tiers
        )
