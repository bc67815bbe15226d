"""Dividing images into folds so that no patient, and no copy of a picture, is on both sides."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from pachi._plumbing.pixels import Array
from pachi.datasets.patch import Patch
from pachi.datasets.spelling import group_key
from pachi.errors import InputError

BLOCKS_PER_CLASS = 5


def group_images(
    patches: Sequence[Patch], contents: Sequence[str], sites: Sequence[str] = ()
) -> Array:
    """A number for each image, shared by images of one patient or site, and by identical files.

    Where the patient is unknown, a run of neighbouring file names stands in: they often share one.
    """
    parent = list(range(len(patches)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    unknown = defaultdict(list)
    for index, patch in sorted(enumerate(patches), key=lambda item: item[1].path):
        if not patch.patient:
            unknown[patch.source, patch.label].append(index)
    ties = [(f"patient {group_key(p.patient)}", n) for n, p in enumerate(patches) if p.patient]
    ties += [(f"content {content}", n) for n, content in enumerate(contents)]
    ties += [(f"site {group_key(site)}", n) for n, site in enumerate(sites) if site]
    for label, members in unknown.items():
        ties += [
            (f"block {label} {rank * BLOCKS_PER_CLASS // len(members)}", index)
            for rank, index in enumerate(members)
        ]
    first: dict[str, int] = {}
    for key, index in ties:
        parent[root(index)] = root(first.setdefault(key, index))
    return np.unique([root(index) for index in range(len(patches))], return_inverse=True)[1]


def assign_folds(groups: Array, labels: Sequence[object], folds: int, seed: int) -> Array:
    """Each image's fold: whole groups, with every class spread as evenly as they allow."""
    classes = np.unique(list(map(str, labels)), return_inverse=True)[1]
    # Renumbered at random, which decides between groups that are alike.
    names, member_of = np.unique(groups, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(names))[member_of]
    assigned = np.zeros(len(groups), int)
    if (folds := min(folds, len(names), int(np.bincount(classes).max()))) > 1:
        with warnings.catch_warnings(action="ignore"):  # A rare class cannot be in every fold.
            splits = list(StratifiedGroupKFold(folds).split(classes, classes, shuffled))
        for fold, (_, held_out) in enumerate(splits):
            assigned[held_out] = fold
    return assigned


def held_out_folds(
    groups: Array, labels: Array, strata: Sequence[object], folds: int, seed: int
) -> Array:
    """Each image's fold, or -1 if holding it out would leave a model without a class."""
    assigned = assign_folds(groups, strata, folds, seed)
    for label in np.unique(labels):
        if len(set(assigned[labels == label])) == 1:
            assigned[np.isin(groups, groups[labels == label])] = -1
    if len(set(labels[assigned >= 0])) < 2:
        raise InputError(
            "Too few patients to hold any out. At least two classes need images of two or more "
            "patients each."
        )
    return assigned
