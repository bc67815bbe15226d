"""Dividing images into folds so that no patient, and no copy of a picture, is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from pachi._plumbing.pixels import Array
from pachi.datasets.patches import Patch

BLOCKS_PER_CLASS = 5


def group_images(patches: Sequence[Patch], contents: Sequence[str]) -> Array:
    """A number for each image, shared by images of one patient and by identical files.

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
            unknown[patch.label].append(index)
    ties = [(f"patient {patch.patient}", n) for n, patch in enumerate(patches) if patch.patient]
    ties += [(f"content {content}", n) for n, content in enumerate(contents)]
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
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    shuffled = [members[group] for group in np.random.default_rng(seed).permutation(list(members))]
    filled: list[Counter[object]] = [Counter() for _ in range(folds)]
    totals = Counter(labels)
    assigned = np.zeros(len(groups), int)
    for indices in sorted(shuffled, key=len, reverse=True):
        counts = Counter(labels[index] for index in indices)
        # As shares of each class, so that a rare class in a mixed group is spread too.
        crowding = [
            (sum(counts[c] * fold[c] / totals[c] ** 2 for c in counts), fold.total())
            for fold in filled
        ]
        fold = crowding.index(min(crowding))
        filled[fold] += counts
        assigned[indices] = fold
    return assigned
